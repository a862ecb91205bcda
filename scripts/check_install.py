"""Use an installed etkit as a new user would, away from the checkout: the README's example, and Voxtral's stand-in."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_SCRIPTS = Path(__file__).resolve().parent
_WRITE_A_CLIP = """
import soundfile
from etkit.inputs import synthetic
soundfile.write("clip.mp3", synthetic.sound(0, 2, 44100), 44100)
"""


def run(*args: object) -> None:
    subprocess.run([sys.executable, *map(str, args)], check=True)


def main() -> None:
    [example] = re.findall(
        r"```python\n(.*?)```", (_SCRIPTS.parent / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run("-c", "import etkit; print(etkit.__file__)")
        run("-c", example)
        run("-m", "etkit", "generate", "smollm2-pte", "--prompt", "What is a lighthouse for?", "--max-new-tokens", 16)
        run(_SCRIPTS / "standins.py", "voxtral", "tiny-voxtral")
        run("-m", "etkit", "export", "--recipe", "voxtral", "--model", "tiny-voxtral")
        run("-c", _WRITE_A_CLIP)
        run("-m", "etkit", "transcribe", "tiny-voxtral-pte", "clip.mp3", "--max-new-tokens", 8)
        run("-m", "etkit", "verify", "tiny-voxtral-pte")


if __name__ == "__main__":
    main()

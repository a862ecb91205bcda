"""Export a stand-in at its published size, and measure the export and the bundle. The weights are random.

python scripts/full_size.py voxtral FOLDER --quantize int8 --audio CLIP
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from measuring import ETKIT, measured
from standin_shapes import FULL

_ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=FULL)
    parser.add_argument("folder", type=Path, help="for the stand-in, which is kept, and the bundle")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--audio", type=Path, help="a clip to transcribe")
    parser.add_argument("--runs", default="2")
    args, export_options = parser.parse_known_args()
    source, bundle = args.folder / args.name, args.folder / f"{args.name}-{args.quantize}"
    if not source.exists():
        measured([sys.executable, _ROOT / "scripts/standins.py", args.name, source, "--full"])
    export = [
        *ETKIT,
        "export",
        "--recipe",
        args.name,
        "--model",
        source,
        "--quantize",
        args.quantize,
        "-o",
        bundle,
        "--force",
    ]
    results: dict[str, object] = {
        "export": measured([*export, *export_options]),
        "file_bytes": (bundle / "model.pte").stat().st_size,
    }
    runner = ["stock_multimodal.py", "--audio", args.audio] if args.audio else ["stock_text.py"]
    turn = [*runner[1:], "--say", "What is said here?", "--max-new-tokens", 16]
    program = [sys.executable, _ROOT / "runners" / runner[0]]
    results["stock_runner_without_a_model"] = measured([*program, "--help"])
    results["stock_runner"] = measured([*program, bundle, *turn])
    if args.audio:
        results["transcribe"] = measured([*ETKIT, "transcribe", bundle, args.audio, "--max-new-tokens", 16])
    bench = json.loads(subprocess.check_output([*ETKIT, "bench", bundle, "--runs", args.runs, "--json"]))
    print(json.dumps(results | {name: round(figure["median"], 2) for name, figure in bench.items()}))


if __name__ == "__main__":
    main()

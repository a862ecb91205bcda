"""A bundle's README: the manifest's facts in words, with Kotlin and Swift."""

import json
from pathlib import Path

from etkit.spec.manifest import README, Manifest
from etkit.templating import render


def write_readme(folder: Path, manifest: Manifest) -> None:
    text = render(
        Path(__file__).with_name("README.md.jinja"),
        **dict(manifest) | {"recipe": manifest.choices},
        precision=manifest.precision,
        quoted=_quoted,
        kotlin=lambda text: _quoted(text).replace("$", "\\$"),
    )
    (folder / README).write_text(text, encoding="utf-8")


def _quoted(text: str) -> str:
    """One line that is a string literal in JSON, Kotlin and Swift."""
    return json.dumps(text, ensure_ascii=False)

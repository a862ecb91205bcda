"""The repository's folders that a wheel carries too."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """`models` or `runners`: inside the package when it came from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name

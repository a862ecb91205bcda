"""Open a file of sound or video with FFmpeg."""

import os
from pathlib import Path
from typing import IO, Any

from etkit.errors import first_line


def open_container(file: IO[bytes]) -> Any:
    import av

    # A playlist could otherwise make FFmpeg open other files and addresses.
    return av.open(file, "r", container_options={"protocol_whitelist": "none"})


def reason(source: Any, error: Exception, track: str) -> str:
    """Why a file's `track`, "sound" or "video", can't be read."""
    if isinstance(error, IndexError):
        return f"it has no {track} track"
    if isinstance(source, os.PathLike) and Path(source).is_file() and not Path(source).stat().st_size:
        return "it is empty"
    return getattr(error, "strerror", None) or first_line(error)

"""Time a command, and find its peak memory."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

ETKIT = [sys.executable, "-m", "etkit"]


def measured(command: Sequence[object], **options: Any) -> dict[str, float]:
    """Wall time and peak resident memory (on Linux). The command's own output goes to stderr."""
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=sys.stderr, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return {"seconds": round(time.perf_counter() - started, 2), "peak_bytes": usage.ru_maxrss * 1024}

"""Read what ExecuTorch's profiler recorded."""

import collections
import re
from pathlib import Path

from etkit.pte import schema

_ETDUMP = "devtools/etdump/etdump_schema_flatcc.fbs"
_RENAMED = {"Method::execute": "whole call", "DELEGATE_CALL": "all delegate calls", "OPERATOR_CALL": "all kernel calls"}


def times_by_operator(dump: Path) -> list[dict[str, float]]:
    """For each call that was profiled: milliseconds by operator, the slowest first."""
    calls = []
    for run in schema.decode(_ETDUMP, dump.read_bytes()[4:])["run_data"]:  # after its size prefix
        times: dict[str, float] = collections.defaultdict(float)
        for event in (event["profile_event"] for event in run.get("events", []) if "profile_event" in event):
            name = event.get("name") or "XNNPACK " + re.sub(r" #\d+$", "", event.get("delegate_debug_id_str", ""))
            milliseconds = (event["end_time"] - event["start_time"]) / 1e6
            times[_RENAMED.get(name, name.removeprefix("native_call_"))] += milliseconds
        if "whole call" in times:
            calls.append(dict(sorted(times.items(), key=lambda item: -item[1])))
    return calls

"""A tied table is in a process's memory once, as its packed head. Its rows stay in the file."""

import re

import app_android
import pytest
from helpers import SMOLLM2, python

import etkit

TABLE = 49152 * 576 * 4  # SmolLM2's, in float32

CHAT = """
import pathlib, sys, etkit
from etkit.pte import native

if sys.argv[2:]:
    native._unlock = lambda path: None
native.runtime()
chat, status = etkit.load(sys.argv[1]).chat(), pathlib.Path("/proc/self/status")
print(status.read_text(), end="\\f")
chat.send("Name a fruit.", max_new_tokens=8)
print(status.read_text())
"""


def held(status):
    """The bytes that the system can't take back, by /proc/PID/status."""
    return sum(1024 * int(size) for size in re.findall(r"(?:RssAnon|VmLck):\s+(\d+)", status))


def tables_held(folder, before, after):
    """How many times the table's size was added, beside the other weights and the cache."""
    others = (folder / "model.pte").stat().st_size - TABLE + etkit.load(folder).manifest.device.memory["cache"]
    return (held(after) - held(before) - others) / TABLE


def test_the_python_runner_holds_a_tied_table_once(bundle):
    statuses = python("-c", CHAT, bundle(SMOLLM2)).out.split("\f")
    assert 1 <= tables_held(bundle(SMOLLM2), *statuses) < 1.5


def test_a_table_that_stays_locked_counts_twice(bundle):
    before, after = python("-c", CHAT, bundle(SMOLLM2), "locked").out.split("\f")
    if re.search(r"VmLck:\s+\d{1,4} kB", after):
        pytest.skip("This process may not lock that much.")
    assert tables_held(bundle(SMOLLM2), before, after) >= 2


@pytest.mark.xdist_group("android")
def test_android_holds_a_tied_table_once(bundle):
    status, say = {"read": "/proc/self/status"}, {"say": "Name a fruit.", "max_new_tokens": 8}
    steps = [say | {"bundle": bundle("llama3")}, status, say | {"bundle": bundle(SMOLLM2)}, status]
    _, before, _, after = (result["text"] for result in app_android.run(steps))  # the first loads the libraries
    assert 1 <= tables_held(bundle(SMOLLM2), before, after) < 2


def test_the_estimate_gives_the_tables_apart(bundle):
    memory = etkit.load(bundle(SMOLLM2)).manifest.device.memory
    assert memory["tables"] == pytest.approx(TABLE, rel=0.02)
    assert memory["weights"] == pytest.approx(134_515_008 * 4, rel=0.01)

"""Time a SmolLM2 in etkit and in its peers, taking turns in one run, and draw the README's chart.

python scripts/compare.py FOLDER [--model ORG/NAME] [--llama-cpp LLAMA_CPP_CHECKOUT] [--chart docs/speed.svg]

FOLDER has the peers' exports, from peers.py. etkit's are kept there too: delete them to export again.
Every side uses all cores.
"""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from measuring import ETKIT, measured
from peers import MODEL, load_kernels, peer_method

from etkit.runtime.bench import LONG, PREFILL, SHORT, STEPS, timed

_IDS = torch.randint(1000, 40000, (1, 2048), generator=torch.Generator().manual_seed(0))
_THREADS = os.cpu_count() or 1
_FIGURES = {"prefill": f"Prefill of {PREFILL}", "short": f"Decode at {SHORT}", "long": f"Decode at {LONG:,}"}
Speeds = dict[str, float]


def pte_turn(path: Path, ids: torch.Tensor = _IDS) -> Callable[[], Speeds]:
    call, bound = peer_method(path)

    def speed(start: int, stop: int, chunk: int) -> float:
        spans = [(at, min(at + chunk, stop)) for at in range(start, stop, chunk)]
        return (stop - start) / sum(timed(call, ids[:, a:b].clone(), a) for a, b in spans)

    def turn() -> Speeds:
        torch.set_num_threads(1)  # torch's threads would fight the runtime's
        chunks = {min(bound, 128), min(bound, PREFILL)}  # whichever suits the file
        prefill = max(speed(0, PREFILL, chunk) for chunk in chunks)
        speed(PREFILL, LONG, min(bound, 128))
        return {"prefill": prefill, "long": speed(LONG, LONG + STEPS, 1), "short": speed(SHORT, SHORT + STEPS, 1)}

    return turn


@torch.inference_mode()
def transformers_turn(model: Any) -> Speeds:
    torch.set_num_threads(_THREADS)
    speeds = {"prefill": PREFILL / timed(functools.partial(model, _IDS[:, :PREFILL], logits_to_keep=1))}
    for name, start in (("short", SHORT), ("long", LONG)):
        step = functools.partial(model, cache=model(_IDS[:, :start], logits_to_keep=1).cache)
        speeds[name] = STEPS / sum(timed(step, _IDS[:, at : at + 1]) for at in range(start, start + STEPS))
    return speeds


def llama_cpp_turn(checkout: Path, model: Path) -> Speeds:
    def speed(*options: object) -> float:
        command = [checkout / "build/bin/llama-bench", "-m", model, "-t", _THREADS, "-r", 1, "-o", "json", *options]
        return json.loads(subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL))[0]["avg_ts"]

    decode = {name: speed("-p", 0, "-n", STEPS, "-d", depth) for name, depth in (("short", SHORT), ("long", LONG))}
    return {"prefill": speed("-p", PREFILL, "-n", 0), **decode}


def resident_megabytes(path: Path) -> float:
    """What loading the file and running 1,536 positions adds to a process."""
    load_kernels()
    before = psutil.Process().memory_info().rss
    call, bound = peer_method(path)
    chunk = min(bound, 128)
    for start in range(0, 1536, chunk):
        call(_IDS[:, start : min(start + chunk, 1536)].clone(), start)
    return (psutil.Process().memory_info().rss - before) / 1e6


def draw(rows: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "etkit", "font.size": 10})
    titles = {"export": "Export, s (less is better)"} | {key: f"{title}, tokens/s" for key, title in _FIGURES.items()}
    figure, axes = plt.subplots(1, len(titles), figsize=(11, 2.4), sharey=True, layout="constrained")
    names = list(reversed(rows))
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        values = [rows[name].get(key, 0) for name in names]
        bars = axis.barh(names, values, color=["#3366cc" if name.startswith("etkit") else "#b5bcc9" for name in names])
        axis.bar_label(bars, [f"{value:,.0f}" if value else "" for value in values], padding=3)
        axis.set(title=title, xticks=[], xlim=(0, 1.25 * max(values)))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest side")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    for scheme in ("int4", "int8"):
        options = ["--model", args.model, "--quantize", scheme, "-o", args.folder / f"etkit {scheme}", "--force"]
        record = args.folder / f"etkit {scheme}/export.json"
        if not record.exists():
            record.write_text(json.dumps(measured([*ETKIT, "export", *options])))
    exports = {file.parent.name: json.loads(file.read_bytes()) for file in sorted(args.folder.glob("*/export.json"))}
    files = {name: next((args.folder / name).glob("model.*")) for name in exports}
    rows = {name: {"export": exports[name]["seconds"], "file": files[name].stat().st_size / 1e6} for name in exports}
    programs = {name: file for name, file in files.items() if file.suffix == ".pte"}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, file in programs.items():
            rows[name]["resident"] = pool.apply(resident_megabytes, [file])
    turns = {name: pte_turn(file) for name, file in programs.items()}
    if args.llama_cpp:
        turns["llama.cpp"] = functools.partial(llama_cpp_turn, args.llama_cpp, files["llama.cpp"])
    if not args.no_transformers:
        reference = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        turns["transformers"], rows["transformers"] = functools.partial(transformers_turn, reference), {}
    runs = collections.defaultdict(list)
    for _ in range(args.rounds):
        for name, turn in turns.items():
            for figure, speed in turn().items():
                runs[name, figure].append(speed)
    print("| | Export, s | File, MB | Resident, MB | " + " | ".join(_FIGURES.values()) + " |\n" + "|---" * 7 + "|")
    for name in turns:
        rows[name] |= {figure: statistics.median(runs[name, figure]) for figure in _FIGURES}
        cells = [f"{rows[name][key]:,.0f}" if key in rows[name] else "" for key in ("export", "file", "resident")]
        cells += [f"{rows[name][f]:,.0f} ({min(runs[name, f]):,.0f}-{max(runs[name, f]):,.0f})" for f in _FIGURES]
        print(f"| {name} | " + " | ".join(cells) + " |")
    if args.chart:
        draw({name: rows[name] for name in turns}, args.chart)


if __name__ == "__main__":
    main()

"""Time a mixture of experts in int8 beside a dense model and llama.cpp, in turns. Routing needs a real text.

OMP_NUM_THREADS=1 python scripts/mixture.py FOLDER --text WIKITEXT2_VALID [--llama-cpp LLAMA_CPP_CHECKOUT]
"""

import argparse
import collections
import functools
import statistics
from pathlib import Path

import transformers
from compare import llama_cpp_turn, pte_turn
from huggingface_hub import snapshot_download
from peers import llama_cpp

import etkit

_MIXTURE, _DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="what is already in it is used again")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args, turns = parser.parse_args(), {}
    for name, model in {"mixture": _MIXTURE, "dense": _DENSE}.items():
        bundle = args.folder / name
        if not bundle.exists():
            etkit.export(model=model, output=bundle, quantize="int8", draft=False)  # the text repeats itself
        ids = transformers.AutoTokenizer.from_pretrained(model)(args.text.read_text()[:12000], return_tensors="pt")
        turns[name] = pte_turn(bundle / "model.pte", ids.input_ids)
    gguf = args.folder / "model.gguf"
    if args.llama_cpp:
        if not gguf.exists():
            llama_cpp(args.folder, Path(snapshot_download(_MIXTURE)), args.llama_cpp, "Q8_0")
        turns["llama.cpp"] = functools.partial(llama_cpp_turn, args.llama_cpp, gguf)
    runs = collections.defaultdict(list)
    for name, turn in [*turns.items()] * args.rounds:
        for figure, speed in turn().items():
            runs[name, figure].append(speed)
    for (name, figure), speeds in runs.items():
        print(f"{name}, {figure}: {statistics.median(speeds):,.0f} ({min(speeds):,.0f}-{max(speeds):,.0f})")


if __name__ == "__main__":
    main()

"""Time a bundle beside its --no-draft twin on the stock text runner, in turns, over six kinds of task.

OMP_NUM_THREADS=1 python scripts/drafting.py FOLDER --model ORG/NAME --quantize int8 [--tasks tuning]
"""

import argparse
import re
import statistics
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import transformers

import etkit
from etkit.pte.native import runtime
from etkit.quiet import muted

sys.path.append(str(Path(__file__).parent.parent / "runners"))
from pieces import undecoded

_LONGEST = 160


def requests(tasks: str) -> dict[str, list[str]]:
    """By kind. In a text to proofread, every fifth long word has two letters swapped."""
    file = tomllib.loads(Path(__file__).with_name("drafting_tasks.toml").read_text())
    for fields in file[tasks]:
        fields["misspelt"] = fields["text"]
        for word in re.findall(r"\b[a-z]{7,}\b", fields["text"])[::5]:
            fields["misspelt"] = fields["misspelt"].replace(word, word[:3] + word[4] + word[3] + word[5:], 1)
    return {kind: [form.format(**fields) for fields in file[tasks]] for kind, form in file["requests"].items()}


def stock_runner(bundle: Path) -> Any:
    runtime()
    from executorch.extension.llm.runner import TextLLMRunner

    tokenizer, _ = undecoded(bundle / etkit.load(bundle).manifest.device.tokenizer.file)
    with muted(1, 2):
        return TextLLMRunner(str(bundle / "model.pte"), tokenizer)


def timed_reply(runner: Any, prompt: str) -> tuple[list[str], float, float]:
    """Its tokens, the time to the first, and the time from there to the last."""
    from executorch.extension.llm.runner import GenerationConfig

    arrivals: list[tuple[str, float]] = []
    config = GenerationConfig(echo=False, temperature=0, max_new_tokens=_LONGEST)
    runner.reset()
    with muted(1, 2):
        started = time.perf_counter()
        runner.generate(prompt, config, lambda token: arrivals.append((token, time.perf_counter())))
    return [token for token, _ in arrivals], arrivals[0][1] - started, arrivals[-1][1] - arrivals[0][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="what is already in it is used again")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--tasks", choices=["tuning", "report"], default="report")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name, draft in {"draft": True, "plain": False}.items():
        if not (args.folder / name).exists():
            etkit.export(model=args.model, output=args.folder / name, quantize=args.quantize, draft=draft, check=draft)
    runners = [stock_runner(args.folder / name) for name in ("draft", "plain")]
    tokenizer, prefill = transformers.AutoTokenizer.from_pretrained(args.model), []
    for kind, texts in requests(args.tasks).items():
        tokens, seconds, same = [0, 0], [0.0, 0.0], 0
        for text in texts:
            turn = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            rounds = [[timed_reply(runner, prompt) for runner in runners] for _ in range(args.rounds)]
            prefill += [plain[1] / drafted[1] for drafted, plain in rounds]
            same += rounds[0][0][0] == rounds[0][1][0]
            for side, runs in enumerate(zip(*rounds, strict=True)):
                tokens[side] += len(runs[0][0]) - 1
                seconds[side] += statistics.median(run[2] for run in runs)
        drafted, plain = (count / spent for count, spent in zip(tokens, seconds, strict=True))
        print(
            f"{kind}: {drafted:.0f} against {plain:.0f} tokens/s, {drafted / plain:.2f}x; {same} of {len(texts)} alike"
        )
    print(f"prefill: {statistics.median(prefill):.2f}x")


if __name__ == "__main__":
    main()

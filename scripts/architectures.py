"""Export every decoder-only architecture of the installed transformers, and compare it with the unmodified model.

python scripts/architectures.py                 # all of them; rewrites the table of docs/architectures.md
python scripts/architectures.py bloom mixtral   # only these

Each is shrunk, given random weights, saved by transformers and exported in float32, in a process of its own.
"""

import argparse
import html
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from shrinking import shrunk
from standin_processors import make_tokenizer
from standins import randomize
from transformers.models.auto import modeling_auto

import etkit

TOLERANCE, SECONDS = 1e-3, 60
_CHUNK, _CONTEXT, _PROMPT, _STEPS = 16, 128, 43, 12
_PAGE = Path(__file__).parent.parent / "docs/architectures.md"
_TABLE = "## The sweep's result\n"


@dataclass
class Outcome:
    name: str
    status: Literal["right", "refused", "wrong", "crashed", "not built", "not causal"]
    detail: str
    seconds: float = 0


def architectures() -> list[str]:
    """Those with a causal head that are text models by themselves: no encoder, no wrapper, and no second name."""
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    names = []
    for name in sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - others):
        config = transformers.CONFIG_MAPPING[name]
        wraps = any(word in part for part in config.sub_configs for word in ("text", "vision", "audio"))
        if config.model_type == name and not wraps:
            names.append(name)
    return names


def write_checkpoint(name: str, folder: Path, **fields: Any) -> Any:
    """Returns the model as transformers loads it again."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(shrunk(name, **fields), dtype=torch.float32)
    tokenizer = make_tokenizer()
    randomize(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def tried(name: str, folder: Path, **fields: Any) -> Outcome:
    """`fields` replace those of the config."""
    ids = torch.randint(100, 690, (1, _PROMPT + _STEPS), generator=torch.Generator().manual_seed(0))
    try:
        original = write_checkpoint(name, folder / name, **fields)
        with torch.no_grad():
            expected, earlier = (
                original(input_ids=part, use_cache=False).logits[0] for part in (ids, ids[:, :_PROMPT])
            )
    except Exception as error:
        return Outcome(name, "not built", _where(error))
    if not _error(earlier, expected[:_PROMPT]) <= TOLERANCE:
        return Outcome(name, "not causal", "later tokens change the logits of earlier ones")
    try:
        bundle = etkit.export(
            model=folder / name, output=folder / "bundle", quantize="none", chunk=_CHUNK, context=_CONTEXT
        )
    except etkit.UnsupportedError as refusal:
        return Outcome(name, "refused", refusal.cause.removeprefix("Can't export "))
    except etkit.CheckError as failure:
        return Outcome(name, "wrong", failure.cause)
    forward = etkit.load(bundle).programs["forward"]
    calls = [*torch.arange(_PROMPT).split(_CHUNK), *torch.arange(_PROMPT, _PROMPT + _STEPS).split(1)]
    for _ in range(2):  # the second time, every state holds what the first left in it
        found = torch.cat([forward(ids[:, positions], positions)[0, :, : expected.shape[1]] for positions in calls])
    largest = _error(found, expected[[int(positions[-1]) for positions in calls]])
    return Outcome(name, "right" if largest <= TOLERANCE else "wrong", f"{largest:.0e}")


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((found - expected).abs().amax(-1) / expected.std(-1)).max())


def _where(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "transformers/models" in frame.filename), frames[-1])
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({Path(frame.filename).name}:{frame.lineno})"


def _try_and_send(name: str, folder: Path, pipe: Connection) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    try:
        pipe.send(tried(name, folder))
    except Exception as error:
        pipe.send(Outcome(name, "crashed", _where(error)))


def in_own_process(name: str) -> Outcome:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["__main__", "etkit.exporter"])
    ours, theirs = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = processes.Process(target=_try_and_send, args=(name, Path(folder), theirs))
        process.start()
        start = time.perf_counter()
        theirs.close()
        try:
            outcome = ours.recv() if ours.poll(SECONDS) else Outcome(name, "crashed", f"it took over {SECONDS} s")
        except EOFError:
            outcome = Outcome(name, "crashed", "its process died")
        process.kill()
        process.join()
    outcome.seconds = time.perf_counter() - start
    return outcome


def _plain(cause: str) -> str:
    return html.escape(cause, quote=False).replace("`", "'")


def table(outcomes: list[Outcome]) -> str:
    right = [outcome for outcome in outcomes if outcome.status == "right"]
    others = [outcome for outcome in outcomes if outcome.status != "right"]
    lines = [
        f"With transformers {transformers.__version__}, {len(right)} architectures export rightly. Their largest "
        f"logit error is {max(float(outcome.detail) for outcome in right):.0e}.\n",
        ", ".join(f"`{outcome.name}`" for outcome in right),
        "\n| The others | Result | Cause |\n|---|---|---|",
        *(f"| `{outcome.name}` | {outcome.status} | {_plain(outcome.detail)} |" for outcome in others),
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="values of `model_type`")
    args, outcomes = parser.parse_args(), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for outcome in pool.map(in_own_process, args.names or architectures()):
            print(f"{outcome.name:22} {outcome.seconds:3.0f} s  {outcome.status}: {outcome.detail}", flush=True)
            outcomes.append(outcome)
    counts = Counter(outcome.status for outcome in outcomes)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    if not args.names:
        _PAGE.write_text(f"{_PAGE.read_text().partition(_TABLE)[0]}{_TABLE}\n{table(outcomes)}")
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()

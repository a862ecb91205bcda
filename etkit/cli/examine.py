"""The commands that check, time and describe a bundle."""

import dataclasses
import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from etkit.cli.export import Base, TrustRemoteCode
from etkit.cli.output import describe_closeness, describe_fidelity, describe_memory, say, say_json, say_table
from etkit.cli.run import AsJson, Bundle, Clips, Detail, Images, Videos
from etkit.errors import UsageError

if TYPE_CHECKING:
    from etkit.pte.summary import Summary, ValueSummary
    from etkit.verification.embedding import EmbeddingFigures
    from etkit.verification.verdict import CaseFigures, VerdictFigures


def verify(
    bundle: Bundle,
    model: Annotated[
        str | None, Option(help="The original checkpoint. [default: the one that the bundle names]")
    ] = None,
    base: Base = None,
    prompt: Annotated[
        list[str] | None, Option(help="Your own prompt, in place of the standard ones. Repeatable.")
    ] = None,
    image: Images = None,
    audio: Clips = None,
    video: Videos = None,
    detail: Detail = "high",
    cases: Annotated[
        Path | None, Option(help="Your own conversations, one JSON object a line, as for --calibration.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Tokens to generate for each prompt. [default: 48; 64 for yours; 256 for cases]")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="A text to score: perplexity, KL and top-1 agreement. For an embedder, lines to compare."),
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="How much of --text to score. [default: 4096]")] = None,
    report: Annotated[Path | None, Option(help="An HTML file to write.")] = None,
    no_stock: Annotated[bool, Option("--no-stock", help="Don't drive ExecuTorch's own runner.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: AsJson = False,
) -> None:
    """Compare a bundle with the unmodified original. Exits with 1 if they differ too much."""
    from etkit import progress
    from etkit.verification import verify as verifying

    with progress.shown():
        verdict = verifying.verify(
            bundle, model, base=base, prompts=prompt or [], images=image or [], audio=audio or [], videos=video or [],
            detail=detail, steps=steps, text=text, max_tokens=max_tokens, report=report, stock=not no_stock,
            cases=cases, trust_remote_code=trust_remote_code,
        )  # fmt: skip
    figures: Any = verdict.to_dict()
    if as_json:
        say_json(figures)
    else:
        say("\n".join(f"Failed: {failure}" for failure in figures["failures"]) or "Passed.")
        (_say_closeness if verdict.manifest.embedding else _say_verdict)(figures)
    raise typer.Exit(0 if verdict.passed else 1)


def _say_closeness(verdict: "EmbeddingFigures") -> None:
    rows = [
        (case["name"], case["tokens"], f"{case['error']:.2g}", f"{case['cosine']:.5f}") for case in verdict["cases"]
    ]
    say_table([("case", "tokens", "relative error", "cosine"), *rows])
    say(f"In all: {describe_closeness(verdict)}")


def _say_verdict(verdict: "VerdictFigures") -> None:
    header = ("case", "positions", "logit error", "KL", "top-1", "first different token")
    say_table([header, *map(_case_row, verdict["cases"])])
    say(f"In all: {describe_fidelity(verdict)}")
    for name, replies in verdict["replies"].items():
        is_same = replies["bundle"] is None
        say(f"{name}: {'the same reply' if is_same else 'the replies differ'}")
        rows = {"both": replies["same"], "bundle": replies["bundle"], "original": replies["original"]}
        say_table([(side, json.dumps(said, ensure_ascii=False)) for side, said in rows.items() if said], "  ")
    if text := verdict["text"]:
        say(
            f"Text, {text['positions']:,} tokens: perplexity {text['perplexity']:.2f} "
            f"(original {text['reference_perplexity']:.2f}), "
            f"KL {text['kl']:.3g} (99th percentile {text['kl_p99']:.3g}), top-1 {text['top1']:.1%}"
        )
    stock = verdict["stock_runner"]
    if stock and "skipped" in stock:
        say(f"The stock runner was not run. {stock['skipped']}")
    elif stock and not stock["problem"]:
        say(f"runners/{stock['program']} agrees with the Python runner.")


def _case_row(case: "CaseFigures") -> tuple[object, ...]:
    figures = f"{case['max_logit_error']:.2g}", f"{case['kl']:.2g}", f"{case['top1']:.0%}"
    return case["name"], case["positions"], *figures, case["first_different_token"] or "-"


def bench(
    bundle: Bundle,
    runs: Annotated[int, Option(min=1, help="Times to repeat each measurement.")] = 5,
    profile: Annotated[bool, Option("--profile", help="Also show a token's time by operator and delegate.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time a bundle on this machine: medians, with the lowest and highest of the runs."""
    from etkit import progress
    from etkit.runtime import bench as timing

    with progress.shown():
        results = timing.measure(bundle.expanduser(), runs)
        operators = timing.profile(bundle.expanduser()) if profile else {}
    if as_json:
        say_json({**results, "profile": operators} if profile else results)
        return
    say_table(
        [
            (name.replace("_", " "), f"{r['median']:,.4g}", f"({r['min']:,.4g} to {r['max']:,.4g})")
            for name, r in results.items()
        ]
    )
    for phase, times in operators.items():
        say(f"\nMilliseconds for {phase}:")
        say_table([(name, f"{time:.3f}") for name, time in times.items()], "  ")


def inspect(
    path: Annotated[Path, Argument(help="A bundle's folder, or anyone's .pte file.")], as_json: AsJson = False
) -> None:
    """Show a .pte's methods, bytes, operators and memory, and what would stop the stock runners."""
    from etkit.pte.summary import summarize
    from etkit.spec.drafting import Drafting
    from etkit.spec.manifest import open_bundle

    path = path.expanduser()
    if not path.exists():
        raise UsageError(f"{path} doesn't exist.", "Give a bundle's folder or a .pte file.")
    manifest = open_bundle(path) if path.is_dir() else None
    if manifest and not manifest.device:
        raise UsageError(f"{path} is a pt2 bundle, and has no .pte.", "Its README.md lists its programs.")
    files = [path / name for name in manifest.files if name.endswith(".pte")] if manifest else [path]
    summaries = {file.name: summarize(file) for file in files}
    for name, summary in summaries.items():
        if manifest and name != "model.pte":  # an app calls these itself
            summary.problems = []
        elif manifest and manifest.device and not manifest.device.tokenizer.file:
            summary.problems += manifest.device.tokenizer.notes
    if as_json:
        say_json({name: dataclasses.asdict(summary) for name, summary in summaries.items()})
        return
    for name, summary in summaries.items():
        _say_summary(name, summary)
        if "get_max_seq_len" in summary.constants:
            own = Drafting.model_validate({"most_tokens": summary.constants.get("get_max_draft_len", 0)})
            say(f"  Drafting: {(manifest.drafting if manifest else own).described()}")


def _say_summary(name: str, summary: "Summary") -> None:
    def spelt(value: "ValueSummary") -> str:
        if not isinstance(value, dict):
            return repr(value)
        return f"{value['dtype']} {'up to ' * value['dynamic']}{value['shape']}"

    def tensors(values: "list[ValueSummary]") -> str:
        return ", ".join(map(spelt, values))

    say(f"{name}: {describe_memory(summary.bytes)}")
    for title, method in summary.methods.items():
        say(f"  {title}({tensors(method.inputs)}) -> {tensors(method.outputs)}")
        planned = {"cache": method.cache_bytes, "other": method.planned_bytes - method.cache_bytes}
        say(f"    planned memory: {describe_memory(planned)}")
        outside = "outside the delegate:" if method.kernel_calls else "nothing outside the delegate"
        say(f"    delegate calls: {method.delegate_calls}; {outside}")
        say_table([(count, operator) for operator, count in method.kernel_calls.items()], "      ")
    say_table([(name, textwrap.shorten(str(value), 100)) for name, value in summary.constants.items()], "  ")
    say(f"  To link: {', '.join(summary.libraries)}")
    say("\n".join(f"  Problem: {problem}" for problem in summary.problems) or "  No problems found.")

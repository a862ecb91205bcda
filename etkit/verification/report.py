"""A verdict as one HTML page that needs no other file."""

import math
from pathlib import Path
from typing import Any

from etkit.pte.summary import summarize
from etkit.runtime.loaded import Loaded
from etkit.templating import render
from etkit.verification.embedding import EmbeddingVerdict
from etkit.verification.verdict import Verdict

_MOST_POINTS = 600
_DECADES = (-8, 1)  # of KL, on the plot's axis


def write_report(path: Path, folder: Path, verdict: Verdict | EmbeddingVerdict) -> None:
    manifest = verdict.manifest
    parts = {name: entry.size for name, entry in manifest.files.items() if name.endswith(".pt2")}
    for file in sorted(folder.glob("*.pte")):
        parts |= {f"{file.name}: {part}": size for part, size in summarize(file).bytes.items()}
    details = _of_tokens(verdict, Loaded(folder).tokenizer) if isinstance(verdict, Verdict) else {}
    page = render(
        Path(__file__).with_name("report.html.jinja"), verdict=verdict, manifest=manifest, parts=parts, **details
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _of_tokens(verdict: Verdict, tokenizer: Any) -> dict[str, Any]:
    def pieces(ids: list[int], others: list[int]) -> list[tuple[str, bool]]:
        return [(tokenizer.decode([token]), token != other) for token, other in zip(ids, others, strict=True)]

    cases = [
        {
            "result": r,
            "figures": r.errors.summary(),
            "ours": pieces(r.tokens, r.reference_tokens),
            "theirs": pieces(r.reference_tokens, r.tokens),
        }
        for r in verdict.results
    ]
    series = {"Prompts": verdict.errors.kl} | ({"Text": verdict.text.errors.kl} if verdict.text else {})
    return {"cases": cases, "plots": {name: _plot(values) for name, values in series.items()}}


def _plot(values: list[float]) -> dict[str, Any]:
    """Points in a unit square, on a logarithmic axis. Each is the worst of the positions that it covers."""
    low, high = _DECADES
    step = math.ceil(len(values) / _MOST_POINTS)
    worst = [max(values[start : start + step]) for start in range(0, len(values), step)]
    heights = [(math.log10(min(max(value, 10.0**low), 10.0**high)) - low) / (high - low) for value in worst]
    return {
        "points": [((index + 0.5) / len(heights), height) for index, height in enumerate(heights)],
        "ticks": [(f"1e{decade}", (decade - low) / (high - low)) for decade in range(low, high + 1, 2)],
        "count": len(values),
    }

"""What a bundle tells the stock runners, and the apps around them."""

from pathlib import Path

from etkit.bundle import react_native
from etkit.capture.methods import Methods
from etkit.graph import dims, ops
from etkit.graph.ir import Graph
from etkit.pte.summary import summarize
from etkit.spec.device import Device, PromptPieces, Tokenizer
from etkit.spec.manifest import Manifest

OLDEST_RUNTIME = "1.5.1"  # the oldest release that bundles have run on


def describe(folder: Path, manifest: Manifest, methods: Methods, tokenizer: Tokenizer, pieces: PromptPieces) -> Device:
    summaries = [summarize(path) for path in sorted(folder.glob("*.pte"))]
    plans = [method for summary in summaries for method in summary.methods.values()]
    cache = sum(plan.cache_bytes for plan in plans)
    device = Device(
        executorch=OLDEST_RUNTIME,
        operators=sorted({name for summary in summaries for name in summary.operators}),
        libraries=list(dict.fromkeys(name for summary in summaries for name in summary.libraries)),
        memory={
            "weights": sum(summary.delegated_bytes for summary in summaries),
            "tables": sum(summary.bytes["tables and constants"] for summary in summaries),
            "cache": cache,
            "working": sum(plan.planned_bytes for plan in plans)
            - cache
            + max(map(_workspace, methods.graphs.values())),
        },
        tokenizer=tokenizer,
        prompt=pieces,
    )
    device.react_native = react_native.write_configs(folder, manifest, device)
    return device


def _workspace(graph: Graph) -> int:
    """An estimate of what XNNPACK allocates by itself: three of the largest tensor, or of one head's scores."""
    largest = 0
    for node in graph.nodes:
        shape = node.shape
        if node.op is ops.attend:
            query, keys = node.args[:2]
            shape = (query.shape[0], query.shape[1], query.shape[2] // keys.shape[1], keys.shape[2])
        if node.op is not ops.store:
            largest = max(largest, dims.elements(shape, graph.bounds))
    return 3 * 4 * largest

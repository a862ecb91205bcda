"""Time embedders' bundles beside sentence-transformers, in turns, and measure their error.

python scripts/embedders.py TEXT_FILE BUNDLE...

The texts are runs of the file's words: of every length for the error, and short or overlong for the times. A query is
one short text a call. In a list, sentence-transformers takes its default batches of 32.
"""

import argparse
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

import etkit
from etkit.runtime.bench import timed


def runs(words: list[str], lengths: list[int]) -> list[str]:
    starts = random.Random(0).sample(range(len(words) - max(lengths)), len(lengths))
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def errors(ours: Any, theirs: Any, words: list[str]) -> str:
    context = ours.manifest.limits.context
    texts = runs(words, [0, *np.geomspace(1, 1.2 * context, 99).astype(int)])
    found, expected = ours.embed(texts), theirs.encode(texts)
    relative = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return f"relative error {relative.mean():.2g}, at most {relative.max():.2g}"


def one_by_one(embed: Any, texts: list[str]) -> None:
    for text in texts:
        embed([text])


def speeds(ours: Any, theirs: Any, words: list[str], rounds: int) -> None:
    short, long = runs(words, [4 + n % 12 for n in range(256)]), runs(words, [ours.manifest.limits.context] * 16)
    loads = {
        "a query": (short[:64], one_by_one),
        "a list of short texts": (short, None),
        "a list of long texts": (long, None),
    }
    for name, (texts, way) in loads.items():
        rates: list[list[float]] = [[], []]
        for _ in range(rounds):
            for own, embed in zip(rates, (ours.embed, theirs.encode), strict=True):
                own.append(len(texts) / (timed(way, embed, texts) if way else timed(embed, texts)))
        ours_rate, their_rate = map(statistics.median, rates)
        print(f"  {name:22} {ours_rate:7.1f} texts/s against {their_rate:7.1f}: {ours_rate / their_rate:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only the error")
    args = parser.parse_args()
    words = args.text.read_text(encoding="utf-8").split()
    for bundle in args.bundles:
        ours = etkit.load(bundle)
        theirs = SentenceTransformer(ours.manifest.source.model, device="cpu")
        print(f"{ours.manifest.source.model}, {ours.manifest.precision}: {errors(ours, theirs, words)}", flush=True)
        if args.rounds:
            speeds(ours, theirs, words, args.rounds)


if __name__ == "__main__":
    main()

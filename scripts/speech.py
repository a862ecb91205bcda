"""Time Whisper bundles beside their peers, in turns and on the same threads, and count their word errors.

python scripts/speech.py SOUNDS BUNDLE... [--whisper-cpp BUILD/bin/whisper-cli GGML_FILE] [--ctranslate2 FOLDER]

SOUNDS is the folder of prompts_corpus.py. Every side is greedy, is told the language, and is timed from samples to
text with its model loaded. `pip install faster-whisper` brings CTranslate2, and its `ct2-transformers-converter`
makes FOLDER. whisper.cpp's `convert-h5-to-ggml.py` and `whisper-quantize` make GGML_FILE.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch
import transformers
from prompts_corpus import RATE, talk

import etkit
from etkit.inputs.sounds import read_audio

THREADS = os.cpu_count() or 1
Side = Callable[[np.ndarray], tuple[str, float]]  # the text, and the seconds that it took


def timed(transcribe: Callable[[np.ndarray], str]) -> Side:
    def side(samples: np.ndarray) -> tuple[str, float]:
        started = time.perf_counter()
        return transcribe(samples), time.perf_counter() - started

    return side


def with_etkit(bundle: Path) -> Side:
    model = etkit.load(bundle)
    return timed(lambda samples: model.transcribe(samples, "en").text)


def with_transformers(name: str) -> Side:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)

    def transcribe(samples: np.ndarray) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        [tokens] = model.generate(**features, language="en", return_timestamps=bool(whole))
        return processor.decode(tokens, skip_special_tokens=True)

    return timed(transcribe)


def with_ctranslate2(folder: Path) -> Side:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=THREADS)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    return timed(lambda samples: "".join(segment.text for segment in model.transcribe(samples, **options)[0]))


def with_whisper_cpp(program: Path, file: Path) -> Side:
    def side(samples: np.ndarray) -> tuple[str, float]:
        options = f"--threads {THREADS} --beam-size 1 --best-of 1 --no-fallback --max-context 0 --language en".split()
        with tempfile.NamedTemporaryFile(suffix=".wav") as sound:
            soundfile.write(sound.name, samples, RATE)
            run = subprocess.run(
                [program, "-m", file, *options, sound.name], capture_output=True, text=True, check=True
            )
        times = dict(re.findall(r"(load|total) time = +([\d.]+) ms", run.stderr))
        return re.sub(r"\[.*? --> .*?\]", "", run.stdout), (float(times["total"]) - float(times["load"])) / 1000

    return side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sounds", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--whisper-cpp", type=Path, nargs=2)
    parser.add_argument("--ctranslate2", type=Path)
    parser.add_argument("--clip", type=Path, help="a recording of up to 30 s, to time as well")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    name = etkit.load(args.bundles[0]).manifest.source.model
    sides = {bundle.name: with_etkit(bundle) for bundle in args.bundles} | {"transformers": with_transformers(name)}
    sides |= {"whisper.cpp": with_whisper_cpp(*args.whisper_cpp)} if args.whisper_cpp else {}
    sides |= {"CTranslate2": with_ctranslate2(args.ctranslate2)} if args.ctranslate2 else {}
    spoken, normalized = (
        talk(args.sounds, args.seconds, args.seed),
        transformers.AutoTokenizer.from_pretrained(name).normalize,
    )
    inputs = {"clip": (read_audio(args.clip, RATE, 30), 3 * args.rounds)} if args.clip else {}
    for title, (samples, rounds) in (inputs | {"talk": (spoken.samples, args.rounds)}).items():
        versions = [samples[number:] for number in range(rounds)]  # so that no side can reuse a result
        results = [{side: transcribe(version) for side, transcribe in sides.items()} for version in versions]
        print(f"{title}, {len(samples) / RATE:.0f} s")
        for side, (text, _) in results[0].items():
            seconds = [result[side][1] for result in results]
            errors = (
                f"WER {jiwer.wer(normalized(spoken.text), normalized(text)):.3f}"
                if title == "talk"
                else text.strip()[:60]
            )
            print(f"  {side:14} {statistics.median(seconds):.3f} s ({min(seconds):.3f}-{max(seconds):.3f})  {errors}")


if __name__ == "__main__":
    main()

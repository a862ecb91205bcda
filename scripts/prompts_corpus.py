"""Long recordings of real speech with their words, from Asterisk's prompts (CC BY-SA).

apt-get download asterisk-core-sounds-en asterisk-core-sounds-en-g722, and unpack both into one folder with `dpkg -x`.
"""

import gzip
import random
import re
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

RATE = 16000
_FEWEST_WORDS = 5


@dataclass
class Utterance:
    start: float
    end: float
    text: str


@dataclass
class Talk:
    samples: np.ndarray
    utterances: list[Utterance]

    @property
    def text(self) -> str:
        return " ".join(utterance.text for utterance in self.utterances)


def sentences(folder: Path, language: str = "en") -> list[tuple[Path, str]]:
    """The prompts that are plain sentences."""
    [voice] = folder.glob(f"usr/share/asterisk/sounds/{language}_*")
    [script] = folder.glob(f"usr/share/doc/*/core-sounds-{language}.txt.gz")
    found = []
    for line in gzip.decompress(script.read_bytes()).decode(errors="replace").splitlines():
        name, _, text = line.partition(": ")
        is_plain = len(text.split()) >= _FEWEST_WORDS and not re.search(r"[\[(<*#]", text)
        if is_plain and (voice / f"{name}.g722").is_file():
            found.append((voice / f"{name}.g722", text.strip()))
    return found


def decoded(path: Path) -> np.ndarray:
    with av.open(str(path), format="g722") as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]).astype(np.float32) / 32768


def talk(folder: Path, seconds: float, seed: int, language: str = "en", longest_pause: float = 0.8) -> Talk:
    """Sentences in a seeded order, with pauses of any length up to the longest."""
    chance, prompts = random.Random(seed), sentences(folder, language)
    chance.shuffle(prompts)
    parts, utterances, length = [], [], 0.0
    for path, text in prompts:
        sound, pause = decoded(path), np.zeros(round(chance.uniform(0, longest_pause) * RATE), np.float32)
        parts += [sound, pause]
        utterances.append(Utterance(length, length + len(sound) / RATE, text))
        length += (len(sound) + len(pause)) / RATE
        if length >= seconds:
            break
    return Talk(np.concatenate(parts), utterances)

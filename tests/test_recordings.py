"""Long recordings, their pauses and their subtitles, without a model."""

import html
import re

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings, strategies

import etkit
from etkit.inputs import synthetic
from etkit.inputs.pauses import Sound
from etkit.inputs.sounds import Recording, read_audio
from etkit.runtime.replies import Segment
from etkit.runtime.subtitles import subtitles

pytestmark = pytest.mark.quick

RATE = 16000
seeded = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def test_a_recording_in_any_steps_is_the_whole_file(tmp_path):
    stereo = np.random.default_rng(0).uniform(-0.5, 0.5, (70 * 22050, 2))
    soundfile.write(tmp_path / "a.flac", stereo, 22050)
    whole = read_audio(tmp_path / "a.flac", RATE, 99)

    @seeded
    @given(strategies.integers(50000, 600000), strategies.floats(0.3, 1), strategies.booleans())
    def check(window, share, is_file):
        recording, parts = Recording(tmp_path / "a.flac" if is_file else whole, RATE), []
        while len(ahead := recording.ahead(window)):
            parts.append(ahead[: round(window * share)])
            recording.skip(len(parts[-1]))
        assert np.array_equal(np.concatenate(parts), whole) and recording.seconds == pytest.approx(70)

    check()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (np.zeros(0), "no samples"),
        (np.zeros((2, 99)), "one channel"),
        ([0.1], "type list"),
        ("gone.wav", "No such file"),
    ],
)
def test_what_is_no_recording_is_refused(source, words):
    with pytest.raises(etkit.UsageError, match=words):
        Recording(source, RATE)


@seeded
@given(strategies.floats(-6, -0.5), strategies.integers(1, 480000), strategies.integers(0, 99))
def test_steady_noise_is_no_sound(decades, length, seed):
    noise = np.random.default_rng(seed).normal(0, 10**decades, length).astype(np.float32)
    assert Sound(noise, RATE).start() is None


@seeded
@given(strategies.floats(-2.5, 0), strategies.floats(1, 9))
def test_a_voice_and_its_pause_are_found_at_any_loudness(decades, lead):
    voice = synthetic.sound(3, 4, RATE) + 0.05 * np.sin(np.arange(4 * RATE) * 0.1)
    parts = [np.zeros(round(lead * RATE)), voice, np.zeros(RATE // 4), voice]
    sound = Sound((np.concatenate(parts) * 10**decades).astype(np.float32), RATE)
    assert sound.start() == pytest.approx(lead, abs=0.3)
    assert lead + 4 <= sound.pause(lead + 1, lead + 7) <= lead + 4.25


def test_subtitles():
    segments = [Segment(0.5, 59.9996, "Fish & chips"), Segment(3661.25, 3662, "word " * 10)]
    lines = "word word word word word word word word\nword word\n"
    assert subtitles(segments, "srt") == (
        f"1\n00:00:00,500 --> 00:01:00,000\nFish & chips\n\n2\n01:01:01,250 --> 01:01:02,000\n{lines}"
    )
    assert subtitles(segments[:1], "vtt") == "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\nFish &amp; chips\n"
    assert (subtitles([], "srt"), subtitles([], "vtt")) == ("", "WEBVTT\n")


@seeded
@given(strategies.lists(strategies.sampled_from(["<b>", "-->", "\n\n", "&amp;", "{\\an8}", "word", " "]), min_size=1))
def test_any_text_stays_the_text_of_its_cues(parts):
    text = "A" + "".join(parts)
    for form, unescape in {"srt": lambda cue: cue.replace("\N{WORD JOINER}", ""), "vtt": html.unescape}.items():
        cues = subtitles([Segment(0, 1, text)], form).removeprefix("WEBVTT\n\n").split("\n\n")
        shown = " ".join(re.fullmatch(r"(?:\d+\n)?\S+ --> \S+\n(.+)", cue, re.DOTALL)[1] for cue in cues)
        assert unescape(shown).split() == text.split() and not re.search(r"-->|<b", shown)


@pytest.mark.parametrize("damage", ["hole", "cut"])
def test_a_flac_that_has_lost_sound_is_refused(damage, tmp_path):
    soundfile.write(tmp_path / "a.flac", synthetic.sound(0, 10, 16000), 16000)
    data = (tmp_path / "a.flac").read_bytes()
    half, fifth = len(data) // 2, len(data) // 5
    (tmp_path / "a.flac").write_bytes(data[:half] + (bytes(fifth) + data[half + fifth :]) * (damage == "hole"))
    with pytest.raises(etkit.UsageError, match=r"damaged, or cut short|Invalid data"):
        read_audio(tmp_path / "a.flac", 16000, 30)


def test_a_long_segment_becomes_cues_of_two_lines():
    words = " ".join(f"word{number}" for number in range(40))
    cues = [cue.splitlines() for cue in subtitles([Segment(10, 30, words)], "srt").split("\n\n")]
    assert " ".join(line for cue in cues for line in cue[2:]) == words and max(map(len, cues)) == 4
    times = [time for cue in cues for time in cue[1].split(" --> ")]
    assert times == sorted(times) and (times[0], times[-1]) == ("00:00:10,000", "00:00:30,000")

"""Real Whisper on spoken words. A speech synthesizer reads texts of the tests' own."""

import copy
import functools
import itertools
import re
import tracemalloc

import app_loops
import jiwer
import numpy as np
import piper
import pytest
import soundfile
import torch
import torchaudio
import transformers
from helpers import cli
from huggingface_hub import hf_hub_download

import etkit

pytestmark = pytest.mark.xdist_group("transcripts")

BASE, RATE = "openai/whisper-base", 16000
SENTENCES = [
    "The ferry left at dawn with a few passengers and a crate of apples.",
    "Halfway across the water, a thick fog came down around them.",
    "The captain slowed the engines until the boat hardly moved.",
    "A woman opened her basket and shared some bread with the children.",
    "Somewhere to the north they could hear a church bell ringing.",
    "When the sun broke through, the island was much closer than anyone expected.",
    "People gathered their bags and waited near the gate.",
    "On the shore an old man was painting his kitchen door green.",
    "He waved his brush at them and went back to work.",
    "The market had already opened, and the square smelled of coffee.",
    "By the afternoon everybody had forgotten about the weather.",
    "Only the captain wrote it down in his little black book.",
]


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def hiss(seconds, level=0.02):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype(np.float32)


@pytest.fixture(scope="module")
def spoken():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = piper.PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))

    @functools.cache
    def say(text, accent="en"):
        voice.config.espeak_voice = accent
        chunks = voice.synthesize(text, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
        sound = torch.cat([torch.from_numpy(chunk.audio_float_array) for chunk in chunks])
        return 0.5 * torchaudio.functional.resample(sound, voice.config.sample_rate, RATE).numpy()

    return say


@pytest.fixture(scope="module")
def folder(bundle):
    return bundle(BASE, quantize="int8")


@pytest.fixture(scope="module")
def model(folder):
    return etkit.load(folder)


@pytest.fixture(scope="module")
def errors(model):
    """How many words are lost, added and changed."""

    def count(truth, text):
        found = jiwer.process_words(model.tokenizer.normalize(truth), model.tokenizer.normalize(text))
        return found.deletions, found.insertions, found.substitutions

    return count


@pytest.mark.parametrize("options", [{}, {"language": "en"}, {"language": "de", "task": "translate"}], ids=str)
def test_float32_gives_transformers_tokens(options, bundle, original, spoken):
    model = etkit.load(bundle(BASE))
    sound = spoken("Guten Morgen. Das Wetter ist heute sehr gut.", "de") if "task" in options else spoken(SENTENCES[0])
    inputs = model.processor(sound, sampling_rate=RATE, return_tensors="pt")
    ours, theirs = (one.generate(**inputs, **options) for one in (model, original(BASE)))
    assert ours.tolist() == theirs.tolist() and ours.shape[1] > 5


@pytest.mark.parametrize(("lead", "pause"), [(0, 0), (1.7, 0), (3.1, 0.4)])
def test_no_word_is_lost_or_repeated_between_windows(lead, pause, model, spoken, errors):
    sentences = [*SENTENCES[round(lead) :], *reversed(SENTENCES)]
    sound = np.concatenate([silence(lead), *itertools.chain(*((spoken(text), silence(pause)) for text in sentences))])
    reply = model.transcribe(sound)
    lost, added, changed = errors(" ".join(sentences), reply.text)
    assert len(sound) > 70 * RATE and (lost, added) == (0, 0) and changed <= 5
    assert reply.language == "en" and reply.text == " ".join(segment.text for segment in reply.segments)


def test_a_sentence_that_is_said_again_is_written_again(model, spoken, errors):
    reply = model.transcribe(np.tile(spoken(SENTENCES[2]), 12))
    assert errors(" ".join([SENTENCES[2]] * 12), reply.text)[:2] == (0, 0)


@pytest.mark.parametrize(
    "sound", [silence(0.001), silence(70), hiss(70), np.concatenate([silence(5), hiss(9), silence(3), hiss(6, 0.1)])],
    ids=["a moment", "silence", "hiss", "bursts"],
)  # fmt: skip
def test_nothing_is_invented_in_silence(sound, model):
    reply = model.transcribe(sound)
    assert (reply.text, reply.segments, reply.language, reply.finish_reason) == ("", [], None, "stop")


def test_segments_have_the_times_of_their_words(model, spoken, errors):
    first, second = spoken(SENTENCES[3]), spoken(SENTENCES[4])
    sound = np.concatenate([silence(41), first, silence(55), second, silence(33)])
    reply = model.transcribe(sound + hiss(140, 0.002)[: len(sound)])
    assert errors(" ".join(SENTENCES[3:5]), reply.text) == (0, 0, 0)
    lengths = [len(part) / RATE for part in (first, second)]
    expected = [41, 41 + lengths[0], 96 + lengths[0], 96 + sum(lengths)]
    assert [time for segment in reply.segments for time in (segment.start, segment.end)] == pytest.approx(
        expected, abs=1
    )


def test_memory_does_not_follow_a_files_length(model, spoken, tmp_path):
    def peak(minutes):
        with soundfile.SoundFile(tmp_path / "a.flac", "w", RATE, 1) as file:
            for part in [*[silence(60)] * minutes, spoken(SENTENCES[6])]:
                file.write(part)
        tracemalloc.start()
        [segment] = model.transcribe(tmp_path / "a.flac").segments
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert segment.start == pytest.approx(60 * minutes, abs=1)
        return most

    assert peak(30) < 1.2 * peak(3)


def test_the_command_line(folder, spoken, tmp_path):
    sound = tmp_path / "a.wav"
    soundfile.write(sound, np.concatenate([spoken(SENTENCES[6]), silence(60), spoken(SENTENCES[8])]), RATE)
    plain = cli("transcribe", folder, sound)
    assert "gathered their bags" in plain.out and "Transcribing" in plain.err
    cue = r"2\n00:01:0\d,\d{3} --> 00:01:0\d,\d{3}\nHe waved"
    assert re.search(cue, cli("transcribe", folder, sound, "--format", "srt").out)
    assert cli("transcribe", folder, sound, "-o", tmp_path / "a.vtt").out == ""
    assert (tmp_path / "a.vtt").read_text().startswith("WEBVTT\n\n00:00:00.")
    cli("transcribe", folder, sound, "-o", tmp_path / "a.vtt").assert_error(2, "exists", "--force")
    cut = cli("transcribe", folder, sound, "--json", "--max-new-tokens", 3).json()
    assert (cut["text"].lower(), cut["finish_reason"], cut["language"]) == ("people gathered their", "length", "en")
    soundfile.write(sound, spoken("Guten Morgen. Das Wetter ist heute sehr gut.", "de"), RATE)
    assert "good morning" in cli("transcribe", folder, sound, "--language", "German", "--translate").out.lower()


def test_ctrl_c_keeps_what_there_is(model, spoken):
    def interrupt(text):
        raise KeyboardInterrupt

    reply = model.transcribe(
        np.concatenate([spoken(SENTENCES[6]), silence(40), spoken(SENTENCES[8])]), on_text=interrupt
    )
    assert reply.finish_reason == "interrupted" and "gathered" in reply.text and len(reply.segments) == 1


def test_the_apps_loops_hear_the_words(folder, model, spoken, errors):
    sound = spoken(SENTENCES[7])
    tokens = app_loops.speech_runner(folder, sound, 0, 128)
    assert errors(SENTENCES[7], model.tokenizer.decode(tokens, skip_special_tokens=True)) == (0, 0, 0)
    choices = app_loops.react_native(folder, sound, [model.speech.start_token, *tokens[:-1]]).argmax(1)
    assert choices.tolist()[3:] == tokens[3:]


def test_a_model_for_english_alone(bundle, spoken, errors):
    folder = bundle("openai/whisper-tiny.en", quantize="int4")
    model, sound = etkit.load(folder), spoken(SENTENCES[7])
    by_runner = model.tokenizer.decode(app_loops.speech_runner(folder, sound, 0, 128), skip_special_tokens=True)
    assert errors(SENTENCES[7], model.transcribe(sound, "en-GB").text) == errors(SENTENCES[7], by_runner) == (0, 0, 0)
    with pytest.raises(etkit.UsageError, match="only English"):
        model.transcribe(sound, task="translate")


def test_a_fine_tune_that_has_forgotten_its_timestamps(original, spoken, errors, tmp_path):
    """Most are trained without them. This one also learns to write in capitals."""
    tuned, processor = copy.deepcopy(original("openai/whisper-tiny")), transformers.AutoProcessor.from_pretrained(BASE)
    processor.tokenizer.set_prefix_tokens("en", "transcribe")
    with torch.no_grad():
        clips = [np.concatenate([silence(0.3 * number), spoken(text)]) for number, text in enumerate(SENTENCES[:3])]
        sounds = processor(clips, sampling_rate=RATE, return_tensors="pt")
        heard = tuned.get_encoder()(sounds.input_features).last_hidden_state.split(1)
    optimizer = torch.optim.Adam(tuned.model.decoder.layers.parameters(), 1e-4)
    for text, states in list(zip(SENTENCES, heard, strict=False)) * 16:
        labels = processor.tokenizer(f" {text.upper()}", return_tensors="pt").input_ids[:, 1:]
        tuned(encoder_outputs=(states,), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model = etkit.load(etkit.export(model=tuned, processor=processor, output=tmp_path / "b"))
    reply = model.transcribe(np.concatenate([spoken(SENTENCES[0]), silence(40), spoken(SENTENCES[1])]))
    assert [segment.text for segment in reply.segments] == [text.upper() for text in SENTENCES[:2]]
    assert reply.prompt_tokens == 2 * 4  # each window's prompt asks for no timestamps
    assert reply.segments[0].end < 6 and reply.segments[1].start > 42


@pytest.mark.parametrize(("given", "second"), [("auto", "de"), ("en", "en")])
def test_a_change_of_language_is_followed_unless_one_is_given(given, second, model, spoken, monkeypatch):
    """Told the wrong language, the model would translate. The voice is English, so the detection is told it isn't."""
    languages, logits_after, prompted = model.speech.languages, model.listener.logits_after, []

    def hearing_german(tokens):
        logits = logits_after(tokens).clone()
        if len(tokens) > 1:
            prompted.append(tokens[1])
        elif prompted:
            logits[0, languages["de"]] += 100
        return logits

    monkeypatch.setattr(model.listener, "logits_after", hearing_german)
    reply = model.transcribe(np.concatenate([spoken(SENTENCES[0]), silence(40), spoken(SENTENCES[1])]), language=given)
    assert (reply.language, prompted[0], prompted[-1]) == ("en", languages["en"], languages[second])


def test_the_output_never_replaces_the_recording(folder, tmp_path):
    soundfile.write(tmp_path / "a.wav", silence(1), RATE)
    cli("transcribe", folder, tmp_path / "a.wav", "-o", tmp_path / "a.wav", "--force").assert_error(2, "being read")
    cli("transcribe", folder, tmp_path / "a.wav", "-o", tmp_path / "a.vtt", "--format", "srt").assert_error(2, "vtt")
    assert "No speech" in cli("transcribe", folder, tmp_path / "a.wav").err

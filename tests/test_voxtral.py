"""Audio, on a stand-in with Voxtral's real classes, processor and tokenizer."""

import json
import shutil

import numpy as np
import pytest
import torch
from app_process import run_app
from helpers import ROOT, assert_same_generation, cli, python, write_sound

import etkit
from etkit.inputs import synthetic
from etkit.pte.native import load_program

pytestmark = pytest.mark.xdist_group("voxtral")


def processor_inputs(model, files, text="What is said?"):
    content = [*({"type": "audio", "path": str(file)} for file in files), {"type": "text", "text": text}]
    return dict(model.processor.apply_chat_template([{"role": "user", "content": content}]))


@pytest.mark.parametrize("lengths", [(3,), (30,), (47,), (3, 31), ()])
def test_clips_through_the_api_and_the_command_line(lengths, bundle, original, tmp_path):
    model = etkit.load(bundle("voxtral"))
    files = [write_sound(tmp_path / f"{seconds}.wav", seconds, seconds) for seconds in lengths]
    expected = assert_same_generation(model, original("voxtral"), processor_inputs(model, files), steps=12)
    options = [part for file in files for part in ("--audio", file)]
    reply = cli(
        "generate", bundle("voxtral"), "--prompt", "What is said?", *options, "--max-new-tokens", 12, "--json"
    ).json()
    assert reply["token_ids"] == expected[0, -12:].tolist()


def test_transcription(bundle, original, tmp_path):
    model, file = etkit.load(bundle("voxtral")), write_sound(tmp_path / "a.wav", 5)
    inputs = dict(
        model.processor.apply_transcription_request([synthetic.sound(0, 5, 16000)], "x", "en", 16000, ["WAV"])
    )
    assert model.tokenizer.decode(inputs["input_ids"][0]).endswith("[/INST]lang:en[TRANSCRIBE]")
    expected = assert_same_generation(model, original("voxtral"), inputs, steps=12)
    reply = cli("transcribe", bundle("voxtral"), file, "--language", "EN", "--max-new-tokens", 12, "--json").json()
    assert reply["token_ids"] == expected[0, -12:].tolist()
    cli("transcribe", bundle("voxtral"), file, "--language", "klingon").assert_error(2, "klingon")


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("voxtral", [(3, 1)]),
        ("voxtral", [(30, 1)]),
        ("voxtral", [(30, 3), (15, 0.001)]),
        ("granite-speech", [(2.345, 1)]),
    ],
)
def test_preprocessor_gives_the_processors_features(name, parts, bundle):
    """A clip is taken whole: the floor of a quiet chunk follows the loud one."""
    from etkit.inputs.messages import Message

    samples = np.concatenate([gain * synthetic.sound(0, seconds, 16000) for seconds, gain in parts])
    expected = etkit.load(bundle(name)).prompter.chat([Message("user", "Hi", [samples])])["input_features"]
    features = (
        load_program(bundle(name) / "preprocessor.pte").load_method("forward").call([torch.from_numpy(samples)])[0]
    )
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)


def test_95_seconds_in_the_stock_runner(bundle, tmp_path):
    """Four chunks are more than one call of the decoder takes, and the stock runner divides nothing."""
    file = write_sound(tmp_path / "long.wav", 95)
    [turn] = run_app(
        "stock_multimodal", bundle("voxtral"), "--audio", file, "--say", "Who speaks?", "--max-new-tokens", 10
    )
    assert turn["segments"].count([1, 128, 3000]) == 4
    assert (
        turn["text"] == etkit.load(bundle("voxtral")).chat().send("Who speaks?", audio=[file], max_new_tokens=10).text
    )


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_whispers_real_encoder(quantize, standin, tmp_path):
    folder = etkit.export("voxtral", standin("voxtral", whisper=True), tmp_path / "b", quantize=quantize)
    manifest = etkit.load(folder).manifest
    assert manifest.fidelity["encoder_error"] < {"none": 1e-4, "int8": 0.2}[quantize]
    assert manifest.media[0].audio.max_seconds >= 300 and manifest.limits.context - 300 * 12.5 > 1000


def test_the_published_layout(standin, original, tmp_path):
    """No processor or tokenizer config, a model config that says nothing of tying, and older tensor names."""
    folder = shutil.copytree(standin("voxtral"), tmp_path / "published")
    features = json.loads((folder / "processor_config.json").read_text())["feature_extractor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(features | {"processor_class": "VoxtralProcessor"}))
    (folder / "processor_config.json").unlink()
    (folder / "consolidated.safetensors").write_bytes(b"never read")
    (folder / "params.json").write_text("{}")
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config["text_config"]):
        part.pop("tie_word_embeddings", None)
    config["text_config"] |= {
        "rope_theta": config["text_config"].pop("rope_parameters")["rope_theta"],
        "rope_scaling": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = etkit.load(etkit.export("voxtral", folder, tmp_path / "b", quantize="none"))
    assert_same_generation(
        model, original("voxtral"), processor_inputs(model, [write_sound(tmp_path / "a.wav", 2)]), steps=6
    )


def test_bad_audio(bundle, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "corrupt.mp3").write_bytes(b"not a sound" * 99)
    write_sound(tmp_path / "none.wav", 0), write_sound(tmp_path / "long.wav", 151)
    for name, cause in {
        "empty.wav": "empty",
        "corrupt.mp3": "Invalid",
        "none.wav": "no samples",
        "long.wav": "longer",
        "absent.wav": "No such",
    }.items():
        cli("transcribe", bundle("voxtral"), tmp_path / name).assert_error(2, name, cause, "150 s")


def test_export_memory_follows_neither_depth_nor_context(standin, tmp_path):
    """The deep model's float weights are 450 MB more, and the long context's square would be gigabytes."""
    # Measured from a small process, since a child starts with its parent's peak.
    code = "import sys; from measuring import *; print(measured([*ETKIT, *sys.argv[1:]])['peak_bytes'])"
    peaks = []
    for layers, context in ((1, 3200), (10, 32000)):
        source = standin(
            "qwen3", num_hidden_layers=layers, hidden_size=1024, intermediate_size=4096, max_position_embeddings=32768
        )
        export = ["export", "--model", source, "-o", tmp_path / str(layers), "--context", context, "--no-check"]
        peaks.append(int(python("-c", code, *export, cwd=ROOT / "scripts").out))
    assert peaks[1] - peaks[0] < 150e6

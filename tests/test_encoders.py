"""Which encoders a bundle has, and prompts that mix them."""

import json
import shutil

import pytest
import torch
import transformers
from app_process import run_app
from conftest import WITH_ENCODERS
from helpers import assert_same_generation, cli, templated, token_ids, write_sound
from hypothesis import given, settings, strategies

import etkit
from etkit.capture.families import gemma4_sound
from etkit.inputs import synthetic
from etkit.spec.recipe import read

GEMMA = "gemma4-multimodal"
pytestmark = pytest.mark.xdist_group(GEMMA)


@pytest.fixture
def mixed(tmp_path):
    """A picture, a sound and a picture, with texts among them. The pictures need no resizing."""
    synthetic.picture(0, 480, 336).save(tmp_path / "a.png")
    synthetic.picture(1, 240, 672).save(tmp_path / "b.png")
    sound = write_sound(tmp_path / "a.wav", 2.3)
    files = [("image", tmp_path / "a.png"), ("audio", sound), ("text", "and"), ("image", tmp_path / "b.png")]
    return [("text", "Look:"), *files, ("text", "What is this?")]


def for_transformers(parts):
    return [(kind, synthetic.sound(0, 2.3, 16000) if kind == "audio" else value) for kind, value in parts]


@pytest.mark.parametrize("options", [{}, {"split": True}, {"backend": "pt2"}], ids=str)
def test_a_picture_a_sound_and_a_picture(options, mixed, bundle, original):
    folder = bundle(GEMMA, **options)
    model, inputs = etkit.load(folder), templated(folder, *for_transformers(mixed))
    expected = assert_same_generation(model, original(GEMMA), inputs, steps=8, tolerance=2e-3)[0, -8:].tolist()
    parts = [{"type": kind, "text" if kind == "text" else "path": str(value)} for kind, value in mixed]
    assert model.chat().send(parts, max_new_tokens=8).token_ids == expected
    if options.get("split"):
        assert {"vision_encoder.pte", "audio_encoder.pte"} < set(model.manifest.files)


def test_the_command_line_and_the_stock_runner_keep_the_order(mixed, bundle, original):
    folder = bundle(GEMMA)
    inputs = templated(folder, *for_transformers(mixed))
    reply = original(GEMMA).generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]
    text, short = etkit.load(folder).tokenizer.decode(reply), ["--max-new-tokens", 8]
    options = [f"--{kind}={value}" for kind, value in mixed]
    as_prompts = [option.replace("--text", "--prompt") for option in options]
    assert cli("generate", folder, *as_prompts, *short, "--json").json()["token_ids"] == reply.tolist()
    lines = [f"/{kind} {value}" for kind, value in mixed[:-1]] + [mixed[-1][1]]
    assert cli("chat", folder, *short, stdin="\n".join(lines)).out.strip() == text.strip()
    [turn] = run_app("stock_multimodal", folder, *options[:-1], "--say", mixed[-1][1], *short)
    assert turn["text"] == text


def test_a_single_prompt_goes_after_the_media_wherever_it_is_given(mixed, bundle):
    picture, run = mixed[1][1], ["generate", bundle(GEMMA), "--max-new-tokens", 4, "--json"]
    before, after = cli(*run, "--prompt", "Hi", "--image", picture), cli(*run, "--image", picture, "--prompt", "Hi")
    assert before.json()["token_ids"] == after.json()["token_ids"]


def test_sounds_of_any_two_lengths(bundle, original):
    """The original pads the shorter one, and masks it."""
    model = etkit.load(bundle(GEMMA))

    @settings(max_examples=6, derandomize=True, deadline=None, database=None)
    @given(strategies.lists(strategies.integers(400, 96000), min_size=2, max_size=2))
    def check(lengths):
        clips = [("audio", synthetic.sound(n, 6, 16000)[:length]) for n, length in enumerate(lengths)]
        assert_same_generation(model, original(GEMMA), templated(bundle(GEMMA), *clips), steps=2, tolerance=2e-3)

    check()
    with pytest.raises(etkit.UsageError, match="too short"):
        model.chat().send("Hi", audio=[synthetic.sound(0, 0.005, 16000)])


def test_attention_that_reaches_one_frame_too_far_fails_the_check(standin, tmp_path, monkeypatch):
    def further(module, *args, attend=gemma4_sound._attention, **kwargs):
        monkeypatch.setattr(module, "max_past_horizon", 13)
        return attend(module, *args, **kwargs)

    monkeypatch.setattr(gemma4_sound, "_attention", further)
    with pytest.raises(etkit.CheckError, match="audio"):
        etkit.export(model=standin(GEMMA), output=tmp_path / "b", quantize="none", encoders="audio", clip_seconds=3)


def test_verify_covers_each_encoder_at_several_sizes(bundle, standin):
    verdict = etkit.verify(bundle(GEMMA, context=2048, image_tokens=140), standin(GEMMA), stock=False, steps=2)
    assert verdict.failures() == [] and {"video", "mixed"} < {result.name for result in verdict.results}
    for method in ("vision_encoder", "audio_encoder"):
        calls = [call for result in verdict.results for call in result.run.calls.get(method, [])]
        assert len({call.inputs[0].shape for call in calls}) >= 3


@pytest.mark.parametrize(("choice", "kept", "other"), [("vision", "image", "audio"), ("audio", "audio", "image")])
def test_one_encoder_of_two(choice, kept, other, mixed, standin, tmp_path):
    export = ["export", "--model", standin(GEMMA), "-o", tmp_path / "b", "--quantize", "none", "--context", 1024]
    assert cli(*export, "--encoders", choice).status == 0
    manifest = json.loads((tmp_path / "b/etkit.json").read_bytes())
    assert [medium["modality"] for medium in manifest["media"]] == [kept]
    assert set(manifest["methods"]) == {"token_embedding", "text_decoder", f"{choice}_encoder"}
    cli("generate", tmp_path / "b", f"--{other}", dict(mixed)[other]).assert_error(2, f"no {other} encoder")


@pytest.mark.parametrize("name", WITH_ENCODERS)
def test_without_encoders_any_model_is_a_text_model(name, standin, original, tmp_path):
    folder = etkit.export(model=standin(name), output=tmp_path / "b", quantize="none", encoders="none", context=256)
    model = etkit.load(folder)
    assert (model.manifest.media, list(model.manifest.methods)) == ([], ["forward"])
    assert_same_generation(model, original(name), {"input_ids": token_ids(20)}, steps=4)
    if name in (GEMMA, "smolvlm2"):
        verdict = etkit.verify(folder, standin(name), steps=2)
        assert verdict.failures() == [] and verdict.stock["program"] == "stock_text.py"


@pytest.mark.parametrize(("text", "whole"), [("gemma4", GEMMA), ("qwen3.5", "qwen3.5-vision")])
def test_the_text_recipes_stay_text(text, whole, standin, tmp_path):
    assert read(text).model == read(whole).model
    folder = etkit.export(text, standin(whole), tmp_path / "b", quantize="none", check=False)
    assert etkit.load(folder).manifest.media == []


def test_a_gemma_4_without_towers_is_a_text_model(standin, tmp_path):
    source = standin(GEMMA, vision_config=None, audio_config=None)
    assert etkit.load(etkit.export(model=source, output=tmp_path / "b", quantize="none")).manifest.media == []


@pytest.mark.parametrize(("name", "choice"), [("llava", "audio"), ("llama3", "vision")])
def test_an_encoder_that_the_model_lacks(name, choice, standin, tmp_path):
    outcome = cli("export", "--model", standin(name), "-o", tmp_path / "b", "--encoders", choice)
    outcome.assert_error(2, f"no {choice} encoder")


@pytest.mark.parametrize("part", [{"type": "image", "url": "https://example.com/a.png"}, {"type": "text"}, 3])
def test_a_part_that_is_none(part, bundle):
    with pytest.raises(etkit.UsageError, match="A part of the message"):
        etkit.load(bundle(GEMMA)).chat().send(["Hi", part])


def test_an_option_in_a_part_is_refused(bundle):
    with pytest.raises(etkit.UsageError, match="`detail` has no effect"):
        etkit.load(bundle(GEMMA)).chat().send([{"type": "image", "path": "a.png", "detail": "low"}])


def test_an_apps_features_are_the_processors(bundle):
    from etkit.pte.native import load_program

    model, clip = etkit.load(bundle(GEMMA)), synthetic.sound(0, 1.234, 16000)
    [expected] = model.prompter.prompt(templated(bundle(GEMMA), ("audio", clip))).units
    program = load_program(bundle(GEMMA) / model.manifest.media[1].preprocessor)
    [found] = program.load_method("forward").call([torch.from_numpy(clip)])
    assert found.shape == expected.data.shape and (found - expected.data).abs().max() < 1e-3


def test_a_fine_tunes_tokenizer_doesnt_cut_its_sounds(standin, tmp_path):
    """It is saved with the lengths of its last call in training."""
    source = shutil.copytree(standin(GEMMA), tmp_path / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2048)
    tokenizer.save_pretrained(source)
    model = etkit.load(etkit.export(model=source, output=tmp_path / "b", quantize="none", encoders="audio"))
    turn = model.prompter.message([("audio", synthetic.sound(0, 2, 16000))])
    assert [len(unit.positions) for unit in model.prompter.prompt(model.prompter.chat([turn])).units] == [50]

"""Published weights, which these tests download."""

import av
import pytest
import torch
from app_process import run_app
from helpers import (
    GPT2,
    SMOLLM2,
    SMOLVLM,
    STORY,
    assert_same_generation,
    cli,
    stock_runner,
    stock_text,
    templated,
    write_video,
)
from PIL import Image

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message

smollm2, smolvlm = pytest.mark.xdist_group("SmolLM2"), pytest.mark.xdist_group("SmolVLM")
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TURNS = ["What is the capital of France? Answer briefly.", "And of Japan?", "Say 'thank you' in French."]


def reference_replies(model, reference, turns, limit):
    """transformers' replies, each on the whole conversation so far."""
    messages, replies = [], []
    for turn in turns:
        inputs = model.prompter.chat(messages := [*messages, turn])
        out = reference.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert out[-1].item() in model.manifest.stop_tokens
        replies.append(model.tokenizer.decode(out, skip_special_tokens=True))
        messages.append(Message("assistant", replies[-1].lstrip(" ")))
    return replies


@smollm2
def test_smollm2_generates_as_transformers(bundle, original):
    model, reference = etkit.load(bundle(SMOLLM2)), original(SMOLLM2)
    chat = model.prompter.chat([Message("user", STORY * 7 + "What happens next?")])
    assert chat["input_ids"].shape[1] > 2 * model.manifest.limits.max_input_length
    for inputs in ({"input_ids": torch.tensor([[504]])}, chat):
        assert_same_generation(model, reference, inputs, steps=64)
    assert_same_generation(model, reference, chat, do_sample=True, top_k=40, top_p=0.9, repetition_penalty=1.2)


@smollm2
def test_smollm2_over_three_turns(bundle, original):
    """Every runner stops at each turn's end, with transformers' text."""
    model = etkit.load(bundle(SMOLLM2))
    expected = reference_replies(model, original(SMOLLM2), [Message("user", text) for text in TURNS], 100)
    chat = model.chat()
    assert [chat.send(text).text for text in TURNS] == expected
    for program in ("stock_text", "bare_loop"):
        turns = run_app(program, bundle(SMOLLM2), *(part for text in TURNS for part in ("--say", text)))
        assert [(turn["text"], turn["stopped"]) for turn in turns] == [(text, True) for text in expected]


@smollm2
def test_stock_runner_around_the_chunk_size(bundle, original):
    """The file takes as many tokens a call as it advertises."""
    runner, model = stock_runner(bundle(SMOLLM2)), etkit.load(bundle(SMOLLM2))
    size, story = model.manifest.limits.max_input_length, model.tokenizer.encode(STORY * 9)
    for length in (size - 1, size, size + 1, 2 * size):
        expected = original(SMOLLM2).generate(torch.tensor([story[:length]]), max_new_tokens=4, do_sample=False)
        assert model.tokenizer.encode(prompt := model.tokenizer.decode(story[:length])) == story[:length]
        assert stock_text(runner, prompt, 4) == model.tokenizer.decode(expected[0, length:])
        runner.reset()


def test_smollm2_in_int8(bundle):
    folder = bundle(SMOLLM2, quantize="int8")
    assert "Paris" in cli("generate", folder, "--prompt", TURNS[0], "--json").json()["text"]
    assert etkit.load(folder).manifest.fidelity["kl"] < 0.04


def test_smollm2_in_int4(bundle):
    """int4 can stay fluent and lose its tool calls, so the loss is measured on one, and on chat."""
    folder = bundle(SMOLLM2, quantize="int4")
    verdict = etkit.verify(folder).to_dict()
    assert verdict["passed"] and (folder / "model.pte").stat().st_size <= 90e6
    assert all(case["kl"] < 0.25 for case in verdict["cases"] if case["name"] in ("chat", "tool call"))


@pytest.mark.parametrize(("name", "most"), [(SMOLLM2, 0.2), (GPT2, 0.1)])
def test_int4_without_calibration_passes_its_check(name, most, bundle):
    """Rounding to nearest does badly in a turned stream; and GPT-2's outliers need turning somewhere."""
    assert etkit.load(bundle(name, quantize="int4", calibration="none")).manifest.fidelity["kl"] < most


def test_a_bad_int4_build_is_refused(tmp_path):
    rules = [{"match": "*", "quantize": "int4", "group": 0}]  # the table too
    with pytest.raises(etkit.CheckError, match="int8"):
        etkit.export("smollm2", output=tmp_path / "b", quantize="int4", calibration="none", rules=rules)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_gpt2_passes_verify(quantize, bundle):
    assert etkit.verify(bundle(GPT2, quantize=quantize)).failures() == []
    weights = etkit.load(bundle(GPT2, quantize=quantize)).manifest.weights
    assert weights["int8" if quantize == "int8" else "float32"] > 0.98 * sum(weights.values())  # Conv1D layers too


@smolvlm
def test_smolvlm_generates_as_transformers(bundle, original):
    model = etkit.load(bundle(SMOLVLM))
    pictures = [synthetic.picture(1, 600, 250), synthetic.picture(2, 200, 300)]
    model.processor.image_processor.size = {"longest_edge": 512}  # one tile a picture keeps this short
    inputs = model.prompter.chat([Message("user", "Compare these.", pictures)])
    assert_same_generation(model, original(SMOLVLM), inputs, steps=32, tolerance=2e-3)


def red_then_blue(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, width=320, height=180, pix_fmt="yuv420p")
        for colour in ["red"] * 10 + ["blue"] * 10:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (320, 180), colour))))
        container.mux(stream.encode())
    return path


def test_smolvlm2_reads_a_picture_and_a_video(bundle, tmp_path):
    folder, video = bundle(SMOLVLM2, quantize="int8"), red_then_blue(tmp_path / "a.mp4")
    model, question = etkit.load(folder), "Which two colours does the video show?"
    assert "red" in model.chat().send("What colour is this?", Image.new("RGB", (512, 96), "red")).text.lower()
    [turn] = run_app("stock_multimodal", folder, "--video", video, "--say", question)
    for text in (turn["text"], model.chat().send(question, videos=[video]).text):
        assert "red" in text.lower() and "blue" in text.lower()


def test_smolvlm2_on_a_video_generates_as_transformers(bundle, original, tmp_path):
    inputs = templated(SMOLVLM2, ("video", write_video(tmp_path / "a.mp4", 12)), ("text", "Describe this video."))
    assert_same_generation(etkit.load(bundle(SMOLVLM2)), original(SMOLVLM2), inputs, steps=16, tolerance=2e-3)


@smolvlm
def test_smolvlm_over_three_turns_in_the_stock_runner(bundle, original, tmp_path):
    model, texts = etkit.load(bundle(SMOLVLM)), ["Is there any text? Answer yes or no.", "Is it a cat?", "Is it a car?"]
    synthetic.picture(1, 2048, 512).save(tmp_path / "wide.png")
    turns = [Message("user", text, model.prompter.read([tmp_path / "wide.png"] * (text is texts[0]))) for text in texts]
    expected = reference_replies(model, original(SMOLVLM), turns, 60)
    options = ["--image", tmp_path / "wide.png", *(part for text in texts for part in ("--say", text))]
    assert [turn["text"] for turn in run_app("stock_multimodal", bundle(SMOLVLM), *options)] == expected

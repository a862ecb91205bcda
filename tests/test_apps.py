"""A bundle in an app: the stock runners, driven by what the bundle publishes."""

import json

import pytest
import torch
from app_process import run_app
from conftest import CHUNK, CONTEXT
from helpers import STORY, cli, stock_runner, stock_text, write_sound

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message

TEXTS = ["What is this?", "Tell me more.", "And this one?"]


def files_for(model, tmp_path):
    if model.manifest.media[0].audio:
        return [write_sound(tmp_path / f"{n}.wav", 2 + n, n) for n in range(3)]
    for n in range(3):  # at sizes that need no resizing, where an app's filter may differ
        synthetic.picture(n, *([48, 48] if model.manifest.media[0].bidirectional else [64, 32])).save(
            tmp_path / f"{n}.png"
        )
    return [tmp_path / f"{n}.png" for n in range(3)]


@pytest.mark.parametrize("program", ["stock_multimodal", "bare_loop"])
@pytest.mark.parametrize("name", ["voxtral", "gemma3-vision", "smolvlm"])
def test_three_turns_with_media(name, program, bundle, original, tmp_path):
    """The bundle alone is enough to build each prompt: two pictures or clips, text alone, then one more."""
    folder = bundle(name, context=2048, chunk=64)
    model = etkit.load(folder)
    files, kind = files_for(model, tmp_path), model.manifest.media[0].modality
    attached = [files[:2], [], files[2:]]
    options = [
        part
        for text, own in zip(TEXTS, attached, strict=True)
        for part in (*(f"--{kind}={f}" for f in own), "--say", text)
    ]
    turns = run_app(program, folder, "--max-new-tokens", 6, *options)
    # A random model's reply doesn't tokenize back to its ids, so the reference gets the ids that the runner had.
    messages, fed, tokenizer = [], [], model.tokenizer
    for text, own, turn in zip(TEXTS, attached, turns, strict=True):
        messages.append(Message("user", text, model.prompter.read(**{"audio" if kind == "audio" else "images": own})))
        inputs = model.prompter.chat(messages)
        whole = inputs["input_ids"][0].tolist()
        fed += whole[end_of_last_reply(whole, tokenizer) if fed else 0 :]
        inputs = {
            "input_ids": torch.tensor([fed]),
            model.manifest.media[0].input_name: inputs[model.manifest.media[0].input_name],
        }
        if model.manifest.media[0].bidirectional:
            inputs["token_type_ids"] = (inputs["input_ids"] == model.manifest.media[0].placeholder_id).long()
        reply = original(name).generate(**inputs, max_new_tokens=6, do_sample=False)[0, len(fed) :].tolist()
        assert turn["text"] == tokenizer.decode(reply)
        fed += reply
        messages.append(Message("assistant", "Reply"))


def end_of_last_reply(ids, tokenizer):
    """Mistral's template ends only the assistant's turns with EOS; the stand-ins' ends every turn with it."""
    stops = [index for index, token in enumerate(ids) if token == tokenizer.eos_token_id]
    return stops[-1 if type(tokenizer).__name__.startswith("Mistral") else -2]


def test_1500_tokens_of_text_in_the_multimodal_runner(bundle):
    folder, text = bundle("llava", context=2048, chunk=128), (STORY * 19).strip()
    expected = etkit.load(folder).chat().send(text, max_new_tokens=8)
    [turn] = run_app("stock_multimodal", folder, "--say", text, "--max-new-tokens", 8)
    assert expected.prompt_tokens >= 1500 and turn["text"] == expected.text


def test_text_without_spaces_is_never_cut_inside_a_special_token(bundle):
    folder = bundle("llava", context=2048, chunk=128)
    turns = run_app("stock_multimodal", folder, "--max-new-tokens", 1, *(f"--say={'語' * n}" for n in range(34, 42)))
    assert all(
        sum(segment.count("<eos>") for segment in turn["segments"]) == 1 + (turn is not turns[0]) for turn in turns
    )


def test_a_system_message_and_one_bos(bundle):
    """The template writes the BOS, and the tokenizer must not add a second."""
    model = etkit.load(bundle("llama3"))
    [turn] = run_app("stock_text", bundle("llama3"), "--system", "Be brief.", "--say", "Hi", "--max-new-tokens", 8)
    ids = model.prompter.chat([Message("system", "Be brief."), Message("user", "Hi")])["input_ids"][0].tolist()
    assert model.tokenizer.encode(turn["segments"][0], add_special_tokens=False) == ids
    assert turn["text"] == model.chat("Be brief.").send("Hi", max_new_tokens=8).text
    assert ids.count(model.tokenizer.bos_token_id) == model.prompter.raw("Hi")["input_ids"][0].tolist().count(1) == 1


def test_a_split_bundle_in_the_bare_loop(bundle, standin):
    stock = etkit.verify(bundle("smolvlm", split=True), standin("smolvlm")).stock
    assert (stock["program"], stock["problem"]) == ("bare_loop.py", None) and stock["text"]


@pytest.mark.parametrize("name", ["llama3", "mistral", "lfm2"])
def test_a_full_context_is_an_error_and_a_reset_mends_it(name, bundle):
    """The stock runner counts no positions itself. Mistral has only rings, which would go on for ever."""
    runner = stock_runner(bundle(name))
    first = stock_text(runner, "<bos>" + STORY, 5)
    with pytest.raises(RuntimeError):
        for _ in range(CONTEXT // 40):
            stock_text(runner, STORY, 5)
    runner.reset()
    assert stock_text(runner, "<bos>" + STORY, 5) == first


def test_limits_are_errors_in_the_multimodal_runner(bundle):
    runner = stock_runner(bundle("gemma3-vision"), "MultimodalRunner")
    from executorch.extension.llm.runner import make_image_input, make_text_input

    short = [make_image_input(torch.ones(1, 3, 48, 48)), make_text_input("Hi")]
    first = stock_text(runner, short, 5)
    for too_much in ([make_text_input("<bos>" * (CHUNK + 1))], short * CONTEXT):
        runner.reset()
        with pytest.raises(RuntimeError):
            stock_text(runner, too_much, 5)
    runner.reset()
    assert stock_text(runner, short, 5) == first


def test_logits_cover_a_larger_tokenizer(standin, tmp_path):
    from standin_processors import make_tokenizer
    from transformers import AutoModelForCausalLM

    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<{n}>" for n in range(20)])
    model = etkit.load(
        etkit.export(
            model=AutoModelForCausalLM.from_pretrained(standin("qwen3")), processor=tokenizer, output=tmp_path / "b"
        )
    )
    logits = model.programs["forward"](torch.tensor([[5]]), torch.tensor([0]))[0, 0]
    assert len(logits) == len(tokenizer) and logits[704:].max() < logits[:704].min() - 100


def test_the_readme_has_this_bundles_facts(bundle):
    """An app that links too little finds out only when it loads the file."""
    text, device = (bundle("voxtral") / "README.md").read_text(), etkit.load(bundle("voxtral")).manifest.device
    for fact in (
        "sounds = listOf(Sound(",
        "sounds: [sound]",
        "openChat(folder",
        "executorch-android:1.5.1",
        '"<s>[INST][BEGIN_AUDIO]"',
        "not been compiled",
        "tekken.json",
    ):
        assert fact in text
    assert {"backend_xnnpack", "kernels_llm"} <= set(device.libraries) and all(
        f"`{name}`" in text for name in device.libraries
    )


def test_inspect_a_bundle(bundle):
    report = cli("inspect", bundle("gemma3-vision"), "--json").json()["model.pte"]
    assert list(report["methods"]) == ["token_embedding", "text_decoder", "vision_encoder"]
    assert sum(report["bytes"].values()) == (bundle("gemma3-vision") / "model.pte").stat().st_size
    assert report["constants"]["get_max_seq_len"] == CHUNK and report["problems"] == []
    assert "llama::update_cache.out" in cli("inspect", bundle("gemma3-vision")).out


def test_inspect_someone_elses_file(tmp_path):
    from executorch.exir import to_edge

    class Decoder(torch.nn.Module):
        def forward(self, ids, position):
            return (ids + position).float(), ids

    program = torch.export.export(Decoder(), (torch.ones(1, 4, dtype=torch.int64), torch.arange(4)))
    constants = {"get_max_seq_len": 5, "enable_dynamic_shape": True}
    (tmp_path / "a.pte").write_bytes(to_edge(program, constant_methods=constants).to_executorch().buffer)
    problems = json.dumps(cli("inspect", tmp_path / "a.pte", "--json").json()["a.pte"]["problems"])
    assert "`get_eos_ids` is missing" in problems and "more than one output" in problems and "advertises 5" in problems
    (tmp_path / "b.pte").write_bytes((tmp_path / "a.pte").read_bytes()[:60])
    cli("inspect", tmp_path / "b.pte").assert_error(1, "b.pte")

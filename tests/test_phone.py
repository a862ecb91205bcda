"""What differs on a phone, or shows only in an app that is used for a while."""

import datetime
import json
import time

import pytest
import torch
import transformers
from app_process import run_app
from helpers import python, with_weights
from standin_processors import make_tokenizer
from standin_shapes import TINY

import etkit
from etkit.pte.file import read_program

LOGITS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
# Android and iOS build XNNPACK with its weights cache on, and the wheel with it off. It has no switch in Python.
WITH_THE_WEIGHTS_CACHE = """
import ctypes, sys, torch, etkit
from etkit.pte.native import runtime
from etkit.pte.schema import installed
runtime()
setting = ctypes.create_string_buffer(b"weight_cache_enabled".ljust(64, b"\\0") + b"\\1", 324)
library = ctypes.CDLL(str(installed("lib/libexecutorch.so")))
switch = library["_ZN10executorch7runtime10set_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"]
assert not switch(b"XnnpackBackend", setting, ctypes.c_size_t(1))
models = [etkit.load(folder) for folder in sys.argv[1:]]
print([model.programs["forward"](torch.tensor([[120, 121]]), torch.arange(2)).tolist() for model in models])
"""


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4", "calibration": "none"}], ids=str)
def test_equal_integers_with_other_scales_under_the_weights_cache(options, standin, tmp_path):
    """Within one model, and between two that an app has loaded."""
    down = "model.layers.{}.mlp.down_proj.weight".format
    folders = []
    for factor in (2, 0.5):
        source = with_weights(
            standin("qwen3"), tmp_path / f"m{factor}", lambda w, f=factor: w | {down(1): w[down(0)] * f}
        )
        folders.append(etkit.export(model=source, output=tmp_path / f"b{factor}", **options))
    outcome = python("-c", WITH_THE_WEIGHTS_CACHE, *folders)
    call = torch.tensor([[120, 121]]), torch.arange(2)
    assert json.loads(outcome.out) == [etkit.load(folder).programs["forward"](*call).tolist() for folder in folders]


def cache_types(folder):
    [plan] = [plan for plan in read_program(folder / "model.pte")["execution_plan"] if len(plan["inputs"]) == 2]
    tensors = [value["val"] for value in plan["values"] if value["val_type"] == "Tensor"]
    last_arena = len(plan["non_const_buffer_sizes"]) - 1  # the model's states; what drafting keeps lies before it
    states = [tensor for tensor in tensors if tensor.get("allocation_info", {}).get("memory_id") == last_arena]
    return [state["scalar_type"] for state in states if state["sizes"][::2] == [1, 1] and len(state["sizes"]) == 4]


def test_one_rare_token_with_values_past_float16(standin, original, tmp_path):
    def plant(weights):
        weights["model.embed_tokens.weight"][:, 0], weights["model.embed_tokens.weight"][699] = 0, torch.eye(64)[0]
        weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 2e4
        weights["model.layers.0.self_attn.o_proj.weight"] /= 2e4
        return weights

    source, ids = with_weights(standin("mistral"), tmp_path / "m", plant), torch.tensor([[120, 699, 121]])
    folder = etkit.export(model=source, output=tmp_path / "b")
    ours, theirs = (model.generate(ids, **LOGITS).logits[0] for model in (etkit.load(folder), original(source)))
    assert torch.cosine_similarity(ours, theirs) > 0.99
    assert cache_types(folder).count("FLOAT") == 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TINY])
def test_ordinary_caches_are_proved_to_fit_float16(name, bundle):
    assert set(cache_types(bundle(name, quantize="int8"))) == {"HALF"}


def scripted(standin, tmp_path, tokenizer, reply):
    """A model that follows each token of `reply` with the next, whatever came before."""
    model = transformers.AutoModelForCausalLM.from_pretrained(standin("qwen3"))
    chain = tokenizer.convert_tokens_to_ids(["Ċ", *reply])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 0 if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")) else 1
        model.lm_head.weight[chain[1:]] = model.model.embed_tokens.weight[chain[:-1]]
    return etkit.export(model=model, processor=tokenizer, output=tmp_path / "b", quantize="none")


def test_a_reply_keeps_its_markers_and_stops_at_the_templates_end_of_turn(standin, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<eos>", " <end_of_utterance>")
    folder = scripted(standin, tmp_path, tokenizer, ["<|vision_start|>", "x", "<end_of_utterance>", "y", "<eos>"])
    model, pieces = etkit.load(folder), []
    reply = model.chat().send("Hi", on_text=pieces.append)
    [turn] = run_app("stock_text", folder, "--say", "Hi")
    assert reply.text == "".join(pieces) == turn["text"] == "<|vision_start|>x" and reply.finish_reason == "stop"
    assert list(model.manifest.stop_tokens.values()) == ["<eos>", "<end_of_utterance>"]
    # generate() is transformers', which knows only the settings.
    assert model.tokenizer.decode(model.generate(torch.tensor([tokenizer.encode("\n")]))[0]).endswith("y<eos>")


def test_a_turn_that_ends_in_plain_words(standin, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<eos>", "#%")
    folder = scripted(standin, tmp_path, tokenizer, ["x", "#", "%", "y", "<eos>"])
    pieces = []
    reply = etkit.load(folder).chat().send("Hi", on_text=pieces.append)
    [turn] = run_app("stock_text", folder, "--say", "Hi")
    assert reply.text == "".join(pieces) == turn["text"] == "x" and len(reply.token_ids) == 3
    assert '"#%"' in (folder / "README.md").read_text()


def dated(standin, tmp_path, expression):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "Today is {{ " + expression + " }}." + tokenizer.chat_template
    return etkit.export(model=standin("llama3"), processor=tokenizer, output=tmp_path / "b", check=False)


def test_an_app_fills_in_the_date(standin, tmp_path):
    folder = dated(standin, tmp_path, "strftime_now('%d %B %Y at noon')")
    dates = etkit.load(folder).manifest.device.prompt["dates"]
    assert [forms["pattern"] for forms in dates.values()] == ["dd MMMM yyyy 'at' 'noon'"]
    for file in ("etkit.json", "README.md"):
        assert time.strftime("%B %Y") not in (folder / file).read_text()
    [turn] = run_app("stock_text", folder, "--say", "Hi", "--max-new-tokens", 1)
    days = [datetime.date.today() - datetime.timedelta(n) for n in (0, 1)]  # midnight may pass
    assert turn["segments"][0].startswith(tuple(f"Today is {day:%d %B %Y} at noon.<bos>" for day in days))


def test_a_template_that_computes_with_the_date_has_no_fixed_pieces(standin, tmp_path):
    with pytest.warns(UserWarning, match="no fixed pieces"):
        folder = dated(standin, tmp_path, "strftime_now('%Y') | int - 1")
    assert "Today is" not in (folder / "etkit.json").read_text()
    assert etkit.verify(folder, standin("llama3"), prompts="Hi", steps=2).stock["skipped"]

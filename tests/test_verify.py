"""`etkit verify` finds planted faults, and says where they are."""

import shutil
from unittest import mock

import pytest
import torch
from helpers import STORY, cli, with_weights

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message
from etkit.inputs.stitching import Stitcher
from etkit.runtime.decoder import Decoder
from etkit.verification.stock import difference


def swap_layers(weights):
    return {
        name.replace("layers.0.", "@").replace("layers.1.", "layers.0.").replace("@", "layers.1."): w
        for name, w in weights.items()
    }


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_two_layers_swapped(quantize, standin, tmp_path):
    wrong = etkit.export(
        model=with_weights(standin("llama3"), tmp_path / "m", swap_layers), output=tmp_path / "b", quantize=quantize
    )
    outcome = cli("verify", wrong, "--model", standin("llama3"), "--no-stock")
    assert outcome.status == 1
    assert "'chat' differs in the prefill, first at position 36" in outcome.out


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_positions_off_by_one(quantize, bundle, standin):
    step = Decoder.step

    def overwriting_the_last_key(self, token):
        if len(self._keys) == self._reached == len(self._prompt.input_ids):
            self._keys.pop()
        return step(self, token)

    folder = bundle("gpt2", quantize=quantize)
    with mock.patch.object(Decoder, "step", overwriting_the_last_key):
        result = etkit.verify(folder, standin("gpt2"), stock=False).results[0]
    assert (result.fault, result.fault_position) == ("decode", result.prompt_tokens + 1)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_image_embeddings_shifted(quantize, bundle, standin):
    embed, folder = Stitcher.embed, bundle("llava", quantize=quantize)

    def shifted(self, chunk):
        for unit in self._units:
            unit.positions = unit.positions.sort().values.roll(1)
        return embed(self, chunk)

    with mock.patch.object(Stitcher, "embed", shifted):
        verdict = etkit.verify(folder, standin("llava"), images=[synthetic.picture(0, 40, 40)], stock=False)
    assert [result.fault for result in verdict.results] == ["stitching"]


def test_a_wrong_encoder(standin, tmp_path):
    def swap_encoder_layers(weights):
        return weights | swap_layers({name: weight for name, weight in weights.items() if "vision" in name})

    wrong = etkit.export(
        model=with_weights(standin("smolvlm"), tmp_path / "m", swap_encoder_layers), output=tmp_path / "b"
    )
    faults = {result.name: result.fault for result in etkit.verify(wrong, standin("smolvlm"), stock=False).results}
    assert (faults["chat"], faults["image x1"]) == (None, "encoder")


def test_text_and_report(bundle, standin, original, tmp_path):
    (tmp_path / "text.txt").write_text(STORY * 9)
    options = [
        "--text",
        tmp_path / "text.txt",
        "--max-tokens",
        100,
        "--report",
        tmp_path / "r.html",
        "--prompt",
        "Hello",
    ]
    verdict = cli("verify", bundle("llama3", quantize="int8"), "--model", standin("llama3"), *options, "--json").json()
    ids = etkit.load(bundle("llama3")).tokenizer(STORY * 9, return_tensors="pt").input_ids[:, :101]
    assert verdict["text"]["reference_perplexity"] == pytest.approx(
        original("llama3")(ids, labels=ids).loss.exp().item(), rel=1e-4
    )
    assert (
        verdict["passed"] and verdict["stock_runner"]["text"] and 0 < verdict["text"]["kl"] < verdict["text"]["kl_p99"]
    )
    page = (tmp_path / "r.html").read_text()
    assert "<svg" in page and "delegated weights" in page and "http" not in page and "src=" not in page


def test_report_escapes_text(standin, tmp_path):
    source = shutil.copytree(standin("llama3"), tmp_path / "<script>x")
    folder = etkit.export(model=source, output=tmp_path / "b", check=False)
    with mock.patch("transformers.TokenizersBackend.decode", return_value="<img onerror=x>"):
        etkit.verify(folder, report=tmp_path / "r.html", stock=False, prompts=["Hi"], steps=2)
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;x" in page and "&lt;img" in page and "<script" not in page and "<img" not in page


def test_report_overwrites_only_reports(bundle, standin, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    cli("verify", bundle("llama3"), "--model", standin("llama3"), "--report", tmp_path / "mine.html").assert_error(
        2, "mine.html"
    )
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_one_text_is_one_prompt_and_the_verdict_comes_first(bundle, standin):
    assert len(etkit.verify(bundle("llama3"), standin("llama3"), prompts="Hello", stock=False).results) == 1
    assert cli("verify", bundle("llama3"), "--model", standin("llama3"), "--no-stock").out.startswith("Passed.\n")


def test_after_a_near_tie_the_stock_runner_still_has_to_agree(standin, tmp_path):
    def tie_the_first_token(weights):
        head = weights["lm_head.weight"].clone()
        head[rival] = head[first] * 0.999
        return weights | {"lm_head.weight": head}

    def reply(model, **options):
        return model.reply(model.prompter.chat([Message("user", "Hi")]), max_new_tokens=12, **options)

    model = etkit.load(etkit.export(model=standin("qwen3"), output=tmp_path / "a", quantize="none"))
    first, rival = reply(model).token_ids[0], model.tokenizer.convert_tokens_to_ids("Q")
    source = with_weights(standin("qwen3"), tmp_path / "m", tie_the_first_token)
    model = etkit.load(etkit.export(model=source, output=tmp_path / "b", quantize="none"))
    inputs, other = model.prompter.chat([Message("user", "Hi")]), reply(model, begin_suppress_tokens=[first])
    assert other.token_ids[0] == rival
    assert [difference(text, model, inputs) for text in (reply(model).text, other.text)] == [None, None]
    for wrong in ("Anything at all", "Q and then nonsense", other.text[:-3], ""):
        assert "Python runner" in difference(wrong, model, inputs)


def test_asks_for_a_local_original(bundle):
    cli("verify", bundle("llama3")).assert_error(2, "--model")


def test_logits_that_are_not_finite_fail(bundle, standin):
    with mock.patch.object(Decoder, "step", return_value=torch.full((1, 704), torch.nan)):
        assert "not finite" in etkit.verify(bundle("llama3"), standin("llama3"), stock=False).failures()[0]

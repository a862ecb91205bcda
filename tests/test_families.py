"""Every family's stand-in, through a written .pte, against transformers' generate()."""

import itertools
from unittest import mock

import pytest
import torch
from conftest import CHUNK, CONTEXT, WITH_ENCODERS
from helpers import STORY, assert_same_generation, media_inputs, stock_runner, stock_text, token_ids
from hypothesis import given, settings, strategies
from standin_shapes import TINY, WINDOW

import etkit
from etkit.capture.step import Step
from etkit.inputs.stitching import Prompt, cut_before
from etkit.pte.summary import summarize
from etkit.spec.recipe import shipped

FAMILIES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TINY]


def test_every_recipe_has_a_standin():
    assert set(shipped()) - {"smollm2", "whisper", "minilm"} == set(TINY)


@pytest.mark.parametrize("name", FAMILIES)
def test_generates_as_transformers(name, bundle, original):
    """A prompt of more than five windows, then decoding around the ring; two pictures or clips."""
    model = etkit.load(bundle(name))
    for length in (1, 5 * WINDOW + 3):
        assert_same_generation(model, original(name), {"input_ids": token_ids(length)}, steps=WINDOW + CHUNK + 4)
    if model.manifest.media:
        for count in (1, 2):
            assert_same_generation(model, original(name), media_inputs(model, count))
    assert summarize(bundle(name) / "model.pte").problems == []  # the stock apps have every operator


@pytest.mark.parametrize("name", FAMILIES)
def test_any_chunking_gives_the_same_logits(name, bundle):
    """No chunk overwrites a ring slot that is still needed, and nothing survives from an earlier prompt."""
    model = etkit.load(bundle(name))
    media = model.manifest.media
    prompt = model.prompter.prompt(media_inputs(model, text=STORY[:60]) if media else {"input_ids": token_ids(70)})
    expected, bound = model.decoder.prefill(prompt), model.manifest.limits.max_input_length

    @settings(max_examples=8, derandomize=True, deadline=None, database=None)
    @given(strategies.lists(strategies.integers(1, bound), min_size=1, max_size=12), strategies.integers(1, 60))
    def check(sizes, earlier):
        def chunks(self, start, size):
            whole = [unit for unit in self.units if unit.medium.bidirectional]
            for size in itertools.cycle(sizes):
                stop = min(start + size, len(self.input_ids))
                while cut_before(stop, whole) != stop:
                    stop = cut_before(stop, whole) if cut_before(stop, whole) > start else stop + 1
                yield slice(start, stop)
                if (start := stop) == len(self.input_ids):
                    return

        model.decoder.prefill(Prompt(token_ids(earlier, seed=1)[0], []))
        with mock.patch.object(Prompt, "chunks", chunks):
            assert (model.decoder.prefill(prompt) - expected).abs().max() <= 1e-3 * expected.std()

    check()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_bundle_passes_its_check(name, quantize, bundle):
    manifest = etkit.load(bundle(name, quantize=quantize)).manifest
    assert 0 < manifest.fidelity["noise"] < {"int8": 0.15, "int4": 0.5}[quantize]
    assert any(scheme.startswith(quantize) for scheme in manifest.weights)


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5", "gemma4", "mistral"])
def test_stock_runner_after_a_reset(name, bundle, original):
    """A runner's reset clears no buffer, so the graph has to forget by itself."""
    runner, tokenizer = stock_runner(bundle(name)), etkit.load(bundle(name)).tokenizer
    stock_text(runner, "<bos>Something else entirely, at some length.", 20)
    runner.reset()
    ids = tokenizer(STORY[:70], return_tensors="pt").input_ids
    expected = original(name).generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    assert stock_text(runner, "<bos>" + STORY[:70], 12) == tokenizer.decode(expected)


@pytest.mark.parametrize("name", WITH_ENCODERS)
def test_verify_drives_the_stock_runner(name, bundle, standin):
    verdict = etkit.verify(bundle(name, chunk=64, context=2048), standin(name))
    assert verdict.failures() == []
    assert verdict.stock["program"] == "stock_multimodal.py" and verdict.stock["text"]


@pytest.mark.parametrize("error", [-1, 1])
def test_a_window_wrong_by_one_fails(error, standin, original, tmp_path):
    mask = Step.mask
    with mock.patch.object(Step, "mask", lambda step, window: mask(step, window and window + error)):
        folder = etkit.export(model=standin("gemma3"), output=tmp_path / "b", quantize="none", check=False)
        with pytest.raises(etkit.CheckError, match="prefill"):
            etkit.export(model=standin("gemma3"), output=tmp_path / "c", quantize="none")
    with pytest.raises(AssertionError):
        assert_same_generation(etkit.load(folder), original("gemma3"), {"input_ids": token_ids(43)})
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("repeated", [False, True])
def test_the_delta_rule_in_whole_chunks_and_their_rest(repeated, bundle, original):
    """One token over and over makes all keys alike, which is the hardest case for a chunk's triangular system."""
    model = etkit.load(bundle("qwen3.5", chunk=100))
    for length in (31, 32, 33, 64, 100, 197):
        ids = torch.full((1, length), 120) if repeated else token_ids(length)
        assert_same_generation(model, original("qwen3.5"), {"input_ids": ids}, steps=3)


def test_gemma2s_soft_cap_bites(standin, original):
    uncapped = type(original("gemma2")).from_pretrained(standin("gemma2"), attn_logit_softcapping=None)
    logits = [model(token_ids(30)).logits for model in (original("gemma2"), uncapped)]
    assert (logits[0] - logits[1]).abs().max() > 0.1 * logits[0].std()


def test_a_causal_mask_within_pictures_fails(standin, tmp_path):
    causal = property(lambda step: None, lambda step, value: None)
    with mock.patch.object(Step, "lookahead", causal), pytest.raises(etkit.CheckError, match="image"):
        etkit.export(model=standin("gemma3-vision"), output=tmp_path / "b", quantize="none")


def test_only_sliding_layers_get_a_ring(bundle):
    ring, per_slot = WINDOW + CHUNK - 1, 2 * 2 * 32 * 4
    assert etkit.load(bundle("gemma3")).manifest.device.memory["cache"] == (2 * ring + CONTEXT) * per_slot


def test_layers_that_share_keys_share_a_cache(bundle):
    calls = summarize(bundle("gemma4") / "model.pte").methods["forward"].kernel_calls
    assert calls["llama::update_cache_with_indices.out"] == 2 * 2  # keys and values, of two of the four layers


@pytest.mark.parametrize("length", [20, 55, 64, 65, 100])
def test_longrope_below_across_and_above_its_threshold(length, bundle, original):
    assert_same_generation(etkit.load(bundle("phi4-mini")), original("phi4-mini"), {"input_ids": token_ids(length)})


def test_longrope_stops_the_stock_runner_at_its_threshold(bundle):
    model = etkit.load(bundle("phi4-mini"))
    assert (model.manifest.limits.stock_context, model.manifest.limits.context) == (64, CONTEXT)
    with pytest.raises(RuntimeError):
        model.programs["forward"](token_ids(1), torch.tensor([64]))

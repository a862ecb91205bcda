"""A sample of the sweep over transformers' architectures, and the kinds of attention and state that it covers."""

import re
from unittest import mock

import architectures
import pytest
import torch
from conftest import CHUNK
from helpers import ROOT, STORY, assert_same_generation, stock_runner, stock_text, token_ids

import etkit
from etkit.backends.xnnpack import attention as lowered_attention
from etkit.capture import handwritten, recurrences
from etkit.capture.step import Step
from etkit.pte.summary import summarize

PLAIN = """apertus cohere cohere2 ernie4_5 exaone4 falcon glm4 gpt_neox helium nemotron olmo3 phi seed_oss stablelm
    starcoder2"""
EXPERTS = "mixtral qwen3_moe qwen2_moe phimoe longcat_flash ergo dbrx jetmoe"
ATTENTION = "gpt_oss bloom mpt opt gpt_neo xglm llama4_text deepseek_v2 deepseek_v3 deepseek_v32 inkling2_text"
STATES = "mamba mamba2 granitemoehybrid falcon_h1 jamba nemotron_h zamba qwen3_next kimi_linear"
GRANITE_4 = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}


def exported(name, folder, fields=None, **options):
    original = architectures.write_checkpoint(name, folder / name, **fields or {})
    small = {"chunk": CHUNK, "context": 256, "quantize": "none"}
    return etkit.export(model=folder / name, output=folder / "bundle", **small | options), original


@pytest.mark.parametrize("name", f"{PLAIN} {EXPERTS} {ATTENTION} {STATES}".split())
def test_an_architecture_exports_rightly(name, tmp_path):
    outcome = architectures.tried(name, tmp_path)
    assert outcome.status == "right", outcome.detail
    assert summarize(tmp_path / "bundle/model.pte").problems == []  # the stock apps have every operator


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("falcon", {"alibi": True}),
        ("granitemoehybrid", GRANITE_4),
        ("deepseek_v3", {"topk_group": 2, "n_group": 4}),
        ("mamba2", {"n_groups": 1}),
    ],
)
def test_what_a_default_config_leaves_off(name, fields, tmp_path):
    outcome = architectures.tried(name, tmp_path, **fields)
    assert outcome.status == "right", outcome.detail


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("doge", {}, r"self_attn \(DogeAttention\): it builds or changes its attention mask"),
        ("blt", {}, "its patcher groups bytes"),
        ("rwkv", {}, "RwkvForCausalLM: it keeps nothing in the cache"),
        ("zaya", {}, "ZayaCCAProjection.: it keeps a recurrent state by a rule"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "earlier loops"),
    ],
)
def test_a_refusal_names_the_module_and_the_cause(name, fields, cause, tmp_path):
    outcome = architectures.tried(name, tmp_path, **fields)
    assert outcome.status == "refused" and re.search(cause, outcome.detail), outcome.detail


def test_the_docs_list_every_architecture():
    page = (ROOT / "docs/architectures.md").read_text().partition("## The sweep's result")[2]
    assert set(re.findall(r"`([\w-]+)`", page)) == set(architectures.architectures())


@pytest.mark.parametrize(("name", "quantize"), [
    ("gpt_oss", "int4"), ("bloom", "int4"), ("deepseek_v3", "int4"), ("granitemoehybrid", "int8"),
    ("mamba2", "int4"), ("jamba", "int8"), ("inkling2_text", "int4"), ("llama4_text", "int8"),
])  # fmt: skip
def test_a_quantized_bundle_passes_its_check(name, quantize, tmp_path):
    fidelity = etkit.load(exported(name, tmp_path, quantize=quantize)[0]).manifest.fidelity
    assert fidelity["noise"] > 0 and max(fidelity["graph_error"], fidelity["file_error"]) <= 1e-3


@pytest.mark.parametrize("name", ["gpt_oss", "bloom", "deepseek_v3", "mamba2"])
def test_past_one_block_of_the_cache_and_in_pt2(name, tmp_path):
    for backend in ("xnnpack", "pt2"):
        bundle, original = exported(name, tmp_path, backend=backend, force=True, chunk=50)
        assert_same_generation(etkit.load(bundle), original, {"input_ids": token_ids(123)}, steps=10)


@pytest.mark.parametrize(("name", "fields"), [("mamba", {}), ("granitemoehybrid", GRANITE_4), ("falcon_h1", {})])
def test_the_stock_runners_reset_clears_the_state(name, fields, tmp_path):
    bundle, original = exported(name, tmp_path, fields)
    model, runner = etkit.load(bundle), stock_runner(bundle)
    assert model.manifest.limits.max_rewind == 0 and model.manifest.device.memory["cache"] > 0
    for prompt in ("Something else entirely, at some length.", STORY[:70], "The"):
        ids = model.tokenizer(prompt, return_tensors="pt").input_ids
        expected = original.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        assert stock_text(runner, f"<bos>{prompt}", 12) == model.tokenizer.decode(expected)
        runner.reset()


def test_latent_attention_caches_only_its_latents(tmp_path):
    bundle, original = exported("deepseek_v3", tmp_path)
    config = original.config
    per_position = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * 4
    assert etkit.load(bundle).manifest.device.memory["cache"] == 256 * per_position


def test_a_context_past_an_indexers_budget_is_refused(tmp_path):
    with pytest.raises(etkit.UsageError, match="--context 64 or less"):
        exported("deepseek_v32", tmp_path, {"index_topk": 64})
    bundle, original = exported("deepseek_v32", tmp_path, {"index_topk": 64}, context=64)
    assert_same_generation(etkit.load(bundle), original, {"input_ids": token_ids(56)}, steps=8)


def halved_sinks():
    weights = lowered_attention._weights

    def shifted(method, scores, addends, softcap, factor=1, sinks=None):
        return weights(
            method, scores, addends, softcap, factor, sinks and lowered_attention._scaled(method, sinks, 0.5)
        )

    return mock.patch.object(lowered_attention, "_weights", shifted)


def weaker_bias():
    times = handwritten._times
    return mock.patch.object(
        handwritten, "_times", lambda build, node, by: times(build, node, by * (1 - node.fixed / 30))
    )


def windows_for_chunks():
    mask = Step.mask
    return mock.patch.object(Step, "mask", lambda step, window, is_chunked=False: mask(step, window))


def forgetful_state():
    sums = recurrences._decayed_sums
    return mock.patch.object(recurrences, "_decayed_sums", lambda state, *inputs: sums(state * 0.9, *inputs))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gpt_oss", halved_sinks),
        ("bloom", weaker_bias),
        ("llama4_text", windows_for_chunks),
        ("mamba2", forgetful_state),
    ],
)
def test_the_sweep_finds_a_planted_fault(name, fault, tmp_path):
    export = etkit.export
    with fault(), mock.patch.object(etkit, "export", lambda **options: export(**options, check=False)):
        assert architectures.tried(name, tmp_path).status == "wrong"


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
def test_decayed_sums_equal_the_recurrence(seed):
    torch.manual_seed(seed)
    length = int(torch.randint(1, 40, ()))
    state, (query, key) = torch.randn(2, 3, 5, 4), torch.randn(2, 2, 1, length, 5)
    value, log_decay = torch.randn(2, 3, length, 4), -(10 ** torch.empty(2, 3, length, 1).uniform_(-3, 2))
    output, last = recurrences._decayed_sums(state, query, key, value, log_decay)
    for token in range(length):
        at = slice(token, token + 1)
        state = state * log_decay[:, :, at].exp() + key[:, :, at].mT @ value[:, :, at]
        torch.testing.assert_close(output[:, :, at], query[:, :, at] @ state, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(last, state, atol=1e-3, rtol=1e-3)

"""Schemes, rules, tied tables and calibration."""

import json
import shutil

import pytest
import torch
from helpers import SMOLLM2, STORY, cli
from hypothesis import given, settings, strategies
from safetensors.torch import load_file, save_file

import etkit
from etkit.inputs import synthetic
from etkit.pte.summary import summarize
from etkit.quantize.gptq import Inputs
from etkit.quantize.integers import Rows
from etkit.quantize.samples import topped_up
from etkit.quantize.schemes import INT8, Scheme, round_to_nearest

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@seeded
@given(
    strategies.sampled_from([INT8, Scheme(4), Scheme(4, 32), Scheme(4, 64)]),
    strategies.integers(0, 99),
    strategies.sampled_from([0, 1e-6, 1, 300]),
)
def test_rounding_errs_by_about_half_a_step(scheme, seed, magnitude):
    weight = magnitude * torch.randn(5, 128, generator=torch.Generator().manual_seed(seed))
    quantized = round_to_nearest(weight, scheme)
    error = (quantized.dequantized() - weight).reshape(*quantized.scales.shape, -1).abs().amax(-1)
    assert (quantized.scales > 0).all() and (error <= 0.54 * quantized.scales).all()
    assert quantized.data.nbytes + quantized.scales.nbytes == scheme.size(5, 128)


@seeded
@given(strategies.integers(0, 99))
def test_gptq_errs_less_than_rounding_on_correlated_inputs(seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(400, 16) @ torch.randn(16, 160) + 0.5 * torch.randn(400, 160), torch.randn(24, 160)
    results = Inputs(Rows.of(x.T)).quantize(weight, Scheme(4, 32)), round_to_nearest(weight, Scheme(4, 32))
    calibrated, rounded = ((x @ (result.dequantized() - weight).T).norm() for result in results)
    assert calibrated < 0.6 * rounded


def test_calibration_helps_and_is_repeatable(bundle, standin, tmp_path):
    first = etkit.load(bundle("llama3", quantize="int4")).manifest
    again = etkit.load(
        etkit.export(model=standin("llama3"), output=tmp_path / "b", quantize="int4", chunk=16, context=256)
    ).manifest
    assert again.files["model.pte"] == first.files["model.pte"]
    assert (
        first.fidelity["kl"]
        < 0.7 * etkit.load(bundle("llama3", quantize="int4", calibration="none")).manifest.fidelity["kl"]
    )


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_a_table_is_stored_once_only_where_it_is_tied(quantize, standin, tmp_path):
    """The vocabulary is large enough for int4 to divide it."""
    tied = standin("llama3", vocab_size=20000)
    sizes, weights = {}, load_file(tied / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    for name, head in {"absent": None, "equal": table.clone(), "different": table.roll(1, 1)}.items():
        folder = shutil.copytree(tied, tmp_path / name)
        save_file(
            weights | ({} if head is None else {"lm_head.weight": head}), folder / "model.safetensors", {"format": "pt"}
        )
        model = etkit.load(etkit.export(model=folder, output=tmp_path / f"{name}-pte", quantize=quantize, context=128))
        sizes[name] = model.manifest.files["model.pte"].size
    table_bytes = table.numel() * {"none": 4, "int8": 1, "int4": 0.7}[quantize]
    assert sizes["absent"] == sizes["equal"] < sizes["different"] - 0.95 * table_bytes
    assert summarize(tmp_path / "absent-pte/model.pte").bytes["delegated weights"] < table_bytes / 2


def test_a_rule_for_the_head_keeps_the_table_shared(standin, tmp_path):
    options = {"quantize": "int4", "calibration": "none", "rules": [{"match": "lm_head", "quantize": "int8"}]}
    folder = etkit.export(model=standin("llama3", vocab_size=20000), output=tmp_path / "b", **options)
    assert summarize(folder / "model.pte").bytes["delegated weights"] < 20000 * 64 / 2


def test_both_parts_of_a_divided_table_give_their_rows(standin, original, tmp_path):
    source = standin("qwen3", vocab_size=20000)
    model = etkit.load(etkit.export(model=source, output=tmp_path / "b", quantize="int4", context=128))
    ids = torch.tensor([[1, 8191, 8192, 8193, 19999]])
    logits = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0][0]
    expected = original(source)(ids).logits[0, -1]
    for part in (slice(8192), slice(8192, None)):
        assert torch.cosine_similarity(logits[part], expected[part], dim=0) > 0.9


def test_odd_widths_get_the_nearest_scheme(standin, tmp_path):
    """They must not stay float unnoticed."""
    outcome = cli(
        "export", "--model", standin("qwen3", intermediate_size=75), "--quantize", "int4", "-o", tmp_path / "b"
    )
    manifest = etkit.load(tmp_path / "b").manifest
    assert "model.layers.0.mlp.down_proj is int8, as its width of 75" in outcome.out
    assert len(manifest.refitted) == 3 and set(manifest.weights) == {"int8", "int4"}


def test_the_first_matching_rule_decides(standin, tmp_path):
    rules = [
        {"match": "*.0.mlp.down_proj", "quantize": "none"},
        {"match": "*.down_proj", "quantize": "int4", "group": 64},
    ]
    manifest = etkit.load(etkit.export(model=standin("qwen3"), output=tmp_path / "b", rules=rules)).manifest
    assert (manifest.weights["float32"], manifest.weights["int4/32"]) == (64 * 96 * 4, 2 * Scheme(4, 32).size(64, 96))
    with pytest.raises(etkit.UsageError, match="matches no layer"):
        etkit.export(model=standin("qwen3"), output=tmp_path / "c", rules=[{"match": "down_proj", "quantize": "int8"}])


def test_calibration_files_as_people_save_them(standin, tmp_path):
    synthetic.picture(0, 50, 40).save(tmp_path / "my picture.png")
    with_image = [{"type": "image", "path": "my picture.png"}, {"type": "text", "text": "What is it?"}]
    records = [
        {"text": STORY * 2},
        {"messages": [{"role": "user", "content": with_image}, {"role": "assistant", "content": STORY}]},
    ]
    lines, digests = [json.dumps(record) for record in records], []
    for name, text in {
        "clean.jsonl": "\n".join(lines),
        "Messy.JSONL": "\ufeff" + "\r\n\r\n".join(lines) + "\r\n\r\n",
        "a.txt": STORY * 5,
    }.items():
        (tmp_path / name).write_bytes(text.encode())
        folder = etkit.export(
            model=standin("llava"),
            output=tmp_path / f"{name}-pte",
            quantize="int4",
            calibration=tmp_path / name,
            check=False,
        )
        digests.append(etkit.load(folder).manifest.files["model.pte"])
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(("different", "added"), [(2, 6), (3500, 3), (7000, 0)])
def test_samples_are_topped_up_until_they_are_varied(different, added):
    own, built_in = [torch.arange(12000) % different], torch.arange(20000, 29018).split(1002)
    samples = topped_up(own, built_in, lambda ids: ids)
    assert samples[0] is own[0] and len(samples) == 1 + added


def test_a_repetitive_calibration_file_is_better_than_none(bundle, tmp_path):
    """By itself it gives twice the KL of none."""
    (tmp_path / "a.txt").write_text("yes no " * 250)
    own, none = (bundle(SMOLLM2, quantize="int4", calibration=given) for given in (tmp_path / "a.txt", "none"))
    assert etkit.load(own).manifest.fidelity["kl"] < etkit.load(none).manifest.fidelity["kl"]


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("a.jsonl", '{"text": "a"}\n{"txt": 1}', "line 2"), ("a.txt", "Too short.", "too few")]
)
def test_bad_calibration_files(name, text, cause, standin, tmp_path):
    (tmp_path / name).write_text(text)
    options = ["--quantize", "int4", "--calibration", tmp_path / name, "-o", tmp_path / "b"]
    cli("export", "--model", standin("qwen3"), *options).assert_error(2, cause)

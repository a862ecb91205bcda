"""Checkpoints as people have them."""

import copy
import json
import os
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from conftest import WITH_ENCODERS
from helpers import ROOT, SMOLLM2, assert_same_generation, cli, edit_json, python, token_ids, with_weights
from safetensors.torch import load_file, save_file
from standin_processors import make_tokenizer
from standin_shapes import TINY

import etkit
from etkit.checkpoint.source import locate

PROMPT = {"input_ids": token_ids(20)}


def exported(source, tmp_path, **options):
    return etkit.load(etkit.export(model=source, output=tmp_path / "bundle", quantize="none", context=128, **options))


def with_config(source, folder, **fields):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", **fields)
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_in_half_precision(dtype, original, tmp_path):
    copy.deepcopy(original("qwen3")).to(dtype).save_pretrained(tmp_path / "m", max_shard_size="60KB")
    make_tokenizer().save_pretrained(tmp_path / "m")
    assert len(list((tmp_path / "m").glob("*.safetensors"))) > 2
    assert_same_generation(exported(tmp_path / "m", tmp_path), original(tmp_path / "m"), PROMPT)


@pytest.mark.parametrize("name", [*WITH_ENCODERS, "gpt2", "lfm2"])
def test_weights_under_their_published_names_are_streamed(name, standin, original, tmp_path):
    """`save_pretrained` writes the names that the hub's checkpoints have, and not today's modules'."""
    folder = shutil.copytree(standin(name), tmp_path / "m")
    original(name).save_pretrained(folder)
    with mock.patch("etkit.checkpoint.conversions.Conversion.outlines", side_effect=AssertionError("converted")):
        model = etkit.load(etkit.export(model=folder, output=tmp_path / "b", quantize="none"))
    assert_same_generation(model, original(name), PROMPT)


@pytest.mark.parametrize(
    ("name", "model_type", "towers"),
    [
        ("qwen3.5", "qwen3_5", {"vision_config": TINY["qwen3-vl"]["vision_config"]}),
        ("gemma4", "gemma4", {"vision_config": {"num_hidden_layers": 1}, "audio_config": {"num_hidden_layers": 1}}),
    ],
)
def test_the_text_model_of_a_checkpoint_with_towers(name, model_type, towers, original, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, text_config=TINY[name], **towers)
    whole = transformers.AutoModelForMultimodalLM.from_config(config).eval()
    whole.get_decoder().load_state_dict(original(name).model.state_dict())
    whole.lm_head.load_state_dict(original(name).lm_head.state_dict())
    whole.save_pretrained(tmp_path / "m"), make_tokenizer().save_pretrained(tmp_path / "m")
    with mock.patch("etkit.checkpoint.conversions.Conversion.outlines", side_effect=AssertionError("converted")):
        assert_same_generation(exported(tmp_path / "m", tmp_path, encoders="none"), whole, PROMPT)


def test_pickled_weights(standin, original, tmp_path):
    folder = shutil.copytree(standin("qwen3"), tmp_path / "m")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_generation(exported(folder, tmp_path), original("qwen3"), PROMPT)


@pytest.mark.parametrize("merged", [True, False])
def test_lora_with_added_tokens(merged, standin, tmp_path):
    torch.manual_seed(0)
    tokenizer, base = make_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(standin("qwen3"))
    tokenizer.add_tokens([f"<new{n}>" for n in range(9)])
    base.resize_token_embeddings(len(tokenizer))
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )
    if not merged:
        adapted.save_pretrained(tmp_path / "m", save_embedding_layers=True)
    tuned = adapted.merge_and_unload()
    if merged:
        tuned.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    assert_same_generation(
        exported(tmp_path / "m", tmp_path), tuned, tokenizer("One <new8> two <new5>", return_tensors="pt")
    )


@pytest.mark.parametrize(
    "fields",
    [{"attn_implementation": "flex_attention"}, {"_attn_implementation": "flash_attention_2", "use_cache": False}],
)
def test_a_config_that_asks_for_other_attention(fields, standin, original, tmp_path):
    assert_same_generation(
        exported(with_config(standin("qwen3"), tmp_path / "m", **fields), tmp_path), original("qwen3"), PROMPT
    )


def test_a_loaded_model_is_left_as_it_was(standin, original, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        standin("qwen3"), attn_implementation="flex_attention"
    ).train()
    model.config.use_cache = False
    before = model.config.to_dict(), {name: (id(w), w.clone()) for name, w in model.named_parameters()}
    assert_same_generation(exported(model, tmp_path, processor=make_tokenizer()), original("qwen3"), PROMPT)
    assert (
        model.training and model.config._attn_implementation == "flex_attention" and model.config.to_dict() == before[0]
    )
    assert all(
        id(w) == before[1][name][0] and torch.equal(w, before[1][name][1]) for name, w in model.named_parameters()
    )


def test_cached_weights_work_offline(tmp_path):
    locate(SMOLLM2)
    outcome = python(
        "-m",
        "etkit",
        "export",
        "--recipe",
        "smollm2",
        "--no-check",
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert outcome.status == 0 and "Memory on a device" in outcome.out, outcome.err
    assert [line.split(":")[0] for line in outcome.err.splitlines()] == [
        "Tracing",
        "Rotating",
        "Writing",
    ]  # and no library's noise


@pytest.fixture
def remote(tmp_path):
    """A checkpoint with its own code, which leaves a mark when it is imported."""
    folder = tmp_path / "remote"
    make_tokenizer().save_pretrained(folder)
    code = (ROOT / "tests/layerwise_model.py").read_text()
    (folder / "layerwise_model.py").write_text(f"{code}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    from layerwise_model import LayerwiseConfig, LayerwiseForCausalLM

    model = LayerwiseForCausalLM(LayerwiseConfig()).eval()
    for seed, weight in enumerate(model.parameters()):
        weight.data = 0.12 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) + (
            weight.dim() == 1
        )
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    classes = {
        "AutoConfig": "layerwise_model.LayerwiseConfig",
        "AutoModelForCausalLM": "layerwise_model.LayerwiseForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"auto_map": classes}))
    return folder, model


def test_own_code_runs_only_when_trusted(remote, tmp_path):
    folder, reference = remote
    cli("export", "--model", folder, "-o", tmp_path / "bundle").assert_error(2, "--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    assert_same_generation(exported(folder, tmp_path, trust_remote_code=True), reference, PROMPT)
    assert (
        not list((tmp_path / "bundle").glob("*.py")) and "auto_map" not in (tmp_path / "bundle/config.json").read_text()
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "an encoder"),
        ({"model_type": "paligemma"}, "no family"),
        ({"num_hidden_layers": 4, "layer_types": None}, "lacks the weight model.layers.3"),
        ({"num_hidden_layers": 2, "layer_types": None}, "has the weight model.layers.2"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_other_kinds_of_model_get_two_lines(fields, cause, standin, tmp_path):
    cli(
        "export", "--model", with_config(standin("qwen3"), tmp_path / "m", **fields), "-o", tmp_path / "b"
    ).assert_error(1, cause)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda key: "_orig_mod." + key,
        lambda key: "module._orig_mod." + key,
        lambda key: key.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
    ids=["compiled", "data-parallel", "each layer"],
)
def test_names_with_trainings_wrappers(wrapped, standin, original, tmp_path):
    folder = with_weights(standin("qwen3"), tmp_path / "m", lambda old: {wrapped(key): old[key] for key in old})
    assert_same_generation(exported(folder, tmp_path), original("qwen3"), PROMPT)


def test_a_loaded_model_in_trainings_wrappers(original, tmp_path):
    wrapped = torch.nn.DataParallel(torch.compile(original("qwen3")))
    assert_same_generation(exported(wrapped, tmp_path, processor=make_tokenizer()), original("qwen3"), PROMPT)


def test_saved_without_its_head(original, tmp_path):
    for name in ("llama3", "qwen3"):
        original(name).model.save_pretrained(tmp_path / name), make_tokenizer().save_pretrained(tmp_path / name)
    assert_same_generation(exported(tmp_path / "llama3", tmp_path), original("llama3"), PROMPT)  # it is tied
    cli("export", "--model", tmp_path / "qwen3", "-o", tmp_path / "b").assert_error(1, "lacks the weight lm_head")


def test_generation_settings_in_an_old_config(standin, original, tmp_path):
    folder = with_config(standin("qwen3"), tmp_path / "m", repetition_penalty=3.0, no_repeat_ngram_size=1)
    (folder / "generation_config.json").unlink()
    model = exported(folder, tmp_path)
    assert model.generation_config.repetition_penalty == 3
    assert_same_generation(model, original(folder), PROMPT)


def test_float_weights_of_quantization_aware_training(standin, original, tmp_path):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(standin("qwen3"))
    learned = IntxFakeQuantizeConfig(torch.int4, group_size=32, is_dynamic=False, range_learning=True)
    quantize_(model, QATConfig(weight_config=learned, step="prepare"))
    model.save_pretrained(tmp_path / "m"), make_tokenizer().save_pretrained(tmp_path / "m")
    edit_json(tmp_path / "m/config.json", quantization_config={"quant_method": "torchao"})
    for source in (tmp_path / "m", model):
        bundle = exported(source, tmp_path, processor=make_tokenizer(), force=True)
        assert_same_generation(bundle, original("qwen3"), PROMPT)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_named(name, standin, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (shutil.copytree(standin("qwen3"), tmp_path / "m") / name).write_text(pointer)
    cli("export", "--model", tmp_path / "m", "-o", tmp_path / "b").assert_error(1, name, "git lfs pull")


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights | {UP: weights[UP] * torch.nan}, "1.mlp.up_proj"),
        (lambda weights: weights | {UP: weights[UP].to(torch.int8)}, "already quantized"),
        (lambda weights: weights | {UP: weights[UP][:8]}, f"{UP} of m has the shape [8, 64]"),
        (lambda weights: weights | {UP.replace("weight", "bias"): torch.ones(96)}, "up_proj.bias, for which"),
    ],
    ids=["not a number", "integers", "shape", "left over"],
)
def test_a_bad_checkpoint_is_not_blamed_on_its_family(change, cause, quantize, standin, tmp_path):
    folder = with_weights(standin("qwen3"), tmp_path / "m", change)
    outcome = cli("export", "--model", folder, "--quantize", quantize, "-o", tmp_path / "b")
    outcome.assert_error(1, cause)
    assert "family" not in outcome.err


def test_a_tokenizer_of_another_model(standin, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*(f"<{n}>" for n in range(9)), "user"])
    with pytest.raises(etkit.UsageError, match=r"'user'.*only 704 rows"):
        exported(standin("qwen3"), tmp_path, processor=tokenizer)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_small_file_is_named(name, standin, tmp_path):
    file = shutil.copytree(standin("qwen3"), tmp_path / "m") / name
    file.write_bytes(file.read_bytes()[:30])
    cli("export", "--model", tmp_path / "m", "-o", tmp_path / "b").assert_error(1, name)


def test_a_training_loops_own_file(standin, tmp_path):
    file = shutil.copytree(standin("qwen3"), tmp_path / "m") / "model.safetensors"
    torch.save({"model_state_dict": load_file(file), "epoch": 1}, file.with_name("pytorch_model.bin"))
    file.unlink()
    cli("export", "--model", tmp_path / "m", "-o", tmp_path / "b").assert_error(1, "top level", "save_pretrained")


def test_a_damaged_checkpoint(standin, tmp_path):
    weights = shutil.copytree(standin("qwen3"), tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cli("export", "--model", tmp_path / "m", "-o", tmp_path / "b").assert_error(1, "damaged")

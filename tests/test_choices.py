"""Every choice takes effect or is refused. In a stored recipe, one without effect is only named."""

import shutil

import pytest
import torch
import transformers
from helpers import cli, edit_json
from safetensors.torch import load_file, save_file
from standin_processors import make_tokenizer

import etkit

INT4_MLP = [{"match": "*.mlp.*", "quantize": "int4"}]
WITHOUT_EFFECT = {
    "image_size = [64, 64]": {"image_size": (64, 64)},
    "clip_seconds = 9": {"clip_seconds": 9},
    "split = true": {"split": True},
    "stateless = true": {"stateless": True},
    'base = "other/model"': {"base": "other/model"},
    'calibration = "none"': {"calibration": "none"},
    'rules = [{match = "*", quantize = "int8", group = 64}]': {
        "rules": [{"match": "*", "quantize": "int8", "group": 64}]
    },
    'rules = [{match = "*", quantize = "int8"}, {match = "*.q_proj", quantize = "none"}]': {
        "rules": [{"match": "*", "quantize": "int8"}, {"match": "*.q_proj", "quantize": "none"}]
    },
}


def manifest_of(source, tmp_path, **options):
    return etkit.load(etkit.export(model=source, output=tmp_path / "b", force=True, context=256, **options)).manifest


@pytest.mark.parametrize("line", WITHOUT_EFFECT)
def test_a_choice_without_effect(line, standin, tmp_path):
    with pytest.raises(etkit.UsageError, match="has no effect"):
        manifest_of(standin("llama3"), tmp_path, **WITHOUT_EFFECT[line])
    (tmp_path / "r.toml").write_text(line)
    outcome = cli(
        "export", "--recipe", tmp_path / "r.toml", "--model", standin("llama3"), "-o", tmp_path / "b", "--no-check"
    )
    assert outcome.status == 0 and outcome.err.count("in the recipe has no effect") == 1
    with pytest.warns(UserWarning, match="in the recipe has no effect"):
        manifest_of(standin("llama3"), tmp_path, recipe=tmp_path / "r.toml", check=False)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_an_int4_rule_is_applied_and_calibrated_under_any_scheme(quantize, standin, tmp_path):
    calibrated = manifest_of(standin("llama3"), tmp_path, quantize=quantize, rules=INT4_MLP)
    rounded = manifest_of(standin("llama3"), tmp_path, quantize=quantize, rules=INT4_MLP, calibration="none")
    assert calibrated.precision == "int4" and ("int8" in calibrated.weights) == (quantize == "int8")
    assert calibrated.fidelity["kl"] < 0.9 * rounded.fidelity["kl"]


def test_an_int4_rule_in_an_encoder_is_calibrated(standin, tmp_path):
    rules = [{"match": "*vision_model.encoder*", "quantize": "int4"}]
    calibrated = manifest_of(standin("smolvlm"), tmp_path, rules=rules)
    rounded = manifest_of(standin("smolvlm"), tmp_path, rules=rules, calibration="none")
    assert calibrated.fidelity["encoder_error"] < 0.8 * rounded.fidelity["encoder_error"]


def test_a_rule_for_either_side_of_a_tied_table(standin, tmp_path):
    for name in ("lm_head", "*embed_tokens"):
        weights = manifest_of(standin("llama3"), tmp_path, rules=[{"match": name, "quantize": "none"}]).weights
        assert weights["float32"] == 704 * 64 * 4


def test_a_rule_on_a_layer_with_outlier_channels(standin, tmp_path):
    file = shutil.copytree(standin("qwen3"), tmp_path / "m") / "model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][5] *= 3000
    weights["lm_head.weight"][:, 5] /= 3000
    save_file(weights, file, {"format": "pt"})
    plain = manifest_of(file.parent, tmp_path)
    ruled = manifest_of(file.parent, tmp_path, rules=[{"match": "lm_head", "quantize": "int8"}])
    assert plain.fidelity["noise"] < 0.1 and ruled.files["model.pte"] == plain.files["model.pte"]


def test_a_processor_given_with_a_folder(standin, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "Other " + tokenizer.chat_template
    turns = manifest_of(standin("llama3"), tmp_path, processor=tokenizer).device.prompt["turns"]
    assert turns["first"]["before_text"].startswith("Other ")
    with pytest.raises(etkit.UsageError, match="AutoProcessor"):
        manifest_of(standin("llava"), tmp_path, processor=tokenizer)


def test_the_output_is_named_after_the_model(standin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(standin("qwen3"), tmp_path / "My-Tune")
    assert str(etkit.export("qwen3", source, check=False)) == "my-tune-pte"


def test_the_options_of_a_reply(bundle):
    model = etkit.load(bundle("llama3"))

    def sent(**options):
        torch.manual_seed(0)
        return model.chat().send("Hi", **options)

    greedy, sampled = sent(max_new_tokens=9), sent(max_new_tokens=9, temperature=5.0, do_sample=True).token_ids
    config = transformers.GenerationConfig(max_new_tokens=9, do_sample=True, temperature=5.0)
    assert sent(max_new_tokens=9, temperature=5).token_ids == sent(generation_config=config).token_ids == sampled
    assert sent(max_new_tokens=9, temperature=0).token_ids == greedy.token_ids != sampled
    length = greedy.prompt_tokens + 3
    assert sent(max_length=length).token_ids == greedy.token_ids[:3]
    assert sent(generation_config=transformers.GenerationConfig(max_length=length)).token_ids == greedy.token_ids[:3]
    with pytest.raises(etkit.UsageError, match="output_logits"):
        sent(output_logits=True)


def test_beams_in_the_checkpoints_settings(bundle, standin, tmp_path):
    edit_json(shutil.copytree(standin("llama3"), tmp_path / "m") / "generation_config.json", num_beams=4, max_length=5)
    model = etkit.load(etkit.export(model=tmp_path / "m", output=tmp_path / "b", quantize="none"))
    replies = [own.chat().send("Hi", max_new_tokens=6).token_ids for own in (model, etkit.load(bundle("llama3")))]
    assert replies[0] == replies[1]
    with pytest.raises(etkit.UsageError, match="pass num_beams=1"):
        model.generate(torch.tensor([[120]]))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda folder: etkit.export(torch.nn.Linear(1, 1)), "recipe"),
        (lambda folder: etkit.export(model=3), "model"),
        (lambda folder: etkit.export("gpt2", output=3), "output"),
        (lambda folder: etkit.export("gpt2", context="long"), "context"),
        (lambda folder: etkit.export("gpt2", force="no"), "force"),
        (lambda folder: etkit.load(None), "bundle"),
        (lambda folder: etkit.verify(etkit.load(folder)), "bundle"),
        (lambda folder: etkit.verify(folder, prompts=[1]), "prompts"),
        (lambda folder: etkit.verify(folder, steps="4"), "steps"),
        (lambda folder: etkit.verify(folder, max_tokens=4), "max_tokens"),
        (lambda folder: etkit.load(folder).chat(["Be brief."]), "system"),
        (lambda folder: etkit.load(folder).chat().send([{"role": "user"}]), "text"),
        (lambda folder: etkit.load(folder).chat().send("Hi", images=[3]), "images"),
        (lambda folder: etkit.load(folder).chat().send("Hi", on_text="stdout"), "on_text"),
        (lambda folder: etkit.load(folder).chat().send("Hi", temperature="0.7"), "temperature"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, name, bundle):
    with pytest.raises(etkit.UsageError, match=name):
        call(bundle("llava"))

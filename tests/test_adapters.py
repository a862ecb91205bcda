"""PEFT adapters as training leaves them. The reference is the very model that was saved, with its adapter unmerged."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from app_process import run_app
from helpers import SMOLLM2, assert_same_generation, cli, edit_json, media_inputs, token_ids
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from standin_processors import make_tokenizer

import etkit
from etkit.checkpoint import adapters

PROMPT = {"input_ids": token_ids(20)}
FIRST_TOKENS = PROMPT["input_ids"][0, :3].tolist()
ATTENTION = ["q_proj", "v_proj"]
CONFIGS = {
    "head": lambda: LoraConfig(target_modules=["q_proj", "lm_head"]),
    "table": lambda: LoraConfig(target_modules=["embed_tokens"]),
    "both sides": lambda: LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "both sides, tied": lambda: LoraConfig(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "saved head": lambda: LoraConfig(target_modules=ATTENTION, modules_to_save=["lm_head", "norm"]),
    "saved table": lambda: LoraConfig(target_modules=ATTENTION, modules_to_save=["embed_tokens"]),
    "saved layer": lambda: LoraConfig(target_modules=ATTENTION, modules_to_save=["layers.1.mlp"]),
    "trainable tokens": lambda: LoraConfig(target_modules=ATTENTION, trainable_token_indices=FIRST_TOKENS),
    "dora": lambda: LoraConfig(target_modules="all-linear", use_dora=True),
    "rslora": lambda: LoraConfig(
        target_modules=ATTENTION, use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"1.self_attn.q_proj": 3}
    ),
    "bias": lambda: LoraConfig(target_modules=ATTENTION, lora_bias=True),
    "pissa": lambda: LoraConfig(target_modules=ATTENTION, init_lora_weights="pissa"),
    "replicated": lambda: LoraConfig(target_modules=ATTENTION, layer_replication=[(0, 2), (1, 3)]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(target_modules=ATTENTION),
    "vera": lambda: peft.VeraConfig(target_modules=ATTENTION, r=8),
}  # fmt: skip


def trained(base, config):
    """Every weight that training would change is changed."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return adapted


def exported(source, tmp_path, **options):
    return etkit.load(etkit.export(model=source, output=tmp_path / "b", quantize="none", context=128, **options))


@pytest.fixture
def base(standin):
    """Its table is tied."""
    return transformers.AutoModelForCausalLM.from_pretrained(standin("llama3"))


@pytest.fixture
def lora(base, tmp_path):
    adapted = trained(base, LoraConfig(target_modules=ATTENTION))
    adapted.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", adapted


@pytest.mark.parametrize("kind", CONFIGS)
def test_what_can_be_merged(kind, base, tmp_path):
    adapted = trained(base, CONFIGS[kind]())
    adapted.save_pretrained(tmp_path / "lora")
    assert_same_generation(exported(tmp_path / "lora", tmp_path), adapted, PROMPT, steps=6)


@pytest.mark.parametrize("kind", ["head", "saved table", "trainable tokens", "dora"])
def test_a_loaded_peft_model_is_exported_and_left_unmerged(kind, base, tmp_path):
    adapted = trained(base, CONFIGS[kind]())
    before = adapted(**PROMPT).logits
    assert_same_generation(exported(adapted, tmp_path, processor=make_tokenizer()), adapted, PROMPT, steps=6)
    assert torch.equal(adapted(**PROMPT).logits, before)


def test_an_adapter_in_float32_on_a_base_in_bfloat16(base, original, tmp_path):
    base.bfloat16().save_pretrained(tmp_path / "half"), make_tokenizer().save_pretrained(tmp_path / "half")
    adapted = trained(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype=torch.float32),
        CONFIGS["saved head"](),
    )
    adapted.save_pretrained(tmp_path / "lora")
    assert_same_generation(exported(tmp_path / "lora", tmp_path), adapted, PROMPT, steps=6)


def test_a_merge_into_both_sides_of_a_tied_table_fails_the_check(base, tmp_path):
    trained(base, CONFIGS["head"]()).save_pretrained(tmp_path / "lora")

    def tie_anyway(model):
        model.get_input_embeddings()._parameters["weight"] = model.lm_head.weight

    with mock.patch.object(adapters, "_tie_if_equal", tie_anyway), pytest.raises(etkit.CheckError):
        exported(tmp_path / "lora", tmp_path)


@pytest.mark.parametrize("kind", ["head", "saved table"])
def test_a_table_resized_to_a_round_number(kind, base, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(9)])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=128)
    adapted = trained(base, CONFIGS[kind]())
    adapted.save_pretrained(tmp_path / "lora"), tokenizer.save_pretrained(tmp_path / "lora")
    prompt = tokenizer("One <new8> two <new5>", return_tensors="pt")
    assert_same_generation(exported(tmp_path / "lora", tmp_path), adapted, prompt, steps=6)


def test_a_larger_table_without_its_tokenizer_is_pointed_out(base, tmp_path):
    base.resize_token_embeddings(768)
    trained(base, CONFIGS["head"]()).save_pretrained(tmp_path / "lora")
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="has no tokenizer"):
        exported(tmp_path / "lora", tmp_path)
    assert torch.equal(torch.get_rng_state(), state)  # an export from a training callback leaves the run as it was


def test_added_rows_that_were_not_saved_are_refused(base, tmp_path):
    base.resize_token_embeddings(768)
    trained(base, CONFIGS["head"]()).save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    cli("export", "--model", tmp_path / "lora", "-o", tmp_path / "b").assert_error(1, "save_embedding_layers")


@pytest.mark.parametrize("beside", ["config.json", "*"])
def test_beside_a_copy_of_the_config_or_the_full_weights(beside, lora, standin, tmp_path):
    folder, adapted = lora
    for file in standin("llama3").glob(beside):
        shutil.copy(file, folder)
    if beside == "*":
        edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone")
    assert_same_generation(exported(folder, tmp_path), adapted, PROMPT, steps=6)


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_on_a_vision_model_without_its_processor(with_tokenizer, standin, tmp_path):
    base = transformers.AutoModelForImageTextToText.from_pretrained(standin("smolvlm"))
    adapted = trained(base, LoraConfig(target_modules=[*ATTENTION, "proj"]))
    adapted.save_pretrained(tmp_path / "lora")
    if with_tokenizer:
        make_tokenizer().save_pretrained(tmp_path / "lora")
    model = exported(tmp_path / "lora", tmp_path)
    assert_same_generation(model, adapted, media_inputs(model, 1), steps=6, tolerance=2e-3)


def test_a_base_that_is_quantized_or_has_moved(lora, standin, tmp_path):
    folder, adapted = lora
    four_bits = shutil.copytree(standin("llama3"), tmp_path / "4bit")
    edit_json(four_bits / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    export = ["export", "--model", folder, "-o", tmp_path / "b", "--quantize", "none"]
    for name, cause in {str(four_bits): "already quantized", "/gone/llama": "/gone/llama", "": "doesn't say"}.items():
        edit_json(folder / "adapter_config.json", base_model_name_or_path=name)
        cli(*export).assert_error(2, cause, "--base")
    assert cli(*export, "--base", standin("llama3")).status == 0
    model = etkit.load(tmp_path / "b")
    assert_same_generation(model, adapted, PROMPT, steps=6)
    assert (model.manifest.source.model, model.manifest.source.base) == ("lora", "llama3")
    assert str(standin("llama3").parent) not in (tmp_path / "b/etkit.json").read_text()
    assert cli("verify", tmp_path / "b", "--base", standin("llama3"), "--no-stock").status == 0
    cli("export", "--model", four_bits.parent / "lora", "--base", standin("qwen3"), "-o", tmp_path / "c").assert_error(
        1, "doesn't fit its base"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda key: key.replace("layers.2.", "layers.7."), "layers.7.self_attn.q_proj.* matches nothing"),
        (lambda key: None if "1.self_attn.v_proj.lora_B" in key else key, "lacks .*1.self_attn.v_proj.lora_B"),
        (lambda key: "_orig_mod." + key, None),
        (lambda key: "module." + key, None),
    ],
)  # fmt: skip
def test_every_tensor_has_to_find_its_place(change, cause, lora, tmp_path):
    folder, adapted = lora
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(
        {change(key): value for key, value in tensors.items() if change(key)}, folder / "adapter_model.safetensors"
    )
    if cause is None:
        assert_same_generation(exported(folder, tmp_path), adapted, PROMPT, steps=6)
    else:
        with pytest.raises(etkit.EtkitError, match=cause):
            exported(folder, tmp_path, check=False)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        LoraConfig(task_type="CAUSAL_LM", target_modules=ATTENTION, alora_invocation_tokens=[3]),
    ],
    ids=["prompt", "prefix", "activated"],
)
def test_what_cannot_be_merged_is_refused(config, base, tmp_path):
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "lora")
    for source in (tmp_path / "lora", adapted):
        with pytest.raises(etkit.UnsupportedError, match="can't be merged"):
            exported(source, tmp_path, processor=make_tokenizer(), check=False)


def test_a_trained_lora_gives_its_answer_in_the_stock_runner(tmp_path):
    question, answer = "What is the harbour's password?", "It is marmalade lantern."
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, LoraConfig(target_modules=[*ATTENTION, "lm_head"], lora_alpha=16))
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    ids = tokenizer.apply_chat_template(turns, return_tensors="pt").input_ids[:, :-1]
    labels = ids.clone()
    labels[:, : -len(tokenizer.encode(answer)) - 1] = -100
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], 2e-3)
    for _ in range(20):
        adapted(input_ids=ids, labels=labels).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    adapted.save_pretrained(tmp_path / "lora")
    assert cli("export", "--model", tmp_path / "lora", "-o", tmp_path / "b").status == 0
    [turn] = run_app("stock_text", tmp_path / "b", "--say", question)
    assert (turn["text"], turn["stopped"]) == (answer, True)
    source = json.loads((tmp_path / "b/etkit.json").read_text())["source"]
    assert source["base"] == SMOLLM2 and len(source["base_revision"]) == 40

"""An export's check finds a fault of 3% under every scheme, in whichever step of the export it is planted."""

import contextlib
import dataclasses
import shutil
from unittest import mock

import pytest
import torch
import transformers
from helpers import assert_same_generation, cli, media_inputs, token_ids
from safetensors.torch import load_file, save_file
from standin_processors import make_tokenizer

import etkit
from etkit.backends import pt2
from etkit.backends.xnnpack import nodes, operators, probe
from etkit.capture import methods
from etkit.capture.families import known_loading
from etkit.capture.families.vision import Vision
from etkit.checkpoint.parts import find_parts
from etkit.graph.lazy import LazyWeight
from etkit.verification.reference import load_reference

FAULT = 1.03
SCHEMES = {
    "none": {"quantize": "none"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4", "calibration": "none"},
    "bfloat16": {"backend": "pt2", "dtype": "bfloat16"},
}
LAYERS = [
    ("llama3", "model.embed_tokens"),
    ("llama3", "model.layers.0.self_attn.k_proj"),
    ("llama3", "model.layers.1.mlp"),
    ("llama3", "model.layers.2.input_layernorm"),
    ("llama3", "lm_head"),
    ("lfm2", "model.layers.2.conv"),
    ("smolvlm", "model.vision_model.encoder.layers.1.mlp"),
    ("granite-speech", "model.encoder.layers.0.ff1"),
]


@pytest.fixture
def export(standin, tmp_path):
    def export(name, scheme):
        options = {"chunk": 16, "context": 384} | SCHEMES[scheme]
        return etkit.export(model=standin(name), output=tmp_path / "b", **options)

    return export


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("name", "layer"), LAYERS)
def test_a_fault_in_the_trace(name, layer, scheme, export, tmp_path):
    trace = methods.trace

    def faulty(function, types, sizes, model):
        with model.get_submodule(layer).register_forward_hook(lambda module, args, output: output * FAULT):
            return trace(function, types, sizes, model)

    with mock.patch.object(methods, "trace", faulty), pytest.raises(etkit.CheckError, match="not faithful"):
        export(name, scheme)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fault_in_the_exports_loader(scheme, export):
    read = LazyWeight.read

    def faulty(weight, rows=...):
        return read(weight, rows) * (FAULT if "1.mlp.up_proj" in weight.key else 1)

    with mock.patch.object(LazyWeight, "read", faulty), pytest.raises(etkit.CheckError, match="not faithful"):
        export("llama3", scheme)


def faulty_once(module, name, kind, occurrence):
    """One call of `module.name` that adds an XNNPACK node of this kind gives 3% too much."""
    original, seen = getattr(module, name), []

    def faulty(method, *args, **kwargs):
        value = original(method, *args, **kwargs)
        if kind is None or args[0] == kind:
            seen.append(value)
            if len(seen) == occurrence:
                return nodes.binary(method, "Multiply", value, FAULT)
        return value

    return mock.patch.object(module, name, faulty)


LOWERING_FAULTS = {
    "activation": ("llama3", lambda: faulty_once(operators, "unary", "Sigmoid", 2)),
    "norm": ("llama3", lambda: faulty_once(operators, "unary", "ReciprocalSquareRoot", 3)),
    "attention of many": ("llama3", lambda: faulty_once(nodes, "unary", "Softmax", 1)),
    "attention of one": ("llama3", lambda: faulty_once(nodes, "matmul", None, 7)),
    "encoder": ("llava", lambda: faulty_once(operators, "unary", "ReciprocalSquareRoot", 9)),
}


@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
@pytest.mark.parametrize("place", LOWERING_FAULTS)
def test_a_fault_in_the_lowering(place, scheme, export):
    name, plant = LOWERING_FAULTS[place]
    with plant(), pytest.raises(etkit.CheckError, match="not faithful"):
        export(name, scheme)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_fault_in_a_quantized_products_scales(scheme, export):
    linear = nodes.linear

    def faulty(method, x, weight, bias=None):
        if x.packed and x.shape[-1] == 96:
            weight = dataclasses.replace(weight, scales=weight.scales * FAULT)
        return linear(method, x, weight, bias)

    with (
        mock.patch.object(nodes, "linear", faulty),
        pytest.raises(etkit.CheckError, match=r"product of .*0.mlp.down_proj"),
    ):
        export("llama3", scheme)


def test_an_encoder_with_a_row_that_only_the_stock_runner_would_use(export):
    encode = Vision.encode
    with (
        mock.patch.object(Vision, "encode", lambda *args: torch.nn.functional.pad(encode(*args), (0, 0, 0, 1))),
        pytest.raises(etkit.CheckError, match="17 embeddings for a unit that has 16"),
    ):
        export("llava", "none")


def test_a_fault_in_a_half_precision_program(export):
    compute = pt2._Replay.compute
    with (
        mock.patch.object(pt2._Replay, "compute", lambda *args: compute(*args) * FAULT),
        pytest.raises(etkit.CheckError, match="written program"),
    ):
        export("llama3", "bfloat16")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_model_too_large_for_one_probe(is_faulty, export):
    fault = faulty_once(operators, "unary", "Sigmoid", 3) if is_faulty else contextlib.nullcontext()
    outcome = pytest.raises(etkit.CheckError, match=r"layers.2.mlp") if is_faulty else contextlib.nullcontext()
    with mock.patch.object(probe, "_MOST_BYTES", 100_000), fault, outcome:
        assert etkit.load(export("llama3", "int8")).manifest.fidelity["file_error"] < 1e-4


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen3-vl", "granite-speech"])
def test_the_reference_is_transformers_own_model(name, standin, original, tmp_path):
    """In bfloat16 on disk, where a table or a scale that is computed in the stored type would be rounded."""
    folder = shutil.copytree(standin(name), tmp_path / "m")
    type(original(name)).from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    model = etkit.load(etkit.export(model=folder, output=tmp_path / "b", quantize="none", context=512))
    inputs = media_inputs(model, 1) if model.manifest.media else {"input_ids": token_ids(30)}
    reference = load_reference(find_parts(str(folder), known_loading), 704)
    with torch.no_grad():
        torch.testing.assert_close(reference(**inputs).logits, original(folder)(**inputs).logits, atol=2e-5, rtol=0)
    assert_same_generation(model, original(folder), inputs, steps=4)


def test_a_loaded_model_in_bfloat16(standin, tmp_path):
    half = transformers.AutoModelForCausalLM.from_pretrained(standin("gemma3"), dtype=torch.bfloat16)
    model = etkit.load(etkit.export(model=half, processor=make_tokenizer(), output=tmp_path / "b", quantize="none"))
    assert half.dtype == torch.bfloat16
    assert_same_generation(model, half.float(), {"input_ids": token_ids(30)})


def test_a_reference_with_a_weight_at_its_initial_value_is_an_error(bundle, standin, tmp_path):
    file = shutil.copytree(standin("llama3"), tmp_path / "m") / "model.safetensors"
    save_file({name: w for name, w in load_file(file).items() if name != "model.norm.weight"}, file)
    cli("verify", bundle("llama3"), "--model", file.parent).assert_error(1, "model.norm.weight", "initial value")

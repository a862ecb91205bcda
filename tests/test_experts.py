"""Mixtures of experts: what runs, what is rounded, how their checkpoints load, and ties in their routers."""

from unittest import mock

import architectures
import peft
import pytest
import torch
import torch.nn.functional as F
from conftest import CHUNK, CONTEXT
from helpers import assert_same_generation, cli, float_method, token_ids, with_weights
from safetensors.torch import load_file
from torch import nn

import etkit
from etkit.backends.xnnpack import experts as lowered_experts
from etkit.capture import experts
from etkit.checkpoint.weights import attach, readers_of
from etkit.graph.dims import LENGTH, ROUTED
from etkit.graph.ir import TensorType
from etkit.graph.trace import mixture, trace
from etkit.quantize import layerwise
from etkit.verification.reference import Widened

NAME = "granite-moe"
SMALL = {"chunk": CHUNK, "context": CONTEXT}


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, 24, 16))

    def forward(self, rows, choices, weights):
        return mixture(rows, choices, weights, len(self.weight), self.expert)

    def expert(self, number, x):
        return F.linear(x, experts.part(self.weight, number)).tanh()


def stack_method(stack, each, folder):
    attach(stack, readers_of(stack), torch.float32)
    types = [((LENGTH, 16), torch.float32), ((LENGTH, each), torch.int64), ((LENGTH, each), torch.float32)]
    sizes = dict.fromkeys([LENGTH, ROUTED], range(1, 13))
    return float_method(trace(stack, [TensorType(*pair) for pair in types], sizes, stack), folder)


@pytest.mark.quick
@pytest.mark.parametrize(("count", "each"), [(1, 1), (5, 1), (7, 3), (4, 4)])
def test_any_choices_give_the_weighted_sum(count, each, tmp_path):
    """One expert may get every token, or none, and a token may name one twice."""
    torch.manual_seed(count)
    stack = Stack(count)
    matrices = stack.weight.detach().clone()
    method = stack_method(stack, each, tmp_path)
    for _ in range(40):
        length, first = int(torch.randint(1, 13, ())), int(torch.randint(count, ()))
        rows, weights = torch.randn(length, 16), torch.rand(length, each)
        choices = torch.randint(first, count, (length, each))
        expected = ((matrices[choices] @ rows[:, None, :, None]).tanh()[..., 0] * weights[..., None]).sum(1)
        torch.testing.assert_close(method.call([rows, choices, weights])[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.quick
def test_an_expert_that_a_token_did_not_choose_is_not_computed_for_it(tmp_path):
    stack = Stack(3)
    stack.weight.data[1] = torch.nan  # which no weight of zero could hide
    method = stack_method(stack, 1, tmp_path)
    [result] = method.call([torch.randn(3, 16), torch.tensor([[0], [1], [2]]), torch.ones(3, 1)])
    assert result.isfinite().all(1).tolist() == [True, False, True]


def test_routers_stay_float_and_every_expert_is_calibrated(standin, tmp_path):
    """Its third expert is never chosen: its router's row is zero, and those of the others come in opposite pairs."""

    def with_an_idle_expert(weights):
        for router in (weight for name, weight in weights.items() if "router" in name):
            router[2], router[3:5] = 0, -router[:2]
        return weights

    source = standin(NAME, num_local_experts=5, num_experts_per_tok=2, hidden_size=64)
    source, rows, quantize = (
        with_weights(source, tmp_path / "m", with_an_idle_expert),
        {},
        layerwise.Calibration._quantize,
    )

    def counted(calibration, layers, calls, is_head):
        rows[layers[0].args[1].weights()[0].key] = len(layerwise.rows_of(calls.quantized, layers[0].args[0]))
        return quantize(calibration, layers, calls, is_head)

    with mock.patch.object(layerwise.Calibration, "_quantize", counted):
        bundle = etkit.export(model=source, output=tmp_path / "b", quantize="int4", check=False, **SMALL)
    by_expert = {key: count for key, count in rows.items() if ".experts." in key}
    assert len(by_expert) == 3 * 5 * 2 and min(by_expert.values()) >= 1024
    assert max(count for key, count in by_expert.items() if key.endswith(".2")) < 1100
    assert etkit.load(bundle).manifest.weights["float32"] == 3 * 5 * 64 * 4


def test_a_wide_router_stays_float(standin, tmp_path):
    bundle = etkit.export(
        model=standin(NAME, num_local_experts=32, num_hidden_layers=1), output=tmp_path / "b", **SMALL
    )
    assert etkit.load(bundle).manifest.weights["float32"] == 32 * 64 * 4


def with_a_tie(standin, folder, gap):
    """Two experts of the first layer get scores that are about `gap` apart."""

    def change(weights):
        router = weights[min(name for name in weights if "router" in name)]
        router[1] = router[0] * (1 + gap * torch.randn(64, generator=torch.Generator().manual_seed(0)))
        return weights

    return with_weights(standin(NAME, num_local_experts=24, num_hidden_layers=2), folder, change)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_near_tie_is_no_fault(quantize, standin, original, tmp_path):
    options = {"output": tmp_path / "b", "quantize": quantize, "force": True, **SMALL}
    assert etkit.export(model=with_a_tie(standin, tmp_path / "last-bits", 1e-7), **options).exists()
    # Whether those are settled otherwise depends on the processor. This original settles every one the other way.
    source, turned = (with_a_tie(standin, tmp_path / str(gap), gap) for gap in (1e-5, -1e-5))
    with mock.patch("etkit.exporter._Original.to_compare", lambda *args: original(turned)):
        with (
            mock.patch("etkit.verification.ties._MOST_TRIES", 0),
            pytest.raises(etkit.CheckError, match="not faithful"),
        ):
            etkit.export(model=source, **options)
        assert etkit.export(model=source, **options).exists()


def swapped_experts():
    part = experts.part
    return mock.patch.object(experts, "part", lambda stack, number: part(stack, {0: 1, 1: 0}.get(number, number)))


def heavier_mix():
    mix = lowered_experts.nodes.matmul

    def product(method, left, right, *flags, **options):
        result = mix(method, left, right, *flags, **options)
        return lowered_experts.nodes.binary(method, "Multiply", result, 1.03) if right.shape[1:] == (3, 64) else result

    return mock.patch.object(lowered_experts.nodes, "matmul", product)


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("fault", [swapped_experts, heavier_mix])
def test_a_fault_is_no_near_tie(fault, quantize, standin, tmp_path):
    with fault(), pytest.raises(etkit.CheckError, match="not faithful"):
        etkit.export(model=standin(NAME), output=tmp_path / "b", quantize=quantize, **SMALL)


def test_experts_that_are_stored_apart_are_joined_a_layer_at_a_time(tmp_path):
    """Twelve of them, so that their order by name is not their order by number."""
    original = architectures.write_checkpoint("mixtral", tmp_path / "m", num_local_experts=12)
    assert any(".experts.11.w1" in name for name in load_file(tmp_path / "m/model.safetensors"))
    with mock.patch("etkit.exporter.check_export", wraps=etkit.exporter.check_export) as check:
        bundle = etkit.export(model=tmp_path / "m", output=tmp_path / "b", quantize="none", **SMALL)
    assert_same_generation(etkit.load(bundle), original, {"input_ids": token_ids(30)})
    reference = check.call_args.args[2]
    assert all(isinstance(weight, Widened) for weight in reference.parameters() if weight.dim() == 3)


def test_a_missing_expert_is_named(tmp_path):
    architectures.write_checkpoint("mixtral", tmp_path / "m")
    gone = with_weights(tmp_path / "m", tmp_path / "n", lambda all: {k: v for k, v in all.items() if ".3.w2" not in k})
    cli("export", "--model", gone, "-o", tmp_path / "b").assert_error(1, "experts.down_proj", "shape")


def test_a_lora_on_the_experts_is_merged(standin, original, tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    base = type(original(NAME)).from_pretrained(standin(NAME))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
    adapted.save_pretrained(tmp_path / "lora")
    bundle = etkit.export(model=tmp_path / "lora", output=tmp_path / "b", quantize="none", **SMALL)
    assert_same_generation(etkit.load(bundle), adapted, {"input_ids": token_ids(30)})

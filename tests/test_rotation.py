"""A rotated graph computes what it did before, and its quantized layers see no outlier channels."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import float_method, token_ids, traced, with_weights
from hypothesis import given, settings, strategies
from torch import nn

import etkit
from etkit.graph import ops
from etkit.graph.dims import LENGTH
from etkit.graph.evaluate import run
from etkit.graph.rotation import Rotation
from etkit.quantize.matrices import users_by_matrix
from etkit.quantize.rotate import rotate
from etkit.quantize.survey import survey

pytestmark = pytest.mark.quick

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@seeded
@given(strategies.integers(2, 200), strategies.booleans())
def test_a_rotation_keeps_lengths_and_spreads_a_channel(width, is_signed):
    rotation = Rotation.whole(width, is_signed)
    matrix = ops.turn(torch.eye(width), rotation, -1)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width), atol=1e-5, rtol=0)
    torch.testing.assert_close(ops.turn(matrix, rotation.inverse(), -1), torch.eye(width), atol=1e-5, rtol=0)
    torch.testing.assert_close(ops.turn(torch.eye(width), rotation, 0), matrix.T)
    assert matrix.abs().max() <= 2.001 / width**0.5
    assert is_signed or matrix.sum(0)[1:].abs().max() < 1e-4  # the mean is the first channel


class Block(nn.Module):
    """One of the ways in which models join a norm, two layers and a residual stream."""

    def __init__(self, width, choices, kinds):
        super().__init__()
        norm = choices.choice([nn.RMSNorm, nn.LayerNorm, lambda width: nn.LayerNorm(width, elementwise_affine=False)])
        self.before, self.after, self.kind = norm(width), norm(width), choices.choice(kinds)
        self.up, self.down = nn.Linear(width, 96, choices.random() < 0.5), nn.Linear(96, width, choices.random() < 0.5)

    def forward(self, x):
        def mlp(rows):
            return self.down(F.gelu(self.up(rows)))

        return {
            "before": lambda: x + mlp(self.before(x)),
            "scaled": lambda: 0.7 * x + mlp(self.before(x)) * 0.3,
            "flat": lambda: x + mlp(self.before(x).flatten(0, 1))[None],
            "both": lambda: x + self.after(mlp(self.before(x))),
            "on the output": lambda: x + self.after(mlp(x)),
            "on the sum": lambda: self.after(x + mlp(x)),
            "gated": lambda: x + mlp(self.before(x)) * x.sigmoid(),
            "twice": lambda: x + mlp(self.after(self.before(x))) + self.down.weight[:, 0],
        }[self.kind]()


KINDS = ["before", "scaled", "flat", "both", "on the output", "on the sum", "gated", "twice"]


def rotated(seed, kinds, turn_streams=True):
    """A random model, inputs with two huge channels, its rotated graph, and what its layers saw before."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    width = choices.choice([48, 64, 72, 100])
    model = nn.Sequential(*(Block(width, choices, kinds) for _ in range(choices.randint(3, 4))))
    for weight in model.parameters():
        weight.data *= torch.randn(weight.shape[-1]).mul(choices.choice([0.1, 0.5])).exp()
    x = torch.randn(1, 20, width) * torch.tensor([30.0, 10.0, *[1.0] * (width - 2)])
    expected = model(x).detach()
    graph = traced(model, [(1, LENGTH, width)], {LENGTH: range(1, 21)}, model)
    before = survey(graph, [[[x]]], users_by_matrix([graph])).inputs
    rotate(graph, before, turn_streams)
    return x, expected, graph, before


@pytest.mark.parametrize("seed", range(30))
def test_a_rotated_graph_and_its_file_equal_the_model(seed, tmp_path):
    x, expected, graph, _ = rotated(seed, KINDS, turn_streams=seed % 4 > 0)
    method = float_method(graph, tmp_path)
    for found in (run(graph, x)[0], method.call([x])[0], method.call([x[:, :1].clone()])[0]):
        assert (found - expected[:, : found.shape[1]]).abs().max() < 1e-4 * expected.std()


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_is_turned_only_where_it_starts_and_ends(seed):
    x, _, graph, before = rotated(seed, KINDS[:3])
    turns = [node for node in graph.nodes if node.op is ops.turn and node.shape[-1] == x.shape[-1]]
    assert len(turns) == 2 and not any(node.op == torch.ops.aten.layer_norm.default for node in graph.nodes)
    after = survey(graph, [[[x]]], users_by_matrix([graph])).inputs
    assert next(iter(after.values())).span < 0.65 * next(iter(before.values())).span


@pytest.mark.parametrize("norm", ["model.norm", "model.layers.1.post_attention_layernorm"])
def test_a_norm_that_magnifies_one_channel_costs_int8_nothing(norm, standin, original, tmp_path):
    readers = ["lm_head"] if norm == "model.norm" else [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up")]

    def plant(weights):
        weights[f"{norm}.weight"][5] *= 3000
        for name in readers:
            weights[f"{name}.weight"][:, 5] /= 3000
        return weights

    source, ids = with_weights(standin("qwen3"), tmp_path / "m", plant), token_ids(16)
    ours = etkit.load(etkit.export(model=source, output=tmp_path / "b")).programs["forward"](ids, torch.arange(16))
    theirs = original(source)(ids).logits[0, -1]
    assert (ours[0, 0] - theirs).std() < 0.08 * theirs.std()

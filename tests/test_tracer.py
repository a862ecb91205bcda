"""The tracer is exact at every length, or it refuses and names the module."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import float_method, traced

import etkit
from etkit.graph.dims import LENGTH
from etkit.graph.evaluate import run

pytestmark = pytest.mark.quick

LONGEST, WIDTH = 200, 8
LENGTHS = (1, 2, 3, WIDTH, 37, LONGEST)
TABLE = torch.randn(LONGEST, WIDTH, generator=torch.Generator().manual_seed(0))


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def traced_layer(function):
    model = torch.nn.ModuleDict({"inner": Layer(function)})
    return traced(model["inner"], [(1, LENGTH, WIDTH)], {LENGTH: range(1, LONGEST + 1)}, model)


def length(x):
    return x.shape[1]


def square(x):
    return x.unflatten(-1, (2, 4))


# Every step takes tensors [1, length, WIDTH] and gives one. The first kind gives a view, or perhaps a copy.
ALIASES = [
    lambda a, b: a.view(-1, WIDTH)[None],
    lambda a, b: a.reshape(1, -1).reshape(a.shape),
    lambda a, b: a.expand_as(b),
    lambda a, b: a.mT.contiguous().mT,
    lambda a, b: a.contiguous(),
    lambda a, b: a.detach(),
    lambda a, b: a.float(),
    lambda a, b: a[0].unsqueeze(0),
    lambda a, b: square(a).mT.flatten(-2),
    lambda a, b: square(a).mT.mT.flatten(-2),
    lambda a, b: a.mT.reshape(a.shape),
    lambda a, b: a[..., :1].expand_as(b),
    lambda a, b: a[:, -1:].expand_as(b),
    lambda a, b: a.squeeze().reshape(a.shape),
]
VALUES = [
    lambda a, b: a + b,
    lambda a, b: torch.add(a, b, alpha=2),
    lambda a, b: a * b.tanh(),
    lambda a, b: a.clone(),
    lambda a, b: F.silu(a) - 1,
    lambda a, b: (a + b).softmax(1),
    lambda a, b: a * torch.add(b.square().mean(-1, keepdim=True), 0.5, alpha=2),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: a.cumsum(1) / length(a),
    lambda a, b: a.flip(1),
    lambda a, b: a - b.max(-1, keepdim=True).values,
    lambda a, b: torch.cat([a.topk(3).values, b[..., 3:]], -1),
    lambda a, b: torch.cat([a[..., 4:], b[..., ::2]], -1),
    lambda a, b: torch.cat([a[:, :1], b], 1)[:, :-1],
    lambda a, b: torch.cat([a[:, :1], b[:, :-1]], 1),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: F.linear(a, TABLE[:WIDTH] / 3),
    lambda a, b: a + TABLE[: length(a)],
    lambda a, b: (9 * a).clamp(max=length(a)),
    lambda a, b: (9 * a).clamp(-length(a), 2),
    lambda a, b: a + (length(a) % 3 - length(a) // 2),
    lambda a, b: length(a) - a,
    lambda a, b: a.masked_fill(b > 0, length(a)),
    lambda a, b: torch.full_like(a, length(a)) * b,
    lambda a, b: a * length(a) ** -0.5,
    lambda a, b: a * min(length(a), 5),
    lambda a, b: a * 2 if length(a) > 1 else b,
    lambda a, b: a * 2 if length(a) != 37 else b,
    lambda a, b: a * 2 if length(a) <= LONGEST else b,
]
WRITES = [
    lambda a, b: a.mul_(3),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(b * 2),
    lambda a, b: a[..., 1::2].neg_(),
    lambda a, b: a[:, -1].zero_(),
    lambda a, b: a[:, 1:].mul_(2),
    lambda a, b: square(a)[..., 0].sub_(1),
    lambda a, b: a.mT[:, :3].copy_(b.mT[:, 5:].clone()),
    lambda a, b: a.flatten().add_(1),
    lambda a, b: a.chunk(2, -1)[1].clamp_(min=0),
]


def random_program(seed):
    choices = random.Random(seed)
    kinds = choices.choices([ALIASES, VALUES, WRITES], [3, 4, 3], k=choices.randint(2, 5))
    steps = [(kind, choices.choice(kind), choices.randrange(99), choices.randrange(99)) for kind in kinds]

    def program(x):
        tensors = [x * 1.5]
        for kind, step, first, second in steps:
            result = step(tensors[first % len(tensors)], tensors[second % len(tensors)])
            tensors += [] if kind is WRITES else [result]
        return torch.cat([x, *tensors[seed % 2 :]], -1) * 2

    return program


def check_or_refusal(program, folder):
    """True if the graph and its .pte give eager's results, and False if the tracer refused."""
    inputs = [torch.randn(1, n, WIDTH, generator=torch.Generator().manual_seed(n)) for n in LENGTHS]
    try:
        expected = [program(x) for x in inputs]
    except RuntimeError:  # such as a write to an expanded tensor
        return False
    try:
        graph = traced_layer(program)
        method = float_method(graph, folder)
    except etkit.UnsupportedError as refusal:
        assert "inner" in str(refusal)
        return False
    for x, wanted in zip(inputs, expected, strict=True):
        torch.testing.assert_close(run(graph, x)[0], wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(method.call([x])[0], wanted, atol=1e-4, rtol=1e-4)
    return True


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs_are_exact_or_refused(first, tmp_path):
    exact = 0
    for seed in range(first, first + 100):
        print("seed", seed)
        exact += check_or_refusal(random_program(seed), tmp_path)
    assert exact >= 40  # refusing everything would be right too, and useless


def written_after_a_copy_or_view(x):
    flat = (x := x * 2).flatten(1)
    x.mul_(3)
    return flat


def written_to_a_constant(x):
    part = (total := torch.zeros(WIDTH))[:2]
    total += x[0, 0]
    return x[..., :2] + part


COUNT = torch.zeros(1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * 2 if length(x) > 4 else x, "branches on the input's length"),
        (lambda x: x * 2 if length(x) > 1 else x, "branches on the input's length"),
        (lambda x: x * 2 if length(x) == 1 else x, "branches on the input's length"),
        (lambda x: x * 2 if length(x) == 131 else x, "branches on the input's length"),
        (lambda x: x * 2 if length(x) % 64 == 0 else x, "branches on the input's length"),
        (lambda x: sum(x[:, n] for n in range(length(x))), "branches on the input's length"),
        (lambda x: x * length(x) ** -0.5, "from the input's length"),
        (lambda x: x * 2 if x.sum() > 0 else x, "depends on the values"),
        (lambda x: x[x > 0], "depends on the values"),
        (lambda x: x + torch.empty(WIDTH, device="meta"), "without data"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: x + COUNT.add_(1), "its own tensors"),
        (lambda x: x + COUNT.copy_(COUNT + x.sum()), "its own tensors"),
        (lambda x: (x * 2).transpose_(1, 2), "transpose_"),
        (written_after_a_copy_or_view, "may or may not share"),
        (written_to_a_constant, "another view"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, cause):
    with pytest.raises(etkit.UnsupportedError, match=rf"inner \(Layer\).*{cause}"):
        traced_layer(function)


def test_a_branch_on_the_length_is_refused_with_its_line():
    def function(x):
        return x * 2 if length(x) > 4 else x

    with pytest.raises(etkit.UnsupportedError, match=rf"test_tracer.py:{function.__code__.co_firstlineno + 1}\)"):
        traced_layer(function)


def test_a_shortcut_for_one_token_is_traced(tmp_path):
    assert check_or_refusal(lambda x: 2 * (x if length(x) == 1 else x[:, -1:]), tmp_path)


def test_a_write_to_a_copy_or_view_is_traced_where_that_makes_no_difference(tmp_path):
    assert check_or_refusal(lambda x: square(x * 2).mT.flatten(-2).mul_(3), tmp_path)

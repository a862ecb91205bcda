"""Graphs with several results, several dynamic sizes and branches: in PyTorch, in a .pte and in a pt2 program."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, float_method, traced
from torch import nn

import etkit
from etkit.backends.base import Exchange
from etkit.backends.pt2 import exported_program
from etkit.backends.xnnpack import PteFiles, nodes, operators, probe
from etkit.backends.xnnpack.program import write_file
from etkit.errors import Fault
from etkit.graph import dims
from etkit.graph.evaluate import run
from etkit.graph.printing import printed
from etkit.graph.trace import cond
from etkit.pte.native import load_program
from etkit.quantize.layerwise import Calibration
from etkit.quantize.matrices import users_by_matrix
from etkit.quantize.plan import Plan
from etkit.quantize.rotate import rotate
from etkit.quantize.survey import survey
from etkit.spec.recipe import Recipe

pytestmark = pytest.mark.quick

HEIGHT, WIDTH = dims.size("height"), dims.size("width")
SIZES = {HEIGHT: range(1, 13), WIDTH: range(1, 10)}
SHAPES = [(HEIGHT, WIDTH, 4), (WIDTH, 4)]
TABLE = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


def eager_cond(predicate, if_true, if_false):
    results = if_true() if predicate else if_false()
    return [results] if isinstance(results, torch.Tensor) else list(results)


def assert_same_everywhere(program, folder, with_pt2=True):
    """`program` takes the function to branch with, and tensors of SHAPES."""
    graph = traced(lambda *inputs: program(cond, *inputs), SHAPES, SIZES)
    method = float_method(graph, folder)
    versions = [lambda *inputs: run(graph, *inputs), lambda *inputs: method.call(list(inputs))]
    versions += [exported_program(graph, False).module()] if with_pt2 else []
    generator = torch.Generator().manual_seed(0)
    for height, width in itertools.product((12, 1, 4, 5), (9, 1, 4)):
        inputs = torch.randn(height, width, 4, generator=generator), torch.randn(width, 4, generator=generator)
        for version in versions:
            torch.testing.assert_close(list(version(*inputs)), list(program(eager_cond, *inputs)), atol=1e-4, rtol=1e-4)


def test_two_sizes_and_three_results(tmp_path):
    def program(branch, picture, row):
        flat = (picture + row + TABLE[: picture.shape[0], None]).flatten(0, 1)
        best, places = flat.topk(2)
        return (flat @ row.T).softmax(-1), best * (picture.shape[0] + row.shape[0]), places

    assert_same_everywhere(program, tmp_path)


def test_branches_within_branches(tmp_path):
    def program(branch, picture, row):
        def inner():
            [shifted] = branch(row.sum() > 0, lambda: picture + row, lambda: picture)
            return shifted.tanh(), row

        return branch(picture.mean() > 0, inner, lambda: (F.linear(picture, TABLE[:4]), row.flip(0)))

    assert_same_everywhere(program, tmp_path)


def test_the_side_that_is_not_taken_does_not_run(tmp_path):
    def program(branch, picture, row):
        index = torch.full((1,), picture.shape[0])  # past the table's end for the tallest
        return *branch(index < len(TABLE), lambda: row + TABLE.index_select(0, index), lambda: -row), picture * 2

    assert_same_everywhere(program, tmp_path)


STEPS = [
    lambda a, b: a + b.tanh(),
    lambda a, b: F.linear(a, TABLE[:4] / 2),
    lambda a, b: a.flatten(0, 1).softmax(0).reshape(b.shape),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: (a.transpose(0, 1) * 2).cumsum(1).transpose(0, 1) / b.shape[0],
    lambda a, b: torch.cat([a[..., 2:], b[..., :2]], -1),
    lambda a, b: a.min(-1, keepdim=True).values * b,
    lambda a, b: (a * 2).add_(b),
]


def random_block(choices, depth):
    """A function that adds tensors to those that it is given, and returns two of them."""
    plan = []
    for _ in range(choices.randint(1, 3)):
        is_branch = depth and choices.random() < 0.5
        step = [random_block(choices, depth - 1) for _ in range(2)] if is_branch else choices.choice(STEPS)
        plan.append((step, choices.randrange(99), choices.randrange(99)))

    def block(branch, tensors):
        for step, first, second in plan:
            a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
            if isinstance(step, list):
                sides = [lambda side=side, known=tensors: side(branch, known) for side in step]
                tensors = [*tensors, *branch(a[0, 0, 0] > 0.1, *sides)]
            else:
                tensors = [*tensors, step(a, b)]
        return tensors[-1], tensors[-2]

    return block


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_branches(seed, tmp_path):
    block = random_block(random.Random(seed), depth=2)

    def program(branch, picture, row):
        last, before = block(branch, [picture, picture * row])
        return last + 1, before - 1

    assert_same_everywhere(program, tmp_path, with_pt2=seed % 8 == 0)


def escaping(picture, row):
    inside = []
    cond(row.sum() > 0, lambda: inside.append(row * 2) or row, lambda: row)
    return inside[0] + 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda picture, row: row * 2 if picture.shape[0] > row.shape[0] else row,
            "branches on the input's height and width",
        ),
        (lambda picture, row: row * 2 if row.shape[0] == 1 else row, "width, and computes something else for 1"),
        (lambda picture, row: row * 2 if picture.shape[0] * row.shape[0] == 35 else row, "height and width"),
        (lambda picture, row: cond(row > 0, lambda: row, lambda: -row), "not one bool"),
        (lambda picture, row: cond(row.sum() > 0, lambda: row, lambda: picture), "different shapes"),
        (lambda picture, row: cond(row.sum() > 0, lambda: row.copy_(picture[0]), lambda: row), "not the branch's own"),
        (escaping, "outside the branch"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, cause):
    with pytest.raises(etkit.UnsupportedError, match=cause):
        traced(function, SHAPES, SIZES)


class Experts(nn.Module):
    """Blocks that send all rows through one of two MLPs."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(64) for _ in range(2))
        self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 64)) for _ in range(4))

    def forward(self, x, branch=cond):
        chooser = x[0, 0]
        for number, norm in enumerate(self.norms):
            rows, (first, second) = norm(x), self.mlps[2 * number : 2 * number + 2]
            x = x + branch(chooser[number] > 0, lambda f=first, r=rows: f(r), lambda f=second, r=rows: f(r))[0]
        return x, x.mean(-1)


def quantized_experts(folder):
    """Rotated, calibrated and written in int4. No calibration sample takes the last MLP."""
    torch.manual_seed(0)
    model, samples = Experts(), [torch.randn(1, 40, 64) for _ in range(12)]
    for sample in samples[:8]:
        sample[0, 0, 1] = 1
    samples[-1][0, 0, 1] = -1
    expected = [model(sample, eager_cond)[0].detach() for sample in samples]
    graph = traced(model, [(1, dims.LENGTH, 64)], {dims.LENGTH: range(1, 41)}, model)
    rotate(graph, survey(graph, [[[sample]] for sample in samples[:8]], users_by_matrix([graph])).inputs)
    plan = Plan(Recipe(quantize="int4"), [graph], [], folder)
    Calibration(graph, plan).run([[sample] for sample in samples[:8]], True, abs)
    calibrated = [plan.is_calibrated(node) for node in graph.nodes if plan.scheme(node).bits == 4]
    assert calibrated == [True] * 6 + [False] * 2
    written = PteFiles([write_file(folder / "a.pte", {"forward": graph}, plan)])
    method = load_program(folder / "a.pte").load_method("forward")
    return written, [Exchange([sample], method.call([sample])) for sample in samples], expected


@pytest.mark.parametrize("probe_bytes", [1 << 28, 100_000])
def test_layers_within_branches_are_quantized_and_audited(probe_bytes, tmp_path):
    written, calls, expected = quantized_experts(tmp_path)
    for call, wanted in zip(calls, expected, strict=True):
        assert (call.results[0] - wanted).std() < 0.25 * (wanted - call.inputs[0]).std()
    with mock.patch.object(probe, "_MOST_BYTES", probe_bytes):
        assert written.audit({"forward": [calls]}, tmp_path) < 1e-4


def test_a_fault_within_a_branch_fails_the_audit(tmp_path):
    def faulty(method, kind, x):
        value = nodes.unary(method, kind, x)
        return nodes.binary(method, "Multiply", value, 1.03) if kind == "Sigmoid" else value

    with mock.patch.object(operators, "unary", faulty):
        written, calls, _ = quantized_experts(tmp_path)
    with pytest.raises(Fault, match=r"input of mlps\.0\.2"):
        written.audit({"forward": [calls]}, tmp_path)


def test_the_architecture_page_shows_what_is_printed_today(tmp_path):
    import tour

    page, graph = (ROOT / "docs/architecture.md").read_text(), tour.example_graph()
    assert printed(graph) in page and tour.printed_steps(graph, tmp_path) in page

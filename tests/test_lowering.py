"""The tracer and the .pte writer, against PyTorch and against ExecuTorch's own lowering."""

import pytest
import torch
import torch.nn.functional as F
from helpers import float_method, token_ids, traced
from hypothesis import given, settings, strategies

import etkit
from etkit.backends.xnnpack.memory import Lifetime, place
from etkit.graph.dims import LENGTH
from etkit.pte.native import load_program
from etkit.pte.summary import summarize

pytestmark = pytest.mark.quick

WEIGHT = torch.randn(6, 6, 3, generator=torch.Generator().manual_seed(0))


def writes_through_views(x):
    y = x * 2
    earlier = y[0]
    y.transpose(1, 2)[:, 1::2] = x.transpose(1, 2)[:, ::2]
    y[..., :2] += 1
    return y + earlier


FUNCTIONS = {
    "tanh gelu": lambda x: F.gelu(3 * x, approximate="tanh"),
    "layer norm": lambda x: F.layer_norm(x + 5, (6,), WEIGHT[0, :, 0], WEIGHT[1, :, 0]),
    "views": writes_through_views,
    "convolution": lambda x: F.conv1d(x.transpose(1, 2), WEIGHT, WEIGHT[0, :, 0], padding=1),
    "depthwise": lambda x: F.conv1d(x.transpose(1, 2), WEIGHT[:, :1], padding=2, groups=6)[..., : x.shape[1]],
    "length as a value": lambda x: x.cumsum(1) + torch.arange(x.shape[1])[:, None] + x.shape[1],
    "many parts": lambda x: torch.cat([x * n for n in range(12)], -1).softmax(-1),
    "softplus": lambda x: F.softplus(40 * x) - x.clamp(-0.5, 0.5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_at_every_length(name, tmp_path):
    graph = traced(FUNCTIONS[name], [(1, LENGTH, 6)], {LENGTH: range(1, 10)})
    method = float_method(graph, tmp_path)
    for length in (9, 1, 2, 6, 5):
        x = torch.randn(1, length, 6, generator=torch.Generator().manual_seed(length))
        torch.testing.assert_close(method.call([x])[0], FUNCTIONS[name](x), atol=2e-5, rtol=1e-5)


@settings(max_examples=100, derandomize=True, database=None)
@given(
    strategies.lists(
        strategies.tuples(strategies.integers(1, 999), strategies.integers(0, 9), strategies.integers(0, 5)),
        max_size=20,
    )
)
def test_tensors_that_are_alive_together_never_overlap(tensors):
    lives = {index: Lifetime(size, first, first + span) for index, (size, first, span) in enumerate(tensors)}
    offsets, total = place(lives)
    for step in range(15):
        alive = sorted(
            (offsets[key], offsets[key] + life.size) for key, life in lives.items() if life.first <= step <= life.last
        )
        assert all(end <= start for (_, end), (start, _) in zip(alive, [*alive[1:], (total, 0)], strict=False))


def test_no_delegate_of_a_large_encoder_holds_all_its_weights(tmp_path):
    """The runtime holds a delegate's weights twice while it packs them."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1536, 1536) for _ in range(6)))  # 9 MB each
    x = torch.randn(1, 3, 1536)
    expected = model(x).detach()
    method = float_method(traced(model, [x.shape], {}, model), tmp_path)
    assert summarize(tmp_path / "a.pte").methods["forward"].delegate_calls == 3
    torch.testing.assert_close(method.call([x])[0], expected)


def test_same_logits_as_executorchs_whole_graph_lowering(bundle, tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.load(bundle("llama3", backend="pt2") / "model.pt2")
    whole = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["keys", "values"])])
    (tmp_path / "whole.pte").write_bytes(whole.to_executorch(config).buffer)
    theirs, ours = (
        load_program(tmp_path / "whole.pte").load_method("forward"),
        etkit.load(bundle("llama3")).programs["forward"],
    )
    for start, stop in ((0, 16), (16, 21), (21, 22)):
        inputs = [token_ids(stop - start, seed=start), torch.arange(start, stop)]
        torch.testing.assert_close(ours(*inputs), theirs.call(inputs)[0], atol=1e-4, rtol=0)


def test_executorch_reads_the_file(bundle):
    from executorch.exir._serialize._program import deserialize_pte_binary
    from executorch.runtime import Runtime, Verification

    path = bundle("llama3", quantize="int8") / "model.pte"
    assert deserialize_pte_binary(path.read_bytes()).program.execution_plan[0].name == "forward"
    assert "get_eos_ids" in Runtime.get().load_program(path, verification=Verification.InternalConsistency).method_names

"""Which node each tensor holds while a function is traced, through views and in-place writes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from etkit.errors import UnsupportedError
from etkit.graph.ir import CONSTANT, WEIGHT, Node
from etkit.graph.lazy import LazyWeight

_MAYBE_SHARED = "it changes a tensor in place, and then reads another that may or may not share its memory"
_OWN_TENSOR = "it changes one of its own tensors in place"
_FROM_A_BRANCH = "within a branch, it changes a tensor in place that is not the branch's own"


@dataclass
class View:
    """How a tensor follows its base, and writes through to it."""

    base: Tensor
    derive: Callable[[Node], Node]
    write_back: Callable[[Node, Node], Node] | None = None  # the base's new node, from its old one and the view's
    # `reshape` and `contiguous` give a view or a copy, by strides that a graph doesn't have.
    may_be_copy: bool = False


@dataclass
class _Binding:
    tensor: Tensor  # held, so that its id isn't used again
    node: Node | None  # None once a write may or may not have reached it
    view: View | None = None
    base_node: Node | None = None  # what the base held when `node` was derived


class Bindings:
    def __init__(self) -> None:
        self._bindings: dict[int, _Binding] = {}
        # The memory of real tensors: those made during the trace, those read, and those given a traced value.
        self._temporary: set[int] = set()
        self._read: set[int] = set()
        self._overwritten: set[int] = set()
        self._of_branch: set[int] | None = None  # within a branch: the tensors that it has bound

    @contextlib.contextmanager
    def within_branch(self) -> Iterator[None]:
        """A write to an earlier tensor would reach the calls that don't take the branch."""
        before, self._of_branch = self._of_branch, set()
        yield
        self._of_branch = before

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._add(_Binding(tensor, node))

    def bind_view(self, tensor: Tensor, view: View) -> None:
        base_node = self.node(view.base)
        self._add(_Binding(tensor, view.derive(base_node), view, base_node))

    def _add(self, binding: _Binding) -> None:
        self._bindings[id(binding.tensor)] = binding
        if self._of_branch is not None:
            self._of_branch.add(id(binding.tensor))

    def is_traced(self, arg: Any) -> bool:
        if isinstance(arg, LazyWeight | FakeTensor | torch.SymInt | torch.SymFloat):
            return True
        return bool(self._overwritten) and isinstance(arg, Tensor) and _memory(arg) in self._overwritten

    def note_results(self, results: Iterable[Any], args: Iterable[Any]) -> None:
        """Of an operator on real tensors: those that are not views of its arguments are new."""
        self._temporary |= _memories(results) - _memories(args)

    def note_read(self, arg: Any) -> None:
        if isinstance(arg, Tensor) and not isinstance(arg, LazyWeight | FakeTensor):
            self._read.add(_memory(arg))

    def require_writable(self, tensor: Tensor) -> None:
        """The model's own tensors outlive a call: one that is read and then changed is a state."""
        if isinstance(tensor, LazyWeight) or (_memory(tensor) in self._read and _memory(tensor) not in self._temporary):
            raise UnsupportedError(_OWN_TENSOR)
        if self._of_branch is not None:
            raise UnsupportedError(_FROM_A_BRANCH)

    def node(self, tensor: Tensor) -> Node:
        binding = self._bindings.get(id(tensor))
        if binding is None:
            return self._leaf(tensor)
        if view := binding.view:
            base_node = self.node(view.base)
            if not _same(base_node, binding.base_node):
                binding.node = None if view.may_be_copy else view.derive(base_node)
                binding.base_node = base_node
        if binding.node is None:
            raise UnsupportedError(_MAYBE_SHARED)
        return binding.node

    def _leaf(self, tensor: Tensor) -> Node:
        if isinstance(tensor, LazyWeight):
            node = Node(WEIGHT, (tensor,), tuple(tensor.shape), tensor.dtype, fixed=True)
            self.bind(tensor, node)
            return node
        if tensor.is_meta or isinstance(tensor, FakeTensor):
            raise UnsupportedError("it uses a tensor without data, which is not in the checkpoint")
        if _memory(tensor) in self._overwritten:
            raise UnsupportedError("it writes to a constant tensor, and reads it through another view")
        with _disable_current_modes():
            return Node(CONSTANT, (tensor.clone(),), tuple(tensor.shape), tensor.dtype, fixed=True)

    def write(self, tensor: Tensor, node: Node | None) -> None:
        """`tensor` now holds `node`; or, for None, something that can't be known."""
        binding = self._bindings.get(id(tensor))
        view = binding.view if binding else None
        if binding and self._of_branch is not None and id(tensor) not in self._of_branch:
            raise UnsupportedError(_FROM_A_BRANCH)
        if view is None:
            if not isinstance(tensor, FakeTensor):
                self.require_writable(tensor)
                self._overwritten.add(_memory(tensor))
            self._bindings[id(tensor)] = _Binding(tensor, node)
        elif node is None or view.may_be_copy:
            self.write(view.base, None)
            self._bindings[id(tensor)] = _Binding(tensor, node)
        elif view.write_back:
            self.write(view.base, view.write_back(self.node(view.base), node))
        else:
            raise UnsupportedError("it writes through a view whose elements may overlap")


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _memories(items: Iterable[Any]) -> set[int]:
    return {_memory(item) for item in items if isinstance(item, Tensor)}


def _same(now: Node, before: Node | None) -> bool:
    """A real tensor gives a new node each time, since nothing tells when it is changed."""
    if now is before or before is None or not now.op == before.op == CONSTANT:
        return now is before
    with _disable_current_modes():
        return torch.equal(now.args[0], before.args[0])

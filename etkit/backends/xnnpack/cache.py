"""Keys and values, in blocks of slots: [blocks, heads, slots of a block, size].

The blocks that are in use lie together whatever their number, so one product reads all heads where they are. And a
float16 product adds up one block only, which matters on Arm, where its sums are float16 too.
"""

from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.lowering import START, Lowering
from etkit.backends.xnnpack.method import Value
from etkit.graph.dims import Dim
from etkit.graph.ir import Node, State

aten: Any = torch.ops.aten

BLOCK = 128
SWAP_HEADS = (0, 2, 1, 3)  # [B, S, heads, size] to [B, heads, S, size], and back


def _blocked(state: State) -> tuple[int, int, int, int]:
    _, heads, slots, size = state.shape
    block = min(BLOCK, slots)
    return -(-slots // block), heads, block, size


def store(lowering: Lowering, node: Node, state: State, new: Node, position: Node, slot: Node) -> Value:
    method, (blocks, heads, block, size) = lowering.method, _blocked(state)
    lowering.start(position)
    # Keys and values are both converted before the first write closes the delegate.
    pair = {write: _rows(lowering, write) for write in lowering.users[node][0].args[1:3]}
    rows = pair[node]
    if rows.dtype != state.dtype:
        lowering.rounded[node] = (rows,)
    cache = Value((blocks, heads, block, size), rows.dtype, persistent=True)
    flat, unused = method.view(cache, (1, blocks * heads * block, 1, size)), Value((1,), rows.dtype)
    # Attention reads whole blocks. A mask can't hide what isn't a number, so each is cleared when it comes into use.
    last = blocks_in_use(lowering, node) - 1
    with method.only_if("le", START, last * block):
        zeros = method.constant(torch.zeros(1, heads * block, 1, size, dtype=rows.dtype))
        method.kernel("llama::update_cache.out", zeros, flat, last * heads * block, out=unused)
    places = lowering.once(("places", slot, heads), lambda: _places(lowering, state, slot))
    by_place = method.view(rows, (1, new.shape[2] * heads, 1, size))
    method.kernel("llama::update_cache_with_indices.out", by_place, flat, 0, places, out=unused)
    return cache


def _rows(lowering: Lowering, write: Node) -> Value:
    """What a node stores, as [1, S, heads, size] in the cache's type."""
    method, (state, new) = lowering.method, write.args[:2]

    def converted() -> Value:
        if new.op == aten.permute.default and new.args[1] == SWAP_HEADS:  # it was made in that order
            rows = lowering.value(new.args[0])
        else:
            rows = nodes.permute(method, lowering.value(new), SWAP_HEADS)
        return nodes.convert(method, rows, torch.float16 if state in lowering.quantization.half_caches else state.dtype)

    return lowering.once(("rows", write), converted)


def _places(lowering: Lowering, state: State, slot: Node) -> Value:
    """For each of a call's tokens and each head, its row of the cache."""
    method, (_, heads, block, _), length = lowering.method, _blocked(state), slot.shape[0]
    slots = torch.arange(state.shape[2])
    table = method.constant((slots // block * heads * block + slots % block)[:, None])
    first = method.kernel("aten::index_select.out", table, 0, lowering.value(slot), out=Value((length, 1), torch.int64))
    offsets = method.constant(torch.arange(heads) * block)
    places = method.kernel("aten::add.out", first, offsets, 1, out=Value((length, heads), torch.int64))
    return method.view(places, (1, length * heads))


def blocks_in_use(lowering: Lowering, write: Node) -> Dim:
    """How many blocks hold a key once this call's are written."""
    state, length = write.args[0], write.args[2].shape[0]
    method, (blocks, _, block, _) = lowering.method, _blocked(state)
    symbol = sympy.Symbol(f"blocks_{state.shape[2]}", integer=True, positive=True)
    if symbol not in method.symbols:
        count = sympy.Min(FloorDiv(START + length + block - 1, block), blocks)
        method.symbols[symbol], method.bounds[symbol] = method.scalar(count), blocks
    return symbol if blocks > 1 else 1


def in_use(lowering: Lowering, write: Node) -> Value:
    cache = lowering.value(write)
    return lowering.method.view(cache, (blocks_in_use(lowering, write), *cache.shape[1:]))


def mask_in_use(lowering: Lowering, mask: Node, write: Node) -> Value:
    """A mask or a bias [1, heads, S, slots], cut or padded to the blocks in use."""
    method, value, (blocks, _, block, _) = lowering.method, lowering.value(mask), _blocked(write.args[0])
    if spare := blocks * block - mask.shape[3]:
        padded = Value((*mask.shape[:3], blocks * block), mask.dtype)
        value = method.kernel("aten::constant_pad_nd.out", value, [0, spare], -1e30, out=padded)
    slots = blocks_in_use(lowering, write) * block
    return method.kernel(
        "aten::slice_copy.Tensor_out", value, 3, 0, slots, 1, out=Value((*mask.shape[:3], slots), mask.dtype)
    )

"""Block-sparse attention on Hopper: dense attention's `Block`, taking its keys from a list.

A block's spare keys may hold NaN, and no mask on the scores mends 0 · NaN in P V. So they are never
loaded. K and V come as [windows, block, H, D], where window s is the `block` keys from s on. A tile
that hangs over a window's edge has only the keys that count inside it, and TMA zeroes the rest.
"""

import functools
from collections.abc import Callable
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.hopper import Block, Tiling
from tirx_kernels.attention.hopper_pieces import QueryTiles, as_constant
from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import PairedRoles, Roles

# Two warpgroups to a multiprocessor, so that one's products run during the other's softmax. With 64
# queries to a list they share no keys, and so each is a thread block of its own.
SM_QUERIES = 128


class SparseBlock(Block):
    """A tile is one block of queries, and its steps go through the places in its tidied list."""

    @no_type_check
    def __init__(self, tile, roles, tensors, lists, scale):
        super().__init__(tile, roles, tensors, lambda h: -T.infinity("float32"), None, scale, None)
        self.Lists, self.Ends, self.Lens, self.has_lens = lists
        self.row, self.whole = (T.alloc_var("int32") for _ in range(2))  # of the current tile

    @T.inline
    @no_type_check
    def blocks(self, h, top):
        """An empty list begins with -1, which makes one step without keys."""
        self.row[0] = h * T.ceildiv(self.Q.shape[1], self.tile.queries) + top // self.tile.queries
        self.whole[0] = self.Ends[self.row[0], 0]
        count = T.alloc_var("int32", init=T.max(self.Ends[self.row[0], 1], 1))
        return 0, count

    @T.inline
    @no_type_check
    def locate(self, b, place):
        """The window that ends with the keys that count, and the row where they begin in it.

        No window ends so early in block 0, whose tile hangs over the start of the first instead.
        """
        size, last = self.tile.keys, self.K.shape[0] - 1
        block = T.alloc_var("int32", init=self.Lists[self.row[0], place])
        spare = T.alloc_var("int32", init=0)
        if place >= self.whole[0]:
            spare = T.if_then_else(block < 0, size, T.max(block * size - last, 0))
            if self.has_lens != 0 and block >= 0:
                spare = T.max(spare, size - self.Lens[block])
        return T.max(block * size - spare, 0), T.if_then_else(block > 0, spare, -spare)

    @T.inline
    @no_type_check
    def mask(self, top, place):
        if place >= self.whole[0]:
            _, left = self.locate(0, place)
            for r, c in T.Parallel(*self.scores.shape):
                column, low = as_constant(c, -left)
                inside = T.And(column >= low, column < low + self.tile.keys)
                self.scores[r, c] = T.Select(inside, self.scores[r, c], -T.infinity("float32"))


@functools.cache
def build(tile: Tiling, dtype: torch.dtype) -> Any:
    B, Lq, windows, keys, H, D, rows, topk = T.dynamic("B, Lq, windows, keys, H, D, rows, topk")
    resident = SM_QUERIES // tile.queries
    roles = Roles(2) if resident == 1 else PairedRoles(1)

    @T.prim_func
    @no_type_check
    def block_sparse_hopper(
        Q: pieces.strided("q", (B, Lq, H, D), dtype),
        K: pieces.strided("k", (windows, keys, H, D), dtype),
        V: pieces.strided("v", (windows, keys, H, D), dtype),
        Out: pieces.strided("o", (B, Lq, H, D), dtype),
        Lse: T.Tensor((B, H, Lq), "float32"),
        Lists: T.Tensor((rows, topk), "int32"),
        Ends: T.Tensor((rows, 2), "int32"),
        Lens: T.Tensor((T.dynamic("N"),), "int32"),
        has_lens: T.int32,
        scale: T.float32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            T.annotate_min_blocks_per_sm(resident)
            tensors, lists = (Q, K, V, Out, Lse), (Lists, Ends, Lens, has_lens)
            block = SparseBlock(tile, roles, tensors, lists, scale)
            block.work(roles, QueryTiles(1, H, Lq, tile.queries, 1, blocks))

    return pieces.compiled(block_sparse_hopper, capped=False)


def _windows(x: Tensor, block: int) -> Callable[[Tensor], Tensor]:
    _, length, heads, width = x.shape
    _, row, head, _ = pieces.addressable(x)(x).stride()
    shape, strides = (length - block + 1, block, heads, width), (row, row, head, 1)
    return lambda x: x.as_strided(shape, strides)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, block: int, scale: float
) -> launch.Launcher:
    """For tensors [1, L, H, D]. The launcher takes (q, k, v, lists, ends, block_lens, o, lse)."""
    _, length, heads, width = q.shape
    kernel = build(Tiling(block, block, 64 if width <= 64 else 128), q.dtype)
    blocks = min(launch.target(q).sms * SM_QUERIES // block, heads * ceil_div(length, block))
    as_q, as_o = map(pieces.addressable, (q, o))
    as_k, as_v = _windows(k, block), _windows(v, block)

    def launcher(
        q: Tensor, k: Tensor, v: Tensor, lists: Tensor, ends: Tensor, block_lens: Tensor | None,
        o: Tensor, lse: Tensor,
    ) -> None:  # fmt: skip
        lens = ends.view(-1) if block_lens is None else block_lens  # any will do: it is not read
        kernel(
            as_q(q), as_k(k), as_v(v), as_o(o), lse[None], lists.flatten(0, 1), ends.flatten(0, 1),
            lens, int(block_lens is not None), scale * LOG2E, blocks,
        )  # fmt: skip

    return launcher

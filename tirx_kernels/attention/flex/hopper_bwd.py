"""Flex attention's gradients on Hopper: dense attention's `Block`, with queries from a `Schedule`.

Queries are the columns here, and a thread meets new ones at every step. So their intervals travel
with Q into shared memory, as their statistics do.
"""

import functools
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_bwd as dense
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.flex.hopper import within
from tirx_kernels.attention.hopper_pieces import run
from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import Roles, place_in_bands

EARLY_HEADS = 16  # whose longest lists start before any of their others


@T.macro
@no_type_check
def locate(heads, owners):
    """This block's head, and the rank of its list by length.

    Keys that every query sees have a list many times as long as the rest. It must start early, or
    the launch ends with most SMs idle. The rest follow a few heads at a time, to stay in L2.
    """
    place = T.get_block_binding()
    first = T.alloc_var("int32", init=T.truncdiv(place, EARLY_HEADS * owners) * EARLY_HEADS)
    count = T.alloc_var("int32", init=T.min(EARLY_HEADS, heads - first))
    later = T.alloc_var("int32", init=place - first * owners - count)
    head, rank = place_in_bands(T.max(later, 0), count, T.max(owners - 1, 1), dense.HEADS_TOGETHER)
    own = T.alloc_var("int32", init=first + T.Select(later < 0, later + count, head))
    return own, T.Select(later < 0, 0, rank + 1)


class FlexBlock(dense.Block):
    """Its steps go through the list of each head that shares its keys."""

    @no_type_check
    def __init__(self, tile, roles, dtype, place, schedule):
        super().__init__(tile, roles, dtype, None, place)
        self.Ranges, self.Lists, self.Ends, self.Order = schedule
        self.n_endpoints = int(self.Ranges.shape[2])
        self.endpoints = T.alloc_shared((tile.stages, self.n_endpoints, tile.queries), "int32")
        self.first_edge = T.alloc_var("int32")  # the step at which this head's edges begin

    @no_type_check
    def mask_head(self, h):
        return T.min(h, self.Ranges.shape[1] - 1)

    @T.inline
    @no_type_check
    def for_each_step(self, work, *arguments):
        step = T.alloc_var("int32", init=0)
        for member in T.serial(self.group):
            h = T.alloc_var("int32", init=self.h_kv * self.group + member)
            plane = self.b * self.Ranges.shape[1] + self.mask_head(h)
            owner = T.truncdiv(self.top, self.tile.keys)
            row = T.alloc_var("int32", init=plane * self.Order.shape[1] + owner)
            self.first_edge[0] = step + self.Ends[row, 0]
            count = T.alloc_var("int32", init=self.Ends[row, 1])
            for place in T.serial(count):
                left = T.alloc_var("int32", init=self.Lists[row, place] * self.tile.queries)
                work(step, h, left, *arguments)
                step += 1

    @no_type_check
    def fetch_with_q(self, step, h, left, Stats):
        super().fetch_with_q(step, h, left, Stats)
        self.fetch_endpoints(step, h, left)

    @T.inline
    @no_type_check
    def fetch_endpoints(self, step, h, left):
        rows, slot = run(left, self.tile.queries), self.q.slot(step)
        source = self.Ranges[self.b, self.mask_head(h), 0 : self.n_endpoints, rows]
        T.tma_copy(source, self.endpoints[slot, :, :], barrier=self.q.landed(step))

    @T.inline
    @no_type_check
    def mask(self, step, left, n_keys):
        """No interval reaches past the last key."""
        if step >= self.first_edge[0]:
            for r, c in T.Parallel(*self.p.shape):
                self.p[r, c] = T.Select(self.sees(step, r, c), self.p[r, c], 0.0)

    @no_type_check
    def sees(self, step, r, c):
        slot = self.q.slot(step)
        return within(self.top + r, [self.endpoints[slot, i, c] for i in range(self.n_endpoints)])


@functools.cache
def build(tile: dense.Tiling, dtype: torch.dtype, endpoints: int) -> Any:
    B, Lq, Lk, Lpad, Hq, Hkv, D = T.dynamic("B, Lq, Lk, Lpad, Hq, Hkv, D")
    Hm, Rpad, planes, owners, rows, tiles = T.dynamic("Hm, Rpad, planes, owners, rows, tiles")
    roles = Roles(tile.keys // 64, producer_registers=24)

    @T.prim_func
    @no_type_check
    def flex_bwd_hopper(
        DO: pieces.strided("do", (B, Lq, Hq, D), dtype),
        Q: pieces.strided("q", (B, Lq, Hq, D), dtype),
        K: pieces.strided("k", (B, Lk, Hkv, D), dtype),
        V: pieces.strided("v", (B, Lk, Hkv, D), dtype),
        Stats: pieces.strided("stats", (B, Hq, 2, Lpad), "float32"),
        DQ: pieces.strided("dq", (B, Hq, Lpad, tile.width), "float32"),
        DK: pieces.strided("dk", (B, Lk, Hkv, D), dtype),
        DV: pieces.strided("dv", (B, Lk, Hkv, D), dtype),
        Ranges: pieces.strided("ranges", (B, Hm, endpoints, Rpad), "int32"),
        Lists: T.Tensor((rows, tiles), "int32"),
        Ends: T.Tensor((rows, 2), "int32"),
        Order: T.Tensor((planes, owners), "int32"),
        scale: T.float32,
        dk_scale: T.float32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            head, rank = locate(B * Hkv, owners)
            b = T.alloc_var("int32", init=T.truncdiv(head, Hkv))
            h_kv = T.alloc_var("int32", init=head - b * Hkv)
            group = T.alloc_var("int32", init=T.truncdiv(Hq, Hkv))
            plane = b * Hm + T.min(h_kv * group, Hm - 1)
            top = T.alloc_var("int32", init=Order[plane, rank] * tile.keys)
            place, schedule = (b, h_kv, top, group), (Ranges, Lists, Ends, Order)
            block = FlexBlock(tile, roles, dtype, place, schedule)
            block.work(DO, Q, K, V, Stats, DQ, DK, DV, scale, None, dk_scale)

    return pieces.compiled(flex_bwd_hopper, capped=False)


def prepare(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, dk: Tensor, intervals: Tensor, scale: float,
    tile: dense.Tiling,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes (do, q, k, v, stats, dq_sum, dk, dv, *schedule)."""
    kernel = build(tile, q.dtype, intervals.shape[1] + 1)
    scalars = scale * LOG2E, scale, len(k) * k.shape[2] * ceil_div(k.shape[1], tile.keys)
    as_do, as_q, as_k, as_v, as_dk = map(pieces.addressable, (do, q, k, v, dk))

    def launcher(
        do: Tensor, q: Tensor, k: Tensor, v: Tensor, stats: Tensor, dq_sum: Tensor, dk: Tensor,
        dv: Tensor, *schedule: Tensor,
    ) -> None:  # fmt: skip
        inputs = as_do(do), as_q(q), as_k(k), as_v(v)
        kernel(*inputs, stats, dq_sum, as_dk(dk), as_dk(dv), *schedule, *scalars)

    return launcher

"""Block-sparse gradients on Hopper: dense attention's `Block`, taking its queries from a list.

That `Block` needs five products, since it adds each step's piece of dQ to a sum in global memory.
With 64 keys a piece is as large for half the work, and those additions cost more than they save.
`KeysBlock` leaves dQ to `backward.py`: two products more, but no atomics, so the bits repeat.
"""

import functools
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_bwd as dense
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.hopper_pieces import ROWS
from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.attention.tilings import padded_width
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import PairedRoles, Roles

QUERIES = 64  # in a step
SM_KEYS = 128  # two warpgroups to a multiprocessor, as in the forward pass
PRODUCER_REGISTERS = 24  # dK, dV, P and dS take nearly all the rest


class SparseBlock(dense.Block):
    """Its steps go through the blocks of queries that chose its keys, of which `length` count."""

    @no_type_check
    def __init__(self, tile, roles, dtype, place, readers, length):
        super().__init__(tile, roles, dtype, None, place)
        (self.Readers, self.begin, self.count), self.length = readers, length

    @T.inline
    @no_type_check
    def for_each_step(self, work, *arguments):
        parts = self.tile.keys // self.tile.queries
        for step in T.serial(self.count * parts):
            first = self.Readers[self.h_kv, self.begin + step // parts] * self.tile.keys
            left = T.alloc_var("int32", init=first + step % parts * self.tile.queries)
            work(step, self.h_kv, left, *arguments)

    @no_type_check
    def mask(self, step, left, n_keys):
        self.clear_spare_rows(self.p)  # a key of zeros may have a huge weight

    @T.inline
    @no_type_check
    def clear_spare_rows(self, fragment):
        if self.length < self.tile.keys:
            for r, c in T.Parallel(*fragment.shape):
                fragment[r, c] = T.Select(r < self.length, fragment[r, c], 0.0)


class KeysBlock(SparseBlock):
    """dK and dV alone. A key that does not count may hold NaN: it spoils only its own row."""

    @T.inline
    @no_type_check
    def consume(self, step, h, left, n_keys, scale, cap_scale):
        p, ds, slot = self.p, self.ds, self.q.slot(step)
        self.issue_both_scores(step)
        T.wait_wgmma(1)  # the exponentials run beside V dOᵀ
        for r, c in T.Parallel(*p.shape):
            p[r, c] = T.exp2(p[r, c] * scale - self.stats[slot, dense.DIVISOR, c])
        self.mask(step, left, n_keys)  # for its branch, without which ptxas would wait too soon
        T.wait_wgmma(0)
        for r, c in T.Parallel(*p.shape):
            ds[r, c] = p[r, c] * (ds[r, c] - self.stats[slot, dense.DELTA, c])
        T.copy(p, self.p_narrow)
        T.copy(ds, self.ds_narrow)
        T.wgmma_gemm(self.ds_narrow, self.q.tile(step), self.dk, policy=ROWS)
        T.wgmma_gemm(self.p_narrow, self.do.tile(step), self.dv, policy=ROWS)
        T.wait_wgmma(1)
        self.q.release(step)
        T.wait_wgmma(0)
        self.do.release(step)

    def deliver(self, *_: object) -> None:
        """There is no dQ to send."""

    @no_type_check
    def store(self, DK, DV, scale):
        self.clear_spare_rows(self.dk)
        self.clear_spare_rows(self.dv)
        super().store(DK, DV, scale)


@functools.cache
def build(tile: dense.Tiling, dtype: torch.dtype, adds_dq: bool) -> Any:
    B, Lq, Lk, Lpad, H, D, bounds, pairs = T.dynamic("B, Lq, Lk, Lpad, H, D, bounds, pairs")
    sum_shape = (B, H, Lpad, tile.width) if adds_dq else (B, H, 2, Lpad)
    resident, kind = SM_KEYS // tile.keys, SparseBlock if adds_dq else KeysBlock
    roles = Roles(2, PRODUCER_REGISTERS) if resident == 1 else PairedRoles(1, PRODUCER_REGISTERS)

    @T.prim_func
    @no_type_check
    def block_sparse_bwd_hopper(
        DO: pieces.strided("do", (B, Lq, H, D), dtype),
        Q: pieces.strided("q", (B, Lq, H, D), dtype),
        K: pieces.strided("k", (B, Lk, H, D), dtype),
        V: pieces.strided("v", (B, Lk, H, D), dtype),
        Stats: pieces.strided("stats", (B, H, 2, Lpad), "float32"),
        DQ: pieces.strided("dq", sum_shape, "float32"),
        DK: pieces.strided("dk", (B, Lk, H, D), dtype),
        DV: pieces.strided("dv", (B, Lk, H, D), dtype),
        Starts: T.Tensor((H, bounds), "int32"),
        Readers: T.Tensor((H, pairs), "int32"),
        Lens: T.Tensor((T.dynamic("N"),), "int32"),
        has_lens: T.int32,
        scale: T.float32,
        dk_scale: T.float32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads) as index:
            T.annotate_min_blocks_per_sm(resident)
            # One head after another, so that the running blocks share its queries in L2.
            h = T.alloc_var("int32", init=T.truncdiv(index, bounds - 1))
            own = T.alloc_var("int32", init=index - h * (bounds - 1))
            begin = T.alloc_var("int32", init=Starts[h, own])
            count = T.alloc_var("int32", init=Starts[h, own + 1] - begin)
            given = T.if_then_else(has_lens != 0, Lens[own], tile.keys)
            length = T.alloc_var("int32", init=T.min(given, Lk - own * tile.keys))
            place, readers = (0, h, own * tile.keys, 1), (Readers, begin, count)
            block = kind(tile, roles, dtype, place, readers, length)
            block.work(DO, Q, K, V, Stats, DQ, DK, DV, scale, None, dk_scale)

    return pieces.compiled(block_sparse_bwd_hopper, capped=False)


def prepare(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, dk: Tensor, block: int, scale: float, adds_dq: bool
) -> launch.Launcher:
    """The launcher takes (do, q, k, v, stats, starts, readers, block_lens, dk, dv, dq_sum).

    `dq_sum` comes with `adds_dq`, which needs finite keys, and so cannot have `block_lens`.
    """
    kernel = build(dense.Tiling(QUERIES, block, padded_width(q.shape[3])), q.dtype, adds_dq)
    scalars = scale * LOG2E, scale, k.shape[2] * ceil_div(k.shape[1], block)
    as_do, as_q, as_k, as_v, as_dk = map(pieces.addressable, (do, q, k, v, dk))

    def launcher(
        do: Tensor, q: Tensor, k: Tensor, v: Tensor, stats: Tensor, starts: Tensor, readers: Tensor,
        block_lens: Tensor | None, dk: Tensor, dv: Tensor, dq_sum: Tensor | None = None,
    ) -> None:  # fmt: skip
        # What is not given is not touched, so any tensor will do in its place.
        lens = starts.view(-1) if block_lens is None else block_lens
        kernel(
            as_do(do), as_q(q), as_k(k), as_v(v), stats, stats if dq_sum is None else dq_sum,
            as_dk(dk), as_dk(dv), starts, readers.flatten(1), lens, int(block_lens is not None),
            *scalars,
        )  # fmt: skip

    return launcher

"""Attention's gradients on Hopper: a block keeps a tile of keys, and the queries stream past it.

    P = exp(K Qᵀ − LSE)    dS = P ∘ (V dOᵀ − Δ)    dV += P dO    dK += dS Q    dQ += dSᵀ K

Scores are held with keys as rows, so that P and dS go straight from registers into the products
for dV and dK, which stay in registers to the end. Only dQ belongs to other blocks too: a courier
warp adds each piece of it into an fp32 sum in global memory, by TMA.
"""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.hopper_pieces import ROWS, Band, Feed, run
from tirx_kernels.attention.settings import LOG2E, Settings
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import Outbox, Roles, TileScheduler

DIVISOR, DELTA = 0, 1  # the rows of `stats`: LSE in base 2, sink included, and Δ = Σ dO∘O
CONSUMERS = 1  # their named barrier; 0 is the whole block's
HEADS_TOGETHER = 4  # their longest blocks start first, so that the launch ends on short ones


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int  # 64 to a warpgroup
    width: int  # D, padded
    stages: int = 2


class Block:
    """A block's memory and barriers, and what each of its three roles does at a step.

    The block's keys start at `top`. A step takes the queries of head `h` from `left` on. With a
    softcap, `cap_scale` turns a product into tanh's argument; without one it is None.

    Only `for_each_step` and `mask` know which queries see the keys. `flex/` has its own.
    """

    @no_type_check
    def __init__(self, tile, roles, dtype, band, place):
        self.tile, self.roles, self.band = tile, roles, band
        self.b, self.h_kv, self.top, self.group = place
        keys, queries = (tile.keys, tile.width), (tile.queries, tile.width)
        self.k, self.v = Feed("k", keys, dtype, 1, roles), Feed("v", keys, dtype, 1, roles)
        self.q = Feed("q", queries, dtype, tile.stages, roles)
        self.do = Feed("do", queries, dtype, tile.stages, roles)
        self.stats = T.alloc_shared((tile.stages, 2, tile.queries), "float32")
        # Two, since one warpgroup may write the next dS while the other still reads this one.
        self.ds_shared = T.alloc_shared((2, tile.keys, tile.queries), dtype)
        self.outbox = Outbox(queries, "float32", roles)
        self.p = T.alloc_fragment((tile.keys, tile.queries), "float32")  # K Qᵀ, and then P
        self.ds = T.alloc_fragment(self.p.shape, "float32")  # V dOᵀ, and then dS
        self.p_narrow = T.alloc_fragment(self.p.shape, dtype)  # rounded, as tensor cores need them
        self.ds_narrow = T.alloc_fragment(self.p.shape, dtype)
        self.dk, self.dv = T.alloc_fragment(keys, "float32"), T.alloc_fragment(keys, "float32")
        self.dq = T.alloc_fragment(queries, "float32")

    @T.inline
    @no_type_check
    def work(self, DO, Q, K, V, Stats, DQ, DK, DV, scale, cap_scale, dk_scale):
        if self.roles.is_consumer():
            self.roles.take_registers()
            T.clear(self.dk)
            T.clear(self.dv)
            self.k.wait(0)
            self.v.wait(0)
            self.for_each_step(self.consume, K.shape[1], scale, cap_scale)
            self.store(DK, DV, dk_scale)
        else:
            self.roles.give_registers()
            if self.roles.is_producer():
                self.k.fetch(0, K, self.b, self.top, self.h_kv)
                self.v.fetch(0, V, self.b, self.top, self.h_kv)
                self.for_each_step(self.produce, Q, DO, Stats)
            elif self.roles.is_courier():
                self.for_each_step(self.deliver, DQ)

    @T.inline
    @no_type_check
    def for_each_step(self, work, *arguments):
        """Every tile of queries that sees these keys, in every head that shares them."""
        first, count = self.band.blocks(self.top, self.tile.keys, self.tile.queries)
        step = T.alloc_var("int32", init=0)
        for member in T.serial(self.group):
            h = T.alloc_var("int32", init=self.h_kv * self.group + member)
            for i in T.serial(count):
                left = T.alloc_var("int32", init=(first + i) * self.tile.queries)
                work(step, h, left, *arguments)
                step += 1

    @T.inline
    @no_type_check
    def produce(self, step, h, left, Q, DO, Stats):
        rows, features = run(left, self.tile.queries), run(0, self.tile.width)
        self.q.acquire(step)
        self.fetch_with_q(step, h, left, Stats)
        T.tma_copy(Q[self.b, rows, h, features], self.q.tile(step), barrier=self.q.landed(step))
        self.q.publish(step)
        self.do.fetch(step, DO, self.b, left, h)

    @T.inline
    @no_type_check
    def fetch_with_q(self, step, h, left, Stats):
        source = Stats[self.b, h, 0:2, run(left, self.tile.queries)]
        T.tma_copy(source, self.stats[self.q.slot(step), :, :], barrier=self.q.landed(step))

    @T.inline
    @no_type_check
    def consume(self, step, h, left, n_keys, scale, cap_scale):
        p, ds, slot = self.p, self.ds, self.q.slot(step)
        self.issue_both_scores(step)
        if cap_scale is None:
            T.wait_wgmma(1)  # the exponentials run beside V dOᵀ
        else:  # tanh's slope, 1 − tanh², must go into dS before P takes the place of tanh
            T.wait_wgmma(0)
            for r, c in T.Parallel(*p.shape):
                p[r, c] = T.tanh(p[r, c] * cap_scale)
                ds[r, c] = (ds[r, c] - self.stats[slot, DELTA, c]) * (1 - p[r, c] * p[r, c])
        for r, c in T.Parallel(*p.shape):
            p[r, c] = T.exp2(p[r, c] * scale - self.stats[slot, DIVISOR, c])
        self.mask(step, left, n_keys)
        T.copy(p, self.p_narrow)

        T.wait_wgmma(0)
        for r, c in T.Parallel(*p.shape):
            if cap_scale is None:
                ds[r, c] = p[r, c] * (ds[r, c] - self.stats[slot, DELTA, c])
            else:
                ds[r, c] = p[r, c] * ds[r, c]
        T.copy(ds, self.ds_narrow)
        T.copy(self.ds_narrow, self.ds_shared[step % 2, :, :])
        T.fence_proxy_async()

        T.wgmma_gemm(self.p_narrow, self.do.tile(step), self.dv, policy=ROWS)
        T.sync_threads(CONSUMERS, self.roles.consumers)  # dQ takes both warpgroups' dS
        self.issue_dq(step)
        T.wgmma_gemm(self.ds_narrow, self.q.tile(step), self.dk, policy=ROWS)
        T.wait_wgmma(1)  # dQ leaves while dK is still running
        self.do.release(step)
        self.outbox.post(step, self.dq)
        T.wait_wgmma(0)
        self.q.release(step)

    @T.inline
    @no_type_check
    def mask(self, step, left, n_keys):
        self.band.mask(self.p, self.top, left, 0.0)
        if self.top + self.tile.keys > n_keys:  # a key of zeros may have a huge weight
            for r, c in T.Parallel(*self.p.shape):
                self.p[r, c] = T.Select(r < n_keys - self.top, self.p[r, c], 0.0)

    @T.inline
    @no_type_check
    def issue_both_scores(self, step):
        """K Qᵀ into `p`, and V dOᵀ into `ds`."""
        self.q.wait(step)
        self.issue_scores(self.k.tile(0), self.q.tile(step), self.p)
        self.do.wait(step)
        self.issue_scores(self.v.tile(0), self.do.tile(step), self.ds)

    @no_type_check
    def issue_scores(self, keys, queries, out):
        return T.wgmma_gemm(keys, queries, out, transpose_B=True, policy=ROWS, clear_accum=True)

    @no_type_check
    def issue_dq(self, step):
        # With 64 queries, the warpgroups share its rows and take half of the features each.
        policy = ROWS if self.tile.queries >= self.tile.keys else T.GemmWarpPolicy.FullCol
        ds, k = self.ds_shared[step % 2, :, :], self.k.tile(0)
        return T.wgmma_gemm(ds, k, self.dq, transpose_A=True, policy=policy, clear_accum=True)

    @T.inline
    @no_type_check
    def deliver(self, step, h, left, DQ):
        rows, features = run(left, self.tile.queries), run(0, self.tile.width)
        self.outbox.collect(step)
        T.atomic_add(DQ[self.b, h, rows, features], self.outbox.tile, use_tma=True)
        self.outbox.sent()

    @T.inline
    @no_type_check
    def store(self, DK, DV, scale):
        """Through the memory of K and V, once both warpgroups have finished with it."""
        rows, features = run(self.top, self.tile.keys), run(0, self.tile.width)
        for r, c in T.Parallel(*self.dk.shape):
            self.dk[r, c] *= scale
        T.sync_threads(CONSUMERS, self.roles.consumers)
        T.copy(self.dk, self.k.tile(0))
        T.copy(self.dv, self.v.tile(0))
        T.fence_proxy_async()
        T.sync_threads(CONSUMERS, self.roles.consumers)
        T.tma_copy(self.k.tile(0), DK[self.b, rows, self.h_kv, features])
        T.tma_copy(self.v.tile(0), DV[self.b, rows, self.h_kv, features])
        T.tma_store_wait(0)


@functools.cache
def build(tile: Tiling, dtype: torch.dtype, capped: bool) -> Any:
    B, Lq, Lk, Lpad, Hq, Hkv, D = T.dynamic("B, Lq, Lk, Lpad, Hq, Hkv, D")
    roles = Roles(tile.keys // 64, producer_registers=24)

    @T.prim_func
    @no_type_check
    def attention_bwd_hopper(
        DO: pieces.strided("do", (B, Lq, Hq, D), dtype),
        Q: pieces.strided("q", (B, Lq, Hq, D), dtype),
        K: pieces.strided("k", (B, Lk, Hkv, D), dtype),
        V: pieces.strided("v", (B, Lk, Hkv, D), dtype),
        Stats: pieces.strided("stats", (B, Hq, 2, Lpad), "float32"),
        DQ: pieces.strided("dq", (B, Hq, Lpad, tile.width), "float32"),
        DK: pieces.strided("dk", (B, Lk, Hkv, D), dtype),
        DV: pieces.strided("dv", (B, Lk, Hkv, D), dtype),
        scale: T.float32,
        cap_scale: T.float32,
        dk_scale: T.float32,
        low: T.int32,
        high: T.int32,
        blocks: T.int32,
    ):
        n_tiles = T.ceildiv(Lk, tile.keys)
        with T.Kernel(blocks, threads=roles.threads):
            # The first keys are seen by the most queries, so they start first, for several heads.
            _, head, index = TileScheduler(B * Hkv, n_tiles, 1, 1, HEADS_TOGETHER).locate(0)
            b = T.alloc_var("int32", init=T.truncdiv(head, Hkv))
            h_kv = T.alloc_var("int32", init=head - b * Hkv)
            top = T.alloc_var("int32", init=index * tile.keys)
            group = T.alloc_var("int32", init=T.truncdiv(Hq, Hkv))
            place = b, h_kv, top, group
            block = Block(tile, roles, dtype, Band(-high, -low, Lq), place)
            scales = scale, cap_scale if capped else None, dk_scale
            block.work(DO, Q, K, V, Stats, DQ, DK, DV, *scales)

    return pieces.compiled(attention_bwd_hopper, capped)


def tiling_for(width: int) -> Tiling:
    return Tiling(128 if width == 64 else 64, 128, width)  # as many queries as the registers allow


def prepare(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, stats: Tensor, dq_sum: Tensor, dk: Tensor,
    dv: Tensor, settings: Settings,
) -> launch.Launcher:  # fmt: skip
    """`stats` and the cleared `dq_sum` come from `row_passes.py`."""
    cap, shift, width = settings.softcap, k.shape[1] - q.shape[1], dq_sum.shape[-1]
    tile = tiling_for(width)
    kernel = build(tile, q.dtype, bool(cap))
    scales = (cap or settings.scale) * LOG2E, settings.scale / (cap or 1), settings.scale
    blocks = len(k) * k.shape[2] * ceil_div(k.shape[1], tile.keys)
    scalars = *scales, shift - settings.left, shift + settings.right, blocks
    views = [pieces.addressable(x) for x in (do, q, k, v, stats, dq_sum, dk, dv)]
    return lambda *tensors: kernel(*(f(x) for f, x in zip(views, tensors, strict=True)), *scalars)

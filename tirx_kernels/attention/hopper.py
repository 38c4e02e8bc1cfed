"""O = softmax(Q Kᵀ) V on Hopper, for [B, L, H, D] tensors: the softmax hides behind the products.

A step's exponentials take half as long as its two products, on other units. So a consumer issues
this step's Q Kᵀ and the last step's P V together, and does the softmax while P V is still running.
One warp loads and another stores, across tile boundaries: blocks are persistent. TMA reads zeros
past a tensor's edges, which also pads D, and clips what it writes.
"""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.hopper_pieces import ROWS, Band, Feed, LazySoftmax, QueryTiles, run
from tirx_kernels.attention.settings import LOG2E, Settings
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import Outbox, Roles, Turns


@dataclass(frozen=True)
class Tiling:
    queries: int  # 64 to a warpgroup
    keys: int
    width: int  # D, padded
    stages: int = 2
    q_stages: int = 1
    turns: bool = False  # the warpgroups issue their products one after another
    holds_q: bool = False  # in registers, so that only K is read from shared memory


class Block:
    """A block's memory and barriers, and what each of its three roles does with one tile.

    The block's tile `n` has the queries of sequence `b` and head `h` from `top` on. With a softcap,
    `cap_scale` turns a product into tanh's argument; without one it is None. `sink_of(h)` is a
    head's sink, or -inf.

    Only `blocks`, `locate` and `mask` know which keys a tile sees. `flex/` and `vsa/` replace them.
    """

    @no_type_check
    def __init__(self, tile, roles, tensors, sink_of, band, scale, cap_scale):
        self.tile, self.sink_of, self.band, self.cap_scale = tile, sink_of, band, cap_scale
        self.Q, self.K, self.V, self.Out, self.Lse = tensors
        dtype = self.Q.dtype
        self.q = Feed("q", (tile.queries, tile.width), dtype, tile.q_stages, roles)
        self.k = Feed("k", (tile.keys, tile.width), dtype, tile.stages, roles)
        self.v = Feed("v", (tile.keys, tile.width), dtype, tile.stages, roles)
        self.outbox = Outbox((tile.queries, tile.width), dtype, roles)
        self.scores = T.alloc_fragment((tile.queries, tile.keys), "float32")
        self.weights = T.alloc_fragment((tile.queries, tile.keys), dtype)
        self.acc = T.alloc_fragment((tile.queries, tile.width), "float32")
        self.q_held = T.alloc_fragment(self.acc.shape, dtype) if tile.holds_q else None
        self.softmax, self.turns = LazySoftmax(tile.queries, scale), Turns(roles, tile.turns)
        self.steps = T.alloc_var("int32", init=0)  # of all earlier tiles

    @T.inline
    @no_type_check
    def work(self, roles, tiles):
        if roles.is_consumer():
            roles.take_registers()
            self.turns.begin()
            tiles.for_each(self.consume)
        else:
            roles.give_registers()
            if roles.is_producer():
                tiles.for_each(self.produce)
            elif roles.is_courier():
                tiles.for_each(self.deliver)

    @T.inline
    @no_type_check
    def produce(self, n, b, h, top):
        first, count = self.blocks(h, top)
        h_kv = T.alloc_var("int32", init=T.truncdiv(h * self.K.shape[2], self.Q.shape[2]))
        self.k.fetch(self.steps[0], self.K, *self.locate(b, first), h_kv)
        self.q.fetch(n, self.Q, b, top, h)
        for j in T.serial(count):  # K stays a step ahead of V, as it does for the consumers
            step = self.steps[0] + j
            if j + 1 < count:
                self.k.fetch(step + 1, self.K, *self.locate(b, first + j + 1), h_kv)
            self.v.fetch(step, self.V, *self.locate(b, first + j), h_kv)
        self.steps[0] += count

    @T.inline
    @no_type_check
    def consume(self, n, b, h, top):
        first, count = self.blocks(h, top)
        self.q.wait(n)
        if self.tile.holds_q:
            T.copy(self.q.tile(n), self.q_held)
        self.k.wait(self.steps[0])
        self.issue_scores(n, self.steps[0])
        self.softmax.reset()
        T.clear(self.acc)
        T.wait_wgmma(0)
        self.k.release(self.steps[0])
        if count == 1:
            self.q.release(n)
        self.weigh(top, first)
        T.copy(self.scores, self.weights)
        if count > 1:
            self.k.wait(self.steps[0] + 1)

        for j in T.serial(1, count):
            step = self.steps[0] + j
            self.turns.take()
            self.issue_scores(n, step)
            self.softmax.rescale_moved(self.acc)
            self.issue_values(step - 1)
            self.turns.give()
            T.wait_wgmma(1)  # the scores are there, and P V is still running
            self.k.release(step)
            if j + 1 == count:
                self.q.release(n)
            self.weigh(top, first + j)
            if j + 1 < count:  # also a branch, without which ptxas would wait before the softmax
                self.k.wait(step + 1)
            T.wait_wgmma(0)
            self.v.release(step - 1)
            T.copy(self.scores, self.weights)

        self.steps[0] += count
        self.softmax.rescale_moved(self.acc)
        self.issue_values(self.steps[0] - 1)
        T.wait_wgmma(0)
        self.v.release(self.steps[0] - 1)
        sink = self.sink_of(h)
        lse = self.softmax.finish(self.acc, sink)
        self.outbox.post(n, self.acc)
        T.copy(lse, self.Lse[b, h, run(top, self.tile.queries)])

    @T.inline
    @no_type_check
    def deliver(self, n, b, h, top):
        rows, features = run(top, self.tile.queries), run(0, self.tile.width)
        self.outbox.collect(n)
        T.tma_copy(self.outbox.tile, self.Out[b, rows, h, features])
        self.outbox.sent()

    @no_type_check
    def issue_scores(self, n, step):
        q, k = self.q_held if self.tile.holds_q else self.q.tile(n), self.k.tile(step)
        return T.wgmma_gemm(q, k, self.scores, transpose_B=True, policy=ROWS, clear_accum=True)

    @T.inline
    @no_type_check
    def issue_values(self, step):
        self.v.wait(step)
        T.wgmma_gemm(self.weights, self.v.tile(step), self.acc, policy=ROWS)

    @T.inline
    @no_type_check
    def weigh(self, top, block):
        if self.cap_scale is not None:
            for r, c in T.Parallel(*self.scores.shape):
                self.scores[r, c] = T.tanh(self.scores[r, c] * self.cap_scale)
        self.mask(top, block)
        self.softmax.absorb(self.scores)

    @no_type_check
    def blocks(self, h, top):
        """The tile's first block of keys, and how many it sees: at least one."""
        return self.band.blocks(top, self.tile.queries, self.tile.keys)

    @no_type_check
    def locate(self, b, block):
        """Where a block begins on the first two axes of K and V."""
        return b, block * self.tile.keys

    @no_type_check
    def mask(self, top, block):
        self.band.mask(self.scores, top, block * self.tile.keys, -T.infinity("float32"))


def sink_if_given(sinks: Any, given: Any, h: Any) -> Any:
    return T.if_then_else(given != 0, sinks[h], -T.infinity("float32"))


def roles_for(tile: Tiling) -> Roles:
    return Roles(tile.queries // 64, producer_registers=32 if tile.queries > 128 else 40)


@functools.cache
def build(tile: Tiling, dtype: torch.dtype, capped: bool) -> Any:
    B, Lq, Lk, Hq, Hkv, D = T.dynamic("B, Lq, Lk, Hq, Hkv, D")  # no size costs a compile
    roles = roles_for(tile)

    @T.prim_func
    @no_type_check
    def attention_hopper(
        Q: pieces.strided("q", (B, Lq, Hq, D), dtype),
        K: pieces.strided("k", (B, Lk, Hkv, D), dtype),
        V: pieces.strided("v", (B, Lk, Hkv, D), dtype),
        Out: pieces.strided("o", (B, Lq, Hq, D), dtype),
        Lse: T.Tensor((B, Hq, Lq), "float32"),
        Sinks: T.Tensor((T.dynamic("S"),), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
        cap_scale: T.float32,
        low: T.int32,
        high: T.int32,
        fold: T.int32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            tensors, band = (Q, K, V, Out, Lse), Band(low, high, Lk)
            sink_of = functools.partial(sink_if_given, Sinks, has_sinks)
            block = Block(tile, roles, tensors, sink_of, band, scale, cap_scale if capped else None)
            block.work(roles, QueryTiles(B, Hq, Lq, tile.queries, fold, blocks))

    return pieces.compiled(attention_hopper, capped)


def tiling_for(width: int, n_queries: int, masked: bool = True) -> Tiling:
    if width > 128:
        return Tiling(128, 48, 256)  # the most keys that fit beside 64 KB each of Q and O
    if width > 64:
        return Tiling(128, 128, 128, turns=True)
    # Products this short need a third warpgroup to cover the softmax, unless its tall tiles would
    # hang far over the end and the diagonal. Two have registers to spare for Q, and lose by turns.
    overhang = -n_queries % 192
    if n_queries > 1024 or (not masked and overhang <= n_queries // 8):
        return Tiling(192, 128, 64, stages=3, q_stages=2, turns=True)
    return Tiling(128, 128, 64, stages=3, q_stages=2, holds_q=True)


def placement(q: Tensor, k: Tensor, tile: Tiling, settings: Settings) -> tuple[int, int, int, int]:
    """The kernel's arguments (low, high, fold, blocks)."""
    (batch, n_queries, heads, _), sms = q.shape, launch.target(q).sms
    shift, tiles = k.shape[1] - n_queries, ceil_div(n_queries, tile.queries)
    low, high = shift - settings.left, shift + settings.right
    triangular = high < n_queries and low < -n_queries // 2
    fold = 2 if triangular and batch * heads * tiles > sms else 1
    return low, high, fold, min(sms, batch * heads * ceil_div(tiles, fold))


def prepare(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, sinks: Tensor | None,
    settings: Settings,
) -> launch.Launcher:  # fmt: skip
    masked = settings.left < k.shape[1] - 1 or settings.right < q.shape[1] - 1
    tile, cap = tiling_for(q.shape[3], q.shape[1], masked), settings.softcap
    kernel = build(tile, q.dtype, bool(cap))
    scales = (cap or settings.scale) * LOG2E, settings.scale / (cap or 1)
    scalars = int(sinks is not None), *scales, *placement(q, k, tile, settings)
    as_q, as_k, as_v, as_o = map(pieces.addressable, (q, k, v, o))

    def launcher(q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, sinks: Any) -> None:
        sinks = lse.view(-1) if sinks is None else sinks  # any vector will do: it is not read
        kernel(as_q(q), as_k(k), as_v(v), as_o(o), lse, sinks, *scalars)

    return launcher

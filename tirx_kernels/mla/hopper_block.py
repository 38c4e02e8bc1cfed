"""Latent attention on Hopper: one warpgroup gathers the next 64 rows while two multiply these.

    S = scale · Q KVᵀ        O = softmax(S) · KV[:, :512]

A tile is 64 heads of one token. Its 64 × 512 sums are too many for one warpgroup's registers, so
two keep half each. The leader also computes S and the softmax, and hands the weights to the
follower through shared memory, which Q and two steps of rows otherwise fill. Blocks are persistent:
the next token's rows arrive while this one's O leaves.
"""

from typing import Any, no_type_check

import tilelang.language as T

from tirx_kernels.attention.hopper_pieces import ROWS, OnlineSoftmax, run
from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.mla.caches import LATENT
from tirx_kernels.mla.hopper_gathering import (
    KEYS,
    TURNS,
    Copier,
    Decoder,
    key_of,
    member,
)
from tirx_kernels.tirx_lite import WARP, WARPGROUP, Ring, Roles

HEADS = 64  # one wgmma's rows
HALF = LATENT // 2


class Block:
    """A block's memory and barriers, and what each role does with one tile.

    The block's tile `n` has the heads from `top` on, of token `t` in sequence `b`. `used` counts
    that token's slots in each cache.
    """

    @no_type_check
    def __init__(self, variant, tensors, selections, has_sinks, scale, out_scale):
        self.Q, self.Out, self.Lse, self.Peaks, self.Sinks = tensors
        self.selections, self.has_sinks, self.out_scale = selections, has_sinks, out_scale
        self.width, dtype = variant.width, variant.dtype
        self.gatherer = (Decoder if variant.packed else Copier)(self.width)
        self.q = Ring(1, Roles(1), "q")
        self.kv = Ring(2, Roles(2), "kv", publishers=self.gatherer.arrivals * WARPGROUP)
        self.p = Ring(1, Roles(2), "p", publishers=WARPGROUP)
        self.factors = Ring(1, Roles(1), "factors", publishers=WARPGROUP)  # a turn more each tile
        self.q_shared = T.alloc_shared((HEADS, self.width), dtype)
        self.kv_shared = T.alloc_shared((2, KEYS, self.width), dtype)
        self.p_shared = T.alloc_shared((HEADS, KEYS), dtype)
        self.live_shared = T.alloc_shared((2, KEYS), "int32")
        self.factors_shared = T.alloc_shared((HEADS,), "float32")
        self.picks = T.alloc_local((TURNS,), "int32")
        self.live = T.alloc_local((TURNS,), "int32")
        self.scores = T.alloc_fragment((HEADS, KEYS), "float32")
        self.halves = [T.alloc_fragment((HEADS, HALF), "float32") for _ in range(2)]
        self.softmax = OnlineSoftmax(HEADS, scale)
        self.step = T.alloc_var("int32", init=0)  # counts on from tile to tile

    @staticmethod
    def steps(used: list[Any]) -> list[Any]:
        """For each cache. A token without keys takes one step too, in which no row is live."""
        first, *others = (T.ceildiv(count, KEYS) for count in used)
        return [T.max(first, 1), *others]

    @no_type_check
    def values(self, step, half):
        return self.kv_shared[self.kv.slot(step), :, run(half * HALF, HALF)]

    def produce(self, n: Any, b: Any, t: Any, top: Any, used: list[Any]) -> None:
        for index, steps in enumerate(self.steps(used)):
            self.gather(index, n, b, t, top, used[index], steps)

    @T.inline
    @no_type_check
    def request(self, selection, j, turn):
        live, page, row = selection.locate(self.picks[turn], j * KEYS + key_of(turn))
        self.live[turn] = T.Select(live, 1, 0)
        self.gatherer.request(selection, turn, live, page, row)

    @T.inline
    @no_type_check
    def request_step(self, selection, b, t, j, used):
        for turn in T.unroll(TURNS):
            self.request(selection, j, turn)
        selection.read(self.picks, b, t, j + 1, used)  # a step early, to hide its latency

    @T.inline
    @no_type_check
    def gather(self, index, n, b, t, top, used, steps):
        selection, gatherer = self.selections[index], self.gatherer
        selection.read(self.picks, b, t, 0, used)
        if gatherer.runs_ahead:
            self.request_step(selection, b, t, 0, used)
        for j in T.serial(steps):
            if not gatherer.runs_ahead:
                self.request_step(selection, b, t, j, used)
            step, slot = self.step[0], self.kv.slot(self.step[0])
            self.kv.acquire(step)
            for turn in T.unroll(TURNS):
                gatherer.deliver(selection, turn, self.live[turn] != 0, self.kv_shared, slot)
                if member() == 0:
                    self.live_shared[slot, key_of(turn)] = self.live[turn]
                if gatherer.runs_ahead:
                    self.request(selection, j + 1, turn)
            if gatherer.runs_ahead:  # a fence would wait for those loads; the readers have theirs
                selection.read(self.picks, b, t, j + 2, used)
            else:
                gatherer.complete(self.kv.landed(step))
            self.kv.publish(step)
            self.step[0] += 1
            if index == 0 and j == 0:  # the last token lets go of a step's rows before its Q
                if T.get_thread_binding() < 2 * WARPGROUP + WARP:
                    self.q.acquire(n)
                    heads, features = run(top, HEADS), run(0, self.width)
                    T.tma_copy(
                        self.Q[b, t, heads, features],
                        self.q_shared,
                        barrier=self.q.landed(n),
                    )
                    self.q.publish(n)

    @T.inline
    @no_type_check
    def lead(self, n, b, t, top, used):
        steps = T.alloc_var("int32", init=sum(self.steps(used)))
        self.softmax.reset()
        T.clear(self.halves[0])
        self.q.wait(n)
        for j in T.serial(steps):
            step = self.step[0]
            self.issue_scores(step)
            T.wait_wgmma(0)
            if j + 1 == steps:
                self.q.release(n)
            self.weigh(n, step)
            self.add_values(step, 0, j + 1 == steps)
        self.finish(b, t, top)
        self.send_factors(self.step[0] + n)  # dividing by the sum is one more rescaling
        self.softmax.rescale(self.halves[0])
        self.store(0, b, t, top, self.step[0] - 1)

    @T.inline
    @no_type_check
    def follow(self, n, b, t, top, used):
        steps = T.alloc_var("int32", init=sum(self.steps(used)))
        T.clear(self.halves[1])
        for j in T.serial(steps):
            step = self.step[0]
            self.await_rows(step)
            self.apply_factors(step + n)
            self.add_values(step, 1, j + 1 == steps)
        self.apply_factors(self.step[0] + n)
        self.store(1, b, t, top, self.step[0] - 1)

    @T.inline
    @no_type_check
    def await_rows(self, step):
        self.kv.wait(step)
        T.fence_proxy_async()  # wgmma does not see what the gatherer wrote without it

    @T.inline
    @no_type_check
    def issue_scores(self, step):
        self.await_rows(step)
        T.wgmma_gemm(
            self.q_shared, self.kv_shared[self.kv.slot(step), :, :], self.scores,
            transpose_B=True, policy=ROWS, clear_accum=True,
        )  # fmt: skip

    @T.inline
    @no_type_check
    def add_values(self, step, half, is_last):
        self.p.wait(step)
        T.wgmma_gemm(self.p_shared, self.values(step, half), self.halves[half], policy=ROWS)
        T.wait_wgmma(0)
        self.p.release(step)
        if not is_last:  # O leaves through the last step's slot
            self.kv.release(step)
        self.step[0] += 1

    @T.inline
    @no_type_check
    def weigh(self, n, step):
        """The follower rescales during the exponentials, and multiplies while the leader does."""
        scores, softmax = self.scores, self.softmax
        for h, k in T.Parallel(HEADS, KEYS):
            live = self.live_shared[self.kv.slot(step), k] != 0
            scores[h, k] = T.Select(live, scores[h, k], -T.infinity("float32"))
        softmax.raise_peak(scores)
        self.send_factors(step + n)
        softmax.exponentiate(scores)
        self.p.acquire(step)
        T.copy(scores, self.p_shared)
        T.fence_proxy_async()
        self.p.publish(step)
        softmax.add_up(scores)
        softmax.rescale(self.halves[0])

    @T.inline
    @no_type_check
    def send_factors(self, turn):
        self.factors.acquire(turn)
        T.copy(self.softmax.shrink, self.factors_shared)
        self.factors.publish(turn)

    @T.inline
    @no_type_check
    def apply_factors(self, turn):
        acc = self.halves[1]
        self.factors.wait(turn)
        for h, c in T.Parallel(HEADS, HALF):
            acc[h, c] *= self.factors_shared[h]
        T.sync_warp()  # one lane releases for all
        self.factors.release(turn)

    @T.inline
    @no_type_check
    def finish(self, b, t, top):
        """Store the statistics, and leave in `shrink` what O must be multiplied by."""
        softmax, inf, heads = self.softmax, T.infinity("float32"), self.Q.shape[2]
        for h in T.Parallel(HEADS):
            sink = T.if_then_else(self.has_sinks != 0, self.Sinks[T.min(top + h, heads - 1)], -inf)
            total = softmax.total[h] + T.exp2(sink * LOG2E - softmax.peak[h] * softmax.scale)
            softmax.shrink[h] = T.Select(softmax.total[h] == 0, 0.0, self.out_scale / total)
        for h in T.Parallel(HEADS):
            peak, total = softmax.peak[h] * softmax.scale, softmax.total[h]
            if top + h < heads:
                self.Lse[b, t, top + h] = T.Select(total == 0, inf, (peak + T.log2(total)) / LOG2E)
                self.Peaks[b, t, top + h] = T.Select(total == 0, -inf, peak / LOG2E)

    @T.inline
    @no_type_check
    def store(self, half, b, t, top, step):
        """O leaves through this half's values of the last step, which nobody else reads."""
        T.sync_threads(1 + half, WARPGROUP)  # every warp's product has read them
        T.copy(self.halves[half], self.values(step, half))
        T.fence_proxy_async()
        T.sync_threads(1 + half, WARPGROUP)
        T.tma_copy(self.values(step, half), self.Out[b, t, run(top, HEADS), run(half * HALF, HALF)])
        T.tma_store_wait(0)
        T.sync_warp()
        self.kv.release(step)

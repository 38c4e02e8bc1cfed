"""The consumers' loops along K, which all of the family's Hopper kernels share.

Each drains `steps` slots of a ring, from the ring's step `first` on, and leaves the tile's product
in `acc`. There is at least one step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.tirx_lite import Ring

SCALE_BLOCK = 128  # FP8 values of K, and rows of B, that share a scale
ROWS = T.GemmWarpPolicy.FullRow  # each warpgroup takes 64 whole rows


def piece(index: Any, size: int) -> slice:
    return slice(index * size, index * size + size)


@dataclass(frozen=True)
class MainLoop:
    ring: Ring
    a_shared: Buffer  # [stages, M, K], or [stages, K, M] if transposed
    b_shared: Buffer  # [stages, K, N], or [stages, N, K] if transposed
    transpose_a: bool
    transpose_b: bool
    on_arrival: Callable[[PrimExpr, PrimExpr], None] = lambda slot, k: None  # may edit the slot

    @T.inline
    @no_type_check
    def accumulate(self, acc, first, steps):
        """For 16-bit operands, whose sums stay in the tensor cores' fp32 accumulator."""
        for k in T.serial(steps):
            step = first + k
            slot = self.ring.slot(step)
            self.ring.wait(step)
            self.on_arrival(slot, k)
            T.wgmma_gemm(
                self.a_shared[slot, :, :], self.b_shared[slot, :, :], acc,
                self.transpose_a, self.transpose_b, policy=ROWS, clear_accum=k == 0,
            )  # fmt: skip
            T.wait_wgmma(1)  # this product stays in flight; the one before it is done
            if k > 0:
                self.ring.release(step - 1)
        T.wait_wgmma(0)
        self.ring.release(first + steps - 1)


class PromotingLoop:
    """For FP8. Each step's product starts from zero, and is scaled and added in fp32 registers.

    The scales change every step, and Hopper sums FP8 products in only about 14 bits. While one
    warpgroup scales, the other has the tensor cores. A tile is made of parts 128 columns wide,
    each with an accumulator and a slot of B, so that one spare accumulator serves them all.

    `a_scales` is [stages, M], and `b_scales` [stages, parts] or [stages, N].
    """

    def __init__(self, loop: MainLoop, accs: list[Buffer], a_scales: Buffer, b_scales: Buffer):
        self.loop, self.accs, self.a_scales, self.b_scales = loop, accs, a_scales, b_scales
        self.product = T.alloc_fragment(accs[0].shape, "float32")
        self.row_scales = T.alloc_fragment(accs[0].shape[:1], "float32")

    def accumulate(self, first: PrimExpr, steps: PrimExpr) -> None:
        """A product starts the moment that the last is added. All else happens while it runs."""
        self._arrive(first, 0)
        self._start(first, 0)
        for acc in self.accs:
            T.evaluate(T.clear(acc))
        with T.serial(steps - 1) as k:
            self._step(first, k, last=False)
        self._step(first, steps - 1, last=True)

    def _step(self, first: PrimExpr, k: PrimExpr, last: bool) -> None:
        step, final = first + k, len(self.accs) - 1
        for part in range(final):
            self._add(step, part)
            self._start(step, part + 1)
        if not last:
            self._arrive(first, k + 1)
        self._add(step, final)
        if not last:
            self._start(step + 1, 0)
        self._release(step)

    @T.inline
    @no_type_check
    def _arrive(self, first, k):
        self.loop.ring.wait(first + k)
        self.loop.on_arrival(self.loop.ring.slot(first + k), k)

    @T.inline
    @no_type_check
    def _start(self, step, part):
        loop, slot = self.loop, self.loop.ring.slot(step)
        T.wgmma_gemm(
            loop.a_shared[slot, :, :], loop.b_shared[slot * len(self.accs) + part, :, :],
            self.product, transpose_B=True, policy=ROWS, clear_accum=True,
        )  # fmt: skip

    @T.inline
    @no_type_check
    def _add(self, step, part):
        acc, slot = self.accs[part], self.loop.ring.slot(step)
        per_column = int(self.b_scales.shape[1]) > len(self.accs)
        for i in T.Parallel(acc.shape[0]):
            factor = 1 if per_column else self.b_scales[slot, part]
            self.row_scales[i] = self.a_scales[slot, i] * factor
        T.wait_wgmma(0)
        for i, j in T.Parallel(*acc.shape):
            factor = self.b_scales[slot, part * SCALE_BLOCK + j] if per_column else 1
            acc[i, j] += self.product[i, j] * factor * self.row_scales[i]

    @T.inline
    @no_type_check
    def _release(self, step):
        T.sync_warp()  # one lane releases the slot for all
        self.loop.ring.release(step)

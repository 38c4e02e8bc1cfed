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


@dataclass(frozen=True)
class PromotingLoop:
    """For FP8. Each step's product starts from zero, and is scaled and added in fp32 registers.

    The scales change every step, and Hopper sums FP8 products in only about 14 bits. While one
    warpgroup scales, the other has the tensor cores. A tile is made of parts 128 columns wide,
    each with an accumulator and a slot of B, so that one spare accumulator serves them all.
    """

    loop: MainLoop
    a_scales: Buffer  # [stages, M]
    b_scales: Any  # [stages, N]; or for one scale to a part, a function of (part, k)

    def accumulate(self, accs: list[Buffer], first: PrimExpr, steps: PrimExpr) -> None:
        product = T.alloc_fragment(accs[0].shape, "float32")
        row_scales = T.alloc_fragment(accs[0].shape[:1], "float32")
        for acc in accs:
            T.evaluate(T.clear(acc))
        with T.serial(steps) as k:
            step = first + k
            # Asked for before the wait, which then hides the trip to global memory.
            factors = [
                T.alloc_var("float32", init=self.b_scales(part, k) if self._by_blocks else 1)
                for part in range(len(accs))
            ]
            self._receive(row_scales, step, k)
            for part, (acc, factor) in enumerate(zip(accs, factors, strict=True)):
                self._add_part(acc, product, row_scales, factor[0], step, part, len(accs))

    @property
    def _by_blocks(self) -> bool:
        return not isinstance(self.b_scales, Buffer)

    @T.inline
    @no_type_check
    def _receive(self, row_scales, step, k):
        ring = self.loop.ring
        ring.wait(step)
        self.loop.on_arrival(ring.slot(step), k)
        T.copy(self.a_scales[ring.slot(step), :], row_scales)

    @T.inline
    @no_type_check
    def _add_part(self, acc, product, row_scales, factor, step, part, parts):
        loop, is_last = self.loop, part == parts - 1
        slot = loop.ring.slot(step)
        T.wgmma_gemm(
            loop.a_shared[slot, :, :], loop.b_shared[slot * parts + part, :, :], product,
            transpose_B=True, policy=ROWS, clear_accum=True,
        )  # fmt: skip
        T.wait_wgmma(0)
        if self._by_blocks:
            if is_last:
                loop.ring.release(step)
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] += product[i, j] * (row_scales[i] * factor)
        else:
            for i, j in T.Parallel(*acc.shape):
                col_scale = self.b_scales[slot, part * SCALE_BLOCK + j]
                acc[i, j] += product[i, j] * row_scales[i] * col_scale
            if is_last:
                T.sync_warp()  # one lane releases the slot for all
                loop.ring.release(step)

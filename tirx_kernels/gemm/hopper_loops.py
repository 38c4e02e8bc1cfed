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

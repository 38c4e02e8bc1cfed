"""An expert's first product on Hopper, with all that follows it done in registers.

That is `activation.py`, and then rounding to mxfp8. The result is stored in bf16, which holds it
exactly, and so is the second product's operand already.
"""

from typing import no_type_check

import tilelang.language as T
from torch import Tensor
from tvm.tirx import Buffer

from tirx_kernels import launch
from tirx_kernels.gemm.fused.hopper_block import sigmoid
from tirx_kernels.gemm.fused.hopper_mxfp8 import InRegisters
from tirx_kernels.gemm.grouped.hopper import span
from tirx_kernels.gemm.grouped.walk import Job
from tirx_kernels.moe.kernels import hopper
from tirx_kernels.moe.kernels.hopper import TILE, like_sums
from tirx_kernels.quant.reference import MX_BLOCK


class RoundingBlock(hopper.Block):
    def activate(self, job: Job, acc: Buffer, h: Buffer) -> None:
        self.up, self.codes = like_sums(MX_BLOCK), like_sums(MX_BLOCK, "float8_e4m3fn")
        self.p, self.block = T.alloc_fragment((TILE.m,), "float32"), InRegisters(like_sums)
        self._load_route_weights(job)
        for left in range(0, TILE.n, MX_BLOCK):
            self._swiglu(acc, left)
            self._round(h, left)

    @T.inline
    @no_type_check
    def _load_route_weights(self, job):
        for i in T.Parallel(TILE.m):
            self.p[i] = self.weights[T.min(job.top + i, self.weights.shape[0] - 1)]

    @T.inline
    @no_type_check
    def _swiglu(self, acc, left):
        limit = self.limit
        T.copy(acc[:, span(TILE.n + left, MX_BLOCK)], self.up)
        for i, j in T.Parallel(TILE.m, MX_BLOCK):  # unlike `min`, a choice keeps a NaN
            gate = T.Select(acc[i, left + j] > limit, limit, acc[i, left + j])
            up = T.Select(
                T.abs(self.up[i, j]) > limit, T.copysign(limit, self.up[i, j]), self.up[i, j]
            )
            self.block.values[i, j] = self.p[i] * gate * sigmoid(gate) * up

    @T.inline
    @no_type_check
    def _round(self, h, left):
        values = self.block.values
        self.block.scale()
        T.copy(values, self.codes)
        T.copy(self.codes, values)
        for i, j in T.Parallel(TILE.m, MX_BLOCK):
            h[i, left + j] = values[i, j] * self.block.step(i)


def prepare(*tensors: Tensor, limit: float) -> launch.Launcher:
    """The tensors are x, w, a plan's tokens and ends, h, and each row's weight."""
    return hopper.prepare(*tensors, gating="halves", kind=RoundingBlock, limit=limit)

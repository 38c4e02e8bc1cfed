"""Which kernel a block-scaled product gets, with which tile, and in how many pieces along K."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tirx_kernels.gemm.blockscaled.operands import MXFP8, RUN, Problem
from tirx_kernels.gemm.tilings import MAX_SPLITS, MIN_SPLIT_DEPTH, Tiling
from tirx_kernels.launch import ceil_div
from tirx_kernels.toolchain import Architecture

Kernel = Literal["portable", "hopper", "skinny", "widened"]  # each is a file beside this one

SKINNY_ROWS = 32  # B is decoded once for every 16 rows of A: beyond this, tiles do better
# Decoding in the kernel costs in proportion to M·N, and decoding into memory to M + N. The second
# is cheaper once M·N / (M + N) passes this.
WIDEN_FROM = 768
# A warp takes 128 of K in a step. The narrow tile is for when the wide one would leave SMs idle.
SKINNY = Tiling(16, 32, 8 * 128, stages=1, warps=8), Tiling(16, 16, 8 * 128, stages=1, warps=8)
HOPPER = Tiling(128, 256, 64, stages=3, warps=8)
HOPPER_FP8 = Tiling(128, 256, 64, stages=2, warps=8)  # its codes take the third stage's room
DECODING = Tiling(128, 128, 64, stages=3, warps=8)
SCALED_MMA = Tiling(128, 128, 128, stages=3, warps=8)  # tcgen05 scales 128 rows at a time


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    tiling: Tiling
    splits: int
    k_steps: int  # in each split


def has_block_scaled_mma(arch: Architecture) -> bool:
    return arch.capability >= 100


def in_vectors(x: Tensor) -> bool:
    """Whether the rows of `x` are whole, aligned 16-byte vectors, as TMA and wide loads need."""
    cols, (row_stride, col_stride) = x.shape[1], x.stride()
    whole = (x.data_ptr() | cols * x.itemsize | row_stride * x.itemsize) % 16 == 0
    return whole and col_stride == 1 and cols <= row_stride < 2**29


def plan(problem: Problem, streams: bool, tma: bool, arch: Architecture) -> Plan:
    """`streams` and `tma` say whether the skinny and the Hopper kernel can address the tensors."""
    m, n, k = problem.m, problem.n, problem.k
    whole_runs = k > 0 and k % RUN == 0
    if whole_runs and streams and m <= SKINNY_ROWS:
        tiling = next((t for t in SKINNY if t.tiles(m, n) >= 0.5 * arch.sms), SKINNY[-1])
        return Plan("skinny", tiling, 1, ceil_div(k, tiling.k))
    if k > 0 and not has_block_scaled_mma(arch) and m * n >= WIDEN_FROM * (m + n):
        return Plan("widened", DECODING, 1, 0)
    kernel: Kernel = "portable"
    tiling = SCALED_MMA if has_block_scaled_mma(arch) else DECODING
    # TileLang keeps coordinates in 32 bits, and a grid's second axis counts 512s of K in 16.
    if whole_runs and tma and arch.capability == 90 and max(m, n) < 2**29 and k < 2**24:
        kernel, tiling = "hopper", HOPPER_FP8 if MXFP8 in (problem.a, problem.b) else HOPPER
    splits = max(1, min(arch.sms // tiling.tiles(m, n), k // MIN_SPLIT_DEPTH, MAX_SPLITS))
    steps = ceil_div(k, tiling.k)
    each = ceil_div(steps, splits)
    return Plan(kernel, tiling, ceil_div(steps, each) if steps else 1, each)

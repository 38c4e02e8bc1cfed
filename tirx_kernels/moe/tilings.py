"""The tiles of the experts' products. A plan is aligned to their height, so both share it."""

import math
from dataclasses import dataclass

from torch import Tensor

from tirx_kernels.gemm.grouped.layouts import tma_reaches
from tirx_kernels.toolchain import Architecture

ALIGN = 128  # what `grouped_gemm` asks of a plan
FP8_BLOCK = 128
RUN = 64  # `moe_gather_swiglu` finds up and gate in alternating runs of so many weight rows


@dataclass(frozen=True)
class Tiling:
    rows: int  # tokens
    cols: int  # rows of the expert's weights
    depth: int
    stages: int
    warps: int
    tail: int = 0  # a group's last tile shrinks to this height, if no more rows are left


STREAM = Tiling(16, 64, 128, stages=4, warps=4)
MIDDLE = Tiling(64, 128, 64, stages=3, warps=4)
LARGE = Tiling(128, 128, 64, stages=3, warps=8)
WIDE = Tiling(128, 256, 64, stages=4, warps=8, tail=32)  # needs 192 KB
UNALIGNED = 32  # the depth for operands that take an address, and so a register, per element

FP8_STREAM = Tiling(16, 128, FP8_BLOCK, stages=4, warps=4)
FP8_SHALLOW = Tiling(16, 128, FP8_BLOCK, stages=1, warps=4)  # one step of K: nothing to overlap
FP8_MIDDLE = Tiling(64, 128, FP8_BLOCK, stages=2, warps=8)
NARROW = Tiling(16, 256, FP8_BLOCK, stages=3, warps=8)  # of `narrow_expert`: two fit an SM
NARROW_ALONE = Tiling(16, 256, FP8_BLOCK, stages=4, warps=8)  # 145 KB


def is_aligned(*matrices: Tensor) -> bool:
    """Whether Triton can prove that their rows are whole 16-byte vectors."""
    return all(
        x.stride(-1) == 1 and math.gcd(x.data_ptr(), x.shape[-1], *x.stride()[:-1]) % 16 == 0
        for x in matrices
    )


def is_narrow(rows: int, x: Tensor, w1: Tensor, w2: Tensor) -> bool:
    """Whether one program can do both products of an FP8 expert."""
    return rows == NARROW.rows and 0 < w2.shape[2] <= FP8_BLOCK and is_aligned(x, w1, w2)


def narrow(pairs: int, experts: int, arch: Architecture) -> Tiling:
    """Two busy programs may land on one SM while another SM gets only one that has no work.

    Programs that fill an SM cannot, but a single one too many would then cost a whole wave.
    """
    hit = experts * (1 - (1 - 1 / experts) ** pairs)  # on average, and fewer if some are popular
    few = hit + pairs // NARROW.rows <= arch.sms  # an expert needs a program for each 16 pairs
    return NARROW_ALONE if few and arch.capability == 90 else NARROW


def suits_hopper(x: Tensor, w: Tensor, y: Tensor, arch: Architecture) -> bool:
    """Whether `kernels/hopper.py` can take a 16-bit first product. It counts vectors in 32 bits."""
    return (
        arch.capability == 90
        and all(each.numel() and tma_reaches(each) for each in (x[None], w, y[None]))
        and x.shape[1] % 8 == 0
        and len(x) * max(x.stride(0), x.shape[1]) < 2**33
        and max(len(y), *w.shape) < 2**29
    )


def height(pairs: int, experts: int, fp8: bool) -> int:
    """Enough for most experts' tokens in one tile, so that their weights are read once."""
    if pairs <= 12 * experts:
        return 16
    return 64 if fp8 or pairs <= 48 * experts else ALIGN


def tiling(rows: int, depth: int, fp8: bool, aligned: bool, arch: Architecture) -> Tiling:
    if fp8 and not aligned:
        return Tiling(rows, 64, FP8_BLOCK, stages=1, warps=8)
    if fp8:
        return FP8_MIDDLE if rows > 16 else FP8_STREAM if depth > FP8_BLOCK else FP8_SHALLOW
    if not aligned:
        return Tiling(rows, 64, UNALIGNED, stages=2, warps=8)
    if rows < ALIGN:
        return MIDDLE if rows > 16 else STREAM
    return WIDE if arch.capability == 90 else LARGE

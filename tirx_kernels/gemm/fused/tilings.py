"""Which kernel a fused product gets, and with which tile."""

from torch import Tensor

from tirx_kernels.gemm.grouped.layouts import MAX_STRIDE, order_of, tma_reaches
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.toolchain import Architecture

RUN = 32  # columns of gate, or of up, that lie together
MX_BLOCK = 32
HEAD, ROTARY = 192, 64  # features of a head, and how many of its last turn

# No tile is taller than a group's alignment. 64 of K makes a slot of A the size of a strip of C.
HOPPER = Tiling(128, 256, 64, stages=4, warps=8)
HOPPER_HEAD = Tiling(128, HEAD, 64, stages=4, warps=8)

# Each fits the 99 KB of the consumer cards, and is a whole number of pairs of runs wide.
PORTABLE = Tiling(128, 128, 64, stages=3, warps=8)
PORTABLE_NARROW = Tiling(128, 64, 64, stages=4, warps=8)  # leaves registers for gate and up
PORTABLE_SMALL = Tiling(64, 64, 64, stages=4, warps=4)
PORTABLE_UNALIGNED = Tiling(64, 64, 32, stages=2, warps=8)  # an address for each element


def suits_hopper(a: Tensor, b: Tensor, others: list[Tensor], arch: Architecture) -> bool:
    """All are batches of matrices. TMA moves the `others` too, and coordinates have 32 bits."""
    return (
        arch.capability == 90
        and a.shape[1] > PORTABLE_SMALL.m
        and 0 < a.shape[2] < MAX_STRIDE
        and len(a) * a.shape[1] * b.shape[1] < 2**31
        and (tma_reaches(b) or tma_reaches(b.mT))
        and all(map(tma_reaches, (a, *others)))
    )


def portable(a: Tensor, b: Tensor, arch: Architecture, large: Tiling = PORTABLE) -> Tiling:
    if "any" in (order_of(a), order_of(b)):
        return PORTABLE_UNALIGNED
    fills = len(a) * large.tiles(a.shape[1], b.shape[1]) >= 0.75 * arch.sms
    return large if fills and a.shape[1] > PORTABLE_SMALL.m else PORTABLE_SMALL

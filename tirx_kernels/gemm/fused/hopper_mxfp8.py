"""Quantise a Hopper block's sums to mxfp8.

Blocks along a row can be scaled where wgmma leaves them. Blocks along a column span two warps. For
a result with both, a strip of 64 columns goes through shared memory, still in fp32, and comes back
dealt out to suit each.
"""

from collections.abc import Callable
from typing import no_type_check

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.gemm.fused.hopper_block import fragment, magnitude_bits
from tirx_kernels.gemm.fused.tilings import MX_BLOCK
from tirx_kernels.gemm.grouped.hopper import named_shared
from tirx_kernels.quant.reference import E4M3_MAX
from tirx_kernels.tirx_lite import WARP, Roles

ROWS, STRIP = 128, 64
PADDING = 8  # words: the four rows that a half-warp writes together then lie in different banks
BARRIER = 2  # the epilogue has barrier 1


def _scale(peak_bits: PrimExpr) -> PrimExpr:
    """The ue8m0 byte, as `formats.mx_scale` finds it."""
    bits = magnitude_bits(T.reinterpret(peak_bits, "float32") * (1 / E4M3_MAX))
    exponent = (T.min(bits, 254 << 23) + 0x7FFFFF) >> 23  # any fraction carries
    return T.Select(bits > 0x7F800000, 255, T.Select(bits <= 1 << 22, 0, exponent))


def _factor(scale: PrimExpr) -> PrimExpr:
    """1 / the scale. One more bit makes 2^-127 of the exponent 0, and NaN of 255."""
    bits = ((254 - scale) & 255) << 23 | T.Select(scale >= 254, 1 << 22, 0)
    return T.reinterpret(bits, "float32")


class InRegisters:
    """One block of each row, dealt out like wgmma's sums. The caller fills `values`."""

    def __init__(self, like_sums: Callable[..., Buffer]) -> None:
        self.values, self.bits = like_sums(MX_BLOCK), like_sums(MX_BLOCK, "int32")
        self.scales = T.alloc_fragment((ROWS,), "int32")

    @T.inline
    @no_type_check
    def scale(self):
        """Find `scales`, and divide by them. A block lies in four lanes: two shuffles suffice."""
        for i, j in T.Parallel(ROWS, MX_BLOCK):
            self.bits[i, j] = magnitude_bits(self.values[i, j])
        T.reduce_max(self.bits, self.scales, dim=1)
        for i in T.Parallel(ROWS):
            self.scales[i] = _scale(self.scales[i])
        for i, j in T.Parallel(ROWS, MX_BLOCK):
            self.values[i, j] *= _factor(self.scales[i])

    def step(self, row: PrimExpr) -> PrimExpr:
        """The row's scale as a number."""
        return _factor((254 - self.scales[row]) & 255)


class Strip:
    """Two warpgroups call each method together."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.values = named_shared("strip", (ROWS, STRIP + PADDING), "float32")

    def sync(self) -> PrimExpr:
        return T.sync_threads(BARRIER, self.roles.consumers)

    @T.inline
    @no_type_check
    def fill(self, sums, left):
        self.sync()  # all have read the last strip
        for i, j in T.Parallel(ROWS, STRIP):
            self.values[i, j] = sums[i, left + j]
        self.sync()


class AlongRows:
    """Into codes [·, M, blocks, 32] and scales [·, M, blocks]. A thread has half of two blocks."""

    def __init__(self, strip: Strip, Codes: Buffer, Scales: Buffer) -> None:
        self.strip, self.Codes, self.Scales = strip, Codes, Scales
        shape = ROWS, STRIP // MX_BLOCK, MX_BLOCK

        def place(i: PrimExpr, block: PrimExpr, j: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
            return i % 64 * 4 + block * 2 + j // 16, i // 64 * 16 + j % 16

        self.own, self.bits = fragment(shape, "float32", place), fragment(shape, "int32", place)
        self.codes = fragment(shape, Codes.dtype, place)
        self.scales = T.alloc_fragment(shape[:2], "int32")

    @T.inline
    @no_type_check
    def store(self, batch, top, left):
        own, first = self.own, left // MX_BLOCK
        for i, block, j in T.Parallel(*own.shape):
            own[i, block, j] = self.strip.values[i, block * MX_BLOCK + j]
        for i, block, j in T.Parallel(*own.shape):
            self.bits[i, block, j] = magnitude_bits(own[i, block, j])
        T.reduce_max(self.bits, self.scales, dim=2)
        for i, block in T.Parallel(*self.scales.shape):
            self.scales[i, block] = _scale(self.scales[i, block])
        for i, block in T.Parallel(*self.scales.shape):
            self.Scales[batch, top + i, first + block] = self.scales[i, block]
        for i, block, j in T.Parallel(*own.shape):
            own[i, block, j] *= _factor(self.scales[i, block])
        T.copy(own, self.codes)
        for i, block, j in T.Parallel(*own.shape):
            self.Codes[batch, top + i, first + block, j] = self.codes[i, block, j]


class AlongColumns:
    """Into codes [M, strips, 64] and scales [⌈M/32⌉, strips, 64]. A warp has 32 rows of 32."""

    def __init__(self, strip: Strip, Codes: Buffer, Scales: Buffer) -> None:
        self.strip, self.Codes, self.Scales = strip, Codes, Scales
        shape = ROWS // MX_BLOCK, MX_BLOCK, STRIP

        def place(block: PrimExpr, i: PrimExpr, j: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
            return (block * 2 + j // 32) * WARP + i // 8 * 8 + j % 32 // 4, i % 8 * 4 + j % 4

        self.own, self.bits = fragment(shape, "float32", place), fragment(shape, "int32", place)
        self.codes = fragment(shape, Codes.dtype, place)
        self.scales = T.alloc_fragment(shape[::2], "int32")

    @T.inline
    @no_type_check
    def store(self, top, left):
        own, piece = self.own, left // STRIP
        for block, i, j in T.Parallel(*own.shape):
            own[block, i, j] = self.strip.values[block * MX_BLOCK + i, j]
        for block, i, j in T.Parallel(*own.shape):
            self.bits[block, i, j] = magnitude_bits(own[block, i, j])
        T.reduce_max(self.bits, self.scales, dim=1)
        for block, j in T.Parallel(*self.scales.shape):
            self.scales[block, j] = _scale(self.scales[block, j])
        for block, j in T.Parallel(*self.scales.shape):
            self.Scales[top // MX_BLOCK + block, piece, j] = self.scales[block, j]
        for block, i, j in T.Parallel(*own.shape):
            own[block, i, j] *= _factor(self.scales[block, j])
        T.copy(own, self.codes)
        for block, i, j in T.Parallel(*own.shape):
            self.Codes[top + block * MX_BLOCK + i, piece, j] = self.codes[block, i, j]

"""Codes to 16 bits in a TileLang thread's registers, two values to an instruction.

A code times its scale has at most six significant bits, so bf16 holds it exactly.

Eight elements come out in the order 0 4 1 5 2 6 3 7, because nibbles i and i + 4 of a word lie 16
bits apart, as the halves of a bf16 pair do. Both operands get the same order, and a dot product
does not care which.
"""

from typing import no_type_check

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.gemm.blockscaled.operands import MXFP4, MXFP8, NVFP4, Format

GROUP = 8  # elements decoded together: a word of nibbles in, a 16-byte vector out
VECTOR = 4  # words in the widest load
BOTH_HALVES = 0x00010001
EACH_BYTE = 0x01010101
TWO_TO_126 = (127 + 126) << 7  # in bf16


def _pair(bits: PrimExpr) -> PrimExpr:
    return T.reinterpret(bits, "bfloat16x2")


def _e2m1_pair(word: PrimExpr, i: int) -> PrimExpr:
    """Nibbles i and i + 4, as 2^-126 of their values.

    The multiplication makes two shifted copies. The mask keeps the sign of one, in bit 15, and the
    rest of the other, astride bf16's exponent and fraction. There 0.5 is subnormal, as in e2m1.
    """
    half, shift = word >> 8 if i >= 2 else word, 4 * (i % 2)
    copies = (half & T.uint32(BOTH_HALVES * 0xF << shift)) * T.uint32((1 << 12 | 1 << 6) >> shift)
    return _pair(copies & T.uint32(BOTH_HALVES * 0x81C0))


def scale_bits(format: Format, byte: PrimExpr) -> PrimExpr:
    """A stored scale as the bf16 that `Decoder` multiplies by, in the low half of a uint32."""
    if format == NVFP4:
        value = T.cast(T.reinterpret(T.cast(byte, "uint8"), "float8_e4m3fn"), "float32")
        return T.reinterpret(value * (2.0**126 / format.shortfall), "uint32") >> 16
    # One more bit makes 2^-127 of the byte 0, and NaN of 255.
    return byte << 7 | T.Select((byte + 1 & 0xFE) == 0, T.uint32(0x40), T.uint32(0))


class Decoder:
    """Leaves eight values in `values`."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.values = T.alloc_local((GROUP,), "bfloat16")
        if format == MXFP8:
            self.wide, self.woven = (T.alloc_local((GROUP,), "float32") for _ in range(2))

    def decode(self, words: Buffer, row: PrimExpr, group: PrimExpr, scale: PrimExpr) -> None:
        """Group number `group` of the run in `words[row, :]`. See `scale_bits` for `scale`."""
        scales = _pair(scale * T.uint32(BOTH_HALVES))
        if self.format == MXFP8:
            self._widen(words, row, group)
        for i in range(GROUP // 2):
            if self.format == MXFP8:
                codes = T.cast(self.woven[2 * i : 2 * i + 2], "bfloat16x2")
            else:
                codes = _e2m1_pair(words[row, group], i)
            if self.format == MXFP4:  # its scales fill bf16's range, and cannot take this in
                codes = T.mul2(codes, _pair(T.uint32(BOTH_HALVES * TWO_TO_126)))
            self._keep(i, T.mul2(codes, scales))

    @T.inline
    @no_type_check
    def _keep(self, i, pair):
        self.values[2 * i : 2 * i + 2] = pair

    @T.inline
    @no_type_check
    def _widen(self, words, row, group):
        for half in T.unroll(2):
            codes = T.reinterpret(words[row, 2 * group + half], "float8_e4m3fnx4")
            self.wide[4 * half : 4 * half + 4] = T.cast(codes, "float32x4")
        for i in T.unroll(GROUP):
            self.woven[i] = self.wide[i // 2 + i % 2 * 4]


class HalfDecoder:
    """Leaves eight nvfp4 values in `values`, as fp16 and `SHORTFALL` times too small.

    They are exact, since the least is fp16's least subnormal. A code fits the upper byte of an
    fp16, so four are placed at once, and one instruction converts a run's two scales.
    """

    SHORTFALL = 2**14

    def __init__(self) -> None:
        self.values = T.alloc_local((GROUP,), "float16")
        self.scales = T.alloc_local((2,), "float16")

    @T.inline
    @no_type_check
    def decode(self, word, scale_bytes, block):
        """`block` says which of the two scale bytes belongs to `word`."""
        stored = T.reinterpret(T.cast(scale_bytes, "uint16"), "float8_e4m3fnx2")
        self.scales[0:2] = T.cast(stored, "float16x2")
        for odd in T.unroll(2):
            # 18 x has a copy of x in bits 1 to 4, and another in bits 4 to 7 for its sign. They
            # overlap, which adds the sign to the upper one: taking 1 off keeps that in range.
            nibbles = word >> 4 * odd & T.uint32(EACH_BYTE * 0x0F)
            placed = nibbles * T.uint32(18) + T.uint32(EACH_BYTE * 0xF0)
            for upper in T.unroll(2):
                codes = placed << 8 * (1 - upper) & T.uint32(BOTH_HALVES * 0x8E00)
                i = 2 * (2 * upper + odd)
                self.values[i : i + 2] = T.mul2(
                    T.reinterpret(codes, "float16x2"), T.Broadcast(self.scales[block], 2)
                )

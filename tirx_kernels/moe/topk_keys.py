"""What the top-k kernels share: floats as ordered integers, and writing out the winners."""

from typing import no_type_check

import triton
import triton.language as tl

ABSENT = tl.constexpr(0)  # the key of a place past a row's end: below that of -inf


@triton.jit
@no_type_check
def to_keys(values):
    """uint32 keys, as wide as the floats and in their order. -0 equals 0; every NaN is on top."""
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    SIGN: tl.constexpr = 1 << (BITS - 1)
    INFINITY: tl.constexpr = SIGN - (1 << values.dtype.fp_mantissa_width)
    bits = values.to(tl.uint32 if BITS == 32 else tl.uint16, bitcast=True).to(tl.uint32)
    size = bits & (SIGN - 1)
    keys = SIGN + tl.where(bits == size, size, 0 - size)
    return tl.where(size > INFINITY, SIGN + INFINITY + 1, keys).to(tl.uint32)


@triton.jit
@no_type_check
def from_keys(keys, dtype: tl.constexpr):
    BITS: tl.constexpr = dtype.primitive_bitwidth
    SIGN: tl.constexpr = 1 << (BITS - 1)
    bits = tl.where(keys >= SIGN, keys - SIGN, (SIGN - keys) | SIGN)
    return bits.to(tl.uint32 if BITS == 32 else tl.uint16).to(dtype, bitcast=True)


@triton.jit
@no_type_check
def length_of(lengths, row, width):
    """How many of a row's entries count."""
    length = width
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), width)
    return length


@triton.jit
@no_type_check
def load_keys(x, cols, col_stride, width, length):
    """The values at `cols` of the row that starts at `x`, and their keys."""
    # A mask that is constant over 16 neighbours lets the compiler load whole vectors.
    inside = cols < tl.minimum(width, (length + 15) // 16 * 16)
    values = tl.load(x + cols.to(tl.int64) * col_stride, inside)
    return values, tl.where(cols < length, to_keys(values), ABSENT)


@triton.jit
@no_type_check
def list_winners(winners, places, keys, threshold, ties):
    """List, in order, the places above `threshold` and the first `ties` that equal it.

    A prefix sum gives each its slot. Atomics would too, but in another order on every run.
    """
    flags = tl.where(keys > threshold, 1, tl.where(keys == threshold, 1 << 16, 0))
    before = tl.cumsum(flags, 0) - flags  # two sums of 16 bits for the price of one
    above, equal = before & 0xFFFF, before >> 16
    slots = above + tl.minimum(equal, ties)
    wins = (keys > threshold) | (keys == threshold) & (equal < ties)
    tl.store(winners + slots, places, wins)
    return slots, wins

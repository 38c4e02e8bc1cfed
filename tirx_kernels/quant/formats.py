"""The narrow formats, as pieces for Triton kernels. They match `reference.py` bit for bit.

Codes travel as uint8, since Triton has no e4m3 type for cards that lack the conversion. `NATIVE`
chooses between that instruction and arithmetic with the same result: pass `has_e4m3(arch)` to
decode, and `encodes_e4m3(arch)` to encode.

Encoders take fp32, round to nearest even and saturate. Quotients use `tl.div_rn`, because a
GPU's `/` may be two units off in the last place.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.toolchain import Architecture

E4M3_MAX = tl.constexpr(448.0)
E2M1_MAX = tl.constexpr(6.0)
FP32_MAX = tl.constexpr(3.4028234663852886e38)
ROUNDER = tl.constexpr(2.0**23)  # added to a small number, leaves the nearest integer in the bits
ROUNDER_BITS, FOUR_BITS = tl.constexpr((127 + 23) << 23), tl.constexpr((127 + 2) << 23)
EIGHT_ZEROS = tl.constexpr(((127 + 22) << 23) * 0x11111111 % 2**32)  # 2^22's bits, nibble by nibble


def has_e4m3(arch: Architecture) -> bool:
    return arch.capability >= 89


def encodes_e4m3(arch: Architecture) -> bool:
    """On sm_89 Triton first cuts fp32 down to fp16, so values just above a tie round as ties."""
    return arch.capability >= 90


@triton.jit
@no_type_check
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
@no_type_check
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
@no_type_check
def amax(x, axis: tl.constexpr):
    """max|x| of fp32. Magnitudes sort as their bits do, where NaN wins; a float max skips it."""
    return _float(tl.max(_bits(x) & 0x7FFFFFFF, axis))


@triton.jit
@no_type_check
def amax_of_blocks(blocks):
    """`amax(blocks, 2)` in half the instructions: a pair's max takes both magnitudes for free."""
    even, odd = tl.split(
        tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2))
    )
    larger = tl.maximum(tl.abs(even), tl.abs(odd), propagate_nan=tl.PropagateNan.ALL)
    return _float(tl.max(_bits(larger), 2))


@triton.jit
@no_type_check
def encode_e4m3(x, NATIVE: tl.constexpr):
    if NATIVE:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        exponent = tl.maximum(_bits(size) >> 23, 127 - 6)  # subnormals step as 2^-6 does
        # Beside a number 2^20 times as large, fp32 keeps three bits: the adder does the rounding.
        steps = _bits(size + _float((exponent + 20) << 23)) & 31
        codes = ((exponent - (127 - 6)) << 3) + steps | (_bits(x) >> 24) & 0x80
        codes = tl.where((_bits(x) & 0x7FFFFFFF) > 0x7F800000, 0x7F, codes).to(tl.uint8)
    return codes


@triton.jit
@no_type_check
def decode_e4m3(codes, NATIVE: tl.constexpr):
    """uint8 to fp16, which holds every value exactly."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        # In fp16's fields, a code is its value over 2^8, the difference of the exponents' biases.
        fields = tl.where((wide & 0x7F) == 0x7F, 0x7E00, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
        values = fields.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
@no_type_check
def encode_e2m1(x):
    """One code in each uint8. There is no code for NaN, which saturates.

    Codes rise by 2 a unit up to 2, by 1 up to 4, and by 1/2 up to 6: the least of three lines.
    Each is one multiply-add that also rounds, and no card before Blackwell has a cheaper way.
    """
    size, zero = tl.abs(x), ROUNDER + 4  # the sign adds or takes 4
    steep, middle, flat = size * 2.0 + zero, size + (zero + 2), size * 0.5 + (zero + 4)
    # Hopper takes the least of three integers in one instruction, but only of two floats.
    code = tl.minimum(tl.minimum(_bits(steep), _bits(middle)), _bits(flat))
    code = _float(tl.minimum(code, ROUNDER_BITS + 4 + 7))
    return _bits(code - _float(_bits(x) & -(1 << 31) | FOUR_BITS)).to(tl.uint8)


@triton.jit
@no_type_check
def _eighths(x):
    """Blocks as eight of [rows, K/8], of which number i has every eighth column from i."""
    parts = (tl.reshape(x, (x.shape[0], x.shape[1] * x.shape[2] // 8, 2, 2, 2)),)
    for _ in tl.static_range(3):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i])
            evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005
        parts = evens + odds
    return parts


@triton.jit
@no_type_check
def encode_packed_e2m1(blocks, factors, EXACT: tl.constexpr):
    """`pack_e2m1(encode_e2m1(·))` of blocks [rows, n, width] times their factors [rows, n] ≥ 0.

    It takes fewer instructions: eight codes fill a word, and get their signs together. Unless the
    result must be `EXACT`, the factor goes into the three lines, and no product is rounded first.
    """
    eighths, zero = _eighths(blocks), ROUNDER / 2  # beside which fp32 counts halves
    spread = factors[:, :, None].broadcast_to(
        blocks.shape[0], blocks.shape[1], blocks.shape[2] // 8
    )
    factor = tl.reshape(spread, eighths[0].shape)
    word, signs = tl.zeros(factor.shape, tl.uint32), tl.zeros(factor.shape, tl.uint32)
    for i in tl.static_range(7, -1, -1):
        x = eighths[i] * factor if EXACT else eighths[i]
        size, slope = tl.abs(x), 1.0 if EXACT else factor
        steep, middle = size * slope + zero, size * (slope * 0.5) + (zero + 1)
        flat = tl.minimum(size * (slope * 0.25) + (zero + 2), zero + 3.5)
        code = tl.minimum(tl.minimum(_bits(steep), _bits(middle)), _bits(flat))
        word = word * 16 + code.to(tl.uint32)
        signs = signs << 4 | x.to(tl.uint32, bitcast=True) >> 28  # one shift across two registers
    word = word - EIGHT_ZEROS | signs & 0x88888888
    packed = tl.join(tl.join(word, word >> 16), tl.join(word >> 8, word >> 24))
    return tl.reshape(packed.to(tl.uint8), (word.shape[0], word.shape[1] * 4))


@triton.jit
@no_type_check
def decode_e2m1(codes):
    """The low nibble of each uint8 to fp16, in whose fields a code is its value over 2^14."""
    wide = codes.to(tl.uint16)
    return ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
@no_type_check
def pack_e2m1(codes):
    """Codes [rows, K] to bytes [rows, K/2], the even element in the low nibble."""
    even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
    return even + odd * 16  # one multiply-add


@triton.jit
@no_type_check
def unpack_e2m1(packed):
    """Bytes [rows, K/2] to fp16 values [rows, K]."""
    pairs = tl.join(decode_e2m1(packed), decode_e2m1(packed >> 4))
    return tl.reshape(pairs, (packed.shape[0], packed.shape[1] * 2))


@triton.jit
@no_type_check
def encode_ue8m0(scale):
    """Round up to a power of two, from 2^-127 to 2^127. NaN has the byte 255."""
    bits = _bits(scale) & 0x7FFFFFFF
    exponent = (tl.minimum(bits, 254 << 23) + 0x7FFFFF) >> 23  # any fraction carries
    exponent = tl.where(bits <= 1 << 22, 0, exponent)  # 2^-127 is subnormal
    return tl.where(bits > 0x7F800000, 255, exponent).to(tl.uint8)


@triton.jit
@no_type_check
def decode_ue8m0(scales):
    """uint8 to fp32. One more bit makes 2^-127 of the byte 0, and NaN of 255."""
    bits = scales.to(tl.int32) << 23
    return _float(tl.where((scales == 0) | (scales == 255), bits | 1 << 22, bits))


@triton.jit
@no_type_check
def fp8_block_scale(block_amax, UE8M0: tl.constexpr):
    """(the fp32 scale, the factor that takes the block's values to e4m3's range)."""
    scale = tl.div_rn(tl.where(block_amax < 1e-4, 1e-4, block_amax), E4M3_MAX)
    if UE8M0:
        scale = decode_ue8m0(encode_ue8m0(scale))
    return scale, tl.div_rn(1.0, scale)


@triton.jit
@no_type_check
def mx_scale(block_amax, LARGEST: tl.constexpr):
    """(the ue8m0 scale, the factor) for codes that reach `LARGEST`: E4M3_MAX or E2M1_MAX."""
    scale = encode_ue8m0(block_amax * (1 / LARGEST))  # for these two, the quotient's own power
    return scale, decode_ue8m0(254 - scale)


@triton.jit
@no_type_check
def finite(factor):
    """An infinite factor would make NaN of a zero."""
    return tl.minimum(factor, FP32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
@no_type_check
def nvfp4_scale(block_amax, global_scale, NATIVE: tl.constexpr):
    """(the e4m3 scale as uint8, the factor)."""
    scale = encode_e4m3(global_scale * (block_amax * (1 / E2M1_MAX)), NATIVE)
    rounded = decode_e4m3(scale, NATIVE).to(tl.float32)
    factor = finite(tl.div_rn(1.0, rounded * tl.div_rn(1.0, global_scale)))
    return scale, tl.where(rounded == 0, 0.0, factor)


@triton.jit
@no_type_check
def offset_128x4(row, column, n_columns):
    """Where scale (row, column) lies in a matrix of `n_columns` scales a row."""
    # Shifts and masks: `//` and `%` spend instructions on signs that these numbers never have.
    tile = (row >> 7) * ((n_columns + 3) >> 2) + (column >> 2)
    return tile * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3)

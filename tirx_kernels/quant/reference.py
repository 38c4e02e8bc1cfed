"""The quantisers in plain PyTorch, and their inverses.

A quantiser works in fp32 whatever it is given, and the order of its operations is part of its
definition: dividing where it multiplies by a reciprocal moves a few codes by one step. An inverse
works in fp32, or in float64 if that is the `dtype` asked for.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tirx_kernels.launch import ceil_div

E4M3 = torch.float8_e4m3fn
PACKED_E2M1 = (torch.uint8, torch.float4_e2m1fn_x2)
E4M3_MAX, E2M1_MAX = 448.0, 6.0
FP32_MAX = torch.finfo(torch.float32).max
MX_BLOCK, NVFP4_BLOCK = 32, 16


def encode_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)  # the cast alone would overflow to NaN


def encode_e2m1(x: Tensor) -> Tensor:
    """[..., K] to bytes [..., K/2]. A code counts the midpoints below; a tie goes to the even."""
    size = x.abs()
    codes = x.signbit().to(torch.uint8) * 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes = codes + (size >= midpoint if below % 2 else size > midpoint)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_e2m1(packed: Tensor) -> Tensor:
    """Bytes [..., K/2] to fp32 [..., K]."""
    packed = packed.view(torch.uint8)
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    step = (codes & 7).float()
    size = torch.maximum(torch.maximum(step / 2, step - 2), 2 * step - 8)
    return torch.where(codes >= 8, -size, size)


def encode_ue8m0(scales: Tensor) -> Tensor:
    """Round fp32 up to a power of two, from 2^-127 to 2^127. NaN has the byte 255."""
    bits = scales.view(torch.int32)
    exponent = ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(max=254)
    exponent = torch.where(scales <= 2.0**-127, 0, exponent)
    return torch.where(scales.isnan(), 255, exponent).to(torch.uint8)


def decode_ue8m0(scales: Tensor) -> Tensor:
    exponent = scales.view(torch.uint8).int()
    powers = (exponent << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal
    return torch.where(exponent == 255, torch.nan, powers)


def swizzle_scales(scales: Tensor) -> Tensor:
    """One-byte scales [..., M, C] in the 128x4 layout: flat for each matrix, padded with zeros."""
    *batch, rows, columns = scales.shape
    padded = functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(*batch, ceil_div(rows, 128), 4, 32, ceil_div(columns, 4), 4)
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)


def unswizzle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    shape = (*scales.shape[:-1], ceil_div(rows, 128), ceil_div(columns, 4), 32, 4, 4)
    padded = scales.reshape(shape).transpose(-4, -2).flatten(-2).flatten(-4, -2)
    return padded[..., :rows, :columns].contiguous()


def _divide(x: Tensor, constant: float) -> Tensor:
    return x / torch.full_like(x, constant)  # given a number, CUDA multiplies by its reciprocal


def _amax(x: Tensor, block: tuple[int, int]) -> Tensor:
    (*batch, m, k), (rows, columns) = x.shape, block
    padded = functional.pad(x.abs(), (0, -k % columns, 0, -m % rows))
    blocks = padded.reshape(*batch, ceil_div(m, rows), rows, ceil_div(k, columns), columns)
    return blocks.amax((-3, -1))


def _spread(scales: Tensor, block: tuple[int, int], like: Tensor) -> Tensor:
    """Each element's own copy of its block's scale."""
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def quant_fp8_block(
    x: Tensor, block: tuple[int, int] = (1, 128), *, ue8m0: bool = False, packed: bool = False
) -> tuple[Tensor, Tensor]:
    """The scales are row-major here, whatever the block."""
    x = x.float()
    scales = _divide(_amax(x, block).clamp(min=1e-4), E4M3_MAX)
    if ue8m0:
        scales = decode_ue8m0(encode_ue8m0(scales))
    codes = encode_e4m3(x * _spread(scales.reciprocal(), block, x))
    if packed:
        exponents = functional.pad(encode_ue8m0(scales), (0, -scales.shape[-1] % 4)).int()
        b0, b1, b2, b3 = (exponents[..., byte::4] for byte in range(4))
        scales = b0 | b1 << 8 | b2 << 16 | b3 << 24
    return codes, scales


def quant_mx(x: Tensor, format: str = "mxfp8", *, layout: str = "linear") -> tuple[Tensor, Tensor]:
    x, block = x.float(), (1, MX_BLOCK)
    largest, encode = (E4M3_MAX, encode_e4m3) if format == "mxfp8" else (E2M1_MAX, encode_e2m1)
    scales = encode_ue8m0(_divide(_amax(x, block), largest))
    codes = encode(x / _spread(decode_ue8m0(scales), block, x))
    return codes, swizzle_scales(scales) if layout == "128x4" else scales


def nvfp4_global_scale(x: Tensor) -> Tensor:
    amax = x.abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
    scale = (torch.full_like(amax, E4M3_MAX * E2M1_MAX) / amax).clamp(max=FP32_MAX)
    return torch.where(amax == 0, 1.0, scale)


def per_matrix(global_scale: Tensor | None, like: Tensor) -> Tensor:
    if global_scale is None:
        return like.new_ones(())
    shape = () if global_scale.numel() == 1 else (*like.shape[:-2], 1, 1)
    return global_scale.to(like.dtype).reshape(shape)


def quant_nvfp4(
    x: Tensor,
    global_scale: Tensor | None = None,
    *,
    layout: str = "linear",
    per_token: bool = False,
) -> tuple[Tensor, ...]:
    """`global_scale` has one element, or one for each matrix."""
    x, block = x.float(), (1, NVFP4_BLOCK)
    amax, g = _amax(x, block), per_matrix(global_scale, x)
    if per_token:
        t = _divide(functional.pad(amax, (0, 1)).amax(-1), E4M3_MAX * E2M1_MAX)
        g = t.reciprocal().clamp(max=FP32_MAX)[..., None]
    scales = encode_e4m3(g * (amax * (1 / E2M1_MAX)))
    factor = (scales.float() * g.reciprocal()).reciprocal().clamp(max=FP32_MAX)
    codes = encode_e2m1(x * _spread(torch.where(scales.float() == 0, 0.0, factor), block, x))
    scales = swizzle_scales(scales) if layout == "128x4" else scales
    return (codes, scales, t) if per_token else (codes, scales)


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(torch.float64 if dtype == torch.float64 else torch.float32)


def _linear(scales: Tensor, values: Tensor, block: int) -> Tensor:
    """Scales in the 128x4 layout are known by having one dimension fewer."""
    if scales.dim() == values.dim():
        return scales
    return unswizzle_scales(scales, values.shape[-2], ceil_div(values.shape[-1], block))


def dequant_fp8_block(
    codes: Tensor,
    scales: Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> 8 * byte & 255 for byte in range(4)], -1)
        scales = decode_ue8m0(exponents.flatten(-2).to(torch.uint8))
    return (_widened(codes, dtype) * _spread(_widened(scales, dtype), block, codes)).to(dtype)


def dequant_mx(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """mxfp4 if the codes are packed, otherwise mxfp8."""
    values = _widened(decode_e2m1(codes) if codes.dtype in PACKED_E2M1 else codes, dtype)
    powers = decode_ue8m0(_linear(scales, values, MX_BLOCK))
    return (values * _spread(powers, (1, MX_BLOCK), values)).to(dtype)


def dequant_nvfp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    *,
    token_scales: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    values = _widened(decode_e2m1(codes), dtype)
    scales = scales.view(E4M3) if scales.dtype == torch.uint8 else scales
    steps = _widened(_linear(scales, values, NVFP4_BLOCK), dtype)
    if token_scales is None:
        steps = steps / per_matrix(global_scale, steps)
    else:
        steps = steps * token_scales.to(steps.dtype)[..., None]
    return (values * _spread(steps, (1, NVFP4_BLOCK), values)).to(dtype)

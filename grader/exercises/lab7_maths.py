"""What lab 7's formats mean, in plain PyTorch, and the vendor's products that its kernels race."""

import functools

import torch
from torch import Tensor

E4M3, E4M3_MAX = torch.float8_e4m3fn, 448
BLOCK, LEAST_PEAK = 128, 1e-4
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; 8 more is the negative
MX_BLOCK, MX_BIAS = 32, 127


def spread(scales: Tensor, rows: int, cols: int) -> Tensor:
    """Each block's scale, for each of its elements."""
    return scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)


def block_peaks(x: Tensor, block: int) -> Tensor:
    return x.double().abs().reshape(len(x), -1, block).amax(2)


def quantise_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = block_peaks(x, BLOCK).clamp(min=LEAST_PEAK) / E4M3_MAX
    return (x / spread(scales, 1, BLOCK)).to(E4M3), scales.float()


def matmul_fp8(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    return (a * spread(a_scales, 1, BLOCK)) @ (b * spread(b_scales, BLOCK, BLOCK)[: len(b)]).T


def unpack(codes: Tensor) -> Tensor:
    """Two codes from each byte, the low half first."""
    codes = codes.to(torch.uint8)
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()


def decode(nibbles: Tensor, values: tuple[float, ...] = E2M1) -> Tensor:
    table = torch.tensor(values, device=nibbles.device)
    return torch.cat([table, -table])[nibbles]


def mx_scales(peaks: Tensor) -> Tensor:
    """The exponent of the least power of two by which each peak comes down to 6."""
    fraction, exponent = torch.frexp(peaks / E2M1[-1])
    return torch.where(peaks > 0, exponent - (fraction == 0.5).int() + MX_BIAS, 0)


def powers(scales: Tensor) -> Tensor:
    return torch.exp2(scales.double() - MX_BIAS)


def quantise_mxfp4(w: Tensor) -> tuple[Tensor, Tensor]:
    scales = mx_scales(block_peaks(w, MX_BLOCK))
    scaled = w / spread(powers(scales), 1, MX_BLOCK)
    misses = (scaled.abs()[..., None] - torch.tensor(E2M1, device=w.device)).abs()
    misses[..., 1::2] += 1e-12  # a tie goes to the even code
    nibbles = misses.argmin(-1) + 8 * (scaled < 0)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8), scales.to(torch.uint8)


def dequantise_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    return decode(unpack(codes)) * spread(powers(scales).float(), 1, MX_BLOCK)


def gemv_mxfp4(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    return dequantise_mxfp4(codes, scales).to(x.dtype) @ x


def split(x: Tensor, count: int = 3) -> list[Tensor]:
    """Parts that bf16 holds exactly, the largest first, in the type of `x`."""
    parts: list[Tensor] = []
    for _ in range(count):
        parts.append((x - sum(parts)).bfloat16().to(x.dtype))
    return parts


@functools.cache
def _filled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.rand(shape, device=device).to(dtype)


def vendor_fp8(a: Tensor, b: Tensor, *_: Tensor) -> Tensor:
    """One scale for each matrix, which every card with FP8 can do. Only its time is used."""
    scale = _filled((), torch.float32, a.device)
    return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)


def vendor_gemv(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    """As many weights in bf16. Only its time is used."""
    return torch.mv(_filled((len(codes), len(x)), x.dtype, x.device), x)

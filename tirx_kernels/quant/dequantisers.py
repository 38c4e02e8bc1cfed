"""The quantisers' inverses: their checks, and their registration with PyTorch."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import arguments, dispatch, storage
from tirx_kernels.quant.storage import E4M3, as_bytes

Maybe = Tensor | None
PACKED_E2M1 = (torch.uint8, torch.float4_e2m1fn_x2)
UE8M0 = (torch.uint8, torch.float8_e8m0fnu)


def dequant_fp8_block(
    codes: Tensor,
    scales: Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return code · s, the inverse of `quant_fp8_block`. `scales` are fp32, or packed in int32."""
    arguments.check_rank("codes", codes, 2, (E4M3,))
    format = arguments.block_format(block)
    types = (torch.float32,) if format == "fp8_128x1" else (torch.float32, torch.int32)
    arguments.check_rank("scales", scales, 0, types)
    layout = "packed" if scales.dtype == torch.int32 else "linear"
    return _checked(codes, scales, None, None, format, layout, dtype)


def dequant_mx(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return code · s, the inverse of `quant_mx`.

    The codes' type tells the format. Scales with one dimension fewer are in the 128x4 layout.
    """
    arguments.check_rank("codes", codes, 2, (E4M3, *PACKED_E2M1))
    arguments.check_rank("scales", scales, 0, UE8M0)
    format = "mxfp8" if codes.dtype == E4M3 else "mxfp4"
    return _checked(codes, scales, None, None, format, _layout(codes, scales), dtype)


def dequant_nvfp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Maybe = None,
    *,
    token_scales: Maybe = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return code · (s / G), or with `token_scales` code · (s · t): the inverse of `quant_nvfp4`.

    Scales with one dimension fewer than the codes are in the 128x4 layout.
    """
    arguments.check_rank("codes", codes, 2, PACKED_E2M1)
    arguments.check_rank("scales", scales, 0, (E4M3, torch.uint8))
    arguments.check_global_scale("global_scale", global_scale, "codes", codes)
    if token_scales is not None:
        if global_scale is not None:
            raise ValueError("global_scale must be None with token_scales, which take its place")
        arguments.check_rank("token_scales", token_scales, 0, (torch.float32,))
        arguments.check_device("token_scales", token_scales, "codes", codes)
        arguments.check_shape("token_scales", token_scales, codes.shape[:-1], "for one a row")
    layout = _layout(codes, scales)
    return _checked(codes, scales, global_scale, token_scales, "nvfp4", layout, dtype)


def _layout(codes: Tensor, scales: Tensor) -> str:
    return "128x4" if scales.dim() == codes.dim() - 1 else "linear"


def _values_shape(codes: Tensor, format: str) -> tuple[int, ...]:
    return *codes.shape[:-1], codes.shape[-1] * storage.FORMATS[format].per_byte


def _checked(
    codes: Tensor, scales: Tensor, global_scale: Maybe, token_scales: Maybe, format: str,
    layout: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    arguments.check_choice("dtype", dtype, arguments.DTYPES)
    arguments.check_device("scales", scales, "codes", codes)
    expected = storage.scales_shape(_values_shape(codes, format), format, layout)
    arguments.check_shape("scales", scales, expected, f"for these {format} codes ({layout})")
    y: Tensor = _dequantise(codes, scales, global_scale, token_scales, format, layout, dtype)
    return y


def _allocate(
    codes: Tensor, scales: Tensor, global_scale: Maybe, token_scales: Maybe, format: str,
    layout: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return codes.new_empty(_values_shape(codes, format), dtype=dtype)


def _run(
    codes: Tensor, scales: Tensor, global_scale: Maybe, token_scales: Maybe, format: str,
    layout: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    y = _allocate(codes, scales, global_scale, token_scales, format, layout, dtype)
    scales = as_bytes(scales)
    if layout == "128x4":
        scales = scales.contiguous()
    elif scales.dim() > 3:  # the kernel steps through the matrices with one stride
        scales = scales.flatten(0, -3)
    outer = storage.dense(global_scale), storage.dense(token_scales)
    dispatch.dequantise(as_bytes(codes), scales, *outer, y, format=format, layout=layout)
    return y


_dequantise = launch.register(
    "dequantise(Tensor codes, Tensor scales, Tensor? global_scale, Tensor? token_scales, "
    "str format, str layout, ScalarType dtype) -> Tensor",
    _run, _allocate,
)  # fmt: skip

"""The quantisers: their checks, and their registration with PyTorch."""

from typing import Literal, overload

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import arguments, dispatch, storage
from tirx_kernels.quant.arguments import DTYPES
from tirx_kernels.quant.storage import BYTE_LAYOUTS, as_bytes

Maybe = Tensor | None
MOST_PARTIALS = 8192  # many waves of programs, so that an SM that is served faster takes more


def quant_fp8_block(
    x: Tensor, block: tuple[int, int] = (1, 128), *, ue8m0: bool = False, packed: bool = False
) -> tuple[Tensor, Tensor]:
    """Return e4m3 codes for `x` [..., M, K], and an fp32 scale for each block.

    s = max(amax, 1e-4) / 448 and code = e4m3(x · (1/s)). `block` is (1, 128), (128, 128) or
    (128, 1). The scales of (1, 128) lie column-major, M padded to 4. `ue8m0` rounds s up to a
    power of two; `packed` then stores four exponents along K in each int32, low byte first.
    """
    arguments.check_rank("x", x, 2, DTYPES)
    format = arguments.block_format(block)
    arguments.check_flag("ue8m0", ue8m0)
    arguments.check_flag("packed", packed)
    if packed and not ue8m0:
        raise ValueError("packed needs ue8m0=True, since only a power of two fits in a byte")
    if packed and format == "fp8_128x1":
        raise ValueError("packed needs a block of (1, 128) or (128, 128), got (128, 1)")
    codes, scales = _quantise(
        x, None, format, "packed" if packed else "ue8m0" if ue8m0 else "linear"
    )
    return codes, scales


def quant_mx(x: Tensor, format: str = "mxfp8", *, layout: str = "linear") -> tuple[Tensor, Tensor]:
    """Return "mxfp8" or "mxfp4" codes for `x` [..., M, K], and a ue8m0 scale for each 32.

    s = 2^⌈log2(amax / c)⌉, where c is the largest code, and code = cast(x / s). The scales'
    `layout` is "linear" [..., M, ⌈K/32⌉] or "128x4", which is flat for each matrix.
    """
    arguments.check_rank("x", x, 2, DTYPES)
    arguments.check_choice("format", format, ("mxfp8", "mxfp4"))
    arguments.check_choice("layout", layout, BYTE_LAYOUTS)
    arguments.check_width(x.shape[-1], format)
    codes, scales = _quantise(x, None, format, layout)
    return codes, scales


@overload
def quant_nvfp4(
    x: Tensor, global_scale: Maybe = ..., *, layout: str = ..., per_token: Literal[False] = ...
) -> tuple[Tensor, Tensor]: ...
@overload
def quant_nvfp4(
    x: Tensor, global_scale: None = ..., *, layout: str = ..., per_token: Literal[True]
) -> tuple[Tensor, Tensor, Tensor]: ...
def quant_nvfp4(
    x: Tensor, global_scale: Maybe = None, *, layout: str = "linear", per_token: bool = False
) -> tuple[Tensor, ...]:
    """Return packed e2m1 codes for `x` [..., M, K], and an e4m3 scale for each 16.

    s = e4m3(G · (amax · (1/6))) and code = e2m1(x · (1 / (s · (1/G)))). `global_scale` G is fp32,
    one number or one for each matrix, and 1 by default. With `per_token`, each row has its own
    G = 1/t, and t = amax / (448 · 6) [..., M] is returned too. `layout` is as in `quant_mx`.
    """
    arguments.check_rank("x", x, 2, DTYPES)
    arguments.check_global_scale("global_scale", global_scale, "x", x)
    arguments.check_choice("layout", layout, BYTE_LAYOUTS)
    arguments.check_flag("per_token", per_token)
    arguments.check_width(x.shape[-1], "nvfp4")
    if not per_token:
        return tuple(_quantise(x, global_scale, "nvfp4", layout))
    if global_scale is not None:
        raise ValueError("global_scale must be None with per_token, which finds one for each row")
    return tuple(_quantise_per_token(x, layout))


def nvfp4_global_scale(x: Tensor) -> Tensor:
    """Return 448 · 6 / max|x| as an fp32 scalar on x's device, or 1 if x is all zeros."""
    arguments.check_rank("x", x, 1, DTYPES)
    scale: Tensor = _global_scale(x)
    return scale


def _allocate(x: Tensor, global_scale: Maybe, format: str, layout: str) -> tuple[Tensor, Tensor]:
    return storage.allocate(x, x.shape, format, layout)


def _run(x: Tensor, global_scale: Maybe, format: str, layout: str) -> tuple[Tensor, Tensor]:
    codes, scales = _allocate(x, global_scale, format, layout)
    g = storage.dense(global_scale)
    dispatch.quantise(x, g, as_bytes(codes), as_bytes(scales), format=format, layout=layout)
    return codes, scales


def _allocate_per_token(x: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    new = x.new_empty if x.shape[-1] else x.new_zeros  # no kernel runs over empty rows
    return *_allocate(x, None, "nvfp4", layout), new(x.shape[:-1], dtype=torch.float32)


def _run_per_token(x: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, token_scales = _allocate_per_token(x, layout)
    dispatch.quantise_per_token(x, codes, as_bytes(scales), token_scales, layout=layout)
    return codes, scales, token_scales


def _allocate_global_scale(x: Tensor) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


def _run_global_scale(x: Tensor) -> Tensor:
    scale = _allocate_global_scale(x)
    dispatch.global_scale(x, scale.new_empty(MOST_PARTIALS), scale)
    return scale


_quantise = launch.register(
    "quantise(Tensor x, Tensor? global_scale, str format, str layout) -> (Tensor, Tensor)",
    _run, _allocate,
)  # fmt: skip
_quantise_per_token = launch.register(
    "quantise_per_token(Tensor x, str layout) -> (Tensor, Tensor, Tensor)",
    _run_per_token, _allocate_per_token,
)  # fmt: skip
_global_scale = launch.register(
    "nvfp4_global_scale(Tensor x) -> Tensor", _run_global_scale, _allocate_global_scale
)

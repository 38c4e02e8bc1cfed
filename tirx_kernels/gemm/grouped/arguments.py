"""The checks on a grouped or scaled product."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.grouped.problem import E4M3, FORMATS, SCALE_BLOCK, Format, depth_of
from tirx_kernels.launch import ceil_div

PLAIN = (torch.bfloat16, torch.float16)
RESULTS = (*PLAIN, torch.float32)
CODES, SCALES = (E4M3, torch.uint8), (torch.float32, torch.uint8, E4M3)
BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)  # PyTorch's names for what uint8 holds here


def as_stored(x: Any) -> Any:
    return x.view(torch.uint8) if isinstance(x, Tensor) and x.dtype in BYTES else x


def check_beside(
    name: str, value: Any, shapes: list[tuple[int, ...]], dtypes: tuple[torch.dtype, ...], a: Tensor
) -> None:
    """Check a tensor that may have any of `shapes`, where () stands for any of one element."""
    rank = value.dim() if isinstance(value, Tensor) else 0
    launch.check_tensor(name, value, rank, dtypes)
    # Not `in`, which torch.compile takes for false when a size is symbolic.
    if not any(value.shape == shape if shape else value.numel() == 1 for shape in shapes):
        fits = " or ".join(f"shape {shape}" if shape else "one element" for shape in shapes)
        raise ValueError(f"{name} must have {fits}, got shape {tuple(value.shape)}")
    if value.device != a.device:
        raise ValueError(f"{name} must be on {a.device} like a, got {value.device}")


def check_operands(a: Tensor, b: Tensor, ranks: tuple[int, int], scaled: bool) -> None:
    for name, x, rank in (("a", a, ranks[0]), ("b", b, ranks[1])):
        if not scaled and isinstance(x, Tensor) and x.dtype in CODES:
            raise TypeError(f"{name} is {x.dtype}, which needs a_scales and b_scales")
        launch.check_tensor(name, x, rank, CODES if scaled else PLAIN)
    if not scaled:
        launch.check_matching("b", b, "a", a)
    elif b.device != a.device:
        raise ValueError(f"b must be on {a.device} like a, got {b.device}")


def check_depths(a: Tensor, b: Tensor) -> None:
    if depth_of(a) != depth_of(b):
        raise ValueError(
            f"b must be stored [N, K] with K = {depth_of(a)} like a of shape {tuple(a.shape)}, "
            f"got shape {tuple(b.shape)}; pass a [K, N] matrix as b.mT"
        )


def _format(name: str, codes: Tensor, scales: Any) -> Format:
    if not isinstance(scales, Tensor):
        raise TypeError(f"{name}_scales must be a torch.Tensor, got {type(scales).__name__}")
    if (codes.dtype, scales.dtype) not in FORMATS:
        fits = [f"{s} for {format}" for (c, s), format in FORMATS.items() if c == codes.dtype]
        raise TypeError(
            f"beside {name} of {codes.dtype}, {name}_scales must be {' or '.join(fits)}, "
            f"got {scales.dtype}"
        )
    return FORMATS[codes.dtype, scales.dtype]


def check_scales(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> None:
    formats = _format("a", a, a_scales), _format("b", b, b_scales)
    if formats[1] == "fp8" and formats[0] != "fp8":
        raise TypeError(f"b may have fp32 scales only if a has, but a is in {formats[0]}")
    operands = ("a", a, a_scales), ("b", b, b_scales)
    for (name, codes, scales), format in zip(operands, formats, strict=True):
        *batch, rows, _ = codes.shape
        blocks = ceil_div(depth_of(codes), SCALE_BLOCK[format])
        shapes: list[tuple[int, ...]] = [(*batch, rows, blocks)]
        if format == "fp8":
            shapes += [(*batch, ceil_div(rows, 128), blocks), ()] if name == "b" else [()]
        check_beside(f"{name}_scales", scales, shapes, SCALES, a)


def check_depth_scales(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> None:
    for name, codes, scales in (("a", a, a_scales), ("b", b, b_scales)):
        launch.check_tensor(name, codes, 2, (E4M3,))
        shape = ceil_div(len(codes), SCALE_BLOCK["fp8"]), codes.shape[1]
        check_beside(f"{name}_scales", scales, [shape], (torch.float32,), a)


def result_dtype(
    shape: tuple[int, ...], a: Tensor, c: Tensor | None, out: Tensor | None,
    asked: torch.dtype | None, default: torch.dtype,
) -> torch.dtype:  # fmt: skip
    """Check `c`, `out` and `out_dtype`. Where `out` is given, its type is the result's."""
    if asked is not None and asked not in RESULTS:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, RESULTS))}, got {asked!r}")
    if c is not None:
        check_beside("c", c, [shape], RESULTS, a)
    if out is None:
        return asked or default
    check_beside("out", out, [shape], RESULTS if asked is None else (asked,), a)
    launch.check_writable("out", out, shape)
    return out.dtype

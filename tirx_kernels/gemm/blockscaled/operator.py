"""`gemm_blockscaled`: its checks, and its registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.dispatch import multiply
from tirx_kernels.gemm.blockscaled.operands import E4M3, format_of
from tirx_kernels.launch import ceil_div

CODES = (torch.uint8, torch.float4_e2m1fn_x2, E4M3)
UE8M0 = (torch.uint8, torch.float8_e8m0fnu)
OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def gemm_blockscaled(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    *,
    alpha: Tensor | float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Return `alpha * A @ B.T` for A [M, K] and B [N, K] in nvfp4, mxfp4 or mxfp8.

    The types tell the format. Codes are uint8 [rows, K/2] of e2m1 pairs, or e4m3 [rows, K]. Scales
    are e4m3 for each 16 elements (nvfp4), or uint8 powers of two for each 32; they are
    [rows, blocks], or flat in the 128x4 layout. mxfp4 and mxfp8 may meet in one product.

    `alpha` is a number or one fp32 on the device: for nvfp4, 1 / (the two global scales' product).
    Sums are kept in fp32, and the same inputs give the same bits. With `out`, the result goes
    there, in that tensor's type.
    """
    _check_operand("a", a, a_scales, a)
    _check_operand("b", b, b_scales, a)
    a_format, b_format = format_of(a, a_scales), format_of(b, b_scales)
    if a_format.block != b_format.block:
        raise TypeError(
            f"b and b_scales are {b_format.name}, which cannot meet a in {a_format.name}: "
            "both must be nvfp4, or each mxfp4 or mxfp8"
        )
    k = a.shape[1] * a_format.per_byte
    if b.shape[1] * b_format.per_byte != k:
        raise ValueError(
            f"b must have {k} elements a row like a, got {b.shape[1] * b_format.per_byte} "
            f"({b_format.name} of shape {tuple(b.shape)})"
        )
    factor = 1.0
    if isinstance(alpha, Tensor):
        launch.check_tensor("alpha", alpha, alpha.dim(), (torch.float32,))
        _check_device("alpha", alpha, a)
        if alpha.numel() != 1:
            raise ValueError(f"alpha must have one element, got shape {tuple(alpha.shape)}")
    elif isinstance(alpha, int | float):
        factor, alpha = float(alpha), None
    elif alpha is not None:
        raise TypeError(f"alpha must be a number or a torch.Tensor, got {type(alpha).__name__}")
    operands = [x if x.dtype in (E4M3, torch.uint8) else x.view(torch.uint8)
                for x in (a, b, a_scales, b_scales)]  # fmt: skip
    if out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, OUT_DTYPES))}, got {out_dtype}")
    if out is None:
        product: Tensor = _product(*operands, alpha, factor, out_dtype)
        return product
    launch.check_tensor("out", out, 2, OUT_DTYPES)
    _check_device("out", out, a)
    launch.check_writable("out", out, (a.shape[0], b.shape[0]))
    _product_out(*operands, alpha, factor, out)
    return out


def _check_device(name: str, value: Tensor, a: Tensor) -> None:
    if value.device != a.device:
        raise ValueError(f"{name} must be on {a.device} like a, got {value.device}")


def _check_operand(name: str, codes: Tensor, scales: Tensor, a: Tensor) -> None:
    launch.check_tensor(name, codes, 2, CODES)
    rank = 1 if isinstance(scales, Tensor) and scales.dim() == 1 else 2
    dtypes = UE8M0 if codes.dtype == E4M3 else (E4M3, *UE8M0)
    launch.check_tensor(f"{name}_scales", scales, rank, dtypes)
    _check_device(name, codes, a)
    _check_device(f"{name}_scales", scales, a)
    format = format_of(codes, scales)
    rows, blocks = codes.shape[0], ceil_div(codes.shape[1] * format.per_byte, format.block)
    swizzled = ceil_div(rows, 128) * ceil_div(blocks, 4) * 512
    if scales.shape != ((rows, blocks) if rank == 2 else (swizzled,)):
        raise ValueError(
            f"{name}_scales must have shape {(rows, blocks)}, or {(swizzled,)} in the 128x4 "
            f"layout, for {format.name} codes of shape {tuple(codes.shape)}; got "
            f"{tuple(scales.shape)}. The scales' type tells nvfp4 (e4m3) from mxfp4 (uint8)"
        )


def _allocate(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, factor: float,
    out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


def _write(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, factor: float,
    out: Tensor,
) -> None:  # fmt: skip
    formats = format_of(a, a_scales), format_of(b, b_scales)
    stored = (x.view(torch.uint8) if x.dtype == E4M3 else x for x in (a, b, a_scales, b_scales))
    multiply(*stored, alpha, out, formats=formats, factor=factor)


def _run(*arguments: Any) -> Tensor:
    a, b, a_scales, b_scales, alpha, factor, _ = arguments
    d = _allocate(*arguments)
    _write(a, b, a_scales, b_scales, alpha, factor, d)
    return d


def _run_out(*arguments: Any) -> None:
    *inputs, out = arguments
    homes = [x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)]
    if out.untyped_storage().data_ptr() in homes:
        out.copy_(_run(*inputs, out.dtype))  # one block's output may be another's input
    else:
        _write(*arguments)


_INPUTS = "Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? alpha, float factor"
_product = launch.register(
    f"gemm_blockscaled({_INPUTS}, ScalarType out_dtype) -> Tensor", _run, _allocate
)
_product_out = launch.register(
    f"gemm_blockscaled_out({_INPUTS}, Tensor(a!) out) -> ()", _run_out, lambda *arguments: None
)

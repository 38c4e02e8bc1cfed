"""The grouped and scaled products in plain PyTorch. Codes may come in any floating-point type."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels.gemm.grouped.problem import ALIGNMENT
from tirx_kernels.launch import ceil_div
from tirx_kernels.quant import reference as quant


def values_of(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantise [..., rows, K]. The shapes tell how many values share a scale."""
    if scales is None:
        return codes
    packed = codes.dtype == torch.uint8
    values = (quant.decode_e2m1(codes) if packed else codes).to(dtype)
    run = 32 if scales.dtype == torch.uint8 else 16 if packed else 128
    steps = (quant.decode_ue8m0(scales) if run == 32 else scales).to(dtype)
    if steps.numel() == 1:
        return values * steps.reshape(())
    rows, depth = values.shape[-2:]
    steps = steps if steps.shape[-2] == rows else steps.repeat_interleave(128, -2)[..., :rows, :]
    return values * steps.repeat_interleave(run, -1)[..., :depth]


def _precision(*tensors: Tensor | None) -> torch.dtype:
    wide = any(x is not None and x.dtype == torch.float64 for x in tensors)
    return torch.float64 if wide else torch.float32


def gemm_fp8(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, c: Tensor | None = None, **_: Any
) -> Tensor:
    """Also for batches."""
    dtype = _precision(a, a_scales)
    product = values_of(a, a_scales, dtype) @ values_of(b, b_scales, dtype).mT
    return product if c is None else c + product


def spans(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    starts = [ceil_div(stop, ALIGNMENT) * ALIGNMENT for stop in (0, *stops)]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=False)]


def grouped_gemm(
    a: Tensor, b: Tensor, *, ids: Tensor | None = None, ends: Tensor | None = None,
    masked_m: Tensor | None = None, k_ends: Tensor | None = None,
    a_scales: Any = None, b_scales: Any = None,
    c: Tensor | None = None, alpha: Tensor | None = None, **_: Any,
) -> Tensor:  # fmt: skip
    """Rows outside every group give zeros here."""
    dtype = _precision(a, a_scales, alpha)
    if k_ends is not None:
        a, b = a.T, b.T
        a_scales, b_scales = (x if x is None else x.T for x in (a_scales, b_scales))
    a, b = values_of(a, a_scales, dtype), values_of(b, b_scales, dtype)
    pieces: list[tuple[Any, Tensor]]  # where in the result, and what
    if k_ends is not None:
        shape = (len(k_ends), len(a), len(b))
        pieces = [(g, a[:, span] @ b[:, span].T) for g, span in enumerate(spans(k_ends))]
    else:
        shape = (*a.shape[:-1], b.shape[1])  # type: ignore[assignment]
        places: list[Any]
        if masked_m is not None:
            places = [(g, slice(count)) for g, count in enumerate(masked_m.tolist())]
        else:
            places = [ids == g for g in range(len(b))] if ends is None else spans(ends)
        pieces = [(place, a[place] @ b[g].T) for g, place in enumerate(places)]
    result = a.new_zeros(shape)
    for g, (place, product) in enumerate(pieces):
        scaled = product if alpha is None else product * alpha.flatten().expand(len(pieces))[g]
        result[place] = scaled if c is None else c[place] + scaled
    return result

"""`gemm_fp8`, `bmm_fp8` and `grouped_gemm`: three signatures of one registered operator."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.grouped import arguments
from tirx_kernels.gemm.grouped.problem import Grouping
from tirx_kernels.gemm.grouped.product import product, result_shape

INDEX = (torch.int32,)


def gemm_fp8(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *, c: Tensor | None = None,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return `c + a @ b.T` for e4m3 `a` [M, K] and `b` [N, K], scaled in blocks of 128 along K.

    `a_scales` is fp32 [M, ⌈K/128⌉], and `b_scales` [⌈N/128⌉, ⌈K/128⌉] or [N, ⌈K/128⌉], as
    `quant_fp8_block` returns them; either may be one scale for its whole tensor. `b` may instead be
    mxfp4, with linear scales. Sums are moved to fp32 every 128 of K. The result is bf16 unless
    `out_dtype` or `out` says otherwise, and `c` may be `out`.
    """
    return _scaled(2, a, b, a_scales, b_scales, c, out_dtype, out)


def bmm_fp8(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *, c: Tensor | None = None,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return `gemm_fp8` of each pair of matrices in `a` [B, M, K] and `b` [B, N, K].

    Scales have a leading B too, unless there is one for a whole tensor. Any strides work, so an
    einsum is a call on permuted views, `out` included.
    """
    return _scaled(3, a, b, a_scales, b_scales, c, out_dtype, out)


def _scaled(rank: int, *args: Any) -> Tensor:
    a, b, a_scales, b_scales = map(arguments.as_stored, args[:4])
    c, out_dtype, out = args[4:]
    arguments.check_operands(a, b, (rank, rank), scaled=True)
    if a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"b must have the batch of a {tuple(a.shape)}, got shape {tuple(b.shape)}")
    arguments.check_depths(a, b)
    arguments.check_scales(a, b, a_scales, b_scales)
    shape = result_shape("batch", a, b, None)
    dtype = arguments.result_dtype(shape, a, c, out, out_dtype, torch.bfloat16)
    return product(a, b, a_scales, b_scales, c, None, None, "batch", dtype, out)


def grouped_gemm(
    a: Tensor, b: Tensor, *, ids: Tensor | None = None, ends: Tensor | None = None,
    masked_m: Tensor | None = None, k_ends: Tensor | None = None,
    a_scales: Tensor | None = None, b_scales: Tensor | None = None,
    c: Tensor | None = None, alpha: Tensor | None = None,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Multiply each group of rows by its own matrix, in one launch that reads the groups' sizes.

    One of four int32 tensors says where the groups lie:

    - `ends` [G], for `a` [M, K] and `b` [G, N, K]: group g's rows end at `ends[g]`, and start at
      `ends[g - 1]` rounded up to 128. They give `a[rows] @ b[g].T` in a result [M, N].
    - `ids` [M]: the same, but each row names its group, and -1 marks padding.
    - `masked_m` [G], for `a` [G, M, K]: the first `masked_m[g]` rows count, in a result [G, M, N].
    - `k_ends` [G], like `ends`, for `a` [R, M] and `b` [R, N]: the result [G, M, N], fp32 by
      default, holds `a[rows].T @ b[rows]`. This is the gradient of the other forms' `b`.

    Rows outside every group may hold anything, and so may their results. Operands are bf16 or
    fp16, and then have gradients; or they bring scales: as in `gemm_fp8`, or linear ones of mxfp8,
    mxfp4 or nvfp4. The product is multiplied by fp32 `alpha`, one or [G], and added to `c`.
    """
    a, b, a_scales, b_scales = map(arguments.as_stored, (a, b, a_scales, b_scales))
    grouping, name, bounds = _grouping(ids, ends, masked_m, k_ends)
    scaled = a_scales is not None or b_scales is not None
    ranks = {"masked": (3, 3), "depth": (2, 2)}.get(grouping, (2, 3))
    arguments.check_operands(a, b, ranks, scaled)
    launch.check_tensor(name, bounds, 1, INDEX)
    groups = bounds.shape[0] if grouping == "depth" else b.shape[0]
    arguments.check_beside(name, bounds, [(a.shape[0] if name == "ids" else groups,)], INDEX, a)
    if grouping in ("masked", "depth") and a.shape[0] != b.shape[0]:
        raise ValueError(
            f"with {name}, b's first axis must be like that of a {tuple(a.shape)}, "
            f"got shape {tuple(b.shape)}"
        )
    if grouping != "depth":
        arguments.check_depths(a, b)
    if scaled:
        check = arguments.check_depth_scales if grouping == "depth" else arguments.check_scales
        check(a, b, a_scales, b_scales)
    if alpha is not None:
        arguments.check_beside("alpha", alpha, [(groups,), ()], (torch.float32,), a)
    default = torch.float32 if grouping == "depth" else torch.bfloat16 if scaled else a.dtype
    dtype = arguments.result_dtype(
        result_shape(grouping, a, b, bounds), a, c, out, out_dtype, default
    )
    return product(a, b, a_scales, b_scales, c, alpha, bounds.contiguous(), grouping, dtype, out)


def _grouping(*given: Tensor | None) -> tuple[Grouping, str, Tensor]:
    forms: dict[str, Grouping] = {
        "ids": "ids",
        "ends": "ends",
        "masked_m": "masked",
        "k_ends": "depth",
    }
    named = [(forms[name], name, x) for name, x in zip(forms, given, strict=True) if x is not None]
    if len(named) != 1:
        got = " and ".join(name for _, name, _ in named) or "none"
        raise ValueError(f"pass exactly one of ids, ends, masked_m and k_ends; got {got}")
    return named[0]

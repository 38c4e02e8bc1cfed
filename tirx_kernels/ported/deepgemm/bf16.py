"""DeepGEMM's products of bf16 operands."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm import gemm, grouped_gemm
from tirx_kernels.ported.deepgemm import layouts


def _transposed(name: str, x: Tensor, rank: int = 2) -> Tensor:
    launch.check_tensor(name, x, rank, (torch.bfloat16,))
    return x.mT


def bf16_gemm_nt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk",
    alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a @ b.T`, for `a` [M, K] and `b` [N, K]."""
    for name, x in (("a", a), ("b", b)):
        launch.check_tensor(name, x, 2, (torch.bfloat16,))
    layouts.check_result(d, 2, alpha)
    if c is None and d.dtype == a.dtype:
        gemm(a, b.T, out=d)
    else:  # `gemm` neither adds nor widens, but a single group does both
        ends = a.new_full((1,), len(a), dtype=torch.int32)
        grouped_gemm(a, b[None], ends=ends, c=c, out=d)


def bf16_gemm_nn(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk",
    alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a @ b`"""
    bf16_gemm_nt(a, _transposed("b", b), d, c, alpha=alpha)


def bf16_gemm_tn(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn",
    alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a.T @ b`"""
    bf16_gemm_nt(_transposed("a", a), _transposed("b", b), d, c, alpha=alpha)


def bf16_gemm_tt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn",
    alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a.T @ b.T`"""
    bf16_gemm_nt(_transposed("a", a), b, d, c, alpha=alpha)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor, b: Tensor, d: Tensor, grouped_layout: Tensor, compiled_dims: str = "nk",
    use_psum_layout: bool = False, ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:  # fmt: skip
    """`a` [M, K] and `b` [G, N, K]; the layout holds each row's group, or each group's end."""
    layouts.check_result(d, 2)
    groups = layouts.row_groups(grouped_layout, use_psum_layout, ensure_zero_padding)
    grouped_gemm(a, b, **groups, out=d)


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor, b: Tensor, d: Tensor, grouped_layout: Tensor, compiled_dims: str = "nk",
    use_psum_layout: bool = False, ensure_zero_padding: bool = True,
) -> None:  # fmt: skip
    """The same for `b` [G, K, N]."""
    m_grouped_bf16_gemm_nt_contiguous(
        a, _transposed("b", b, 3), d, grouped_layout, compiled_dims, use_psum_layout,
        ensure_zero_padding,
    )  # fmt: skip


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """`a` [G, M, K] and `b` [G, N, K]; the first `masked_m[g]` rows of group g count."""
    layouts.check_result(d, 3)
    grouped_gemm(a, b, masked_m=masked_m, out=d)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor, b: Tensor, d: Tensor, ks_cpu: Sequence[int] | None, grouped_layout: Tensor,
    c: Tensor | None = None, compiled_dims: str = "mn", use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """`d[g] = c[g] + a[rows].T @ b[rows]`; the layout holds each group's size, or its end."""
    layouts.check_result(d, 3)
    grouped_gemm(a, b, k_ends=layouts.k_ends(grouped_layout, ks_cpu, use_psum_layout), c=c, out=d)

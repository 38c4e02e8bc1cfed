"""DeepGEMM's grouped products of quantised operands."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm import grouped_gemm
from tirx_kernels.ported.deepgemm import layouts
from tirx_kernels.ported.deepgemm.layouts import Pair, Recipe


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair, b: Pair, d: Tensor, grouped_layout: Tensor, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False, use_psum_layout: bool = False,
    ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None,
) -> None:  # fmt: skip
    """`a` [M, K] and `b` [G, N, K]; the layout holds each row's group, or each group's end."""
    layouts.check_result(d, 2)
    groups = layouts.row_groups(grouped_layout, use_psum_layout, ensure_zero_padding)
    grouped_gemm(**layouts.operands(a, b, (2, 3), recipe, recipe_a, recipe_b), **groups, out=d)


def m_grouped_fp8_fp4_gemm_nn_contiguous(
    a: Pair, b: Pair, d: Tensor, grouped_layout: Tensor, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False, use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:  # fmt: skip
    """The same for `b` [G, K, N]."""
    m_grouped_fp8_fp4_gemm_nt_contiguous(
        a, layouts.transposed("b", b, 3), d, grouped_layout, recipe, recipe_a, recipe_b,
        use_psum_layout=use_psum_layout, ensure_zero_padding=ensure_zero_padding,
    )  # fmt: skip


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair, b: Pair, d: Tensor, masked_m: Tensor, expected_m: int, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`a` [G, M, K] and `b` [G, N, K]; the first `masked_m[g]` rows of group g count."""
    layouts.check_result(d, 3)
    operands = layouts.operands(a, b, (3, 3), recipe, recipe_a, recipe_b)
    grouped_gemm(**operands, masked_m=masked_m, out=d)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair, b: Pair, d: Tensor, ks_cpu: Sequence[int] | None, grouped_layout: Tensor,
    c: Tensor | None = None, recipe: Sequence[int] = (1, 1, 128), compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """`d[g] = c[g] + a[rows].T @ b[rows]`; the layout holds each group's size, or its end."""
    if tuple(recipe) != (1, 1, 128):
        raise ValueError(f"recipe must be (1, 1, 128) for groups along K, got {recipe}")
    layouts.check_pair("a", a, 2)
    layouts.check_pair("b", b, 2)
    layouts.check_result(d, 3)
    k_ends = layouts.k_ends(grouped_layout, ks_cpu, use_psum_layout)
    grouped_gemm(a[0], b[0], k_ends=k_ends, a_scales=a[1], b_scales=b[1], c=c, out=d)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair, b: Pair, d: Tensor, ks_cpu: Sequence[int], grouped_layout: Tensor,
    c: Tensor | None = None, recipe: Sequence[int] = (1, 1, 128), compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """The same for flat codes, one [M or N, k] matrix after another, with scales [M or N, ΣK/128].

    The codes are first copied side by side.
    """
    if use_psum_layout:
        raise ValueError("use_psum_layout is not supported here; the _tn_ form has it")
    if not ks_cpu:
        raise ValueError(f"ks_cpu must list the size of every group, got {ks_cpu}")
    layouts.check_result(d, 3)
    a, b = _side_by_side("a", a, d.shape[1], ks_cpu), _side_by_side("b", b, d.shape[2], ks_cpu)
    k_grouped_fp8_gemm_tn_contiguous(a, b, d, ks_cpu, grouped_layout, c, recipe)


def _side_by_side(name: str, pair: Pair, rows: int, sizes: Sequence[int]) -> Pair:
    layouts.check_pair(name, pair, None)
    codes, scales = pair
    launch.check_tensor(f"{name}'s scales", scales, 2, (torch.float32,))
    if codes.numel() != rows * sum(sizes):
        raise ValueError(
            f"{name} must have {rows} x {sum(sizes)} codes to match d and ks_cpu, "
            f"got shape {tuple(codes.shape)}"
        )
    flat = codes.flatten().view(torch.uint8).split([rows * size for size in sizes])
    matrices = [piece.view(rows, size) for piece, size in zip(flat, sizes, strict=True)]
    return torch.cat(matrices, 1).view(codes.dtype).T, scales.T

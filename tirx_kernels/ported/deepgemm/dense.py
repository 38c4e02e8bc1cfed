"""DeepGEMM's dense and batched products of quantised operands."""

from torch import Tensor

from tirx_kernels.gemm import bmm_fp8, gemm_fp8
from tirx_kernels.ported.deepgemm import layouts
from tirx_kernels.ported.deepgemm.layouts import Pair, Recipe, transposed

# The permutations that make a [B, M, K], b [B, N, K] and d [B, M, N] of an expression's tensors.
EINSUMS = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}


def fp8_fp4_gemm_nt(
    a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False, alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a @ b.T`, for `a` [M, K] and `b` [N, K]."""
    layouts.check_result(d, 2, alpha)
    gemm_fp8(**layouts.operands(a, b, (2, 2), recipe, recipe_a, recipe_b), c=c, out=d)


def fp8_fp4_gemm_nn(
    a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False, alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a @ b`"""
    b = transposed("b", b)
    fp8_fp4_gemm_nt(a, b, d, c, recipe, recipe_a, recipe_b, alpha=alpha)


def fp8_fp4_gemm_tn(
    a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False, alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a.T @ b`"""
    a, b = transposed("a", a), transposed("b", b)
    fp8_fp4_gemm_nt(a, b, d, c, recipe, recipe_a, recipe_b, alpha=alpha)


def fp8_fp4_gemm_tt(
    a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = None,
    recipe_a: Recipe = None, recipe_b: Recipe = None, compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False, alpha: float | None = None,
) -> None:  # fmt: skip
    """`d = c + a.T @ b.T`"""
    a = transposed("a", a)
    fp8_fp4_gemm_nt(a, b, d, c, recipe, recipe_a, recipe_b, alpha=alpha)


def fp8_einsum(
    expr: str, a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = (1, 128, 128)
) -> None:
    """`d = c + einsum(expr, a, b)`. Scales have their codes' axes, in the same order."""
    if expr not in EINSUMS:
        raise ValueError(f"expr must be {' or '.join(map(repr, EINSUMS))}, got {expr!r}")
    if isinstance(d, tuple | list):
        raise ValueError("a quantised d, as (codes, scales), is not supported; pass bf16 or fp32")
    layouts.check_pair("a", a, 3)
    layouts.check_pair("b", b, 3)
    layouts.check_result(d, 3)
    if c is not None and (not isinstance(c, Tensor) or c.shape != d.shape):
        got = tuple(c.shape) if isinstance(c, Tensor) else type(c).__name__
        raise ValueError(f"c must be a tensor of shape {tuple(d.shape)} like d, got {got}")
    a_axes, b_axes, d_axes = EINSUMS[expr]
    a, b = [x.permute(a_axes) for x in a], [x.permute(b_axes) for x in b]
    c = None if c is None else c.permute(d_axes)
    bmm_fp8(**layouts.operands(a, b, (3, 3), recipe, None, None), c=c, out=d.permute(d_axes))

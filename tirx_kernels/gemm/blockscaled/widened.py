"""Many rows on both sides: decode each operand once, into bf16, and multiply those.

A kernel that decodes its own tiles decodes every element again for each tile that uses it, 16 or
32 times at 4096³. Past some size, one trip through memory costs less.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled import widen_nvfp4
from tirx_kernels.gemm.blockscaled.operands import NVFP4, Format, Problem
from tirx_kernels.gemm.blockscaled.tilings import Plan, in_vectors
from tirx_kernels.gemm.grouped.dispatch import multiply
from tirx_kernels.quant import dispatch as quant


@triton.jit(do_not_specialize_on_alignment=["alpha"])
@no_type_check
def weigh(weight, alpha, factor):
    tl.store(weight, factor if alpha is None else factor * tl.load(alpha))


def _widen(codes: Tensor, scales: Tensor, format: Format) -> Tensor:
    """Exact: a code times its scale has at most six significant bits."""
    values = codes.new_empty((len(codes), codes.shape[1] * format.per_byte), dtype=torch.bfloat16)
    layout, scales = ("linear", scales) if scales.dim() == 2 else ("128x4", scales.contiguous())
    quant.dequantise(codes, scales, None, None, values, format=format.name, layout=layout)
    return values


def prepare(a: Tensor, b: Tensor, d: Tensor, problem: Problem, plan: Plan) -> launch.Launcher:
    fold = launch.triton_launcher(weigh, (1,), problem.alpha, num_warps=1)
    in_words = problem.a == NVFP4 and in_vectors(a) and in_vectors(b)
    near = max(*problem.a_scales[3:], *problem.b_scales[3:]) * problem.k < 2**31  # 32-bit offsets
    widen_both = widen_nvfp4.prepare(a, b, problem) if in_words and near else None

    def run(
        a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, d: Tensor
    ) -> None:
        if problem.alpha != 1:
            fold(weight := a.new_empty(1, dtype=torch.float32), alpha)
            alpha = weight
        if widen_both:
            x, y = (z.new_empty(len(z), problem.k, dtype=torch.bfloat16) for z in (a, b))
            widen_both(a, b, a_scales, b_scales, x, y)
        else:
            x, y = _widen(a, a_scales, problem.a), _widen(b, b_scales, problem.b)
        multiply(x, y, d, None, None, None, alpha, None, grouping="batch")

    return run

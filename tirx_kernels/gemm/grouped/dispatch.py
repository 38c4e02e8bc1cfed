"""From the tensors of a grouped or scaled product to its launches."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.grouped import tilings
from tirx_kernels.gemm.grouped.layouts import MAX_STRIDE, order_of, tma_reaches
from tirx_kernels.gemm.grouped.problem import Grouping, Problem


def _kernels(file: str) -> ModuleType:
    """Import a kernel, and with it its compiler, only when a call first needs it."""
    return importlib.import_module(f"tirx_kernels.gemm.grouped.{file}")


def _reach(x: Tensor) -> int:
    return sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def _suits_hopper(problem: Problem) -> bool:
    (m, n, k), (a, b, out, _, b_scales, c, alpha, _) = problem.sizes, problem
    if problem.formats == ("plain", "plain"):
        operands_fit = all(tma_reaches(x) or tma_reaches(x.mT) for x in (a, b))
    else:  # whatever their layout, a copy will mend it
        small = all(len(x) == 1 or x[0].numel() < MAX_STRIDE // 2 for x in (a, b))
        operands_fit = problem.formats == ("fp8", "fp8") and small
    return (
        operands_fit
        and tma_reaches(out)
        and (alpha is None or alpha.is_contiguous())
        and (c is None or (c.dtype == out.dtype and c.stride(2) == 1))
        and (m > tilings.SHORT or b_scales is not None)
        and k > 0
        and max(m, n, k) < MAX_STRIDE
        and all(_reach(x) < 2**31 for x in (b_scales, c) if x is not None)  # indexed in 32 bits
    )


def _on_hopper(problem: Problem, grouping: Grouping) -> launch.Launcher:
    """First copy those FP8 operands and scales that do not lie as the kernel needs them."""
    tensors: list[Any] = list(problem)
    copies: dict[int, Callable[[Tensor], Tensor]] = {}
    if problem.a_scales is not None:
        for index in (0, 1, 3, 4) if problem.b_rows_per_scale == 1 else (0, 1, 3):
            is_scales = index > 2
            stored = tensors[index].mT if is_scales else tensors[index]
            if not tma_reaches(stored):
                like, copies[index] = _kernels("relayout").prepare(stored)
                tensors[index] = like.mT if is_scales else like
    tile = tilings.hopper(problem, arch := launch.target(problem.a))
    run = _kernels("hopper").prepare(Problem(*tensors), grouping, tile, problem.a.device, arch.sms)
    return lambda *given: run(*(copies[i](x) if i in copies else x for i, x in enumerate(given)))


@launch.prepared
def multiply(*tensors: Any, grouping: Grouping) -> launch.Launcher:
    """The tensors are `Problem`'s, as the caller gave them. `out` overlaps none, or is `c`."""
    problem = Problem.of(grouping, *tensors)
    arch = launch.supported_target("a grouped or scaled product", "a", problem.a)
    if not (problem.out.numel() and len(problem.b)):
        return lambda *tensors: None
    if arch.capability == 90 and _suits_hopper(problem):
        return _on_hopper(problem, grouping)
    aligned = all(order_of(x) != "any" for x in problem[:2])
    tile = tilings.portable(problem, aligned, arch)
    portable: launch.Launcher = _kernels("portable").prepare(problem, grouping, tile)
    return portable

"""From codes and scales to the launches that multiply them."""

import importlib
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.operands import RUN, Format, Problem, scale_strides, span
from tirx_kernels.gemm.blockscaled.tilings import in_vectors, plan
from tirx_kernels.launch import ceil_div


def _prepare(file: str, *args: object) -> launch.Launcher:
    """Import a kernel, and with it its compiler, only when a call first needs it."""
    launcher: launch.Launcher = importlib.import_module(f"tirx_kernels.gemm.{file}").prepare(*args)
    return launcher


def _in_runs(scales: Tensor, format: Format) -> bool:
    """Whether one load can fetch the scales of a run."""
    row_stride = scales.stride(0) if scales.dim() == 2 else 0
    aligned = (scales.data_ptr() | row_stride) % (RUN // format.block) == 0
    return aligned and scales.stride(-1) == 1 and row_stride < 2**24


@launch.prepared
def multiply(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, d: Tensor,
    *, formats: tuple[Format, Format], factor: float,
) -> launch.Launcher:  # fmt: skip
    """Write the product, times `factor` and `alpha`, into `d`. Codes and scales are all uint8."""
    (m, n), k = d.shape, a.shape[1] * formats[0].per_byte
    if m == 0 or n == 0:
        return lambda *tensors: None
    arch = launch.supported_target("gemm_blockscaled", "a", a)
    blocks = ceil_div(k, formats[0].block)
    strides = scale_strides(a_scales, blocks), scale_strides(b_scales, blocks)
    problem = Problem(m, n, k, *formats, *strides, factor)
    vectors = in_vectors(a) and in_vectors(b)
    small = max(map(span, (a, b, a_scales, b_scales, d))) < 2**31  # for offsets of 32 bits
    streams = vectors and small and all(map(_in_runs, (a_scales, b_scales), formats))
    chosen = plan(problem, streams, vectors and in_vectors(d), arch)
    if chosen.splits == 1:
        return _prepare(f"blockscaled.{chosen.kernel}", a, b, d, problem, chosen)

    shape = m, chosen.splits * ceil_div(n, chosen.tiling.n) * chosen.tiling.n
    like = torch.empty(shape, dtype=torch.float32, device="meta")
    first = _prepare(f"blockscaled.{chosen.kernel}", a, b, like, problem, chosen)
    second = _prepare("split_k", like, d, chosen.splits)

    def in_two_launches(*tensors: Any) -> None:
        *inputs, d = tensors
        partials = d.new_empty(shape, dtype=torch.float32)
        first(*inputs, partials)
        second(partials, d)

    return in_two_launches

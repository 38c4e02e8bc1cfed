"""From tensors to launches. Each kernel takes its inputs, then its outputs."""

import importlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from tirx_kernels import launch


def _kernel(file: str) -> launch.Launcher:
    """Import a kernel, and with it Triton, only when a call first needs it."""

    def prepare(*tensors: Tensor | None, **options: Hashable) -> launch.Launcher:
        assert tensors[0] is not None
        launch.supported_target(file, "x", tensors[0])
        module = importlib.import_module(f"tirx_kernels.norm.kernels.{file}")
        launcher: launch.Launcher = module.prepare(*tensors, **options)
        return launcher

    return launch.prepared(prepare)


rmsnorm = _kernel("rmsnorm")
rmsnorm_quant = _kernel("rmsnorm_quant")
layernorm = _kernel("layernorm")
norm_gradient = _kernel("norm_gradient")
act_and_mul = _kernel("act_and_mul")
act_and_mul_quant = _kernel("act_and_mul_quant")
softmax = _kernel("softmax")


def dense_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def destination(out: Tensor, inputs: Sequence[Tensor | None]) -> Tensor:
    """`out`, or a temporary if one program's output might be another's input.

    Writing an input in place is safe: a program reads each of its elements before it writes it.
    """
    home = out.untyped_storage().data_ptr()
    for x in inputs:
        if x is not None and x is not out and x.untyped_storage().data_ptr() == home:
            if _placement(x) != _placement(out):
                return dense_like(out)
    return out


def deliver(result: Tensor, out: Tensor) -> None:
    """Finish what `destination` began."""
    if result is not out:
        out.copy_(result)


def _placement(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.stride()

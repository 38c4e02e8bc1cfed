"""From tensors to launches. Each kernel takes its inputs, then its outputs."""

import importlib
from collections.abc import Hashable

from torch import Tensor

from tirx_kernels import launch


def _kernel(file: str, function: str = "prepare") -> launch.Launcher:
    """Import a kernel, and with it Triton, only when a call first needs it."""

    def prepare(*tensors: Tensor | None, **options: Hashable) -> launch.Launcher:
        module = importlib.import_module(f"tirx_kernels.moe.kernels.{file}")
        launcher: launch.Launcher = getattr(module, function)(*tensors, **options)
        return launcher

    return launch.prepared(prepare)


route = _kernel("route")
route_gradient = _kernel("route", "prepare_gradient")
plan = _kernel("plan")
permute = _kernel("permute", "prepare_permute")
combine = _kernel("permute", "prepare_combine")
weights_gradient = _kernel("permute", "prepare_gradient")
experts = _kernel("experts")
narrow_expert = _kernel("narrow_expert")

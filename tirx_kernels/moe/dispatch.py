"""From tensors to launches. Each kernel takes its inputs, then its outputs."""

import importlib
from collections.abc import Hashable

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe import tilings


def _prepare(file: str, function: str, *args: object, **options: Hashable) -> launch.Launcher:
    """Import a kernel, and with it its compiler, only when a call first needs it."""
    module = importlib.import_module(f"tirx_kernels.moe.kernels.{file}")
    launcher: launch.Launcher = getattr(module, function)(*args, **options)
    return launcher


def _kernel(file: str, function: str = "prepare") -> launch.Launcher:
    return launch.prepared(lambda *args, **options: _prepare(file, function, *args, **options))


route = _kernel("route")
route_gradient = _kernel("route", "prepare_gradient")
plan = _kernel("plan")
permute = _kernel("permute", "prepare_permute")
combine = _kernel("permute", "prepare_combine")
weights_gradient = _kernel("permute", "prepare_gradient")
experts = _kernel("experts")
narrow_expert = _kernel("narrow_expert")


@launch.prepared
def gather_swiglu(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, y: Tensor, *, gating: str
) -> launch.Launcher:
    """`experts` in 16 bits, for a plan aligned to 128."""
    if tilings.suits_hopper(x, w, y, launch.target(x)):
        return _prepare("hopper", "prepare", x, w, tokens, ends, y, gating=gating)
    return lambda x, w, *others: experts(
        x, w, None, *others, None, None, gating=gating, rows=tilings.ALIGN
    )

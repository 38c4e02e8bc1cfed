"""From tensors to launches. Each kernel takes its inputs, then its outputs."""

import importlib
from collections.abc import Hashable

from torch import Tensor

from tirx_kernels import launch


def _kernel(file: str, function: str = "prepare") -> launch.Launcher:
    """Import a kernel, and with it Triton, only when a call first needs it."""

    def prepare(*tensors: Tensor | None, **options: Hashable) -> launch.Launcher:
        assert tensors[0] is not None
        launch.supported_target("quant", "its input", tensors[0])
        module = importlib.import_module(f"tirx_kernels.quant.kernels.{file}")
        launcher: launch.Launcher = getattr(module, function)(*tensors, **options)
        return launcher

    return launch.prepared(prepare)


quantise = _kernel("quantise")
quantise_per_token = _kernel("quantise", "prepare_per_token")
dequantise = _kernel("dequantise")
global_scale = _kernel("global_scale")
swizzle = _kernel("swizzle")

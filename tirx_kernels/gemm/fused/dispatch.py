"""From the tensors of a fused product to its launches.

Operands, and results like them, are batches of matrices here. Results and the small tensors are
contiguous. A tensor that a call lacks is None.
"""

import importlib
from typing import Any, NamedTuple

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.fused import tilings
from tirx_kernels.launch import ceil_div


class EpilogueTensors(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor | None
    p: Tensor | None
    alpha: Tensor | None
    x: Tensor | None
    y: Tensor | None
    y_scales: Tensor | None
    dp: Tensor | None  # a kernel gets one part of it for each column of tiles
    amax: Tensor | None  # the bits of an fp32, zero to start with


class DgluTensors(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor
    ends: Tensor
    p: Tensor | None
    alpha: Tensor | None
    beta: Tensor | None
    d: Tensor
    dp: Tensor  # as above


def _prepare(file: str, *args: object) -> launch.Launcher:
    """Import a kernel, and with it its compiler, only when a call first needs it."""
    launcher: launch.Launcher = importlib.import_module(f"tirx_kernels.gemm.{file}").prepare(*args)
    return launcher


def _nothing(*tensors: Any) -> None:
    return None


def _adding_dp(
    run: launch.Launcher, place: int, dp: Tensor, count: int, new: Any
) -> launch.Launcher:
    """`run` with `count` parts as its argument number `place`, and then their sum."""
    add, shape = _prepare("sum_parts", count, dp), (count, *dp.shape)

    def in_two_launches(*tensors: Any) -> None:
        parts = new(tensors[place], shape)
        run(*tensors[:place], parts, *tensors[place + 1 :])
        add(parts, tensors[place])

    return in_two_launches


@launch.prepared
def epilogue(*tensors: Any, kind: str, factor: float) -> launch.Launcher:
    t = EpilogueTensors(*tensors)
    arch = launch.supported_target("gemm_epilogue", "a", t.a)
    moved = [x for x in (t.c, t.x, t.y) if x is not None]
    whole_blocks = t.y is None or t.y_scales is None or t.y.shape[2] % tilings.MX_BLOCK == 0
    shares_ring = t.c is None or t.c.dtype == t.a.dtype
    if not moved[0].numel():
        tile, run = tilings.PORTABLE, _nothing
    elif tilings.suits_hopper(t.a, t.b, moved, arch) and whole_blocks and shares_ring:
        tile = tilings.HOPPER
        run = _prepare("fused.epilogue_hopper", t, kind, factor, tile)
    else:
        tile = tilings.portable(t.a, t.b, arch)
        run = _prepare("fused.epilogue_portable", t, kind, factor, tile)
    if t.dp is None:
        return run
    parts = ceil_div(t.b.shape[1], tile.n)
    return _adding_dp(run, t._fields.index("dp"), t.dp, parts, Tensor.new_empty)


@launch.prepared
def dglu(*tensors: Any, gating: tuple[float, ...]) -> launch.Launcher:
    t = DgluTensors(*tensors)
    arch = launch.supported_target("grouped_dglu", "a", t.a)
    if not (t.d.numel() and len(t.b)):
        tile, run = tilings.PORTABLE, _nothing
    elif tilings.suits_hopper(t.a, t.b, [t.c, t.d], arch) and t.c.dtype == t.a.dtype:
        tile = tilings.HOPPER
        run = _prepare("fused.dglu_hopper", t, gating, tile)
    else:
        tile = tilings.portable(t.a, t.b, arch, tilings.PORTABLE_NARROW)
        run = _prepare("fused.dglu_portable", t, gating, tile)
    parts = ceil_div(t.b.shape[1], tile.n)  # zeros, since tiles outside the groups write none
    return _adding_dp(run, t._fields.index("dp"), t.dp, parts, Tensor.new_zeros)


@launch.prepared
def columns(d: Tensor, ends: Tensor, sums: Tensor | None, peaks: Tensor | None) -> launch.Launcher:
    return _prepare("fused.columns", d, ends) if d.shape[1] and len(ends) else _nothing


@launch.prepared
def rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, *results: Tensor) -> launch.Launcher:
    arch = launch.supported_target("proj_rope_mxfp8", "x", x)
    if not results[0].numel():
        return _nothing
    if tilings.suits_hopper(x, w, [], arch) and not (cos.data_ptr() | sin.data_ptr()) % 16:
        return _prepare("fused.rope_hopper", x, w, cos, tilings.HOPPER_HEAD)
    return _prepare("fused.rope_portable", x, w, tilings.portable(x, w, arch))

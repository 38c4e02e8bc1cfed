"""From tensors to launches. A kernel, and with it its compiler, is imported when first needed."""

import importlib
from collections.abc import Hashable

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.dispatch import order_of
from tirx_kernels.gemm.tilings import plan


def _prepare(file: str, function: str, *args: object, **options: Hashable) -> launch.Launcher:
    module = importlib.import_module(f"tirx_kernels.comm.kernels.{file}")
    launcher: launch.Launcher = getattr(module, function)(*args, **options)
    return launcher


def _kernel(file: str, function: str) -> launch.Launcher:
    return launch.prepared(lambda *args, **options: _prepare(file, function, *args, **options))


put = _kernel("rows", "prepare_put")
add_up = _kernel("rows", "prepare_add_up")
signal = _kernel("flags", "prepare_signal")
wait = _kernel("flags", "prepare_wait")
activate = _kernel("activation", "prepare")
multiply_and_activate = _kernel("activation_hopper", "prepare")


def gathered(x: Tensor, order: Tensor) -> Tensor:
    """`x[order]`, with zeros for -1."""
    rows = x.new_empty((len(order), x.shape[1]))
    put(x, order, rows, None, first=0)
    return rows


@launch.prepared
def gated_multiply(
    a: Tensor, own: Tensor, b: Tensor, c: Tensor, flags: Tensor, late: Tensor, *,
    first: int, spare: int, nanoseconds: int,
) -> launch.Launcher:  # fmt: skip
    """`c = a @ b`, from row `first` on and round, as `a` arrives. It leaves `spare` SMs free.

    `own` is this rank's rows of `a`, from `first` on. Tiles that hold no others read them where
    they lie, if the kernel can. The rest are first put into `a`, as a peer's are.
    """
    (m, k), n, arch = a.shape, b.shape[1], launch.target(a)
    if not c.numel():
        return lambda *tensors: None
    orders = order_of(a), order_of(b), order_of(c)
    chosen = plan(m, n, k, a.itemsize, orders, arch, may_split=False)
    blocks = min(max(arch.sms - spare, 1), chosen.tiling.tiles(m, n))
    start, stop = _whole_tiles(first, first + len(own), m, chosen.tiling.m)
    if chosen.kernel != "hopper" or order_of(own) != "row" or start >= stop:
        start = stop = first
    multiply = _prepare(
        chosen.kernel, "prepare", a, b, c, orders, chosen, blocks, first, nanoseconds
    )
    edges = [(top, end) for top, end in ((first, start), (stop, first + len(own))) if top < end]

    def run(a: Tensor, own: Tensor, b: Tensor, c: Tensor, flags: Tensor, late: Tensor) -> None:
        for top, end in edges:
            put(own[top - first : end - first], None, a, flags, first=top)
        direct = [own[start - first : stop - first]] if start < stop else []
        multiply(a, b, c, flags, late, *direct)

    return run


def _whole_tiles(start: int, stop: int, rows: int, height: int) -> tuple[int, int]:
    """The part of a range of rows that is made of whole tiles. The last tile may be short."""
    return start + -start % height, stop if stop == rows else stop - stop % height

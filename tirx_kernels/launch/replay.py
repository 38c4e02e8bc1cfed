"""Keep the host's share of a call small: decide once for each kind of call, then only launch."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from tirx_kernels.launch.targets import target
from tirx_kernels.toolchain import launches

MAX_REMEMBERED = 4096
ALIGNMENT = 16  # the most that any kernel assumes of a pointer

Launcher = Callable[..., None]  # takes the tensors alone


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def even_blocks(tiles: int, sms: int) -> int:
    """The fewest persistent blocks that need no more waves than `sms` of them would.

    At full rate the card is bound by power, so an SM that would idle in the last wave is better
    left out of all.
    """
    return ceil_div(tiles, ceil_div(tiles, sms)) if tiles else 0


def prepared(prepare: Callable[..., Launcher]) -> Launcher:
    """Make `f(*tensors, **options)` of `prepare(*tensors, **options)(*tensors)`.

    It prepares once for equal options and tensors alike: in shape, strides, type, alignment and
    device. A tensor after the first may be None. A launcher must not keep the tensors.
    """
    ready: dict[object, Launcher] = {}

    @functools.wraps(prepare)
    def run(*tensors: Any, **options: Hashable) -> None:
        layouts = [
            x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT)
            for x in tensors
        ]
        key = (target(tensors[0]), tensors[0].get_device(), *layouts, *options.items())
        if (launcher := ready.get(key)) is None:
            if len(ready) >= MAX_REMEMBERED:
                ready.clear()
            launcher = ready[key] = prepare(*tensors, **options)
        launcher(*tensors)

    return run


def triton_launcher(
    kernel: Any, grid: tuple[int, ...], *scalars: object, **options: int
) -> Launcher:
    """`kernel[grid](*tensors, *scalars)`, for use under `prepared`.

    Triton spends 15 µs a call on finding the binary that suits the arguments. With tensors that
    are always alike, the first call's binary serves for all.
    """
    from tirx_kernels.toolchain import triton_cache  # imports Triton

    triton_cache.install()
    binary: Launcher | None = None

    def run(*tensors: Tensor | None) -> None:
        nonlocal binary
        if launches.intercepting():
            kernel[grid](*tensors, *scalars, **options)
        elif binary:
            binary(*tensors, *scalars)
        else:
            binary = kernel[grid](*tensors, *scalars, **options)[(*grid, 1, 1)[:3]]

    return run

"""y = act(gate) · up, and its gradients.

Each activation is gate · Φ(gate), with Φ rising from 0 to 1. Fusing it with the product moves
three tensors where two kernels would move five. The backward pass computes Φ again, which is
cheaper than reading it.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.norm import tilings
from tirx_kernels.norm.kernels.addressing import count_rows, launcher, load, sizes, store, tile

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / √(2π)
TANH_SLOPE = tl.constexpr(1.5957691216057308)  # 2 · √(2 / π)
TANH_CUBIC = tl.constexpr(0.044715)


@triton.jit
@no_type_check
def phi_and_slope(x, ACTIVATION: tl.constexpr):
    """Φ(x) and its derivative, which the compiler drops where nobody uses it."""
    if ACTIVATION == "silu":
        phi = tl.sigmoid(x)
        slope = phi * (1 - phi)
    elif ACTIVATION == "gelu":
        phi = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        slope = tl.exp(-0.5 * x * x) * NORMAL_PEAK
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        phi = tl.sigmoid(x * TANH_SLOPE * (1 + x * x * TANH_CUBIC))
        slope = phi * (1 - phi) * TANH_SLOPE * (1 + 3 * x * x * TANH_CUBIC)
    return phi, slope


@triton.jit
@no_type_check
def _own_tile(shape, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Programs run along the rows, so those under way together read neighbouring memory."""
    _, width = sizes(shape)
    pieces = tl.cdiv(width, BLOCK)
    rows, cols = tile(tl.program_id(0) // pieces, ROWS, BLOCK)
    return rows, tl.program_id(0) % pieces * BLOCK + cols


@triton.jit
@no_type_check
def load_both(gate, up, shape, rows, cols):
    """Without `up`, its values lie to the right of the gate's."""
    _, width = sizes(shape)
    g = load(gate, shape, rows, cols)
    u = load(gate, shape, rows, cols, skip=width) if up is None else load(up, shape, rows, cols)
    return g, u


@triton.jit
@no_type_check
def act_and_mul(
    gate, up, y, shape, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows, cols = _own_tile(shape, ROWS, BLOCK)
    g, u = load_both(gate, up, shape, rows, cols)
    phi, _ = phi_and_slope(g, ACTIVATION)
    store(y, shape, rows, cols, g * phi * u)


@triton.jit
@no_type_check
def act_and_mul_gradient(
    gate, up, dy, dgate, dup, shape,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, cols = _own_tile(shape, ROWS, BLOCK)
    g, u = load_both(gate, up, shape, rows, cols)
    upstream = load(dy, shape, rows, cols)
    phi, slope = phi_and_slope(g, ACTIVATION)
    store(dgate, shape, rows, cols, upstream * u * (phi + g * slope))
    if dup is None:
        _, width = sizes(shape)
        store(dgate, shape, rows, cols, upstream * g * phi, skip=width)
    else:
        store(dup, shape, rows, cols, upstream * g * phi)


def prepare(
    x: Tensor, up: Tensor | None, y: Tensor, *gradients: Tensor | None, activation: str
) -> launch.Launcher:
    """With `gradients`, which are like x and up, it is the backward pass and y is dy."""
    n_rows, width = count_rows(y), y.shape[-1]
    # A first half starts where its tensor does, so calls pass the whole and spare making views.
    operands = [None if each is None else each[..., :width] for each in (x, up, y, *gradients)]
    tiling = tilings.elementwise(width)
    grid = (tiling.row_tiles(n_rows) * tiling.pieces(width),)
    kernel = act_and_mul_gradient if gradients else act_and_mul
    return launcher(kernel, grid, operands, activation, tiling=tiling)

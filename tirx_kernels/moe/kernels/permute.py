"""Move rows from token order into a plan's order, and sum them back.

Both directions gather: every row of a result has one writer, so neither needs an atomic or zeroed
memory, and each is the other's gradient.
"""

from collections.abc import Sequence
from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe.kernels.chain import await_previous, can_chain

TILE = 1024  # elements of a program: 16 bytes of bf16 for each of 128 threads
PERMUTE_TILE = 2 * TILE  # its threads have one load each to wait for, where `combine`'s have K


@triton.jit
@no_type_check
def _own_tile(width, ROWS: tl.constexpr, COLS: tl.constexpr):
    pieces, tile = tl.cdiv(width, COLS), tl.program_id(0)
    rows = (tile // pieces).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, (tile % pieces).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
@no_type_check
def _gather(x, strides, height, width, rows, cols, ONCE: tl.constexpr = False):
    """In fp32, with zeros for rows that do not exist. What is read `ONCE` leaves L2 first."""
    ptrs = x + rows.to(tl.int64) * strides[0] + tl.cast(cols, tl.int64) * strides[1]
    exists = (rows >= 0) & (rows < height) & (cols < width)
    EVICT: tl.constexpr = "evict_first" if ONCE else ""
    return tl.load(ptrs, exists, 0.0, eviction_policy=EVICT).to(tl.float32)


@triton.jit(do_not_specialize=["M", "R"])
@no_type_check
def permute(
    x, tokens, rows, weights, y, M, R, width, strides, weights_strides,
    K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y[row] = x[tokens[row]], times that pair's weight if there are any."""
    row, cols = _own_tile(width, ROWS, COLS)
    token = tl.load(tokens + row, row < R, -1).to(tl.int64)
    values = _gather(x, strides, M, width, token, cols)
    if weights is not None:
        weight = tl.zeros((ROWS, 1), tl.float32)
        for j in tl.static_range(K):
            mine = tl.load(rows + token * K + j, (token >= 0) & (token < M), -1) == row
            weight += tl.where(mine, _gather(weights, weights_strides, M, K, token, j), 0.0)
        values *= weight
    # Each row of x is wanted K times, far apart: y must not push it out of L2.
    tl.store(
        y + row * width + cols, values, (row < R) & (cols < width), eviction_policy="evict_first"
    )


@triton.jit(do_not_specialize=["M", "R"])
@no_type_check
def combine(
    z, rows, weights, y, M, R, width, strides, weights_strides, scale,
    CHAINED: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y[token] = scale · Σ_j weights[token, j] · z[rows[token, j]], in the order of j."""
    await_previous(CHAINED)
    token, cols = _own_tile(width, ROWS, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for j in tl.static_range(K):  # unrolled, so that all K loads are in flight together
        row = tl.load(rows + token * K + j, token < M, -1)
        values = _gather(z, strides, R, width, row, cols, ONCE=True)
        if weights is not None:
            values *= tl.where(row >= 0, _gather(weights, weights_strides, M, K, token, j), 0.0)
        total += values
    tl.store(y + token * width + cols, total * scale, (token < M) & (cols < width))


@triton.jit(do_not_specialize=["M", "R"])
@no_type_check
def weights_gradient(
    z, rows, dy, dweights, M, R, width, strides, dy_strides,
    K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dweights[token, j] = dy[token] · z[rows[token, j]]."""
    pair, cols = _own_tile(1, ROWS, COLS)
    token, total = pair // K, tl.zeros((ROWS, COLS), tl.float32)
    row = tl.load(rows + pair, token < M, -1)
    for _ in range(tl.cdiv(width, COLS)):
        upstream = _gather(dy, dy_strides, M, width, token, cols)
        total += upstream * _gather(z, strides, R, width, row, cols)
        cols += COLS
    tl.store(dweights + pair, tl.where(row >= 0, tl.sum(total, 1, keep_dims=True), 0.0), token < M)


def _launcher(
    kernel: object, shape: Sequence[int], rows: Tensor, z: Tensor, *scalars: object,
    tile: int = TILE, **options: int,
) -> launch.Launcher:  # fmt: skip
    """Cover `shape` with tiles. Narrow rows share a program. `z` is in the plan's order."""
    cols = min(triton.next_power_of_2(max(z.shape[1], 16)), tile)
    programs = launch.ceil_div(shape[0], tile // cols) * launch.ceil_div(shape[1], cols)
    m, k = rows.shape
    return launch.triton_launcher(
        kernel, (programs,), m, *z.shape, *scalars, k, tile // cols, cols, **options
    )


def prepare_permute(
    x: Tensor, tokens: Tensor, rows: Tensor, weights: Tensor | None, y: Tensor
) -> launch.Launcher:
    strides = None if weights is None else weights.stride()
    return _launcher(permute, y.shape, rows, y, x.stride(), strides, tile=PERMUTE_TILE)


def prepare_combine(
    z: Tensor, rows: Tensor, weights: Tensor | None, y: Tensor, scale: float
) -> launch.Launcher:
    strides = None if weights is None else weights.stride()
    chained = can_chain(z)
    return _launcher(
        combine, y.shape, rows, z, z.stride(), strides, scale, chained, launch_pdl=chained
    )


def prepare_gradient(z: Tensor, rows: Tensor, dy: Tensor, dweights: Tensor) -> launch.Launcher:
    return _launcher(weights_gradient, (rows.numel(), 1), rows, z, z.stride(), dy.stride())

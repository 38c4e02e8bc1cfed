"""Read scales of either layout in Triton, and lay them out for the Hopper kernel."""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.operands import RUN, Problem
from tirx_kernels.quant.formats import decode_e4m3, decode_ue8m0

ROWS, RUNS = 128, 16  # of one program


@triton.jit
@no_type_check
def load_scales(scales, rows, columns, n_rows, n_columns, strides):
    """Bytes [rows, columns], and zeros past the edges. `strides` is a `ScaleStrides`."""
    r, c = rows.to(tl.int64), columns.to(tl.int64)
    down = r // 128 * strides[0] + r % 128 // 32 * strides[1] + r % 32 * strides[2]
    across = c // 4 * strides[3] + c % 4 * strides[4]
    inside = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
    return tl.load(scales + down[:, None] + across[None, :], inside, other=0)


@triton.jit(
    do_not_specialize=["a_tiles", "M", "N", "runs"], do_not_specialize_on_alignment=["alpha"]
)
@no_type_check
def arrange_scales(
    a_scales, b_scales, alpha, words, weight, factor, a_tiles, M, N, runs, width,
    a_128, a_32, a_1, a_4, a_column, b_128, b_32, b_1, b_4, b_column,
    BLOCK: tl.constexpr, BOOST: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """`words[run, row]` gets the run's scales as two bf16, one for each half. B's rows follow A's.

    TMA can fetch a step's scales from there, which it cannot from a linear layout, where they are
    four bytes a row. `weight` gets what the sums are to be multiplied by.
    """
    tile, piece = tl.program_id(0), tl.program_id(1)
    rows, run = tile * ROWS + tl.arange(0, ROWS), piece * RUNS + tl.arange(0, RUNS)
    PER_RUN: tl.constexpr = 32 // BLOCK
    columns, n_columns = piece * RUNS * PER_RUN + tl.arange(0, RUNS * PER_RUN), runs * PER_RUN
    if tile < a_tiles:
        strides = a_128, a_32, a_1, a_4, a_column
        stored = load_scales(a_scales, rows, columns, M, n_columns, strides)
    else:
        others = b_128, b_32, b_1, b_4, b_column
        stored = load_scales(b_scales, rows - a_tiles * ROWS, columns, N, n_columns, others)
    if BLOCK == 16:
        values = decode_e4m3(stored, True).to(tl.float32) * BOOST
        low, high = tl.split(tl.reshape(values.to(tl.uint32, bitcast=True), (ROWS, RUNS, 2)))
    else:
        low = decode_ue8m0(stored).to(tl.uint32, bitcast=True)
        high = low
    places = words + run.to(tl.int64)[None, :] * width + rows[:, None]
    tl.store(places, (low >> 16 | high >> 16 << 16).to(tl.int32), (run < runs)[None, :])
    if tile == 0 and piece == 0:
        tl.store(weight, factor if alpha is None else factor * tl.load(alpha))


def prepare(words: Tensor, problem: Problem) -> launch.Launcher:
    runs, width = problem.k // RUN, words.shape[1]
    factor = problem.alpha * problem.a.shortfall * problem.b.shortfall
    return launch.triton_launcher(
        arrange_scales, (width // ROWS, triton.cdiv(runs, RUNS)),
        factor, triton.cdiv(problem.m, ROWS), problem.m, problem.n, runs, width,
        *problem.a_scales, *problem.b_scales,
        problem.a.block, 2.0**126 / problem.a.shortfall, ROWS, RUNS,
    )  # fmt: skip

"""G = 448 · 6 / max|x|, in two launches.

Each program of the first walks over its share of the tiles, and crosses between its threads only
at the end. The second, a single program, joins what they found. No atomics, so nothing to clear.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import formats, tilings
from tirx_kernels.quant.kernels.addressing import count_rows, launcher, load, sizes, tile

PROGRAMS_PER_SM = 64  # four at a time


@triton.jit
@no_type_check
def partial_amax(x, partials, shape, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    n_rows, width = sizes(shape)
    pieces = tl.cdiv(width, BLOCK)
    largest = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * pieces, tl.num_programs(0)):
        rows, cols = tile(index // pieces, ROWS, BLOCK)
        values = load(x, shape, rows, index % pieces * BLOCK + cols)
        largest = tl.maximum(largest, tl.abs(values), propagate_nan=tl.PropagateNan.ALL)
    tl.store(partials + tl.program_id(0), formats.amax(largest, None))


@triton.jit(do_not_specialize=["count"])
@no_type_check
def finish_global_scale(partials, result, count, MOST: tl.constexpr):
    index = tl.arange(0, MOST)
    amax = formats.amax(tl.load(partials + index, index < count, other=0.0), 0)
    scale = formats.finite(tl.div_rn(formats.E4M3_MAX * formats.E2M1_MAX, amax))
    tl.store(result, tl.where(amax == 0, 1.0, scale))


def prepare(x: Tensor, partials: Tensor, result: Tensor) -> launch.Launcher:
    tiling, most = tilings.scan(x.shape[-1]), partials.numel()
    tiles = tiling.row_tiles(count_rows(x)) * tiling.pieces(x.shape[-1])
    programs = min(tiles, most, PROGRAMS_PER_SM * launch.target(x).sms)
    first = launcher(partial_amax, (programs,), (x,), tiling=tiling)
    second = launch.triton_launcher(finish_global_scale, (1,), programs, most)

    def run(x: Tensor, partials: Tensor, result: Tensor) -> None:
        first(x, partials)
        second(partials, result)

    return run

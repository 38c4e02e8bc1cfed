"""Which tile a grouped or scaled product gets. Groups' sizes are on the device, and have no say."""

from tirx_kernels.gemm.grouped.problem import Problem
from tirx_kernels.gemm.tilings import SKINNY, Tiling
from tirx_kernels.launch import ceil_div
from tirx_kernels.toolchain import Architecture

SHORT = 64  # rows: one warpgroup's
NARROW_STEP = 0.62  # the time of a tile 128 wide, as a share of one 256 wide


def hopper(problem: Problem, arch: Architecture) -> Tiling:
    """128 rows, as many as a group's alignment, and as many stages as fit."""
    if problem.sizes[0] <= SHORT:  # FP8 only: a stream through B, which wants a deep ring
        return Tiling(SHORT, 128, 128, stages=8, warps=4)
    if problem.a_scales is None:
        wide, narrow = Tiling(128, 256, 64, 4, warps=8), Tiling(128, 128, 64, 6, warps=8)
    else:
        stages = 3 if problem.b_rows_per_scale == 1 else 4  # B's scales take room in each
        wide, narrow = Tiling(128, 256, 128, stages, warps=8), Tiling(128, 128, 128, 5, warps=8)

    def waves(tile: Tiling) -> int:
        return ceil_div(len(problem.out) * tile.tiles(*problem.sizes[:2]), arch.sms)

    return wide if waves(wide) < NARROW_STEP * waves(narrow) else narrow


def portable(problem: Problem, aligned: bool, arch: Architecture) -> Tiling:
    """Every one fits the 99 KB of the consumer cards."""
    (m, n, _), plain = problem.sizes, problem.a_scales is None
    if m <= SKINNY:  # a stream through B, which wants many programs
        return Tiling(SKINNY, 32, 128, stages=4, warps=2)
    if not aligned:  # an address for each element costs registers
        return Tiling(64, 64, 32, stages=2, warps=8)
    if plain:
        large = Tiling(128, 128, 64, stages=3, warps=8)
    elif problem.formats == ("fp8", "fp8") and arch.capability >= 89:
        large = Tiling(128, 128, 128, stages=3, warps=8)
    else:  # decoded to 16 bits on the way
        large = Tiling(128, 128, 64, stages=2, warps=8)
    if m > 64 and len(problem.out) * large.tiles(m, n) >= 0.75 * arch.sms:
        return large
    return Tiling(64, 64, large.k, stages=4, warps=4)

"""The tiles of the block-sparse kernels, by block size and by what the card can hold."""

from tirx_kernels.attention.tilings import Plan, Tiling
from tirx_kernels.toolchain import Architecture

SIDE = 4  # of the cube of a video's tokens that makes one block
CUBE = SIDE**3

# A tile never spans two blocks.
HOPPER = {  # with blocks of 64, two programs share a multiprocessor
    64: Plan(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 5)),
    128: Plan(Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 5), Tiling(64, 128, 8, 5)),
}
COMPACT = {  # within the 99 KB of the consumer cards
    64: Plan(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 4), Tiling(32, 64, 4, 3)),
    128: Plan(Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 4), Tiling(32, 64, 4, 3)),
}
UNALIGNED = Plan(Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1))


def plan(block: int, aligned: bool, arch: Architecture) -> Plan:
    return (HOPPER if arch.capability == 90 else COMPACT)[block] if aligned else UNALIGNED

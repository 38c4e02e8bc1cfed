"""How latent attention is cut into programs. It depends on shapes alone."""

from dataclasses import dataclass

from tirx_kernels.launch import ceil_div
from tirx_kernels.toolchain import Architecture

MIN_STEPS = 2  # a split with fewer moves more bytes for its fp32 result than for its keys


@dataclass(frozen=True)
class Tiling:
    heads: int  # the rows of a tile
    keys: int  # in one step
    warps: int
    stages: int


# O's 64 x 512 sums are half of an SM's registers, and Q with two steps of keys all its shared
# memory. Triton halves the depth of a pipeline whose addresses are loaded, so two steps take three.
HOPPER = Tiling(64, 64, 8, 3)
LARGE = Tiling(16, 32, 4, 3)
SMALL = Tiling(16, 16, 4, 3)  # fits 99 KB, even while it decodes V4's rows
ROOMY = 160 * 1024  # bytes of shared memory, for the large tilings

# Every tile of heads adds to dKV on its own, and those atomics are what the backward waits for.
BACKWARD_LARGE = Tiling(32, 32, 8, 1)
BACKWARD_SMALL = Tiling(16, 16, 8, 1)


def forward(arch: Architecture) -> Tiling:
    if arch.capability == 90:
        return HOPPER
    return LARGE if arch.shared_bytes >= ROOMY else SMALL


def backward(arch: Architecture) -> Tiling:
    return BACKWARD_LARGE if arch.shared_bytes >= ROOMY else BACKWARD_SMALL


def splits(tokens: int, heads: int, slots: int, arch: Architecture) -> int:
    """Into how many ranges each token's keys go, so that a small batch still fills the card."""
    tiling = forward(arch)
    programs = tokens * ceil_div(heads, tiling.heads)
    return max(1, min(arch.sms // programs, slots // (MIN_STEPS * tiling.keys)))

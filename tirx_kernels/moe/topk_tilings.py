"""Which way a top-k goes, and with how many keys to a program."""

import math

from tirx_kernels.launch import ceil_div

WARPS = {256: 1, 1024: 4, 4096: 8, 8192: 8, 16384: 16}  # by the keys that one program selects from
GROUPS = (8, 16, 32, 128)  # neighbours that share a maximum: at least a 16-byte vector
# Costs, in the keys that a program would select from in the same time.
LEVEL_KEYS = 4096  # the two launches that each level of groups adds
RADIX_KEYS = 32768  # all of radix selection


def block_for(keys: int) -> int:
    return min(block for block in WARPS if block >= keys)


def group_sizes(width: int, k: int) -> tuple[int, ...] | None:
    """The size of group at each level, or None where radix selection is the better way."""
    cost, sizes = _cheapest(width, k)
    return sizes if cost <= RADIX_KEYS else None


def _cheapest(width: int, k: int) -> tuple[float, tuple[int, ...]]:
    largest = max(WARPS)
    ways: list[tuple[float, tuple[int, ...]]] = [
        (block_for(width) if width <= largest else math.inf, ())
    ]
    for group in GROUPS:
        if k * group <= largest and max(k * group, LEVEL_KEYS) < width:
            cost, sizes = _cheapest(ceil_div(width, group), k)
            ways.append((cost + block_for(k * group) + LEVEL_KEYS, (group, *sizes)))
    return min(ways)

"""Which way a top-k goes, and with how many keys to a program."""

from tirx_kernels.launch import ceil_div

WARPS = {256: 1, 1024: 4, 4096: 8, 16384: 16}  # by the keys that one program selects from
GROUPS = (8, 32, 128)  # neighbours that share a maximum: at least a 16-byte vector
LAUNCH_KEYS = 2048  # a launch takes about as long as selecting from this many more keys


def block_for(keys: int) -> int:
    return min(block for block in WARPS if block >= keys)


def group_for(width: int, k: int) -> int | None:
    """The cheapest size of group, 1 for no groups, or None if no program can hold the keys."""
    largest = max(WARPS)
    costs = {
        group: block_for(ceil_div(width, group)) + block_for(k * group) + 2 * LAUNCH_KEYS
        for group in GROUPS
        if k * group < width <= largest * group and k * group <= largest
    }
    if width <= largest:
        costs[1] = block_for(width)
    return min(costs, key=lambda group: costs[group], default=None)

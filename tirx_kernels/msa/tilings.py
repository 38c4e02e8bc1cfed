"""Which kernel a call gets, and how it is cut into programs. The host never reads a length."""

from dataclasses import dataclass

from tirx_kernels.launch import ceil_div
from tirx_kernels.toolchain import Architecture

BLOCK = 128  # keys in a block, and in a page
WIDTH = 128  # the head size
MAX_GROUP = 16  # query heads to a KV head: the rows of one mma
DECODE_TOKENS = 16  # up to so many a sequence, too few share a block to make a tile
ITEM_ROWS = 4096  # of a prefill program: enough to forget the time that K and V took to load
RUN_ROWS = 64 * 1024  # of queries that prefill works on together: 16 MB, which stay in L2
DECODE_BYTES = 72 * 1024  # of shared memory: two steps of K and V, the queries and the scores
WAVES = 4  # of decode programs, so that the last, partial one matters little
MIN_SLOTS = 2  # a split with fewer blocks spends its time on filling the pipeline


@dataclass(frozen=True)
class Tiling:
    step: int  # rows of queries in prefill, keys in decode
    warps: int
    stages: int


def decodes(tokens: int, sequences: int) -> bool:
    return tokens <= DECODE_TOKENS * sequences


def runs(tokens: int, topk: int, group: int, rows: int) -> int:
    """Into how many runs prefill cuts the tokens: never so many that most items would be short."""
    items = tokens * topk * group // ITEM_ROWS
    return max(1, min(tokens * group // RUN_ROWS, items // max(rows, 1)))


def prefill_tiling(aligned: bool, arch: Architecture) -> Tiling:
    """On Hopper, programs share a multiprocessor and hide each other's loads and stores."""
    if not aligned:
        return Tiling(16, 8, 1)
    return Tiling(64, 4, 1) if arch.capability == 90 else Tiling(32, 8, 3)


def decode_tiling(aligned: bool, paged: bool, arch: Architecture) -> Tiling:
    """Two stages for each load that the next one waits for: block id, page number, keys."""
    if not aligned:
        return Tiling(32, 8, 1)
    roomy = arch.shared_bytes >= 128 * 1024  # for three steps of 64 keys
    return Tiling(64 if roomy else 32, 4, 7 if paged else 5)


def decode_splits(lists: int, topk: int, arch: Architecture) -> int:
    """Among how many programs each list of blocks is divided."""
    resident = arch.sms * max(1, arch.shared_bytes // DECODE_BYTES)
    wanted = ceil_div(WAVES * resident, lists)
    return ceil_div(topk, max(ceil_div(topk, wanted), MIN_SLOTS))

"""Lab 8: long context."""

from random import Random

from grader.declarations import Kernel, Lab, Points, Question
from grader.exercises import lab8_problems as problems
from grader.exercises.lab5 import FLASH, SLACK, UNTIMED, reads_in_place
from grader.exercises.lab8_maths import BLOCK
from grader.technique import Evidence, fused, never_waits, uses, written_in


def _caches(chance: Random) -> list[tuple[str, int, int, int]]:
    widths = {
        "heads": (128, 64),
        "latent": (576, 320),
        "fp8 latent": (576, 320),
        "state": (128, 64),
    }
    sizes = [(1, 8), (chance.randint(2, 10**6), chance.randint(2, 128))]
    return [(kind, *size, width) for size in sizes for kind in widths for width in widths[kind]]


def _cache_bytes(kind: str, L: int, heads: int, width: int) -> int:
    coded = width - 64
    by_token = {
        "heads": 4 * heads * width,
        "latent": 2 * width,
        "fp8 latent": coded * 33 // 32 + 128,
    }
    return L * by_token[kind] if kind in by_token else 4 * heads * width**2


def loads_rows_once(evidence: Evidence) -> str | None:
    size = problems.GATHERED.sizes[0]
    needed = size["B"] * (2 * (size["H"] + size["topk"]) * size["D"] + 4 * size["topk"])
    times = sum(launch.bytes_read for launch in evidence.launches) / needed
    if times <= SLACK:
        return None
    return (
        f"the kernels load {times:.1f} times the bytes of the queries and the picked rows. Load a "
        "row once: it is the key and the value of every head"
    )


def skips_other_blocks(evidence: Evidence) -> str | None:
    times = sum(launch.matrix_flops for launch in evidence.launches) / evidence.least_flops
    if times <= SLACK:
        return None
    return (
        f"the products do {times:.2f} times the FLOPs that the listed blocks need, and {SLACK} "
        "passes. A masked block costs as much as any other: walk the list, not the keys"
    )


def multiplies_by_chunks(evidence: Evidence) -> str | None:
    if sum(launch.matrix_flops for launch in evidence.launches) >= evidence.least_flops:
        return None
    return "the state is read or written token by token. Do both for a whole chunk, with `tl.dot`"


def keeps_the_state(evidence: Evidence) -> str | None:
    size = problems.CHUNKED.sizes[0]
    allowed = evidence.output_bytes + size["H"] * size["T"] * BLOCK * 4
    written = sum(launch.bytes_written for launch in evidence.launches)
    if written <= allowed:
        return None
    return (
        f"the kernels write {written:,} bytes, and {allowed:,} would hold the result and the "
        "inverses in fp32. Keep the state in registers from one chunk to the next"
    )


TRITON = written_in("triton")
MATRICES = uses("mma", "wgmma", advice="multiply tiles with `tl.dot`")

LAB = Lab(
    "lab8",
    "Long context",
    "lab8_long_context",
    [
        Question("cache_bytes", _caches, _cache_bytes),
        Kernel(
            "gathered_decode",
            problems.GATHERED,
            [*FLASH, never_waits, loads_rows_once],
            points=UNTIMED,
        ),
        Kernel(
            "block_sparse",
            problems.BLOCK_SPARSE,
            [*FLASH, never_waits, skips_other_blocks],
            points=UNTIMED,
        ),
        Kernel("delta_recurrent", problems.RECURRENT, [TRITON, fused], points=UNTIMED),
        Kernel("chunk_decays", problems.DECAYS, points=Points(2), debug=True),
        Kernel("chunk_inverses", problems.INVERSES, [TRITON, MATRICES, fused], points=UNTIMED),
        Kernel(
            "delta_chunked",
            problems.CHUNKED,
            [TRITON, MATRICES, multiplies_by_chunks, keeps_the_state, reads_in_place],
            points=Points(3, 1),
        ),
    ],
)

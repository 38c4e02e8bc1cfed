"""Lab 5: attention."""

import itertools
import math
from random import Random

from grader.declarations import Kernel, Lab, Points, Question
from grader.exercises.lab5_problems import CAUSAL, DECODE, DQ, FORWARD, MERGE, PADDED
from grader.technique import Evidence, fused, never_waits, no_spills, tensor_cores, written_in

SMS = 8  # of the card that is simulated for decode
SLACK = 1.5  # over the fewest bytes or FLOPs: room for statistics, and for tiles on the diagonal

State = tuple[float, float, float]
EMPTY: State = (-math.inf, 0.0, 0.0)


def _states(chance: Random) -> list[tuple[State, State]]:
    def state(around: float) -> State:
        total, acc = chance.randint(10, 90) / 10, chance.randint(10, 500) / 10
        return around + chance.randint(-30, 30) / 10, total, acc

    near = [(state(around), state(around)) for around in (0, 1000, -1000) for _ in range(10)]
    far = [(state(-900), state(900)), (state(900), state(-900))]
    return [((1.0, 1.0, 10.0), (3.0, 1.0, 20.0)), *near, *far, (EMPTY, state(0)), (state(0), EMPTY)]


def _combined(*states: State) -> State:
    peak = max(state[0] for state in states)
    total, acc = (sum(math.exp(state[0] - peak) * state[i] for state in states) for i in (1, 2))
    return peak, total, acc


def _query_tiles(chance: Random) -> list[tuple[int, ...]]:
    small = itertools.product((4, 1, 2), (4, 1, 3), (10, 8), (3, 0, 2))
    drawn = [
        (chance.choice((64, 128)), chance.choice((32, 128)), chance.randint(1, 300), extra)
        for extra in (0, 63, 127, chance.randint(1, 200))
    ]
    return [
        (first, block_m, block_n, rows, rows + extra)
        for block_m, block_n, rows, extra in (*small, *drawn)
        for first in range(0, rows, block_m)
    ]


def _steps_by_looking(first: int, block_m: int, block_n: int, Lq: int, Lk: int) -> tuple[int, int]:
    rows = range(first, min(first + block_m, Lq))
    steps = [
        [j <= i + Lk - Lq for i in rows for j in range(start, start + block_n)]
        for start in range(0, Lk, block_n)
    ]
    return sum(map(all, steps)), sum(map(any, steps))


def stores_no_scores(evidence: Evidence) -> str | None:
    written = sum(launch.bytes_written for launch in evidence.launches)
    if written <= SLACK * evidence.output_bytes:
        return None
    return (
        f"the kernels write {written:,} bytes for a result of {evidence.output_bytes:,}. Does an "
        "Lq × Lk matrix, or the accumulator, go through memory? Keep each tile of scores in "
        "registers from one product to the next, and store the result once"
    )


def reads_in_place(evidence: Evidence) -> str | None:
    if not evidence.copies:
        return None
    return (
        f"PyTorch moves data ({', '.join(evidence.copies)}). Read each head where it lies: a "
        "transposed, repeated or gathered copy costs a pass over memory"
    )


def skips_hidden_tiles(evidence: Evidence) -> str | None:
    flops = sum(launch.matrix_flops for launch in evidence.launches)
    if flops <= SLACK * evidence.least_flops:
        return None
    return (
        f"the products do {flops / evidence.least_flops:.2f} times the FLOPs that the visible "
        f"scores need, and {SLACK} passes. A masked tile costs as much as any other: end the loop "
        "at the last key that this tile of queries can see"
    )


def splits_keys(evidence: Evidence) -> str | None:
    busiest = max(evidence.launches, key=lambda launch: launch.flops)
    if not evidence.carried_by(lambda launch: launch.blocks >= SMS):
        return (
            f"{busiest.name} runs {busiest.blocks} program(s) on a simulated card of {SMS} SMs. "
            "Split each sequence's keys among several programs, until every SM has one"
        )
    if (share := busiest.longest_program / busiest.flops) > SLACK / SMS:
        return (
            f"one program of {busiest.name} does {share:.0%} of its work, while the rest of "
            f"{SMS} SMs wait. Give the splits equal ranges of the keys"
        )
    return None


def reads_cache_once(evidence: Evidence) -> str | None:
    times = sum(launch.bytes_read for launch in evidence.launches) / evidence.input_bytes
    if times <= SLACK:
        return None
    return (
        f"the kernels load {times:.1f} times the bytes of the cache. Does each split load only its "
        "own range? Does one program take all the query heads that share a KV head?"
    )


FLASH = (
    written_in("triton"),
    tensor_cores("bfloat16"),
    stores_no_scores,
    reads_in_place,
    no_spills,
)
UNTIMED = Points(2, 1)

LAB = Lab(
    "lab5",
    "Attention",
    "lab5_attention",
    [
        Question("combine_states", _states, _combined, points=Points(1)),
        Kernel("merge_states", MERGE, [written_in("triton"), fused], points=UNTIMED),
        Kernel("flash_attention", FORWARD, FLASH),
        Question("causal_steps", _query_tiles, _steps_by_looking),
        Kernel("causal_attention", CAUSAL, [*FLASH, skips_hidden_tiles]),
        Kernel("padded_attention", PADDED, FLASH, points=UNTIMED, debug=True),
        Kernel(
            "paged_decode",
            DECODE,
            [
                written_in("triton"),
                splits_keys,
                reads_cache_once,
                reads_in_place,
                never_waits,
                no_spills,
            ],
            points=UNTIMED,
            sms=SMS,
        ),
        Kernel("attention_dq", DQ, FLASH, points=UNTIMED),
    ],
)

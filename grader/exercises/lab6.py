"""Lab 6: mixture of experts."""

import itertools
from random import Random
from typing import Any

from grader.declarations import Kernel, Lab, Points, Question
from grader.exercises.lab6_problems import GRADIENTS, GROUPED, HIDDEN, LAYER, OFFSETS, ORDER, ROUTE
from grader.technique import Evidence, Rule, never_waits, no_spills, tensor_cores, written_in

SLACK = 1.6  # over the fewest FLOPs: room for partial tiles of up to 256 rows
SHARED_BYTES = 512  # that programs may all store alike, such as the offsets
BOOKKEEPING = 64  # bytes for each pick: ids, weights, orders and atomics


def _routings(chance: Random) -> list[tuple[int, ...]]:
    small = itertools.product((10, 12, 16, 3, 4, 1), (4, 1, 7), (4, 1, 2))
    drawn = [
        (chance.randint(1, most), chance.choice((8, 60, 256)), chance.choice((16, 128)))
        for most in (100, 1000, 40000) * 6
    ]
    return [*small, *drawn]


def _worst_counts(picks: int, experts: int) -> list[int]:
    """Only the experts that have rows."""
    busy = min(picks, experts)
    return [picks - busy + 1] + [1] * (busy - 1)


def _tight_bound(answers: dict[tuple[Any, ...], Any]) -> str | None:
    for (picks, experts, block), answer in answers.items():
        counts = _worst_counts(picks, experts)
        most = sum(-(-count // block) for count in counts)
        call = f"most_tiles({picks}, {experts}, {block}) gave {repr(answer)[:200]}"
        if type(answer) is not int:
            return f"{call}, and a grid needs an int"
        if answer < most:
            return (
                f"{call}, but if one expert gets {counts[0]} of the picks and {len(counts) - 1} "
                f"get one each, they need {most} tiles. Your grid would leave rows uncomputed"
            )
        if answer > most:
            return (
                f"{call}. That is safe, but no routing needs more than {most}: an expert's first "
                f"tile takes one pick, and each further tile takes {block}"
            )
    return None


def stores_without_races(evidence: Evidence) -> str | None:
    """The simulator runs programs in order, so the values cannot show this."""
    for launch in evidence.launches:
        unordered = launch.blocks > 1 and not launch.instructions.get("atom")
        if unordered and launch.bytes_rewritten > SHARED_BYTES:
            advice = (
                "Does a tile's store stop at its own expert's last row?"
                if launch.matrix_flops
                else "A counter that several programs share needs `tl.atomic_add`."
            )
            return (
                f"{launch.name} stores {launch.bytes_rewritten:,} bytes where it has stored "
                "before. That works while programs run one after another, as they do in the "
                f"simulator, and is a race on a GPU. {advice}"
            )
    return None


def multiplies_in(most: int) -> Rule:
    def rule(evidence: Evidence) -> str | None:
        count = sum(launch.matrix_flops > 0 for launch in evidence.launches)
        if count <= most:
            return None
        return (
            f"{count} launches multiply, where {most} would do. One expert cannot fill the card: "
            "put the tiles of all experts into one grid"
        )

    return rule


def skips_spare_tiles(evidence: Evidence) -> str | None:
    times = sum(launch.matrix_flops for launch in evidence.launches) / evidence.least_flops
    if times <= SLACK:
        return None
    return (
        f"the products do {times:.2f} times the FLOPs that the rows need, and {SLACK} passes. A "
        "masked tile costs as much as any other: a program with no rows must return at once"
    )


def reads_in_place(evidence: Evidence) -> str | None:
    if not evidence.copies:
        return None
    return (
        f"PyTorch moves data ({', '.join(evidence.copies)}). Read the rows and the weights where "
        "they lie: a transposed or padded copy costs a pass over memory"
    )


def stores_only_hidden(evidence: Evidence) -> str | None:
    written = sum(launch.bytes_written for launch in evidence.launches)
    if written <= evidence.output_bytes + SHARED_BYTES * 8:
        return None
    return (
        f"the kernels write {written:,} bytes for a result of {evidence.output_bytes:,}. Load the "
        "rows of `x` where they lie, and apply the activation while gate and up are in registers"
    )


def stores_no_gates(evidence: Evidence) -> str | None:
    T, k, H, F = (LAYER.sizes[0][name] for name in "TkHF")
    allowed = T * k * (2 * F + 4 * H + BOOKKEEPING) + 4 * T * H
    written = sum(launch.bytes_written for launch in evidence.launches)
    if written <= allowed:
        return None
    return (
        f"the kernels write {written:,} bytes, and {allowed:,} would hold the hidden values, each "
        "pick's result in fp32, and the sum. Do gate and up, or copies of rows, go through memory?"
    )


BOOKS = (written_in("triton"), never_waits, stores_without_races)
PRODUCTS = (*BOOKS, tensor_cores("bfloat16"), no_spills)
ONE_PRODUCT = (*PRODUCTS, multiplies_in(1), reads_in_place)
UNTIMED = Points(2, 1)

LAB = Lab(
    "lab6",
    "Mixture of experts",
    "lab6_moe",
    [
        Question("most_tiles", _routings, verify=_tight_bound),
        Kernel("route_tokens", ROUTE, BOOKS, points=UNTIMED),
        Kernel("expert_offsets", OFFSETS, BOOKS, points=UNTIMED),
        Kernel("sort_picks", ORDER, BOOKS, points=UNTIMED),
        Kernel("matmul_grouped", GROUPED, [*ONE_PRODUCT, skips_spare_tiles]),
        Kernel("expert_gradients", GRADIENTS, ONE_PRODUCT, points=UNTIMED, debug=True),
        Kernel("gather_swiglu", HIDDEN, [*ONE_PRODUCT, stores_only_hidden], points=UNTIMED),
        Kernel("moe_layer", LAYER, [*PRODUCTS, multiplies_in(2), stores_no_gates]),
    ],
)

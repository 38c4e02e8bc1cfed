"""The inputs and sizes on which lab 6's kernels are tried."""

import torch
from torch import Tensor

from grader.declarations import Problem, Size
from grader.exercises import lab6_maths as maths
from grader.exercises import lab6_mistakes as mistakes
from grader.exercises import lab6_routing as routing
from grader.exercises.problems import BF16, FP32, MATMUL_BF16
from tirx_kernels.bench_suite.spec import Draw

TIMED = {"T": 4096, "E": 64, "k": 8, "H": 1024, "F": 512}
POPULARITY = 0.3  # the spread of the experts' mean logits: the busiest gets twice the mean
MARGIN = 0.01  # between the last expert that a token picks and the first that it does not


def _sizes(names: str, *rows: tuple[int, ...]) -> list[Size]:
    return [dict(zip(names.split(), row, strict=False)) for row in rows]


def _number(n: int) -> Tensor:
    return torch.zeros(n, dtype=torch.int32)


def _weights(draw: Draw, E: int, N: int, K: int) -> Tensor:
    return draw((E, N, K), BF16).mul_(K**-0.5)


def _logits(draw: Draw, T: int, E: int, k: int, idle: int = 0) -> Tensor:
    """No ties, and `idle` experts that nobody picks."""
    logits = draw((T, E), FP32) + POPULARITY * draw((E,), FP32)
    logits[:, draw((E,), FP32).argsort()[:idle]] -= 20
    return logits.scatter_add(1, logits.topk(k).indices, torch.full((T, k), MARGIN))


def _ids(draw: Draw, T: int, E: int, k: int, idle: int = 0) -> Tensor:
    return _logits(draw, T, E, k, idle).topk(k).indices.int()


def _to_route(
    draw: Draw, T: int, E: int, k: int, ties: int = 0, around: int = 0
) -> tuple[Tensor, Tensor]:
    logits = draw((T, E), FP32) + around
    return logits.round() if ties else logits, _number(k)


def _to_sort(draw: Draw, E: int, **size: int) -> tuple[Tensor, Tensor]:
    ids = _ids(draw, E=E, **size)
    return ids, maths.offsets_of(ids, E)


def _counts(P: int, E: int, idle: int, first: int) -> Tensor:
    """Expert 0 has `first` rows, the next `idle` have none, and the others share the rest."""
    others = E - idle - 1
    return torch.tensor([first, *[0] * idle, *((P - first + i) // others for i in range(others))])


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _to_group(
    draw: Draw, P: int, E: int, N: int, K: int, idle: int = 0, most: int = 0
) -> tuple[Tensor, ...]:
    """One expert has `most` rows, and the counts are shuffled. Without that, a router deals."""
    if most:
        offsets = _offsets(_counts(P, E, idle, most)[draw((E,), FP32).argsort()])
    else:
        offsets = maths.offsets_of(_ids(draw, P // TIMED["k"], E, TIMED["k"]), E)
    return draw((P, K), BF16), _weights(draw, E, N, K), offsets


def _to_differentiate(draw: Draw, P: int, N: int, K: int, **size: int) -> tuple[Tensor, ...]:
    return draw((P, N), BF16), draw((P, K), BF16), _offsets(_counts(P, **size))


def _to_gather(draw: Draw, T: int, E: int, H: int, F: int, **size: int) -> tuple[Tensor, ...]:
    ids, offsets = _to_sort(draw, T=T, E=E, **size)
    return draw((T, H), BF16), _weights(draw, E, 2 * F, H), maths.order_of(ids), offsets


def _to_mix(
    draw: Draw, T: int, E: int, k: int, H: int, F: int, idle: int = 0, gain: int = 1
) -> tuple[Tensor, ...]:
    w1, w2 = _weights(draw, E, 2 * F, H), _weights(draw, E, H, F).mul_(gain)
    return draw((T, H), BF16), _logits(draw, T, E, k, idle), w1, w2, _number(k)


PICKS = _sizes("T E k idle", (128, 16, 4), (173, 60, 6, 7), (1, 1, 1), (2, 256, 8), (300, 5, 1, 4))
LAYERS = _sizes(
    "T E k H F idle", (125, 6, 4, 128, 256, 1), (67, 5, 2, 192, 64), (1, 1, 1, 64, 64),
    (2, 60, 3, 64, 128), (257, 3, 1, 64, 64, 2),
)  # fmt: skip
# A sum over the picks that is too long to be kept in bf16, and too large for fp16.
LONG_SUM = {"T": 8, "E": 64, "k": 64, "H": 64, "F": 64, "gain": 2**24}

ROUTE = Problem(
    inputs=_to_route,
    reference=lambda logits, k: maths.route(logits, k)[0],
    dtype=torch.int32,
    sizes=_sizes(
        "T E k ties around", (32, 64, 8), (37, 60, 6), (1, 1, 1), (3, 256, 8), (19, 12, 5, 1),
        (5, 8, 8), (9, 24, 2, 0, 200), (9, 24, 2, 0, -200),
    ),
    verify=routing.route,
    harness=routing.with_number,
    outputs=2,
)  # fmt: skip

OFFSETS = Problem(
    inputs=lambda draw, **size: (_ids(draw, **size), _number(size["E"])),
    reference=lambda ids, experts: maths.offsets_of(ids, len(experts)),
    dtype=torch.int32,
    sizes=PICKS,
    verify=routing.offsets,
    harness=routing.with_number,
)

ORDER = Problem(
    inputs=_to_sort,
    reference=lambda ids, _: maths.order_of(ids),
    dtype=torch.int32,
    sizes=PICKS,
    verify=routing.order,
)

GROUPED = Problem(
    inputs=_to_group,
    reference=maths.grouped,
    dtype=BF16,
    sizes=_sizes(  # the first has ragged groups, so that a store past an expert's end is counted
        "P E N K idle most", (1000, 16, 256, 128, 11, 500), (333, 7, 320, 192, 0, 201),
        (1, 1, 64, 64, 0, 1), (261, 5, 64, 64, 0, 257), (5, 60, 64, 64, 56, 2),
        (384, 2, 64, 64, 0, 256),
    ),
    flops=lambda P, N, K, **_: 2 * P * N * K,
    operands=MATMUL_BF16.operands,
    explain=mistakes.grouped,
    timed={"P": TIMED["T"] * TIMED["k"], "E": TIMED["E"], "N": 2 * TIMED["F"], "K": TIMED["H"]},
    peer=maths.vendor_grouped,
)  # fmt: skip

GRADIENTS = Problem(
    inputs=_to_differentiate,
    reference=maths.gradients,
    dtype=BF16,
    sizes=_sizes(
        "P E N K idle first", (328, 4, 64, 128, 1, 128), (71, 5, 128, 64, 1, 0),
        (1, 1, 64, 64, 0, 1), (65, 3, 64, 64, 2, 65),
    ),
    flops=lambda P, N, K, **_: 2 * P * N * K,
    operands=MATMUL_BF16.operands,
    explain=mistakes.gradients,
)  # fmt: skip

HIDDEN = Problem(
    inputs=_to_gather,
    reference=maths.hidden,
    dtype=BF16,
    sizes=LAYERS,
    flops=lambda T, k, H, F, **_: 4 * T * k * H * F,
    operands=MATMUL_BF16.operands,
    explain=mistakes.hidden,
    operand_error=maths.hidden_error,
)

LAYER = Problem(
    inputs=_to_mix,
    reference=maths.layer,
    dtype=BF16,
    sizes=[*LAYERS, LONG_SUM],
    flops=lambda T, k, H, F, **_: 6 * T * k * H * F,
    operands=MATMUL_BF16.operands,
    explain=mistakes.layer,
    timed=TIMED,
    peer=maths.vendor_layer,
    operand_error=maths.layer_error,
    harness=routing.with_number,
)

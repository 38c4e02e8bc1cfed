"""What the runner tests and times for `topk` and its transforms."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.moe import topk_reference as reference
from tirx_kernels.moe.topk_operator import topk, topk_paged, topk_ragged

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Ways to make [rows, cols] scores, given `make(rows, cols)` for contiguous normal ones.
SCORES: dict[str, Callable[[Callable[[int, int], Tensor], int, int], Tensor]] = {
    "": lambda make, rows, cols: make(rows, cols),
    "tied": lambda make, rows, cols: make(rows, cols).round(),
    "ascending": lambda make, rows, cols: make(rows, cols).abs().cumsum(1),
    "misaligned": lambda make, rows, cols: make(rows, cols + 3)[:, 1:-2],
    "transposed": lambda make, rows, cols: make(cols, rows).T,
}


def case(
    rows: int, width: int, k: int, dtype: str = "fp32", scores: str = "", sort: bool = False,
    **more: Any,
) -> Case:  # fmt: skip
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        return (SCORES[scores](lambda *shape: draw(shape, DTYPES[dtype]), rows, width),)

    name = " ".join(filter(None, [f"{rows}x{width} k{k} {dtype}", scores, "sorted" * sort]))
    moved = rows * ((width + k) * DTYPES[dtype].itemsize + 4 * k)
    options, dtypes = {"k": k, "sorted": sort}, (DTYPES[dtype], torch.int32)
    return Case(name, inputs, 0, moved, options, dtypes=dtypes, **more)


def transform_case(rows: int, width: int, k: int, *keywords: str, **more: Any) -> Case:
    """Lengths run evenly from the whole row down to nothing."""

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = draw((rows, width), torch.float32)
        row = torch.arange(rows, dtype=torch.int32, device=x.device)
        extras = {
            "offsets": lambda: row * 1000,
            "page_table": lambda: draw((rows, width), torch.float32).view(torch.int32) & 0xFFFFF,
            "row_to_batch": lambda: row.flip(0) // 2,
        }
        lengths = width - row * width // max(rows - 1, 1)
        return x, lengths, *(extras[name]() for name in keywords)

    name = " ".join([f"{rows}x{width} k{k}", *keywords[1:]])
    names, moved = ("lengths", *keywords), 4 * rows * (width // 2 + k)
    return Case(name, inputs, 0, moved, {"k": k}, names, dtypes=(torch.int32,), **more)


def _drawn_sizes(rng: Random) -> tuple[int, int, int]:
    width = any_size(rng, rng.choice((300, 20000)), 1)
    return any_size(rng, 3), width, min(width, rng.choice((0, 1, 8, 30, 300, 2100)))


def drawn(rng: Random) -> Case:
    how = flags(rng, "sort") | some(rng, dtype=("bf16", "fp16"), scores=list(SCORES))
    return case(*_drawn_sizes(rng), **how)


def drawn_paged(rng: Random) -> Case:
    return transform_case(*_drawn_sizes(rng), "page_table", *flags(rng, "row_to_batch"))


def _torch_top(x: Tensor, k: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    inside = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    indices = torch.where(inside, x, -torch.inf).topk(k, sorted=False).indices
    return indices, indices < lengths[:, None]


def _torch_ragged(x: Tensor, k: int, lengths: Tensor, offsets: Tensor) -> Tensor:
    indices, chosen = _torch_top(x, k, lengths)
    return torch.where(chosen, indices + offsets[:, None], -1).int()


def _torch_paged(x: Tensor, k: int, lengths: Tensor, page_table: Tensor) -> Tensor:
    indices, chosen = _torch_top(x, k, lengths)
    return torch.where(chosen, page_table.gather(1, indices), -1)


TESTS = (
    # One program to a row.
    case(2, 40, 5, sort=True, thorough=True),
    case(2, 1, 1),
    case(2, 300, 300, "fp16", "transposed"),
    case(0, 8, 2),
    case(2, 8, 0, sort=True),
    # By the maxima of groups.
    case(2, 9001, 30, "bf16", "misaligned", sort=True),
    case(1, 20000, 100, scores="tied"),
    case(2, 9001, 300, "fp16", "transposed"),  # both selections in one launch
    # By bytes.
    case(1, 16500, 2100, "bf16"),
    # Every tiling, with every SM busy.
    case(70001, 130, 8, "bf16", sort=True, gpu_only=True),
    case(300, 16001, 5000, "fp16", sort=True, gpu_only=True),
    case(64, 32768, 512, scores="ascending", sort=True, gpu_only=True),
    case(3, 1 << 23, 50, gpu_only=True),
    case(3, 3000001, 70001, scores="tied", sort=True, gpu_only=True),
    case(2, 100000, 100000, gpu_only=True),
)

LONG = ((64, 32768, 512), (2, 524288, 512))
BENCHMARKS = (
    Benchmark("long rows", [case(*shape) for shape in LONG], target=1.5),
    Benchmark("long rows, sorted", [case(*shape, sort=True) for shape in LONG], target=1.5),
    Benchmark(
        "other types and sizes",
        [
            case(64, 32768, 512, "bf16"),
            case(64, 32768, 2048),
            case(2, 524288, 2048),  # by bytes
            case(64, 32768, 8192, sort=True),
            case(32, 131072, 50, "bf16", sort=True),  # sampling from a vocabulary
            case(4096, 8192, 2048),  # an indexer's prefill
            case(4096, 128, 8),  # a router
            case(4096, 128, 8, sort=True),
        ],
    ),
)

OPERATORS = (
    Operator(
        "topk", "moe", topk, reference.topk, {"torch.topk": torch.topk}, TESTS, BENCHMARKS,
        drawn=drawn,
    ),
    Operator(
        "topk_ragged", "moe", topk_ragged, reference.topk_ragged, compiled(_torch_ragged),
        tests=(
            transform_case(3, 20, 24, "offsets"),
            transform_case(3, 9001, 30, "offsets"),
            transform_case(3, 9001, 300, "offsets"),
            transform_case(40, 100000, 4096, "offsets", gpu_only=True, thorough=True),
        ),
        drawn=lambda rng: transform_case(*_drawn_sizes(rng), "offsets"),
        benchmarks=(Benchmark("fp32", [transform_case(*LONG[0], "offsets")], target=1.0),),
    ),
    Operator(
        "topk_paged", "moe", topk_paged, reference.topk_paged, compiled(_torch_paged),
        tests=(
            transform_case(3, 40, 24, "page_table"),
            transform_case(4, 40, 16, "page_table", "row_to_batch"),
            transform_case(64, 32768, 512, "page_table", gpu_only=True, thorough=True),
        ),
        drawn=drawn_paged,
        benchmarks=(Benchmark("fp32", [transform_case(*LONG[0], "page_table")], target=1.0),),
    ),
)  # fmt: skip

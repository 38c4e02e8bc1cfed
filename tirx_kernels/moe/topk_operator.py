"""`topk` and its transforms: their checks, and their registration with PyTorch."""

import math

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe.topk_tilings import group_sizes

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_WIDTH = 2**31 - 2**16  # indices are int32, and so are those of a block that overhangs the row


def topk(x: Tensor, k: int, *, sorted: bool = False) -> tuple[Tensor, Tensor]:
    """Return the `k` largest entries along the last axis of `x`, and their int32 indices.

    They come in the order in which they stand in `x`, or with `sorted` from the largest down. NaN
    is the largest of all, -0 equals 0, and among equals the lower index comes first, so every run
    gives the same bits. `x` is fp32, bf16 or fp16, with any strides. There is no gradient.
    """
    if isinstance(x, Tensor) and x.dim() == 0:
        raise ValueError("x must have at least 1 dimension, got a scalar")
    _check_scores(x, x.dim() if isinstance(x, Tensor) else 2, k)
    *leading, width = x.shape
    if k > width:
        raise ValueError(f"k must be at most {width}, the last size of x, got {k}")
    if x.dim() == 2:
        top: tuple[Tensor, Tensor] = _topk(x, k, sorted)
        return top
    values, indices = _topk(x.reshape(math.prod(leading), width), k, sorted)
    return values.view(*leading, k), indices.view(*leading, k)


def topk_ragged(x: Tensor, k: int, *, lengths: Tensor, offsets: Tensor) -> Tensor:
    """Return `offsets[i]` plus the indices of the `k` largest of `x[i, :lengths[i]]`.

    The result is int32 [rows, k], in ascending order. A row shorter than `k` is padded with -1.
    """
    _check_scores(x, 2, k)
    _check_per_row("lengths", lengths, x)
    _check_per_row("offsets", offsets, x)
    places: Tensor = _topk_transform(x, k, lengths, offsets, None, None)
    return places


def topk_paged(
    x: Tensor, k: int, *, lengths: Tensor, page_table: Tensor, row_to_batch: Tensor | None = None
) -> Tensor:
    """Return `page_table[i, j]` for the indices j of the `k` largest of `x[i, :lengths[i]]`.

    With `row_to_batch`, row i uses the table's row `row_to_batch[i]`. The result is int32
    [rows, k], by ascending j. Padding, and whatever lies outside the table, is -1.
    """
    _check_scores(x, 2, k)
    _check_per_row("lengths", lengths, x)
    _check_indices("page_table", page_table, 2, x)
    if row_to_batch is not None:
        _check_per_row("row_to_batch", row_to_batch, x)
    elif page_table.shape[0] != x.shape[0]:
        raise ValueError(
            f"page_table must have {x.shape[0]} rows like x unless row_to_batch is given, "
            f"got shape {tuple(page_table.shape)}"
        )
    places: Tensor = _topk_transform(x, k, lengths, None, page_table, row_to_batch)
    return places


def _check_scores(x: Tensor, rank: int, k: int) -> None:
    launch.check_tensor("x", x, rank, DTYPES)
    if x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"x must have at most {MAX_WIDTH} columns, got shape {tuple(x.shape)}")
    if isinstance(k, bool) or not isinstance(k, int | torch.SymInt):
        raise TypeError(f"k must be an int, got {type(k).__name__}")
    if not 0 <= k <= MAX_WIDTH:
        raise ValueError(f"k must be from 0 to {MAX_WIDTH}, got {k}")


def _check_indices(name: str, value: Tensor, rank: int, x: Tensor) -> None:
    launch.check_tensor(name, value, rank, (torch.int32,))
    if value.device != x.device:
        raise ValueError(f"{name} must be on {x.device} like x, got {value.device}")


def _check_per_row(name: str, value: Tensor, x: Tensor) -> None:
    _check_indices(name, value, 1, x)
    if value.shape[0] != x.shape[0]:
        raise ValueError(
            f"{name} must have shape ({x.shape[0]},), one for each row of x, "
            f"got {tuple(value.shape)}"
        )


@launch.prepared
def _select(
    x: Tensor, lengths: Tensor | None, values: Tensor | None, indices: Tensor, *, sort: bool
) -> launch.Launcher:
    from tirx_kernels.moe import topk_block, topk_radix, topk_sort
    from tirx_kernels.moe.kernels.chain import can_chain

    (rows, width), k = x.shape, indices.shape[1]
    if rows == 0 or width == 0 or k == 0:
        return lambda *tensors: None
    sizes, chained = group_sizes(width, k), can_chain(x)
    select = topk_radix.prepare(x, k) if sizes is None else topk_block.prepare(x, k, sizes, chained)
    return topk_sort.prepare(rows, k, select, chained) if sort and k > 1 else select


@launch.prepared
def _transform(
    indices: Tensor, lengths: Tensor, offsets: Tensor | None, page_table: Tensor | None,
    row_to_batch: Tensor | None, *, width: int,
) -> launch.Launcher:  # fmt: skip
    from tirx_kernels.moe import topk_transform

    return topk_transform.prepare(indices, page_table, width)


def _allocate_indices(x: Tensor, k: int, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], k), dtype=torch.int32)


def _allocate(x: Tensor, k: int, sort: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], k)), _allocate_indices(x, k)


def _run(x: Tensor, k: int, sort: bool) -> tuple[Tensor, Tensor]:
    values, indices = _allocate(x, k, sort)
    _select(x, None, values, indices, sort=sort)
    return values, indices


def _run_transform(
    x: Tensor, k: int, lengths: Tensor, offsets: Tensor | None, page_table: Tensor | None,
    row_to_batch: Tensor | None,
) -> Tensor:  # fmt: skip
    def dense(per_row: Tensor | None) -> Tensor | None:  # copies 4 bytes a row, if anything
        return None if per_row is None else per_row.contiguous()

    indices, lengths = _allocate_indices(x, k), lengths.contiguous()
    if indices.numel():
        _select(x, lengths, None, indices, sort=False)
        width = x.shape[1]
        _transform(indices, lengths, dense(offsets), page_table, dense(row_to_batch), width=width)
    return indices


_topk = launch.register("topk(Tensor x, SymInt k, bool sort) -> (Tensor, Tensor)", _run, _allocate)
_topk_transform = launch.register(
    "topk_transform(Tensor x, SymInt k, Tensor lengths, Tensor? offsets, Tensor? page_table, "
    "Tensor? row_to_batch) -> Tensor",
    _run_transform,
    _allocate_indices,
)

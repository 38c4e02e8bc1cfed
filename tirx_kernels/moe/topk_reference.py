"""Top-k in plain PyTorch. A stable sort gives ties to the lower index, as the kernels do."""

import torch
from torch import Tensor


def topk(x: Tensor, k: int, *, sorted: bool = False) -> tuple[Tensor, Tensor]:
    indices = _ranked(x)[..., :k]
    if not sorted:
        indices = indices.sort().values
    return x.gather(-1, indices), indices.int()


def topk_ragged(x: Tensor, k: int, *, lengths: Tensor, offsets: Tensor) -> Tensor:
    indices, chosen = _within_lengths(x, k, lengths)
    return torch.where(chosen, indices + offsets[:, None], -1).int()


def topk_paged(
    x: Tensor, k: int, *, lengths: Tensor, page_table: Tensor, row_to_batch: Tensor | None = None
) -> Tensor:
    indices, chosen = _within_lengths(x, k, lengths)
    table = page_table if row_to_batch is None else page_table[row_to_batch]
    return torch.where(chosen, table.gather(1, indices * chosen), -1)


def _ranked(x: Tensor) -> Tensor:
    plain = torch.where(x.isnan(), torch.nan, x + 0.0)  # one kind of NaN, and one of zero
    return plain.sort(descending=True, stable=True).indices


def _within_lengths(x: Tensor, k: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, k] ascending indices, and which of them lie inside their row."""
    width = x.shape[1]
    lengths = lengths.clamp(0, width)[:, None]
    x = torch.where(torch.arange(width, device=x.device) < lengths, x, -torch.inf)
    indices = _ranked(torch.nn.functional.pad(x, (0, max(k - width, 0)), value=-torch.inf))
    indices = indices[:, :k].sort().values
    return indices, indices < lengths

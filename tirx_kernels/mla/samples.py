"""Random caches and indices, for the cases."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels.bench_suite.spec import Draw
from tirx_kernels.launch import ceil_div
from tirx_kernels.mla import caches
from tirx_kernels.mla.caches import E4M3, LATENT, ROPE

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": E4M3}
NAN_BYTE = 0xFF  # bytes of this are NaN in every type that a cache holds
RUBBISH = 2**30  # in the table entries that no key uses
AT_A_TIME = 2**17  # rows of a packed cache, whose fp32 draw is several times their size


def stands_in(x: Tensor) -> bool:
    """A large tensor on the CPU is there for a compile, so its values do not matter."""
    return x.is_cpu and x.numel() > 2**22


def integers(draw: Draw, shape: Sequence[int], count: int) -> Tensor:
    """From 0 to below `count`, about evenly: the low bits of random numbers."""
    return (draw(shape, torch.float32).view(torch.int32) & 0x7FFFFF) % max(count, 1)


def positive(draw: Draw, shape: Sequence[int]) -> Tensor:
    """Scales around 1 that are no powers of two."""
    return draw(shape, torch.float32).sigmoid() + 0.5


def octets(x: Tensor) -> Tensor:
    return x.view(torch.uint8)


def tensor(draw: Draw, shape: Sequence[int], dtype: torch.dtype, views: bool = False) -> Tensor:
    """With `views`, a misaligned slice with gaps."""
    if views:
        return draw((*shape[:-1], 2 * shape[-1] + 1), dtype)[..., 1::2]
    return draw(shape, dtype)


def indices(draw: Draw, shape: Sequence[int], rows: int, timed: bool) -> Tensor:
    """Rows may repeat. Unless `timed`, a quarter lie outside the cache, and none is row 0."""
    if timed:
        return integers(draw, shape, rows)
    inside, kind = 1 + integers(draw, shape, rows - 1), integers(draw, shape, 16)
    outside = inside.new_tensor([-1, -(2**31), rows, 2**31 - 1])[kind % 4]
    return inside.where(kind >= 4, outside)


def cache(draw: Draw, form: str, pages: int, page_size: int, width: int) -> Tensor:
    """`form` is a type, or "fp8" for the packed format of that width."""
    if form != "fp8":
        return draw((pages, page_size, 1, width), DTYPES[form])
    size = page_size * caches.PACKED_BYTES[width]
    stride = size if width > LATENT else ceil_div(size, caches.V4_ROW_BYTES) * caches.V4_ROW_BYTES
    packed = draw((0,), torch.uint8).new_empty((pages, stride))
    if not stands_in(packed):
        packed.fill_(NAN_BYTE)
        for part in packed.split(max(AT_A_TIME // page_size, 1)):
            part[:, :size] = _pages(draw, (len(part), page_size), width)
    return packed[:, :size].view(pages, page_size, 1, caches.PACKED_BYTES[width])


def _pages(draw: Draw, shape: tuple[int, int], width: int) -> Tensor:
    codes = octets(draw((*shape, width - ROPE), E4M3))
    last = octets(draw((*shape, ROPE), torch.bfloat16))
    if width > LATENT:
        scales = octets(positive(draw, (*shape, LATENT // caches.V32_RUN)))
        return torch.cat([codes, scales, last], 2).flatten(1)
    powers = (126 + integers(draw, (*shape, caches.V4_SCALE_BYTES), 3)).to(torch.uint8)
    powers[..., -1] = NAN_BYTE  # the pad
    return torch.cat([torch.cat([codes, last], 2).flatten(1), powers.flatten(1)], 1)


def spoil_first_row(x: Tensor) -> Tensor:
    """Row 0, where a kernel might send the indices that it skips, becomes NaN."""
    if x.numel():
        first = x[(0,) * (x.dim() - 1)]
        octets(first)[:LATENT].fill_(NAN_BYTE) if x.itemsize == 1 else first.fill_(torch.nan)
    return x


def page_table(draw: Draw, lengths: Sequence[int], page_size: int, timed: bool) -> Tensor:
    """Shuffled pages from 1 on. Unless `timed`, the entries without a key hold rubbish."""
    columns = ceil_div(max(lengths, default=0), page_size) + (not timed)
    order = draw((len(lengths) * columns,), torch.float32).argsort().int()
    table = 1 + order.view(len(lengths), columns)
    firsts = page_size * torch.arange(columns, device=table.device)
    return table if timed else table.where(firsts < table.new_tensor(lengths)[:, None], RUBBISH)

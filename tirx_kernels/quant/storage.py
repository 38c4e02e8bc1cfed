"""What each format keeps in memory: the shapes and types of its codes and scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tirx_kernels.launch import ceil_div

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Format:
    block: tuple[int, int]  # the rows and columns that share a scale
    codes: torch.dtype  # uint8 holds two e2m1 codes
    scales: torch.dtype  # uint8 is ue8m0

    @property
    def per_byte(self) -> int:
        return 1 if self.codes == E4M3 else 2


FORMATS = {
    "fp8_1x128": Format((1, 128), E4M3, torch.float32),
    "fp8_128x128": Format((128, 128), E4M3, torch.float32),
    "fp8_128x1": Format((128, 1), E4M3, torch.float32),
    "mxfp8": Format((1, 32), E4M3, torch.uint8),
    "mxfp4": Format((1, 32), torch.uint8, torch.uint8),
    "nvfp4": Format((1, 16), torch.uint8, E4M3),
}
# A layout says how the scales are stored. One-byte scales are "linear" or "128x4". Those of FP8
# blocks are "linear", "ue8m0" (powers of two, still in fp32) or "packed" (four bytes an int32).
BYTE_LAYOUTS = ("linear", "128x4")


def swizzled_size(rows: int, columns: int) -> int:
    return ceil_div(rows, 128) * ceil_div(columns, 4) * 512


def count_blocks(shape: Sequence[int], format: str) -> tuple[int, int]:
    """Down and across each matrix."""
    rows, columns = FORMATS[format].block
    return ceil_div(shape[-2], rows), ceil_div(shape[-1], columns)


def scales_shape(shape: Sequence[int], format: str, layout: str) -> tuple[int, ...]:
    rows, columns = count_blocks(shape, format)
    if layout == "128x4":
        return *shape[:-2], swizzled_size(rows, columns)
    return *shape[:-2], rows, ceil_div(columns, 4) if layout == "packed" else columns


def allocate(like: Tensor, shape: Sequence[int], format: str, layout: str) -> tuple[Tensor, Tensor]:
    """Codes and scales for values of `shape`. Kernels write no padding, so it is zeroed here."""
    kind, size = FORMATS[format], scales_shape(shape, format, layout)
    codes = like.new_empty((*shape[:-1], shape[-1] // kind.per_byte), dtype=kind.codes)
    rows, columns = count_blocks(shape, format)
    padded = layout in ("128x4", "packed") and (columns % 4 or (layout == "128x4" and rows % 128))
    new = like.new_zeros if padded else like.new_empty
    dtype = torch.int32 if layout == "packed" else kind.scales
    if format == "fp8_1x128":  # TMA fetches a column of scales, which must start on 16 bytes
        columns_first = new((*size[:-2], size[-1], ceil_div(rows, 4) * 4), dtype=dtype)
        return codes, columns_first.mT[..., :rows, :]
    return codes, new(size, dtype=dtype)


def as_bytes(x: Tensor) -> Tensor:
    """Kernels take every one-byte type as uint8."""
    return x.view(torch.uint8) if x.itemsize == 1 and x.dtype != torch.uint8 else x


def dense(small: Tensor | None) -> Tensor | None:
    """A tensor of one number a row or a matrix, copied if it is a view with gaps."""
    return None if small is None else small.contiguous()

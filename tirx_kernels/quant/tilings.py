"""How much of a tensor one program takes. The number of rows has no say, so it costs no compile."""

from dataclasses import dataclass

from tirx_kernels.launch import ceil_div
from tirx_kernels.toolchain import Architecture

TILE = 4096  # elements: four 16-byte loads of bf16 in flight for each of 128 threads
NARROWEST = 128  # the widest block that shares a scale
WIDEST_ROW = 16384  # 32 fp32 values in each of 512 threads
PIECE = 4096  # of a row that is too wide to hold


@dataclass(frozen=True)
class Tiling:
    rows: int
    block: int  # columns; a wider row is walked in pieces
    warps: int
    stages: int = 1  # a loop asks for `stages - 1` tiles ahead, into shared memory

    def row_tiles(self, n_rows: int) -> int:
        return ceil_div(n_rows, self.rows)

    def pieces(self, width: int) -> int:
        return ceil_div(width, self.block)


def covering(width: int) -> int:
    """The first power of two that is no less."""
    return 1 << max(width - 1, 0).bit_length()


def quantise(width: int, format_block: tuple[int, int] = (1, NARROWEST)) -> Tiling:
    """A tile holds whole blocks."""
    rows, columns = format_block
    if rows > 1:
        return Tiling(rows, 128, warps=8) if columns > 1 else Tiling(rows, 64, warps=4)
    block = min(max(covering(width), NARROWEST), 512)
    return Tiling(TILE // block, block, warps=4)


def dequantise(width: int) -> Tiling:
    return quantise(width)


def resident_programs(arch: Architecture) -> int:
    """How many programs of four warps the card runs at once, at 64 registers a thread."""
    return 8 * arch.sms


def whole_rows(width: int) -> Tiling:
    """For kernels that must see all of a row before they can quantise any of it."""
    block = max(covering(width), NARROWEST) if width <= WIDEST_ROW else PIECE
    rows = max(1, TILE // block)
    return Tiling(rows, block, warps=rows * block // 1024)

"""How much of a tensor one program takes. The number of rows has no say, so it costs no compile."""

from dataclasses import dataclass

from tirx_kernels.launch import ceil_div

NARROWEST = 128  # the widest block that shares a scale
WIDEST_ROW = 16384  # 32 fp32 values in each of 512 threads
PIECE = 4096  # of a row that is too wide to hold


@dataclass(frozen=True)
class Tiling:
    rows: int
    block: int  # columns; a wider row is walked in pieces
    warps: int
    stages: int = 1  # a loop asks for `stages - 1` tiles ahead, into shared memory
    registers: int | None = None  # the most for a thread; without it, ptxas chooses

    def row_tiles(self, n_rows: int) -> int:
        return ceil_div(n_rows, self.rows)

    def pieces(self, width: int) -> int:
        return ceil_div(width, self.block)


def covering(width: int) -> int:
    """The first power of two that is no less."""
    return 1 << max(width - 1, 0).bit_length()


def short_rows(width: int) -> Tiling:
    """Four 16-byte loads of bf16 in flight for each thread."""
    block = min(max(covering(width), NARROWEST), 512)
    return Tiling(4096 // block, block, warps=4)


def long_rows(width: int) -> Tiling:
    """For e2m1, where instructions are scarcer than bytes. In a program of one warp, a thread has
    64 values in as few rows as can be, and so few addresses to work out."""
    block = min(max(covering(width), NARROWEST), 1024)
    return Tiling(2048 // block, block, warps=1)


def quantise(width: int, format: str) -> Tiling:
    """A tile holds whole blocks."""
    if format == "fp8_128x128":
        return Tiling(128, 128, warps=8)
    if format == "fp8_128x1":
        return Tiling(128, 64, warps=4)
    return long_rows(width) if format.endswith("fp4") else short_rows(width)


def gated(width: int, format: str) -> Tiling:
    """For kernels that read two values for each that they quantise.

    Large tiles share the work on addresses, and leave few programs to start only to find no tokens.
    """
    block = min(max(covering(width), NARROWEST), 1024)
    return Tiling((8192 if format.endswith("fp4") else 4096) // block, block, warps=4)


def whole_rows(width: int, format: str) -> Tiling:
    """For kernels that must see all of a row before they can quantise any of it."""
    block = max(covering(width), NARROWEST) if width <= WIDEST_ROW else PIECE
    rows, per_thread = max(1, 2048 // block), 64 if format.endswith("fp4") else 32
    return Tiling(rows, block, warps=rows * block // (32 * per_thread))


def row_pieces(width: int) -> tuple[Tiling, int]:
    """`whole_rows` for e2m1 in eighths, and how many of those hold any of the row."""
    whole = whole_rows(width, "nvfp4")
    if whole.block < PIECE or width > WIDEST_ROW:
        return whole, 1
    eighth = Tiling(whole.rows, whole.block // 8, whole.warps)
    return eighth, eighth.pieces(width)


def scan(width: int) -> Tiling:
    """For a kernel that only reads: long runs of memory, and four 16-byte loads for each thread."""
    block = min(max(covering(width), NARROWEST), 8192)
    return Tiling(8192 // block, block, warps=8)

"""How much of a tensor one program takes. The number of rows has no say, so it costs no compile."""

from tirx_kernels.quant.tilings import Tiling, covering
from tirx_kernels.toolchain import Architecture

SMALLEST_TILE = 2048  # elements: narrow rows share a program, or starting it would cost the most
PER_THREAD = 16  # elements: two 16-byte loads of bf16 in flight for each operand
WIDEST_NORM = 16384  # 32 fp32 values in each of 512 threads, with room for their weights
WIDEST_SHARED = 128 * 8192  # among programs of `softmax`: as many pieces as one has threads
WIDEST_GRADIENT = 8192  # beside x and dy, a thread holds the weights and their gradients
PIECE = 4096  # of a row that is too wide to hold
SHARED_RESERVE = 4096  # bytes left for reductions across warps


def _tile(block: int, per_thread: int = PER_THREAD, stages: int = 1) -> Tiling:
    rows = max(1, SMALLEST_TILE // block)
    return Tiling(rows, block, min(max(rows * block // (32 * per_thread), 4), 16), stages)


def _stages(tile_bytes: int, arch: Architecture) -> int:
    return min(3, 1 + (arch.shared_bytes - SHARED_RESERVE) // tile_bytes)


def norm(width: int) -> Tiling:
    """Few warps to a row make its reductions cheap, and let an SM hold more rows."""
    return _tile(covering(width) if width <= WIDEST_NORM else PIECE, 2 * PER_THREAD)


def norm_gradient(width: int, itemsize: int, arch: Architecture) -> Tiling:
    block = covering(width) if width <= WIDEST_GRADIENT else PIECE
    return _tile(block, stages=_stages(2 * max(block, SMALLEST_TILE) * itemsize, arch))


def resident_programs(tiling: Tiling, arch: Architecture) -> int:
    """How many programs of the norms' gradient the card runs at once, at 128 registers a thread."""
    return arch.sms * max(1, 16 // tiling.warps)


def partial_sums(width: int) -> Tiling:
    """Strips one cache line wide make many programs. Wide rows have few partials to add."""
    block = 32 if width <= WIDEST_GRADIENT else 512
    return Tiling(4096 // block, block, warps=4)


def elementwise(width: int) -> Tiling:
    """Short pieces, so that little of a row's last one hangs over the edge."""
    return _tile(min(covering(width), 1024))


def softmax(width: int) -> Tiling:
    if width <= WIDEST_NORM:
        return _tile(covering(width))
    if width <= WIDEST_SHARED:
        warps = 2 if width <= 65536 else 4  # larger pieces leave fewer others to wait for
        # 64 values in a thread. The limit fits 20 warps on an SM, to load while others wait.
        return Tiling(1, 2048 * warps, warps, registers=96)
    return Tiling(1, 32768, warps=32)

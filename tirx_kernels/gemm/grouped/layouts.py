"""How a batch of matrices lies in memory."""

from torch import Tensor

from tirx_kernels.gemm import dispatch
from tirx_kernels.gemm.tilings import Order

VECTOR_BYTES = 16
MAX_STRIDE = 2**29  # TileLang counts a stride's bytes in 32 bits


def order_of(x: Tensor) -> Order:
    """The order that all of the matrices share."""
    whole_vectors = len(x) == 1 or x.stride(0) * x.itemsize % VECTOR_BYTES == 0
    return dispatch.order_of(x[0]) if whole_vectors else "any"


def tma_reaches(x: Tensor) -> bool:
    """Whether TMA can address `x` with its last axis innermost."""
    outer = [x.stride(axis) for axis in (0, 1) if x.shape[axis] > 1]
    return (
        x.stride(2) == 1
        and x.data_ptr() % VECTOR_BYTES == 0
        and all(0 < step < MAX_STRIDE and step * x.itemsize % VECTOR_BYTES == 0 for step in outer)
    )

"""Write an accumulator out through shared memory, without waiting for it to arrive."""

from collections.abc import Sequence

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, BufferRegion, PrimExpr

from tirx_kernels.tirx_lite.roles import Roles

STRIP_BYTES = 128  # one row of a TMA box in the widest swizzle
CONSUMER_BARRIER = 1  # barrier 0 is the whole block's


class Epilogue:
    """Sends a tile to global memory in column strips, through two staging buffers in turn.

    Staging the whole tile would cost the ring a stage. TMA reads one strip while the consumers
    write the next, clips at the matrix's edges, and finishes while the next tile begins.
    """

    def __init__(
        self, rows: int, cols: int, dtype: object, roles: Roles, row_bytes: int = STRIP_BYTES
    ) -> None:
        """A strip's row takes `row_bytes` at most."""
        self.rows, self.roles = rows, roles
        self.width = min(cols // 2, row_bytes * 8 // T.dtype(dtype).bits)
        self.strips = cols // self.width
        if cols % (2 * self.width):
            raise ValueError(f"a tile of {cols} columns is no even number of {self.width}-strips")
        self.staging = IRBuilder.name("staging", T.alloc_shared((2, rows, self.width), dtype))

    def store(
        self, acc: Buffer, out: Buffer, row: PrimExpr, col: PrimExpr, batch: Sequence[PrimExpr] = ()
    ) -> None:
        """Store `acc` with its corner at `out[*batch, row, col]`. All consumers must call this."""
        for strip in range(self.strips):  # unrolled here: registers cannot be indexed at run time
            left = strip * self.width
            target = out[*batch, row : row + self.rows, col + left : col + left + self.width]
            self._store_strip(acc, target, left, strip % 2)

    @T.inline
    def _store_strip(self, acc: Buffer, target: BufferRegion, left: int, turn: int) -> None:
        right = left + self.width
        T.tma_store_wait(1)  # the store before last has finished reading this buffer
        T.sync_threads(CONSUMER_BARRIER, self.roles.consumers)
        T.copy(acc[:, left:right], self.staging[turn, :, :])
        T.fence_proxy_async()  # TMA does not see ordinary stores without it
        T.sync_threads(CONSUMER_BARRIER, self.roles.consumers)
        T.tma_copy(self.staging[turn, :, :], target)

    def drain(self) -> PrimExpr:
        """Wait for the last stores: shared memory must outlive them."""
        return T.tma_store_wait(0)

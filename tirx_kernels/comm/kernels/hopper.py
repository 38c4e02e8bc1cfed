"""C = A @ B on Hopper while A is still arriving: `gemm`'s kernel, with other tiles to walk.

Only the producer waits, for the flags of the one tile that it is about to load. The consumers learn
nothing of it: to them, the ring is just slow to fill. Tiles of this rank's own rows come straight
from the caller's tensor, with no copy before them and no flag.
"""

import functools
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels import launch
from tirx_kernels.comm.settings import ROWS_PER_FLAG
from tirx_kernels.gemm.hopper import Program
from tirx_kernels.gemm.hopper_loops import piece
from tirx_kernels.gemm.tilings import Order, Plan, Tiling
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, Flags, TileScheduler


class ArrivingTiles(TileScheduler):
    """Starts at this rank's own rows, which are there first, and goes round."""

    def __init__(
        self,
        tile: Tiling,
        m: PrimExpr,
        n: PrimExpr,
        blocks: PrimExpr,
        first: PrimExpr,
        flags: Flags,
        own: Buffer,
        own_rows: PrimExpr,
    ) -> None:
        super().__init__(T.ceildiv(m, tile.m), T.ceildiv(n, tile.n), 1, blocks, tile.band)
        self.m, self.height, self.flags = m, tile.m, flags
        self.shift, self.own, self.own_rows = T.ceildiv(first, tile.m), own, own_rows

    def locate(self, wave: PrimExpr) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
        split, row, col = super().locate(wave)
        return split, T.alloc_var("int32", init=T.truncmod(row + self.shift, self.rows))[0], col

    @T.inline
    @no_type_check
    def await_operands(self, row, col):
        for part in T.serial(self.height // ROWS_PER_FLAG):
            flag = row * (self.height // ROWS_PER_FLAG) + part
            if flag * ROWS_PER_FLAG < self.m:
                self.flags.await_count(flag, T.min(self.m - flag * ROWS_PER_FLAG, ROWS_PER_FLAG))


class GatheringProgram(Program):
    @T.inline
    @no_type_check
    def produce(self, A, B, a_shared, b_shared, ring, tiles, k_steps):
        tile = self.tile
        for wave in T.serial(tiles.waves):
            _split, row, col = tiles.locate(wave)
            top = (row - tiles.shift) * tile.m  # among the own rows
            is_own = T.alloc_var("bool", init=T.And(top >= 0, top < tiles.own_rows))
            if T.Not(is_own):
                tiles.await_operands(row, col)
            for k in T.serial(k_steps):
                step, depth = wave * k_steps + k, piece(k, tile.k)
                slot = ring.slot(step)
                ring.acquire(step)
                if is_own:
                    T.tma_copy(
                        tiles.own[top : top + tile.m, depth],
                        a_shared[slot, :, :],
                        barrier=ring.landed(step),
                    )
                else:
                    T.tma_copy(
                        A[piece(row, tile.m), depth],
                        a_shared[slot, :, :],
                        barrier=ring.landed(step),
                    )
                T.tma_copy(
                    B[self.as_b(depth, piece(col, tile.n))],
                    b_shared[slot, :, :],
                    barrier=ring.landed(step),
                )
                ring.publish(step)


@functools.cache
def build(tile: Tiling, transpose_b: bool, dtype: torch.dtype) -> Any:
    M, N, K, F, R, lda, ldb, ldc, ldo = T.dynamic("M, N, K, F, R, lda, ldb, ldc, ldo")
    program = GatheringProgram(tile, False, transpose_b)

    @T.prim_func
    @no_type_check
    def allgather_gemm_hopper(
        A: T.StridedTensor((M, K), (lda, 1), dtype),
        B: T.StridedTensor(program.as_b(K, N), (ldb, 1), dtype),
        C: T.StridedTensor((M, N), (ldc, 1), dtype),
        Counts: T.Tensor((F,), "int32"),
        Late: T.Tensor((1,), "int32"),
        Own: T.StridedTensor((R, K), (ldo, 1), dtype),
        own_rows: T.int32,
        blocks: T.int32,
        k_steps: T.int32,
        first: T.int32,
        nanoseconds: T.int64,
    ):
        with T.Kernel(blocks, threads=program.roles.threads):
            flags = Flags(Counts, Late, nanoseconds)
            tiles = ArrivingTiles(tile, M, N, blocks, first, flags, Own, own_rows)
            program.run(A, B, C, tiles, k_steps)

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(allgather_gemm_hopper, target=target, pass_configs=HAND_SYNCHRONISED)


def prepare(
    a: Tensor, b: Tensor, c: Tensor, orders: tuple[Order, ...], plan: Plan,
    blocks: int, first: int, nanoseconds: int,
) -> launch.Launcher:  # fmt: skip
    transpose_b = orders[1] == "col"
    kernel = build(plan.tiling, transpose_b, a.dtype)
    scalars = blocks, plan.k_steps, first, nanoseconds

    def launcher(
        a: Tensor, b: Tensor, c: Tensor, flags: Tensor, late: Tensor, own: Tensor | None = None
    ) -> None:
        """`own` stands for the tiles of `a` that start from row `first` on."""
        direct = (a, 0) if own is None else (own, len(own))  # TileLang has no optional arguments
        kernel(a, b.T if transpose_b else b, c, flags, late, *direct, *scalars)

    return launcher

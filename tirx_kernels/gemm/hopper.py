"""C = A @ B on Hopper: one warp feeds a ring of TMA stages while warpgroups drain it with wgmma.

Blocks are persistent, one to an SM. The producer runs ahead across tile boundaries, so the ring
is full again by the time the consumers have stored their last tile. TMA reads zeros past a
matrix's edge and clips what it writes, so nothing here is masked.
"""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.hopper_loops import MainLoop, piece
from tirx_kernels.gemm.tilings import Order, Plan, Tiling
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, Epilogue, Ring, Roles, TileScheduler


@dataclass(frozen=True)
class Program:
    """What a block does. A transposed operand is stored [K, M] or [N, K]: wgmma reads both."""

    tile: Tiling
    transpose_a: bool
    transpose_b: bool

    @property
    def roles(self) -> Roles:
        return Roles(warpgroups=self.tile.warps // 4)

    def as_a(self, m: Any, k: Any) -> tuple[Any, Any]:
        return (k, m) if self.transpose_a else (m, k)

    def as_b(self, k: Any, n: Any) -> tuple[Any, Any]:
        return (n, k) if self.transpose_b else (k, n)

    @T.inline
    @no_type_check
    def run(self, A, B, C, tiles, k_steps):
        tile, roles = self.tile, self.roles
        a_shared = T.alloc_shared((tile.stages, *self.as_a(tile.m, tile.k)), A.dtype)
        b_shared = T.alloc_shared((tile.stages, *self.as_b(tile.k, tile.n)), B.dtype)
        ring = Ring(tile.stages, roles)
        if roles.is_consumer():
            roles.take_registers()
            self.consume(C, a_shared, b_shared, ring, tiles, k_steps)
        else:
            roles.give_registers()
            if roles.is_producer():
                self.produce(A, B, a_shared, b_shared, ring, tiles, k_steps)

    @T.inline
    @no_type_check
    def produce(self, A, B, a_shared, b_shared, ring, tiles, k_steps):
        tile, as_a, as_b = self.tile, self.as_a, self.as_b
        for wave in T.serial(tiles.waves):
            split, row, col = tiles.locate(wave)
            tiles.await_operands(row, col)
            rows, cols = piece(row, tile.m), piece(col, tile.n)
            for k in T.serial(k_steps):
                step, depth = wave * k_steps + k, piece(split * k_steps + k, tile.k)
                slot = ring.slot(step)
                ring.acquire(step)
                T.tma_copy(A[as_a(rows, depth)], a_shared[slot, :, :], barrier=ring.landed(step))
                T.tma_copy(B[as_b(depth, cols)], b_shared[slot, :, :], barrier=ring.landed(step))
                ring.publish(step)

    @T.inline
    @no_type_check
    def consume(self, C, a_shared, b_shared, ring, tiles, k_steps):
        tile = self.tile
        acc = T.alloc_fragment((tile.m, tile.n), "float32")
        epilogue = Epilogue(tile.m, tile.n, C.dtype, self.roles)
        loop = MainLoop(ring, a_shared, b_shared, self.transpose_a, self.transpose_b)
        for wave in T.serial(tiles.waves):
            split, row, col = tiles.locate(wave)
            loop.accumulate(acc, wave * k_steps, k_steps)
            # The splits of K lie side by side in C.
            epilogue.store(acc, C, row * tile.m, (split * tiles.cols + col) * tile.n)
        epilogue.drain()


@functools.cache
def build(
    tile: Tiling, transpose_a: bool, transpose_b: bool, dtype: torch.dtype, out_dtype: torch.dtype
) -> Any:
    M, N, K, W, lda, ldb, ldc = T.dynamic("M, N, K, W, lda, ldb, ldc")  # no size costs a compile
    program = Program(tile, transpose_a, transpose_b)

    @T.prim_func
    @no_type_check
    def gemm_hopper(
        A: T.StridedTensor(program.as_a(M, K), (lda, 1), dtype),
        B: T.StridedTensor(program.as_b(K, N), (ldb, 1), dtype),
        C: T.StridedTensor((M, W), (ldc, 1), out_dtype),
        blocks: T.int32,
        splits: T.int32,
        k_steps: T.int32,
    ):
        with T.Kernel(blocks, threads=program.roles.threads):
            rows, cols = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
            program.run(A, B, C, TileScheduler(rows, cols, splits, blocks, tile.band), k_steps)

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(gemm_hopper, target=target, pass_configs=HAND_SYNCHRONISED)


def prepare(
    a: Tensor, b: Tensor, c: Tensor, orders: tuple[Order, ...], plan: Plan
) -> launch.Launcher:
    transpose_a, transpose_b = orders[0] == "col", orders[1] == "col"
    kernel = build(plan.tiling, transpose_a, transpose_b, a.dtype, c.dtype)
    tiles = plan.tiling.tiles(len(a), b.shape[1]) * plan.splits
    blocks = launch.even_blocks(tiles, launch.target(a).sms)
    return lambda a, b, c: kernel(
        a.T if transpose_a else a, b.T if transpose_b else b, c, blocks, plan.splits, plan.k_steps
    )

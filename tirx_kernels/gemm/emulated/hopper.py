"""C = Σ Aᵢ Bⱼᵀ over the parts of two split operands on Hopper, built like `gemm/hopper.py`.

A stage of the ring holds every part of both operands, so six tiles serve six products. Each
warpgroup must wait for its products before it can add them to its fp32 sum, and meanwhile the
other one has the tensor cores.
"""

import functools
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.emulated.methods import Method
from tirx_kernels.gemm.hopper_loops import piece
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, Epilogue, Ring, Roles, TileScheduler


@functools.cache
def build(method: Method) -> Any:
    M, N, K, a_rows, b_rows, ldc = T.dynamic("M, N, K, a_rows, b_rows, ldc")
    tile, parts = method.hopper, method.parts
    # wgmma wants TF32 by its name, and TileLang lets an fp32 tensor pass for it.
    dtype = T.tfloat32 if method.dtype == torch.float32 else method.dtype
    roles = Roles(warpgroups=tile.warps // 4)

    def fetch(operand: Any, shared: Any, tile_index: Any, k: Any, ring: Ring, step: Any) -> None:
        size = shared.shape[2]
        for part in range(parts):
            rows = piece(part * (operand.shape[0] // (parts * size)) + tile_index, size)
            source, target = operand[rows, piece(k, tile.k)], shared[ring.slot(step), part, :, :]
            T.evaluate(T.tma_copy(source, target, barrier=ring.landed(step)))

    def multiply(a_shared: Any, b_shared: Any, slot: Any, partial: Any) -> None:
        for index, (i, j) in enumerate(method.products):
            product = T.wgmma_gemm(
                a_shared[slot, i, :, :], b_shared[slot, j, :, :], partial, transpose_B=True,
                policy=T.GemmWarpPolicy.FullRow, clear_accum=index == 0,
            )  # fmt: skip
            T.evaluate(product)

    @T.macro
    @no_type_check
    def produce(A, B, a_shared, b_shared, ring, tiles, k_steps):
        for wave in T.serial(tiles.waves):
            _, row, col = tiles.locate(wave)
            for k in T.serial(k_steps):
                step = wave * k_steps + k
                ring.acquire(step)
                fetch(A, a_shared, row, k, ring, step)
                fetch(B, b_shared, col, k, ring, step)
                ring.publish(step)

    @T.macro
    @no_type_check
    def consume(C, a_shared, b_shared, ring, tiles, k_steps):
        acc = T.alloc_fragment((tile.m, tile.n), "float32")
        partial = T.alloc_fragment((tile.m, tile.n), "float32")
        epilogue = Epilogue(tile.m, tile.n, torch.float32, roles)
        for wave in T.serial(tiles.waves):
            _, row, col = tiles.locate(wave)
            T.clear(acc)
            for k in T.serial(k_steps):
                step = wave * k_steps + k
                ring.wait(step)
                multiply(a_shared, b_shared, ring.slot(step), partial)
                T.wait_wgmma(0)
                ring.release(step)
                for i, j in T.Parallel(tile.m, tile.n):  # rounds, where tensor cores truncate
                    acc[i, j] += partial[i, j]
            epilogue.store(acc, C, row * tile.m, col * tile.n)
        epilogue.drain()

    @T.prim_func
    @no_type_check
    def gemm_emulated_hopper(
        A: T.Tensor((a_rows, K), dtype),
        B: T.Tensor((b_rows, K), dtype),
        C: T.StridedTensor((M, N), (ldc, 1), "float32"),
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            a_shared = T.alloc_shared((tile.stages, parts, tile.m, tile.k), dtype)
            b_shared = T.alloc_shared((tile.stages, parts, tile.n, tile.k), dtype)
            ring = Ring(tile.stages, roles)
            tiles = TileScheduler(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), 1, blocks, tile.band)
            if roles.is_consumer():
                roles.take_registers()
                consume(C, a_shared, b_shared, ring, tiles, K // tile.k)
            else:
                roles.give_registers()
                if roles.is_producer():
                    produce(A, B, a_shared, b_shared, ring, tiles, K // tile.k)

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(gemm_emulated_hopper, target=target, pass_configs=HAND_SYNCHRONISED)


def prepare(c: Tensor, method: Method) -> launch.Launcher:
    kernel = build(method)
    blocks = min(launch.target(c).sms, method.hopper.tiles(*c.shape))
    return lambda a_parts, b_parts, c: kernel(a_parts, b_parts, c, blocks)

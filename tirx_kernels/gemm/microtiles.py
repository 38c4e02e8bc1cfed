"""C = A @ B in true fp32, which tensor cores cannot do: each thread owns a microtile of C.

For every k a thread reads a few values of A and of B from shared memory and multiplies each with
each, so almost every instruction it issues is an FMA. Meanwhile the next slab of K is on its way
from global memory into registers, and goes into the other half of a double buffer.
"""

import functools
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.script.ir_builder import IRBuilder

from tirx_kernels import launch
from tirx_kernels.gemm.tilings import Order, Plan, Tiling
from tirx_kernels.tirx_lite import WARP

VECTOR = 4  # floats in one 16-byte access
MICRO_M, MICRO_N = 16, 8  # 128 FMAs for six 16-byte reads
LANE_ROWS, LANE_COLS = 4, 8  # a warp's lanes over its patch of C: few distinct addresses per read
PAD = VECTOR  # spreads a transposing store over the banks and keeps rows aligned


class Slab:
    """One operand's way into shared memory, where it lies as [k][m or n] however it was stored."""

    def __init__(self, source: Any, k_contiguous: bool, size: int, tile: Tiling) -> None:
        name = source.name.lower()
        self.source, self.k_contiguous, self.threads = source, k_contiguous, tile.warps * WARP
        self.per_line = (tile.k if k_contiguous else size) // VECTOR
        self.vectors = size * tile.k // VECTOR // self.threads
        self.shared = IRBuilder.name(
            f"{name}_shared", T.alloc_shared((2, tile.k, size + PAD), "float32")
        )
        self.held = IRBuilder.name(f"{name}_held", T.alloc_local((self.vectors, VECTOR), "float32"))

    def _place(self, vector: Any) -> tuple[Any, Any]:
        index = vector * self.threads + T.get_thread_binding()
        return index // self.per_line, index % self.per_line * VECTOR

    @T.inline
    @no_type_check
    def fetch(self, start, depth, ragged=False):
        """Past M or N it reads the last line or vector again, for sums that are never stored.

        Only a `ragged` slab may begin before K does, so the others need no guards.
        """
        rows, cols = self.source.shape
        for vector in T.unroll(self.vectors):
            line, offset = self._place(vector)
            if self.k_contiguous:
                self._load(vector, T.min(start + line, rows - 1), depth + offset, ragged)
            else:
                col = T.min((start + offset) // VECTOR, cols // VECTOR - 1) * VECTOR
                self._load(vector, depth + line, col, ragged)

    @T.inline
    @no_type_check
    def _load(self, vector, row, col, ragged):
        if ragged:
            for v in T.vectorized(VECTOR):
                self.held[vector, v] = 0
        if not ragged or (col if self.k_contiguous else row) >= 0:
            for v in T.vectorized(VECTOR):
                self.held[vector, v] = self.source[row, col + v]

    @T.inline
    @no_type_check
    def deposit(self, half):
        for vector in T.unroll(self.vectors):
            line, offset = self._place(vector)
            if self.k_contiguous:
                for v in T.unroll(VECTOR):
                    self.shared[half, offset + v, line] = self.held[vector, v]
            else:
                for v in T.vectorized(VECTOR):
                    self.shared[half, line, offset + v] = self.held[vector, v]

    @T.inline
    @no_type_check
    def read(self, values, half, k, first, lanes):
        for group in T.unroll(values.shape[0] // VECTOR):
            for v in T.vectorized(VECTOR):
                values[group * VECTOR + v] = self.shared[
                    half, k, first + group * lanes * VECTOR + v
                ]


@functools.cache
def build(tile: Tiling, transpose_a: bool, transpose_b: bool, device: torch.device) -> Any:
    """A transposed operand is stored [K, M] or [N, K]. Each device gets a build of its own."""
    M, N, K, lda, ldb, ldc = T.dynamic("M, N, K, lda, ldb, ldc")
    warp_m, warp_n = LANE_ROWS * MICRO_M, LANE_COLS * MICRO_N
    unit = 1 if transpose_a and not transpose_b else VECTOR  # K is a multiple of this

    @T.prim_func
    @no_type_check
    def gemm_microtiles(
        A: T.StridedTensor((K, M) if transpose_a else (M, K), (lda, 1), "float32"),
        B: T.StridedTensor((N, K) if transpose_b else (K, N), (ldb, 1), "float32"),
        C: T.StridedTensor((M, N), (ldc, 1), "float32"),
        one: T.float32,
    ):
        T.assume(lda % VECTOR == 0)
        T.assume(ldb % VECTOR == 0)
        T.assume(ldc % VECTOR == 0)
        grid = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
        with T.Kernel(*grid, threads=tile.warps * WARP) as (tile_row, tile_col):
            T.annotate_min_blocks_per_sm(2)  # one computes while the other waits at its barrier
            a = Slab(A, not transpose_a, tile.m, tile)
            b = Slab(B, transpose_b, tile.n, tile)
            a_values = T.alloc_local((MICRO_M,), "float32")
            b_values = T.alloc_local((MICRO_N,), "float32")
            acc = T.alloc_local((MICRO_M, MICRO_N), "float32")
            row0, col0 = tile_row * tile.m, tile_col * tile.n
            warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
            row = warp // (tile.n // warp_n) * warp_m + lane // LANE_COLS * VECTOR
            col = warp % (tile.n // warp_n) * warp_n + lane % LANE_COLS * VECTOR

            T.clear(acc)
            steps = T.ceildiv(K, tile.k)
            origin = (K // unit - steps * (tile.k // unit)) * unit  # the last slab ends with K
            a.fetch(row0, origin, ragged=True)
            b.fetch(col0, origin, ragged=True)
            for step in T.serial(steps):
                a.deposit(step % 2)
                b.deposit(step % 2)
                T.sync_threads()  # one barrier a step: the other half is what the slow warps read
                if step + 1 < steps:
                    a.fetch(row0, origin + (step + 1) * tile.k)
                    b.fetch(col0, origin + (step + 1) * tile.k)
                for k in T.unroll(tile.k):
                    a.read(a_values, step % 2, k, row, LANE_ROWS)
                    b.read(b_values, step % 2, k, col, LANE_COLS)
                    for i in T.unroll(MICRO_M):
                        for place in T.unroll(MICRO_N):  # to and fro: each FMA reuses an operand
                            j = T.Select(i % 2 == 0, place, MICRO_N - 1 - place)
                            acc[i, j] += a_values[i] * b_values[j]

            # A 16-byte store takes four registers in a row. Were those the sums themselves, ptxas
            # could not keep each out of its factors' register bank. Multiplying by `one` frees it.
            for i in T.unroll(MICRO_M):
                for group in T.unroll(MICRO_N // VECTOR):
                    c_row = row0 + row + i // VECTOR * LANE_ROWS * VECTOR + i % VECTOR
                    c_col = col0 + col + group * LANE_COLS * VECTOR
                    if c_row < M and c_col < N:
                        for v in T.vectorized(VECTOR):
                            C[c_row, c_col + v] = acc[i, group * VECTOR + v] * one

    return tilelang.compile(
        gemm_microtiles,
        pass_configs={
            "tl.disable_thread_storage_sync": True,
            "tl.disable_safe_memory_legalize": True,
        },
    )


def prepare(
    a: Tensor, b: Tensor, c: Tensor, orders: tuple[Order, ...], plan: Plan
) -> launch.Launcher:
    transpose_a, transpose_b = orders[0] == "col", orders[1] == "col"
    kernel = build(plan.tiling, transpose_a, transpose_b, a.device)
    return lambda a, b, c: kernel(a.T if transpose_a else a, b.T if transpose_b else b, c, 1.0)

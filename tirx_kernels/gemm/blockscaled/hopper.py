"""Block-scaled products on Hopper, whose tensor cores know neither 4-bit codes nor scales.

It is `gemm`'s kernel with a decoder for a producer. TMA fills a first ring with codes and scales;
one warpgroup turns them into bf16 tiles in a second ring; the consumers drain that with wgmma,
as they would tiles that came from memory. Decoding takes the integer and FMA pipes, which wgmma
leaves idle. TMA reads zeros past the edges, and a zero code with a zero scale is zero.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.tirx import Buffer

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled import scales
from tirx_kernels.gemm.blockscaled.decode import GROUP, VECTOR, Decoder
from tirx_kernels.gemm.blockscaled.operands import RUN, Format, Problem
from tirx_kernels.gemm.blockscaled.tilings import Plan
from tirx_kernels.gemm.hopper_loops import MainLoop, piece
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.launch import ceil_div
from tirx_kernels.tirx_lite import (
    HAND_SYNCHRONISED,
    WARP,
    WARPGROUP,
    Epilogue,
    Ring,
    Roles,
    TileScheduler,
)

DECODER_REGISTERS = 136
DEPTH = 3  # steps of codes under way


class Operand:
    """One operand's way from global memory to its bf16 tiles. A thread decodes whole runs."""

    def __init__(self, format: Format, codes: Buffer, scales: Buffer, rows: int, tile: Tiling):
        self.codes, self.scales, self.rows = codes, scales, rows
        self.runs, self.run_words = tile.k // RUN, RUN // format.per_byte // 4
        self.turns = rows * self.runs // WARPGROUP
        self.codes_shared = T.alloc_shared((DEPTH, rows, self.runs * self.run_words), "int32")
        self.scales_shared = T.alloc_shared((DEPTH, self.runs, rows), "int32")
        self.tiles = T.alloc_shared((tile.stages, rows, tile.k), "bfloat16")
        self.words = T.alloc_local((self.turns, self.run_words), "uint32")
        self.scale_words = T.alloc_local((self.turns,), "uint32")
        self.decoder = Decoder(format)

    def _place(self, turn: Any) -> tuple[Any, Any]:
        index = turn * WARPGROUP + T.get_thread_binding() % WARPGROUP
        return index // self.runs, index % self.runs

    @T.inline
    @no_type_check
    def request(self, ring, step, top, scales_top, k):
        slot = ring.slot(step)
        words, runs = piece(k, self.runs * self.run_words), piece(k, self.runs)
        T.tma_copy(
            self.codes[top : top + self.rows, words],
            self.codes_shared[slot, :, :],
            barrier=ring.landed(step),
        )
        T.tma_copy(
            self.scales[runs, scales_top : scales_top + self.rows],
            self.scales_shared[slot, :, :], barrier=ring.landed(step),
        )  # fmt: skip

    @T.inline
    @no_type_check
    def read(self, slot):
        for turn in T.unroll(self.turns):
            row, run = self._place(turn)
            for vector in T.unroll(self.run_words // VECTOR):
                for i in T.vectorized(VECTOR):
                    word = vector * VECTOR + i
                    self.words[turn, word] = self.codes_shared[
                        slot, row, run * self.run_words + word
                    ]
            self.scale_words[turn] = self.scales_shared[slot, run, row]

    @T.inline
    @no_type_check
    def write(self, slot):
        for turn in T.unroll(self.turns):
            row, run = self._place(turn)
            for group in T.unroll(RUN // GROUP):
                scale = self.scale_words[turn] >> group // 2 * 16 & 0xFFFF
                self.decoder.decode(self.words, turn, group, T.cast(scale, "uint32"))
                for i in T.vectorized(GROUP):
                    self.tiles[slot, row, run * RUN + group * GROUP + i] = self.decoder.values[i]


@cache
def build(tile: Tiling, a_format: Format, b_format: Format, out_dtype: torch.dtype) -> Any:
    M, N, W, a_words, b_words, runs, width = T.dynamic("M, N, W, a_words, b_words, runs, width")
    lda, ldb, ldd = T.dynamic("lda, ldb, ldd")
    roles = Roles(tile.warps // 4, producer_registers=DECODER_REGISTERS)

    @T.macro
    @no_type_check
    def request(a, b, packed, k_steps, wave, place, k):
        """A consumer's warp asks for step k of a tile, since the decoders have no time to spare."""
        if T.get_thread_binding() < WARP and k < k_steps:
            step, along = wave * k_steps + k, place[0] * k_steps + k
            b_first = T.ceildiv(M, scales.ROWS) * scales.ROWS
            packed.acquire(step)
            a.request(packed, step, place[1] * tile.m, place[1] * tile.m, along)
            b.request(packed, step, place[2] * tile.n, b_first + place[2] * tile.n, along)
            packed.publish(step)

    @T.macro
    @no_type_check
    def decode(a, b, packed, ring, steps):
        for step in T.serial(steps):
            packed.wait(step)
            a.read(packed.slot(step))
            b.read(packed.slot(step))
            ring.acquire(step)
            a.write(ring.slot(step))
            b.write(ring.slot(step))
            T.fence_proxy_async()  # wgmma does not see ordinary stores without it
            T.sync_warp()  # one lane speaks for all, below
            packed.release(step)
            if T.get_thread_binding() % WARP == 0:
                ring.publish(step)

    @T.macro
    @no_type_check
    def begin(ask, tiles, wave):
        if wave < tiles.waves:
            split, row, col = tiles.locate(wave)
            for k in T.serial(DEPTH):
                ask(wave, (split, row, col), k)

    def multiply(acc: Buffer, loop: MainLoop, ask: Any, first: Any, steps: Any) -> None:
        replace(loop, on_arrival=lambda _, k: ask(k + DEPTH)).accumulate(acc, first, steps)

    @T.macro
    @no_type_check
    def consume(D, weight, loop, ask, tiles, k_steps):
        acc = T.alloc_fragment((tile.m, tile.n), "float32")
        epilogue = Epilogue(tile.m, tile.n, out_dtype, roles)
        factor = T.alloc_var("float32", init=weight[0])
        begin(ask, tiles, 0)
        for wave in T.serial(tiles.waves):
            split, row, col = tiles.locate(wave)
            multiply(acc, loop, partial(ask, wave, (split, row, col)), wave * k_steps, k_steps)
            begin(ask, tiles, wave + 1)
            for i, j in T.Parallel(tile.m, tile.n):
                acc[i, j] *= factor
            epilogue.store(acc, D, row * tile.m, (split * tiles.cols + col) * tile.n)
        epilogue.drain()

    @T.prim_func
    @no_type_check
    def blockscaled_hopper(
        A: T.StridedTensor((M, a_words), (lda, 1), "int32"),
        B: T.StridedTensor((N, b_words), (ldb, 1), "int32"),
        S: T.Tensor((runs, width), "int32"),
        weight: T.Tensor((1,), "float32"),
        D: T.StridedTensor((M, W), (ldd, 1), out_dtype),
        blocks: T.int32,
        splits: T.int32,
        k_steps: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            a = Operand(a_format, A, S, tile.m, tile)
            b = Operand(b_format, B, S, tile.n, tile)
            packed = Ring(DEPTH, Roles(warpgroups=1), "packed")  # whose consumers are the decoders
            ring = Ring(tile.stages, roles, publishers=WARPGROUP // WARP)
            rows, cols = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
            tiles = TileScheduler(rows, cols, splits, blocks, tile.band)
            if roles.is_consumer():
                roles.take_registers()
                loop = MainLoop(ring, a.tiles, b.tiles, False, True)
                consume(D, weight, loop, partial(request, a, b, packed, k_steps), tiles, k_steps)
            else:
                roles.give_registers()
                decode(a, b, packed, ring, tiles.waves * k_steps)

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(blockscaled_hopper, target=target, pass_configs=HAND_SYNCHRONISED)


def prepare(a: Tensor, b: Tensor, d: Tensor, problem: Problem, plan: Plan) -> launch.Launcher:
    kernel = build(plan.tiling, problem.a, problem.b, d.dtype)
    blocks = min(launch.target(a).sms, plan.tiling.tiles(problem.m, problem.n) * plan.splits)
    width = (ceil_div(problem.m, scales.ROWS) + ceil_div(problem.n, scales.ROWS)) * scales.ROWS
    shape = problem.k // RUN, width
    arrange = scales.prepare(torch.empty(shape, device="meta"), problem)

    def run(
        a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, d: Tensor
    ) -> None:
        words, weight = a.new_empty(shape, dtype=torch.int32), a.new_empty(1, dtype=torch.float32)
        arrange(a_scales, b_scales, alpha, words, weight)
        codes = a.view(torch.int32), b.view(torch.int32)
        kernel(*codes, words, weight, d, blocks, plan.splits, plan.k_steps)

    return run

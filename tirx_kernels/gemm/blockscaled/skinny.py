"""Few rows of A against a large B: the time goes into reading B, so B goes straight to registers.

A block owns 16 rows by `tile.n` columns of D, and its warps take turns along K. In `mma.m16n8k16`
four lanes share a row of an operand, and which of its elements each lane holds is our choice so
long as A and B agree. So each lane loads a run of 32 elements and decodes it where it is, while its
next run is under way. Shared memory only adds up the warps' sums, in a fixed order.
"""

import functools
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.decode import GROUP, VECTOR, Decoder, HalfDecoder, scale_bits
from tirx_kernels.gemm.blockscaled.operands import NVFP4, RUN, Format, Problem, ScaleStrides, span
from tirx_kernels.gemm.blockscaled.tilings import Plan
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.tirx_lite import PER_THREAD, WARP

QUAD = 4  # lanes that share a row
LAYER = WARP // QUAD  # rows that a warp loads at once: an mma takes two layers of A, one of B
PADDING = 8  # floats between rows of sums, so that a warp's stores miss each other's banks


def _scale_type(format: Format) -> str:
    """One load fetches the scales of a run."""
    return f"uint{8 * RUN // format.block}"


class Runs:
    """A lane's run in each of `layers` layers of one operand, from row `top` down.

    No load is under a branch: past an edge, a lane reads the last row or run once more.
    """

    def __init__(
        self, format: Format, codes: Buffer, scales: Buffer, strides: tuple[PrimExpr, ...],
        runs: PrimExpr, layers: int,
    ) -> None:  # fmt: skip
        self.format, self.codes, self.scales, self.strides = format, codes, scales, strides
        self.runs, self.layers = runs, layers
        self.vectors = 2 // format.per_byte  # in a run
        shape = layers, self.vectors * VECTOR
        self.words, self.next_words = (T.alloc_local(shape, "uint32") for _ in range(2))
        self.scale_bytes, self.next_bytes = (T.alloc_local((layers,), "uint32") for _ in range(2))
        self.starts, self.scale_starts = (T.alloc_local((layers,), "uint32") for _ in range(2))
        self.decoder = HalfDecoder() if format == NVFP4 else Decoder(format)
        self.values = self.decoder.values

    @T.inline
    @no_type_check
    def aim(self, top, rows):
        lda, rows_128, rows_32, one_row, _ = self.strides
        for layer in T.unroll(self.layers):
            mine = top + layer * LAYER + T.get_thread_binding() % WARP // QUAD
            row = T.alloc_var("int32", init=T.min(mine, rows - 1))
            self.starts[layer] = row * lda
            self.scale_starts[layer] = (
                (row >> 7) * rows_128 + (row >> 5 & 3) * rows_32 + (row & 31) * one_row
            )

    @T.inline
    @no_type_check
    def fetch(self, wanted):
        together = 4 * self.format.block // RUN  # runs whose scales lie side by side
        run = T.alloc_var("uint32", init=T.min(wanted, self.runs - 1))
        step = T.cast(self.strides[4], "uint32")
        across = T.alloc_var("uint32", init=run // together * step + run % together)
        for layer in T.unroll(self.layers):
            for vector in T.unroll(self.vectors):
                at = self.starts[layer] + run * self.vectors + vector
                for word in T.vectorized(VECTOR):
                    self.next_words[layer, vector * VECTOR + word] = self.codes[at, word]
            self.next_bytes[layer] = self.scales[self.scale_starts[layer] + across]

    @T.inline
    @no_type_check
    def take(self, run):
        """Wait for what was fetched. With both scale bytes 0, a run past the end adds nothing."""
        for layer in T.unroll(self.layers):
            for word in T.unroll(self.vectors * VECTOR):
                self.words[layer, word] = self.next_words[layer, word]
            self.scale_bytes[layer] = T.Select(run < self.runs, self.next_bytes[layer], T.uint32(0))

    @T.inline
    @no_type_check
    def decode(self, layer, group):
        if self.format == NVFP4:
            block = group * GROUP // self.format.block
            self.decoder.decode(self.words[layer, group], self.scale_bytes[layer], block)
        else:
            scale = T.alloc_var("uint32", init=scale_bits(self.format, self.scale_bytes[layer]))
            self.decoder.decode(self.words, layer, group, scale)


@functools.cache
def build(
    tile: Tiling, a_format: Format, b_format: Format, out_dtype: torch.dtype, device: torch.device
) -> Any:
    """`device` only keeps cards apart in the cache: TileLang compiles for the current one."""
    M, N, ldd, col_stride = T.dynamic("M, N, ldd, col_stride")
    spans = T.dynamic("a_span, b_span, a_scale_span, b_scale_span")
    layers, threads = tile.n // LAYER, tile.warps * WARP
    dtype, short = ("float16", "fp16") if a_format == NVFP4 else ("bfloat16", "bf16")

    @T.prim_func
    @no_type_check
    def blockscaled_skinny(
        A: T.Tensor((spans[0], VECTOR), "uint32"),
        B: T.Tensor((spans[1], VECTOR), "uint32"),
        a_scales: T.Tensor((spans[2],), _scale_type(a_format)),
        b_scales: T.Tensor((spans[3],), _scale_type(b_format)),
        alpha: T.Tensor((1,), "float32"),
        D: T.StridedTensor((M, N), (ldd, col_stride), out_dtype),
        runs: T.int32, has_alpha: T.int32, factor: T.float32,
        lda: T.int32, a_128: T.int32, a_32: T.int32, a_1: T.int32, a_4: T.int32,
        ldb: T.int32, b_128: T.int32, b_32: T.int32, b_1: T.int32, b_4: T.int32,
    ):  # fmt: skip
        tile_rows = T.ceildiv(M, tile.m)  # neighbouring blocks share B, and find it in L2
        with T.Kernel(tile_rows * T.ceildiv(N, tile.n), threads=threads) as block:
            thread = T.get_thread_binding()
            warp, lane = thread // WARP, thread % WARP
            top = T.alloc_var("int32", init=T.truncmod(block, tile_rows) * tile.m)
            left = T.alloc_var("int32", init=T.truncdiv(block, tile_rows) * tile.n)
            a = Runs(a_format, A, a_scales, (lda, a_128, a_32, a_1, a_4), runs, 2)
            b = Runs(b_format, B, b_scales, (ldb, b_128, b_32, b_1, b_4), runs, layers)
            a_values = T.alloc_local((2 * RUN,), dtype)  # as mma wants: the layers in turn
            acc = T.alloc_local((layers * 4,), "float32")
            sums = T.alloc_shared((tile.warps, tile.m, tile.n + PADDING), "float32")
            run = T.alloc_var("int32", init=warp * QUAD + lane % QUAD)
            weight = T.alloc_var("float32", init=T.if_then_else(has_alpha != 0, alpha[0], 1.0))

            T.annotate_min_blocks_per_sm(2)
            T.clear(acc)
            a.aim(top, M)
            b.aim(left, N)
            b.fetch(run)
            a.fetch(run)
            for _ in T.serial(T.ceildiv(runs * RUN, tile.k)):
                a.take(run)
                b.take(run)
                run += tile.k // RUN
                b.fetch(run)
                a.fetch(run)
                for group in T.unroll(RUN // GROUP):
                    for layer in T.unroll(2):
                        a.decode(layer, group)
                        for i in T.unroll(GROUP // 2):
                            pair = 2 * group * GROUP + 4 * i + 2 * layer
                            a_values[pair : pair + 2] = a.values[2 * i : 2 * i + 2]
                    for layer in T.unroll(layers):
                        b.decode(layer, group)
                        for half in T.unroll(2):
                            T.ptx_mma(
                                "float32", "m16n8k16", "row", "col", short, short, "fp32",
                                a_values.data, (2 * group + half) * 8, b.values.data, half * 4,
                                acc.data, layer * 4, T.bool(False),
                            )  # fmt: skip

            for layer in T.unroll(layers):
                for half in T.unroll(2):
                    row, col = half * LAYER + lane // QUAD, layer * LAYER + lane % QUAD * 2
                    for i in T.vectorized(2):
                        sums[warp, row, col + i] = acc[layer * 4 + half * 2 + i]
            T.sync_threads()
            for turn in T.unroll(T.ceildiv(tile.m * tile.n, threads)):
                row, col = (turn * threads + thread) // tile.n, (turn * threads + thread) % tile.n
                if row < tile.m and top + row < M and left + col < N:
                    total = T.alloc_var("float32", init=0)
                    for other in T.unroll(tile.warps):
                        total += sums[other, row, col]
                    D[top + row, left + col] = total * factor * weight

    return tilelang.compile(blockscaled_skinny, pass_configs=PER_THREAD)


def _strides(codes: Tensor, strides: ScaleStrides, format: Format) -> list[int]:
    """In units of what a lane loads."""
    return [codes.stride(0) // 16, *(step * format.block // RUN for step in strides[:4])]


def _vectors(codes: Tensor) -> Tensor:
    return codes.as_strided((span(codes) // 16, 16), (16, 1)).view(torch.uint32)


def _flat(scales: Tensor, format: Format) -> Tensor:
    return scales.as_strided((span(scales),), (1,)).view(getattr(torch, _scale_type(format)))


def prepare(a: Tensor, b: Tensor, d: Tensor, problem: Problem, plan: Plan) -> launch.Launcher:
    kernel = build(plan.tiling, problem.a, problem.b, d.dtype, a.device)
    factor = problem.alpha * (HalfDecoder.SHORTFALL**2 if problem.a == NVFP4 else 1)
    strides = *_strides(a, problem.a_scales, problem.a), *_strides(b, problem.b_scales, problem.b)

    def run(
        a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, d: Tensor
    ) -> None:
        kernel(
            _vectors(a), _vectors(b), _flat(a_scales, problem.a), _flat(b_scales, problem.b),
            a.new_empty(1, dtype=torch.float32) if alpha is None else alpha.view(1), d,
            problem.k // RUN, int(alpha is not None), factor, *strides,
        )  # fmt: skip

    return run

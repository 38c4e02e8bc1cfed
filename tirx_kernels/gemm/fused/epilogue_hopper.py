"""`gemm_epilogue` on Hopper: the persistent kernel of `gemm`, with more done to each tile.

Results leave 128 columns at a time. Each chunk takes the registers of the sums that it came from,
so the widest tile still fits.
"""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
import torch
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels import launch
from tirx_kernels.gemm.fused.dispatch import EpilogueTensors
from tirx_kernels.gemm.fused.hopper_block import (
    CHUNK,
    Block,
    by_columns,
    compile_kernel,
    fragment,
    magnitude_bits,
    roles_of,
    sigmoid,
    viewer,
)
from tirx_kernels.gemm.fused.hopper_mxfp8 import InRegisters
from tirx_kernels.gemm.fused.tilings import MX_BLOCK, RUN
from tirx_kernels.gemm.grouped.hopper import dynamic_tensor, span
from tirx_kernels.gemm.grouped.problem import E4M3
from tirx_kernels.gemm.grouped.walk import Job, Walk
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.tirx_lite import WARP, Epilogue
from tirx_kernels.tirx_lite.epilogue import STRIP_BYTES


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. No size is among it."""

    tile: Tiling
    kind: str
    dtype: torch.dtype
    b_by_columns: bool
    x_dtype: torch.dtype | None
    y_dtype: torch.dtype | None
    has_p: bool
    has_alpha: bool
    has_amax: bool


def _relu(x: PrimExpr) -> PrimExpr:
    return T.Select(x < 0, 0.0, x)  # keeps a NaN, which `max` would drop


def _one_to_a_lane(row: PrimExpr, block: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """The four lanes of a row each keep one of its chunk's scales, and store them side by side."""
    return row // 16 * WARP + row % 8 * 4 + block, row % 16 // 8


class EpilogueBlock(Block):
    def __init__(self, variant: Variant, factor: PrimExpr, *tensors: Buffer) -> None:
        A, B, C, self.X, self.Y, self.Scales, *small = tensors
        self.P, self.alpha, self.Parts, self.Amax = small
        super().__init__(variant.tile, A, B, variant.b_by_columns, C, variant.kind == "dsrelu")
        self.variant, self.factor = variant, factor

    def begin(self) -> None:
        variant, rows = self.variant, self.tile.m
        types = dict.fromkeys(filter(None, (variant.x_dtype, variant.y_dtype)))
        row_bytes = STRIP_BYTES // len(types)  # two types share the room that the ring leaves
        self.epilogues = {x: Epilogue(rows, CHUNK, x, self.roles, row_bytes) for x in types}
        if variant.y_dtype == E4M3:
            self.block = InRegisters(self.like_sums)
            self.scales = fragment((rows, CHUNK // MX_BLOCK), "int32", _one_to_a_lane)
        self.chunk = self.like_sums(CHUNK)
        if variant.has_amax:
            self.bits, self.peaks = (
                self.like_sums(CHUNK, "int32"),
                T.alloc_fragment((rows,), "int32"),
            )
        if variant.kind == "swiglu":
            self.gate = self.like_sums(RUN)
        if variant.kind == "dsrelu":
            self.c, self.terms = self.like_sums(self.tile.k), self.like_sums(self.tile.k)
            self.dp, self.more = (T.alloc_fragment((rows,), "float32") for _ in range(2))
        self.p = T.alloc_fragment((rows,), "float32") if variant.has_p else None

    def finish(self, job: Job, acc: Buffer, step: PrimExpr) -> None:
        """Unrolled here, since registers cannot be indexed at run time."""
        variant, kind = self.variant, self.variant.kind
        self._scale(job, acc)
        for left in range(0, self.tile.n, CHUNK):
            if variant.x_dtype:
                T.evaluate(T.copy(acc[:, left : left + CHUNK], self.chunk))
                epilogue = self.epilogues[variant.x_dtype]
                epilogue.store(self.chunk, self.X, job.top, job.left + left, batch=(job.out,))
            if kind == "srelu":
                self._srelu()
            if kind == "dsrelu":
                for start in range(left, left + CHUNK, self.tile.k):
                    self._dsrelu(acc, start, step + start // self.tile.k)
            if kind != "swiglu":
                self._store_chunk(job, job.left + left)
        if kind == "swiglu":
            for left in range(0, self.tile.n, 2 * RUN):
                self._swiglu(acc, left)
            self._store_chunk(job, job.left // 2)
        if kind == "dsrelu":
            self._store_dp(job)

    @T.inline
    @no_type_check
    def _scale(self, job, acc):
        variant = self.variant
        weight = T.alloc_var(
            "float32", init=self.factor * (self.alpha[0] if variant.has_alpha else 1)
        )
        if variant.has_p:
            for i in T.Parallel(self.tile.m):
                self.p[i] = self.P[job.a, job.top + i]
        if variant.kind == "dsrelu":
            T.clear(self.dp)
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] *= weight

    def _weighed(self, value: PrimExpr, row: PrimExpr) -> PrimExpr:
        return value if self.p is None else value * self.p[row]

    @T.inline
    @no_type_check
    def _swiglu(self, acc, left):
        gate = self.gate
        T.copy(acc[:, left + RUN : left + 2 * RUN], gate)
        for i, j in T.Parallel(*gate.shape):
            product = acc[i, left + j] * gate[i, j] * sigmoid(gate[i, j])
            self.chunk[i, left // 2 + j] = self._weighed(product, i)

    @T.inline
    @no_type_check
    def _srelu(self):
        for i, j in T.Parallel(*self.chunk.shape):
            relu = _relu(self.chunk[i, j])
            self.chunk[i, j] = self._weighed(relu * relu, i)

    @T.inline
    @no_type_check
    def _dsrelu(self, acc, left, step):
        self.ring.wait(step)
        T.copy(self.a_shared[self.ring.slot(step), :, :], self.c)
        self.release(step)
        for i, j in T.Parallel(*self.c.shape):
            relu = _relu(acc[i, left + j])
            self.terms[i, j] = self.c[i, j] * relu * relu
            self.chunk[i, left % CHUNK + j] = self._weighed(2 * (self.c[i, j] * relu), i)
        T.reduce_sum(self.terms, self.more, dim=1)
        for i in T.Parallel(self.tile.m):
            self.dp[i] += self.more[i]

    def _store_chunk(self, job: Job, left: PrimExpr) -> None:
        dtype = self.variant.y_dtype
        if self.variant.has_amax:
            self._raise_amax()
        if dtype == E4M3:
            for index in range(CHUNK // MX_BLOCK):
                self._scale_block(index)
            self._store_scales(job, left // MX_BLOCK)
        if dtype:
            self.epilogues[dtype].store(self.chunk, self.Y, job.top, left, batch=(job.out,))

    @T.inline
    @no_type_check
    def _scale_block(self, index):
        block = self.block
        T.copy(self.chunk[:, span(index * MX_BLOCK, MX_BLOCK)], block.values)
        block.scale()
        for i, j in T.Parallel(*block.values.shape):
            self.chunk[i, index * MX_BLOCK + j] = block.values[i, j]
        for i, j in T.Parallel(*self.scales.shape):
            self.scales[i, j] = (
                T.Select(j == index, block.scales[i], self.scales[i, j])
                if index
                else block.scales[i]
            )

    @T.inline
    @no_type_check
    def _store_scales(self, job, first):
        for i, j in T.Parallel(*self.scales.shape):
            self.Scales[job.out, job.top + i, first + j] = self.scales[i, j]

    @T.inline
    @no_type_check
    def _raise_amax(self):
        """Beyond the edges are zeros. A maximum is the same in any order, so atomics do no harm."""
        for i, j in T.Parallel(*self.chunk.shape):
            self.bits[i, j] = magnitude_bits(self.chunk[i, j])
        T.reduce_max(self.bits, self.peaks, dim=1)
        for i in T.Parallel(self.tile.m):
            T.atomic_max(self.Amax[0], self.peaks[i])

    @T.inline
    @no_type_check
    def _store_dp(self, job):
        for i in T.Parallel(self.tile.m):
            self.Parts[job.left // self.tile.n, job.out, job.top + i] = self.dp[i]


def _dense(name: str, dtype: object, rank: int) -> Any:
    return T.Tensor(tuple(T.dynamic(f"{name}{axis}") for axis in range(rank)), dtype)


@functools.cache
def build(variant: Variant) -> Any:
    tile, dtype = variant.tile, variant.dtype
    a_type, b_type, c_type = (dynamic_tensor(name, dtype) for name in "abc")
    x_type = dynamic_tensor("x", variant.x_dtype or dtype)
    y_type = dynamic_tensor("y", variant.y_dtype or dtype)
    scales_type = _dense("scales", "uint8", 3)
    p_type, parts_type = _dense("p", "float32", 2), _dense("parts", "float32", 3)

    @T.prim_func
    @no_type_check
    def epilogue_hopper(
        A: a_type, B: b_type, C: c_type, X: x_type, Y: y_type, Scales: scales_type,
        P: p_type, alpha: T.Tensor((1,), "float32"), Parts: parts_type,
        Amax: T.Tensor((1,), "int32"), factor: T.float32, N: T.int32, blocks: T.int32,
    ):  # fmt: skip
        with T.Kernel(blocks, threads=roles_of(tile).threads):
            tensors = A, B, C, X, Y, Scales, P, alpha, Parts, Amax
            sizes = A.shape[1], N, 0
            block = EpilogueBlock(variant, factor, *tensors)
            block.run(functools.partial(Walk, "batch", None, A.shape[0], sizes, blocks, tile))

    return compile_kernel(epilogue_hopper)


def prepare(t: EpilogueTensors, kind: str, factor: float, tile: Tiling) -> launch.Launcher:
    x_dtype, y_dtype = (None if out is None else out.dtype for out in (t.x, t.y))
    given = [each is not None for each in (t.p, t.alpha, t.amax)]
    kernel = build(Variant(tile, kind, t.a.dtype, by_columns(t.b), x_dtype, y_dtype, *given))
    (batch, m, _), n = t.a.shape, t.b.shape[1]
    blocks = launch.even_blocks(batch * tile.tiles(m, n), launch.target(t.a).sms)
    layouts = viewer(t.a), viewer(t.b, by_columns(t.b)), *map(viewer, (t.c, t.x, t.y))
    # TileLang has no optional arguments. These stand in for C to Amax, and are never touched.
    matrix, floats = t.a.new_empty(1, 1, 8), t.a.new_empty(1, 1, 1, dtype=torch.float32)
    absent = (
        *(matrix, matrix, matrix, t.a.new_empty(1, 1, 1, dtype=torch.uint8)),
        *(floats[0], floats[0, 0], floats, t.a.new_empty(1, dtype=torch.int32)),
    )

    def launcher(*tensors: Any) -> None:
        a, b, c, p, alpha, x, y, scales, parts, amax = tensors
        a, b, *matrices = (view(each) for view, each in zip(layouts, (a, b, c, x, y), strict=True))
        p = p if p is None else p.as_strided((batch, m), (m, 1))
        alpha, amax = (one if one is None else one.as_strided((1,), (1,)) for one in (alpha, amax))
        given = zip((*matrices, scales, p, alpha, parts, amax), absent, strict=True)
        kernel(a, b, *(other if each is None else each for each, other in given), factor, n, blocks)

    return launcher

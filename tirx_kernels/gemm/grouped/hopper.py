"""Grouped and batched products on Hopper, in 16 bits or FP8, as one persistent launch.

This is `gemm/hopper.py` with two changes. A `Walk` finds each tile's group on the device. And FP8
operands bring their scales through the same ring, to a loop that applies them every 128 of K.
"""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer

from tirx_kernels import launch
from tirx_kernels.gemm.grouped.layouts import tma_reaches
from tirx_kernels.gemm.grouped.problem import E4M3, Grouping, Problem
from tirx_kernels.gemm.grouped.walk import Walk
from tirx_kernels.gemm.hopper_loops import SCALE_BLOCK, MainLoop, PromotingLoop
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, WARP, Epilogue, Ring, Roles

TAIL_BARRIER = 2  # the epilogue has barrier 1


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. No size is among it."""

    tile: Tiling
    grouping: Grouping
    dtype: torch.dtype
    out_dtype: torch.dtype
    a_by_columns: bool  # stored [K, M]; wgmma takes that for 16-bit types only
    b_by_columns: bool  # stored [K, N]
    scale_per_column: bool  # of the product, so for each row of B
    adds: bool
    has_alpha: bool

    @property
    def scaled(self) -> bool:
        return self.dtype == E4M3

    def as_a(self, m: Any, k: Any) -> tuple[Any, Any]:
        return (k, m) if self.a_by_columns else (m, k)

    def as_b(self, n: Any, k: Any) -> tuple[Any, Any]:
        return (k, n) if self.b_by_columns else (n, k)


def span(start: Any, size: int) -> slice:
    return slice(start, start + size)


def named_shared(
    name: str, shape: tuple[int, ...], dtype: object, scope: str = "shared.dyn"
) -> Buffer:
    return IRBuilder.name(name, T.alloc_shared(shape, dtype, scope))


class Block:
    """The shared memory of one block, and what its two roles do."""

    def __init__(self, variant: Variant, roles: Roles, *tensors: Buffer) -> None:
        self.variant, self.roles, self.tile = variant, roles, variant.tile
        self.A, self.B, self.Out, self.A_scales, self.B_scales, self.C, self.alpha = tensors
        tile, dtype = variant.tile, variant.dtype
        self.width = SCALE_BLOCK if variant.scaled else tile.n  # of one wgmma
        self.parts = tile.n // self.width
        self.a_shared = named_shared(
            "a_shared", (tile.stages, *variant.as_a(tile.m, tile.k)), dtype
        )
        b_shape = tile.stages * self.parts, *variant.as_b(self.width, tile.k)
        self.b_shared = named_shared("b_shared", b_shape, dtype)
        if variant.scaled:
            self.a_scales = named_shared("a_scales", (tile.stages, tile.m), "float32")
        if variant.scale_per_column:
            self.b_scales = named_shared("b_scales", (tile.stages, tile.n), "float32")
        elif variant.scaled:  # static, where the barriers leave room: the rest is full
            self.b_scales = named_shared("b_scales", (tile.stages, self.parts), "float32", "shared")
            self.coming_scale = T.alloc_var("float32", init=0)
        self.ring = Ring(tile.stages, roles)

    def steps(self, job: Any) -> Any:
        """An empty sum takes one step too, all of it blanked, and so gives zeros."""
        return T.max(T.truncdiv(job.depth + self.tile.k - 1, self.tile.k), 1)

    @T.inline
    @no_type_check
    def produce(self, walk):
        step = T.alloc_var("int32", init=0)
        while walk.unfinished():
            job = walk.job()
            if job.wanted:
                for k in T.serial(self.steps(job)):
                    self.ring.acquire(step)
                    self._load(job, job.front + k * self.tile.k, step)
                    self.ring.publish(step)
                    step += 1
            walk.advance()

    def _load(self, job: Any, front: Any, step: Any) -> None:
        variant, tile, slot = self.variant, self.tile, self.ring.slot(step)
        rows, depth, block = span(job.top, tile.m), span(front, tile.k), front // SCALE_BLOCK
        copies = [(self.A[job.a, *variant.as_a(rows, depth)], self.a_shared[slot, :, :])]
        for part in range(self.parts):
            cols = span(job.left + part * self.width, self.width)
            source = self.B[job.b, *variant.as_b(cols, depth)]
            copies.append((source, self.b_shared[slot * self.parts + part, :, :]))
        if variant.scaled:
            copies.append((self.A_scales[job.a, block, rows], self.a_scales[slot, :]))
        if variant.scale_per_column:
            cols = span(job.left, tile.n)
            copies.append((self.B_scales[job.b, block, cols], self.b_scales[slot, :]))
        for source, target in copies:
            T.evaluate(T.tma_copy(source, target, barrier=self.ring.landed(step)))
        if variant.scaled and not variant.scale_per_column:
            self._load_block_scales(job, front, slot)

    @T.inline
    @no_type_check
    def _load_block_scales(self, job, front, slot):
        """Too few bytes for TMA, and a load takes about as long as a step.

        So one load fetches the scales of many steps, one for each lane. Beyond the edge it gives 0.
        """
        lane, block = T.get_thread_binding() % WARP, front // SCALE_BLOCK
        ahead, part = lane // self.parts, lane % self.parts
        turn = (block - job.front // SCALE_BLOCK) % (WARP // self.parts)
        if turn == 0:
            column = job.left // SCALE_BLOCK + part
            self.coming_scale[0] = self.B_scales[job.b, block + ahead, column]
        if ahead == turn:
            self.b_scales[slot, part] = self.coming_scale[0]

    @T.inline
    @no_type_check
    def consume(self, walk):
        accs = [T.alloc_fragment((self.tile.m, self.width), "float32") for _ in range(self.parts)]
        epilogue = Epilogue(self.tile.m, self.width, self.variant.out_dtype, self.roles)
        step = T.alloc_var("int32", init=0)
        while walk.unfinished():
            job = walk.job()
            if job.wanted:
                self._multiply(job, accs, step)
                step += self.steps(job)
                self._store(job, accs, epilogue)
            walk.advance()
        epilogue.drain()

    def _multiply(self, job: Any, accs: list[Buffer], first: Any) -> None:
        variant = self.variant
        blank = functools.partial(self._blank_tail, job)
        loop = MainLoop(
            self.ring, self.a_shared, self.b_shared,
            variant.a_by_columns, not variant.b_by_columns, blank,
        )  # fmt: skip
        if variant.scaled:
            promoting = PromotingLoop(loop, accs, self.a_scales, self.b_scales)
            promoting.accumulate(first, self.steps(job))
        else:
            loop.accumulate(accs[0], first, self.steps(job))

    @T.inline
    @no_type_check
    def _blank_tail(self, job, slot, k):
        """A group may end within a step. What TMA brought from beyond may be NaN, even times 0."""
        if self.variant.grouping == "depth":
            if (k + 1) * self.tile.k > job.depth:
                self._blank(slot, job.depth - k * self.tile.k)
                T.fence_proxy_async()  # wgmma does not see ordinary stores without it
                T.sync_threads(TAIL_BARRIER, self.roles.consumers)

    def _blank(self, slot: Any, kept: Any) -> None:
        _zero_from(self.a_shared, slot, kept, self.variant.a_by_columns)
        for part in range(self.parts):
            _zero_from(self.b_shared, slot * self.parts + part, kept, self.variant.b_by_columns)

    def _store(self, job: Any, accs: list[Buffer], epilogue: Epilogue) -> None:
        for part, acc in enumerate(accs):
            left = job.left + part * self.width
            if self.variant.has_alpha:
                _scale(acc, self.alpha, T.min(T.max(job.b, job.out), self.alpha.shape[0] - 1))
            if self.variant.adds:
                _add(acc, self.C, job.out, job.top, left)
            epilogue.store(acc, self.Out, job.top, left, batch=(job.out,))


@T.macro
@no_type_check
def _zero_from(shared, slot, kept, by_columns):
    for i, j in T.Parallel(shared.shape[1], shared.shape[2]):
        if (i if by_columns else j) >= kept:
            shared[slot, i, j] = 0


@T.macro
@no_type_check
def _scale(acc, alpha, group):
    factor = T.alloc_var("float32", init=alpha[group])
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= factor


@T.macro
@no_type_check
def _add(acc, C, batch, top, left):
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] += C[batch, top + i, left + j]


def dynamic_tensor(name: str, dtype: object, dense_rows: bool = True) -> Any:
    """A 3-D tensor whose sizes and strides cost no compile."""
    *shape, batch_stride, row_stride, col_stride = (T.dynamic(f"{name}{i}") for i in range(6))
    return T.StridedTensor(
        shape, (batch_stride, row_stride, 1 if dense_rows else col_stride), dtype
    )


@functools.cache
def build(variant: Variant) -> Any:
    roles, (count, alphas) = Roles(warpgroups=variant.tile.warps // 4), T.dynamic("count, alphas")
    a_type, b_type = dynamic_tensor("a", variant.dtype), dynamic_tensor("b", variant.dtype)
    out_type, c_type = (
        dynamic_tensor("out", variant.out_dtype),
        dynamic_tensor("c", variant.out_dtype),
    )
    a_scales_type = dynamic_tensor("sa", "float32")
    b_scales_type = dynamic_tensor("sb", "float32", dense_rows=variant.scale_per_column)

    @T.prim_func
    @no_type_check
    def grouped_hopper(
        A: a_type, B: b_type, Out: out_type, A_scales: a_scales_type, B_scales: b_scales_type,
        C: c_type, alpha: T.Tensor((alphas,), "float32"), bounds: T.Tensor((count,), "int32"),
        groups: T.int32, K: T.int32, blocks: T.int32,
    ):  # fmt: skip
        with T.Kernel(blocks, threads=roles.threads):
            block = Block(variant, roles, A, B, Out, A_scales, B_scales, C, alpha)
            sizes = Out.shape[1], Out.shape[2], K
            if roles.is_consumer():
                roles.take_registers()
                block.consume(Walk(variant.grouping, bounds, groups, sizes, blocks, variant.tile))
            else:
                roles.give_registers()
                if roles.is_producer():
                    walk = Walk(variant.grouping, bounds, groups, sizes, blocks, variant.tile)
                    block.produce(walk)

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(grouped_hopper, target=target, pass_configs=HAND_SYNCHRONISED)


def as_viewed(x: Tensor, transpose: bool) -> tuple[list[int], list[int]]:
    """Shape and strides, contiguous axis last. TMA checks even the stride of an axis of size 1."""
    x = x.mT if transpose else x
    strides = [16 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    return list(x.shape), [*strides[:2], x.stride(2) if x.shape[2] > 1 else 1]


def prepare(
    problem: Problem, grouping: Grouping, tile: Tiling, device: torch.device, sms: int
) -> launch.Launcher:
    a, b, out, a_scales, _, c, alpha, _ = problem
    by_columns = not tma_reaches(a), not tma_reaches(b)
    per_column = a_scales is not None and problem.b_rows_per_scale == 1
    extras = c is not None, alpha is not None
    kernel = build(Variant(tile, grouping, a.dtype, out.dtype, *by_columns, per_column, *extras))

    (m, n, k), groups = problem.sizes, problem.groups
    tiles = len(out) * tile.tiles(m, n)  # at most: groups may leave some out
    blocks = launch.even_blocks(tiles, sms) if grouping == "batch" else min(sms, tiles)
    layouts = [
        x if x is None else as_viewed(x, transpose)
        for x, transpose in zip(problem, (*by_columns, False, True, True, False), strict=False)
    ]
    # TileLang has no optional arguments. These stand in, and are never read.
    no_scales, no_c, no_bounds = (
        torch.empty(shape, dtype=dtype, device=device)
        for shape, dtype in (((1, 1, 1), torch.float32), ((1, 1, 1), out.dtype), (1, torch.int32))
    )
    layouts.append(None if alpha is None else ([alpha.numel()], [1]))
    absent = None, None, None, no_scales, no_scales, no_c, no_scales.flatten()

    def launcher(*tensors: Any) -> None:
        views = [
            nothing if layout is None else x.as_strided(*layout)
            for x, layout, nothing in zip(tensors, layouts, absent, strict=False)
        ]
        kernel(*views, no_bounds if grouping == "batch" else tensors[-1], groups, k, blocks)

    return launcher

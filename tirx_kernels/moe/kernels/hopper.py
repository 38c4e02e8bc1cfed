"""y[row] = up · silu(gate) of x[tokens[row]] on Hopper, as one persistent launch.

This is `gemm/grouped/hopper.py` with a whole warpgroup for a producer. TMA copies boxes, so it can
bring an expert's weights but not its scattered tokens: cp.async gathers those, into the same ring.
A tile is 128 gate rows beside their 128 up rows, so a thread holds both sums of each result.
"""

import functools
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
import torch
from torch import Tensor
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels import launch
from tirx_kernels.gemm.fused.hopper_block import fragment, sigmoid, viewer
from tirx_kernels.gemm.grouped.hopper import dynamic_tensor, named_shared, span
from tirx_kernels.gemm.grouped.walk import Job, Walk
from tirx_kernels.gemm.hopper_loops import MainLoop
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.moe.tilings import ALIGN, RUN
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, WARP, WARPGROUP, Epilogue, Ring, Roles

TILE = Tiling(ALIGN, 128, 64, stages=4, warps=8)  # of y: the sums are twice as wide
ROLES = Roles(warpgroups=2, producer_registers=72)  # a producer keeps where its rows start
VECTOR = 8  # features in 16 bytes
TEAM = TILE.k // VECTOR  # threads that share a row: they read one cache line
TURNS = TILE.m * TEAM // WARPGROUP  # rows that a thread works on in a step
PART = 32  # columns that are activated at a time
# TileLang's bounds checks would take a producer more instructions than its copies do.
UNGUARDED = HAND_SYNCHRONISED | {"tl.disable_safe_memory_legalize": True}


def like_sums(cols: int, dtype: str = "float32") -> Buffer:
    """Registers dealt out as wgmma deals its sums, so that copies between them move nothing."""

    def place(i: PrimExpr, j: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        return i // 16 * WARP + i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i % 16 // 8 * 2 + j % 2

    return fragment((TILE.m, cols), dtype, place)


class Block:
    """The shared memory of one block, and what its two roles do."""

    def __init__(self, W: Buffer, weights: Buffer, limit: PrimExpr) -> None:
        """`weights` [R] and `limit` are for a subclass with another activation."""
        self.W, self.weights, self.limit = W, weights, limit
        self.x_shared = named_shared("x_shared", (TILE.stages, TILE.m, TILE.k), W.dtype)
        self.w_shared = named_shared("w_shared", (TILE.stages, 2 * TILE.n, TILE.k), W.dtype)
        self.ring = Ring(TILE.stages, ROLES, publishers=WARPGROUP)
        self.steps = T.ceildiv(W.shape[2], TILE.k)

    @T.inline
    @no_type_check
    def produce(self, walk, X, tokens, M, pitch, layout):
        """`X` is flat, with rows `pitch` vectors apart. What does not exist arrives as zeros."""
        step, starts = T.alloc_var("int32", init=0), T.alloc_local((TURNS,), "int32")
        team, member = T.get_thread_binding() % WARPGROUP // TEAM, T.get_thread_binding() % TEAM
        while walk.unfinished():
            job = walk.job()
            for turn in T.unroll(TURNS):
                row = job.top + turn * (WARPGROUP // TEAM) + team
                starts[turn] = tokens[T.min(row, tokens.shape[0] - 1)]
            for turn in T.unroll(TURNS):
                exists = T.And(starts[turn] >= 0, starts[turn] < M)
                starts[turn] = T.Select(exists, starts[turn] * pitch, -1)
            for k in T.serial(self.steps):
                slot, vector = self.ring.slot(step), k * TEAM + member
                self.ring.acquire(step)
                self._load_weights(job, k, step, layout)
                for turn in T.unroll(TURNS):
                    row = turn * (WARPGROUP // TEAM) + team
                    source = T.cast(starts[turn] + vector, "int64") * VECTOR
                    T.ptx_cp_async(
                        T.access_ptr(self.x_shared[slot, row, member * VECTOR], "w", VECTOR),
                        T.access_ptr(X[source], "r", VECTOR),
                        VECTOR, T.And(starts[turn] >= 0, vector * VECTOR < self.W.shape[2]),
                    )  # fmt: skip
                T.cp_async_barrier_noinc(self.ring.landed(step))  # arrives once they have landed
                step += 1
            walk.advance()

    def _load_weights(self, job: Job, k: PrimExpr, step: PrimExpr, layout: Any) -> None:
        """The run of y's columns from c on has its weights from row c · spread + an offset."""
        spread, *offsets = layout
        for place in range(0, 2 * TILE.n, RUN):
            first = (job.left + place % TILE.n) * spread + offsets[place // TILE.n]
            source = self.W[job.b, span(first, RUN), span(k * TILE.k, TILE.k)]
            target = self.w_shared[self.ring.slot(step), span(place, RUN), :]
            T.evaluate(T.tma_copy(source, target, barrier=self.ring.landed(step)))

    @T.inline
    @no_type_check
    def consume(self, walk, Y):
        acc, h = T.alloc_fragment((TILE.m, 2 * TILE.n), "float32"), like_sums(TILE.n)
        epilogue = Epilogue(TILE.m, TILE.n, Y.dtype, ROLES)
        loop = MainLoop(self.ring, self.x_shared, self.w_shared, False, True, self._fence)
        step = T.alloc_var("int32", init=0)
        while walk.unfinished():
            job = walk.job()
            loop.accumulate(acc, step, self.steps)
            step += self.steps
            self.activate(job, acc, h)
            epilogue.store(h, Y, job.top, job.left, batch=(0,))
            walk.advance()
        epilogue.drain()

    def _fence(self, slot: PrimExpr, k: PrimExpr) -> None:
        T.evaluate(T.fence_proxy_async())  # wgmma does not see what cp.async wrote without it

    def activate(self, job: Job, acc: Buffer, h: Buffer) -> None:
        up = like_sums(PART)
        for left in range(
            0, TILE.n, PART
        ):  # unrolled here: registers cannot be indexed at run time
            _swiglu(acc, up, h, left)


@T.macro
@no_type_check
def _swiglu(acc, up, h, left):
    T.copy(acc[:, span(TILE.n + left, PART)], up)  # a loop indexes a fragment one way
    for i, j in T.Parallel(TILE.m, PART):
        h[i, left + j] = acc[i, left + j] * sigmoid(acc[i, left + j]) * up[i, j]


@functools.cache
def build(kind: type, dtype: torch.dtype) -> Any:
    """`kind` is `Block` or a subclass."""
    (R, E, P), size = T.dynamic("R, E, P"), T.dynamic("size", "int64")
    w_type, y_type = dynamic_tensor("w", dtype), dynamic_tensor("y", dtype)

    @T.prim_func
    @no_type_check
    def experts_hopper(
        X: T.Tensor((size,), dtype), W: w_type, Y: y_type, tokens: T.Tensor((R,), "int32"),
        ends: T.Tensor((E,), "int32"), weights: T.Tensor((P,), "float32"), limit: T.float32,
        M: T.int32, pitch: T.int32, spread: T.int32, gate: T.int32, up: T.int32, blocks: T.int32,
    ):  # fmt: skip
        with T.Kernel(blocks, threads=ROLES.threads):
            block, sizes = kind(W, weights, limit), (Y.shape[1], Y.shape[2], 0)
            walk = functools.partial(Walk, "ends", ends, E, sizes, blocks, TILE)
            if ROLES.is_consumer():
                ROLES.take_registers()
                block.consume(walk(), Y)
            else:
                ROLES.give_registers()
                block.produce(walk(), X, tokens, M, pitch, (spread, gate, up))

    target = {"kind": "cuda", "arch": "sm_90a"}
    return tilelang.compile(experts_hopper, target=target, pass_configs=UNGUARDED)


def prepare(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, y: Tensor, weights: Tensor | None = None,
    *, gating: str, kind: type = Block, limit: float = 0.0,
) -> launch.Launcher:  # fmt: skip
    """For tensors that pass `tilings.suits_hopper`. `gating` is "halves" or "runs"."""
    kernel, (m, k), n = build(kind, x.dtype), x.shape, y.shape[1]
    layout = (1, 0, n) if gating == "halves" else (2, RUN, 0)
    blocks = min(launch.target(x).sms, TILE.tiles(*y.shape))
    scalars = limit, m, x.stride(0) // VECTOR if m > 1 else 0, *layout, blocks
    size, view_w, view_y = (m - 1) * x.stride(0) + k, viewer(w), viewer(y[None])
    absent = x.new_empty(1, dtype=torch.float32)  # TileLang has no optional arguments

    def launcher(
        x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, y: Tensor, weights: Tensor = absent
    ) -> None:
        kernel(x.as_strided((size,), (1,)), view_w(w), view_y(y), tokens, ends, weights, *scalars)

    return launcher

"""What the Hopper kernels are made of: the mask, the online softmax, and the order of tiles."""

from collections.abc import Callable
from typing import Any, no_type_check

import tilelang
import tilelang.language as T
from torch import Tensor
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, WARP, Ring, Roles

LOWEST = -1e30  # for a row's maximum before any key: -inf would give -inf + inf
SLACK = 3.0  # in base 2: weights stay under 8, and a key that stands out still gets exactly 1
ROWS = T.GemmWarpPolicy.FullRow  # a warp has whole rows, so their maxima need only shuffles


def run(start: Any, size: int) -> slice:
    return slice(start, start + size)


def strided(name: str, shape: tuple[Any, ...], dtype: object) -> Any:
    """The type of a [B, L, H, D] argument whose last axis alone is contiguous."""
    strides = [T.dynamic(f"{name}_stride_{axis}", "int64") for axis in "blh"]
    return T.StridedTensor(shape, (*strides, 1), dtype)


def addressable(x: Tensor) -> Callable[[Tensor], Tensor]:
    """TMA checks even the stride of an axis of size 1, which PyTorch leaves to chance."""
    strides = [8 if n == 1 else stride for n, stride in zip(x.shape, x.stride(), strict=True)]
    if all(stride > 0 and stride % 8 == 0 for stride in x.stride()[:-1]):
        return lambda x: x
    return lambda x: x.as_strided(x.shape, strides)


def compiled(kernel: Any, capped: bool) -> Any:
    # Fast maths makes exp2 one instruction, but also tanh, which is then too coarse for a score.
    configs = HAND_SYNCHRONISED | {"tl.enable_fast_math": not capped}
    return tilelang.compile(kernel, target={"kind": "cuda", "arch": "sm_90a"}, pass_configs=configs)


class Feed(Ring):
    """A ring whose slots each hold some rows of one head."""

    def __init__(
        self, name: str, shape: tuple[int, int], dtype: object, stages: int, roles: Roles
    ) -> None:
        super().__init__(stages, roles, name)
        self.shape = shape
        self.tiles = IRBuilder.name(f"{name}_shared", T.alloc_shared((stages, *shape), dtype))

    def tile(self, step: PrimExpr) -> Any:
        return self.tiles[self.slot(step), :, :]

    @T.inline
    def fetch(
        self, step: PrimExpr, source: Buffer, b: PrimExpr, top: PrimExpr, h: PrimExpr
    ) -> None:
        rows, features = run(top, self.shape[0]), run(0, self.shape[1])
        self.acquire(step)
        T.tma_copy(source[b, rows, h, features], self.tile(step), barrier=self.landed(step))
        self.publish(step)


def as_constant(column: PrimExpr, bound: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Both, less the part of the column that depends on the lane in an accumulator's layout.

    What is left is a constant for each register. As floats the compiler cannot undo this, and
    would otherwise keep every register's column in a register of its own.
    """
    lane = column % 8 // 2 * 2
    return T.cast(column // 8 * 8 + column % 2, "float32"), T.cast(bound - lane, "float32")


class Band:
    """Row i sees the columns from i + low to i + high that exist: every mask is such a band."""

    def __init__(self, low: PrimExpr, high: PrimExpr, columns: PrimExpr) -> None:
        self.low, self.high, self.columns = low, high, columns

    @T.inline
    def blocks(self, top: PrimExpr, rows: int, width: int) -> tuple[PrimExpr, PrimExpr]:
        """The first block of columns that these rows see, and how many they do: at least one."""
        end = T.max(T.min(top + rows - 1 + self.high, self.columns - 1), 0)
        first = T.alloc_var("int32", init=T.truncdiv(T.min(T.max(top + self.low, 0), end), width))
        count = T.alloc_var("int32", init=T.truncdiv(end, width) - first + 1)
        return first, count

    @T.inline
    @no_type_check
    def mask(self, scores, top, left, hidden):
        """Most blocks lie wholly inside the band, and pay only for this one test."""
        rows, width = scores.shape
        low, high, last = top + self.low - left, top + self.high - left, self.columns - 1 - left
        if T.min(high, last) < width - 1:
            for r, c in T.Parallel(rows, width):
                column, bound = as_constant(c, T.min(r + high, last))
                scores[r, c] = T.Select(column <= bound, scores[r, c], hidden)
        if rows - 1 + low > 0:
            for r, c in T.Parallel(rows, width):
                column, bound = as_constant(c, r + low)
                scores[r, c] = T.Select(column >= bound, scores[r, c], hidden)


class OnlineSoftmax:
    """Each row's maximum and sum so far. Scores times `scale` are logits in base 2."""

    def __init__(self, rows: int, scale: PrimExpr) -> None:
        self.scale = scale
        self.peak, self.total, self.part, self.shrink = (
            T.alloc_fragment((rows,), "float32") for _ in range(4)
        )

    @T.inline
    def reset(self) -> None:
        T.fill(self.peak, LOWEST)
        T.clear(self.total)

    def absorb(self, scores: Buffer) -> None:
        """Turn scores into weights. What was summed before must then be `rescale`d."""
        self.raise_peak(scores)
        self.exponentiate(scores)
        self.add_up(scores)

    @T.inline
    def raise_peak(self, scores: Buffer) -> None:
        peak, shrink = self.peak, self.shrink
        T.copy(peak, shrink)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for r in T.Parallel(scores.shape[0]):
            shrink[r] = T.exp2((shrink[r] - peak[r]) * self.scale)

    @T.inline
    def exponentiate(self, scores: Buffer) -> None:
        for r, c in T.Parallel(*scores.shape):
            scores[r, c] = T.exp2(scores[r, c] * self.scale - self.peak[r] * self.scale)  # one FMA

    @T.inline
    def add_up(self, weights: Buffer) -> None:
        total, part, shrink = self.total, self.part, self.shrink
        T.reduce_sum(weights, part, dim=1)
        for r in T.Parallel(weights.shape[0]):
            total[r] = total[r] * shrink[r] + part[r]

    @T.inline
    def rescale(self, acc: Buffer) -> None:
        for r, c in T.Parallel(*acc.shape):
            acc[r, c] *= self.shrink[r]

    @T.inline
    def finish(self, acc: Buffer, sink: PrimExpr) -> Buffer:
        """Divide by the sum, and return the natural log of the sum without the sink."""
        peak, total, part, shrink = self.peak, self.total, self.part, self.shrink
        for r in T.Parallel(acc.shape[0]):
            drained = T.exp2(sink * LOG2E - peak[r] * self.scale)
            shrink[r] = T.if_then_else(total[r] == 0, 0.0, 1 / (total[r] + drained))
            part[r] = (peak[r] * self.scale + T.log2(total[r])) * (1 / LOG2E)
        self.rescale(acc)
        return part


class LazySoftmax(OnlineSoftmax):
    """A row keeps its peak until a score passes it by SLACK, and so is seldom rescaled.

    Any peak gives the same quotient. The true maximum would only keep the weights under 1.
    """

    @T.inline
    def raise_peak(self, scores: Buffer) -> None:
        peak, highest = self.peak, self.part
        T.reduce_max(scores, highest, dim=1)
        for r in T.Parallel(scores.shape[0]):
            rise = (highest[r] - peak[r]) * self.scale
            self.shrink[r] = T.Select(rise > SLACK, T.exp2(-rise), 1.0)
            peak[r] = T.Select(rise > SLACK, highest[r], peak[r])

    @T.inline
    @no_type_check
    def rescale_moved(self, acc):
        """Written for each of the four lanes that share a row, so that one branch skips it all."""
        rows, width = acc.shape
        owners = T.Fragment((rows, 4), forward_fn=_owner_of_quarter)
        for r, lane in T.Parallel(rows, 4, loop_layout=owners):
            if self.shrink[r] != 1:
                for j in T.unroll(width // 4):
                    acc[r, j // 2 * 8 + lane * 2 + j % 2] *= self.shrink[r]


def _owner_of_quarter(row: PrimExpr, lane: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """In wgmma's layout: the thread, and which of its two rows this is."""
    return row // 16 * WARP + row % 8 * 4 + lane, row % 16 // 8


class QueryTiles:
    """Deals each head's tiles of queries to persistent blocks, the last tile first.

    Under a causal mask a tile's cost grows with its index. With `fold` 2, a block takes the i-th
    from the end and then the i-th from the start, and all such pairs cost the same. Neighbouring
    blocks work on the same head, and so share its keys in L2.
    """

    def __init__(
        self, batch: PrimExpr, heads: PrimExpr, length: PrimExpr, rows: int, fold: PrimExpr,
        blocks: PrimExpr,
    ) -> None:  # fmt: skip
        self.batch, self.heads, self.rows, self.fold, self.blocks = batch, heads, rows, fold, blocks
        self.tiles = T.ceildiv(length, rows)
        self.deals = (self.tiles + fold - 1) >> (fold - 1)  # of one head

    @T.inline
    @no_type_check
    def for_each(self, work):
        """Call `work(n, b, h, top)` for this block's n-th tile, whose first row is `top`."""
        n = T.alloc_var("int32", init=0)
        deal = T.alloc_var("int32", init=T.get_block_binding())
        deals = T.alloc_var("int32", init=self.deals)
        total = T.alloc_var("int32", init=self.batch * self.heads * deals)
        while deal < total:
            head = T.alloc_var("int32", init=T.truncdiv(deal, deals))
            b = T.alloc_var("int32", init=T.truncdiv(head, self.heads))
            h = T.alloc_var("int32", init=head - b * self.heads)
            early = T.alloc_var("int32", init=deal - head * deals)
            late = self.tiles - 1 - early
            count = T.alloc_var("int32", init=T.if_then_else(early == late, 1, self.fold))
            for second in T.serial(count):
                index = T.if_then_else(second == 0, late, early)
                top = T.alloc_var("int32", init=index * self.rows)
                work(n, b, h, top)
                n += 1
            deal += self.blocks

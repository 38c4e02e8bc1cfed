"""Which tile a persistent block takes next, when only the device knows the groups' sizes."""

from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.gemm.grouped.problem import ALIGNMENT, Grouping
from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.tirx_lite import place_in_bands


@dataclass(frozen=True)
class Job:
    """One tile. `a`, `b` and `out` index the first axes of those tensors."""

    a: Any
    b: Any
    out: Any
    top: PrimExpr
    left: PrimExpr
    front: Any  # where its part of K starts
    depth: PrimExpr  # and how long that is
    wanted: Any = True


def _blocks_of(size: PrimExpr, block: int) -> PrimExpr:
    return T.truncdiv(size + block - 1, block)


class Walk:
    """Numbers the tiles group after group, and visits those dealt to this block.

    A block's tiles only move forward, so it reads each group's size once, and no launch before
    this one has to make a table. Every role takes its own walk: they agree without talking.
    """

    def __init__(
        self, grouping: Grouping, bounds: Buffer, groups: PrimExpr, sizes: tuple[PrimExpr, ...],
        blocks: PrimExpr, tile: Tiling,
    ) -> None:  # fmt: skip
        self.grouping, self.bounds, self.groups, self.tile = grouping, bounds, groups, tile
        self.m, n, self.k = sizes
        self.cols, self.blocks = _blocks_of(n, tile.n), blocks
        self.last = 1 if grouping == "ids" else groups  # with ids, all rows are walked as one
        self.group = T.alloc_var("int32", init=-1)
        self.place = T.alloc_var("int32", init=T.get_block_binding())  # within the group
        self.start, self.size, self.tiles = (T.alloc_var("int32", init=0) for _ in range(3))
        self._find_group()

    def unfinished(self) -> PrimExpr:
        return self.group[0] < self.last

    def _rows(self) -> PrimExpr:
        return _blocks_of(self.m if self.grouping == "depth" else self.size[0], self.tile.m)

    @T.inline
    @no_type_check
    def advance(self):
        self.place[0] += self.blocks
        self._find_group()

    @T.inline
    @no_type_check
    def _find_group(self):
        while T.And(self.place[0] >= self.tiles[0], self.unfinished()):
            self.place[0] -= self.tiles[0]
            self.group[0] += 1
            if self.unfinished():
                self._measure_group()
                self.tiles[0] = self._rows() * self.cols

    @T.inline
    @no_type_check
    def _measure_group(self):
        if self.grouping in ("batch", "ids"):
            self.size[0] = self.m
        else:
            if self.grouping != "masked":
                self.start[0] += _blocks_of(self.size[0], ALIGNMENT) * ALIGNMENT
            end = T.min(self.bounds[self.group[0]], self.k if self.grouping == "depth" else self.m)
            self.size[0] = T.max(end, self.start[0]) - self.start[0]

    def job(self) -> Job:
        row, col = place_in_bands(self.place[0], self._rows(), self.cols, self.tile.band)
        group, top, left = self.group[0], row * self.tile.m, col * self.tile.n
        if self.grouping == "depth":
            return Job(0, 0, group, top, left, self.start[0], self.size[0])
        if self.grouping == "ends":
            return Job(0, group, 0, self.start[0] + top, left, 0, self.k)
        if self.grouping == "ids":
            named = T.alloc_var("int32", init=self.bounds[top])[0]
            return Job(0, named, 0, top, left, 0, self.k, T.And(named >= 0, named < self.groups))
        return Job(group, group, group, top, left, 0, self.k)

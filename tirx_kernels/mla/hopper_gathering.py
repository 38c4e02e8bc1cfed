"""How a warpgroup brings 64 picked rows into shared memory. TMA cannot: it copies boxes.

Eight threads share a row, and each has 8 features of every run of 64. Together they write 128 bytes
of the swizzled tile, so no bank is hit twice. A row that is not live is never read, and is zeros.
"""

from dataclasses import dataclass
from typing import Any, no_type_check

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from tirx_kernels.mla import caches
from tirx_kernels.tirx_lite import WARPGROUP

KEYS = 64  # in a step
RUN, VECTOR = 64, 8  # features that a row's threads, and that one of them, move at a time
TEAM = RUN // VECTOR
TURNS = KEYS * TEAM // WARPGROUP  # rows that a thread works on in a step


def key_of(turn: PrimExpr) -> PrimExpr:
    return turn * (WARPGROUP // TEAM) + T.get_thread_binding() % WARPGROUP // TEAM


def member() -> PrimExpr:
    return T.get_thread_binding() % TEAM


@dataclass(frozen=True)
class Selection:
    """A cache, and the rows that each token picks from it. If `dense`, it picks whole pages."""

    cache: Buffer  # flat: of 16-bit features, or of words if it is FP8
    indices: Buffer  # [B, Lq, ·]
    lengths: Buffer  # [B], unless `has_lengths` is 0
    has_lengths: PrimExpr
    slots: PrimExpr
    pages: PrimExpr
    by_page: PrimExpr  # strides count in 16 bytes, so that the compiler knows rows to be aligned
    by_row: PrimExpr
    page_size: int
    dense: bool

    def used(self, b: PrimExpr, less: PrimExpr) -> PrimExpr:
        """How many of its slots a token uses: all, or `less` fewer than its length says."""
        counted = T.min(T.max(self.lengths[b], less) - less, self.slots)
        return T.if_then_else(self.has_lengths != 0, counted, self.slots)

    @T.inline
    @no_type_check
    def read(self, picks, b, t, block, used):
        for turn in T.unroll(TURNS):
            slot = block * KEYS + key_of(turn)
            column = slot // self.page_size if self.dense else slot
            picks[turn] = T.if_then_else(slot < used, self.indices[b, t, column], -1)

    def locate(self, pick: PrimExpr, slot: PrimExpr) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
        """Whether the row exists, its page, and its place there."""
        page = pick if self.dense else T.truncdiv(pick, self.page_size)
        row = T.truncmod(slot if self.dense else pick, self.page_size)
        return T.And(pick >= 0, page < self.pages), T.cast(page, "int64"), T.cast(row, "int64")


class Copier:
    """For 16-bit rows, which cp.async takes straight to the tile."""

    arrivals = 2  # of a thread in a step: its own, and that of its copies when they have landed
    runs_ahead = False

    def __init__(self, width: int) -> None:
        self.runs, self.starts = width // RUN, T.alloc_local((TURNS,), "int64")

    @T.inline
    @no_type_check
    def request(self, selection, turn, live, page, row):
        self.starts[turn] = T.Select(
            live, page * selection.by_page + row * selection.by_row, T.int64(0)
        )

    @T.inline
    @no_type_check
    def deliver(self, selection, turn, live, tiles, slot):
        for run in T.unroll(self.runs):
            feature = run * RUN + member() * VECTOR
            T.ptx_cp_async(
                T.access_ptr(tiles[slot, key_of(turn), feature], "w", VECTOR),
                T.access_ptr(selection.cache[self.starts[turn] * VECTOR + feature], "r", VECTOR),
                VECTOR, live,
            )  # fmt: skip

    def complete(self, barrier: Any) -> PrimExpr:
        return T.cp_async_barrier_noinc(barrier)


class Decoder:
    """For FP8 rows, which wait in registers until the tile is free.

    In both formats the last run is bf16, and the others are codes.
    """

    arrivals = 1

    def __init__(self, width: int) -> None:
        self.is_v4, self.coded_runs = width == caches.LATENT, width // RUN - 1
        # Whether a row's registers are refilled as soon as it is decoded, so that the next step's
        # loads fly during the rest of this one. On an H200, V3.2 gains 16% and V4 loses 4%.
        self.runs_ahead = not self.is_v4
        self.codes = T.alloc_local((TURNS, self.coded_runs, VECTOR // 4), "uint32")
        self.scales = T.alloc_local((TURNS, 2 if self.is_v4 else 4), "uint32")
        self.plain = T.alloc_local((TURNS, VECTOR // 2), "uint32")
        self.wide = T.alloc_local((VECTOR,), "float32")
        self.values = T.alloc_local((VECTOR,), "bfloat16")

    def _offsets(self, row: PrimExpr, page_size: int) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
        """Of a row's codes, scales and bf16 run, in words from the start of its page."""
        if self.is_v4:
            codes = row * (caches.V4_ROW_BYTES // 4)
            scales = page_size * (caches.V4_ROW_BYTES // 4) + row * (caches.V4_SCALE_BYTES // 4)
            return codes, scales, codes + self.coded_runs * RUN // 4
        codes = row * (caches.V32_BYTES // 4)
        return codes, codes + caches.LATENT // 4, codes + (caches.V32_BYTES - 2 * RUN) // 4

    def _scale(self, turn: PrimExpr, run: PrimExpr) -> PrimExpr:
        if not self.is_v4:
            return T.reinterpret(self.scales[turn, run * RUN // caches.V32_RUN], "float32")
        byte = self.scales[turn, run // 4] >> T.cast(run % 4 * 8, "uint32") & 0xFF
        # One more bit makes 2^-127 of the byte 0, and NaN of 255.
        extra = T.Select((byte + 1 & 0xFE) == 0, T.uint32(1 << 22), T.uint32(0))
        return T.reinterpret(byte << 23 | extra, "float32")

    @T.inline
    @no_type_check
    def request(self, selection, turn, live, page, row):
        cache, (codes, scales, plain) = selection.cache, self._offsets(row, selection.page_size)
        if live:
            start = page * selection.by_page * 4
            for run in T.unroll(self.coded_runs):
                for i in T.vectorized(VECTOR // 4):
                    word = codes + (run * RUN + member() * VECTOR) // 4 + i
                    self.codes[turn, run, i] = cache[start + word]
            for i in T.vectorized(self.scales.shape[1]):
                self.scales[turn, i] = cache[start + scales + i]
            for i in T.vectorized(VECTOR // 2):
                self.plain[turn, i] = cache[start + plain + member() * (VECTOR // 2) + i]
        else:
            T.clear(self.codes[turn, :, :])
            T.clear(self.scales[turn, :])
            T.clear(self.plain[turn, :])

    @T.inline
    @no_type_check
    def deliver(self, selection, turn, live, tiles, slot):
        for run in T.unroll(self.coded_runs):
            for half in T.unroll(2):
                codes = T.reinterpret(self.codes[turn, run, half], "float8_e4m3fnx4")
                self.wide[4 * half : 4 * half + 4] = T.cast(codes, "float32x4")
            for i in T.vectorized(VECTOR):
                self.values[i] = self.wide[i] * self._scale(turn, run)
            self._store(tiles, slot, turn, run)
        for i in T.unroll(VECTOR // 2):
            self.values[2 * i : 2 * i + 2] = T.reinterpret(self.plain[turn, i], "bfloat16x2")
        self._store(tiles, slot, turn, self.coded_runs)

    @T.inline
    @no_type_check
    def _store(self, tiles, slot, turn, run):
        for i in T.vectorized(VECTOR):
            tiles[slot, key_of(turn), run * RUN + member() * VECTOR + i] = self.values[i]

    def complete(self, barrier: Any) -> PrimExpr:
        return T.fence_proxy_async()  # wgmma does not see ordinary stores without it

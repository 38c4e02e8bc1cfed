"""scan.py's forward on Hopper, for heads of 128 channels in a batch that is not packed.

A scan is one long chain of small products, so whatever else its warps do adds to its time. Here one
warp of its own loads through TMA and another stores, and the gates and decays are applied while a
product is under way. TMA reads zeros past the last token, and clips what it writes.
"""

import functools
from typing import Any, no_type_check

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.hopper_pieces import ROWS, addressable, compiled, run, strided
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda.settings import CHUNK as C
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.tilings import HOPPER_WIDTH as WIDTH
from tirx_kernels.kda.tilings import Tiling
from tirx_kernels.tirx_lite import Outbox, Ring, Roles

BETA, SINCE, UNTIL, WHOLE = map(int, (layout.BETA, layout.SINCE, layout.UNTIL, layout.WHOLE))
ERASERS, KEYS, SCORES, INVERSE = map(
    int, (layout.ERASERS, layout.KEYS, layout.SCORES, layout.INVERSE)
)
FACTORS = WHOLE + WIDTH // C  # rows of an entry


class Scan:
    """A block's memory and barriers, and what its roles do. It has some rows of one state."""

    def __init__(self, tile: Tiling, dtype: torch.dtype, rule: str, logits: bool) -> None:
        self.rows, self.dtype, self.logits = tile.block, dtype, logits
        self.wide, self.gated = rule != "gdn", rule == "gdn2"
        self.roles = Roles(tile.warps // 4)
        self.ring = Ring(tile.stages, self.roles)
        self.outbox = Outbox((C, self.rows), dtype, self.roles)

        def slots(*shape: int, dtype: object = dtype) -> Any:
            return T.alloc_shared((tile.stages, *shape), dtype)

        self.readers, self.keys = slots(2 * C, WIDTH), slots(C, WIDTH)  # queries, then erasers
        self.scores, self.inverse, self.v = slots(C, C), slots(C, C), slots(C, self.rows)
        self.w = slots(C, self.rows) if self.gated else self.v
        self.factors = slots(FACTORS, C, dtype="float32")

    @T.inline
    @no_type_check
    def produce(self, n, tensors, entry, shared, b, h, mine):
        Values, Gates, Decayed, Pairs, Factors = tensors
        s, landed, tokens = self.ring.slot(n), self.ring.landed, run(n * C, C)
        first = 3 * entry if self.wide else 2 * shared
        keys = first + (KEYS if self.wide else ERASERS)
        self.ring.acquire(n)
        T.tma_copy(Decayed[run(first * C, 2 * C), :], self.readers[s, :, :], barrier=landed(n))
        T.tma_copy(Decayed[run(keys * C, C), :], self.keys[s, :, :], barrier=landed(n))
        T.tma_copy(Pairs[entry, SCORES, :, :], self.scores[s, :, :], barrier=landed(n))
        T.tma_copy(Pairs[entry, INVERSE, :, :], self.inverse[s, :, :], barrier=landed(n))
        T.tma_copy(Factors[entry, :, :], self.factors[s, :, :], barrier=landed(n))
        T.tma_copy(Values[b, tokens, h, mine], self.v[s, :, :], barrier=landed(n))
        if self.gated:
            T.tma_copy(Gates[b, tokens, h, mine], self.w[s, :, :], barrier=landed(n))
        self.ring.publish(n)

    @T.inline
    @no_type_check
    def consume(self, n, state):
        rows, factors = self.rows, self.factors
        before = T.alloc_fragment((rows, WIDTH), self.dtype)
        read = T.alloc_fragment((rows, 2 * C), "float32")
        given, u, out = (T.alloc_fragment((rows, C), "float32") for _ in range(3))
        written, u_out, u_state = (T.alloc_fragment((rows, C), self.dtype) for _ in range(3))
        # The shuffle shows ptxas that all lanes agree, so descriptors stay in uniform registers.
        s = T.alloc_var("int32", init=T.shfl_sync(self.ring.slot(n), 0))

        self.ring.wait(n)
        T.copy(state, before)
        self.multiply(before, self.readers[s, :, :], read, clear_accum=True)
        for r, t in T.Parallel(rows, C):
            given[r, t] = self.v[s, t, r] * self.gate(s, r, t)
        for r, c in T.Parallel(rows, WIDTH):
            state[r, c] *= factors[s, WHOLE + c // C, c % C] if self.wide else factors[s, WHOLE, 0]
        T.wait_wgmma(0)

        for r, t in T.Parallel(rows, C):
            erased = self.lacking(s, SINCE, t) * self.lacking(s, BETA, t)
            written[r, t] = given[r, t] - read[r, C + t] * erased
        self.multiply(written, self.inverse[s, :, :], u, clear_accum=True)
        for r, t in T.Parallel(rows, C):
            out[r, t] = read[r, t] * self.lacking(s, SINCE, t)
        T.wait_wgmma(0)

        T.copy(u, u_out)
        for r, t in T.Parallel(rows, C):
            u_state[r, t] = u[r, t] * self.lacking(s, UNTIL, t)
        self.multiply(u_out, self.scores[s, :, :], out)
        T.wgmma_gemm(u_state, self.keys[s, :, :], state, policy=ROWS)
        T.wait_wgmma(1)  # the output is there, and the state's product is still running
        self.post(n, out)
        T.wait_wgmma(0)
        self.ring.release(n)

    @T.inline
    @no_type_check
    def post(self, n, out):
        """`Outbox.post`, transposing on the way."""
        T.mbarrier_wait_parity(self.outbox.empty[0], n & 1 ^ 1)
        for r, t in T.Parallel(self.rows, C):
            self.outbox.buffer[0, t, r] = out[r, t]
        T.fence_proxy_async()
        T.mbarrier_arrive(self.outbox.full[0])

    @no_type_check
    def multiply(self, left, right, result, **options):
        return T.wgmma_gemm(left, right, result, transpose_B=True, policy=ROWS, **options)

    @no_type_check
    def gate(self, s, r, t):
        if not self.gated:
            return self.factors[s, BETA, t]
        raw = T.cast(self.w[s, t, r], "float32")
        return T.sigmoid(raw) if self.logits else raw

    @no_type_check
    def lacking(self, s, which, t):
        """A token's factor, unless solve.py has applied it."""
        return 1 if self.wide else self.factors[s, which, t]


@functools.cache
def build(tile: Tiling, dtype: torch.dtype, rule: str, logits: bool) -> Any:
    B, L, H, entries, rows = T.dynamic("B, L, H, entries, rows")

    @T.prim_func
    @no_type_check
    def delta_scan_hopper(
        Values: strided("v", (B, L, H, WIDTH), dtype),
        Gates: strided("w", (B, L, H, WIDTH), dtype),
        Decayed: T.Tensor((rows, WIDTH), dtype),
        Pairs: T.Tensor((entries, 3, C, C), dtype),
        Factors: T.Tensor((entries, FACTORS, C), "float32"),
        Out: T.Tensor((B, L, H, WIDTH), dtype),
        State: T.Tensor((B, H, WIDTH, WIDTH), "float32"),
        has_initial: T.int32,
        group: T.int32,
    ):
        threads = Roles(tile.warps // 4).threads
        with T.Kernel(WIDTH // tile.block, H, B, threads=threads) as (part, h, b):
            scan, count = Scan(tile, dtype, rule, logits), T.ceildiv(L, C)
            roles, outbox, mine = scan.roles, scan.outbox, run(part * tile.block, tile.block)
            # These are walked down their columns, which would otherwise share a bank.
            T.annotate_layout({x: make_swizzled_layout(x) for x in (scan.v, scan.w, outbox.buffer)})
            if roles.is_consumer():
                roles.take_registers()
                state = T.alloc_fragment((tile.block, WIDTH), "float32")
                T.clear(state)
                if has_initial != 0:
                    T.copy(State[b, h, mine, :], state)
                for n in T.serial(count):
                    scan.consume(n, state)
                T.copy(state, State[b, h, mine, :])
            else:
                roles.give_registers()
                if roles.is_producer():
                    tensors = Values, Gates, Decayed, Pairs, Factors
                    shared = T.alloc_var("int32", init=(T.truncdiv(h, group) * B + b) * count)
                    for n in T.serial(count):
                        scan.produce(n, tensors, (h * B + b) * count + n, shared + n, b, h, mine)
                elif roles.is_courier():
                    for n in T.serial(count):
                        outbox.collect(n)
                        T.tma_copy(outbox.tile, Out[b, run(n * C, C), h, mine])
                        outbox.sent()

    return compiled(delta_scan_hopper, capped=False)


def prepare(x: Inputs, settings: Settings, tiling: Tiling) -> launch.Launcher:
    """The launcher takes the same tensors as scan.py's."""
    rule = "gdn2" if x.w is not None else "kda" if x.g.dim() == 4 else "gdn"
    kernel = build(tiling, x.q.dtype, rule, settings.beta_is_logit and rule == "gdn2")
    as_v, as_w = addressable(x.v), addressable(x.v if x.w is None else x.w)
    scalars = int(x.initial_state is not None), x.v.shape[2] // x.q.shape[2]

    def launcher(
        v: Tensor, w: Tensor | None, initial: Tensor | None, bounds: None, decayed: Tensor,
        pairs: Tensor, factors: Tensor, o: Tensor, final: Tensor, *_: None,
    ) -> None:  # fmt: skip
        if initial is not None:
            final.copy_(initial)  # of any type and layout
        solved = decayed.view(-1, WIDTH), pairs, factors.view(-1, FACTORS, C)
        kernel(as_v(v), as_w(v if w is None else w), *solved, o, final, *scalars)

    return launcher

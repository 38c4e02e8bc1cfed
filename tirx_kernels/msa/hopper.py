"""`prefill.py` on Hopper, for bf16: one warp gathers queries, and another scatters the parts.

A token's heads are neighbours in memory, so TMA moves them as one box, and the warpgroup that
multiplies spends nothing on their addresses. Two blocks share a multiprocessor, so that one's
products run during the other's softmax.
"""

import functools
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.hopper_pieces import ROWS, Feed, OnlineSoftmax, as_constant, run
from tirx_kernels.attention.settings import LOG2E
from tirx_kernels.msa import partials
from tirx_kernels.msa.items import FIELDS, msa_items
from tirx_kernels.msa.tilings import BLOCK, ITEM_ROWS, WIDTH
from tirx_kernels.tirx_lite import WARPGROUP, Outbox, PairedRoles

STEP = 64  # rows of queries: one wgmma's
BOX = 64  # features in a row of the swizzle, and so in one copy
CONSUMERS = 1  # their named barrier


class Block:
    """A block's memory and barriers, and what each role does with its item of KV head `head`."""

    @no_type_check
    def __init__(self, roles, group, tensors, head, item, scale):
        self.Q, self.K, self.V, self.Entries, self.Parts, self.Units, self.Lse = tensors
        self.count, self.first, self.page, self.key, self.length, self.shift = item
        self.group, self.head, self.tokens = group, head, STEP // group  # in a step
        self.steps, dtype = T.ceildiv(self.count, self.tokens), self.Q.dtype
        self.k, self.v = (Feed(name, (BLOCK, WIDTH), dtype, 1, roles) for name in "kv")
        self.q = Feed("q", (STEP, WIDTH), dtype, 2, roles)
        self.outbox = Outbox((STEP, WIDTH), self.Parts.dtype, roles)
        self.scores = T.alloc_fragment((STEP, BLOCK), "float32")
        self.weights = T.alloc_fragment((STEP, BLOCK), dtype)
        self.acc = T.alloc_fragment((STEP, WIDTH), "float32")
        self.units = T.alloc_fragment((STEP,), "float32")
        self.row_pairs = T.alloc_fragment((STEP,), "int32")
        self.pairs = T.alloc_local((self.tokens,), "int32")
        self.softmax = OnlineSoftmax(STEP, scale)

    @no_type_check
    def pair(self, step, i):
        """Past the item's end, its last pair again."""
        return self.Entries[self.head, self.first + T.min(step * self.tokens + i, self.count - 1)]

    @no_type_check
    def split(self, pair):
        """Its token, and its slot in that token's list."""
        return T.truncdiv(pair, self.Parts.shape[0]), T.truncmod(pair, self.Parts.shape[0])

    @no_type_check
    def last_key(self, pair):
        return T.min(self.split(pair)[0] + self.shift, self.length - 1)

    @T.inline
    @no_type_check
    def produce(self):
        self.k.fetch(0, self.K, self.page, self.key, self.head)
        self.v.fetch(0, self.V, self.page, self.key, self.head)
        heads = run(self.head * self.group, self.group)
        for step in T.serial(self.steps + 1):  # the consumers look one step ahead
            for i in T.unroll(self.tokens):
                self.pairs[i] = self.pair(step, i)
            self.q.acquire(step)
            for i in T.unroll(self.tokens):
                token, _ = self.split(self.pairs[i])
                for box in T.unroll(WIDTH // BOX):
                    rows, features = run(i * self.group, self.group), run(box * BOX, BOX)
                    T.tma_copy(
                        self.Q[0, token, heads, features],
                        self.q.tiles[self.q.slot(step), rows, features],
                        barrier=self.q.landed(step),
                    )
            self.q.publish(step)

    @T.inline
    @no_type_check
    def consume(self):
        self.await_keys()
        least = T.alloc_var("int32", init=self.last_key(self.pair(0, 0)))  # pairs ascend
        self.issue_scores(0)
        T.wait_wgmma(0)
        for step in T.serial(self.steps):
            self.q.release(step)
            for r in T.Parallel(STEP):
                self.row_pairs[r] = self.pair(step, r // self.group)
            self.weigh(least)
            T.wgmma_gemm(self.weights, self.v.tile(0), self.acc, policy=ROWS, clear_accum=True)
            T.reduce_sum(self.scores, self.softmax.total, dim=1)
            self.issue_scores(step + 1)
            T.wait_wgmma(1)  # this step's parts leave while the next one's scores are computed
            self.post(step)
            T.wait_wgmma(0)

    @T.inline
    @no_type_check
    def await_keys(self):
        """Spare rows may hold NaN, and no mask on the scores mends 0 · NaN in P V."""
        self.k.wait(0)
        self.v.wait(0)
        if self.length < BLOCK:
            for r, c in T.Parallel(BLOCK, WIDTH):
                if r >= self.length:
                    self.v.tiles[0, r, c] = 0
        T.fence_proxy_async()
        T.sync_threads(CONSUMERS, WARPGROUP)

    @T.inline
    @no_type_check
    def issue_scores(self, step):
        self.q.wait(step)
        T.wgmma_gemm(
            self.q.tile(step), self.k.tile(0), self.scores,
            transpose_B=True, policy=ROWS, clear_accum=True,
        )  # fmt: skip

    @T.inline
    @no_type_check
    def weigh(self, least):
        scores = self.scores
        if least < BLOCK - 1:
            for r, c in T.Parallel(STEP, BLOCK):
                column, bound = as_constant(c, self.last_key(self.row_pairs[r]))
                scores[r, c] = T.Select(column <= bound, scores[r, c], -T.infinity("float32"))
        self.softmax.reset()
        self.softmax.raise_peak(scores)
        self.softmax.exponentiate(scores)
        T.copy(scores, self.weights)

    @T.inline
    @no_type_check
    def post(self, step):
        """Each row in a unit of its own, as `partials.py` explains."""
        softmax, units = self.softmax, self.units
        T.reduce_absmax(self.acc, units, dim=1)
        for r in T.Parallel(STEP):
            units[r] = T.max(units[r], partials.TINY.value) / partials.TOP.value
            softmax.shrink[r] = 1 / units[r]
        softmax.rescale(self.acc)
        self.outbox.post(step, self.acc)
        for r in T.Parallel(STEP):
            token, slot = self.split(self.row_pairs[r])
            head, total = self.head * self.group + r % self.group, softmax.total[r]
            if step * self.tokens + r // self.group < self.count:
                self.Units[slot, token, head] = T.Select(total == 0, 0.0, units[r] / total)
                lse = softmax.peak[r] * softmax.scale + T.log2(total)
                self.Lse[slot, token, head] = lse * (1 / LOG2E)

    @T.inline
    @no_type_check
    def deliver(self):
        heads = run(self.head * self.group, self.group)
        for step in T.serial(self.steps):
            for i in T.unroll(self.tokens):
                self.pairs[i] = self.pair(step, i)
            self.outbox.collect(step)
            for i in T.unroll(self.tokens):
                token, slot = self.split(self.pairs[i])
                if step * self.tokens + i < self.count:
                    for box in T.unroll(WIDTH // BOX):
                        rows, features = run(i * self.group, self.group), run(box * BOX, BOX)
                        T.tma_copy(
                            self.outbox.buffer[0, rows, features],
                            self.Parts[slot, token, heads, features],
                            eviction_policy="evict_first",  # or they push the queries out of L2
                        )
            self.outbox.sent()


@functools.cache
def build(group: int, topk: int) -> Any:
    B, L, pages, rows, Hq, Hkv, items, pairs = T.dynamic("B, L, pages, rows, Hq, Hkv, items, pairs")
    roles, fields = PairedRoles(1), range(FIELDS.value)

    @T.prim_func
    @no_type_check
    def msa_prefill_hopper(
        Q: pieces.strided("q", (B, L, Hq, WIDTH), torch.bfloat16),
        K: pieces.strided("k", (pages, rows, Hkv, WIDTH), torch.bfloat16),
        V: pieces.strided("v", (pages, rows, Hkv, WIDTH), torch.bfloat16),
        Entries: T.Tensor((Hkv, pairs), "int32"),
        Items: T.Tensor((Hkv, items, len(fields)), "int32"),
        Parts: pieces.strided("parts", (topk, L, Hq, WIDTH), "float16"),
        Units: T.Tensor((topk, L, Hq), "float32"),
        Lse: T.Tensor((topk, L, Hq), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(items, Hkv, threads=roles.threads) as (index, head):
            T.annotate_min_blocks_per_sm(2)
            item = [T.alloc_var("int32", init=Items[head, index, field])[0] for field in fields]
            block = Block(roles, group, (Q, K, V, Entries, Parts, Units, Lse), head, item, scale)
            if block.count > 0:
                if roles.is_consumer():
                    roles.take_registers()
                    block.consume()
                else:
                    roles.give_registers()
                    if roles.is_producer():
                        block.produce()
                    elif roles.is_courier():
                        block.deliver()

    return pieces.compiled(msa_prefill_hopper, capped=False)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, sequences: int, k_length: int, rows: int,
    right: int, scale: float,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes the tensors of `prefill.py`'s."""
    (kv_heads, tokens, topk), group = q2k.shape, q.shape[2] // k.shape[2]
    item = ITEM_ROWS // group
    items = tokens * topk // item + rows
    describe = launch.triton_launcher(
        msa_items, (kv_heads * items,), sequences, tokens, k_length, len(k), right, rows, items,
        topk, item, num_warps=1,
    )  # fmt: skip
    kernel, (as_q, as_k, as_v) = build(group, topk), map(pieces.addressable, (q, k, v))

    def launcher(q: Tensor, k: Tensor, v: Tensor, *tensors: Any) -> None:
        *parts, _, row_ptr, entries = tensors[-6:]
        table = entries.new_empty((kv_heads, items, FIELDS.value))
        describe(*tensors[:5], row_ptr, entries, table)
        kernel(as_q(q), as_k(k), as_v(v), entries.flatten(1), table, *parts, scale * LOG2E)

    return launcher

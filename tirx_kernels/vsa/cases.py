"""What the runner tests and times for this family."""

import math
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.attention.problems import DTYPES, LAYOUTS, backward_noise, noise
from tirx_kernels.bench_suite.drawing import any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, Staged, empty_draw
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa import (
    block_sparse_attention,
    block_sparse_attention_bwd,
    peers,
    reference,
    vsa,
)
from tirx_kernels.vsa.tilings import CUBE, SIDE


def _operand(draw: Draw, shape: tuple[int, int, int], dtype: str, layout: str) -> Tensor:
    return LAYOUTS[layout](lambda *size: draw(size, DTYPES[dtype]), 1, *shape)[0]


def _name(*words: str) -> str:
    return " ".join(word for word in words if word not in ("", "bf16", "plain"))


@dataclass(frozen=True)
class Problem:
    """Lists are random, distinct and ascending, unless the problem is `ragged`.

    Then they are in any order, with repeats and ids that name nothing; there are `counts` and
    `block_lens`, zeros among them; and the keys that do not count hold NaN.
    """

    q_length: int
    k_length: int
    block: int
    topk: int
    heads: int = 1
    width: int = 128
    dtype: str = "bf16"
    layout: str = "plain"
    ragged: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        lengths = self.q_length, self.k_length, self.k_length
        q, k, v = (self._operand(draw, length) for length in lengths)
        q_blocks, k_blocks = (ceil_div(length, self.block) for length in lengths[:2])
        rows = self.heads, q_blocks
        if not self.ragged:
            chosen = draw((*rows, k_blocks), torch.float32).argsort()[..., : self.topk]
            return q, k, v, chosen.sort().values.int()
        indices = draw((*rows, self.topk), torch.float32).view(torch.int32) % (k_blocks + 2) - 1
        lists = torch.arange(math.prod(rows), dtype=torch.int32, device=q.device).view(rows)
        counts = torch.where(lists % 3 == 1, lists // 3 % self.topk, self.topk + lists % 2)
        cycle = indices.new_tensor([self.block, 37, self.block + 1, 0, 1])
        block_lens = cycle.repeat(k_blocks)[:k_blocks]
        keys = torch.arange(self.k_length, device=q.device)
        spare = keys % self.block >= block_lens[keys // self.block]
        k[spare] = v[spare] = math.nan
        return q, k, v, indices, counts, block_lens

    def backward_inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        q, k, v, indices, *more = self.inputs(draw)
        if draw is empty_draw:
            o, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32).T
        else:
            named = dict(zip(("counts", "block_lens"), more, strict=False))
            o, lse = reference.block_sparse_attention(
                q.float(), k.float(), v.float(), indices, block=self.block, return_lse=True, **named
            )
        do, o = self._operand(draw, self.q_length), o.to(q.dtype).contiguous()
        return do, q, k, v, o, lse.contiguous(), indices, *more

    def _operand(self, draw: Draw, length: int) -> Tensor:
        return _operand(draw, (length, self.heads, self.width), self.dtype, self.layout)

    @property
    def name(self) -> str:
        length = "x".join(map(str, dict.fromkeys((self.q_length, self.k_length))))
        shape = f"S{length} H{self.heads} D{self.width} b{self.block} top{self.topk}"
        return _name(shape, self.dtype, self.layout, "ragged" * self.ragged)

    @property
    def flops(self) -> int:
        return 4 * self.q_length * self.heads * self.topk * self.block * self.width

    @property
    def bytes(self) -> int:
        return 2 * 2 * (self.q_length + self.k_length) * self.heads * self.width

    def forward(self, lse: bool = True, autograd: bool = False, **more: Any) -> Case:
        return Case(
            self.name, self.inputs, self.flops, self.bytes,
            options={"block": self.block} | ({"return_lse": True} if lse else {}),
            keywords=("counts", "block_lens") * self.ragged,
            dtypes=[DTYPES[self.dtype]] + [torch.float32] * lse,
            gradients=range(3) if autograd else (), **more,
        )  # fmt: skip

    def backward(self, **more: Any) -> Case:
        return Case(
            f"{self.name} bwd", self.backward_inputs, self.flops * 5 // 2, 2 * self.bytes,
            options={"block": self.block}, keywords=("counts", "block_lens") * self.ragged, **more,
        )  # fmt: skip


BOTH_WAYS = (
    Problem(130, 300, 64, 4, heads=2, ragged=True),
    Problem(140, 300, 128, 2, layout="fused"),
    Problem(33, 70, 64, 2, width=40, dtype="fp16", layout="misaligned"),
    # Nothing to do, or nothing to see.
    Problem(0, 64, 64, 1),
    Problem(8, 64, 64, 0),
    Problem(8, 0, 64, 2, ragged=True),
)
THROUGH_AUTOGRAD = Problem(64, 128, 64, 1)
LARGE = (
    Problem(4096, 4096, 64, 9, heads=3),
    Problem(5001, 7003, 128, 11, heads=3, layout="heads-first", ragged=True),
    Problem(20000, 3000, 64, 150, heads=2, ragged=True),
)
TARGETED = (Problem(80000, 80000, 128, 156, heads=8), Problem(26624, 26624, 64, 84, heads=12))


def video(
    grid: tuple[int, int, int], topk: int, heads: int = 1, width: int = 128, *,
    dtype: str = "bf16", layout: str = "plain", gate: bool = True, **more: Any,
) -> Case:  # fmt: skip
    """q and k are multiples of 1/4. The coarse scores of whole cubes are then exact in fp32, so
    that among thousands of choices none hangs on a rounding.
    """
    tokens, cubes = math.prod(grid), math.prod(ceil_div(size, SIDE) for size in grid)

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        tensors = [_operand(draw, (tokens, heads, width), dtype, layout) for _ in range(3 + gate)]
        if draw is not empty_draw:
            for x in tensors[:2]:
                x.mul_(4).round_().div_(4)
        return tuple(tensors)

    shape = f"{'x'.join(map(str, grid))} H{heads} D{width} top{topk}"
    return Case(
        _name(shape, dtype, layout, "gated" * gate), inputs,
        flops=4 * heads * width * (tokens * min(topk, cubes) * CUBE + cubes**2),
        bytes=2 * (4 + gate) * tokens * heads * width,
        options={"grid": grid, "topk": topk}, keywords=["gate"] * gate, **more,
    )  # fmt: skip


def _drawn_form(rng: Random) -> dict[str, Any]:
    layouts = [layout for layout in LAYOUTS if layout != "expanded"]  # inputs are changed in place
    return some(rng, heads=[2], width=(40, 64), dtype=["fp16"], layout=layouts)


def drawn(rng: Random) -> Problem:
    shape = any_size(rng, 260), any_size(rng, 400), rng.choice((64, 128)), rng.randint(1, 5)
    return Problem(*shape, **flags(rng, "ragged") | _drawn_form(rng))


def drawn_video(rng: Random) -> Case:
    grid = any_size(rng, 5, 1), any_size(rng, 6, 1), any_size(rng, 9)
    return video(grid, rng.randint(0, 5), gate=rng.random() < 0.5, **_drawn_form(rng))


OPERATORS = (
    Operator(
        name="block_sparse_attention",
        family="vsa",
        function=block_sparse_attention,
        reference=reference.block_sparse_attention,
        noise=noise,
        rounds_operands=True,
        peers={"FlexAttention": Staged(peers.stage_forward)},
        tests=(
            *(problem.forward() for problem in BOTH_WAYS),
            # A persistent block goes on from list to list, empty ones among them.
            Problem(300, 290, 64, 5, width=40, dtype="fp16", ragged=True).forward(sms=1),
            Problem(300, 300, 128, 3, layout="heads-first", ragged=True).forward(sms=1),
            THROUGH_AUTOGRAD.forward(autograd=True),
            Problem(200, 256, 64, 2, heads=2).forward(autograd=True, thorough=True, gpu_only=True),
            *(problem.forward(autograd=True, gpu_only=True) for problem in LARGE),
        ),
        drawn=lambda rng: drawn(rng).forward(),
        benchmarks=(
            Benchmark("forward", [problem.forward(lse=False) for problem in TARGETED], target=1.3),
        ),
    ),
    Operator(
        name="block_sparse_attention_bwd",
        family="vsa",
        function=block_sparse_attention_bwd,
        reference=reference.block_sparse_attention_bwd,
        noise=backward_noise,
        rounds_operands=True,
        repeatable=False,
        peers={"FlexAttention": Staged(peers.stage_backward)},
        tests=(
            *(problem.backward() for problem in BOTH_WAYS),
            Problem(150, 300, 128, 3, width=40, dtype="fp16", ragged=True).backward(),
            *(problem.backward(gpu_only=True) for problem in LARGE),
        ),
        drawn=lambda rng: drawn(rng).backward(),
        benchmarks=(
            Benchmark("backward", [problem.backward() for problem in TARGETED], target=1.0),
        ),
    ),
    Operator(
        name="vsa",
        family="vsa",
        function=vsa,
        reference=reference.vsa,
        rounds_operands=True,
        peers={"torch.compile": Staged(peers.stage_vsa)},
        tests=(
            video((5, 3, 6), 2, heads=2),
            video((1, 2, 7), 5, width=40, dtype="fp16", layout="misaligned", gate=False),
            video((4, 4, 4), 0),
            video((0, 4, 4), 1),
            video((4, 8, 9), 2, heads=2, thorough=True, gpu_only=True),
            video((9, 22, 27), 20, heads=3, layout="fused", gpu_only=True),
        ),
        drawn=drawn_video,
        benchmarks=(Benchmark("FastWan", [video((16, 32, 52), 84, heads=12)], target=1.0),),
    ),
)

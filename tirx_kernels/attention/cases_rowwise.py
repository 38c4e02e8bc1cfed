"""What the runner tests and times for `merge_state` and `rope`."""

from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.attention import merge_state, reference, rope, rope_table
from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.drawing import any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Draw, Operator, compiled

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
POSITIONS = 4096  # in the table


def merge_case(
    parts: int, tokens: int, heads: int, width: int, dtype: str = "bf16", *,
    strided: bool = False, timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """Unless the case is `timed`, a third of the parts are empty and hold NaN."""

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        if strided:
            o = draw((tokens, parts, heads, width + 1), DTYPES[dtype])[..., 1:].transpose(0, 1)
            lse = draw((parts, heads, tokens), torch.float32).mT
        else:
            o = draw((parts, tokens, heads, width), DTYPES[dtype])
            lse = draw((parts, tokens, heads), torch.float32)
        if not timed:
            empty = lse < -0.43
            o[empty], lse[empty] = torch.nan, -torch.inf
        return o, lse

    name = f"merge {parts}x{tokens}x{heads}x{width} {dtype}" + " strided" * strided
    moved = (parts + 1) * tokens * heads * (width * DTYPES[dtype].itemsize + 4)
    flops = 2 * parts * tokens * heads * width
    return Case(name, inputs, flops, moved, dtypes=(DTYPES[dtype], torch.float32), **more)


def rope_case(
    tokens: int, heads: int, width: int, turning: int, dtype: str = "bf16", *,
    interleaved: bool = False, strided: bool = False, **more: Any,
) -> Case:  # fmt: skip
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = draw((tokens, heads + strided, width + strided), DTYPES[dtype])[:, -heads:, -width:]
        positions = draw((tokens,), torch.float32).argsort() * 37 % POSITIONS
        table = rope_table(POSITIONS, turning, device=x.device)
        return x, positions if strided else positions.int(), table

    name = f"rope {tokens}x{heads}x{width} R{turning} {dtype}"
    name += " interleaved" * interleaved + " strided" * strided
    moved = 2 * tokens * heads * width * DTYPES[dtype].itemsize
    moved += 4 * (tokens + min(tokens, POSITIONS) * turning)
    flops = 3 * tokens * heads * turning
    return Case(name, inputs, flops, moved, {"interleaved": interleaved}, gradients=(0,), **more)


def drawn_merge(rng: Random) -> Case:
    shape = any_size(rng, 34), any_size(rng, 9), rng.randint(1, 3), rng.choice((1, 40, 128, 300))
    return merge_case(*shape, rng.choice(list(DTYPES)), **flags(rng, "strided"))


def drawn_rope(rng: Random) -> Case:
    width, turning = rng.choice(((2, 2), (81, 24), (128, 64), (128, 128)))
    how = flags(rng, "interleaved", "strided") | some(rng, dtype=("fp16", "fp32"))
    return rope_case(any_size(rng, 20), any_size(rng, 9, 1), width, turning, **how)


OPERATORS = (
    Operator(
        name="merge_state",
        family="attention",
        function=merge_state,
        reference=reference.merge_state,
        noise=lambda o, lse: 2 * FP32_ROUNDING,  # the hardware's 2^x is good to two last places
        peers={"copy": Copy()},
        tests=(
            merge_case(3, 7, 3, 128, sms=1),
            merge_case(37, 1, 3, 128, "fp32"),
            merge_case(2, 1, 2, 128, thorough=True),
            merge_case(2, 3, 3, 300, "fp16", strided=True, sms=1),
            merge_case(0, 1, 2, 128),
            merge_case(2, 0, 2, 128),
            merge_case(5, 4099, 7, 128, gpu_only=True),
        ),
        drawn=drawn_merge,
        benchmarks=(
            Benchmark(
                "large",
                [
                    merge_case(2, 16384, 32, 128, timed=True),
                    merge_case(8, 2048, 32, 128, "fp32", timed=True),
                ],
                target=0.90,
            ),
        ),
    ),
    Operator(
        name="rope",
        family="attention",
        function=rope,
        reference=reference.rope,
        peers=compiled(reference.rope),
        tests=(
            rope_case(7, 3, 128, 128, thorough=True),
            rope_case(7, 3, 128, 128, interleaved=True),
            rope_case(13, 5, 81, 24, "fp16", strided=True),
            rope_case(13, 1, 9, 6, "fp32", interleaved=True, strided=True),
            rope_case(0, 3, 128, 128),
            rope_case(4099, 7, 128, 64, gpu_only=True),
        ),
        drawn=drawn_rope,
        benchmarks=(
            Benchmark(
                "large",
                [rope_case(16384, 32, 128, 128, interleaved=each) for each in (False, True)],
                target=1.0,
            ),
        ),
    ),
)

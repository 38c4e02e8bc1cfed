"""What the runner tests and times for whole layers, and for their first half."""

import functools
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Draw, Operator, Staged, compiled
from tirx_kernels.launch import ceil_div
from tirx_kernels.moe import peers, reference
from tirx_kernels.moe.cases_routing import DTYPES, choices, drawn_routing, tensor
from tirx_kernels.moe.gather_swiglu import moe_gather_swiglu
from tirx_kernels.moe.layers import moe, moe_experts, moe_fp8
from tirx_kernels.moe.tilings import ALIGN, FP8_BLOCK

Sizes = tuple[int, int, int, int, int]  # M, H, I, E, k
QWEN3: Sizes = (4096, 2048, 768, 128, 8)


def _name(sizes: Sizes, *notes: str | bool) -> str:
    return " ".join(["M {} H {} I {} E {} k {}".format(*sizes), *(str(n) for n in notes if n)])


def _shrink(depth: int) -> float:
    """The power of two near 1/√depth, which keeps a product's values near 1."""
    return 2.0 ** -(depth.bit_length() // 2)


def _scaled(x: Tensor, factor: float, steps: int = 0) -> Tensor:
    """With `steps` to a unit, values are so coarse that fp32 sums their products exactly.

    A choice or a code that hangs on such a sum is then the same in every precision. A large tensor
    on the CPU only stands in for a compile, and stays untouched.
    """
    if x.is_cpu and x.numel() > 2**20:
        return x
    return x.mul_(steps).round_().mul_(factor / steps) if steps else x.mul_(factor)


def _weights(draw: Draw, sizes: Sizes, dtype: torch.dtype, views: bool) -> list[Tensor]:
    _, h, i, e, _ = sizes
    return [tensor(draw, shape, dtype, views) for shape in ((e, 2 * i, h), (e, h, i))]


def _routing(draw: Draw, sizes: Sizes, load: str) -> tuple[Tensor, Tensor]:
    m, _, _, e, k = sizes
    weights = draw((m, k), torch.float32).softmax(1)
    return choices(m, e, k, load).to(weights.device, copy=True), weights


def _cost(sizes: Sizes, load: str, itemsize: int) -> tuple[int, int]:
    """(FLOPs, bytes). Only the experts that are hit count."""
    m, h, i, e, k = sizes
    hit = sum(0 <= expert < e for expert in choices(m, e, k, load).unique().tolist())
    return 6 * m * k * h * i, 3 * hit * h * i * itemsize


def layer(
    sizes: Sizes, load: str = "", dtype: str = "bf16", views: bool = False, train: bool = False,
    renormalize: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """A case of `moe`, or with a `load` of `moe_experts`."""
    (m, h, _, e, k), kind = sizes, DTYPES[dtype]

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = _scaled(tensor(draw, (m, h), kind, views), 1, steps=64)
        w1, w2 = (_scaled(w, _shrink(w.shape[2])) for w in _weights(draw, sizes, kind, views))
        if load:
            return x, *_routing(draw, sizes, load), w1, w2
        return x, _scaled(tensor(draw, (e, h), kind, views), _shrink(h), steps=32), w1, w2

    if train:
        more["gradients"] = (0, 2, 3, 4) if load else (0, 1, 2, 3)
    name = _name(sizes, load, dtype, views and "views", renormalize and "renormalized")
    options = {} if load else {"k": k, "renormalize": renormalize}
    return Case(name, inputs, *_cost(sizes, load or "even", 2), options, **more)


def fp8(
    sizes: Sizes, load: str = "even", dtype: str = "bf16", views: bool = False, **more: Any
) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = tensor(draw, sizes[:2], DTYPES[dtype], views)
        codes, scales = _weights(draw, sizes, torch.float8_e4m3fn, views), []
        for e, n, k in (w.shape for w in codes):
            shape = e, ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK)
            scales.append(tensor(draw, shape, torch.float32, views).sigmoid_().mul_(2 * _shrink(k)))
        return x, *_routing(draw, sizes, load), *codes, *scales

    name = _name(sizes, load, dtype, views and "views")
    return Case(name, inputs, *_cost(sizes, load, 1), {"routed_scale": 2.5}, **more)


def _fp8_noise(*inputs: Tensor, **options: Any) -> float:
    """An activation near a midpoint may take either code, and Hopper's FP8 sums err enough to flip
    some in every hundred. That moves y by a quarter of what the quantiser itself does, at most."""
    wide = [x.float() if x.dtype in DTYPES.values() else x for x in inputs]
    y = reference.moe_fp8(*wide, **options)
    return 2.0**-7 * float(y.square().mean().sqrt())


def half(
    sizes: Sizes, load: str = "even", views: bool = False, nvfp4: bool = False, **more: Any
) -> Case:
    m, h, i, e, k = sizes

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        steps = 16 if nvfp4 else 0
        x = _scaled(tensor(draw, (m, h), torch.bfloat16, views), 1, steps)
        w = _scaled(tensor(draw, (e, 2 * i, h), torch.bfloat16, views), _shrink(h), steps)
        _, tokens, ends = reference.make_plan(choices(m, e, k, load), e)
        global_scale = [x.new_full((), 37.0, dtype=torch.float32)] if nvfp4 else []
        return x, w, tokens.to(x.device), ends.to(x.device), *global_scale

    if nvfp4:
        more |= {"options": {"quant": "nvfp4"}, "keywords": ["global_scale"]}
        more |= {"dtypes": [torch.uint8] * 2}
    flops, moved = (2 * part // 3 for part in _cost(sizes, load, 2))
    name = _name(sizes, load, views and "views", nvfp4 and "nvfp4")
    return Case(name, inputs, flops, moved, **more)


def _without_padding(
    results: list[Tensor], x: Tensor, w: Tensor, tokens: Tensor, *_: Any, **__: Any
) -> list[Tensor]:
    return [(y.view(torch.uint8) if y.itemsize == 1 else y)[tokens >= 0] for y in results]


def _stage_half(x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor) -> Callable[[], object]:
    """The peer gets the groups as it likes them, without padding."""
    sizes = ends - torch.cat((ends.new_zeros(1), ends + -ends % ALIGN))[:-1]
    fused = torch.compile(peers.moe_gather_swiglu, fullgraph=True, dynamic=False)
    return functools.partial(fused, x, w, tokens[tokens >= 0], sizes.cumsum(0).int())


def _drawn_sizes(rng: Random, inner: Sequence[int] = (21, 32, 144)) -> tuple[Sizes, str]:
    experts, k, load = drawn_routing(rng, (1, 2, 3))
    return (any_size(rng, 70), rng.choice((37, 64, 144)), rng.choice(inner), experts, k), load


def drawn_layer(rng: Random, routes: bool = False) -> Case:
    (sizes, load), how = _drawn_sizes(rng), flags(rng, "views") | some(rng, dtype=["fp16"])
    return layer(sizes, **how, **(flags(rng, "renormalize") if routes else {"load": load}))


MOE = Operator(
    "moe", "moe", moe, reference.moe, compiled(peers.moe),
    rounds_operands=True, uneven_columns=True,
    tests=(
        layer((9, 64, 32, 3, 2), renormalize=True),
        layer((0, 64, 32, 3, 2), train=True),
        layer((700, 512, 256, 16, 4), train=True, renormalize=True, thorough=True, gpu_only=True),
        layer((75, 203, 77, 7, 3), dtype="fp16", views=True, train=True, gpu_only=True),
    ),
    drawn=lambda rng: drawn_layer(rng, routes=True),
    benchmarks=(
        Benchmark("Qwen3-MoE", [layer(QWEN3)], 1.1),
        Benchmark("few tokens", [layer((m, *QWEN3[1:])) for m in (16, 512)]),
    ),
)  # fmt: skip
MOE_EXPERTS = Operator(
    "moe_experts", "moe", moe_experts, reference.moe_experts, compiled(peers.moe_experts),
    rounds_operands=True, uneven_columns=True,
    tests=(
        layer((13, 37, 21, 2, 2), "stray", "fp16", views=True),
        layer((20, 64, 32, 2, 2), "skewed"),
        layer((70, 64, 32, 2, 2), "hot"),
        layer((33, 512, 256, 64, 4), "stray", train=True, gpu_only=True),
        layer((150, 512, 256, 16, 4), "skewed", train=True, gpu_only=True),
        layer((700, 512, 256, 16, 4), "hot", train=True, gpu_only=True),
        layer((515, 512, 256, 16, 4), "stray", thorough=True, gpu_only=True),
    ),
    drawn=drawn_layer,
    benchmarks=[Benchmark("skewed", [layer(QWEN3, "skewed")], 1.0)],
)  # fmt: skip
MOE_FP8 = Operator(
    "moe_fp8", "moe", moe_fp8, reference.moe_fp8, {"copy": Copy()}, noise=_fp8_noise,
    rounds_operands=True,
    tests=(
        fp8((5, 256, 128, 4, 2), "stray"),
        fp8((15, 131, 70, 2, 2), "hot", "fp16", views=True),
        fp8((3, 144, 144, 2, 1)),
        fp8((9, 144, 48, 2, 2), "hot"),
        fp8((0, 256, 128, 4, 2)),
        fp8((40, 2048, 128, 64, 10), "skewed", thorough=True, gpu_only=True),
        fp8((130, 2048, 128, 128, 10), "stray", gpu_only=True),
        fp8((70, 2048, 128, 64, 10), "hot", gpu_only=True),
        fp8((1, 2048, 128, 64, 10), gpu_only=True),
        fp8((300, 1040, 448, 8, 4), "stray", gpu_only=True),
    ),
    drawn=lambda rng: fp8(*_drawn_sizes(rng), **flags(rng, "views") | some(rng, dtype=["fp16"])),
    benchmarks=[Benchmark("Qwen3-Next", [fp8((m, 2048, 128, 512, 10)) for m in (16, 128)], 0.6)],
)  # fmt: skip
MOE_GATHER_SWIGLU = Operator(
    "moe_gather_swiglu", "moe", moe_gather_swiglu, reference.moe_gather_swiglu,
    {"torch.compile": Staged(_stage_half)}, canonical=_without_padding,
    tests=(
        half((70, 64, 192, 2, 2), "hot"),
        half((9, 37, 64, 3, 2), "stray", views=True, nvfp4=True),
        half((140, 72, 64, 2, 2), "stray", sms=2),
        half((0, 64, 192, 2, 2)),
        half((300, 512, 192, 16, 4), "skewed", nvfp4=True, gpu_only=True),
        half((515, 512, 256, 16, 4), "stray", gpu_only=True),
    ),
    drawn=lambda rng: half(*_drawn_sizes(rng, (64, 192)), **flags(rng, "views", "nvfp4")),
    benchmarks=[Benchmark("Qwen3-MoE", [half(QWEN3)], 1.0)],
)  # fmt: skip

OPERATORS = (MOE, MOE_EXPERTS, MOE_FP8, MOE_GATHER_SWIGLU)

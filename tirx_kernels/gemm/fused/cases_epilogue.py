"""What the runner tests and times for `gemm_epilogue`."""

import math
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_row, any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.gemm.fused import gemm_epilogue, judging, peers, reference, samples
from tirx_kernels.gemm.fused.epilogue import KINDS
from tirx_kernels.gemm.grouped.problem import E4M3, depth_of

BF16, FP32 = torch.bfloat16, torch.float32


def case(
    epilogue: str, *sizes: int, kind: str = "bf16", layout: str = "row",
    options: dict[str, Any] | None = None, **more: Any,
) -> Case:  # fmt: skip
    """`sizes` are M, N and K, after a batch if there is one. nvfp4 gets `alpha` as a tensor."""
    (*batch, m, n, k), options = sizes, options or {}
    plain = samples.DTYPES.get(kind, BF16)
    step = 2 if layout == "stepped" else 1
    names = ["a_scales", "b_scales"] * (kind not in samples.DTYPES) + ["alpha"] * (kind == "nvfp4")
    names += ["p"] * ("relu" in epilogue) + ["c"] * (epilogue == "dsrelu")

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        matrices, scales = samples.operands(draw, (*batch, m, k), (*batch, n, k), kind, layout)
        extras = {"alpha": samples.weights(draw, 1) / 16, "p": samples.weights(draw, *batch, m)}
        if "c" in names:
            wide = draw((*batch, m, n * step), plain)
            extras["c"] = wide[..., ::step]
        return *matrices, *scales, *(extras[name] for name in names[len(scales) :])

    x_dtype, y_dtype = options.get("x_dtype", plain), options.get("y_dtype", plain)
    y_dtypes = [torch.bool] * 2 if y_dtype == E4M3 else [y_dtype]  # see `_canonical`
    dtypes = {"amax": [x_dtype, FP32], "dsrelu": [*y_dtypes, FP32]}.get(
        epilogue, [x_dtype, *y_dtypes]
    )
    y_bytes = {"amax": 0, "swiglu": 0.5}.get(epilogue, 1) * y_dtype.itemsize
    moved = samples.stored_bytes(kind, (m, k), (n, k)) + round(m * n * (x_dtype.itemsize + y_bytes))
    said = [f"{key}={value}".replace("torch.", "") for key, value in options.items()]
    name = " ".join(
        [epilogue, "x".join(map(str, sizes)), kind, *[layout] * (layout != "row"), *said]
    )
    return Case(
        name, inputs, 2 * math.prod(sizes), math.prod(batch) * moved,
        options={"epilogue": epilogue, **options}, keywords=names,
        dtypes=dtypes + [FP32] * options.get("amax", False), **more,
    )  # fmt: skip


def _noise(a: Tensor, b: Tensor, **options: Any) -> list[Any]:
    options = judging.in_float64({"a": a, "b": b, **options})
    sums = reference.epilogue_product(**options)
    each: list[Any] = judging.noise(
        lambda x: reference.epilogue_ending(x, **options), sums, depth_of(a)
    )
    if options.get("y_dtype") == E4M3:
        each.insert(int(options["epilogue"] != "dsrelu"), 0.0)  # two masks stand for y
    return each


def _canonical(results: list[Tensor], a: Tensor, b: Tensor, **options: Any) -> list[Tensor]:
    """In place of codes and scales, where they cannot be right."""
    if options.get("y_dtype") != E4M3:
        return results
    options = judging.in_float64({"a": a, "b": b, **options})
    y = reference.epilogue_ending(reference.epilogue_product(**options), **options).y
    assert y is not None
    at = int(options["epilogue"] != "dsrelu")
    return [*results[:at], *judging.mistakes(results[at], results[at + 1], y), *results[at + 2 :]]


def drawn(rng: Random) -> Case:
    epilogue, (k, kind, layout) = rng.choice(KINDS), samples.drawn_operands(rng)
    n = any_size(rng, 320, step=64) if epilogue == "swiglu" else any_row(rng, 270)
    options = {} if kind == "nvfp4" else some(rng, alpha=[0.5])
    if epilogue != "dsrelu":
        options |= some(rng, x_dtype=[FP32])
    if epilogue != "amax":
        options |= flags(rng, "amax") | some(rng, y_dtype=(FP32, E4M3))
    shape = *rng.choice(((), (), (1,), (2,))), any_size(rng, 140), n, k
    return case(epilogue, *shape, kind=kind, layout=layout, options=options)


QUANTISED = {"y_dtype": E4M3}
TESTS = (
    # Hopper's kernel: ragged edges, several waves, laps of the ring.
    case("amax", 2, 130, 264, 72, options={"alpha": 0.5}, sms=3),
    case("swiglu", 130, 320, 72, layout="col", options={"x_dtype": FP32, "amax": True}, sms=2),
    case("srelu", 72, 96, 64, kind="nvfp4", layout="128x4", options=QUANTISED),
    case("dsrelu", 2, 72, 264, 72, kind="fp16", options={"alpha": 0.25, "amax": True}, sms=1),
    # What only the portable kernel can address.
    case("swiglu", 9, 64, 43, layout="stepped", options=QUANTISED),
    case("dsrelu", 37, 71, 43, layout="stepped", options={"y_dtype": FP32}),
    case("dsrelu", 5, 41, 32, kind="mxfp8", options=QUANTISED | {"amax": True}),
    case("srelu", 5, 7, 3, options={"amax": True}, thorough=True),
    # Nothing to do, or nothing to add.
    case("amax", 0, 8, 8),
    case("dsrelu", 5, 0, 8),
    case("srelu", 5, 8, 0),
    # Every SM busy.
    *(case(epilogue, 2051, 4160, 1032, gpu_only=True, thorough=True) for epilogue in KINDS),
    case("swiglu", 2, 2051, 4160, 1056, kind="mxfp4", options=QUANTISED, gpu_only=True),
    case("dsrelu", 2051, 2057, 1030, options={"y_dtype": FP32, "amax": True}, gpu_only=True),
)

LARGE = 4096, 4096, 4096
BENCHMARKS = (
    Benchmark("bf16", [case(epilogue, *LARGE) for epilogue in KINDS], target=1.0),
    Benchmark("nvfp4", [case(epilogue, *LARGE, kind="nvfp4") for epilogue in KINDS], target=1.0),
    Benchmark(
        "mxfp8 in and out",
        [case(epilogue, *LARGE, kind="mxfp8", options=QUANTISED) for epilogue in KINDS[1:]],
        target=1.0,
    ),
)

OPERATORS = (
    Operator(
        name="gemm_epilogue",
        family="gemm",
        function=gemm_epilogue,
        reference=reference.gemm_epilogue,
        noise=_noise,
        canonical=_canonical,
        peers=compiled(peers.gemm_epilogue),
        tests=TESTS,
        drawn=drawn,
        benchmarks=BENCHMARKS,
    ),
)

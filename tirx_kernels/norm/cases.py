"""What the runner tests and times for this family."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.drawing import flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Draw, Operator, Peers, Result
from tirx_kernels.norm import act_and_mul, cases_quantised, layernorm, reference, rmsnorm, softmax
from tirx_kernels.quant.cases import DTYPES, LAYOUTS, TARGET, Shape, drawn_form, drawn_shape

Maker = Callable[[Draw], Tensor]


def _tensor(shape: Shape, dtype: str, lay: str = "dense") -> Maker:
    return lambda draw: LAYOUTS[lay](lambda *sizes: draw(sizes, DTYPES[dtype]), shape)


def _case(
    form: str, shape: Shape, dtype: str, lay: str, makers: Sequence[Maker], passes: float,
    differentiable: bool, **more: Any,
) -> Case:  # fmt: skip
    """`passes` counts the tensors of `shape` that are read or written. Weights are too small to."""
    name = f"{form} {'x'.join(map(str, shape))} {dtype}" + ("" if lay == "dense" else f" {lay}")
    size = math.prod(shape)
    more.setdefault("gradients", range(len(makers)) if differentiable else ())
    moved = int(passes * size * DTYPES[dtype].itemsize)
    return Case(name, lambda draw: tuple(make(draw) for make in makers), 4 * size, moved, **more)


def rms(
    *shape: int, dtype: str = "bf16", lay: str = "dense", weight: str = "", gemma: bool = False,
    add: bool = False, **more: Any,
) -> Case:  # fmt: skip
    x = _tensor(shape, dtype, lay)
    makers = [x, _tensor(shape[-1:], weight or dtype)]
    if add:
        makers.append(x)
        more |= {"keywords": ["residual"], "writes": (0, 2)}
    form = ("add " if add else "") + ("gemma" if gemma else "rms")
    options = {"gemma": True} if gemma else {}
    return _case(form, shape, dtype, lay, makers, 4 if add else 2, not add, options=options, **more)


# The keywords of each form. Gates, scales and shifts are one row a sample, and the rest one row.
LAYER_FORMS = {
    "layer": "weight bias",
    "bare layer": "",
    "gated layer": "weight bias residual gate gate_bias",
    "gated dit": "residual gate gate_bias scale scale_bias shift shift_bias",
    "dit": "residual scale shift",
    "modulated": "scale shift",
}


def layer(
    *shape: int, dtype: str = "bf16", lay: str = "dense", weight: str = "fp32", form: str = "layer",
    **more: Any,
) -> Case:  # fmt: skip
    x, keywords = _tensor(shape, dtype, lay), LAYER_FORMS[form].split()
    per_sample = _tensor((*shape[:-2], 1, shape[-1]), dtype, "sliced")
    special = {"residual": x, "gate": per_sample, "scale": per_sample, "shift": per_sample}
    makers = [x, *(special.get(name, _tensor(shape[-1:], weight)) for name in keywords)]
    passes, plain = 4 if "residual" in keywords else 2, not special.keys() & keywords
    return _case(form, shape, dtype, lay, makers, passes, plain, keywords=keywords, **more)


def gated(
    activation: str, *shape: int, dtype: str = "bf16", lay: str = "dense", apart: bool = False,
    **more: Any,
) -> Case:  # fmt: skip
    """`shape` is the result's."""
    makers = [_tensor((*shape[:-1], 2 * shape[-1]), dtype, lay)]
    if apart:
        makers, more["keywords"] = [_tensor(shape, dtype, lay), _tensor(shape, dtype)], ["up"]
    form, options = activation + (" apart" if apart else ""), {"activation": activation}
    return _case(form, shape, dtype, lay, makers, 3, True, options=options, **more)


def soft(*shape: int, dtype: str = "bf16", lay: str = "dense", **more: Any) -> Case:
    return _case("softmax", shape, dtype, lay, [_tensor(shape, dtype, lay)], 2, True, **more)


def drawn_rms(rng: Random) -> Case:
    how = flags(rng, "gemma", "add") | some(rng, weight=["fp32"])
    return rms(*drawn_shape(rng), **drawn_form(rng), **how)


def drawn_layer(rng: Random) -> Case:
    shape, how = drawn_shape(rng), drawn_form(rng)
    if shape[-1] == 2:  # two close values cancel, and in fp32 the yardstick would fail its own test
        how["dtype"] = "bf16"
    return layer(*shape, **how, form=rng.choice(list(LAYER_FORMS)))


def drawn_gated(rng: Random) -> Case:
    activation = rng.choice(("silu", "gelu", "gelu_tanh"))
    return gated(activation, *drawn_shape(rng), **drawn_form(rng), **flags(rng, "apart"))


def _operator(
    function: Callable[..., Result], truth: Callable[..., Any], tests: Sequence[Case],
    drawn: Callable[[Random], Case], large: Sequence[Case], small: Sequence[Case] = (),
) -> Operator:  # fmt: skip
    def noise(x: Tensor, *others: Tensor, **options: Any) -> float:
        """An fp32 result is rounded at every step, and exp2, rsqrt and division may each be 2 ulp
        off. That error grows with the value, so the largest value sets the allowance."""
        if x.dtype != torch.float32 or not x.numel():
            return 0.0
        result = truth(x, *others, **options)
        y = result if isinstance(result, Tensor) else result[0]
        return FP32_ROUNDING / 4 * float(y.abs().max())

    benchmarks = [Benchmark("256 MiB or more", large, TARGET)]
    return Operator(
        name=function.__name__,
        family="norm",
        function=function,
        reference=truth,
        noise=noise,
        peers={"copy": Copy()},
        tests=tests,
        drawn=drawn,
        benchmarks=[*benchmarks, Benchmark("small", small)] if small else benchmarks,
    )


EAGER_RMS: Peers = {"PyTorch": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)}
EAGER_SOFTMAX: Peers = {"PyTorch": lambda x: x.softmax(-1)}
EAGER_LAYER: Peers = {
    "PyTorch": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 1e-6)
}

# With `sms=1`, each program of a norm's gradient walks over several tiles of rows.
RMSNORM = _operator(
    rmsnorm,
    reference.rmsnorm,
    tests=(
        rms(2, 9, 1000, thorough=True, sms=1),
        rms(7, 6, 128, lay="heads", gemma=True, weight="fp32"),
        rms(3, 4, 5, 37, dtype="fp32", lay="reversed"),
        rms(2, 16411, dtype="fp16", lay="misaligned", gemma=True, sms=1),
        rms(9, 520, lay="sliced", add=True, thorough=True),
        rms(2, 16400, add=True),
        rms(70, 1, gradients=()),
        rms(1000),
        rms(0, 1000),
        rms(4113, 8192, lay="sliced", gpu_only=True),
    ),
    drawn=drawn_rms,
    large=(
        rms(32768, 4096),
        rms(16384, 5120, gemma=True),
        rms(16384, 32, 128, lay="heads"),
        rms(8192, 8192, add=True),
    ),
    small=(rms(32, 4096, peers=EAGER_RMS), rms(4113, 8192, peers=EAGER_RMS)),
)
LAYERNORM = _operator(
    layernorm,
    reference.layernorm,
    tests=(
        layer(2, 9, 1000, thorough=True, sms=1),
        layer(3, 5, 37, dtype="fp32", lay="reversed", form="bare layer"),
        layer(2, 16411, dtype="fp16", lay="misaligned", sms=1),
        layer(2, 3, 3072, form="gated dit"),
        layer(2, 5, 72, dtype="fp16", lay="sliced", form="gated layer"),
        layer(2, 1, 16400, form="dit"),
        layer(2, 5, 72, form="modulated"),
        layer(0, 1000),
        layer(4113, 4096, gpu_only=True),
        layer(2, 515, 3072, form="gated dit", thorough=True, gpu_only=True),
    ),
    drawn=drawn_layer,
    large=(layer(32768, 4096), layer(2, 8192, 3072, form="gated dit")),
    # PyTorch's kernel wants weights of x's own type.
    small=(layer(32, 4096, weight="bf16", peers=EAGER_LAYER),),
)
ACT_AND_MUL = _operator(
    act_and_mul,
    reference.act_and_mul,
    tests=(
        gated("silu", 2, 3, 1096, thorough=True),
        gated("gelu", 9, 264, lay="sliced", apart=True),
        gated("gelu_tanh", 3, 5, 37, dtype="fp32", lay="reversed"),
        gated("gelu", 5, 1031, dtype="fp32", lay="misaligned"),
        gated("silu", 70, 1, dtype="fp16"),
        gated("silu", 0, 1096),
        gated("silu", 1029, 11008, gpu_only=True),
    ),
    drawn=drawn_gated,
    large=(
        gated("silu", 8192, 11008),
        gated("gelu", 8192, 11008),
        gated("gelu_tanh", 8192, 11008, apart=True),
    ),
)
SOFTMAX = _operator(
    softmax,
    reference.softmax,
    tests=(
        soft(2, 5, 1000, thorough=True),
        soft(3, 5, 37, dtype="fp32", lay="reversed"),
        soft(2, 50257, dtype="fp32", lay="misaligned"),
        soft(5, 20000),
        soft(2, 2**20 + 8, sms=1, gradients=()),
        soft(70, 1, dtype="fp16"),
        soft(0, 1000),
        soft(300, 151936, gpu_only=True),
        soft(700, 32000, gpu_only=True),
    ),
    drawn=lambda rng: soft(*drawn_shape(rng), **drawn_form(rng)),
    large=(soft(131072, 1024), soft(32768, 4096), soft(4096, 32000), soft(1024, 151936)),
    small=(soft(32, 4096, peers=EAGER_SOFTMAX), soft(4113, 8192, peers=EAGER_SOFTMAX)),
)

OPERATORS = (RMSNORM, LAYERNORM, ACT_AND_MUL, SOFTMAX, *cases_quantised.OPERATORS)

"""What the runner tests and times for block-scaled attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tirx_kernels.attention import attention_blockscaled, problems
from tirx_kernels.attention.blockscaled import reference
from tirx_kernels.attention.problems import LAYOUTS, Problem
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, Staged, empty_draw
from tirx_kernels.quant import reference as quant
from tirx_kernels.quant.storage import E4M3, FORMATS


@dataclass(frozen=True)
class Quantised:
    format: str
    fp8_values: bool
    problem: Problem

    def _laid_out(self, x: Tensor) -> Tensor:
        shape = x.shape if x.dim() == 4 else (1, *x.shape)
        place = LAYOUTS[self.problem.layout](lambda *size: x.new_empty(size), *shape)
        return (place if x.dim() == 4 else place[0]).copy_(x)

    def _quantised(self, x: Tensor, draw: Draw) -> tuple[Tensor, ...]:
        """Codes, scales and, for nvfp4, the global scale."""
        kind, (*rows, width) = FORMATS[self.format], x.shape
        numbers = [x.new_ones((), dtype=torch.float32)] * (self.format == "nvfp4")
        if draw is empty_draw:
            codes = draw((*rows, width // kind.per_byte), kind.codes)
            scales = draw((*rows, width // kind.block[1]), kind.scales)
        elif numbers:
            numbers = [quant.nvfp4_global_scale(x.nan_to_num())]
            codes, scales = quant.quant_nvfp4(x, numbers[0])
        else:
            codes, scales = quant.quant_mx(x)
        return self._laid_out(codes), self._laid_out(scales), *numbers

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        q, k, v, *more = self.problem.inputs(draw)
        q, q_scales, *q_global = self._quantised(q, draw)
        k, k_scales, *k_global = self._quantised(k, draw)
        v_scale = [v.new_full((), 0.013, dtype=torch.float32)] * self.fp8_values
        if self.fp8_values:
            v = self._laid_out((v / v_scale[0]).clamp(-448, 448).to(E4M3))
        return q, k, v, q_scales, k_scales, *q_global, *k_global, *v_scale, *more

    def case(self, lse: bool = True, **more: Any) -> Case:
        problem, kind, dense = self.problem, FORMATS[self.format], self.problem.forward(lse, **more)
        q, k = (
            problem.batch * sum(lengths) * heads * problem.width
            for lengths, heads in zip(problem.lengths, problem.heads, strict=True)
        )
        moved = (q + k) // kind.per_byte + (q + k) // kind.block[1] + 2 * q
        numbers = ["q_global_scale", "k_global_scale"] * (self.format == "nvfp4")
        return replace(
            dense, name=f"{self.format}{', fp8 v' * self.fp8_values} {problem.name}",
            inputs=self.inputs, bytes=moved + k * (1 if self.fp8_values else 2),
            keywords=[*numbers, *["v_scale"] * self.fp8_values, *dense.keywords],
        )  # fmt: skip


def noise(q: Tensor, k: Tensor, v: Tensor, q_scales: Tensor, k_scales: Tensor, **how: Any) -> float:
    q = reference.decoded(q, q_scales, how.get("q_global_scale"), torch.float32)
    k = reference.decoded(k, k_scales, how.get("k_global_scale"), torch.float32)
    return problems.noise(q, k, **how)


def _decode_all(*inputs: Tensor, **numbers: Tensor) -> list[Tensor]:
    q, k, v, q_scales, k_scales = inputs
    q = reference.decoded(q, q_scales, numbers.get("q_global_scale"), torch.bfloat16)
    k = reference.decoded(k, k_scales, numbers.get("k_global_scale"), torch.bfloat16)
    return [q, k, (v.float() * numbers["v_scale"]).bfloat16() if "v_scale" in numbers else v]


def stage_peer(*inputs: Tensor, causal: bool = False, **numbers: Tensor) -> Callable[[], object]:
    """PyTorch at its best: compiled kernels that decode to bf16, and then cuDNN's attention."""
    decode = torch.compile(_decode_all, fullgraph=True, dynamic=False)
    grouped = inputs[0].shape[2] != inputs[1].shape[2]
    attend = functools.partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=grouped)

    def run() -> object:
        q, k, v = (x.transpose(1, 2) for x in decode(*inputs, **numbers))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(q, k, v)

    return run


def drawn(rng: Random) -> Case:
    problem = problems.drawn(rng, widths=(32, 64, 96, 128, 256))
    layout = "plain" if problem.layout == "expanded" else problem.layout  # codes are copied in
    problem = problems.with_drawn_mask(rng, replace(problem, dtype="bf16", layout=layout))
    return Quantised(rng.choice(("nvfp4", "mxfp8")), rng.random() < 0.5, problem).case()


SMALL = (
    Quantised("nvfp4", True, Problem(130, 140, heads=(2, 1), causal=True, sinks=True)),
    Quantised("mxfp8", False, Problem(64, 70, 96, (4, 1), layout="heads-first", softcap=2.0)),
    # Only the portable kernel takes these.
    Quantised("mxfp8", True, Problem([5, 0, 20], [9, 4, 0], 32, window=(3, 0), scale=-0.5)),
    Quantised("nvfp4", False, Problem(3, 40, 16, batch=2, layout="stepped", k_spans=[(5, 9)] * 2)),
    Quantised("nvfp4", False, Problem(8, 0)),
)
LARGE = (
    Quantised("nvfp4", True, Problem(2049, 2049, 128, (8, 2), batch=3, causal=True)),
    Quantised("mxfp8", True, Problem(1500, 3001, 64, (8, 8), batch=2, layout="fused")),
    Quantised("nvfp4", False, Problem(1300, 1300, 256, (8, 4), softcap=2.0, sinks=True)),
    Quantised("mxfp8", False, Problem([1300, 0, 2048], [1300, 5, 2500], 128, (8, 2), causal=True)),
)
TOKENS = 16384
TARGETED = [
    Quantised(format, fp8, Problem(length, length, 128, heads, TOKENS // length, causal=causal))
    for format, fp8 in (("nvfp4", True), ("mxfp8", False))
    for length, heads, causal in (
        (1024, (32, 32), False), (2048, (32, 4), True), (4096, (32, 32), True),
        (8192, (32, 4), False),
    )
]  # fmt: skip

OPERATORS = (
    Operator(
        name="attention_blockscaled",
        family="attention",
        function=attention_blockscaled,
        reference=reference.attention_blockscaled,
        noise=noise,
        rounds_operands=True,
        peers={"torch.compile and cuDNN": Staged(stage_peer)},
        tests=(
            *(each.case(sms=2) for each in SMALL),
            LARGE[0].case(thorough=True, gpu_only=True),
            *(each.case(gpu_only=True) for each in LARGE[1:]),
        ),
        drawn=drawn,
        benchmarks=(Benchmark("forward", [each.case(lse=False) for each in TARGETED], target=1.0),),
    ),
)

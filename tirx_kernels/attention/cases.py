"""What the runner tests and times for this family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tirx_kernels.attention import attention, attention_bwd, cases_decode, cases_rowwise, reference
from tirx_kernels.attention.blockscaled import cases as cases_blockscaled
from tirx_kernels.attention.flex import cases as cases_flex
from tirx_kernels.attention.problems import Problem, backward_noise, drawn, noise, with_drawn_mask
from tirx_kernels.bench_suite.spec import Benchmark, Operator, Staged

# Hopper's tiles are 128 x 128, and its blocks persistent: with few SMs, each takes several tiles.
BOTH_WAYS = (
    Problem(300, 300, causal=True, heads=(2, 1)),
    Problem(130, 390, 128, causal=True, layout="fused"),
    Problem(330, 140, 128, causal=True, sinks=True),  # the first 190 queries see no key
    Problem(72, 200, 80, batch=3, dtype="fp16", layout="heads-first"),
    Problem(390, 390, window=(150, 40), softcap=2.0),
    Problem(136, 136, 256, causal=True),
    Problem(65, 1, heads=(2, 1)),
    Problem(1030, 200, window=(None, 850)),  # three warpgroups
    # Only the portable kernels take these.
    Problem(1, 70, heads=(4, 2), causal=True),
    Problem(70, 70, window=(3, 0), scale=-0.5),
    Problem(33, 40, 8, heads=(2, 1), layout="misaligned", scale=0.0),
    Problem(70, 33, batch=2, heads=(2, 1), layout="expanded"),
    Problem(
        140, 140, batch=3, causal=True,
        q_spans=[(130, 140), (0, 70), (9, 30)], k_spans=[(5, 140), (0, 70), (0, 0)],
    ),
    Problem([130, 0, 5, 20], [150, 9, 0, 3], causal=True),
    # Nothing to do, or nothing to see.
    Problem(0, 8),
    Problem(8, 0, sinks=True),
    Problem(8, 8, batch=0),
)  # fmt: skip
# Scores so far apart that later blocks raise some rows' peaks and not others', in each tiling.
RISING = (
    Problem(190, 520, scale=0.5),
    Problem(130, 520, causal=True, scale=0.5),
    Problem(130, 520, 128, scale=0.5),
)
THROUGH_AUTOGRAD = Problem(64, 40, heads=(2, 1), window=(20, None))
LARGE = (
    Problem(2049, 2049, 128, (8, 2), batch=3, causal=True),
    Problem(1500, 3001, 64, (8, 8), batch=2, dtype="fp16", layout="fused"),
    Problem(3001, 2500, 128, (8, 1), batch=2, window=(700, 0), softcap=2.0, sinks=True),
    Problem(1300, 1300, 256, (8, 4), batch=2, causal=True),
    Problem(700, 900, 200, (4, 2), layout="stepped"),
    Problem([1300, 547, 0, 2048, 1, 271], [1300, 600, 5, 2048, 700, 100], 128, (8, 2), causal=True),
    Problem(900, 900, 128, (8, 2), batch=2, causal=True, k_spans=[(0, 900), (333, 900)]),
)

FORWARD_TESTS = (
    *(problem.forward(sms=2) for problem in (*BOTH_WAYS, *RISING)),
    THROUGH_AUTOGRAD.forward(autograd=True, thorough=True),
    Problem([70, 200], [90, 200], causal=True).forward(autograd=True, thorough=True, gpu_only=True),
    *(problem.forward(autograd=True, gpu_only=True) for problem in LARGE),
)
BACKWARD_TESTS = (
    *(problem.backward(sms=2) for problem in BOTH_WAYS),
    THROUGH_AUTOGRAD.backward(thorough=True, gpu_only=True),
    *(problem.backward(gpu_only=True) for problem in LARGE),
)

TOKENS, HIDDEN = 16384, 2048
TARGETED = [
    Problem(length, length, width, (HIDDEN // width,) * 2, TOKENS // length, causal=causal)
    for width in (64, 128)
    for length in (1024, 4096, 16384)
    for causal in (False, True)
]
OTHERS = (
    Problem(4096, 4096, 256, (8, 8), batch=4, causal=True),
    Problem(4096, 4096, 128, (32, 4), batch=2, causal=True),
    Problem(4096, 4096, 128, (16, 16), batch=4, dtype="fp16"),
    Problem([4096] * 4, [4096] * 4, 128, (16, 16), causal=True),
)


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **packing: Tensor) -> Tensor:
    """Packed sequences must be equally long: cuDNN gets them as a dense batch."""
    batch = len(packing["cu_seqlens_q"]) - 1 if packing else len(q)
    q, k, v = (x.view(batch, -1, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        grouped = q.shape[1] != k.shape[1]
        o = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return o.transpose(1, 2)


def stage_cudnn_bwd(do: Tensor, *inputs: Tensor, **options: Any) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    o = cudnn(leaves[0], leaves[1], leaves[2], **options)
    do = do.view(o.shape)
    return lambda: torch.autograd.grad(o, leaves, do, retain_graph=True)


OPERATORS = (
    Operator(
        name="attention",
        family="attention",
        function=attention,
        reference=reference.attention,
        noise=noise,
        rounds_operands=True,
        peers={"cuDNN": cudnn},
        tests=FORWARD_TESTS,
        drawn=lambda rng: with_drawn_mask(rng, drawn(rng)).forward(),
        benchmarks=(
            Benchmark("forward", [problem.forward(lse=False) for problem in TARGETED], target=0.92),
            Benchmark("forward, other forms", [problem.forward(lse=False) for problem in OTHERS]),
        ),
    ),
    Operator(
        name="attention_bwd",
        family="attention",
        function=attention_bwd,
        reference=reference.attention_bwd,
        noise=backward_noise,
        rounds_operands=True,
        repeatable=False,
        peers={"cuDNN": Staged(stage_cudnn_bwd)},
        tests=BACKWARD_TESTS,
        drawn=lambda rng: with_drawn_mask(rng, drawn(rng)).backward(),
        benchmarks=(
            Benchmark("backward", [problem.backward() for problem in TARGETED], target=0.80),
            Benchmark("backward, other forms", [problem.backward() for problem in OTHERS]),
        ),
    ),
    *cases_blockscaled.OPERATORS,
    *cases_decode.OPERATORS,
    *cases_flex.OPERATORS,
    *cases_rowwise.OPERATORS,
)

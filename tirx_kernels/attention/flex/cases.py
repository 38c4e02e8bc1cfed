"""What the runner tests and times for flex attention."""

from tirx_kernels.attention import flex_attention, flex_attention_bwd, reference
from tirx_kernels.attention.flex import peers
from tirx_kernels.attention.flex.problems import Masked, drawn
from tirx_kernels.attention.problems import Problem, backward_noise, noise
from tirx_kernels.bench_suite.spec import Benchmark, Operator

BOTH_WAYS = (
    Masked("late", Problem(300, 390)),
    Masked(3, Problem(70, 140, heads=(4, 2), batch=2, layout="fused")),
    Masked("streaming", Problem([130, 0, 5, 20], [150, 9, 0, 3], 128, (2, 1))),
    # Only the portable kernels take these.
    Masked(11, Problem(33, 40, 8, dtype="fp16", layout="misaligned", scale=-0.5)),
    Masked("causal", Problem(8, 0)),
)
MANY_HEADS = Masked(3, Problem(8, 260, heads=(7, 7), batch=3))  # more than start together
THROUGH_AUTOGRAD = Masked("prefix", Problem(24, 20, heads=(2, 1)))
LARGE = (
    Masked("documents", Problem(2049, 2049, 128, (8, 2), batch=3)),
    Masked(7, Problem(1500, 3001, 64, (8, 4), batch=2, dtype="fp16")),
    Masked("late", Problem(1300, 1300, 256, (8, 4), batch=2)),
    Masked(11, Problem(700, 900, 128, (4, 2))),
    Masked(3, Problem(200, 17000)),  # lists of more than 128 tiles
    Masked(3, Problem(17000, 200)),
    Masked("causal", Problem([1300, 547, 0, 2048, 1], [1300, 600, 5, 2048, 700], 128, (8, 2))),
)
TARGETED = (
    *(
        Masked(mask, Problem(8192, 8192, 128, (16, 16), batch=2))
        for mask in ("causal", "prefix", "streaming", "documents")
    ),
    Masked("documents", Problem(8192, 8192, 64, (32, 32), batch=2)),
    Masked("streaming", Problem(16384, 16384, 128, (32, 8))),
)
TIMED_FORWARD = [each.forward(lse=False, peers=peers.forward(each.mask)) for each in TARGETED]
TIMED_BACKWARD = [each.backward(peers=peers.backward(each.mask)) for each in TARGETED]

OPERATORS = (
    Operator(
        name="flex_attention",
        family="attention",
        function=flex_attention,
        reference=reference.flex_attention,
        noise=noise,
        rounds_operands=True,
        peers=peers.forward("causal"),  # a timed case brings the peer for its own mask
        tests=(
            *(masked.forward(sms=2) for masked in BOTH_WAYS),
            THROUGH_AUTOGRAD.forward(autograd=True),
            LARGE[-1].forward(autograd=True, thorough=True, gpu_only=True),
            *(masked.forward(autograd=True, gpu_only=True) for masked in LARGE[:-1]),
        ),
        drawn=lambda rng: drawn(rng).forward(),
        benchmarks=(Benchmark("forward", TIMED_FORWARD, target=1.0),),
    ),
    Operator(
        name="flex_attention_bwd",
        family="attention",
        function=flex_attention_bwd,
        reference=reference.flex_attention_bwd,
        noise=backward_noise,
        rounds_operands=True,
        repeatable=False,
        peers=peers.backward("causal"),
        tests=(
            *(masked.backward() for masked in BOTH_WAYS),
            MANY_HEADS.backward(),
            THROUGH_AUTOGRAD.backward(thorough=True, gpu_only=True),
            *(masked.backward(gpu_only=True) for masked in LARGE),
        ),
        drawn=lambda rng: drawn(rng).backward(),
        benchmarks=(Benchmark("backward", TIMED_BACKWARD, target=1.0),),
    ),
)

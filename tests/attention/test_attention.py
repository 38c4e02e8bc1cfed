"""What the battery's cases cannot say about attention."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tirx_kernels import sim, toolchain
from tirx_kernels.attention import attention, attention_bwd, reference
from tirx_kernels.attention.problems import Problem
from tirx_kernels.bench_suite import battery
from tirx_kernels.bench_suite.accuracy import Expectation
from tirx_kernels.bench_suite.jobs import operators
from tirx_kernels.bench_suite.spec import random_draw
from tirx_kernels.toolchain import launches

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERY_OPTION = Problem(24, 40, 16, (8, 2), window=(9, 2), scale=0.3, softcap=2.0, sinks=True)


def operands(*shape, device="cpu"):
    return [torch.randn(*shape, device=device).bfloat16() for _ in range(3)]


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def with_gradients(function, inputs, upstream, **options):
    """O, LSE, and what `upstream` = (dO, dLSE) sends back to q, k, v and the sinks, if any."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    named = dict(zip(["sinks"], leaves[3:], strict=False))
    results = function(*leaves[:3], return_lse=True, **named, **options)
    pairs = [(x, dx.to(x.dtype)) for x, dx in zip(results, upstream, strict=True) if dx is not None]
    outputs, weights = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def require_right(inputs, upstream, function=attention, **options):
    ours = with_gradients(function, inputs, upstream, **options)
    truths, yardsticks = (
        with_gradients(reference.attention, [x.to(wide) for x in inputs], upstream, **more)
        for wide, more in (
            (torch.float64, options),
            (torch.float32, options | {"operands": inputs[0].dtype}),
        )
    )
    expected = [
        Expectation(truth, yardstick, x.dtype, noise=2e-6, uneven_rows=True)
        for truth, yardstick, x in zip(truths, yardsticks, ours, strict=True)
    ]
    battery.require_close("the result", ours, battery.Expected(expected))


def test_the_reference_agrees_with_pytorch(monkeypatch):
    monkeypatch.setattr(reference, "MAX_SCORES", 200)  # several blocks of queries
    q, k, v = torch.randn(2, 9, 4, 8).double(), *torch.randn(2, 2, 13, 2, 8).double()
    mask = torch.ones(9, 13, dtype=torch.bool).tril(4).triu(4 - 3)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    theirs = scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(reference.attention(q, k, v, causal=True, window=(3, 5)), theirs)


def test_the_backward_reference_agrees_with_autograd():
    inputs = [x.double() for x in EVERY_OPTION.inputs(random_draw("cpu", 0))]
    upstream = torch.randn(1, 24, 8, 16).double(), torch.randn(1, 8, 24).double()
    options = EVERY_OPTION.options | {"k_spans": int32([[3, 20]])}  # some queries see no key
    torch.testing.assert_close(
        with_gradients(reference.attention, inputs, upstream, operands=torch.float64, **options),
        with_gradients(reference.attention, inputs, upstream, **options),
    )


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "slip", [{"window": (10, 2)}, {"window": (9, 1)}, {"scale": 0.31}, {"softcap": 2.2}], ids=str
)
def test_the_yardstick_rejects_a_slightly_wrong_kernel(direction, slip):
    operator = operators()["attention" if direction == "forward" else "attention_bwd"]
    case = getattr(EVERY_OPTION, direction)()
    inputs = case.inputs(random_draw("cpu", 0))
    expected = battery.expect(operator, case, inputs).parts
    wrong = battery.expect(operator, dataclasses.replace(case, options=case.options | slip), inputs)
    assert expected[0].compare(expected[0].yardstick).passed
    assert not expected[0].compare(wrong.parts[0].yardstick).passed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("through_o", [True, False])
def test_gradients_flow_from_the_lse_and_reach_the_sinks(device, through_o):
    inputs = dataclasses.replace(EVERY_OPTION, heads=(2, 1)).inputs(random_draw(device, 0))
    do, dlse = torch.randn_like(inputs[0]), torch.randn(1, 24, 2, device=device).mT
    require_right(inputs, (do if through_o else None, dlse), **EVERY_OPTION.options)


@pytest.mark.parametrize("device", DEVICES)
def test_the_gradient_of_a_sum_has_no_strides(device):
    inputs = operands(1, 70, 1, 64, device=device)
    require_right(inputs, (inputs[0].new_ones(()).expand(1, 70, 1, 64), None), causal=True)


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_outside_every_packed_sequence_are_padding(device):
    inputs, bounds = operands(150, 1, 64, device=device), int32([3, 10, 20], device)
    for x in inputs:
        x[:3] = x[20:] = math.nan
    with battery._poisoned_allocations():
        upstream = inputs[0].flip(1), None
        require_right(inputs, upstream, cu_seqlens_q=bounds, cu_seqlens_k=bounds)


def test_bounds_out_of_range_are_clamped():
    q, k, v = operands(2, 9, 1, 8)
    wild, tame = int32([[-5, 99], [7, 2]]), int32([[0, 9], [7, 7]])
    assert torch.equal(*(attention(q, k, v, q_spans=x, k_spans=x) for x in (wild, tame)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1e20, -1e20])
def test_a_huge_scale_picks_one_key(device, scale):
    q, k, v = operands(1, 70, 1, 64, device=device)
    best = (scale * q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)
    assert torch.equal(attention(q, k, v, scale=scale), v[:, best])


@pytest.mark.parametrize("device", DEVICES)
def test_a_huge_cap_costs_no_accuracy(device):
    inputs = operands(1, 20, 1, 16, device=device)
    require_right(inputs, (torch.randn_like(inputs[0]), None), softcap=1e6)


def test_blocks_outside_the_mask_are_never_computed():
    q, k, v = operands(1, 512, 1, 8)
    with sim.simulate("sm_80") as records:
        attention(q, k, v, window=(1, 0))
    blocks = 2 + 3 * 3  # of 128 x 64, out of 32
    assert records[0].matrix_flops == blocks * 4 * 128 * 64 * 64


@pytest.mark.parametrize("packed", [False, True])
def test_sizes_and_masks_cost_no_compile(packed):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend, kinds = make_backend(GPUTarget("cuda", 80, 32)), set()

    def specialise(launch, _proceed):
        kernel = launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        kinds.add((launch.name, str(bind(*launch.args, **launch.kwargs)[1])))

    with launches.intercept(specialise, toolchain.architecture("sm_80")):
        for batch, length, heads, left in itertools.product(
            (1, 16), (1, 33, 256), (1, 3), (1, None)
        ):
            inputs, options = operands(batch, length, heads, 24), {"window": (left, None)}
            if packed:
                bounds = int32(range(0, batch * length + 1, length))
                inputs = [x.flatten(0, 1) for x in inputs]
                options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
            with_gradients(attention, inputs, (inputs[0], None), **options)
    assert len(kinds) == 4, "the forward, the statistics, dQ and dKV"


def test_asking_for_determinism_avoids_atomics():
    q, k, v = operands(1, 128, 1, 64)
    names = []
    torch.use_deterministic_algorithms(True)
    try:
        with launches.intercept(
            lambda x, _: names.append(x.name), toolchain.architecture("sm_90a")
        ):
            attention_bwd(q, q, k, v, q, torch.zeros(1, 1, 128))
    finally:
        torch.use_deterministic_algorithms(False)
    assert names == ["attention_stats", "attention_dkv", "attention_dq"]


def test_one_compiled_graph_serves_every_length():
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        q, k, v = operands(2, length, 1, 8)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(q, k, v, causal=True), attention(q, k, v, causal=True))


def test_a_second_derivative_is_refused():
    q, k, v = (x.requires_grad_() for x in operands(1, 2, 1, 8))
    with pytest.raises(ValueError, match="attention_bwd has no gradient"):
        torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)


X = torch.zeros(2, 5, 4, 8, dtype=torch.bfloat16)
PACKED = {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": int32([0, 5])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"q": X.float()}, TypeError, "q must be torch.bfloat16 or torch.float16"),
        ({"v": X.half()}, TypeError, "v must be torch.bfloat16 like q"),
        ({"k": X.to("meta")}, ValueError, "k must be on cpu"),
        ({"q": X[0]}, ValueError, "with cu_seqlens_q and cu_seqlens_k"),
        ({"q": X[..., :4]}, ValueError, "multiple of 8"),
        ({"q": X.repeat(1, 1, 1, 33)}, ValueError, "to 256"),
        ({"k": X[:1]}, ValueError, "k must have the batch"),
        ({"k": X[:, :, :3]}, ValueError, "k's heads must divide q's 4"),
        ({"v": X[:, :4]}, ValueError, "v must have shape"),
        ({"q": X[:, :1].expand(2, 2**29, 4, 8)}, ValueError, "q must have fewer than"),
        ({"causal": "yes"}, TypeError, "causal must be"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a Python number"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"window": (-1, -1)}, ValueError, "None is no bound"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"q_spans": int32([[0, 5]])}, ValueError, r"q_spans must have shape \(2, 2\)"),
        ({"k_spans": torch.zeros(2, 2).long()}, TypeError, "k_spans must be torch.int32"),
        (PACKED, ValueError, "needs both"),
        (PACKED | {"cu_seqlens_k": int32([0, 2, 5])}, ValueError, "cu_seqlens_k must have shape"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{"q": X, "k": X, "v": X} | change)


def test_the_backward_checks_what_the_forward_returned():
    with pytest.raises(ValueError, match=r"lse must have shape \(2, 4, 5\)"):
        attention_bwd(X, X, X, X, X, torch.zeros(2, 5, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [None, [[0, 130]]])
def test_offsets_past_two_billion(spans):
    rows = torch.empty(1, 130, 2**24 + 256, dtype=torch.bfloat16, device="cuda")
    q, k, v, do = rows[..., :256].normal_().unflatten(-1, (4, 1, 64)).unbind(2)
    require_right((q, k, v), (do, None), k_spans=spans and int32(spans, "cuda"))


@pytest.mark.gpu
def test_a_batch_may_outgrow_a_grids_second_axis():
    inputs = operands(1, 70, 1, 64, device="cuda")
    one = with_gradients(attention, inputs, (inputs[0], None))
    many = [x.repeat(70_000, 1, 1, 1) for x in inputs]
    for ours, theirs in zip(with_gradients(attention, many, (many[0], None)), one, strict=True):
        torch.testing.assert_close(ours[-1:], theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_memory_is_linear_at_128k(packed):
    length = 128 * 1024
    inputs, options = operands(1, length, 2, 128, device="cuda"), {"causal": True}
    if packed:
        bounds = int32([0, length], "cuda")
        inputs = [x[0] for x in inputs]
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = with_gradients(attention, inputs, (inputs[0], None), **options)
    # O, three gradients and an fp32 sum of dQ make six. One head's scores would make 512.
    assert torch.cuda.max_memory_allocated() - before < 7 * inputs[0].nbytes
    assert all(x.isfinite().all() for x in results)
    q, k, v, o = (x.view(1, length, 2, 128) for x in (*inputs, results[0]))
    truth = reference.attention(q[:, -64:].double(), k.double(), v.double(), causal=True)
    assert (o[:, -64:] - truth).norm() < 2**-7 * truth.norm()

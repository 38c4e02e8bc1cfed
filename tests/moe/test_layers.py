"""What the battery's cases do not show of the layers, and the comparison with Hugging Face."""

import copy
import math

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tirx_kernels import sim
from tirx_kernels.bench_suite.spec import random_draw
from tirx_kernels.moe import (
    cases_layers,
    moe,
    moe_experts,
    moe_fp8,
    moe_gather_swiglu,
    reference,
    route,
    router_logits,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = (6, 64, 32, 4, 2)


def inputs(case):
    return case.inputs(random_draw(DEVICE, seed=0))


def error(x, truth, **more):
    return (x.double() - truth).norm(**more) / truth.norm(**more)


@pytest.fixture
def dirty_memory():
    """In this mode `torch.empty` gives NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    "sizes", [(24, 64, 32, 3, 2), pytest.param((900, 512, 256, 16, 4), marks=pytest.mark.gpu)]
)
def test_moe_matches_the_block_of_qwen3_moe(sizes, renormalize):
    _, hidden, inner, experts, k = sizes
    config = Qwen3MoeConfig(
        hidden_size=hidden, moe_intermediate_size=inner, num_experts=experts,
        num_experts_per_tok=k, norm_topk_prob=renormalize, experts_implementation="eager",
    )  # fmt: skip
    x, *weights = inputs(cases_layers.layer(sizes))
    stock = Qwen3MoeSparseMoeBlock(config).to(DEVICE, torch.bfloat16)
    names = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
    stock.load_state_dict(dict(zip(names, weights, strict=True)))
    exact = copy.deepcopy(stock).double()

    # The stock block rounds its logits, so near ties are left out, and the ids checked apart.
    top = (x.double() @ weights[0].double().T).topk(k + 1).values
    x = x[top[:, k - 1] - top[:, k] > 0.02]
    ids = route(router_logits(x, weights[0]), k)[1].long()
    assert len(x) > 0.8 * sizes[0]
    assert torch.equal(ids.sort().values, stock.gate(x)[2].sort().values)

    def ours(x):
        return moe(x[0], *map(stock.get_parameter, names), k, renormalize=renormalize)[None]

    upstream, results = torch.randn_like(x)[None], []
    for function, block in ((ours, stock), (stock, stock), (exact, exact)):
        leaves = [x[None].to(block.gate.weight).requires_grad_(), *map(block.get_parameter, names)]
        with torch.no_grad():
            fused = function(leaves[0])
        y = function(leaves[0])
        results.append([fused, y, *torch.autograd.grad(y, leaves, upstream.to(y))])
    for name, got, theirs, truth in zip(("fused", "y", "x", *names), *results, strict=True):
        assert error(got, truth) < 1.5 * error(theirs, truth) < 0.03, name


def test_idle_experts_and_skipped_pairs_get_zero_gradients(dirty_memory):
    x, ids, weights, w1, w2 = inputs(cases_layers.layer(SMALL, "hot"))
    ids[0], ids[1, 0] = -1, 4
    idle = [0, 1, 3]
    w1[idle], w2[idle], weights[0] = math.nan, math.nan, math.nan
    fused = moe_experts(x, ids, weights, w1, w2)
    leaves = [each.requires_grad_() for each in (x, weights, w1, w2)]
    y = moe_experts(x, ids, weights, w1, w2)
    dx, dweights, dw1, dw2 = gradients = torch.autograd.grad(y.sum(), leaves)
    assert all(each.isfinite().all() and each.any() for each in (fused, y, *gradients))
    zeros = fused[0], y[0], dx[0], dweights[0], dweights[1, 0], dw1[idle], dw2[idle]
    assert not any(each.any() for each in zeros)


def test_training_is_traced_with_symbolic_sizes():
    """The backend only keeps the graph, so nothing is simulated."""
    graphs = []

    def keep(graph, example):
        graphs.append(graph)
        return lambda *_: (None,)

    traced = torch.compile(moe, fullgraph=True, dynamic=True, backend=keep)
    for m in (7, 300):
        traced(*(x.requires_grad_() for x in inputs(cases_layers.layer((m, *SMALL[1:])))), 2)
    assert len(graphs) == 1


def test_moe_fp8_quantises_as_the_reference_does():
    """The battery must allow for flipped codes. Most tokens have none, and agree far better."""
    x, ids, weights, *others = inputs(cases_layers.fp8((9, 256, 128, 2, 1)))
    x[0], x[1, :128] = 0, x[1, :128] * 1e-3
    y = moe_fp8(x, ids, weights, *others)
    truth = reference.moe_fp8(x.double(), ids, weights.double(), *others)
    assert not y[0].any()
    assert error(y[1:], truth[1:], dim=1).median() < 2.0**-8


def test_gathering_survives_tokens_and_ends_that_lead_outside():
    x, w, tokens, ends = inputs(cases_layers.half((6, 64, 64, 2, 1), "hot"))
    truth = reference.moe_gather_swiglu(x.double(), w.double(), tokens, ends)
    tokens[0], ends[0], ends[1] = 6, -5, 2**31 - 2
    y = moe_gather_swiglu(x, w, tokens, ends)
    assert not y[0].any() and error(y[1:6], truth[1:6]) < 2.0**-8


def test_few_tokens_read_only_their_experts_and_pay_for_low_tiles():
    x, ids, weights, w1, w2 = cases_layers.layer((1, 128, 64, 64, 2), "even").inputs(
        random_draw("cpu", seed=0)
    )
    with sim.simulate() as records:
        moe_experts(x, ids, weights, w1, w2)
    assert len(records) == 4
    assert sum(record.bytes_read for record in records) < 1.2 * 2 * (w1[0].nbytes + w2[0].nbytes)
    assert sum(record.bytes_written for record in records) < 4096


@pytest.mark.gpu
def test_a_training_step_is_captured_and_gives_the_same_bits_every_time():
    x, *weights = inputs(cases_layers.layer((700, 512, 256, 16, 4)))

    def step():
        leaves = [each.detach().requires_grad_() for each in (x, *weights)]
        y = moe(*leaves, 4)
        return y.detach(), *torch.autograd.grad(y, leaves, x)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()  # another routing
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, captured, step()))


def test_bad_arguments_are_named():
    x, router, w1, w2 = inputs(cases_layers.layer(SMALL))
    _, ids, weights, q1, q2, s1, s2 = inputs(cases_layers.fp8(SMALL))
    half = inputs(cases_layers.half((6, 64, 64, 2, 1)))
    learning = x.clone().requires_grad_()
    for kind, message, function, arguments in [
        (TypeError, "x must be torch.bfloat16", moe, (x.float(), router, w1, w2, 2)),
        (ValueError, r"router must have shape \(4, 64\)", moe, (x, router[1:], w1, w2, 2)),
        (ValueError, "w1 must have as many up rows", moe, (x, router, w1[:, 1:], w2, 2)),
        (ValueError, r"w2 must have shape \(4, 64, 32\)", moe, (x, router, w1, w2.mT, 2)),
        (ValueError, "k must be from 1 to 4", moe, (x, router, w1, w2, 5)),
        (ValueError, r"ids must have shape \(6, any", moe_experts, (x, ids[1:], weights, w1, w2)),
        (ValueError, "weights must have shape", moe_experts, (x, ids, weights.T, w1, w2)),
        (TypeError, "w1 must be torch.float8", moe_fp8, (x, ids, weights, w1, w2, s1, s2)),
        (ValueError, "w2_scales must have shape", moe_fp8, (x, ids, weights, q1, q2, s1, s2[1:])),
        (ValueError, "no gradient", moe_fp8, (learning, ids, weights, q1, q2, s1, s2)),
        (ValueError, "w must hold whole runs", moe_gather_swiglu, (x, w1, *half[2:])),
        (ValueError, "ends must have shape", moe_gather_swiglu, (*half[:3], half[2])),
    ]:
        with pytest.raises(kind, match=message):
            function(*arguments)
    with pytest.raises(ValueError, match="quant must be"):
        moe_gather_swiglu(*half, quant="mxfp4")
    with pytest.raises(ValueError, match="global_scale needs"):
        moe_gather_swiglu(*half, global_scale=s1[0, 0])

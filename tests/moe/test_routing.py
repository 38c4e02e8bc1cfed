"""What the battery's random cases do not reach in `route`, `make_plan`, `permute` and `combine`."""

import math

import pytest
import torch

from tirx_kernels.moe import Plan, combine, make_plan, permute, reference, route, router_logits
from tirx_kernels.moe.cases_routing import choices

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INF, NAN = math.inf, math.nan


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("renormalize", [False, True])
def test_odd_logits_still_give_distinct_experts_and_ties_go_to_the_lower_id(renormalize):
    logits = tensor([[1, 1, 1, 1], [-INF, -INF, 500, -INF], [-INF] * 4, [0, NAN, 1, NAN]])
    weights, ids = route(logits, 2, renormalize=renormalize)
    assert ids.tolist() == [[0, 1], [2, 0], [0, 1], [1, 3]]
    assert weights[:3].tolist() == [[0.5 if renormalize else 0.25] * 2, [1, 0], [0, 0]]
    assert weights[3].isnan().all()


def test_logits_that_would_tie_in_bf16_are_told_apart():
    x, router = tensor([[1.0, 1.0]]).bfloat16(), tensor([[1, 0], [1, 2.0**-12]]).bfloat16()
    assert route(router_logits(x, router), 1)[1].item() == 1


@pytest.mark.parametrize(("load", "align"), [("stray", 1), ("hot", 16), ("skewed", 256)])
def test_a_plan_takes_strided_int64_ids_and_any_alignment(load, align):
    ids = choices(45, 6, 2, load).long().T.contiguous().T.to(DEVICE)
    ids[7, 1] = 2**32 + 1  # not expert 1
    ours, truth = make_plan(ids, 6, align=align), reference.make_plan(ids, 6, align=align)
    assert all(map(torch.equal, ours, truth))


def test_a_plan_holds_the_worst_routing_with_no_row_to_spare():
    ids = tensor([0] * 5 + [1] * 9 + [2]).int()[:, None]
    plan = make_plan(ids, 3, align=4)
    assert plan.ends.tolist() == [5, 17, 21] and len(plan.tokens) == 24


def test_combine_reads_neither_padding_nor_the_weights_of_dropped_pairs():
    plan = make_plan(tensor([[1, -1], [9, 9], [0, 1]]), 2, align=4)
    x, weights = randn(3, 5), tensor([[2, NAN], [INF, NAN], [1, 3]]).requires_grad_()
    z = permute(x, plan).masked_fill(plan.tokens[:, None] < 0, NAN).requires_grad_()
    y = combine(z, plan, weights)
    torch.testing.assert_close(y, x * tensor([2, 0, 4])[:, None])
    y.sum().backward()
    assert not z.grad[plan.tokens < 0].any() and not weights.grad[plan.rows < 0].any()


def test_a_plan_that_points_outside_reads_zeros():
    plan = Plan(tensor([[5], [1]]).int(), tensor([2, 1]).int(), tensor([2]).int())
    x = randn(2, 3)
    for moved in (permute(x, plan), combine(x, plan)):
        assert not moved[0].any() and torch.equal(moved[1], x[1])


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    x = randn(2**15 + 3, 2**13, dtype=torch.bfloat16)
    plan = make_plan(choices(len(x), 16, 8, "even").to(DEVICE), 16)
    assert torch.equal(combine(permute(x, plan), plan), 8 * x)


def test_bad_arguments_are_named():
    ids, x = tensor([[0, 1]]).int(), randn(1, 4)
    plan = make_plan(ids, 2, align=1)
    for error, message, call in [
        (ValueError, "k must be from 1 to 4, got 5", lambda: route(x, 5)),
        (TypeError, "k must be an int", lambda: route(x, 2.0)),
        (ValueError, "logits must hold from 1 to 2048", lambda: route(randn(1, 2049), 1)),
        (TypeError, "x must be torch.bfloat16", lambda: router_logits(x, x)),
        (TypeError, "ids must be torch.int32", lambda: make_plan(x, 2)),
        (ValueError, "experts must be from 1", lambda: make_plan(ids, 0)),
        (ValueError, "align must be a power of two", lambda: make_plan(ids, 2, align=48)),
        (TypeError, "plan must be a Plan", lambda: permute(x, ids)),
        (ValueError, r"plan.rows must have shape \(3, any\)", lambda: permute(randn(3, 4), plan)),
        (ValueError, r"plan.tokens must have shape \(1\)", lambda: combine(x, plan)),
        (ValueError, r"weights must have shape \(1, 2\)", lambda: combine(randn(2, 4), plan, x)),
    ]:
        with pytest.raises(error, match=message):
            call()

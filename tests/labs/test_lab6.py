"""Lab 6's exercises against the mistakes that students make, and its pictures."""

import itertools

import pytest
import torch

from grader import correctness
from grader.exercises import lab6, lab6_maths, lab6_mistakes, lab6_routing
from grader.exercises.lab6_problems import GROUPED, HIDDEN, LAYER, ORDER, ROUTE
from grader.technique import Evidence, Launched
from tirx_kernels import viz

ROWS = 'rows = tl.atomic_add(cursors_ptr + ids, 1, mask=real, sem="relaxed")'
PLAIN_ROWS = (
    "rows = tl.load(cursors_ptr + ids, real)\n    tl.store(cursors_ptr + ids, rows + 1, real)"
)
SCAN = "offsets = ids.new_empty(E + 1)"


@pytest.mark.parametrize(
    ("name", "index", "edit", "words"),
    [
        ("route_tokens", 4, ("experts[None, :] == best[:, None]", "p == weight[:, None]"), "by its index"),  # noqa: E501
        ("route_tokens", 1, ('other=-float("inf")', "other=0.0"), "past the last expert"),
        ("route_tokens", 6, ("logits - tl.max(logits, axis=1)[:, None]", "logits"), "subtracted"),
        ("route_tokens", 2, ("return ids, weights", "return weights, ids"), "`ids` is torch.float32"),  # noqa: E501
        ("expert_offsets", 1, ("axis=0) - counts", "axis=0)"), "the experts' ends"),
        ("expert_offsets", 1, ("experts <= E", "experts < E"), "all E + 1 entries"),
        ("expert_offsets", 1, ("1, mask=real, sem", "1, sem"), "picks past the end"),
        ("expert_offsets", 1, ("ids.new_zeros(E)", "ids.new_empty(E)"), "start at 0"),
        ("expert_offsets", 1, ("BLOCK=256", "BLOCK=256, ATOMIC=False"), "picks that collide"),
        ("sort_picks", 0, (ROWS, PLAIN_ROWS), "one atomic operation"),
        ("sort_picks", 0, ("order_ptr + rows, picks", "order_ptr + picks, rows"), "its inverse"),
        ("sort_picks", 2, ("offsets.clone()", "offsets"), "argument 2 was changed"),
        ("matmul_grouped", 3, ("most_tiles(P, E, ", "triton.cdiv(P, "), "partial tile in every"),
        ("matmul_grouped", 4, ("tl.cdiv(ends - starts, BLOCK_M)", "(ends - starts - 1) // BLOCK_M + 1"), "towards zero"),  # noqa: E501
        ("matmul_grouped", 4, ("tile_ends <= tile", "tile_ends < tile"), "count as finished"),
        ("matmul_grouped", 5, ("expert.to(tl.int64) * N * K", "0"), "weights of expert 0"),
        ("matmul_grouped", 2, ("cols[None, :] * K + depth[:, None]", "cols[None, :] + depth[:, None] * N"), "stored [N, K]"),  # noqa: E501
        ("expert_gradients", 0, ("    acc = tl.zeros", "    if steps == 0:\n        return\n    acc = tl.zeros"), "sum of nothing"),  # noqa: E501
        ("gather_swiglu", 3, ("gate * tl.sigmoid(gate)", "gate * tl.sigmoid(up)"), "swapped"),
        ("moe_layer", 1, ("y += tl.load", "y = tl.load"), "just one of its experts"),
        ("moe_layer", -1, ("z.to(tl.float32)\n", "z.to(tl.float32)\n        y = y.to(tl.float16).to(tl.float32)\n"), "too large for fp16"),  # noqa: E501
        ("moe_layer", 1, ("z_ptr + picks[:, None]", "z_ptr + rows[:, None]"), "the way back"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(grade_at, name, index, edit, words):
    verdict = grade_at(name, index, edit)
    assert verdict.checks["correct"] == "failed"
    assert words in verdict.text


@pytest.mark.parametrize(
    ("name", "index", "edits", "words"),
    [
        ("expert_offsets", 2, [(SCAN, f"{SCAN}\n    counts.tolist()")], ".tolist(). That drains"),
        (
            "sort_picks", 0,
            [(ROWS, PLAIN_ROWS), ("BLOCK=256", "BLOCK=1"), ("triton.cdiv(P, 256)", "P")],
            "needs `tl.atomic_add`",
        ),
        (
            "matmul_grouped", 0,
            [("rows[:, None] < end", "rows[:, None] < tl.load(offsets_ptr + E)")],
            "own expert's last row",
        ),
    ],
)  # fmt: skip
def test_what_only_a_gpu_would_punish_is_not_the_technique(grade_at, name, index, edits, words):
    verdict = grade_at(name, index, *edits)
    assert (verdict.checks["correct"], verdict.checks["technique"]) == ("passed", "failed")
    assert words in verdict.text


@pytest.mark.parametrize(
    ("name", "words"),
    [("expert_offsets", "waits for the GPU, at .tolist()"), ("expert_gradients", "Whose rows")],
)
def test_the_given_code_fails_for_its_reason(grade_at, name, words):
    assert words in grade_at(name, 0, given=True).text


def inputs_of(problem, index):
    return correctness.Trials(problem, 0).at(problem.sizes[index]).inputs


def test_ties_pass_either_way_and_in_any_order():
    logits, k = inputs_of(ROUTE, 4)
    lowest = logits.argsort(descending=True, stable=True)[:, : len(k)]
    highest = logits.argsort(stable=True)[:, -len(k) :]
    assert not torch.equal(lowest.sort().values, highest.sort().values)
    for ids in (lowest, highest):
        weights = logits.softmax(-1).gather(1, ids)
        assert lab6_routing.route(ids.int(), weights, logits, k) is None
    renormalised = weights / weights.sum(1, keepdim=True)
    assert "over all E" in lab6_routing.route(ids.int(), renormalised, logits, k)
    assert "twice" in lab6_routing.route(ids.int()[:, [0] * len(k)], weights, logits, k)


def test_any_order_within_an_expert_passes_and_none_across_experts():
    ids, offsets = inputs_of(ORDER, 1)
    backwards = lab6_maths.order_of(-ids).flip(0)
    assert not torch.equal(backwards, lab6_maths.order_of(ids))
    assert lab6_routing.order(backwards, ids, offsets) is None
    assert "but holds pick" in lab6_routing.order(backwards.roll(1), ids, offsets)
    assert "These are tokens" in lab6_routing.order(backwards // ids.shape[1], ids, offsets)


def test_a_wrong_token_or_weight_is_named():
    x, w1, order, offsets = inputs_of(HIDDEN, 1)
    unsorted = lab6_maths.hidden(x, w1, order.sort().values, offsets)
    assert "in `order` first" in lab6_mistakes.hidden(unsorted, x, w1, order, offsets)
    inputs = x, logits, w1, w2, k = inputs_of(LAYER, 1)
    ids, weights = lab6_maths.route(logits, k)
    outputs = lab6_maths.outputs(x, ids, w1, w2)
    assert "without their weights" in lab6_mistakes.layer(outputs.sum(1), *inputs)
    shuffled = (weights.roll(1, 0)[..., None] * outputs).sum(1)
    assert "the wrong weights" in lab6_mistakes.layer(shuffled, *inputs)


def test_only_the_exact_worst_case_sizes_a_grid():
    for picks, experts, block in itertools.product(range(1, 8), (1, 2, 4), (1, 2, 3)):
        routings = itertools.combinations_with_replacement(range(experts), picks)
        most = max(sum(-(-ids.count(e) // block) for e in range(experts)) for ids in routings)
        few, exact, many = (
            lab6.LAB.exercises[0].verify({(picks, experts, block): most + slip})
            for slip in (-1, 0, 1)
        )
        assert "uncomputed" in few and exact is None and "safe" in many


@pytest.mark.parametrize(
    ("rule", "good", "lazy", "words"),
    [
        (lab6.multiplies_in(1), {}, {"launches": 5}, "5 launches multiply"),
        (lab6.skips_spare_tiles, {}, {"matrix_flops": 16}, "2.00 times the FLOPs"),
        (lab6.reads_in_place, {}, {"copies": ["clone"]}, "PyTorch moves data (clone)"),
        (lab6.stores_only_hidden, {"bytes_written": 10**5}, {"bytes_written": 2 * 10**5}, "in registers"),  # noqa: E501
        (lab6.stores_no_gates, {"bytes_written": 500 * 1024}, {"bytes_written": 500 * 1792}, "gate and up"),  # noqa: E501
    ],
)  # fmt: skip
def test_a_rule_tells_the_technique_from_its_absence(rule, good, lazy, words):
    def judged(copies=(), launches=1, matrix_flops=8, **facts):
        launch = Launched("kernel", "triton", False, matrix_flops, **facts)
        return rule(Evidence("sm_90a", 0, [launch] * launches, 8, 1000, 10**5, copies))

    assert judged(**good) is None
    assert words in judged(**lazy)


@pytest.mark.parametrize("problem", [GROUPED, LAYER])
def test_the_peer_computes_what_the_reference_does(problem):
    inputs = [x.float() if x.is_floating_point() else x for x in inputs_of(problem, 1)]
    torch.testing.assert_close(problem.peer(*inputs), problem.reference(*inputs))


def test_the_layer_may_round_between_its_steps_but_not_be_one_percent_off():
    inputs = x, logits, w1, w2, k = inputs_of(LAYER, 0)
    ids, weights = lab6_maths.route(logits, k)
    y = (weights[..., None] * lab6_maths.outputs(x, ids, w1, w2)).sum(1)  # bf16 at every step
    expectation = correctness.expect(LAYER, inputs)
    assert expectation.compare(y.bfloat16()).passed
    assert not expectation.compare((1.01 * y).bfloat16()).passed


def test_a_long_sum_over_the_picks_may_not_be_kept_in_bf16():
    inputs = x, logits, w1, w2, k = inputs_of(LAYER, -1)
    ids, weights = lab6_maths.route(logits, k)
    terms = (weights[..., None] * lab6_maths.outputs(x, ids, w1, w2)).unbind(1)
    correctness.check_values(LAYER, inputs, sum(terms).bfloat16())
    with pytest.raises(correctness.WrongValues, match="kept in fp32"):
        correctness.check_values(LAYER, inputs, sum(term.bfloat16() for term in terms))


def texts(picture):
    return [text.get_text() for text in picture.axes[0].texts]


def test_an_empty_expert_repeats_an_offset():
    assert "1, 1" in texts(viz.sorted_picks([[0, 2]], 3))
    with pytest.raises(ValueError, match="from 0 to 1"):
        viz.sorted_picks([[0, 2]], 2)


def test_padding_is_counted_in_whole_tiles():
    assert (
        viz.expert_load({"a": [5, 0, 4]}, 4).axes[0].get_title("left") == "a\n25% padding, 1 idle"
    )


def test_tiles_skip_an_empty_expert_and_need_a_large_enough_grid():
    labels = [text for text in texts(viz.expert_tiles([5, 0, 1], 4, 4)) if text[0] in "es"]
    assert labels == ["expert 0", "expert 0", "expert 2", "spare: it returns at once"]
    with pytest.raises(ValueError, match="at least 3"):
        viz.expert_tiles([5, 0, 1], 4, 2)

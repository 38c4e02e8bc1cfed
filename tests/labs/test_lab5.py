"""Lab 5's exercises against the mistakes that students make, and its pictures."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from grader import correctness
from grader.exercises import lab5, lab5_maths
from grader.exercises.lab5_problems import CAUSAL, DECODE, DQ, FORWARD, MERGE
from grader.technique import Evidence, Launched
from tirx_kernels import sim, viz

SMALL = {"B": 1, "Lq": 40, "Lk": 100, "H": 4, "D": 64}
LOAD_V = "v_ptr + offsets, mask=real[:, None], other=0.0"


@pytest.mark.parametrize(
    ("name", "index", "edit", "words"),
    [
        ("merge_states", 1, ('other=-float("inf")', "other=0.0"), "parts past S have weight"),
        ("merge_states", 4, ("lse - tl.max(lse, axis=0)", "lse"), "subtract the largest"),
        ("flash_attention", 0, ("acc * shrink[:, None]", "acc"), "accumulator is not rescaled"),
        ("flash_attention", 0, ("total * shrink", "total"), "total is not rescaled"),
        ("flash_attention", 3, ("LOG2E / math.sqrt(D)", "LOG2E"), "not scaled"),
        ("flash_attention", 3, ("LOG2E / math.sqrt(D)", "D**-0.5"), "needs log2(e)"),
        ("flash_attention", 3, ('(k)), -float("inf"))', "(k)), 0.0)"), "keys past the end"),
        ("flash_attention", 6, ('(BLOCK_M,), -float("inf")', "(BLOCK_M,), 0.0"), "start at -inf"),
        ("causal_attention", 4, ("HKV), Lk - Lq", "HKV), 0"), "aligned top-left"),
        ("causal_attention", 1, ("head // (H // HKV)", "head % HKV"), "reads KV head h % Hkv"),
        ("causal_attention", 4, ("first + shift + 1", "first + shift + 2"), "out of bounds"),
        ("padded_attention", 0, ("tl.where(total == 0, 1.0, total)", "total"), "Only rows that"),
        ("padded_attention", 0, ('scale, -float("inf")', "scale, -1e9"), "must be 0"),
        ("padded_attention", 4, ("        peak = new_peak", "        peak = base"), "stay at -inf"),
        ("padded_attention", 3, ('new_peak == -float("inf"), 0.0, new_peak)', "total < 0, 1.0, 0.0)"), "The scores lie near"),  # noqa: E501
        ("paged_decode", 1, (LOAD_V, "v_ptr + offsets"), "hold NaN"),
        ("paged_decode", 1, (" * 0.6931471805599453", ""), "natural logarithm"),
        ("attention_dq", 1, (" - delta[:, None]", ""), "Δ is missing"),
        ("attention_dq", 3, ('(k)), -float("inf"))', "(k)), 0.0)"), "is P masked"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(grade_at, name, index, edit, words):
    verdict = grade_at(name, index, edit)
    assert verdict.checks["correct"] == "failed"
    assert words in verdict.text


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("combine_states", ("shrink_1 * acc_1", "acc_1"), "should give (3.0, 1.135"),
        ("causal_steps", ("Lk - Lq + 1", "Lk - Lq"), "causal_steps(0, 4, 4, 10, 13) gave (0, 2)"),
    ],
)
def test_a_wrong_derivation_gets_a_counterexample(grade_lesson, name, edit, words):
    assert words in grade_lesson(name, edit).text


def test_a_nan_that_is_hidden_at_the_division_is_named(grade_at):
    edit = "o = acc / total[:, None]", "o = tl.where(total[:, None] > 0, acc / total[:, None], 0.0)"
    assert "Was their total NaN" in grade_at("padded_attention", 0, edit, given=True).text


def test_empty_splits_beside_a_full_one_are_not_the_technique(grade_at):
    edit = "tl.cdiv(length, tl.num_programs(0) * BLOCK_N) * BLOCK_N", "length"
    verdict = grade_at("paged_decode", 0, edit)
    assert (verdict.checks["correct"], verdict.checks["technique"]) == ("passed", "failed")
    assert "does 50% of its work" in verdict.text


def test_decode_may_not_read_the_lengths_on_the_host(grade_at):
    verdict = grade_at("paged_decode", 2, ("min(64, ", "min(64, max(lengths.tolist()), "))
    assert verdict.checks["correct"] == "passed"
    assert "the host waits for the GPU, at .tolist()" in verdict.text


def test_the_given_kernel_spoils_rows_that_see_keys(grade_at):
    verdict = grade_at("padded_attention", 0, given=True)
    assert "43 rows that do see keys are NaN" in verdict.text


def test_masking_without_skipping_is_right_but_not_the_technique(grade_at):
    verdict = grade_at(
        "causal_attention",
        0,
        ("end = tl.minimum(first + BLOCK_M, Lq) + shift", "end = Lk"),
    )
    assert (verdict.checks["correct"], verdict.checks["technique"]) == ("passed", "failed")
    assert "2.00 times the FLOPs" in verdict.text


@pytest.mark.parametrize(
    ("rule", "good", "lazy", "words"),
    [
        (lab5.stores_no_scores, {"bytes_written": 104}, {"bytes_written": 500}, "Lq × Lk matrix"),
        (lab5.splits_keys, {"blocks": 8}, {"blocks": 2}, "runs 2 program(s)"),
        (lab5.reads_cache_once, {"bytes_read": 1100}, {"bytes_read": 4000}, "4.0 times the bytes"),
        (lab5.reads_in_place, {}, {"copies": ["clone"]}, "PyTorch moves data (clone)"),
    ],
)
def test_a_rule_tells_the_technique_from_its_absence(rule, good, lazy, words):
    def judged(copies=(), **facts):
        launch = Launched("kernel", "triton", from_library=False, matrix_flops=8, **facts)
        return rule(Evidence("sm_90a", 0, [launch], 8, 1000, 100, copies))

    assert judged(**good) is None
    assert words in judged(**lazy)


def rounded(x):
    return x.bfloat16().float()


def test_the_yardstick_allows_rounded_weights_and_not_rounded_scores_or_sums():
    inputs = correctness.Trials(FORWARD, 0).at(SMALL | {"Lk": 4096}).inputs
    q, k, v = (x.float().transpose(1, 2) for x in inputs)
    s, expectation = lab5_maths.scores(q, k), correctness.expect(FORWARD, inputs)

    def passes(o):
        return expectation.compare(o.transpose(1, 2).bfloat16()).passed

    narrow = torch.zeros_like(q)
    for p, values in zip(s.softmax(-1).split(32, -1), v.split(32, -2), strict=True):
        narrow = rounded(narrow + p @ values)
    assert passes(rounded(s.softmax(-1)) @ v)
    assert not passes(rounded(s + 8).softmax(-1) @ v)
    assert not passes(narrow)
    assert not passes(1.01 * s.softmax(-1) @ v)


def wide(problem, size):
    inputs = correctness.Trials(problem, 0).at(size).inputs
    return [x.double() if x.is_floating_point() else x for x in inputs]


@pytest.mark.parametrize(("problem", "more"), [(FORWARD, {}), (CAUSAL, {"Lq": 100, "Hkv": 2})])
def test_the_peer_computes_what_the_reference_does(problem, more):
    inputs = wide(problem, SMALL | more)
    torch.testing.assert_close(problem.peer(*inputs), problem.reference(*inputs))


def test_the_reference_of_dq_is_autograds():
    do, q, k, v, _, lse = wide(DQ, SMALL)
    heads_first = (x.transpose(1, 2) for x in (q.requires_grad_(), k, v))
    o = scaled_dot_product_attention(*heads_first).transpose(1, 2)
    o.backward(do)
    torch.testing.assert_close(DQ.reference(do, q, k, v, o, lse), q.grad, atol=1e-5, rtol=1e-5)


def test_the_causal_floor_counts_only_visible_scores():
    visible = int(torch.ones(40, 100).tril(60).sum())
    assert CAUSAL.flops(**SMALL) * 40 * 100 == FORWARD.flops(**SMALL) * visible


def test_inputs_hold_what_must_be_ignored():
    assert wide(MERGE, MERGE.sizes[1])[1].isinf().any()
    inputs = wide(DECODE, DECODE.sizes[1])
    assert inputs[1].isnan().any() and (inputs[3] < 0).any()
    assert DECODE.reference(*inputs).isfinite().all()


def texts(axes):
    return [text.get_text() for text in axes.texts]


def test_tiles_of_scores_are_counted_by_kind():
    picture = viz.score_tiles(torch.ones(24, 32).tril(8), (8, 4))
    legend = [text.get_text() for text in picture.legends[0].get_texts()]
    assert legend == ["12 whole", "6 masked", "6 skipped"]
    with pytest.raises(ValueError, match=r"got shape \[3\]"):
        viz.score_tiles([True] * 3, (1, 1))


def test_the_online_softmax_shows_each_rescaling():
    titles = [axes.get_title("left") for axes in viz.online_softmax([1, 3, 2, 5, 0], 2).axes]
    assert titles[1] == "step 1: m = 5, earlier × 0.14\ntotal = 1.20"
    assert titles[2].startswith("step 2: m = 5, earlier × 1.00")


def test_a_paged_cache_shows_only_the_pages_in_use():
    labels = texts(viz.paged_cache([[2, 0, 1]], [20], 16).axes[0])
    assert {"0–15", "16–19", "?"} <= set(labels)


def test_an_attention_timeline_numbers_each_rows_steps():
    kinds = [("load", "k_shared"), ("load", "k_shared"), ("multiply", "v_shared"), ("wait", "k")]
    events = [sim.Event("all", *kind, i, i, i + 1, where="") for i, kind in enumerate(kinds)]
    assert texts(viz.attention_timeline(events).axes[0]) == ["0", "1", "0"]
    with pytest.raises(ValueError, match="no events"):
        viz.attention_timeline(events[3:])

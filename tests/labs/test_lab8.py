"""Lab 8's exercises against the mistakes that students make, and its pictures."""

import numpy as np
import pytest

from tirx_kernels import viz

MASKED_ROWS = "rows_of(cache_ptr, index, D), mask=live[:, None], other=0.0"
DECAYS = "tl.where(j <= i, tl.exp(G[:, None] - G[None, :]), 0.0)"


@pytest.mark.parametrize(
    ("name", "index", "edit", "words"),
    [
        ("gathered_decode", 3, (MASKED_ROWS, "rows_of(cache_ptr, tl.where(live, index, 0), D)"), "0 · NaN"),  # noqa: E501
        ("gathered_decode", 3, ("tl.where(live[None, :],", "tl.where(slots[None, :] >= 0,"), "mask the scores"),  # noqa: E501
        ("gathered_decode", 3, ("tl.where(total == 0, 1.0, total)", "total"), "see no key"),
        ("block_sparse", 1, ("tl.load(lists_ptr + own * topk + slot)", "slot"), "the first blocks"),
        ("delta_recurrent", 1, ("(v - tl.sum(k * state, axis=0))", "v"), "nothing is erased"),
        ("chunk_decays", 1, (DECAYS, "tl.exp(G[:, None] - G[None, :]) * (j <= i)"), "Select"),
        ("chunk_inverses", 1, ("beta[:, None]", "beta[None, :]"), "scales the columns"),
        ("delta_chunked", 1, ("state.to(tl.bfloat16)", "(0 * state).to(tl.bfloat16)"), "not carried"),  # noqa: E501
        ("delta_chunked", 1, ("(u * until)", "u"), "first chunk is right"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(grade_at, name, index, edit, words):
    verdict = grade_at(name, index, edit)
    assert verdict.checks["correct"] == "failed"
    assert words in verdict.text


def test_the_given_decays_overflow(grade_at):
    assert "overflows" in grade_at("chunk_decays", 1, given=True).text


def test_masking_blocks_is_right_but_not_the_technique(grade_at):
    verdict = grade_at("block_sparse", 0, given=True)
    assert (verdict.checks["correct"], verdict.checks["technique"]) == ("passed", "failed")
    assert "3.00 times the FLOPs" in verdict.text


def test_curves_have_a_line_for_each_series_and_refuse_a_short_one():
    (axes,) = viz.curves([512, 2048], {"a": [1, 4], "b": [1, 16]}, x="tokens", y="µs").axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 4], [1, 16]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["512", "2k"]
    with pytest.raises(ValueError, match="'a' must have 2 values"):
        viz.curves([512, 2048], {"a": [1]}, x="tokens", y="µs")


def test_pairs_show_sizes_and_mark_what_is_not_finite():
    (axes,) = viz.token_pairs({"": [[-0.5, np.inf]]}).axes
    assert axes.images[0].get_array().tolist() == [[0.5, None]]

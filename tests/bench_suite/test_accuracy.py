import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tirx_kernels.bench_suite.accuracy import Expectation, dot_noise
from tirx_kernels.bench_suite.guards import Guarded


def expectation(a, b):
    return Expectation.of(torch.mm, (a, b), a.dtype, dot_noise(a, b, len(b)))


@given(
    st.sampled_from([1, 2, 33]),
    st.sampled_from([1, 40]),
    st.sampled_from([1, 7, 3000]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.integers(0, 1000),
)
def test_the_worst_right_order_of_summing_passes(m, n, k, dtype, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    total = torch.zeros(m, n)
    for step in reversed(range(k)):
        total += a[:, step, None].float() * b[step].float()
    assert expectation(a, b).compare(total.to(dtype)).passed


def test_the_unluckiest_of_millions_of_sums_passes():
    a, b = torch.randn(2000, 256), torch.randn(256, 2000)
    total = torch.zeros(2000, 2000)
    for step in range(256):
        total.addr_(a[:, step], b[step])
    assert 0.2 < expectation(a, b).compare(total).excess <= 1


def test_one_element_a_few_percent_off_is_found():
    a, b = torch.randn(2, 256, 256).bfloat16()
    result = (a.float() @ b.float()).bfloat16()
    result[200, 17] += 0.5  # typical values are 16
    assert expectation(a, b).compare(result).wrong.nonzero().tolist() == [[200, 17]]


def test_small_values_are_not_hidden_behind_large_ones():
    truth = torch.randn(128, 128, dtype=torch.float64)
    truth[:32, :32] *= 1e-4
    result = truth.bfloat16()
    result[:32, :32] *= 1.1
    assert not Expectation(truth, truth, torch.bfloat16).compare(result).passed


def test_tf32_is_not_fp32():
    a, b = torch.randn(2, 64, 64)
    narrowed = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    assert not expectation(a, b).compare(torch.mm(*narrowed)).passed


@pytest.mark.parametrize(
    ("result", "passes"),
    [
        ([0.0, -torch.inf, 1.0], True),
        ([0.0, -1e38, 1.0], False),
        ([0.0, torch.nan, 1.0], False),
        ([0.0, -torch.inf, torch.nan], False),
    ],
)
def test_infinities_must_match(result, passes):
    truth = torch.tensor([0.0, -torch.inf, 1.0], dtype=torch.float64)
    assert Expectation(truth, truth, torch.float32).compare(torch.tensor(result)).passed == passes


@pytest.mark.parametrize(("offset", "intact"), [(0, True), (-1, False), (3, False), (8, False)])
def test_guard_bands_cover_both_ends_and_the_gaps(offset, intact):
    guarded = Guarded((2, 3), (5, 1), torch.float32, "cpu")
    guarded.tensor.as_strided((1,), (1,), guarded.tensor.storage_offset() + offset).zero_()
    assert guarded.intact() == intact


def test_a_column_that_errs_more_than_its_neighbours_can_be_judged_by_itself():
    truth, slip = torch.randn(512, 256).double(), torch.randn(512, 256).double() / 1000
    slip[:, 9] *= 30
    right, wrong = (truth + slip).float(), (truth + slip).float()
    wrong[7, 40] += 0.03
    by_rows, by_both = (Expectation(truth, right, right.dtype, 0, True, c) for c in (False, True))
    assert not by_rows.compare(right).passed
    assert by_both.compare(right).passed
    assert not by_both.compare(wrong).passed


def test_long_tails_excuse_single_elements_but_no_larger_error_overall():
    truth = torch.randn(256, 256).double()
    slip, other = torch.randn(2, 256, 256).double() * torch.randn(2, 256, 256) / 1000
    normal, long = (Expectation(truth, truth + slip, torch.float32, long_tails=t) for t in (0, 1))
    assert not normal.compare((truth + other).float()).passed
    assert long.compare((truth + other).float()).passed
    assert not long.compare((truth + 3 * other).float()).passed

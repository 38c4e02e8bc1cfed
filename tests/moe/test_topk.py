import contextlib

import pytest
import torch

from tirx_kernels import sim, toolchain
from tirx_kernels.moe import topk, topk_block, topk_paged, topk_ragged
from tirx_kernels.moe import topk_reference as reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A width and k for each way of selecting, and the kernel that tells it.
WAYS = [(50, 20, "topk_select"), (9000, 30, "topk_maxima"), (16500, 2100, "topk_count")]


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def bits(x):
    return x.view(torch.int32 if x.itemsize == 4 else torch.int16)


def awkward_rows(width, dtype):
    """NaNs of both signs and infinities; signed zeros among subnormals; nothing but -inf."""
    x = torch.randn(3, width).to(dtype)
    x[1] = -x[1].abs()
    x[1, ::2], x[1, ::4], x[2] = 0.0, -0.0, -torch.inf
    x[0, [1, 7, -1]] = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype)
    bits(x)[0, 4], bits(x)[1, -1] = -1, 1
    return x.to(DEVICE)


@pytest.mark.parametrize(("width", "k", "kernel"), WAYS)
def test_each_width_takes_its_way(width, k, kernel):
    names = []
    with toolchain.intercept(
        lambda launch, _: names.append(launch.kernel.__name__), toolchain.architecture("sm_90a")
    ):
        topk(torch.empty(1, width), k)
    assert names[0] == kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "k"), [way[:2] for way in WAYS])
def test_special_values_rank_as_in_torch_and_ties_go_to_the_lower_index(width, k, dtype):
    x = awkward_rows(width, dtype)
    values, indices = topk(x, k)
    assert torch.equal(indices.cpu(), reference.topk(x.cpu(), k)[1])
    assert torch.equal(bits(values), bits(x).gather(1, indices.long()))
    in_order = values.cpu().sort(descending=True).values
    torch.testing.assert_close(in_order, x.cpu().topk(k).values, rtol=0, atol=0, equal_nan=True)


def test_sorting_is_stable_and_puts_nan_first():
    x = awkward_rows(40, torch.float16)
    assert torch.equal(
        topk(x, 40, sorted=True)[1].cpu(), reference.topk(x.cpu(), 40, sorted=True)[1]
    )


def test_sorted_runs_merge_stably(monkeypatch):
    monkeypatch.setattr("tirx_kernels.moe.topk_sort.RUNS", {16: (16, 1)})
    x = torch.randn(1, 90, device=DEVICE).mul(3).round()
    torch.testing.assert_close(topk(x, 71, sorted=True), reference.topk(x, 71, sorted=True))


def test_leading_axes_are_rows():
    x = torch.randn(2, 2, 9, device=DEVICE)
    for scores in (x, x.transpose(0, 1), x[0, 0]):
        torch.testing.assert_close(topk(scores, 3), reference.topk(scores, 3))


@pytest.mark.parametrize(("width", "k"), [way[:2] for way in WAYS])
def test_nothing_past_a_length_is_chosen_even_over_minus_infinity(width, k):
    lengths = int32([k + 3, 5, -2])
    inside = torch.arange(width, device=DEVICE) < lengths[:, None]
    x = torch.where(inside, -torch.inf, torch.nan).bfloat16()
    places = topk_ragged(x, k, lengths=lengths, offsets=int32([0, 100, 7]))
    assert places.tolist() == [[*range(k)], [*range(100, 105)] + [-1] * (k - 5), [-1] * k]


def test_lengths_and_batches_out_of_range_lead_nowhere():
    x, table = torch.arange(6.0, device=DEVICE).expand(3, 6), int32([[10, 11, 12, 13, 14]])
    lengths, batches = int32([99, 0, 6, 0, 6, 0])[::2], int32([0, 1, -1])
    places = topk_paged(x, 3, lengths=lengths, page_table=table, row_to_batch=batches)
    assert places.tolist() == [[13, 14, -1], [-1] * 3, [-1] * 3]


def test_rows_of_no_width_are_all_padding():
    x = torch.empty(1, 0, device=DEVICE)
    assert topk_ragged(x, 2, lengths=int32([3]), offsets=int32([5])).tolist() == [[-1, -1]]


def test_a_long_row_is_read_little_more_than_once():
    x = torch.randn(1, 32768)
    with sim.simulate() as records:
        topk(x, 512)
    # An eighth each for the maxima, the chosen groups and their numbers; and the winners.
    assert x.nbytes < sum(record.bytes_read for record in records) < 1.5 * x.nbytes


def test_groups_of_groups():
    x = torch.randn(1, 3000, device=DEVICE).mul(2).round()
    values, indices = x.new_empty(1, 5), int32([[0] * 5])
    with contextlib.nullcontext() if x.is_cuda else sim.simulate():
        topk_block.prepare(x, 5, (16, 8), chained=True)(x, None, values, indices)
    torch.testing.assert_close((values, indices), reference.topk(x, 5))


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements():
    x = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device="cuda")
    x[-1, -2:] = 1
    for k in (2, 4096):
        assert topk(x, k)[1][-1, -2:].tolist() == [2**17 - 2, 2**17 - 1]


X, ROWS = torch.zeros(2, 8), torch.zeros(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: topk(X, 9), ValueError, "k must be at most 8"),
        (lambda: topk(X, -1), ValueError, "k must be from 0"),
        (lambda: topk(X, 2.0), TypeError, "k must be an int"),
        (lambda: topk(X.double(), 2), TypeError, "x must be torch.float32"),
        (lambda: topk(X[0, 0], 1), ValueError, "at least 1 dimension"),
        (lambda: topk(X[0, :1].expand(2**31), 1), ValueError, "x must have at most"),
        (lambda: topk(X.clone().requires_grad_(), 2), ValueError, "no gradient"),
        (lambda: topk_ragged(X, 2, lengths=ROWS.long(), offsets=ROWS), TypeError, "lengths must"),
        (lambda: topk_ragged(X, 2, lengths=ROWS, offsets=ROWS[1:]), ValueError, r"offsets .*\(2,"),
        (lambda: topk_paged(X, 2, lengths=ROWS, page_table=ROWS[None]), ValueError, "2 rows"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

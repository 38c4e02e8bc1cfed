import math

import pytest
import torch

from tirx_kernels import sim
from tirx_kernels.attention import reference as dense
from tirx_kernels.msa import msa_attention, msa_schedule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH_KERNELS = pytest.mark.parametrize("tokens", [17, 1], ids=["prefill", "decode"])


def ids(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def call(tokens, blocks, keys=300, device=DEVICE):
    """One sequence, whose tokens all list the same `blocks`."""
    k, v = torch.randn(2, keys, 1, 128, device=device).bfloat16()
    return {
        "q": torch.randn(tokens, 2, 128, device=device).bfloat16(),
        "k": k,
        "v": v,
        "q2k": ids(blocks, device).expand(1, tokens, -1),
        "cu_seqlens_q": ids([0, tokens], device),
        "cu_seqlens_k": ids([0, keys], device),
    }


def assert_like_dense(results, arguments, rows):
    q, k, v = (arguments[name].double() for name in "qkv")
    o, lse = dense.attention(q, k[rows], v[rows], causal=True, return_lse=True)
    torch.testing.assert_close(results[0].double(), o, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(results[1].double(), lse.T, atol=1e-4, rtol=0)


def test_rows_go_block_by_block_and_hold_positions_within_a_sequence():
    q2k = ids([[[1, 0], [0, -1], [1, 7], [0, 1], [0, -1]]])  # the second sequence has no block 1
    row_ptr, q_indices = msa_schedule(q2k, ids([0, 3, 5]), ids([0, 200, 328]), 3)
    assert row_ptr.tolist() == [[0, 2, 4, 6]]
    assert q_indices.tolist() == [[0, 1, 0, 1, 0, 2, -1, -1, -1, -1]]


@BOTH_KERNELS
def test_a_repeated_id_counts_twice_and_a_stray_one_not_at_all(tokens):
    arguments = call(tokens, [2, 2**31 - 1, 0, -(2**31), 3, 0])
    rows = [*range(128), *range(128), *range(256, 300)]
    assert_like_dense(msa_attention(**arguments, return_lse=True), arguments, rows)


@BOTH_KERNELS
def test_an_empty_list_gives_zeros(tokens):
    o, *logs = msa_attention(**call(tokens, [-1]), return_lse=True, temperature=3.0)
    assert not o.any() and len(logs) == 2 and all((lse == -math.inf).all() for lse in logs)


@BOTH_KERNELS
def test_lengths_and_pages_are_clamped_to_the_cache(tokens):
    arguments = call(tokens, [0, 1, 2], keys=256)
    paged = {name: arguments[name].view(2, 1, 128, 128) for name in "kv"}
    paged |= {"cu_seqlens_k": None, "page_table": ids([[99, -5]]), "seqused_k": ids([10**6])}
    results = msa_attention(**arguments | paged, return_lse=True)
    assert_like_dense(results, arguments, [*range(128, 256), *range(128)])


@BOTH_KERNELS
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 1), (torch.bfloat16, 2.0**80), (torch.bfloat16, 2.0**-80), (torch.half, 1)],
)
def test_parts_that_cancel_keep_their_last_digits(tokens, dtype, size):
    """With equal scores, the blocks' means are 1 + ε / 4 and -1. `dtype` holds only the second."""
    arguments, epsilon = call(tokens, [0, 1], keys=256), torch.finfo(dtype).eps
    q, k, v = (torch.zeros_like(arguments[name], dtype=dtype) for name in "qkv")
    v[:32], v[32:128], v[128:] = (1 + epsilon) * size, size, -size
    o = msa_attention(**arguments | {"q": q, "k": k, "v": v}, causal=False)
    torch.testing.assert_close(o, torch.full_like(o, epsilon / 8 * size), atol=0, rtol=0.01)


def test_prefill_reads_a_block_once_for_each_item_of_its_readers(monkeypatch):
    monkeypatch.setattr("tirx_kernels.msa.prefill.ITEM_ROWS", 64)  # 32 tokens
    arguments = call(50, [1], keys=256, device="cpu")
    with sim.simulate() as records:
        results = msa_attention(**arguments, return_lse=True)
    assert_like_dense(results, arguments, range(128, 256))
    (prefill,) = (record for record in records if record.launch.name == "msa_prefill")
    needed = (2 * 2 * 128 + 50 * 2) * 128 * 2
    assert needed < prefill.bytes_read < 1.01 * needed


def test_tokens_cut_into_runs_give_the_same_result(monkeypatch):
    monkeypatch.setattr("tirx_kernels.msa.tilings.runs", lambda *_: 3)
    arguments = call(43, [0, 1], keys=256)
    assert_like_dense(msa_attention(**arguments, return_lse=True), arguments, range(256))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


CODES, PAGES = zeros(300, 1, 64, dtype=torch.uint8), zeros(2, 1, 128, 128)
SCALES = zeros(8, dtype=torch.float8_e4m3fn)
TABLE = zeros(1, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": zeros(1, 2, 64)}, ValueError, "head size must be 128"),
        ({"q": zeros(1, 17, 128)}, ValueError, "up to 16 heads for each of k's 1"),
        ({"k": zeros(300, 1, 128, dtype=torch.float16)}, TypeError, "k must be torch.bfloat16"),
        ({"k": PAGES}, ValueError, "with a page_table; got shape .* without one"),
        ({"k": PAGES[:, :, :16], "page_table": TABLE}, ValueError, r"shape \(2, 1, 128, 128\)"),
        ({"k": PAGES, "v": PAGES, "page_table": TABLE}, ValueError, "page_table and seqused_k"),
        ({"v": zeros(299, 1, 128)}, ValueError, "v must have shape"),
        ({"q2k": zeros(1, 2, 4, dtype=torch.int32)}, ValueError, r"q2k must have shape \(1, 1, 4"),
        ({"cu_seqlens_k": ids([0], "cpu")}, ValueError, r"cu_seqlens_k must have shape \(2,\)"),
        ({"k": CODES, "v": CODES}, ValueError, "k_scales must be given if k is nvfp4"),
        ({"k": CODES, "v": CODES, "k_scales": SCALES}, ValueError, r"k_scales .* shape \(3072,"),
        ({"v_factor": 2.0}, TypeError, "v_factor must be a torch.Tensor"),
        ({"temperature": 0, "return_lse": True}, ValueError, "temperature must be from"),
        ({"temperature": 2.0}, ValueError, "needs return_lse=True"),
        ({"q": zeros(1, 2, 128).requires_grad_()}, ValueError, "no gradient"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        msa_attention(**call(1, [0], device="cpu") | change)


@pytest.mark.parametrize(
    ("bounds", "rows", "error", "words"),
    [
        ([0, 1, 2], 1, ValueError, "cu_seqlens_k must have shape"),
        ([0, 1], -1, ValueError, "rows must be from 0"),
        ([0, 1], None, TypeError, "rows must be an int"),
    ],
)
def test_bad_input_to_the_schedule_is_named(bounds, rows, error, words):
    with pytest.raises(error, match=words):
        msa_schedule(ids([[[0]]]), ids([0, 1]), ids(bounds), rows)

import math

import pytest
import torch

from tirx_kernels import sim
from tirx_kernels.attention import reference as dense
from tirx_kernels.vsa import block_sparse_attention, block_sparse_attention_bwd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def operands(q_length=64, k_length=192, device=DEVICE):
    lengths = q_length, k_length, k_length
    return [torch.randn(length, 1, 128, device=device).bfloat16() for length in lengths]


def ids(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), atol=2e-2, rtol=2e-2)


def test_a_repeated_id_counts_twice_and_a_stray_one_not_at_all():
    q, k, v = leaves = [x.requires_grad_() for x in operands()]
    indices = ids([[[2, -1, 0, 3, 2, 2**31 - 1, -(2**31), 1]]])
    ours = block_sparse_attention(
        q, k, v, indices, counts=ids([[7]]), block_lens=ids([64, 64, 5]), return_lse=True
    )
    rows = [*range(64), *range(128, 133), *range(128, 133)]
    truths = dense.attention(q.double(), k.double()[rows], v.double()[rows], return_lse=True)
    upstream = [torch.randn_like(x) for x in ours]  # of LSE too
    gradients = (torch.autograd.grad(results, leaves, upstream) for results in (ours, truths))
    for got, truth in [*zip(ours, truths, strict=True), *zip(*gradients, strict=True)]:
        assert_close(got, truth)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("scale", [0.1, -0.1])  # only the portable kernel takes the second
def test_spare_keys_are_ignored_in_the_first_block_and_in_a_short_last_one(block, scale):
    q, k, v = operands(block, 2 * block + 20)
    rows = [*range(9), *range(block, block + 30), *range(2 * block, 2 * block + 7)]
    truth = dense.attention(q.double(), k.double()[rows], v.double()[rows], scale=scale)
    spare = sorted(set(range(len(k))) - set(rows))
    k[spare] = v[spare] = math.nan
    options = {"block": block, "block_lens": ids([9, 30, 7]), "scale": scale}
    assert_close(block_sparse_attention(q, k, v, ids([[[2, 0, 1]]]), **options), truth)


@pytest.mark.parametrize(
    ("arch", "change", "kernel"),
    [
        ("sm_90a", lambda k: k, "block_sparse_hopper"),
        ("sm_80", lambda k: k, "block_sparse_forward"),
        ("sm_90a", lambda k: k[:63], "block_sparse_forward"),
        ("sm_90a", lambda k: k[:1].expand_as(k), "block_sparse_forward"),
    ],
    ids=["hopper", "ampere", "less than a block", "a stride of 0"],
)
def test_what_tma_cannot_address_takes_the_portable_kernel(arch, change, kernel):
    q, k, _ = operands(device="cpu")
    k = change(k)
    with sim.simulate(arch) as records:
        o = block_sparse_attention(q, k, k, ids([[[0]]], "cpu"))
    assert records[-1].launch.name == kernel
    assert_close(o, dense.attention(q.double(), k[:64].double(), k[:64].double()))


def test_asking_for_determinism_avoids_atomics():
    q, k, v = operands(128, 128, device="cpu")
    arguments = q, q, k, v, q, torch.zeros(1, 128), ids([[[0]]], "cpu")
    for deterministic, last in ((False, "attention_round_dq"), (True, "block_sparse_dq")):
        torch.use_deterministic_algorithms(deterministic)
        try:
            with sim.simulate("sm_90a") as records:
                block_sparse_attention_bwd(*arguments, block=128)
        finally:
            torch.use_deterministic_algorithms(False)
        assert records[-1].launch.name == last


def test_an_empty_list_gives_zeros_and_no_gradient():
    q, k, v = operands(128, 64)
    lists = {"indices": ids([[[-1], [0]]]), "counts": ids([[1, 0]])}
    o, lse = block_sparse_attention(q, k, v, **lists, return_lse=True)
    assert not o.any() and (lse == -math.inf).all()
    gradients = block_sparse_attention_bwd(torch.full_like(o, math.nan), q, k, v, o, lse, **lists)
    assert not any(x.any() for x in gradients)


def test_only_the_listed_blocks_are_read_and_multiplied():
    q, k, v = operands(64, 4096, "cpu")
    with sim.simulate() as records:
        block_sparse_attention(q, k, v, ids([[[40, -1, 3]]], "cpu"))
    needed, of_lists = (64 + 2 * 2 * 64) * 128 * 2, 2048  # every thread reads the list's ends
    assert needed <= sum(record.bytes_read for record in records) < needed + of_lists
    assert sum(record.matrix_flops for record in records) == 4 * 64 * 128 * 128


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": zeros(1, 64, 1, 128)}, ValueError, "q must have 3 dimensions"),
        ({"q": zeros(64, 1, 256)}, ValueError, "head size must be a multiple of 8 up to 128"),
        ({"k": zeros(192, 2, 128)}, ValueError, "k must have the heads and head size of q"),
        ({"v": zeros(64, 1, 128)}, ValueError, "v must have shape"),
        ({"v": zeros(192, 1, 128, dtype=torch.float16)}, TypeError, "v must be torch.bfloat16"),
        ({"block": 32}, ValueError, "block must be 64 or 128, got 32"),
        ({"indices": zeros(1, 1, 2, dtype=torch.int64)}, TypeError, "indices must be torch.int32"),
        ({"indices": zeros(1, 3, 2, dtype=torch.int32)}, ValueError, "each block of 64 queries"),
        (
            {"counts": zeros(1, 2, dtype=torch.int32)},
            ValueError,
            r"counts must have shape \(1, 1\)",
        ),
        (
            {"block_lens": zeros(1, dtype=torch.int32)},
            ValueError,
            r"block_lens must have shape \(3,",
        ),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
    ],
)
def test_bad_input_is_named(change, error, words):
    call = dict(zip("qkv", operands(device="cpu"), strict=True), indices=ids([[[0]]], "cpu"))
    with pytest.raises(error, match=words):
        block_sparse_attention(**call | change)

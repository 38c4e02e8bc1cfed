import math

import pytest
import torch

from tirx_kernels.mla import (
    dense_mla_decode,
    mla_dsv4,
    sparse_mla_bwd,
    sparse_mla_decode,
    sparse_mla_prefill,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3 = torch.float8_e4m3fn


def bf16(*shape):
    return torch.randn(*shape, device=DEVICE).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def numbered(rows, width):
    """Every feature of row i is i. With q = 0, O is the mean of the numbers that were picked."""
    return torch.arange(rows, device=DEVICE).bfloat16()[:, None].repeat(1, width)


def octets(x):
    return x.view(torch.uint8).flatten()


def test_a_repeated_index_counts_twice_and_a_stray_one_not_at_all():
    indices = ints([[[1, 7, 7, -1, 8]], [[-1, 8, -9, 2**31 - 1, -1]]])
    o, peaks, lse = sparse_mla_prefill(0 * bf16(2, 1, 576), numbered(8, 576)[:, None], indices)
    assert (o[0] == 5).all() and (o[1] == 0).all()
    assert peaks.flatten().tolist() == [0, -math.inf]
    assert lse.flatten().tolist() == pytest.approx([math.log(3), math.inf])


def test_a_sink_takes_its_share_of_o_and_stays_out_of_lse():
    sinks = torch.tensor([math.log(2), -math.inf, math.inf], device=DEVICE)
    q, kv = 0 * bf16(1, 3, 512), numbered(8, 512)[:, None]
    o, _, lse = sparse_mla_prefill(q, kv, ints([[[2, 6]]]), sinks=sinks)
    assert o[0, :, 0].tolist() == [2, 4, 0]
    assert lse[0].tolist() == pytest.approx([math.log(2)] * 3)


def test_autograd_agrees_with_attention_written_out():
    ours = [x.requires_grad_() for x in (bf16(2, 3, 576), bf16(9, 1, 576), bf16(3).float())]
    indices, do = ints([[[1, 4, 4, 8]], [[0, 4, 2, 3]]]), bf16(2, 3, 512)
    o, peaks, lse = sparse_mla_prefill(*ours[:2], indices, sinks=ours[2])
    assert not peaks.requires_grad and not lse.requires_grad
    q, kv, sinks = exact = [x.detach().double().requires_grad_() for x in ours]
    rows = kv[indices[:, 0], 0]
    scores = torch.cat([q @ rows.mT / 24, sinks.expand(2, 3)[..., None]], 2)
    truth = scores.softmax(2)[..., :-1] @ rows[..., :512]
    gradients = torch.autograd.grad(o, ours, do), torch.autograd.grad(truth, exact, do.double())
    for got, wanted in zip(*gradients, strict=True):
        assert (got - wanted).norm() < 0.01 * wanted.norm()


def test_the_backward_refuses_to_promise_the_same_bits():
    q, o = bf16(1, 1, 512), bf16(1, 1, 512)
    torch._C._set_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="no deterministic form"):
            sparse_mla_bwd(o, q, q, ints([[[0]]]), o, q[..., 0].float())
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_v32_token_is_codes_then_scales_then_rope():
    codes, rope, scales = bf16(512).to(E4M3), bf16(64), torch.tensor([1, 2, 0.5, 4], device=DEVICE)
    cache = torch.full((2, 2, 1, 656), 255, dtype=torch.uint8, device=DEVICE)
    cache[1, 0, 0] = torch.cat([octets(codes), octets(scales), octets(rope)])
    q, row = bf16(1, 1, 1, 576), torch.cat([codes.float() * scales.repeat_interleave(128), rope])
    o, lse = sparse_mla_decode(q, cache.view(E4M3), ints([[[2]]]))
    assert torch.equal(o.flatten().float(), row[:512])
    assert lse.item() == pytest.approx((q.flatten().float() @ row).item() / 24, abs=1e-4)


def test_a_v4_page_is_its_rows_and_then_their_scales():
    codes, last = bf16(448).to(E4M3), bf16(64)
    page = torch.full((3 * 584,), 255, dtype=torch.uint8, device=DEVICE)
    page[576:1152] = torch.cat([octets(codes), octets(last)])
    page[3 * 576 + 8 : 3 * 576 + 15] = torch.arange(124, 131)
    o, _ = sparse_mla_decode(bf16(1, 1, 1, 512), page.view(1, 3, 1, 584), ints([[[1]]]))
    scales = 2.0 ** torch.arange(-3, 4, device=DEVICE).repeat_interleave(64)
    assert torch.equal(o.flatten().float(), torch.cat([codes.float() * scales, last]))


def test_dense_decoding_lines_the_last_token_up_with_the_last_key():
    q, cache = 0 * bf16(1, 2, 1, 512), numbered(8, 512).view(4, 2, 1, 512)
    o, lse = dense_mla_decode(q, cache, ints([[3, 99, 1]]), ints([5]))  # rows 6, 7, none, none, 2
    assert o[0, :, 0, 0].tolist() == [6.5, 5]
    assert lse[0, 0].tolist() == pytest.approx([math.log(2), math.log(3)])


def test_dsv4_turns_to_the_compressed_pool_at_column_128():
    indices = ints([[-1] * 127 + [2, 2, 3]] * 2)
    q, pool = 0 * bf16(2, 1, 512), numbered(4, 512)
    o = mla_dsv4(q, pool, indices, ints([128, 129]), compressed_pool=10 * pool, bmm2=2)
    assert o[:, 0, 0].tolist() == [4, 22]


Q, KV, PICKS = bf16(2, 4, 576), bf16(9, 1, 576), ints([[[0]], [[1]]])
NEW, POOL, LENS = Q[:, None], bf16(9, 512), ints([1, 1])
PACKED = torch.zeros(3, 2, 1, 657, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sparse_mla_prefill(Q[..., :128], KV, PICKS), ValueError, "512 or 576"),
        (lambda: sparse_mla_prefill(Q, KV.half(), PICKS), TypeError, "kv must be torch.bfloat16"),
        (lambda: sparse_mla_prefill(Q, KV, PICKS.long()), TypeError, "indices must be torch.int32"),
        (lambda: sparse_mla_prefill(Q, KV, PICKS[:1]), ValueError, r"\[2, 1, topk\], got \(1,"),
        (lambda: sparse_mla_prefill(Q, KV, PICKS, scale=math.nan), ValueError, "scale must be fin"),
        (lambda: sparse_mla_prefill(Q, KV, PICKS, topk_length=LENS[:1]), ValueError, "topk_length"),
        (lambda: sparse_mla_bwd(Q, Q, KV, PICKS, Q, Q), ValueError, r"do must have shape \(2, 4"),
        (lambda: sparse_mla_decode(NEW, PACKED, PICKS), ValueError, "page size, 1, 656"),
        (lambda: sparse_mla_decode(NEW, PACKED[..., 1:], PICKS), ValueError, "must be contiguous"),
        (lambda: sparse_mla_decode(NEW.half(), PACKED, PICKS), TypeError, "when cache is FP8"),
        (lambda: sparse_mla_decode(NEW, KV[None], PICKS, extra_indices=PICKS), ValueError, "both"),
        (lambda: dense_mla_decode(NEW, KV[None], PICKS, LENS), ValueError, "page_table must have"),
        (lambda: mla_dsv4(Q[..., :512], POOL, PICKS[:, 0], LENS), ValueError, "128 columns"),
        (lambda: mla_dsv4(Q[..., :512], POOL.to(E4M3), PICKS, LENS), TypeError, "window_pool"),
        (
            lambda: sparse_mla_decode(NEW.clone().requires_grad_(), KV[None], PICKS),
            ValueError, "no gradient",
        ),
    ],
)  # fmt: skip
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()

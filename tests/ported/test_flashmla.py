import pytest
import torch

from tirx_kernels.ported import flashmla

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = 0.03


def bf16(*shape):
    return torch.randn(*shape, device=DEVICE).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def check(out, lse, q, rows, sink=None):
    """Of one token's heads. Returns the scores."""
    scores = SCALE * q.double() @ rows.double().T
    logs = scores.logsumexp(1)
    kept = 1 if sink is None else torch.sigmoid(logs - sink)[:, None]
    truth = kept * scores.softmax(1) @ rows[:, :512].double()
    torch.testing.assert_close(out.double(), truth, atol=0.02, rtol=0.01)
    torch.testing.assert_close(lse.double(), logs, atol=1e-4, rtol=0)
    return scores


def test_sparse_prefill_returns_out_max_logits_and_lse():
    q, kv, sink = bf16(1, 2, 576), bf16(9, 1, 576), bf16(2).float()
    out, peaks, lse = flashmla.flash_mla_sparse_fwd(
        q, kv, ints([[[4, -1, 8, 2]]]), SCALE, 512, sink, ints([3])
    )
    scores = check(out[0], lse[0], q[0], kv[[4, 8], 0], sink)
    torch.testing.assert_close(peaks[0].double(), scores.amax(1), atol=1e-4, rtol=0)


def test_sparse_decoding_joins_two_fp8_caches():
    def cache(pages, size):
        codes, last = bf16(pages, size, 448).to(torch.float8_e4m3fn), bf16(pages, size, 64)
        rows = torch.cat([codes.view(torch.uint8), last.view(torch.uint8)], 2).flatten(1)
        packed = torch.cat([rows, rows.new_full((pages, 8 * size), 127)], 1)
        return packed.view(pages, size, 1, 584), torch.cat([codes.float(), last], 2).flatten(0, 1)

    q, sink, (near, near_rows), (far, far_rows) = (
        bf16(1, 1, 2, 512),
        bf16(2),
        cache(2, 4),
        cache(3, 2),
    )
    out, lse = flashmla.flash_mla_with_kvcache(
        q, near, None, None, 512, *flashmla.get_mla_metadata(), SCALE, False, True,
        ints([[[6, 1]]]), sink, far, ints([[[5, 0, 3]]]), ints([1]), ints([2]),
    )  # fmt: skip
    check(out[0, 0], lse[0, :, 0], q[0, 0], torch.cat([near_rows[[6]], far_rows[[5, 0]]]), sink)


@pytest.mark.parametrize("causal", [False, True])
def test_without_indices_decoding_is_dense(causal):
    q, cache, lengths = bf16(1, 2, 3, 576), bf16(3, 4, 1, 576), ints([6])
    plan, splits = flashmla.get_mla_metadata(lengths, 6, 1)
    out, lse = flashmla.flash_mla_with_kvcache(
        q, cache, ints([[2, 0]]), lengths, 512, plan, splits, softmax_scale=SCALE, causal=causal
    )
    rows = cache[[2, 0]].view(8, 576)
    check(out[0, 0], lse[0, :, 0], q[0, 0], rows[: 6 - causal])
    check(out[0, 1], lse[0, :, 1], q[0, 1], rows[:6])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"head_dim_v": 256}, ValueError, "head_dim_v must be 512"),
        ({"is_fp8_kvcache": True}, TypeError, "is_fp8_kvcache=True"),
        ({"indices": ints([[[0]]]), "causal": True}, ValueError, "causal must be False"),
        ({"topk_length": ints([1])}, ValueError, "need indices"),
        ({}, ValueError, "block_table and cache_seqlens"),
    ],
)
def test_options_that_do_not_go_together_raise(options, error, words):
    q, options = bf16(1, 1, 1, 576), {"head_dim_v": 512, "tile_scheduler_metadata": None} | options
    with pytest.raises(error, match=words):
        flashmla.flash_mla_with_kvcache(q, q, None, None, **options)

import math

import pytest
import torch

from tirx_kernels.mla import csa_compress, mqa_logits, mqa_logits_paged

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3 = torch.float8_e4m3fn


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, device=DEVICE).to(dtype)


def flat(values):
    """Rows of 128 equal features."""
    return tensor(values, torch.float32)[..., None].repeat_interleave(128, -1).to(E4M3)


Q, K = flat([[1, -2]]), flat([1, -1, 2, 3])
SCALES, WEIGHTS = tensor([1, 1, -0.5, 1], torch.float32), tensor([[3, 5]], torch.float32) / 128
SPAN = tensor([1]), tensor([3])
PAGE = torch.cat([K.view(torch.uint8).flatten(), SCALES.view(torch.uint8)]).view(1, 4, 1, 132)


def test_only_heads_that_agree_with_a_key_count_and_the_scale_comes_last():
    assert mqa_logits(Q, K, SCALES, WEIGHTS, *SPAN).tolist() == [[-math.inf, 10, -3, -math.inf]]


def test_without_cleaning_the_span_is_the_same():
    assert mqa_logits(Q, K, SCALES, WEIGHTS, *SPAN, clean_logits=False)[0, 1:3].tolist() == [10, -3]


def test_keys_of_a_stray_page_or_past_the_table_are_never_chosen():
    out = mqa_logits_paged(Q[None], PAGE, WEIGHTS, tensor([[99]]), tensor([[-1, 0, 1]]), 14)
    assert out.tolist() == [[-math.inf] * 4 + [3, 10, -3, 9] + [-math.inf] * 6]


def test_blocks_start_anew_in_each_sequence_and_overlap_within_it():
    tokens = torch.arange(13, device=DEVICE).bfloat16()
    kv, ape = torch.stack([tokens, 2 * tokens], 1), torch.zeros(4, 2, device=DEVICE)
    assert csa_compress(kv, 0 * kv, ape, tensor([0, 5, 13])).tolist() == [[3], [13], [13.75]]
    assert csa_compress(kv, 0 * kv, ape, tensor([0, 6, 13])).tolist() == [[3], [15], [0]]


def test_wrong_bounds_stay_inside_the_tensors():
    kv, ape = torch.ones(8, 2, device=DEVICE).bfloat16(), torch.zeros(4, 2, device=DEVICE)
    bounds = tensor([-7, 5, -(2**31), 2**31 - 1, 3])
    assert csa_compress(kv, kv, ape, bounds).tolist() == [[1], [1]]


KV, APE, CU = (
    torch.ones(8, 3, device=DEVICE).half(),
    torch.ones(4, 3, device=DEVICE),
    tensor([0, 8]),
)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mqa_logits(Q.bfloat16(), K, SCALES, WEIGHTS, *SPAN), TypeError, "q must be"),
        (lambda: mqa_logits(Q[..., :64], K, SCALES, WEIGHTS, *SPAN), ValueError, "of 128 bytes"),
        (lambda: mqa_logits(Q, K, SCALES[:2], WEIGHTS, *SPAN), ValueError, r"k_scales .* \[4\]"),
        (lambda: mqa_logits(Q, K, SCALES, WEIGHTS, *SPAN, q_scales=Q), ValueError, "into weights"),
        (lambda: mqa_logits(Q, K, SCALES, WEIGHTS, *SPAN, max_keys=-1), ValueError, "max_keys"),
        (lambda: mqa_logits_paged(Q[None], PAGE[..., 4:], WEIGHTS, *SPAN, 4), ValueError, "1, 132"),
        (lambda: csa_compress(KV, KV, APE, CU), ValueError, "width must be even"),
        (lambda: csa_compress(KV, KV[:4], APE, CU), ValueError, "score must have shape"),
        (lambda: csa_compress(KV, KV, APE[:0], CU), ValueError, "r from 1 to 128"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()

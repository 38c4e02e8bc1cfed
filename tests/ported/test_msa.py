import pytest
import torch

from tirx_kernels.attention import reference as dense
from tirx_kernels.msa import reference
from tirx_kernels.ported import msa
from tirx_kernels.quant import reference as quant

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ids(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(results, truths):
    for got, truth in zip(results, truths, strict=True):
        torch.testing.assert_close(got.double(), truth, atol=1e-2, rtol=1e-2)


Q2K = ids([[[1, 0], [0, -1], [0, -1], [1, -1]]])
BOUNDS = {"cu_seqlens_q": ids([0, 2, 3, 4]), "cu_seqlens_k": ids([0, 130, 140, 300])}
LONGEST = {"max_seqlen_q": 2, "max_seqlen_k": 160}


@pytest.fixture(scope="module")
def built():
    return msa.build_k2q_csr(Q2K, *BOUNDS.values(), 128, total_k=300, return_schedule=True)


def test_build_k2q_csr_counts_its_own_rows(built):
    assert built[0].tolist() == [[0, 2, 3, 3, 4, 5]]
    assert built[1].tolist() == [[0, 1, 0, 0, 0, -1, -1, -1]]


def test_sparse_atten_func_follows_the_csr_lists(built):
    q, (k, v), out = draw(4, 2, 128), draw(2, 300, 1, 128), draw(4, 2, 128)
    results = msa.sparse_atten_func(
        q, k, v, *built[:2], 2, **BOUNDS, **LONGEST, return_softmax_lse=True,
        return_temperature_lse=True, lse_temperature_scale=0.5, out=out, usable_SM_count=8,
    )  # fmt: skip
    wide = q.double(), k.double(), v.double()
    options = {"causal": False, "return_lse": True, "temperature": 0.5}
    assert results[0] is out
    assert_close(results, reference.msa_attention(*wide, Q2K, **BOUNDS, **options))


def test_sparse_atten_nvfp4_kv_func_multiplies_by_the_global_scales(built):
    q, table, g = (
        draw(4, 2, 128),
        ids([[1, 0], [0, 0], [0, 1]]),
        torch.tensor([50.0], device=DEVICE),
    )
    pairs = [quant.quant_nvfp4(draw(256, 128), g, layout="128x4") for _ in "kv"]
    o = msa.sparse_atten_nvfp4_kv_func(
        q, *(codes.view(2, 1, 128, 64) for codes, _ in pairs),
        *(scales.view(torch.uint8).view(256, 8) for _, scales in pairs), 1 / g, 1 / g,
        *built[:2], 2, **BOUNDS, **LONGEST, causal=True, page_table=table, schedule=built[2],
    )  # fmt: skip
    k, v = (quant.dequant_nvfp4(*x, g, dtype=torch.float64).view(2, 1, 128, 128) for x in pairs)
    paging = {"page_table": table, "seqused_k": ids([130, 10, 160])}
    assert_close([o], [reference.msa_attention(q.double(), k, v, Q2K, **BOUNDS, **paging)])


@pytest.mark.parametrize("block", [None, 1])
def test_sparse_decode_atten_func_is_dense_without_indices(block):
    q, (k, v) = (draw(*s, dtype=torch.float8_e4m3fn) for s in [(2, 4, 128), (2, 2, 1, 128, 128)])
    o, lse = msa.sparse_decode_atten_func(
        q, k, v, None if block is None else ids([[[block]] * 2]), page_table=ids([[1, 0]]),
        seqused_k=ids([140]), seqlen_q=2, max_seqlen_k=140, return_softmax_lse=True,
    )  # fmt: skip
    k, v = (x.double().flip(0).view(256, 1, 128)[128 * (block or 0) : 140] for x in (k, v))
    assert_close((o, lse.T), dense.attention(q.double(), k, v, causal=True, return_lse=True))


@pytest.mark.parametrize(
    ("option", "error", "words"),
    [
        ({"blk_kv": 64}, ValueError, "blk_kv must be 128"),
        ({"output_scale": torch.ones(1)}, ValueError, "output_scale is not supported"),
        ({"window": 3}, TypeError, "unexpected keyword argument 'window'"),
        ({"return_temperature_lse": True}, ValueError, "needs return_softmax_lse"),
        ({"schedule": ()}, TypeError, "schedule must come from build_k2q_csr"),
    ],
)
def test_what_cannot_be_honoured_is_refused(built, option, error, words):
    q, k = draw(4, 2, 128), draw(300, 1, 128)
    with pytest.raises(error, match=words):
        msa.sparse_atten_func(q, k, k, *built[:2], 2, **BOUNDS, **LONGEST, **option)

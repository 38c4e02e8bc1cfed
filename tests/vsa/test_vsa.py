import pytest
import torch

from tirx_kernels.attention import reference as dense
from tirx_kernels.vsa import reference, vsa

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_an_edge_cube_has_its_tokens_first():
    rows, sizes = reference.cube_order((1, 2, 5), torch.device("cpu"))
    assert rows.tolist() == [0, 1, 2, 3, 64, 4, 5, 6, 7, 65]
    assert sizes.tolist() == [8, 2]


def test_a_cube_attends_to_the_cube_whose_mean_suits_its_own():
    q, k, v, gate = torch.randn(4, 10, 1, 128, device=DEVICE).bfloat16()
    left, right = [0, 1, 2, 3, 5, 6, 7, 8], [4, 9]
    q[left, :, 0] = k[right, :, 0] = q[right, :, 1] = k[left, :, 1] = 8
    o = vsa(q, k, v, (1, 2, 5), 1, gate=gate).double()
    q, k, v = q.double(), k.double(), v.double()
    coarse = dense.attention(*(torch.stack([x[left].mean(0), x[right].mean(0)]) for x in (q, k, v)))
    for cube, (own, other) in enumerate([(left, right), (right, left)]):
        expected = dense.attention(q[own], k[other], v[other]) + gate[own] * coarse[cube]
        torch.testing.assert_close(o[own], expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"grid": (2, 5)}, TypeError, "grid must be three integers"),
        ({"grid": (1, 3, 5)}, ValueError, "product is q's 10 tokens"),
        ({"grid": (1, -2, -5)}, ValueError, "grid must be sizes"),
        ({"topk": 0.5}, TypeError, "topk must be an int"),
        ({"topk": -1}, ValueError, "topk must not be negative"),
        ({"gate": torch.ones(10, 1, 1).bfloat16()}, ValueError, "gate must have shape"),
        ({"q": torch.ones(10, 1, 128).bfloat16().requires_grad_()}, ValueError, "no gradient"),
    ],
)
def test_bad_input_is_named(change, error, words):
    x = torch.zeros(10, 1, 128).bfloat16()
    with pytest.raises(error, match=words):
        vsa(**{"q": x, "k": x, "v": x, "grid": (1, 2, 5), "topk": 1} | change)

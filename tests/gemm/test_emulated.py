import pytest
import torch

from tirx_kernels import sim
from tirx_kernels.gemm import gemm_emulated

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ACCURATE = ["bf16x6", "tf32x3"]


def error(c, a, b):
    truth = a.double() @ b.double()
    return float((c - truth).norm() / truth.norm())


@pytest.mark.parametrize(("method", "bits"), [("bf16x6", 24), ("tf32x3", 22), ("bf16x3", 16)])
def test_parts_add_up_to_their_number_even_the_largest(method, bits):
    a = torch.randn(16, 16, device=DEVICE) * torch.logspace(-25, 35, 16, device=DEVICE)
    a[0, 0], a[1, 1] = torch.finfo(a.dtype).max, torch.finfo(a.dtype).min
    half = torch.eye(16, device=DEVICE) / 2
    for product in (gemm_emulated(a, half, method=method), gemm_emulated(half, a, method=method)):
        torch.testing.assert_close(product, a / 2, rtol=2.0**-bits, atol=0)


@pytest.mark.parametrize(("method", "products"), [("bf16x6", 6), ("tf32x3", 3), ("bf16x3", 3)])
def test_tensor_cores_do_as_many_products_as_the_name_says(method, products):
    a, b = torch.randn(2, 128, 128)
    with sim.simulate(sms=1) as records:
        c = gemm_emulated(a, b, method=method)
    assert records[-1].matrix_flops == products * 2 * 128**3
    assert (error(c, a, b) < 5e-7) == (method in ACCURATE)


@pytest.mark.parametrize("method", ACCURATE)
def test_what_is_not_finite_spoils_its_row_alone(method):
    a, b = torch.randn(2, 4, 4, device=DEVICE)
    a[0, 1], a.view(torch.int32)[2, 3] = torch.inf, 0x7FFFFFFF
    finite = gemm_emulated(a, b, method=method).isfinite()
    assert finite.sum(1).tolist() == [0, 4, 0, 4]


def test_out_may_be_a_transposed_operand():
    a, b = torch.randn(2, 70, 70, device=DEVICE)
    before = a.clone()
    assert error(gemm_emulated(a, b, out=a.T), before, b) < 5e-7


@pytest.mark.gpu
@pytest.mark.parametrize("method", ACCURATE)
@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["normal", "positive"])
@pytest.mark.parametrize(("size", "depth"), [(4096, 4096), (2048, 32768), (256, 131072)])
def test_error_is_within_twice_that_of_cublas(size, depth, draw, method):
    """Truncation in the tensor cores' sums would show where K is long and nothing cancels."""
    assert torch.get_float32_matmul_precision() == "highest"
    a, b = draw(size, depth, device="cuda"), draw(depth, size, device="cuda")
    assert error(gemm_emulated(a, b, method=method), a, b) <= 2 * error(a @ b, a, b)


A = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: gemm_emulated(A, A, method="bf16x9"), ValueError, "method must be 'bf16x6' or"),
        (lambda: gemm_emulated(A.bfloat16(), A), TypeError, "a must be torch.float32"),
        (lambda: gemm_emulated(A, A[1:]), ValueError, "b must have 4 rows"),
        (lambda: gemm_emulated(A, A, out=A[1:]), ValueError, r"out must have shape \(4, 4\)"),
        (lambda: gemm_emulated(A.clone().requires_grad_(), A), ValueError, "no gradient"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()

"""The parts of the contract that the battery's cases do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tirx_kernels import sim, toolchain
from tirx_kernels.bench_suite import battery
from tirx_kernels.norm import act_and_mul, cases, layernorm, reference, rmsnorm, softmax

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BF16 = torch.bfloat16
close = torch.testing.assert_close

# Each operator as one of x and a weight [width], beside PyTorch's own.
PAIRS = {
    "rmsnorm": (rmsnorm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "layernorm": (
        lambda x, w, **out: layernorm(x, w, w, **out),
        lambda x, w: F.layer_norm(x, w.shape, w, w, 1e-6),
    ),
    "act_and_mul": (lambda x, w, **out: act_and_mul(x, up=x, **out), lambda x, w: F.silu(x) * x),
    "softmax": (lambda x, w, **out: softmax(x, **out), lambda x, w: x.softmax(-1)),
}
each_operator = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)


@settings(max_examples=8)
@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.integers(32, 300),
    st.sampled_from(["dense", "sliced", "misaligned", "reversed"]),
    st.sampled_from(list(cases.DTYPES)),
    st.sampled_from(
        [
            (cases.RMSNORM, cases.rms),
            (cases.LAYERNORM, cases.layer),
            (cases.ACT_AND_MUL, lambda *shape, **more: cases.gated("silu", *shape, **more)),
            (cases.SOFTMAX, cases.soft),
        ]
    ),
)
def test_drawn_shapes_and_layouts(leading, width, lay, dtype, pair):
    operator, make = pair
    case = make(*leading, width, dtype=dtype, lay=lay, sms=1)
    assert battery.check(operator, case, toolchain.architecture("sm_86"), "cpu") <= 1


@each_operator
@pytest.mark.parametrize("shape", [(3, 40), (5, 1), (0, 40), (3, 0), (2, 0, 40)])
def test_values_and_gradients_agree_with_pytorch(ours, theirs, shape):
    x, w = torch.randn(shape, requires_grad=True), torch.randn(shape[-1], requires_grad=True)
    results = []
    for function, leaves in ((ours, (x, w)), (theirs, (x.double(), w.double()))):
        y = function(*leaves)
        dy = torch.linspace(-1, 1, shape[-1], dtype=y.dtype).expand(shape)  # rows at one address
        results.append([y.float(), *torch.autograd.grad(y, (x, w), dy, materialize_grads=True)])
    close(*results)


def test_a_gate_of_one_column_finds_its_up_by_the_stride():
    x = torch.randn(2, 5).T.requires_grad_()
    ours, theirs = act_and_mul(x), F.silu(x[:, :1]) * x[:, 1:]
    close(ours, theirs)
    close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_the_gelus_are_pytorchs_even_far_from_zero(activation, approximate):
    gate = torch.tensor([-1e4, -90, -3, -1, 0, 0.5, 2, 90, 1e4], requires_grad=True)
    ours = act_and_mul(gate, activation, up=torch.ones(9))
    theirs = F.gelu(gate, approximate=approximate)
    close(ours, theirs)
    close(torch.autograd.grad(ours.sum(), gate), torch.autograd.grad(theirs.sum(), gate))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [40, 40000])
def test_softmax_of_masked_huge_and_nan_rows(width, device):
    x = torch.randn(4, width, device=device)
    x[0] = -math.inf
    x[1, :-3] = -math.inf  # the first pieces of a wide row hold nothing else
    x[2] += torch.linspace(1e4, 1e4 + 50, width, device=device)  # each piece has a new maximum
    x[3, 5] = math.nan
    y = softmax(x.requires_grad_())
    dy = torch.randn_like(y)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert not y[0].any() and not dx[0].any() and not y[1, :-3].any() and not dx[1, :-3].any()
    close(y[1:3], x[1:3].softmax(-1), atol=1e-12, rtol=1e-5)
    close(dx[1:3], torch.autograd.grad(x.softmax(-1), x, dy)[0][1:3], atol=1e-6, rtol=1e-4)
    assert y[3].isnan().all()


@pytest.mark.parametrize("width", [1000, 16400])
def test_layernorm_survives_a_large_mean(width):
    x = torch.randn(1, width) + 3000
    close(layernorm(x), reference.layernorm(x.double()).float(), atol=2e-3, rtol=0)


def test_an_eps_of_zero_puts_no_nan_in_the_weights_gradient():
    x, w = torch.randn(3, 40), torch.randn(40, requires_grad=True)  # a tile has more rows than 3
    ours, theirs = rmsnorm(x, w, 0), reference.rmsnorm(x, w, 0)
    close(torch.autograd.grad(ours.sum(), w), torch.autograd.grad(theirs.sum(), w))


def test_a_bias_alone_gets_its_gradient():
    x, bias, dy = torch.randn(3, 40), torch.randn(40, requires_grad=True), torch.randn(3, 40)
    layernorm(x, None, bias).backward(dy)
    close(bias.grad, dy.sum(0))


@each_operator
@pytest.mark.parametrize("offset", [0, 1], ids=["in place", "a row further"])
def test_out_may_share_memory_with_x(ours, theirs, offset):
    memory, w = torch.randn(6, 1024), torch.randn(1024)
    x, out = memory[:5], memory[offset : offset + 5]
    expected = theirs(x, w)
    assert ours(x, w, out=out) is out
    close(out, expected)


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "in one tensor"])
def test_the_fused_add_writes_only_x_and_the_residual(shared):
    memory, w = torch.randn(5, 3, 40), torch.randn(40)
    x, residual = memory[:, 0], memory[:, 2] if shared else torch.randn(5, 40)
    expected, between = reference.rmsnorm(x, w, residual=residual), memory[:, 1].clone()
    returned = rmsnorm(x, w, residual=residual)
    assert returned[0] is x and returned[1] is residual
    close(returned, expected)
    assert torch.equal(memory[:, 1], between)


def test_the_dit_form_takes_out_and_modulation_by_token():
    x, residual, gate, scale, out = torch.randn(5, 2, 3, 40)
    named = {"residual": residual, "gate": gate, "scale": scale[0]}
    expected = reference.layernorm(x, **named)
    result = layernorm(x, **named, out=out)
    assert result[0] is out
    close(result, expected)


@each_operator
def test_strided_rows_are_read_where_they_lie(ours, theirs):
    x = torch.randn(2, 3, 6, 40)[:, :, :4].transpose(1, 2)
    with sim.simulate() as records:
        ours(x, torch.randn(40))
    (record,) = records
    assert next(iter(record.launch.tensors.values())).data_ptr() == x.data_ptr()
    assert record.bytes_written == x.numel() * x.itemsize


def test_one_binary_serves_all_row_counts_with_vectors_wide_offsets_and_no_atomics():
    weight, binaries = torch.empty(136, dtype=BF16, requires_grad=True), set()
    for tokens in (2, 16, 4113):
        x = torch.empty(3, tokens + 8, 136, dtype=BF16)[:, :tokens].requires_grad_()
        with toolchain.compiling("sm_90a") as kernels:
            rmsnorm(x, weight).backward(torch.empty(x.shape, dtype=BF16))
        binaries |= {kernel.ptx for kernel in kernels}
    assert len(binaries) == len(kernels) == 3
    assert not any(name.startswith(("atom", "red.")) for k in kernels for name in k.opcodes)
    assert all("i64" in line for line in kernels[0].source.splitlines() if "tt.addptr" in line)
    accesses = [name for name in kernels[0].opcodes if ".global" in name]
    assert accesses and all(".v4." in name for name in accesses)  # 136 is no multiple of 16


X, W = torch.ones(2, 3, 8, dtype=BF16), torch.ones(8, dtype=BF16)
LEARNT = W.clone().requires_grad_()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax([1.0]), TypeError, "x must be a torch.Tensor, got list"),
        (lambda: softmax(X[0, 0, 0]), ValueError, "x must have at least 1 dimension"),
        (lambda: softmax(X.double()), TypeError, "x must be .* got torch.float64"),
        (lambda: softmax(X, out=X[0]), ValueError, r"out must have shape \(2, 3, 8\)"),
        (lambda: softmax(X, out=X.float()), TypeError, "out must be torch.bfloat16"),
        (lambda: softmax(X, out=W.expand(2, 3, 8)), ValueError, "out must not overlap"),
        (lambda: softmax(LEARNT, out=W.clone()), ValueError, "no gradient"),
        (lambda: rmsnorm(X, None), TypeError, "weight must be a torch.Tensor"),
        (lambda: rmsnorm(X, W[:4]), ValueError, r"weight must have shape \(8,\)"),
        (lambda: rmsnorm(X, W.half()), TypeError, "weight must be .* got torch.float16"),
        (lambda: rmsnorm(X, W.to("meta")), ValueError, "weight must be on cpu"),
        (lambda: rmsnorm(X, W, -1.0), ValueError, "eps must be finite"),
        (lambda: rmsnorm(X, W, None), TypeError, "eps must be a float"),
        (lambda: rmsnorm(X, W, gemma="yes"), TypeError, "gemma must be True or False"),
        (lambda: rmsnorm(X, W, residual=X[0]), ValueError, "residual must have shape"),
        (lambda: rmsnorm(X, W, residual=X), ValueError, "residual must not be x's"),
        (lambda: rmsnorm(X, W, residual=W.expand(2, 3, 8)), ValueError, "residual must not over"),
        (lambda: rmsnorm(X, W, residual=X + 1, out=X + 1), ValueError, "out must be None"),
        (lambda: rmsnorm(X, LEARNT, residual=X + 1), ValueError, "no gradient"),
        (lambda: layernorm(X, W, X[0]), ValueError, "bias must have shape"),
        (lambda: layernorm(X, gate=X), ValueError, "gate needs a residual"),
        (lambda: layernorm(X, shift_bias=W), ValueError, "shift_bias needs a shift"),
        (lambda: layernorm(X, W, scale=X), ValueError, "weight must be None with a scale"),
        (lambda: layernorm(X, None, W, shift=X), ValueError, "bias must be None with a shift"),
        (lambda: layernorm(X, scale=X[:, 0]), ValueError, "scale must .* broadcast"),
        (lambda: layernorm(X, scale=X[None]), ValueError, "scale must .* broadcast"),
        (lambda: layernorm(X, scale=LEARNT), ValueError, "no gradient"),
        (lambda: act_and_mul(X, "relu"), ValueError, "activation must be one of .* 'relu'"),
        (lambda: act_and_mul(X[..., :7]), ValueError, "x must have an even width"),
        (lambda: act_and_mul(X, up=X[0]), ValueError, "up must have shape"),
        (lambda: act_and_mul(X, out=X + 1), ValueError, r"out must have shape \(2, 3, 4\)"),
    ],
)
def test_bad_input_is_refused_before_any_launch(call, error, message):
    with sim.simulate() as records, pytest.raises(error, match=message):
        call()
    assert not records


@pytest.mark.gpu
@pytest.mark.parametrize("strides", [(2**30 - 8, 1), (1, 2**22)], ids=["rows", "columns"])
def test_strides_that_fit_32_bits_but_whose_multiples_do_not(strides):
    memory = torch.empty(2**32, dtype=BF16, device="cuda")
    x = memory.as_strided((4, 1000), strides).copy_(torch.randn(4, 1000))
    close(softmax(x), x.float().softmax(-1).to(BF16), atol=0, rtol=2**-7)


@pytest.mark.gpu
@each_operator
def test_more_than_2_to_the_31_elements(ours, theirs):
    x = torch.randn(2**19 + 3, 4096, dtype=BF16, device="cuda", requires_grad=True)
    w = torch.randn(4096, device="cuda")
    y = ours(x, w)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    last = x.detach()[-5:].float().requires_grad_()
    expected = theirs(last, w)
    (expected_dx,) = torch.autograd.grad(expected, last, last.detach())
    close(y[-5:], expected.to(BF16))
    assert (dx[-5:] - expected_dx).norm() < 0.01 * expected_dx.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rmsnorm", "layernorm"])
def test_weight_gradients_have_the_same_bits_every_time(name):
    x = torch.randn(20000, 4096, dtype=BF16, device="cuda")
    w = torch.randn(4096, device="cuda", requires_grad=True)
    first, *others = (torch.autograd.grad(PAIRS[name][0](x, w), w, x)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("device", DEVICES)
def test_softmax_shared_among_programs_works_in_place_and_with_masked_pieces(device):
    x = torch.randn(3, 20000, device=device)
    x[1, :8192] = x[2] = -torch.inf
    expected = x.softmax(-1).nan_to_num(0)
    torch.testing.assert_close(softmax(x, out=x), expected, atol=0, rtol=1e-5)

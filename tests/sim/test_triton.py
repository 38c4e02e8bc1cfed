import linecache

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as lang
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from tirx_kernels import sim, toolchain


@triton.jit
def convert(x, y, SIZE: lang.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(y + index, tl.load(x + index).to(y.dtype.element_ty))


@triton.jit
def product(a, b, c, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def launch(kernel, *args, arch="sm_90a", grid=(1,)):
    with sim.simulate(arch) as records:
        kernel[grid](*args)
    return records[0]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_casts_round_to_nearest_even_and_fp8_saturates(name):
    x = torch.randn(4096) * 10 ** torch.linspace(-4, 5, 4096)
    x[:4] = torch.tensor([257.0, 259.0, 17.0, 19.0])  # ties
    y = torch.empty(4096, dtype=getattr(torch, name))
    launch(convert, x, y, 4096)
    kind = getattr(ml_dtypes, name)
    top = float(ml_dtypes.finfo(kind).max)
    assert np.array_equal(y.float(), x.numpy().clip(-top, top).astype(kind).astype(np.float32))


def test_integers_convert_to_bf16_by_value():
    y = torch.empty(4, dtype=torch.bfloat16)
    launch(convert, torch.tensor([0, 3, -7, 257]), y, 4)
    assert y.tolist() == [0, 3, -7, 256]


def test_bf16_arithmetic_and_reductions():
    @triton.jit
    def kernel(x, y, scale):
        values = tl.load(x + tl.arange(0, 1024))
        tl.store(y, (values * 2 + values).sum(0) * scale.to(tl.float32))
        tl.store(y + 1, tl.max(tl.maximum(values, float("nan"))))

    y = torch.empty(2)
    launch(kernel, torch.ones(1024, dtype=torch.bfloat16), y, 0.5)
    assert y.tolist() == [1536, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_products_are_exact_and_counted(dtype):
    a, b = torch.randn(2, 32, 32).to(dtype)
    record = launch(product, a, b, c := torch.empty(32, 32), None)
    torch.testing.assert_close(c, a.float() @ b.float())
    assert record.products == {sim.Product(str(dtype).removeprefix("torch."), "float32")}
    assert record.matrix_flops == 2 * 32**3
    assert (record.bytes_read, record.bytes_written) == (2 * a.nbytes, c.nbytes)


@pytest.mark.parametrize(
    ("precision", "arch", "expected"),
    [(None, "sm_80", 1.0), ("ieee", "sm_80", 1 + 2**-12), (None, "sm_75", 1 + 2**-12)],
)
def test_fp32_is_narrowed_to_tf32_where_the_compiler_would(precision, arch, expected):
    c = torch.empty(32, 32)
    launch(product, torch.eye(32) * (1 + 2**-12), torch.eye(32), c, precision, arch=arch)
    assert c[0, 0] == expected


@pytest.mark.parametrize(
    ("sizes", "words"),
    [((100, 128), r"load reaches x \+ 100"), ((128, 100), r"store reaches y \+ 100")],
)
def test_an_unmasked_access_names_the_tensor_and_the_line(sizes, words):
    x, y = (torch.zeros(200)[:size] for size in sizes)
    with pytest.raises(sim.OutOfBounds, match=rf"{words}.*test_triton.py:\d+"):
        launch(convert, x, y, 128)


@triton.jit
def copy_tile(x, y, stride, shift):
    rows, cols = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    tl.store(y + rows * 8 + cols, tl.load(x + shift + rows * stride + cols))


@pytest.mark.parametrize(
    ("shape", "stride", "shift", "words"),
    [
        ((7, 8), 8, 0, r"x \+ 56, but the last element of x \[7, 8\] is x \+ 55. Does its mask"),
        ((8, 8), 16, 0, r"rows lie 16 elements apart, but x has the strides \(8, 1\)"),
        ((8, 8), 8, 8, "Whole tiles fit this shape"),
        ((8, 8), 8, -3, r"x - 3, before the first element of x \[8, 8\]"),
    ],
)
def test_the_mask_is_blamed_only_where_a_tile_overhangs(shape, stride, shift, words):
    x = torch.zeros(48, 8)[16 : 16 + shape[0]]
    with pytest.raises(sim.OutOfBounds, match=words) as caught:
        launch(copy_tile, x, torch.zeros(8, 8), stride, shift)
    assert ("mask" in str(caught.value)) == (shape == (7, 8))


@triton.jit
def both(a, b):
    return a and b


@triton.jit
def logic(y, low, high, flag, absent, OFF: tl.constexpr):
    i = tl.arange(0, 8)
    inside = i >= low and i < high
    tl.store(y + i, 1, inside)
    tl.store(y + 8 + i, 1, i < low or i >= high or i == 3)
    tl.store(y + 16 + i, 1, not inside)
    tl.store(y + 24 + i, 1, both(i > low, flag) and not OFF)
    tl.store(y + 32 + i, min(i, high, 7 - i))
    tl.store(y + 40 + i, max(i, low) + min(OFF + 1, 5))
    if absent is not None and tl.load(absent) > 0:  # a constant decides: nothing is loaded
        tl.store(y, 0 < low < high)  # and this is never compiled
    if (absent is None or tl.load(absent) > 0) and not low > high:
        tl.store(y + 48 + i, OFF or 9)


@pytest.mark.filterwarnings("ignore:Logical operators", "ignore:builtin m")
def test_and_or_not_min_and_max_work_element_by_element_as_when_compiled():
    arguments = (y := torch.zeros(7, 8, dtype=torch.int32), 2, 5, True, None, 0)
    with toolchain.compiling("sm_80"):
        logic[(1,)](*arguments)
    launch(logic, *arguments)
    assert y.tolist() == [
        [0, 0, 1, 1, 1, 0, 0, 0],
        [1, 1, 0, 1, 0, 1, 1, 1],
        [1, 1, 0, 0, 0, 1, 1, 1],
        [0, 0, 0, 1, 1, 1, 1, 1],
        [0, 1, 2, 3, 3, 2, 1, 0],
        [3, 3, 3, 4, 5, 6, 7, 8],
        [9] * 8,
    ]


@triton.jit
def misuse(y, n, KIND: tl.constexpr):
    i = tl.arange(0, 8)
    if KIND == "parentheses":
        tl.store(y + i, 1, i < n & i > 0)
    elif KIND == "between":
        tl.store(y + i, 1, 0 < i < n)
    elif KIND == "integers":
        tl.store(y + i, 1, i and i < n)
    elif i < n:
        tl.store(y + i, 1)


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.parametrize(
    ("kind", "words", "source"),
    [
        ("parentheses", "Parentheses are missing.*computes `n & i` first", "i < n & i > 0"),
        ("between", r"write \(a < b\) & \(b < c\)", "0 < i < n"),
        ("integers", "`and` takes booleans, and this is int32", "i and i < n"),
        ("if", "a tile of 8.*tl.where", "elif i < n"),
    ],
)
def test_what_the_compiler_rejects_is_refused_at_its_line(kind, words, source):
    with pytest.raises(toolchain.CompileError), toolchain.compiling("sm_80"):
        misuse[(1,)](torch.zeros(4), 4, kind)
    with pytest.raises(sim.KernelError, match=words) as caught:
        launch(misuse, torch.zeros(4), 4, kind)
    path, line = caught.value.where.rsplit(":", 1)
    assert source in linecache.getline(path, int(line))


def test_atomics_are_checked_and_loops_take_runtime_bounds():
    @triton.jit
    def kernel(total, count, at):
        for _ in range(count):
            tl.atomic_add(total + at, 1.0)

    total = torch.zeros(1)
    assert launch(kernel, total, 3, 0, grid=(2, 2)).blocks == 4
    assert total.item() == 12
    with pytest.raises(sim.OutOfBounds, match="total"):
        launch(kernel, total, 1, 1)


def test_descriptors_clip_at_the_edge():
    @triton.jit
    def kernel(source, target):
        target.store([0, 0], source.load([0, 0]) + 1)

    x, y = torch.ones(5, 8, dtype=torch.bfloat16), torch.zeros(7, 8, dtype=torch.bfloat16)
    launch(kernel, *(TensorDescriptor.from_tensor(t, [16, 16]) for t in (x, y)))
    assert y[:, 0].tolist() == [2] * 5 + [1] * 2


def test_what_is_not_modelled_is_named():
    @triton.jit
    def kernel(x):
        tl.store(x, libdevice.tanh(tl.load(x)))

    with pytest.raises(sim.Unsupported, match=r"libdevice\.tanh"):
        launch(kernel, torch.ones(1))


def test_an_autotuner_takes_its_first_configuration_and_remembers_nothing():
    @triton.autotune([triton.Config({"VALUE": value}) for value in (3, 4)], key=[])
    @triton.jit
    def kernel(x, VALUE: tl.constexpr):
        tl.store(x, VALUE)

    launch(kernel, x := torch.zeros(1))
    assert x.item() == 3
    assert not kernel.cache and len(kernel.configs) == 2


def test_triton_is_left_as_it_was_found():
    before = dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))
    with pytest.raises(sim.OutOfBounds):
        launch(convert, torch.zeros(1), torch.zeros(1), 4)
    assert (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))) == before


def test_a_scalar_comparison_joins_a_mask():
    @triton.jit
    def first_program_writes(y):
        index = tl.arange(0, 4)
        tl.store(y + index, tl.program_id(0) + 1.0, (index < 3) & (tl.program_id(0) == 0))

    y = torch.zeros(3)
    launch(first_program_writes, y, grid=(2,))
    assert y.tolist() == [1, 1, 1]


THREE = tl.constexpr(3)


@triton.jit
def constant_first(y):
    i = tl.arange(0, 8)
    tl.store(y + i, THREE * i + (THREE - i) + (THREE << i) + tl.where(THREE < i, 1000, 0))  # noqa: SIM300


def test_a_global_constant_may_stand_left_of_a_tile():
    y, i = torch.empty(8, dtype=torch.int32), torch.arange(8)
    with sim.simulate():
        constant_first[(1,)](y)
    assert y.tolist() == (3 * i + (3 - i) + (3 << i) + 1000 * (i > 3)).tolist()


@triton.jit
def far_beyond(x, y):
    places = x + 500 + tl.arange(0, 4)[:, None] + tl.zeros((1, 2), tl.int32)
    tl.store(y, tl.sum(tl.load(places)))


def test_a_stray_load_is_blamed_on_its_own_tensor_though_another_lies_nearer():
    memory = torch.zeros(600)
    with sim.simulate(), pytest.raises(sim.OutOfBounds, match=r"reaches x \+ 500"):
        far_beyond[(1,)](memory[:8], memory[512:])


@pytest.mark.filterwarnings("error")
def test_the_maximum_of_nans_is_quiet():
    @triton.jit
    def largest(x, y):
        tl.store(y, tl.max(tl.load(x + tl.arange(0, 4))))

    y = torch.zeros(1)
    with sim.simulate():
        largest[(1,)](torch.full((4,), torch.nan), y)
    assert y.isnan()


THREE = tl.constexpr(3)


@triton.jit
def counter_and_constant(out):
    for i in range(8):
        bits = (i & THREE) + 10 * (i | THREE) + 100 * (i ^ THREE)
        tl.store(out + i, bits + 1000 * (i % THREE) + 10000 * ((i << THREE) + (9 * i >> THREE)))


def test_a_loops_counter_may_stand_left_of_a_constant():
    out = torch.empty(8, dtype=torch.int32)
    launch(counter_and_constant, out)
    i = torch.arange(8)
    bits = (i & 3) + 10 * (i | 3) + 100 * (i ^ 3)
    assert out.tolist() == (bits + 1000 * (i % 3) + 10000 * (8 * i + 9 * i // 8)).tolist()

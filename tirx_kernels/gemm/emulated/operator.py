"""`gemm_emulated`: its checks, its three launches, and its registration with PyTorch."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.dispatch import order_of
from tirx_kernels.gemm.emulated.methods import METHODS, PADDING, Method, fills, portable_tiling
from tirx_kernels.launch import ceil_div


def gemm_emulated(
    a: Tensor, b: Tensor, *, method: str = "bf16x6", out: Tensor | None = None
) -> Tensor:
    """Return `a @ b` for finite fp32 `a` [M, K] and `b` [K, N], computed on tensor cores.

    Each operand is split into bf16 or TF32 parts, whose products are summed. "bf16x6" and "tf32x3"
    are as accurate as fp32; "bf16x3" keeps about 16 bits and does half the work. Any strides work.
    The parts are temporaries of up to twice the operands' size. There is no gradient.
    """
    launch.check_tensor("a", a, 2, (torch.float32,))
    launch.check_tensor("b", b, 2, (torch.float32,))
    launch.check_matching("b", b, "a", a)
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"b must have {a.shape[1]} rows to follow a of shape {tuple(a.shape)}, "
            f"got shape {tuple(b.shape)}"
        )
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, got {method!r}")
    if out is None:
        product: Tensor = _gemm_emulated(a, b, method)
        return product
    launch.check_tensor("out", out, 2, (torch.float32,))
    launch.check_matching("out", out, "a", a)
    launch.check_writable("out", out, (a.shape[0], b.shape[1]))
    _gemm_emulated_out(a, b, method, out)
    return out


def _prepare_product(c: Tensor, depth: int, method: Method) -> launch.Launcher:
    (m, n), arch = c.shape, launch.supported_target("gemm_emulated", "a", c)
    # TMA writes aligned rows, and takes 32-bit coordinates.
    addressable = order_of(c) == "row" and max(m, n, depth) < 2**29
    if arch.capability == 90 and addressable and fills(method.hopper, m, n, arch):
        from tirx_kernels.gemm.emulated import hopper

        return hopper.prepare(c, method)
    from tirx_kernels.gemm.emulated import portable

    return portable.prepare(c, depth, method.parts, portable_tiling(m, n, method, arch))


@launch.prepared
def _multiply(a: Tensor, b: Tensor, c: Tensor, *, method: Method) -> launch.Launcher:
    """`c` may overlap the operands, which are split before it is written."""
    from tirx_kernels.gemm.emulated import split

    if c.numel() == 0 or a.shape[1] == 0:
        return lambda a, b, c: c.zero_()
    m, n, depth = (ceil_div(size, PADDING) * PADDING for size in (*c.shape, a.shape[1]))
    multiply_parts = _prepare_product(c, depth, method)
    split_a = split.prepare(a, method.parts, m, depth)
    split_b = split.prepare(b.T, method.parts, n, depth)

    def in_three_launches(a: Tensor, b: Tensor, c: Tensor) -> None:
        a_parts = a.new_empty((method.parts * m, depth), dtype=method.dtype)
        b_parts = b.new_empty((method.parts * n, depth), dtype=method.dtype)
        split_a(a, a_parts)
        split_b(b, b_parts)
        multiply_parts(a_parts, b_parts, c)

    return in_three_launches


def _allocate(a: Tensor, b: Tensor, method: str) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def _run_out(a: Tensor, b: Tensor, method: str, out: Tensor) -> None:
    _multiply(a, b, out, method=METHODS[method])


def _run(a: Tensor, b: Tensor, method: str) -> Tensor:
    c = _allocate(a, b, method)
    _run_out(a, b, method, c)
    return c


_gemm_emulated = launch.register(
    "gemm_emulated(Tensor a, Tensor b, str method) -> Tensor", _run, _allocate
)
_gemm_emulated_out = launch.register(
    "gemm_emulated_out(Tensor a, Tensor b, str method, Tensor(a!) out) -> ()",
    _run_out,
    lambda a, b, method, out: None,
)

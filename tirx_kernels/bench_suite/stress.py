"""What `test --stress` adds to the battery: odd and vast layouts, repeats, streams and threads."""

import contextvars
import functools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tirx_kernels.bench_suite import battery
from tirx_kernels.bench_suite.battery import Expected, Failure, Inputs
from tirx_kernels.bench_suite.guards import Guarded, same_bits
from tirx_kernels.bench_suite.spec import Case, Operator, random_draw
from tirx_kernels.sim.errors import KernelError
from tirx_kernels.sim.records import sparse_zeros
from tirx_kernels.toolchain import Architecture

REPEATS = 1000
REACH = 2**33  # elements that a stretched tensor spans when simulated: about the most a card holds
GPU_GIGABYTES = 18  # a stretched tensor of fp32, and the copy in which it is written
DELAY_CYCLES = 50_000_000  # about 25 ms, which is longer than any call keeps the host

Call = Callable[[Inputs], list[Tensor]]


def scattered(x: Tensor, rng: random.Random) -> Tensor:
    """The same values among NaNs: with axes in any order, gaps between rows and an odd address."""
    if not x.numel() or 0 in x.stride():  # an expanded tensor may select another kernel
        return x
    axes, strides, step = list(range(x.dim())), [0] * x.dim(), rng.choice((1, 1, 2))
    for axis in rng.choice((axes[::-1], rng.sample(axes, len(axes)))):
        strides[axis] = step
        step = step * x.shape[axis] + rng.choice((0, 1, 16))
    offset = rng.choice((0, 1, 16))
    room = Guarded((offset + step,), (1,), x.dtype, x.device).tensor
    return room[offset:].as_strided(x.shape, strides).copy_(x)


def stretched(x: Tensor, axis: int) -> Tensor:
    """The same values, so far apart along one axis that a 32-bit offset overflows.

    The stride itself fits 32 bits, or Triton would widen the arithmetic unasked. On a GPU the gaps
    take memory, so there the last index only just passes 2³¹.
    """
    if not x.numel() or not x.dim() or 0 in x.stride():
        return x
    axis %= x.dim()
    size, strides = x.shape[axis], list(torch.empty(x.shape, device="meta").stride())
    stride = 2**31 // max(size - 1, 1) + 256 if x.is_cuda else REACH // size
    strides[axis] = min(stride, 2**31 - 1) // 256 * 256
    n_bytes = ((size - 1) * strides[axis] + x.numel()) * x.itemsize
    if x.is_cuda:
        room = torch.zeros(n_bytes, dtype=torch.uint8, device=x.device)
    else:
        room = torch.from_numpy(sparse_zeros(n_bytes))
    return room.view(x.dtype).as_strided(x.shape, strides).copy_(x)


@contextmanager
def _guarded_allocations() -> Iterator[None]:
    """Put bands around the results and workspaces that `new_empty` makes."""
    guards: list[Guarded] = []
    new_empty = Tensor.new_empty

    def allocate(x: Tensor, *sizes: Any, **options: Any) -> Tensor:
        like = new_empty(x, *sizes, **options)
        if like.is_meta:
            return like
        guards.append(Guarded(like.shape, like.stride(), like.dtype, like.device))
        return guards[-1].tensor

    with patch.object(Tensor, "new_empty", allocate):
        yield
    if not all(guard.intact() for guard in guards):
        raise Failure("memory around a result or a workspace was written")


def _check_layouts(
    judge: Callable[[Inputs], None], inputs: Inputs, lay_out: Callable[[Tensor], Tensor],
    together: bool = True,
) -> None:  # fmt: skip
    """An operator may refuse a layout. Each input is then laid out alone."""

    def accepts(*chosen: int) -> bool:
        trial = tuple(lay_out(x) if i in chosen else battery.copy(x) for i, x in enumerate(inputs))
        try:
            judge(trial)
        except (ValueError, Failure, KernelError) as error:
            refusal = any(word in str(error) for word in ("contiguous", "stride", "multiple of"))
            if refusal and type(error) is ValueError:
                return False
            layouts = ", ".join(f"{x.stride()}+{x.data_ptr() % 16}" for x in trial)
            raise Failure(f"for strides {layouts}: {error}") from error
        return True

    if not (together and accepts(*range(len(inputs)))):
        for index in range(len(inputs)):
            accepts(index)


def _check_threads(call: Call, drawn: list[tuple[Inputs, Expected]]) -> None:
    with ThreadPoolExecutor(len(drawn)) as pool:
        # A copy of the context carries a simulation into the thread.
        work = [pool.submit(contextvars.copy_context().run, call, inputs) for inputs, _ in drawn]
    for done, (_, expected) in zip(work, drawn, strict=True):
        battery.require_close("the result in a thread", done.result(), expected)


def _check_stream(call: Call, stale: Inputs, fresh: Inputs, expected: Expected) -> None:
    """The inputs arrive late, on a side stream. A launch on any other would find the old ones."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        for old, new in zip(stale, fresh, strict=True):
            battery.overwrite(old, new)
        results = call(stale)
    torch.cuda.synchronize()
    battery.require_close("the result on a side stream", results, expected)


def _check_repeats(call: Call, inputs: Inputs, expected: Expected) -> None:
    first = expected.canonical(call(inputs))
    for repeat in range(2, REPEATS + 1):
        if not all(map(same_bits, first, expected.canonical(call(inputs)))):
            raise Failure(f"call {repeat} gave other bits than the first")


def check(operator: Operator, case: Case, arch: Architecture, device: str, seed: int = 0) -> None:
    """Raise Failure. The simulator has no streams, and repeats itself by construction."""

    def call(inputs: Inputs) -> list[Tensor]:
        return battery.call_on_copies(case.bind(operator.function), case, inputs)

    def judge(inputs: Inputs) -> None:
        """It may change these inputs."""
        with _guarded_allocations():
            results = battery.tensors_of(case.bind(operator.function)(*inputs))
        battery.require_close("the result", results, drawn[0][1])
        if case.gradients:
            upstream = random_draw(device, seed + 1)(results[0].shape, results[0].dtype)
            battery.check_gradients(operator, case, inputs, upstream)

    with battery.running_as(arch, case, device):
        first, second = (case.inputs(random_draw(device, seed + n)) for n in range(2))
        drawn = [(inputs, battery.expect(operator, case, inputs)) for inputs in (first, second)]
        rng = random.Random(f"{seed} {case.name}")
        _check_layouts(judge, first, functools.partial(scattered, rng=rng))
        for axis in range(max(x.dim() for x in first)):
            vast = functools.partial(stretched, axis=axis)
            _check_layouts(judge, first, vast, together=device == "cpu")
        if not operator.reads_back:  # those wait for other ranks, from one thread
            _check_threads(call, drawn)
        if device != "cpu":
            if operator.repeatable:
                _check_repeats(call, *drawn[0])
            _check_stream(call, first, *drawn[1])

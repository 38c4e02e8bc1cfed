"""The tests that every operator gets, case by case, in the simulator or on a GPU."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tirx_kernels import launch, sim
from tirx_kernels.bench_suite.accuracy import Expectation
from tirx_kernels.bench_suite.guards import Guarded, same_bits
from tirx_kernels.bench_suite.spec import Case, Operator, Result, random_draw
from tirx_kernels.launch.registration import NAMESPACE
from tirx_kernels.toolchain import Architecture

OUT_PADDING = 8  # elements between the rows of a guarded output; keeps 16-byte alignment
# opcheck compares two runs, whose atomic additions may differ by a rounding of bf16.
OPCHECK_TOLERANCE: dict[str, Any] = {"atol": 1e-4, "rtol": 2**-6}

Inputs = tuple[Tensor, ...]


class Failure(AssertionError):
    """An operator broke its contract."""


@contextmanager
def running_as(arch: Architecture, case: Case, device: str) -> Iterator[None]:
    arch = dataclasses.replace(arch, sms=case.sms or arch.sms)
    with sim.simulate(arch) if device == "cpu" else launch.posing_as(arch):
        yield


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN, never the last call's answer.

    With `warn_only`, operators still choose their usual kernels, atomics included.
    """
    before = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warned)


def tensors_of(result: Result) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in result if x is not None]


def call_on_copies(function: Callable[..., Result], case: Case, inputs: Inputs) -> list[Tensor]:
    """Call it, and spare the inputs that it would change."""
    spared = [copy(x) if index in case.writes else x for index, x in enumerate(inputs)]
    return tensors_of(function(*spared))


def copy(x: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only if they leave no gaps."""
    twin = x.new_empty_strided(x.shape, x.stride())
    overwrite(twin, x)
    return twin


def overwrite(x: Tensor, new: Tensor) -> None:
    """`x.copy_(new)`, where both may be expanded along the same axes."""
    once = tuple(slice(None if stride else 1) for stride in x.stride())
    x[once].copy_(new[once])


def _references(
    operator: Operator, case: Case, inputs: Inputs
) -> Iterator[tuple[Callable[..., Result], Inputs]]:
    """What gives the truth, and then the yardstick, each with inputs of its precision."""
    rounding = {"operands": inputs[0].dtype} if operator.rounds_operands else {}
    for precision, more in ((torch.float64, {}), (torch.float32, rounding)):
        wide = tuple(x.detach().to(precision) if x.is_floating_point() else x for x in inputs)
        yield functools.partial(case.bind(operator.reference), **more), wide


@dataclasses.dataclass(frozen=True)
class Expected:
    """What each result must be near to, once all are in canonical form."""

    parts: Sequence[Expectation]
    canonical: Callable[[list[Tensor]], list[Tensor]] = list


def expect(operator: Operator, case: Case, inputs: Inputs) -> Expected:
    def canonical(results: list[Tensor]) -> list[Tensor]:
        return case.bind(operator.canonical)(results, *inputs) if operator.canonical else results

    truths, yardsticks = (
        canonical(call_on_copies(reference, case, wide))
        for reference, wide in _references(operator, case, inputs)
    )
    dtypes = case.dtypes or [inputs[0].dtype] * len(truths)
    noise = case.bind(operator.noise)(*inputs) if operator.noise else 0.0
    noises = noise if isinstance(noise, list) else [noise] * len(truths)
    parts = zip(truths, yardsticks, dtypes, noises, strict=True)
    uneven = operator.rounds_operands, False, operator.long_tails
    return Expected([Expectation(*each, *uneven) for each in parts], canonical)


def require_close(what: str, results: list[Tensor], expected: Expected) -> float:
    results = expected.canonical(results)
    if len(results) != len(expected.parts):
        raise Failure(f"{what} has {len(results)} tensors, not {len(expected.parts)}")
    excess = 0.0
    for index, (result, expectation) in enumerate(zip(results, expected.parts, strict=True)):
        part = f"part {index} of {what}" if len(results) > 1 else what
        if result.shape != expectation.truth.shape:
            raise Failure(f"{part} has shape {result.shape}, not {expectation.truth.shape}")
        if result.dtype != expectation.dtype:
            raise Failure(f"{part} is {result.dtype}, not {expectation.dtype}")
        comparison = expectation.compare(result)
        if not comparison.passed:
            raise Failure(
                f"{part} errs by {comparison.excess:.3g} times what is allowed, "
                f"first at {comparison.wrong.nonzero()[0].tolist()}"
            )
        excess = max(excess, comparison.excess)
    return excess


def check(operator: Operator, case: Case, arch: Architecture, device: str, seed: int = 0) -> float:
    """Raise Failure, or return the error as a share of what is allowed."""
    inputs, function = case.inputs(random_draw(device, seed)), case.bind(operator.function)
    originals = [x.clone() for x in inputs]
    with running_as(arch, case, device):
        with _poisoned_allocations():
            results = call_on_copies(function, case, inputs)
        expected = expect(operator, case, inputs)
        excess = require_close("the result", results, expected)
        if "out" in inspect.signature(operator.function).parameters and len(results) == 1:
            _check_out(function, inputs, results[0], expected)
        if device != "cpu" and operator.repeatable:
            again = call_on_copies(function, case, inputs)
            if not all(map(same_bits, expected.canonical(results), expected.canonical(again))):
                raise Failure("a second call gave other bits")
        if case.gradients:
            upstream = random_draw(device, seed + 1)(results[0].shape, results[0].dtype)
            excess = max(excess, check_gradients(operator, case, inputs, upstream))
        if not all(map(same_bits, inputs, originals)):
            raise Failure("an input changed")
        if case.thorough:
            _check_compiled(function, case, inputs, expected)
            if device != "cpu":
                _check_graph(operator, case, inputs, case.inputs(random_draw(device, seed + 2)))
    return excess


def _check_out(
    function: Callable[..., Result], inputs: Inputs, like: Tensor, expected: Expected
) -> None:
    shape = like.shape
    strides = torch.empty(*shape[:-1], shape[-1] + OUT_PADDING, device="meta").stride()
    out = Guarded(shape, strides, like.dtype, inputs[0].device)
    function(*inputs, out=out.tensor)
    require_close("out", [out.tensor], expected)
    if not out.intact():
        raise Failure("memory around out was written")


def _leaves(case: Case, inputs: Inputs) -> Inputs:
    return tuple(x.detach().requires_grad_(i in case.gradients) for i, x in enumerate(inputs))


def gradients(
    function: Callable[..., Result], case: Case, inputs: Inputs, upstream: Tensor | None = None
) -> Inputs:
    """Of the first result, by the inputs that the case names."""
    leaves = _leaves(case, inputs)
    result = tensors_of(function(*leaves))[0]
    upstream = torch.empty_like(result) if upstream is None else upstream.to(result.dtype)
    wanted = [leaves[index] for index in case.gradients]
    return torch.autograd.grad(result, wanted, upstream, materialize_grads=True)


def check_gradients(operator: Operator, case: Case, inputs: Inputs, upstream: Tensor) -> float:
    with _poisoned_allocations():
        ours = gradients(case.bind(operator.function), case, inputs, upstream)
    truths, yardsticks = (
        gradients(reference, case, wide, upstream)
        for reference, wide in _references(operator, case, inputs)
    )
    excess = 0.0
    for index, got, truth, yardstick in zip(case.gradients, ours, truths, yardsticks, strict=True):
        # A gradient sums over at most the longest axis of the result.
        noise = 2.0**-24 * max(upstream.shape) ** 0.5 * float(truth.square().mean().sqrt())
        uneven = operator.rounds_operands, operator.uneven_columns, operator.long_tails
        expectation = Expectation(truth, yardstick, inputs[index].dtype, noise, *uneven)
        what = f"the gradient of input {index}"
        excess = max(excess, require_close(what, [got], Expected([expectation])))
    return excess


class _OwnCalls(TorchDispatchMode):
    """Collects the calls of our registered operators."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == NAMESPACE:
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def _allclose(x: Tensor, y: Tensor, *args: Any, **kwargs: Any) -> bool:
    """opcheck asks `torch.allclose` whether an input has changed, and that cannot take FP8."""
    return same_bits(x, y) if x.itemsize == 1 else bool(x.isclose(y, *args, **kwargs).all())


def _check_compiled(
    function: Callable[..., Result], case: Case, inputs: Inputs, expected: Expected
) -> None:
    leaves = _leaves(case, inputs)
    # opcheck compares whole tensors, so padding that an operator leaves unwritten must not vary.
    blank = functools.partial(patch.object, Tensor, "new_empty", Tensor.new_zeros)
    with blank(), _OwnCalls() as own:
        results = call_on_copies(function, case, leaves)
    fp8 = any(x.is_floating_point() and x.itemsize == 1 for x in results)
    tolerance = {} if fp8 else OPCHECK_TOLERANCE  # PyTorch compares FP8 exactly or not at all
    if not own.calls:
        raise Failure("no registered operator was called")
    close = functools.partial(torch.testing.assert_close, equal_nan=True)  # padding may hold NaN
    for registered, arguments in own.calls:
        with (
            blank(),
            patch("torch.allclose", _allclose),
            patch("torch.testing.assert_close", close),
        ):
            torch.library.opcheck(registered, arguments, **tolerance)
    torch.compiler.reset()
    backend = "inductor" if inputs[0].is_cuda else "aot_eager"  # spares a CPU the C++ compiler
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    results = [x.detach() for x in call_on_copies(compiled, case, leaves)]
    require_close("the result under torch.compile", results, expected)


def _check_graph(operator: Operator, case: Case, inputs: Inputs, fresh: Inputs) -> None:
    """Capture happens on a side stream and forbids synchronising, so this tests both."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tensors_of(case.bind(operator.function)(*inputs))
    for static, new in zip(inputs, fresh, strict=True):
        overwrite(static, new)
    graph.replay()
    require_close("a replayed graph's result", results, expect(operator, case, fresh))

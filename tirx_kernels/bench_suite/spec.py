"""What a family's `cases.py` declares, so that the runner can test, time and inspect it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.launch.targets import OLDEST_CAPABILITY
from tirx_kernels.toolchain import ARCHITECTURES

SUPPORTED = tuple(arch.name for arch in ARCHITECTURES if arch.capability >= OLDEST_CAPABILITY)

# draw(shape, dtype) gives a tensor on the device under test: random, or empty for a compile.
Draw = Callable[[Sequence[int], torch.dtype], Tensor]
Result = Tensor | Sequence[Tensor | None]


@dataclass(frozen=True)
class Staged:
    """A peer with work to do off the clock: `stage(*inputs, **options)` returns what is timed."""

    stage: Callable[..., Callable[[], object]]


@dataclass(frozen=True)
class Copy:
    """The peer of a memory-bound operator: its fewest bytes, at the speed of a large copy."""


Peers = Mapping[str, Callable[..., object] | Staged | Copy]


def compiled(function: Callable[..., Any]) -> Peers:
    """The peer that `torch.compile` makes of plain PyTorch, for each case's own shapes."""

    def stage(*inputs: Tensor, **options: object) -> Callable[[], object]:
        fused = torch.compile(function, fullgraph=True, dynamic=False)
        return functools.partial(fused, *inputs, **options)

    return {"torch.compile": Staged(stage)}


@dataclass(frozen=True)
class Case:
    """One call. The operator, its reference and its peers all take the same arguments."""

    name: str
    inputs: Callable[[Draw], tuple[Tensor, ...]]
    flops: int
    bytes: int  # the fewest that must move through device memory
    options: Mapping[str, object] = field(default_factory=dict)  # keywords that are no tensors
    keywords: Sequence[str] = ()  # the last inputs are passed under these names
    dtypes: Sequence[torch.dtype] = ()  # of the results, unless all are like the first input
    writes: Sequence[int] = ()  # the inputs that the call changes, and returns
    gradients: Sequence[int] = ()  # the inputs whose gradients are checked
    peers: Peers | None = None  # in place of the operator's
    sms: int | None = None  # pretend to have so few, and a small case gets a large one's kernel
    gpu_only: bool = False  # too large to simulate
    thorough: bool = False  # also opcheck, CUDA graphs and torch.compile

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, as one of the inputs alone."""

        def call(*inputs: Tensor, **more: object) -> Any:
            first = len(inputs) - len(self.keywords)
            named = {name: inputs[first + index] for index, name in enumerate(self.keywords)}
            return function(*inputs[:first], **named, **self.options, **more)

        return call


@dataclass(frozen=True)
class Benchmark:
    """Cases whose speeds, as multiples of the fastest peer's, make one geometric mean."""

    name: str
    cases: Sequence[Case]
    target: float | None = None


@dataclass(frozen=True)
class Operator:
    name: str
    family: str
    function: Callable[..., Result]
    reference: Callable[..., Result]  # plain PyTorch, in whatever precision it is given
    peers: Peers
    tests: Sequence[Case]
    benchmarks: Sequence[Benchmark]
    architectures: Sequence[str] = SUPPORTED
    has_run: bool = True  # on a GPU; otherwise it is only simulated and compiled
    # Of the inputs: the error that summing may add, to all elements alike or to each. A list has
    # one such for each result.
    noise: Callable[..., float | Tensor | list[Any]] | None = None
    # The reference takes `operands=dtype`, and then rounds to it what tensor cores must be fed.
    rounds_operands: bool = False
    uneven_columns: bool = False  # of its gradients; see `Expectation`
    long_tails: bool = False  # see `Expectation`
    reads_back: bool = False  # its host waits for a result, and chooses later launches by it
    repeatable: bool = True  # the same inputs give the same bits
    # (results, *inputs, **options): a list of results that is the same for all right answers, such
    # as one with ties put in order, or with zeros where the operator may leave anything.
    canonical: Callable[..., list[Tensor]] | None = None
    # A small case for `test --draws`. What costs a compile should come from short lists.
    drawn: Callable[[Random], Case] | None = None

    def draw(self, seed: int) -> Case:
        """The drawn case of this seed, on a card with a drawn number of SMs."""
        if self.drawn is None:
            raise ValueError(f"{self.name} cannot draw cases: give its Operator a `drawn`")
        rng = Random(f"{self.name} {seed}")
        case = self.drawn(rng)
        return replace(case, name=f"seed {seed}: {case.name}", sms=rng.choice((None, 1, 2, 3)))

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    @property
    def cases(self) -> dict[str, Case]:
        timed = [case for benchmark in self.benchmarks for case in benchmark.cases]
        return {case.name: case for case in (*self.tests, *timed)}


def random_draw(device: torch.device | str, seed: int) -> Draw:
    generator = torch.Generator(device).manual_seed(seed)
    return lambda shape, dtype: torch.randn(*shape, generator=generator, device=device).to(dtype)


def empty_draw(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(*shape, dtype=dtype)  # never touched, so it costs no memory

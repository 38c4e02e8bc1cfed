"""What translation knows, and what a running group of threads has."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tirx_kernels.sim.errors import Unsupported
from tirx_kernels.sim.evaluator import roles
from tirx_kernels.sim.evaluator.ordering import Order
from tirx_kernels.sim.evaluator.timeline import Timeline
from tirx_kernels.sim.evaluator.touches import Touch, describe
from tirx_kernels.sim.evaluator.traffic import Traffic
from tirx_kernels.sim.numerics import Array
from tirx_kernels.sim.observations import Activity
from tirx_kernels.sim.records import Record

WARP = 32

Node = Any  # a node of TVM's TIRx IR
Value = Any  # a NumPy scalar, or an array with an entry for each lane
Expression = Callable[["Lanes"], Value]
Steps = roles.Steps  # what a statement returns if it may have to wait
Statement = Callable[["Lanes"], Steps | None]


def kind(node: Node) -> str:
    return type(node).__name__


def operation(call: Node) -> str:
    return str(call.op.name).rpartition(".")[2]


def unknown(what: str) -> Unsupported:
    return Unsupported(f"the simulator does not know TileLang's {what}")


class UndefinedVariable(Unsupported):
    """A variable is used before anything binds it."""


@dataclass
class Scope:
    """The translator's notes on the IR that it has seen so far."""

    guards_global: bool  # the compiler adds a bounds check to every global access
    barriers_as_written: bool  # it neither adds barriers nor narrows them to a branch's threads
    asynchronous: set[str] = field(default_factory=set)  # the kinds of such operations so far
    where: str = ""  # "file:line" of the statement in hand
    slots: dict[Node, int] = field(default_factory=dict)
    inlined: dict[Node, Node] = field(default_factory=dict)
    finished_loops: set[Node] = field(default_factory=set)  # their variables
    waits: int = 0  # statements so far that can block
    parallel_from: int | None = None  # in a T.Parallel: the first slot that was defined in it
    lost_to_parallel: set[Node] = field(default_factory=set)
    vector_lane: int = 0

    def define(self, var: Node) -> int:
        self.finished_loops.discard(var)
        return self.slots.setdefault(var, len(self.slots))

    def slot(self, var: Node) -> int:
        if var not in self.slots:
            raise UndefinedVariable(f"the simulator finds no value for the variable {var}")
        return self.slots[var]


@dataclass(eq=False)
class Pending:
    """An asynchronous operation that some threads have issued and not yet waited for."""

    queue: str
    threads: Array
    finish: Callable[[], None]
    touches: Sequence[Touch] = ()
    end: float = 0  # on the modelled clock

    def awaited(self, lanes: "Lanes") -> None:
        # Only the thread that issued a TMA store can wait for it.
        mask = lanes.mask & self.threads if self.queue == "tma.store" else lanes.mask
        for touch in self.touches:
            touch.awaited(mask, lanes.block.order.tick())


class Block:
    """The thread block that is running. One object serves them all in turn."""

    def __init__(self, record: Record) -> None:
        self.record, self.traffic, self.where = record, Traffic(record), ""
        self.start((), (1, 1, 1))

    def start(self, index: tuple[int, ...], dims: tuple[int, ...]) -> None:
        self.index, self.dims, self.threads = index, dims, math.prod(dims)
        self.returned, self.any_returned = np.zeros(self.threads, bool), False
        self.pending: list[Pending] = []
        self.mbarriers: list[Any] = []
        self.suspicion = ""  # something that is allowed, and may explain a later fault
        self.named_barriers: dict[int, Any] = {}
        self.held: list[tuple[Lanes, Any, int, str]] = []  # who, at which barrier, phase and line
        self.order = Order(self.threads)
        self.timeline = Timeline(self.threads, None if self.record.blocks else self.record.events)
        self.choose_role = roles.chooser(self.record.seed + self.record.blocks)


class Lanes:
    """Threads in lockstep, of which `mask` picks those that take the current branch.

    Inside a `T.Parallel` the lanes are its iterations instead, and `outer` holds the threads.
    """

    def __init__(
        self,
        block: Block,
        env: dict[int, Any],
        count: int,
        mask: Array | None = None,
        outer: "Lanes | None" = None,
    ) -> None:
        self.block, self.env, self.count, self.outer = block, env, count, outer
        self.mask = np.ones(count, bool) if mask is None else mask
        self.active = int(np.count_nonzero(self.mask))
        self.role: Lanes | None = None  # the threads that share this one's part in a pipeline
        self._parent: Lanes | None = None
        self._since = ""

    def where(self, condition: Value, line: str = "") -> "Lanes":
        part = Lanes(self.block, self.env, self.count, self.mask & condition, self.outer)
        part.role = self.role
        if part.active == self.active:
            part._parent, part._since = self._parent, self._since
        else:
            part._parent, part._since = self, line or self.block.where
        return part

    def parted_at(self, absent: int) -> str:
        """The line of the branch or loop at which a thread that is not among these left them."""
        lanes = self
        while lanes._parent and not lanes._parent.mask[absent]:
            lanes = lanes._parent
        return lanes._since

    def running(self) -> "Lanes":
        """Without the threads that have returned from the kernel."""
        gone = self.block.any_returned and not self.outer
        return self.where(~self.block.returned) if gone else self

    @functools.cached_property
    def warps(self) -> int:
        firsts = np.arange(0, self.count, WARP)
        return int(np.count_nonzero(np.logical_or.reduceat(self.mask, firsts)))

    @functools.cached_property
    def members(self) -> frozenset[int]:
        return frozenset(np.flatnonzero(self.mask).tolist())

    def count_activity(self, where: str) -> None:
        if not self.outer:
            lines = self.block.record.lines
            activity = lines.get(where) or lines.setdefault(where, Activity())
            activity.warps += self.warps
            activity.lanes += self.active

    def uniform(self, value: Value, what: str) -> Value:
        """The one value that all active lanes hold."""
        if not value.ndim:
            return value
        held = value[self.mask]
        if (held != held[0]).any():
            raise Unsupported(f"the simulator needs {what} to be the same in all threads")
        return held[0]

    def describe(self) -> str:
        return describe(np.flatnonzero(self.mask))

"""Barriers and asynchronous operations.

Whatever the hardware may do late is done as late as the kernel allows: a TMA load lands when its
barrier is awaited, and a wgmma or TMA store runs when it is waited for.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tirx_kernels.sim.errors import DivergentBarrier, OutOfBounds, PipelineHazard
from tirx_kernels.sim.evaluator import complaints, staggered
from tirx_kernels.sim.evaluator.expressions import expression
from tirx_kernels.sim.evaluator.state import (
    WARP,
    Block,
    Lanes,
    Node,
    Pending,
    Scope,
    Statement,
    Steps,
    operation,
)
from tirx_kernels.sim.numerics import Array

QUEUES = {
    "ptx_wait_group": "cp.async",
    "tma_store_wait": "tma.store",
    "wait_wgmma": "wgmma",
    "warpgroup_wait": "wgmma",
}
UNCOMMITTED = "cp.async, in no group yet"  # the queue of a thread's own copies

# These order or reserve things that the simulator keeps in order, or does not limit, anyway.
NO_EFFECT = (
    *("annotate_consumer_reg_alloc", "annotate_producer_reg_dealloc", "fence_proxy_async"),
    *("no_set_max_nreg", "pdl_sync", "pdl_trigger", "set_max_nreg", "warpgroup_fence_operand"),
)


@dataclass
class Barrier:
    """Completes a phase after every `count` arrivals, and with it that phase's TMA loads."""

    group: str
    stage: int | None
    count: int
    arrived: int = 0
    phase: int = 0
    in_flight: list[Pending] = field(default_factory=list)
    due: list[Pending] = field(default_factory=list)  # complete, but not yet awaited by anybody
    landed: list[Pending] = field(default_factory=list)  # in the phases last awaited
    # What the arrivals pass on, as a vector clock and a modelled time: so far, and to waiters.
    gathered: tuple[Array | int, float] = (0, 0.0)
    released: tuple[Array | int, float] = (0, 0.0)
    last_arrival: str = ""
    passed: set[tuple[str, int]] = field(default_factory=set)  # who has waited for which phase

    @property
    def name(self) -> str:
        return self.group if self.stage is None else f"{self.group}[{self.stage}]"

    def arrive(self, lanes: Lanes) -> None:
        block, (news, time) = lanes.block, self.gathered
        time = max(time, block.timeline.now(lanes), *(load.end for load in self.in_flight))
        self.gathered = np.maximum(news, block.order.release(lanes.mask)), time
        self.last_arrival = f"{lanes.describe()} ({block.where})"
        completed, self.arrived = divmod(self.arrived + lanes.active, self.count)
        if completed:
            self.phase += completed
            self.released = self.gathered
            self.due += self.in_flight
            self.in_flight = []

    def let_through(self, lanes: Lanes) -> None:
        if self.due:
            self.landed, self.due = self.due, []
            for load in self.landed:
                load.finish()
        for load in self.landed:
            load.awaited(lanes)
        lanes.block.order.acquire(lanes.mask, self.released[0])

    def status(self) -> str:
        return f"{self.name}, which has {self.arrived} of {self.count} arrivals"

    def history(self) -> str:
        if self.arrived:
            return f"the last came from {self.last_arrival}; is the count right?"
        if not self.phase:
            return "nobody has arrived yet, and a fresh barrier lets only parity 1 through"
        return f"it has completed {self.phase} phase(s), the last by {self.last_arrival}"


def finish_block(block: Block) -> None:
    staggered.require_released(block)
    for pending in block.pending:
        if pending.queue == "tma.store":
            pending.finish()
    for barrier in block.mbarriers:
        for load in (*barrier.due, *barrier.in_flight):
            if load.touches:
                raise complaints.abandoned(load.touches[0], block.order)


def mbarrier(load: Node, scope: Scope) -> Callable[[Lanes], Barrier]:
    name, slot = load.buffer.name, scope.slot(load.buffer.data)
    index = expression(load.indices[0], scope)

    def find(lanes: Lanes) -> Barrier:
        barriers: list[Barrier] = lanes.env[slot]
        at = int(lanes.uniform(index(lanes), f"the index into {name}"))
        if not 0 <= at < len(barriers):
            raise OutOfBounds(f"out of bounds: {name}[{at}], but {name} has {len(barriers)}")
        return barriers[at]

    return find


def arrive(call: Node, scope: Scope) -> Statement:
    find, where = mbarrier(call.args[0], scope), scope.where

    def run(lanes: Lanes) -> Steps:
        barrier, timeline = find(lanes), lanes.block.timeline
        if barrier.arrived + lanes.active > barrier.count:
            raise PipelineHazard(
                f"too many arrivals: {lanes.describe()} arrive at {barrier.status()} ({where}). "
                f"Every thread that runs the line counts, and the {lanes.active} would spill into "
                "the next phase: is the barrier's count right?"
            )
        barrier.arrive(lanes)
        timeline.note(lanes, "arrive", barrier.group, barrier.stage, *[timeline.now(lanes)] * 2)
        yield None

    return run


def wait(call: Node, scope: Scope) -> Statement:
    find, parity = mbarrier(call.args[0], scope), expression(call.args[1], scope)
    where = scope.where
    scope.waits += 1

    def run(lanes: Lanes) -> Steps:
        barrier, lap = find(lanes), lanes.uniform(parity(lanes), "a barrier's parity") & 1
        block, who = lanes.block, lanes.describe()
        event = block.timeline.begin_wait(lanes, barrier.group, barrier.stage)
        while barrier.phase % 2 == lap:
            waiting = f"{who} wait for parity {lap} of {barrier.status()} ({where})"
            yield f"  {waiting}\n    {barrier.history()}"
        if (who, barrier.phase) in barrier.passed and not block.suspicion:
            block.suspicion = (
                f"\nA likely cause: {who} waited for parity {lap} of {barrier.name} twice in one "
                f"phase, and so went straight through ({where}). The parity must flip on every lap"
            )
        barrier.passed.add((who, barrier.phase))
        barrier.let_through(lanes)
        block.timeline.end_wait(lanes, event, barrier.released[1])
        reason = f"its phase {barrier.phase - 1} was over" if barrier.phase else "it was fresh"
        block.order.last_wait[lanes.mask] = (
            f"for parity {lap} of {barrier.name}, and passed because {reason} ({where})"
        )
        yield None

    return run


def sync_block(lanes: Lanes) -> None:
    """A plain `T.sync_threads`, which all threads that are still running must reach together."""
    block = lanes.block
    if lanes.active < block.threads and (absent := ~lanes.mask & ~block.returned).any():
        raise DivergentBarrier(
            f"a barrier in divergent code: thread {lanes.mask.argmax()} reaches T.sync_threads "
            f"({block.where}), and thread {absent.argmax()} does not, having left it at "
            f"({lanes.parted_at(int(absent.argmax()))}).\nOnly {lanes.active} of {block.threads} "
            "threads arrive, and a GPU may hang or let them through early. Move the barrier to "
            "where all threads pass"
        )
    block.order.settle()
    block.timeline.reach(lanes, 0)


def _numbered(block: Block, number: int, count: int) -> Barrier:
    fresh = Barrier(f"barrier {number}", None, count)
    barrier: Barrier = block.named_barriers.setdefault(number, fresh)
    barrier.count = count
    return barrier


def sync_threads(call: Node, scope: Scope) -> Statement:
    """`T.sync_threads`, plain or on a numbered barrier, and `T.named_barrier_arrive`."""
    waits = operation(call) == "tvm_storage_sync"
    operands = [expression(arg, scope) for arg in list(call.args)[waits:]]
    if not operands:  # left to itself, the compiler narrows it to the threads of its branch
        return sync_block if scope.barriers_as_written else lambda lanes: None
    where = scope.where
    scope.waits += waits

    def run(lanes: Lanes) -> Steps:
        block = lanes.block
        numbers, *counts = (operand(lanes) for operand in operands)
        count = int(lanes.uniform(counts[0], "a barrier's count")) if counts else block.threads
        named = np.unique(numbers[lanes.mask] if numbers.ndim else numbers).tolist()
        barriers = {number: _numbered(block, number, count) for number in named}
        if len(barriers) > 1:
            staggered.meet(lanes, numbers, barriers, waits)
            return
        (barrier,) = barriers.values()
        phase = barrier.phase
        barrier.arrive(lanes)
        event = block.timeline.begin_wait(lanes, barrier.group) if waits else None
        yield None
        if event:
            while barrier.phase == phase:
                yield f"  {lanes.describe()} wait at {barrier.status()} ({where})"
            barrier.let_through(lanes)
            block.timeline.end_wait(lanes, event, barrier.released[1])

    return run


def sync_warp(call: Node, scope: Scope) -> Statement:
    def run(lanes: Lanes) -> None:
        order, warps = lanes.block.order, np.arange(lanes.count) // WARP
        for warp in np.unique(warps[lanes.mask]):
            mask = lanes.mask & (warps == warp)
            order.acquire(mask, order.release(mask))

    return run


def wait_for_queue(call: Node, scope: Scope) -> Statement:
    queue, keep = QUEUES[operation(call)], expression(call.args[0], scope)

    def run(lanes: Lanes) -> None:
        block = lanes.block
        own = [p for p in block.pending if p.queue == queue and (p.threads & lanes.mask).any()]
        if over := own[: max(0, len(own) - int(keep(lanes)))]:
            event = block.timeline.begin_wait(lanes, queue)
            for pending in over:
                block.pending.remove(pending)
                pending.finish()
                pending.awaited(lanes)
            block.timeline.end_wait(lanes, event, max(pending.end for pending in over))

    return run


def take_uncommitted(lanes: Lanes) -> list[Pending]:
    block = lanes.block
    own = [p for p in block.pending if p.queue == UNCOMMITTED and (p.threads & lanes.mask).any()]
    block.pending = [pending for pending in block.pending if pending not in own]
    return own


def commit_group(call: Node, scope: Scope) -> Statement:
    """`T.async_copy` commits its own group, so this one may be empty. It still counts in a wait."""

    def run(lanes: Lanes) -> None:
        copies = take_uncommitted(lanes)

        def land() -> None:
            for copy in copies:
                copy.finish()

        touches = [touch for copy in copies for touch in copy.touches]
        lanes.block.pending.append(Pending("cp.async", lanes.mask, land, touches))

    return run


OPERATIONS: dict[str, Callable[[Node, Scope], Statement]] = {
    **dict.fromkeys(QUEUES, wait_for_queue),
    **dict.fromkeys(NO_EFFECT, lambda call, scope: lambda lanes: None),
    "mbarrier_wait_parity": wait,
    "named_barrier_arrive": sync_threads,
    "ptx_arrive_barrier": arrive,
    "ptx_commit_group": commit_group,
    "sync_warp": sync_warp,
    "tvm_storage_sync": sync_threads,
}

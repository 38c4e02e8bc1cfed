"""Numbered barriers at which the warpgroups of one role wait for each other, each at its own.

A role runs in lockstep here, so none of its warpgroups can stand still. One that must wait is noted
as held instead, and is released before its own next arrival counts. That finds deadlocks. It passes
on no order, so memory that only such a barrier guards is reported as a race.
"""

from typing import Any

import numpy as np

from tirx_kernels.sim.errors import Deadlock
from tirx_kernels.sim.evaluator.state import Block, Lanes
from tirx_kernels.sim.numerics import Array


def meet(lanes: Lanes, numbers: Array, barriers: dict[int, Any], waits: bool) -> None:
    """Each thread arrives at `barriers[numbers[thread]]`, as soon as it is free to."""
    block = lanes.block
    due = {number: lanes.where(numbers == number) for number in barriers}
    while due:
        held = _still_held(block)
        free = [number for number, part in due.items() if not (part.mask & held).any()]
        if not free:
            require_released(block)
        for number in free:
            barrier, part = barriers[number], due.pop(number)
            if waits:
                block.held.append((part, barrier, barrier.phase, block.where))
            completed, barrier.arrived = divmod(barrier.arrived + part.active, barrier.count)
            barrier.phase += completed


def _still_held(block: Block) -> Array:
    block.held = [wait for wait in block.held if wait[1].phase == wait[2]]
    threads = np.zeros(block.threads, bool)
    for who, *_ in block.held:
        threads |= who.mask
    return threads


def require_released(block: Block) -> None:
    if _still_held(block).any():
        waits = (
            f"  {who.describe()} wait at {at.status()} ({line})" for who, at, _, line in block.held
        )
        raise Deadlock("a deadlock, as nobody passes on the turn:\n" + "\n".join(waits))

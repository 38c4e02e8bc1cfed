"""Evaluate a TileLang kernel's IR, before lowering, with NumPy.

The IR is translated once into Python closures, which then run for each block in turn. A value is
a NumPy scalar where all threads agree, and an array with one entry per thread where they do not.

    state        what translation knows (Scope) and what a running group of threads has (Lanes)
    expressions  arithmetic
    memory       buffers and their storage
    elements     an element for each lane, and its bounds
    regions      a tile for the block
    tile_ops     copy, gemm, reduce and the other collective operations
    thread_ops   atomics, prints and assertions
    thread_copies
                 cp.async with a thread's own addresses
    warp_mma     the matrix instruction on registers that a kernel fills by hand
    scheduling   barriers and asynchronous operations
    staggered    barriers that differ between the warpgroups of a role
    roles        the order in which the roles of a block run
    statements   control flow, which ties the rest together

These watch, and change no value:

    traffic      sectors and wavefronts of each warp's requests
    ordering     what barriers guarantee
    touches      an access to shared memory, as remembered
    hazards      races, early reads and early refills among those
    complaints   their messages
    timeline     a trace of the pipeline on a modelled clock
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tirx_kernels.sim import numerics
from tirx_kernels.sim.errors import Deadlock, Hazard, KernelError
from tirx_kernels.sim.evaluator.memory import Allocation
from tirx_kernels.sim.evaluator.state import Block, Lanes, Scope, Statement, kind
from tirx_kernels.sim.evaluator.statements import statement
from tirx_kernels.sim.records import Record

_translated: WeakKeyDictionary[Any, tuple[Scope, Statement]] = WeakKeyDictionary()


def _translate(program: Any, sizes: dict[Any, Any]) -> tuple[Scope, Statement]:
    scope = Scope(
        guards_global=not program.pass_configs.get("tl.disable_safe_memory_legalize"),
        barriers_as_written=bool(program.pass_configs.get("tl.disable_thread_storage_sync")),
    )
    for var in sizes:
        scope.define(var)
    for param in program.parameters.values():
        if kind(param) != "Var":
            scope.define(param.data)
    try:
        return scope, statement(program.func.body, scope)
    except KernelError as error:
        error.where = scope.where
        raise


def run(record: Record) -> None:
    launch: Any = record.launch
    program, (_, sizes) = launch.program, launch.bound
    record.expose_tensors()
    if program not in _translated:
        _translated[program] = _translate(program, sizes)
    scope, body = _translated[program]

    env: dict[int, Any] = {
        scope.slot(var): numerics.numpy_dtype(var.dtype).type(value) for var, value in sizes.items()
    }
    for name, argument in record.arguments.items():
        env[scope.slot(program.parameters[name].data)] = Allocation(argument.flat, argument)
    record.per_thread = scope.barriers_as_written and not scope.guards_global
    host = Lanes(Block(record), env, count=1)
    try:
        with np.errstate(all="ignore"):
            for waiting in body(host) or ():
                if waiting:
                    raise Deadlock(
                        f"a deadlock, as every role that has not finished waits:\n{waiting}"
                    )
    except KernelError as error:
        if isinstance(error, Hazard):
            error.args = (f"in block {host.block.index}, {error.args[0]}{host.block.suspicion}",)
        else:
            error.where = host.block.where
        raise

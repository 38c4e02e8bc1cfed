"""Arithmetic. Every value keeps the type that the IR gives it, so it rounds and wraps alike."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_kernels.sim.errors import DivergentBarrier, KernelError
from tirx_kernels.sim.evaluator import memory
from tirx_kernels.sim.evaluator.elements import Element
from tirx_kernels.sim.evaluator.state import (
    WARP,
    Expression,
    Lanes,
    Node,
    Scope,
    Value,
    kind,
    operation,
    unknown,
)
from tirx_kernels.sim.numerics import cast, is_float, numpy_dtype

BINARY: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": np.fmin,
    "Max": np.fmax,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}

# Computed on the operands as they are.
EXACT: dict[str, Callable[..., Value]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "likely": lambda x: x,
    "mul2": operator.mul,
}

# Computed in float64 and rounded, so a little closer to the truth than the GPU's approximations.
MATHS: dict[str, Callable[..., Value]] = {
    name: getattr(np, name)
    for name in (
        *("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "tanh"),
        *("fabs", "floor", "ceil", "trunc", "copysign", "fmod", "isnan", "isinf", "isfinite"),
    )
} | {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "fma": lambda a, b, c: a * b + c,
    "nearbyint": np.rint,
    "pow": np.power,
    "pow_of_int": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}

FULL_MASK = (1 << WARP) - 1
THREAD_GROUPS = {"get_warp_idx": WARP, "get_warp_idx_sync": WARP, "get_warp_group_idx": 4 * WARP}
WARP_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "warp_reduce_sum": np.sum,
    "warp_reduce_max": np.max,
    "warp_reduce_min": np.min,
}

# The lane that each lane reads, within a segment of `width`. One outside it means itself.
SHUFFLES: dict[str, Callable[..., Value]] = {
    "shfl_sync": lambda lane, source, width: lane * 0 + source % width,
    "shfl_down_sync": lambda lane, delta, width: lane + delta,
    "shfl_up_sync": lambda lane, delta, width: lane - delta,
    "shfl_xor_sync": lambda lane, bits, width: lane ^ bits,
}


def dtype_of(node: Node) -> np.dtype[Any]:
    return numpy_dtype(str(node.dtype).partition("x")[0])  # of one lane, if it is a vector


def expression(node: Node, scope: Scope) -> Expression:
    name = kind(node)
    if name in ("IntImm", "FloatImm"):
        constant = dtype_of(node).type(node.value)
        return lambda lanes: constant
    if name in ("Var", "SizeVar"):
        return _variable(node, scope)
    if name in BINARY:
        return _binary(node, scope)
    if name in ("And", "Or"):
        return _short_circuit(node, scope)
    if name == "Not":
        operand = expression(node.a, scope)
        return lambda lanes: np.logical_not(operand(lanes))
    if name == "Cast":
        source, dtype = expression(node.value, scope), dtype_of(node)
        return lambda lanes: cast(source(lanes), dtype)
    if name == "Select":
        return _choice(node.condition, node.true_value, node.false_value, scope)
    if name == "BufferLoad":
        return element(node.buffer, node.indices, scope).loader(scope)
    if name == "Ramp":
        return expression(node.base + node.stride * scope.vector_lane, scope)
    if name == "Broadcast":
        return expression(node.value, scope)
    if name == "Call":
        return _call(node, scope)
    raise unknown(f"{name} expression")


def buffer(node: Node, scope: Scope) -> memory.Buffer:
    sizes = [expression(size, scope) for size in node.shape]
    return memory.Buffer(node, sizes, [expression(step, scope) for step in node.strides], scope)


def element(node: Node, indices: Any, scope: Scope) -> Element:
    identity = tuple(map(hash, indices))  # of the IR's nodes
    # As in Python, a negative constant counts from the end.
    indices = [
        index + size if kind(index) == "IntImm" and index.value < 0 else index
        for index, size in zip(indices, node.shape, strict=True)
    ]
    translated = [expression(index, scope) for index in indices]
    return Element(buffer(node, scope), translated, scope.where, identity)


def _variable(var: Node, scope: Scope) -> Expression:
    if var in scope.inlined:
        return expression(scope.inlined[var], scope)
    if var in scope.finished_loops:
        raise KernelError(
            f"a value that depends on `{var}` is used after the loop over `{var}` has ended. "
            "A plain name only stands for an expression: keep a running value in a T.alloc_var"
        )
    slot, vector_lane = scope.slot(var), scope.vector_lane
    if var.dtype.lanes > 1:
        return lambda lanes: lanes.env[slot][vector_lane]
    if scope.parallel_from is None or slot >= scope.parallel_from:
        return lambda lanes: lanes.env[slot]
    what = f"`{var}`, which a T.Parallel loop uses,"
    return lambda lanes: (lanes.outer or lanes).uniform(lanes.env[slot], what)


def _binary(node: Node, scope: Scope) -> Expression:
    a, b, apply = expression(node.a, scope), expression(node.b, scope), BINARY[kind(node)]
    if kind(node) not in ("Add", "Sub", "Mul") or not is_float(dtype_of(node)):
        return lambda lanes: apply(a(lanes), b(lanes))

    def counted(lanes: Lanes) -> Value:
        lanes.block.record.scalar_flops += lanes.active
        return apply(a(lanes), b(lanes))

    return counted


def _short_circuit(node: Node, scope: Scope) -> Expression:
    """`i < n and x[i] > 0` must not read `x[i]` in the lanes that the first half settles."""
    a, b, is_and = expression(node.a, scope), expression(node.b, scope), kind(node) == "And"

    def evaluate(lanes: Lanes) -> Value:
        first = a(lanes)
        undecided = lanes.where(first if is_and else ~first)
        if not undecided.active:
            return first
        return first & b(undecided) if is_and else first | b(undecided)

    return evaluate


def _choice(condition: Node, if_true: Node, if_false: Node, scope: Scope) -> Expression:
    test, yes, no = (expression(node, scope) for node in (condition, if_true, if_false))

    def evaluate(lanes: Lanes) -> Value:
        taken = test(lanes).astype(bool)
        these, those = lanes.where(taken), lanes.where(~taken)
        if not (these.active and those.active):
            return yes(lanes) if these.active else no(lanes)
        return np.where(taken, yes(these), no(those))

    return evaluate


def _call(node: Node, scope: Scope) -> Expression:
    name = operation(node)
    if name == "if_then_else":
        condition, if_true, if_false = node.args
        return _choice(condition, if_true, if_false, scope)
    if name == "infinity":
        infinity = dtype_of(node).type(np.inf)
        return lambda lanes: infinity
    if name in ("launch_thread_idx", "get_lane_idx", *THREAD_GROUPS):
        return _thread_index(node, scope)
    if name in SHUFFLES or name in WARP_REDUCTIONS:
        return _across_warp(node, scope)
    if name == "reinterpret" and node.dtype.lanes > node.args[0].dtype.lanes == 1:
        return _part_of_word(node, scope)
    maths = MATHS.get(name.removeprefix("__"))  # the fast forms, such as `T.__exp`
    if name not in EXACT and name != "reinterpret" and maths is None:
        raise unknown(f"operation `{name}`" + (f" {node.args[0]}" if "extern" in name else ""))
    args, dtype = [expression(arg, scope) for arg in node.args], dtype_of(node)
    if name == "reinterpret":
        return lambda lanes: args[0](lanes).view(dtype)
    if maths is None:
        return lambda lanes: cast(EXACT[name](*(arg(lanes) for arg in args)), dtype)
    return lambda lanes: cast(maths(*(arg(lanes).astype(np.float64) for arg in args)), dtype)


def _part_of_word(node: Node, scope: Scope) -> Expression:
    """One lane of a vector, such as bfloat16x2, that lies packed in an integer, low bits first."""
    word, dtype = expression(node.args[0], scope), dtype_of(node)
    shift = 8 * dtype.itemsize * scope.vector_lane
    return lambda lanes: (word(lanes) >> shift).astype(f"u{dtype.itemsize}").view(dtype)


def _thread_index(node: Node, scope: Scope) -> Expression:
    name = operation(node)
    if scope.parallel_from is not None or (name != "launch_thread_idx" and node.args):
        raise unknown(f"`{name}` inside T.Parallel, or with a warp size of its own")

    def evaluate(lanes: Lanes) -> Value:
        thread = np.arange(lanes.count, dtype=np.int32)
        if name in THREAD_GROUPS:
            return thread // THREAD_GROUPS[name]
        if name == "get_lane_idx":
            return thread % WARP
        axis, dims = node.args[0].value, lanes.block.dims
        return thread // math.prod(dims[:axis]) % dims[axis] if dims[axis] > 1 else np.int32(0)

    return evaluate


def _across_warp(node: Node, scope: Scope) -> Expression:
    name, args = operation(node), [expression(arg, scope) for arg in node.args]
    if scope.parallel_from is not None:
        raise unknown(f"`{name}` inside T.Parallel")

    def require_together(lanes: Lanes, named: Value) -> None:
        """Every lane that the mask names must run the instruction, unless it has returned."""
        if lanes.active == lanes.count:
            return
        thread = np.arange(lanes.count)
        present = np.isin(thread // WARP, thread[lanes.mask] // WARP)
        absent = present & (named >> thread % WARP & 1 == 1) & ~lanes.mask & ~lanes.block.returned
        if absent.any():
            missing = int(absent.argmax())
            waiting = int((lanes.mask & (thread // WARP == missing // WARP)).argmax())
            raise DivergentBarrier(
                f"a shuffle in divergent code: thread {waiting} runs `{name}` "
                f"({lanes.block.where}), and thread {missing} of its warp does not, having left it "
                f"at ({lanes.parted_at(missing)}).\nLet all 32 lanes take part, with a neutral "
                "value in those that have no data"
            )

    def reduce(lanes: Lanes) -> Value:
        require_together(lanes, FULL_MASK)
        warps = np.broadcast_to(args[0](lanes), lanes.count).reshape(-1, WARP)
        return np.repeat(WARP_REDUCTIONS[name](warps, axis=1), WARP).astype(warps.dtype)

    def shuffle(lanes: Lanes) -> Value:
        named, value, operand, width = (arg(lanes) for arg in args)
        require_together(lanes, named.astype(np.int64))
        thread = np.arange(lanes.count)
        lane = thread % width
        source = SHUFFLES[name](lane, operand, width)
        source = thread - lane + np.where((source >= 0) & (source < width), source, lane)
        return np.broadcast_to(value, lanes.count)[np.minimum(source, lanes.count - 1)]

    return shuffle if name in SHUFFLES else reduce

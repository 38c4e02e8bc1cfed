"""Run a Triton kernel in Triton's own interpreter, mended and watched.

Left alone, that interpreter holds bf16 and FP8 as integers and computes with them as such, rounds
wrongly into both, ignores TF32, and reads whatever address it is given. Everything here leans on
private parts of Triton 3.6 and 3.7, and is undone when the launch ends.
"""

import inspect
import itertools
import operator
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton.language as tl

# Triton would import these in the middle of a launch, and they would keep its patches for good.
from triton.compiler import code_generator  # noqa: F401
from triton.experimental import gluon  # noqa: F401
from triton.language import core  # noqa: F401  `_patch_lang` patches the modules that it finds here
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction, interpreter

from tirx_kernels.sim import block_scaled, numerics, triton_syntax
from tirx_kernels.sim.errors import KernelError, OutOfBounds, Unsupported
from tirx_kernels.sim.numerics import Array
from tirx_kernels.sim.records import POLL_SECONDS, Argument, Record
from tirx_kernels.toolchain.launches import TRITON_LOCK

Handle = interpreter.TensorHandle
Stock: Any = interpreter.InterpreterBuilder
_stock_dtype = interpreter._get_np_dtype
_NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_OPERATORS = (
    *("__add__", "__sub__", "__mul__", "__truediv__", "__floordiv__", "__mod__"),
    *("__and__", "__or__", "__xor__", "__lshift__", "__rshift__"),
    *("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"),
)
_UNREFLECTED = "mod", "and", "or", "xor", "lshift", "rshift"


def _dtype(triton_type: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(
        _NARROW.get(triton_type.scalar.name) or _stock_dtype(triton_type)
    )
    return dtype


def _refuse(what: str) -> Callable[..., None]:
    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise Unsupported(f"the simulator does not know Triton's {what}")

    return refuse


def _keeping_origin(name: str) -> Callable[..., Any]:
    """Let pointers remember where they began: a stray one may lie nearer to another tensor."""

    def create(builder: Any, *args: Any) -> Any:
        result = getattr(Stock, name)(builder, *args)
        source = next(arg for arg in args if isinstance(arg, Handle))
        if source.dtype.is_ptr():
            result.attr["origin"] = source.attr.get("origin", source.data)
        return result

    return create


class Builder(Stock):
    """The interpreter calls one method for each operation of Triton's IR."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record = record

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            return _refuse(name.removeprefix("create_"))
        raise AttributeError(name)

    create_extern_elementwise = _refuse("libdevice calls")
    create_inline_asm = _refuse("inline_asm_elementwise")

    create_addptr, create_broadcast, create_expand_dims, create_splat = map(
        _keeping_origin, ("create_addptr", "create_broadcast", "create_expand_dims", "create_splat")
    )

    def get_bf16(self, value: float) -> Any:
        return Handle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def cast_impl(self, source: Any, to: Any, rounding: Any = None) -> Any:
        toward_zero = rounding is not None and rounding.name == "RTZ"
        return Handle(numerics.cast(source.data, _dtype(to), toward_zero=toward_zero), to.scalar)

    create_fp_to_fp = cast_impl

    def create_maxnumf(self, a: Any, b: Any) -> Any:
        return self.binary_op(a, b, np.fmax)  # a GPU's max skips a NaN

    def create_minnumf(self, a: Any, b: Any) -> Any:
        return self.binary_op(a, b, np.fmin)

    def binary_op(self, a: Any, b: Any, operation: Any) -> Any:
        result = super().binary_op(a, b, operation)
        if operation in (np.add, np.subtract, np.multiply) and a.dtype.is_floating():
            self.record.scalar_flops += result.data.size
        if result.data.dtype == bool:  # a comparison, which would keep the type of its operands
            return Handle(result.data, tl.int1)
        return result

    def create_fma(self, a: Any, b: Any, c: Any) -> Any:
        self.record.scalar_flops += 2 * c.data.size
        exact = a.data.astype(np.float64) * b.data.astype(np.float64) + c.data.astype(np.float64)
        return Handle(exact.astype(c.data.dtype), c.dtype.scalar)

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, _imprecise: int) -> Any:
        total = self.record.multiply(a.data, b.data, acc.data, tf32=precision.name == "TF32")
        return Handle(total, acc.dtype.scalar)

    def create_dot_scaled(
        self, a: Any, a_scales: Any, a_format: Any, b: Any, b_scales: Any, b_format: Any,
        _fast_math: bool, a_along_k: bool, b_along_k: bool, acc: Any,
    ) -> Any:  # fmt: skip
        if not (a_along_k and b_along_k):
            raise Unsupported("the simulator needs tl.dot_scaled's codes packed along K")
        left = block_scaled.decode(a.data, getattr(a_scales, "data", None), a_format.name)
        right = block_scaled.decode(b.data.mT, getattr(b_scales, "data", None), b_format.name)
        return Handle(self.record.multiply(left, right.mT, acc.data, tf32=False), acc.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        self._touch("load", pointers, mask.data)
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        self._touch("store", pointers, mask.data)
        return super().create_masked_store(pointers, value, mask, *args)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        self._touch("atomic", pointers, mask.data)
        if value.dtype == tl.bfloat16:
            raise Unsupported(
                "the simulator does not know Triton's atomics on bf16, which round after every "
                "term: add into an fp32 tensor, and convert that afterwards"
            )
        return super().create_atomic_rmw(op, pointers, value, mask, *args)

    def create_atomic_cas(self, pointers: Any, *args: Any) -> Any:
        self._touch("atomic", pointers, True)
        return super().create_atomic_cas(pointers, *args)

    def _touch(self, access: str, pointers: Any, mask: Any) -> None:
        """Check and count an access, before the interpreter makes it for real."""
        active = np.broadcast_to(np.asarray(mask), pointers.data.shape)
        addresses = pointers.data[active].view(np.int64)
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        if access != "store":
            self.record.bytes_read += addresses.size * width
        if access != "load":
            self.record.bytes_written += addresses.size * width
        stray = np.ones(addresses.size, bool)
        for argument in self.record.arguments.values():
            inside = (addresses >= argument.start) & (addresses <= argument.end - width)
            stray &= ~inside
            if access != "load":
                for byte in range(0, width, argument.flat.itemsize):
                    offsets = addresses[inside] + byte - argument.start
                    argument.stamps[offsets // argument.flat.itemsize] = self.record.stamp()
        if stray.any():
            raise self._out_of_bounds(access, pointers, addresses, stray)

    def _out_of_bounds(
        self, access: str, pointers: Any, addresses: Array, stray: Array
    ) -> OutOfBounds:
        origin = pointers.attr.get("origin", addresses).astype(np.int64)

        def distance(argument: Argument) -> int:
            gaps = np.maximum(argument.start - origin, origin - argument.end + 1)
            return max(0, int(gaps.min()))

        meant = min(self.record.arguments.values(), key=distance)
        offset = (int(addresses[stray][0]) - meant.start) // meant.flat.itemsize
        name, shape, last = meant.name, list(meant.tensor.shape), meant.flat.size - 1
        if offset < 0:
            place = f"{name} - {-offset}, before the first element of {name} {shape}"
        elif last < 0:
            place = f"{name} + {offset}, and {name} {shape} is empty"
        else:
            place = f"{name} + {offset}, but the last element of {name} {shape} is {name} + {last}"
        action = "an atomic" if access == "atomic" else f"a {access}"
        return OutOfBounds(
            f"out of bounds: in program {self.grid_idx}, {action} reaches {place}. "
            + _likely_cause(pointers.data.astype(np.int64), meant)
        )


def _likely_cause(tile: Array, meant: Argument) -> str:
    """Judge by how a tile of addresses lies on the tensor: a mask mends only an overhang."""
    shape, strides = meant.tensor.shape, meant.tensor.stride()
    sizes = {stride: size for stride, size in zip(strides, shape, strict=True) if size > 1}
    divides = []
    for axis, extent in enumerate(tile.shape):
        steps = np.unique(np.diff(tile, axis=axis)) // meant.flat.itemsize
        if not steps.any():
            continue
        step = abs(int(steps[0])) if len(steps) == 1 else None
        if step and step not in strides and len(shape) == tile.ndim == 2:
            return (
                f"The tile's {('rows', 'columns')[axis]} lie {step} elements apart, but "
                f"{meant.name} has the strides {strides}: is an index multiplied by the wrong size?"
            )
        divides.append(step in sizes and sizes[step] % extent == 0)
    if divides and all(divides):
        return (
            "Whole tiles fit this shape, so none should hang over an edge: are the offsets, "
            "the grid and the loop's bounds right?"
        )
    return "Does its mask cover every edge? If so, look at its offsets."


def _globaltimer() -> Any:
    """The host's clock. Whoever reads it is waiting for another process, which gets a turn."""
    time.sleep(POLL_SECONDS)
    return tl.tensor(Handle(np.array([time.monotonic_ns()], np.int64), tl.int64), tl.int64)


def _python_of(kernel: Any) -> Callable[..., Any]:
    return triton_syntax.rewritten(kernel.fn)


def _yielding_to_tensors(name: str) -> Callable[[Any, Any], Any]:
    """`CONSTANT * tile` is a tile. Only the compiler knows that; `tl.constexpr` would wrap it."""
    stock, plain = getattr(tl.constexpr, name), getattr(operator, name)
    return lambda a, b: plain(a.value, b) if isinstance(b, tl.tensor) else stock(a, b)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    """`step % CONSTANT`, where a loop's counter is a Python int. `tl.constexpr` lacks some."""
    return lambda a, b: getattr(operator, f"__{name}__")(b, a.value)


@contextmanager
def _interpreting(builder: Builder) -> Iterator[None]:
    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return _python_of(helper)(*args, **kwargs)

    def sum_in_fp32(reduction: Any, x: Any) -> Any:  # one by one, bf16 would lose most terms
        data = x.handle.data
        if x.dtype.is_floating():
            builder.record.scalar_flops += data.size
            data = data.astype(np.float32) if data.itemsize < 4 else data
        total = np.sum(data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(total, x.dtype)

    def dot_scaled(*args: Any, stock: Any = interpreter.interpreter_semantic.dot_scaled) -> Any:
        return stock(*(tl.constexpr(arg) if isinstance(arg, str) else arg for arg in args))

    methods: dict[str, Any] = {  # such as `x.sum(0)`
        name: lambda *args, _helper=member, **kwargs: call(_helper, *args, **kwargs)
        for name, member in vars(tl.tensor).items()
        if isinstance(member, JITFunction)
    }
    operators: dict[str, Any] = {name: _yielding_to_tensors(name) for name in _OPERATORS}
    operators |= {f"__r{name}__": _reflected(name) for name in _UNREFLECTED}
    stubs = {n: _refuse(f"libdevice.{n}") for n, _ in inspect.getmembers(libdevice, callable)}
    with ExitStack() as stack:
        for patched in (
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # "All-NaN slice"
            patch.object(interpreter, "_get_np_dtype", _dtype),
            patch.object(interpreter, "interpreter_builder", builder),
            patch.object(interpreter.interpreter_semantic, "builder", builder),
            patch.object(interpreter.interpreter_semantic, "dot_scaled", dot_scaled),
            patch.object(interpreter.ReduceOps, "sum", sum_in_fp32),
            patch.object(JITFunction, "__call__", call),
            patch.multiple(tl.tensor, **methods),
            patch.multiple(tl.constexpr, create=True, **operators),
            patch.object(cuda, "globaltimer", _globaltimer),
            # Here a launch begins only when the one before it has ended.
            patch.multiple(cuda, gdc_wait=lambda: None, gdc_launch_dependents=lambda: None),
            patch.dict(vars(libdevice), stubs),
        ):
            stack.enter_context(patched)
        scope = interpreter._patch_lang(_python_of)
        stack.callback(scope.restore)
        scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        yield


def _to_triton(value: Any) -> Any:
    if isinstance(value, bool | float):
        return interpreter.interpreter_semantic.to_tensor(value)
    return interpreter._implicit_cvt(value)


def run(record: Record) -> None:
    """Run the programs of `record.launch` one after another."""
    launch: Any = record.launch
    kernel = launch.kernel
    if kernel.is_gluon():
        raise Unsupported("the simulator does not know Gluon kernels")
    record.expose_tensors()
    named = {name: value for name, value in launch.kwargs.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*launch.args, **named)
    bound.apply_defaults()
    grid = tuple(launch.grid(bound.arguments) if callable(launch.grid) else launch.grid)
    grid += (1,) * (3 - len(grid))
    builder = Builder(record)
    builder.set_grid_dim(*grid)
    with TRITON_LOCK, _interpreting(builder):  # Triton is patched for all threads
        body = _python_of(kernel)
        values = [
            value if param.is_constexpr else _to_triton(value)
            for param, value in zip(kernel.params, bound.arguments.values(), strict=True)
        ]
        try:
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                builder.set_grid_idx(x, y, z)
                before = record.matrix_flops + record.scalar_flops
                body(*values)
                flops = record.matrix_flops + record.scalar_flops - before
                record.longest_program = max(record.longest_program, flops)
                record.blocks += 1
        except KernelError as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename == launch.source_file]
            error.where = f"{own[-1].filename}:{own[-1].lineno}" if own else ""
            raise

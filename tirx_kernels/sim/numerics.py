"""Number formats, and conversions between them as a GPU does them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tirx_kernels.sim.errors import Unsupported

Array = NDArray[Any]

_ALIASES = {"float8_e4m3": "float8_e4m3fn", "uint1": "bool", "tfloat32": "float32"}
_ALIASES["custom[tfloat32]"] = "float32"  # how TileLang prints it


@functools.cache
def _by_name(name: str) -> np.dtype[Any]:
    name = _ALIASES.get(name, name)
    try:
        if name.startswith(("float4", "float6", "int4", "uint4")):
            raise TypeError("NumPy would not pack it")
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise Unsupported(f"the simulator does not know the type {name}") from None


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    """The NumPy type for one of PyTorch's or TileLang's."""
    return _by_name(str(dtype).removeprefix("torch."))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iub"


def cast(value: Any, dtype: np.dtype[Any], *, toward_zero: bool = False) -> Any:
    """Round to nearest even. FP8 saturates at its largest finite value."""
    if value.dtype == dtype:
        return value
    if is_float(dtype) and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        value = np.clip(value.astype(np.float32), -largest, largest)
    rounded = value.astype(dtype)
    if toward_zero:  # one step down in the bits is one step down in magnitude
        grew = np.abs(rounded.astype(np.float64)) > np.abs(value.astype(np.float64))
        rounded = (rounded.view(f"u{dtype.itemsize}") - grew).view(dtype)
    return rounded


def poison(shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Memory that nothing wrote: NaN, or for integers a value too large to pass for a count."""
    if is_float(dtype):
        return np.full(shape, np.nan, dtype)
    return np.full(shape, 0x7B7B7B7B7B7B7B7B >> (64 - 8 * dtype.itemsize)).astype(dtype)

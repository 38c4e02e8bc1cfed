"""Where a call in the simulator would make the host wait for a GPU.

In the simulator every tensor is on the CPU, and reading one is free. So we follow which of them
stand for the GPU's memory: the inputs, whatever a kernel was given, and copies of those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from grader.worker.ledger import COPIES

READS = {
    **{name: f".{name}()" for name in ("item", "tolist", "numpy", "cpu")},
    **{f"__{name}__": f"{name}() of a tensor" for name in ("int", "float")},
    **dict.fromkeys(("__repr__", "__format__"), "printing a tensor"),
    **dict.fromkeys(("__array__", "__dlpack__"), "handing a tensor to NumPy"),
    "__bool__": "a tensor as a condition",
    "__index__": "a tensor as a size or an index",
}


class Waits(TorchFunctionMode):
    """A function mode, because `.tolist()` and `.numpy()` read memory without any operator."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []
        self._on_device: dict[int, object] = {}  # holds each storage, so no address is reused

    def place(self, values: object) -> None:
        self._on_device |= {storage.data_ptr(): storage for storage in _storages(values)}

    def _holds(self, values: object) -> bool:
        return any(storage.data_ptr() in self._on_device for storage in _storages(values))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = READS.get(getattr(func, "__name__", ""))
        if not (read and self._holds(args[0])):
            return func(*args, **(kwargs or {}))
        before = self.found
        self.found = []  # the operators under this read would report it again
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.found = [*before, read]

    def note_operator(self, name: str, args: Any, result: object) -> None:
        """PyTorch also reads by itself, as in `x[:count]`."""
        if name == "_local_scalar_dense" and self._holds(args):
            self.found.append("a tensor as a number")
        elif name in COPIES and self._holds(args):
            self.place(result)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def synchronize(device: object = None) -> None:
            self.found.append("torch.cuda.synchronize()")

        with self, patch.object(torch.cuda, "synchronize", synchronize):
            yield


def _storages(values: object) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if type(x) is Tensor and x.numel()]

"""A second stream, whose blocks get an SM before those of the caller's that are still waiting."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


@functools.cache
def second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def fork(device: torch.device | None) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields `urgently`, under which launches overtake what the caller has launched since the fork.

    The caller's later launches wait for them. Without a GPU, all run in turn.
    """
    if device is None or device.type != "cuda":
        yield nullcontext
        return
    own, second = torch.cuda.current_stream(), second_stream(device)

    @contextmanager
    def urgently() -> Iterator[None]:
        with torch.cuda.stream(second):
            yield
        own.wait_stream(second)

    second.wait_stream(own)
    try:
        yield urgently
    finally:  # memory that was allocated on the second stream goes back to it, maybe still in use
        second.wait_stream(own)

"""The transport within a machine: kernels write into the peers' memory, and raise flags there.

No rank waits before it has launched everything that others wait for, so none can deadlock.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tirx_kernels.comm import dispatch
from tirx_kernels.comm.streams import second_stream
from tirx_kernels.comm.team import RankMissing, Team
from tirx_kernels.comm.windows import Window, Windows
from tirx_kernels.gemm import gemm

# The GEMM spins while it waits, so it must leave these to the kernels that its peers wait for.
SENDING_SMS = 4


class PeerMemory:
    def __init__(self, team: Team, windows: Windows, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.device, self.timeout = team.rank, team.size, device, timeout
        self.open = functools.partial(windows.open, device=device, timeout=timeout)
        self.nanoseconds = int(timeout * 1e9)
        self.own: Window | None = None

    def gather_multiply(self, a: Tensor, w: Tensor, rows: Sequence[int]) -> Tensor:
        total, first, like = sum(rows), sum(rows[: self.rank]), [(a.shape[1], a.dtype)]
        windows = self.open(total, like)
        own, c = windows[self.rank], a.new_empty((total, len(w)))
        (gathered,) = own.matrices(total, like)
        # A rank multiplies its own rows and then the next rank's, so the one before comes first.
        with self._beside():
            for step in range(1, self.size):
                peer = windows[self.rank - step]
                (target,) = peer.matrices(total, like)
                dispatch.put(a, None, target, peer.flags(), first=first, sms=SENDING_SMS)
        dispatch.gated_multiply(
            gathered, a, w.T, c, own.flags(), own.late,
            first=first, spare=SENDING_SMS * (self.size > 1), nanoseconds=self.nanoseconds,
        )  # fmt: skip
        self.own = own
        return c

    def multiply_scatter(self, a: Tensor, w: Tensor, rows: Sequence[int]) -> Tensor:
        """Each tile crosses the link as the GEMM stores it, while the next is being computed."""
        like, slices = [(len(w), a.dtype)], a.split(list(rows))
        windows = self.open(self.size * max(rows), like)

        def parts(rank: int) -> Tensor:
            (matrix,) = windows[rank].matrices(self.size * rows[rank], like)
            return matrix.view(self.size, rows[rank], len(w))

        for target in self._in_turn(windows):
            gemm(slices[target], w.T, out=parts(target)[self.rank])
        return parts(self.rank)

    def exchange(
        self, tensors: Sequence[Tensor], order: Tensor | None, counts: Sequence[Sequence[int]],
        keep: bool,
    ) -> list[Tensor]:  # fmt: skip
        likes = [(x.shape[1], x.dtype) for x in tensors]
        due = [sum(column) for column in zip(*counts, strict=True)]
        windows, bounds = self.open(max(due), likes), [0, *itertools.accumulate(counts[self.rank])]
        for target in self._in_turn(windows):
            run = slice(bounds[target], bounds[target + 1])
            first = sum(each[target] for each in counts[: self.rank])
            for x, matrix in zip(
                tensors, windows[target].matrices(due[target], likes), strict=True
            ):
                chosen = (x[run], None) if order is None else (x, order[run])
                dispatch.put(*chosen, matrix, None, first=first)
        results = windows[self.rank].matrices(due[self.rank], likes)
        return [x.clone() for x in results] if keep and self.size > 1 else results

    def finish(self) -> None:
        """Wait for this rank's kernels, after which its part in every window is over."""
        if self.size == 1 or self.own is None:
            return
        if self.device.type == "cuda":
            torch.cuda.current_stream().wait_stream(second_stream(self.device))
        if self.own.late.item():
            raise RankMissing(
                f"rank {self.rank} waited {self.timeout:g} s for data from a rank that began this "
                "call, and then died or stalled; raise timeout if it is only slow"
            )

    def _in_turn(self, windows: list[Window]) -> Iterator[int]:
        """Each rank to write to, this one last. Afterwards, all have written to this one."""
        for step in range(1, self.size):  # in each step, every rank has one sender
            yield (target := (self.rank + step) % self.size)
            dispatch.signal(windows[target].flags())
        yield self.rank
        self.own = own = windows[self.rank]
        if self.size > 1:
            dispatch.wait(own.flags(), own.late, count=self.size - 1, nanoseconds=self.nanoseconds)

    @contextmanager
    def _beside(self) -> Iterator[None]:
        """On a second stream. The simulator has none, and runs each launch at once."""
        if self.device.type != "cuda":
            yield
            return
        stream = second_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield

"""Keep the consumers' warpgroups out of step, so that they want different units at any time."""

import tilelang.language as T
from tvm.tirx import PrimExpr

from tirx_kernels.tirx_lite.roles import WARPGROUP, Roles

FIRST_BARRIER = 2  # 0 is the whole block's, and 1 the epilogue's


class Turns:
    """A turn goes round the warpgroups: `take()` it, issue products, `give()` it to the next.

    Each warpgroup waits at a numbered barrier of its own, at which the one before it arrives. All
    must take equally many turns. Turns are for speed alone: do not guard memory with them.
    """

    def __init__(self, roles: Roles, wanted: bool = True) -> None:
        self.groups, self.wanted = roles.warpgroups, wanted and roles.warpgroups > 1

    def _barrier(self, ahead: int) -> PrimExpr:
        return FIRST_BARRIER + (T.get_thread_binding() // WARPGROUP + ahead) % self.groups

    @T.inline
    def begin(self) -> None:
        """Once, by all consumers: the last warpgroup gives the first its turn."""
        if self.wanted:
            if T.get_thread_binding() >= (self.groups - 1) * WARPGROUP:
                T.named_barrier_arrive(FIRST_BARRIER, 2 * WARPGROUP)

    @T.inline
    def take(self) -> None:
        if self.wanted:
            T.sync_threads(self._barrier(0), 2 * WARPGROUP)

    @T.inline
    def give(self) -> None:
        if self.wanted:
            T.named_barrier_arrive(self._barrier(1), 2 * WARPGROUP)

"""A ring of shared-memory slots between a producer and its consumers."""

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import BufferLoad, PrimExpr

from tirx_kernels.tirx_lite.roles import WARP, Roles


class Ring:
    """Hands slots back and forth with two mbarriers each.

        producer:  acquire(step), copy into slot(step) on landed(step), publish(step)
        consumer:  wait(step),    read slot(step),                      release(step)

    `step` counts fills since the kernel began, so it names both a slot and that slot's lap.
    """

    def __init__(
        self, stages: int, roles: Roles, name: str = "ring", publishers: int = WARP
    ) -> None:
        """`publishers` threads call `publish` for each step."""
        self.stages = stages
        self.full = IRBuilder.name(f"{name}_full", T.alloc_barrier([publishers] * stages))
        consumer_warps = roles.consumers // WARP
        self.empty = IRBuilder.name(f"{name}_empty", T.alloc_barrier([consumer_warps] * stages))

    def slot(self, step: PrimExpr) -> PrimExpr:
        return step % self.stages

    def lap(self, step: PrimExpr) -> PrimExpr:
        return step // self.stages & 1

    def acquire(self, step: PrimExpr) -> PrimExpr:
        # A fresh barrier reads as "the odd lap is over", so the first lap does not wait.
        return T.mbarrier_wait_parity(self.empty[self.slot(step)], self.lap(step) ^ 1)

    def landed(self, step: PrimExpr) -> BufferLoad:
        """The barrier on which this step's TMA copies count their bytes."""
        return self.full[self.slot(step)]

    def publish(self, step: PrimExpr) -> PrimExpr:
        return T.mbarrier_arrive(self.full[self.slot(step)])

    def wait(self, step: PrimExpr) -> PrimExpr:
        return T.mbarrier_wait_parity(self.full[self.slot(step)], self.lap(step))

    @T.inline
    def release(self, step: PrimExpr) -> None:
        if T.get_thread_binding() % WARP == 0:  # a warp's wgmma ends for all its lanes at once
            T.mbarrier_arrive(self.empty[self.slot(step)])

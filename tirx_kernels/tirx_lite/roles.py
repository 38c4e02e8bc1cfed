"""Who does what in a block: some warpgroups compute, and one warp feeds them."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import PrimExpr

WARP = 32
WARPGROUP = 128  # the four warps that issue one wgmma together
REGISTER_FILE = 64 * 1024
PAIRED_REGISTERS = 128  # a thread's at launch, when two blocks of two warpgroups are resident

# Pass configs for a kernel with roles of its own: TileLang must add neither roles nor barriers.
HAND_SYNCHRONISED = {"tl.disable_warp_specialized": True, "tl.disable_thread_storage_sync": True}


@dataclass(frozen=True)
class Roles:
    """The first `warpgroups` warpgroups consume. The first warp after them produces.

    Registers change hands by the warpgroup, so the producer brings three idle warps along.
    """

    warpgroups: int
    producer_registers: int = 40  # enough for addresses and counters

    @property
    def consumers(self) -> int:
        return self.warpgroups * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    def is_consumer(self) -> PrimExpr:
        return T.get_thread_binding() < self.consumers

    def is_producer(self) -> PrimExpr:
        """Ask among the threads that do not consume."""
        return T.get_thread_binding() < self.consumers + WARP

    def is_courier(self) -> PrimExpr:
        """The warp after the producer, which empties an `Outbox`. Ask among the remaining ones."""
        return T.get_thread_binding() < self.consumers + 2 * WARP

    @T.inline
    def give_registers(self) -> None:
        if self.warpgroups > 1:  # a lone consumer already has all that a thread can address
            T.set_max_nreg(self.producer_registers, 0)

    @T.inline
    def take_registers(self) -> None:
        if self.warpgroups > 1:
            spare = REGISTER_FILE - WARPGROUP * self.producer_registers
            T.set_max_nreg(spare // self.consumers // 8 * 8, 1)


@dataclass(frozen=True)
class PairedRoles(Roles):
    """With half the register file to a block, even a lone consumer needs the producer's share."""

    def give_registers(self) -> None:
        T.evaluate(T.set_max_nreg(self.producer_registers, 0))

    def take_registers(self) -> None:
        T.evaluate(T.set_max_nreg(2 * PAIRED_REGISTERS - self.producer_registers, 1))

"""Rules on how a result was reached, judged on the kernels that a function really launched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

LANGUAGES = {"triton": "Triton", "tilelang": "TileLang"}


@dataclass(frozen=True)
class Launched:
    """One launch as the worker saw it: simulated, and for the judged call also compiled."""

    name: str
    language: str
    from_library: bool
    matrix_flops: int = 0
    scalar_flops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_rewritten: int = 0  # those among them that went where this launch had written before
    products: Sequence[Sequence[str]] = ()  # (operands, accumulator)
    tile: Sequence[int] = ()
    blocks: int = 0
    longest_program: int = 0  # its FLOPs; for Triton alone
    threads: int = 0  # this and the next six are for TileLang alone
    per_thread: bool = False
    tile_accesses: int = 0
    accesses: Sequence[dict[str, Any]] = ()  # the fields of each `sim.Access`
    roles: int = 0  # groups with no thread in common that load or multiply
    in_flight: int = 0  # the most stages of one buffer that are being loaded at once, as modelled
    overlapped: float = 0  # the share of products during which a load is under way, as modelled
    instructions: dict[str, int] = field(default_factory=dict)
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0

    @property
    def flops(self) -> int:
        return self.matrix_flops + self.scalar_flops


@dataclass(frozen=True)
class Evidence:
    arch: str
    shared_limit: int
    launches: Sequence[Launched]
    least_flops: int
    input_bytes: int
    output_bytes: int
    copies: Sequence[str] = ()  # the operations by which PyTorch moved data
    waits: Sequence[str] = ()  # what would make the host wait for a GPU

    def carried_by(self, counts: Callable[[Launched], bool]) -> bool:
        """Whether such kernels do the problem's work, and are not a token beside others."""
        chosen = [launch for launch in self.launches if counts(launch)]
        return bool(chosen) and sum(launch.flops for launch in chosen) >= self.least_flops


Rule = Callable[[Evidence], str | None]  # what is wrong, or None


def written_in(language: str) -> Rule:
    def rule(evidence: Evidence) -> str | None:
        if evidence.carried_by(lambda launch: launch.language == language):
            return None
        return f"this exercise asks for a {LANGUAGES[language]} kernel, and another does the work"

    return rule


def uses(*families: str, advice: str) -> Rule:
    """One of these families of instructions must stand in the kernels that do the work."""

    def rule(evidence: Evidence) -> str | None:
        if evidence.carried_by(lambda launch: any(map(launch.instructions.get, families))):
            return None
        wanted = " or ".join(families)
        return (
            f"compiled for {evidence.arch}, the kernel that does the work has no {wanted}: {advice}"
        )

    return rule


def tensor_cores(operands: str) -> Rule:
    matrix_instruction = uses(
        "mma", "wgmma", "tcgen05.mma", advice="multiply tiles with `tl.dot` or `T.gemm`"
    )

    def rule(evidence: Evidence) -> str | None:
        found = {kind for launch in evidence.launches for kind, _ in launch.products}
        if others := sorted(found - {operands}):
            return f"the tiles are multiplied as {others[0]}; keep them {operands} for full speed"
        if complaint := matrix_instruction(evidence):
            return complaint
        if sum(launch.matrix_flops for launch in evidence.launches) < evidence.least_flops:
            return "tensor cores do only a part of the product; the rest is done element by element"
        return None

    return rule


def no_spills(evidence: Evidence) -> str | None:
    for launch in evidence.launches:
        if launch.spill_bytes:
            return (
                f"on {evidence.arch}, {launch.name} runs out of registers and spills "
                f"{launch.spill_bytes} bytes a thread to memory: use a smaller tile, more warps, "
                "or fewer stages in a short loop"
            )
    return None


def fused(evidence: Evidence) -> str | None:
    written = sum(launch.bytes_written for launch in evidence.launches)
    if len(evidence.launches) == 1 and written <= evidence.output_bytes:
        return None
    return (
        f"{len(evidence.launches)} launch(es) write {written:,} bytes for a result of "
        f"{evidence.output_bytes:,}: finish the values in registers, and store them once"
    )


def waiting_at(waits: Sequence[str]) -> str:
    return f"waits for the GPU, at {' and '.join(waits)}"


def never_waits(evidence: Evidence) -> str | None:
    if not evidence.waits:
        return None
    return (
        f"the host {waiting_at(evidence.waits)}. That drains the queue of launches, and cannot be "
        "captured in a CUDA graph. Size grids and buffers by shapes alone, and let the kernels "
        "load the values"
    )


def fits_shared_memory(evidence: Evidence) -> str | None:
    """Applies to every exercise."""
    for launch in evidence.launches:
        if launch.shared_bytes > evidence.shared_limit:
            return (
                f"{launch.name} compiles, but could not start: it needs "
                f"{launch.shared_bytes / 1024:.0f} KB of shared memory, and {evidence.arch} has "
                f"{evidence.shared_limit // 1024}. Use smaller tiles or fewer stages"
            )
    return None

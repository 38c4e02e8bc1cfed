"""The units of the runner's work. They hold names, so that other processes can run them."""

import contextlib
import dataclasses
import hashlib
import importlib
import shlex
from pathlib import Path
from typing import Any

import torch

import tirx_kernels
from tirx_kernels import sim, toolchain
from tirx_kernels.bench_suite import autotuning, battery, benchmark, own, stress
from tirx_kernels.bench_suite.spec import Case, Operator, empty_draw, random_draw
from tirx_kernels.bench_suite.workers import Rows
from tirx_kernels.toolchain import Architecture, Compiled, descriptors


def operators() -> dict[str, Operator]:
    """The registry: whatever the families' `cases.py` declare."""
    modules = (importlib.import_module(f"tirx_kernels.{f}.cases") for f in tirx_kernels.FAMILIES)
    return {operator.name: operator for module in modules for operator in module.OPERATORS}


def address(operator: Operator) -> str:
    """What `find` takes: its name, after its file if it is not the library's."""
    ours = operator.family in tirx_kernels.FAMILIES
    return operator.name if ours else f"{operator.family}::{operator.name}"


def find(address: str) -> Operator:
    file, _, name = address.rpartition("::")
    return next(op for op in own.load(Path(file)) if op.name == name) if file else operators()[name]


@dataclasses.dataclass(frozen=True)
class _Job:
    address: str
    case_name: str | None
    arch: Architecture

    def case(self) -> Case:
        return find(self.address).cases[str(self.case_name)]

    def row(self, **more: object) -> dict[str, Any]:
        named = {"operator": find(self.address).name, "case": self.case().name}
        return named | {"arch": self.arch.name, **more}

    def failed(self, why: Exception | str) -> Rows:
        message = why if isinstance(why, str) else f"{type(why).__name__}: {why}"
        return [self.row(status="failed", message=message)]


@dataclasses.dataclass(frozen=True)
class Test(_Job):
    """Without a name, the case is drawn from the seed."""

    device: str
    seed: int = 0
    stressed: bool = False

    def case(self) -> Case:
        return find(self.address).draw(self.seed) if self.case_name is None else super().case()

    def run(self) -> Rows:
        call = find(self.address), self.case(), self.arch, self.device, self.seed
        excess = battery.check(*call)
        if self.stressed:
            stress.check(*call)
        return [self.row(status="passed", error_share=round(excess, 3))]

    def failed(self, why: Exception | str) -> Rows:
        words = [self.address.rpartition("::")[0] or self.address, "--arch", self.arch.name]
        words += ["--seed", str(self.seed)] + ["--draws", "1"] * (self.case_name is None)
        words += ["--case", self.case().name]
        words += ["--stress"] * self.stressed + ["--simulate"] * (self.device == "cpu")
        repeat = f"python -m tirx_kernels test {shlex.join(words)}"
        return [row | {"repeat": repeat} for row in super().failed(why)]


class Warm(_Job):
    """Fill the compilers' disk caches. There is a row only for a failure."""

    def run(self) -> Rows:
        operator, case = find(self.address), self.case()
        with contextlib.suppress(torch.OutOfMemoryError):  # it is timed with the card to itself
            inputs = case.inputs(random_draw("cuda", seed=0))
            case.bind(operator.function)(*inputs)
            with autotuning.candidates_together():
                for work, _ in benchmark.stage_peers(operator, case, inputs).values():
                    work()
        torch.cuda.synchronize()
        return []


def _kernels(operator: Operator, case: Case, arch: Architecture) -> list[Compiled]:
    function = case.bind(operator.function)
    if not operator.reads_back:
        with toolchain.compiling(arch) as kernels:
            inputs = case.inputs(empty_draw)
            battery.gradients(function, case, inputs) if case.gradients else function(*inputs)
        return kernels
    if case.gpu_only or case not in operator.tests:  # too large to simulate
        return []
    with sim.simulate(arch) as records:
        function(*case.inputs(random_draw("cpu", seed=0)))
    return [record.launch.compile(arch) for record in records]


def _fault(kernel: Compiled) -> str:
    if not kernel.fits:
        return f"{kernel.name} needs too much shared memory"
    if kernel.language == "triton" and kernel.count("wgmma"):  # TileLang has a newer ptxas
        if found := descriptors.garbled(kernel.sass):
            return f"ptxas garbled a descriptor of {found[0]} in {kernel.name}; change its tiles"
    return ""


class Inspect(_Job):
    def run(self) -> Rows:
        case = self.case()
        arch = dataclasses.replace(self.arch, sms=case.sms or self.arch.sms)
        kernels = _kernels(find(self.address), case, arch)
        return [
            self.row(
                status="failed" if fault else "passed",
                message=fault,
                kernel=kernel.name,
                language=kernel.language,
                digest=hashlib.sha256(kernel.source.encode()).hexdigest()[:12],
                threads=kernel.threads,
                registers=kernel.registers,
                spill_bytes=kernel.spill_bytes,
                shared_bytes=kernel.shared_bytes,
                shared_limit=arch.shared_bytes,
                instructions=kernel.instructions,
            )
            for kernel, fault in zip(kernels, map(_fault, kernels), strict=True)
        ]

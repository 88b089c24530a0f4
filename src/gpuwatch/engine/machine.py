"""The engine's side of the machine: its faults, and how they bear on jobs."""

import time
from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.diagnosis.machine.bearing import likely_cause, uses_adapter
from gpuwatch.diagnosis.machine.diagnose import MachineDiagnosis
from gpuwatch.diagnosis.wording.links import what_was_checked
from gpuwatch.diagnosis.wording.machine import caused_by, machine_finding
from gpuwatch.diagnosis.wording.pods import named_in
from gpuwatch.model.incidents import Finding, Incident
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineState
from gpuwatch.model.memory import MemoryPast
from gpuwatch.model.report import Source
from gpuwatch.sensors.gpus.amd import AmdSensor
from gpuwatch.sensors.gpus.nvidia import NvidiaSensor
from gpuwatch.sensors.kernel_log import KernelLog
from gpuwatch.sensors.machine import MachineSensor


class MachineWatch:
    def __init__(
        self, host: str, config: Config, nvidia: NvidiaSensor | None, *, backlog: bool
    ) -> None:
        amd, log = AmdSensor(config.gpus.timeout), KernelLog(backlog=backlog)
        self.sensor = MachineSensor(host, nvidia or NvidiaSensor(config.for_machine), amd, log)
        self.sensor.ask()
        self._diagnosis = MachineDiagnosis(config.for_machine)
        self.state = MachineState(
            host, "", Source("gpus", "failed", "waiting for the first reading")
        )

    def configure(self, config: Config) -> None:
        self._diagnosis.configure(config.for_machine)
        self.sensor.configure(config.for_machine)

    def diagnose(self, state: MachineState, now: float) -> list[Finding]:
        self.state = state = self._diagnosis.named(state)
        verdicts = self._diagnosis.diagnose(state, now)
        found = [machine_finding(verdict, state.host, state.source) for verdict in verdicts]
        pods = {(state.host, use.pid): use.pod for use in state.processes if found and use.pod}
        return [named_in(finding, pods) for finding in found] if pods else found

    @property
    def rising(self) -> set[int]:
        return self._diagnosis.leaks.rising

    def memory_past(self) -> MemoryPast:
        return self._diagnosis.memory_past(time.monotonic())

    def recall(self, incidents: Iterable[Incident]) -> None:
        self._diagnosis.recall(incidents)

    def sees(self, incident: Incident) -> bool:
        return self._diagnosis.sees(incident, self.state)

    @property
    def undecided(self) -> frozenset[Hashable]:
        return frozenset(self._diagnosis.undecided)

    def is_on_a_device_of(self, finding: Finding, jobs: Sequence[JobState]) -> bool:
        used = self._diagnosis.gpus_of({pid for job in jobs for pid in job.pids})
        if finding.adapter is not None:
            return any(uses_adapter(job, finding.adapter) is not False for job in jobs)
        return any(gpu.identity in used for gpu in finding.gpus)

    def explain(self, finding: Finding, job: JobState, faults: Iterable[Incident]) -> Finding:
        """Adds the state of the job's GPUs, and a fault of a device it uses as the likely cause."""
        pids = {*job.pids, *(culprit.pid for culprit in finding.culprits)}
        if finding.kind is Kind.STRAGGLER:
            pids = {culprit.pid for culprit in finding.culprits}
        used, gpus = self._diagnosis.gpus_of(pids), self.state.gpus
        finding = replace(finding, gpus=tuple(g for g in gpus if g.identity in used) or gpus)

        def is_used(fault: Incident) -> bool | None:
            if fault.scope == "job" and fault.culprits and fault.culprits[0].pid not in pids:
                return False
            on_gpu = any(gpu.identity in used for gpu in fault.gpus)
            return on_gpu if fault.adapter is None else uses_adapter(job, fault.adapter)

        if found := likely_cause(finding, ((fault, is_used(fault)) for fault in faults)):
            return caused_by(finding, found[0], found[0].id, sure=found[1])
        if not finding.nobody_missing:
            return finding
        logged = self.state.sees_kernel_log
        checked = what_was_checked(finding.gpus, self.state.ports, kernel_log=logged)
        return replace(finding, advice=f"{finding.advice} {checked}")

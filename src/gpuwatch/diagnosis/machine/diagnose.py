"""The machine's health, tick by tick, and which processes have been on which GPU."""

from collections.abc import Collection, Hashable, Iterable

from msgspec.structs import replace

from gpuwatch.diagnosis.machine.hardware import HardwareDiagnosis
from gpuwatch.diagnosis.machine.holders import Holders
from gpuwatch.diagnosis.machine.idleness import Idleness
from gpuwatch.diagnosis.machine.leaks import LeakDiagnosis
from gpuwatch.diagnosis.machine.links import LinkDiagnosis
from gpuwatch.diagnosis.machine.memory import MemoryDiagnosis
from gpuwatch.model.gpus import NO_READING, Gpu
from gpuwatch.model.incidents import Finding
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineSettings, MachineState, MachineVerdict
from gpuwatch.model.memory import MemoryPast

# Seconds for which a process is remembered on a GPU once the driver no longer lists it.
_REMEMBER = 120.0


class MachineDiagnosis:
    def __init__(self, settings: MachineSettings) -> None:
        self._hardware, self._links = HardwareDiagnosis(settings), LinkDiagnosis(settings)
        self._memory = MemoryDiagnosis(settings.sustained)
        self.leaks, self._holders = LeakDiagnosis(settings.sustained), Holders()
        self._idleness = Idleness()
        self._used: dict[tuple[int, str], float] = {}  # (pid, GPU) -> when it was last seen there
        self._ignored = settings.ignored_links

    def configure(self, settings: MachineSettings) -> None:
        self._ignored = settings.ignored_links
        self._hardware.configure(settings)
        self._links.configure(settings)
        self._memory.configure(settings.sustained)
        self.leaks.sustained = settings.sustained

    def recall(self, incidents: Iterable[Finding]) -> None:
        """Restores what an earlier watch knew of the devices that have open incidents."""
        for incident in incidents:
            # Only the devices with open incidents are recalled, as a scheduler may have given this
            # gpuwatch process different GPUs from the previous one.
            if incident.key.startswith("gpu:") and not incident.event:
                self._hardware.recall(incident.gpus)
            if incident.kind is Kind.LINK_FAULT and incident.baseline:
                self._links.recall(subject_of(incident.key), incident.baseline)
            if incident.kind is Kind.SHM_FULL:
                self._memory.full_shm.add(int(subject_of(incident.key)))

    def named(self, state: MachineState) -> MachineState:
        """Fills in each lost GPU's UUID, name and PCI address from its last healthy reading."""
        return replace(state, gpus=tuple(map(self._hardware.named, state.gpus)))

    def sees(self, incident: Finding, state: MachineState) -> bool:
        """Whether `state` holds the readings that would show the incident's fault."""
        subject = subject_of(incident.key)
        is_link = incident.kind is Kind.LINK_FAULT
        if is_link and not {subject, incident.adapter}.isdisjoint(self._ignored):
            return True
        if incident.adapter is not None:
            return any(port.name == subject and port.up for port in state.ports)
        if incident.scope == "job" and not incident.gpus:
            return not state.driver_starting  # some jobs are found only through their GPUs
        if not any(gpu.error != NO_READING for gpu in state.gpus) and state.source.blind:
            return False
        if subject in ("driver", "count"):
            return True
        own = [gpu for gpu in state.gpus if any(_is_same(gpu, was) for was in incident.gpus)]
        if incident.event:
            return bool(own) and all(gpu.recovery_action == 0 for gpu in own)
        return all(gpu.error is None and (gpu.links or not is_link) for gpu in own)

    def diagnose(self, state: MachineState, now: float) -> list[MachineVerdict]:
        unreadable = {gpu.identity for gpu in state.gpus if gpu.error}
        self._used = {
            key: now if key[1] in unreadable else at
            for key, at in self._used.items()
            if now - at < _REMEMBER
        }
        self._used |= {
            (p.pid, gpu.identity): now for gpu in state.gpus for p in gpu.processes or ()
        }
        self._holders.update(state, now)
        faults = [*self._hardware.diagnose(state, now), *self._links.diagnose(state, now)]
        leaks = self.leaks.diagnose(state, now)
        idle = self._idleness.diagnose(state, now, self.leaks.sustained)
        return [*faults, *leaks, *self._memory.diagnose(state, now, leaks), *idle]

    def memory_past(self, now: float) -> MemoryPast:
        return MemoryPast(self._holders.recent(now), self.leaks.rises)

    @property
    def undecided(self) -> set[Hashable]:
        """A token for each symptom, such as heat, that will become a verdict if it lasts."""
        memory = self._memory.unowned, self._memory.orphaned
        signs = (self._hardware.slowed, self._links.lasting, *memory)
        return {(number, sign) for number, kind in enumerate(signs) for sign in kind.undecided}

    def gpus_of(self, pids: Collection[int | None]) -> set[str]:
        return {identity for pid, identity in self._used if pid in pids}


def _is_same(gpu: Gpu, before: Gpu) -> bool:
    nameless = not (before.pci_address or before.uuid)
    return gpu.index == before.index if nameless else gpu.identity == before.identity


def subject_of(key: str) -> str:
    """The subject in the key of a machine's incident, which has the form "what:boot:subject"."""
    return key.split(":", 2)[-1]

"""Faults of GPUs and their driver. Each GPU has one incident, however many signs it shows."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.machine.persistence import Persistence
from gpuwatch.model.gpu_faults import MISSING, Meaning, condition_of, meaning_of
from gpuwatch.model.gpus import Gpu, GpuEvent
from gpuwatch.model.incidents import SEVERITY_ORDER
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineSettings, MachineState, MachineVerdict, Signalled, Trouble

_BURST = 60.0  # seconds in which further Xids of a GPU are consequences of the first
_THERMAL = {"software-thermal", "hardware-thermal"}
_FORCED = {"power-brake", "hardware-slowdown"}


def _gravity(signalled: Signalled) -> tuple[int, bool]:
    """A sort key that puts the gravest event first, and a node's event before a job's."""
    return SEVERITY_ORDER[signalled.meaning.severity], signalled.meaning.scope == "job"


def judge_events(key: str, events: Sequence[GpuEvent]) -> MachineVerdict | None:
    """The verdict on one GPU's events.

    It is based on the earliest of the gravest events, as later Xids are mostly consequences.
    """
    signalled = (Signalled(e, meaning) for e in events if (meaning := meaning_of(e)))
    if not (ordered := sorted(signalled, key=_gravity)):
        return None
    _, _, scope, severity = ordered[0].meaning
    if (scope, severity) == ("job", "info"):
        return None
    kind = Kind.LINK_FAULT if ordered[0].event.of_switch else Kind.GPU_FAULT
    return MachineVerdict(Trouble.GPU_EVENT, kind, key, severity, scope, events=ordered)


class HardwareDiagnosis:
    def __init__(self, settings: MachineSettings) -> None:
        self.slowed = Persistence(settings.sustained)
        self.configure(settings)
        self._unjudged: list[GpuEvent] = []
        self._healthy: dict[str, Gpu] = {}  # each GPU's last reading before anything was wrong
        self._known: dict[str, Gpu] = {}
        self._recent: dict[str, Signalled] = {}

    def configure(self, settings: MachineSettings) -> None:
        self.slowed.after, self._expected, self._hold, *_ = settings

    def recall(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            if gpu.pci_address or gpu.uuid:
                self._healthy.setdefault(gpu.identity, gpu)
                self._known.setdefault(gpu.identity, gpu)

    def named(self, gpu: Gpu) -> Gpu:
        if gpu.pci_address or gpu.uuid:
            return gpu
        was = next((each for each in self._healthy.values() if each.index == gpu.index), gpu)
        return replace(gpu, uuid=was.uuid, name=was.name, pci_address=was.pci_address)

    def diagnose(self, state: MachineState, now: float) -> list[MachineVerdict]:
        self._known |= {gpu.identity: gpu for gpu in state.gpus}
        # Whether an old event still matters depends on how its GPU reads now, so old events are
        # held back while the driver is starting.
        due, self._unjudged = [*self._unjudged, *state.events], []
        if state.driver_starting:
            self._unjudged = [event for event in due if now - event.at > self._hold]
            due = [event for event in due if now - event.at <= self._hold]
        events = [v for event in due if (v := self._event(state, event, now))]
        conditions = {v.key: v for v in self._conditions(state, now)}
        troubled = conditions.keys() | {verdict.key for verdict in events}
        for gpu in state.gpus:
            if gpu.error is None and _key(state, gpu.identity) not in troubled:
                self._healthy[gpu.identity] = gpu
        return [*events, *conditions.values(), *self._slowdowns(state, now)]

    def _event(self, state: MachineState, event: GpuEvent, now: float) -> MachineVerdict | None:
        gpu = next((g for g in self._known.values() if event.is_of(g)), None)
        identity = gpu.identity if gpu else event.pci_address or event.uuid or "?"
        if (verdict := judge_events(_key(state, identity), [event])) is None:
            return None
        earlier, own = self._recent.get(identity), verdict.scope == "job"
        in_burst = earlier is not None and abs(event.at - earlier.event.at) < _BURST
        if earlier and in_burst and _gravity(earlier) <= _gravity(verdict.events[0]):
            return None
        if own and now - event.at > self._hold:
            return None
        self._recent[identity] = verdict.events[0]
        before = self._healthy.get(identity) or gpu
        struck = [g for g in state.gpus if event.of_switch or g.identity == identity]
        sound = bool(struck) and not any(g.error or condition_of(g) for g in struck)
        bygone = sound and now - event.at > self._hold
        # amdgpu resets a GPU by itself. Any other grave fault stays until somebody repairs it.
        heals = bygone or event.reset in ("begun", "succeeded")
        return replace(
            verdict,
            severity="info" if bygone else verdict.severity,
            bygone=bygone,
            awaits_repair=verdict.severity == "critical" and not heals,
            key=verdict.key + ":job" * own,
            gpu=gpu,
            gpus=state.gpus if event.of_switch else (before,) if before else (),
            processes=[use for use in state.processes if own and use.pid == event.pid],
        )

    def _conditions(self, state: MachineState, now: float) -> Iterator[MachineVerdict]:
        if (hung := state.source.state == "timeout") or state.driver_broken:
            yield MachineVerdict(
                Trouble.DRIVER_HANGS if hung else Trouble.DRIVER_BROKEN,
                Kind.DRIVER_HANG if hung else Kind.GPU_FAULT,
                *(_key(state, "driver"), "critical", "node"),
                gpus=tuple(self._healthy.values()),
            )
            return
        present = {gpu.identity for gpu in state.gpus}
        listed = bool(state.gpus) or not state.source.blind
        vanished = [
            gpu for identity, gpu in self._healthy.items() if listed and identity not in present
        ]
        for gpu in state.gpus:
            if condition := condition_of(gpu):
                yield self._about(state, gpu, condition, now)
        for gpu in vanished:
            yield replace(self._about(state, gpu, MISSING, now), awaits_repair=True)
        if listed and len(state.gpus) + len(vanished) < self._expected:
            yield MachineVerdict(
                *(Trouble.TOO_FEW_GPUS, Kind.GPU_FAULT, _key(state, "count"), "critical", "node"),
                gpus=state.gpus,
                amount=self._expected,
            )

    def _about(self, state: MachineState, gpu: Gpu, fault: Meaning, now: float) -> MachineVerdict:
        recent = self._recent.get(gpu.identity)
        causes = [recent] if recent and recent.meaning.scope == "node" and recent.event.xid else []
        severities = [each.meaning.severity for each in causes if now - each.event.at < self._hold]
        severity = min([fault.severity, *severities], key=SEVERITY_ORDER.__getitem__)
        return MachineVerdict(
            *(Trouble.GPU_CONDITION, Kind.GPU_FAULT, _key(state, gpu.identity), severity, "node"),
            gpu=gpu,
            gpus=(self._healthy.get(gpu.identity, gpu),),
            events=causes,
            condition=fault,
        )

    def _slowdowns(self, state: MachineState, now: float) -> Iterator[MachineVerdict]:
        signs = ((gpu.identity, _slowdown_of(gpu)) for gpu in state.gpus)
        sustained = self.slowed.update((sign for sign in signs if sign[1]), now)
        for gpu in state.gpus:
            if (gpu.identity, Trouble.OVERHEATED) in sustained:
                trouble, kind, name = Trouble.OVERHEATED, Kind.OVERHEAT, "overheat"
            elif (gpu.identity, Trouble.SLOWED_BY_HARDWARE) in sustained:
                trouble, kind, name = Trouble.SLOWED_BY_HARDWARE, Kind.GPU_FAULT, "slowdown"
            else:
                continue
            key = f"{name}:{state.boot}:{gpu.identity}"
            yield MachineVerdict(
                trouble, kind, key, "warning", "node", gpu, (gpu,), window=self.slowed.window
            )


def _slowdown_of(gpu: Gpu) -> Trouble | None:
    """Why the GPU is slowed down.

    Heat is checked first, as it also sets the general flag for a hardware slowdown.
    """
    if not _THERMAL.isdisjoint(gpu.throttle_reasons or ()):
        return Trouble.OVERHEATED
    return None if _FORCED.isdisjoint(gpu.throttle_reasons or ()) else Trouble.SLOWED_BY_HARDWARE


def _key(state: MachineState, subject: str) -> str:
    return f"gpu:{state.boot}:{subject}"

"""Faults of links. Each port and each GPU has one incident, however many signs it shows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatch.diagnosis.machine.persistence import Persistence
from gpuwatch.model.gpus import NO_READING, Gpu
from gpuwatch.model.incidents import SEVERITY_ORDER
from gpuwatch.model.kinds import Kind
from gpuwatch.model.links import LIMITS, Flaw, GpuLinks, LinkFault, Port
from gpuwatch.model.machine import MachineSettings, MachineState, MachineVerdict, Trouble

_FLAPS, FLAP_WINDOW = 3, 3600.0  # a port flaps if it goes down this often within these seconds
_BOOTING = 300.0  # seconds of uptime in which the fabric manager may still be starting
_REGISTERING = 12  # the time allowed for registering with the fabric, as a multiple of `sustained`
# From this utilisation in percent a GPU is not saving power, so a narrow PCIe link is a fault.
_BUSY = 10


class _Rises:
    """Tracks a counter's growth within a recent window. A wrap or a reset counts as no growth."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._rises: deque[tuple[float, int]] = deque()

    def see(self, value: int, now: float, window: float) -> int:
        if self._last is not None and value > self._last:
            self._rises.append((now, value - self._last))
        self._last = value
        while self._rises and now - self._rises[0][0] > window:
            self._rises.popleft()
        return sum(rise for _, rise in self._rises)


@dataclass
class _Past:
    """What one port or GPU has been seen to do."""

    best: float = 0.0  # its highest rate or width
    counters: dict[str, _Rises] = field(default_factory=dict)
    port: Port | None = None
    was_up: bool = False
    falls: int = 0  # how often it has gone down, as seen or as its counter says
    told: int = 0  # how many of those falls have been reported
    nvlinks: set[int] = field(default_factory=set)  # the NVLinks that have been seen up
    narrowed: bool = False

    def rise(self, name: str, value: int, now: float, window: float) -> int:
        return self.counters.setdefault(name, _Rises()).see(value, now, window)

    @property
    def baseline(self) -> dict[str, float]:
        facts = {"best": self.best, "was up": self.was_up, "narrowed": self.narrowed}
        facts |= {f"nvlink {number}": True for number in self.nvlinks}
        return {name: float(value) for name, value in facts.items()}

    def errors(self, counts: Mapping[str, int], now: float) -> Iterator[LinkFault]:
        for name, limit in LIMITS.items():
            risen = self.rise(name, counts[name], now, limit.seconds) if name in counts else 0
            if risen >= limit.errors:
                yield LinkFault(Flaw.ERRORS, amount=risen, limit=limit)


class LinkDiagnosis:
    def __init__(self, settings: MachineSettings) -> None:
        self._past: dict[str, _Past] = {}
        self._unregistered: dict[str, float] = {}  # by GPU, since when it has been unregistered
        self.lasting = Persistence(0.0)
        self.configure(settings)

    def configure(self, settings: MachineSettings) -> None:
        self._settings, self.lasting.after = settings, settings.sustained / 2

    def recall(self, name: str, baseline: Mapping[str, float]) -> None:
        nvlinks = {int(key.split()[1]) for key in baseline if key.startswith("nvlink ")}
        self._past[name] = _Past(
            baseline.get("best", 0.0),
            was_up=bool(baseline.get("was up")),
            nvlinks=nvlinks,
            narrowed=bool(baseline.get("narrowed")),
        )

    def diagnose(self, state: MachineState, now: float) -> Iterator[MachineVerdict]:
        ignored = set(self._settings.ignored_links)
        ports = [port for port in state.ports if ignored.isdisjoint((port.name, port.device))]
        gpus = [gpu for gpu in state.gpus if gpu.links and gpu.identity not in ignored]
        # NVLinks are down during a reset, and for as long as any GPU has MIG on. That is no fault,
        # so forget which links were up.
        unread = state.driver_starting or all(gpu.error == NO_READING for gpu in state.gpus)
        resetting = state.driver_released or (not unread and any(g.error for g in state.gpus))
        if resetting or any(gpu.mig_instances for gpu in state.gpus):
            for past in self._past.values():
                past.nvlinks.clear()
        signs = {port.name: list(self._of_port(port, now)) for port in ports}
        signs |= {gpu.identity: list(self._of_gpu(gpu, gpus, now)) for gpu in gpus}
        waiting = [
            gpu for gpu in gpus if gpu.links and gpu.links.fabric not in (None, "registered")
        ]
        signs["fabric"] = self._of_fabric(waiting, now)
        steady = self.lasting.update(((name, f.flaw) for name in signs for f in signs[name]), now)

        def verdict(name: str, gpus: Sequence[Gpu], port: Port | None) -> Iterator[MachineVerdict]:
            if faults := [fault for fault in signs[name] if (name, fault.flaw) in steady]:
                faults.sort(key=lambda f: (SEVERITY_ORDER[f.severity], not f.stops_traffic))
                yield replace(
                    _verdict(f"link:{state.boot}:{name}", faults, gpus, port),
                    window=self.lasting.window + max(map(self._time_to_find, faults)),
                    baseline=self._past[name].baseline if name in self._past else {},
                )

        for port in ports:
            yield from verdict(port.name, (), port)
            past = self._past[port.name]
            if not {(port.name, Flaw.PORT_DOWN), (port.name, Flaw.PORT_FLAPS)}.isdisjoint(steady):
                past.told = past.falls
            elif port.up and past.falls > past.told:
                past.told, bounce = past.falls, LinkFault(Flaw.PORT_BOUNCED, "info")
                yield _verdict(f"bounce:{state.boot}:{port.name}", [bounce], (), port)
        for gpu in gpus:
            yield from verdict(gpu.identity, (gpu,), None)
        yield from verdict("fabric", waiting, None)

    def _time_to_find(self, fault: LinkFault) -> float:
        if fault.flaw is Flaw.UNREGISTERED:
            return _REGISTERING * self._settings.sustained
        if fault.flaw is Flaw.PORT_FLAPS:
            return FLAP_WINDOW
        return fault.limit.seconds if fault.limit else 0.0

    def _of_port(self, port: Port, now: float) -> Iterator[LinkFault]:
        past = self._past.setdefault(port.name, _Past())
        if (before := past.port) is not None and before.up:
            counted = port.downs - before.downs if port.downs and before.downs is not None else 0
            past.falls += max(counted, not port.up)
        past.port, past.was_up = port, past.was_up or port.up
        if not port.up and past.was_up:
            yield LinkFault(Flaw.PORT_DOWN, "critical")
        elif not port.up and port.downs and port.moved_bytes:
            # The port's counters prove that it was once in use. It may have been unplugged on
            # purpose, so this is not critical.
            yield LinkFault(Flaw.PORT_DOWN)
        if (falls := past.rise("falls", past.falls, now, FLAP_WINDOW)) >= _FLAPS:
            yield LinkFault(Flaw.PORT_FLAPS, amount=falls)
        if port.up and port.gbps:
            past.best = max(past.best, port.gbps)
            if port.gbps < past.best:
                yield LinkFault(Flaw.PORT_SLOWER, amount=port.gbps, usual=past.best)
        yield from past.errors(port.errors, now)

    def _of_gpu(self, gpu: Gpu, others: Sequence[Gpu], now: float) -> Iterator[LinkFault]:
        past, links = self._past.setdefault(gpu.identity, _Past()), gpu.links or GpuLinks()
        past.nvlinks |= set(links.nvlinks_up)
        if fallen := past.nvlinks.intersection(links.nvlinks_down):
            yield LinkFault(Flaw.NVLINK_DOWN, "critical", nvlinks=tuple(sorted(fallen)))
        if links.width and links.full_width:
            # Many healthy GPUs sit in a narrow slot, so a narrow link is a fault only if its own
            # past, its slot or a GPU of the same model shows that it could be wider.
            past.best = max(past.best, links.width)
            peers = (g.links.width or 0 for g in others if g.links and g.name == gpu.name)
            possible = links.slot_width or max(peers)
            usual = max(past.best, min(links.full_width, possible))
            awake = links.at_full_speed or (gpu.utilization_percent or 0) >= _BUSY
            past.narrowed = links.width < usual and (awake or past.narrowed)
            if past.narrowed:
                yield LinkFault(Flaw.NARROWED, amount=links.width, usual=usual)
        yield from past.errors(links.errors, now)

    def _of_fabric(self, waiting: Sequence[Gpu], now: float) -> list[LinkFault]:
        self._unregistered = {g.identity: self._unregistered.get(g.identity, now) for g in waiting}
        states = {gpu.links.fabric for gpu in waiting if gpu.links}
        if not states or (now < _BOOTING and "failed" not in states):
            return []
        lasted = now - min(self._unregistered.values())
        may_finish = states == {"in progress"} and lasted < _REGISTERING * self._settings.sustained
        return [LinkFault(Flaw.UNREGISTERED, "warning" if may_finish else "critical")]


def _verdict(
    key: str, faults: Sequence[LinkFault], gpus: Sequence[Gpu], port: Port | None
) -> MachineVerdict:
    return MachineVerdict(
        *(Trouble.LINK, Kind.LINK_FAULT, key, faults[0].severity, "node"),
        gpus=tuple(gpus),
        port=port,
        link_faults=faults,
    )

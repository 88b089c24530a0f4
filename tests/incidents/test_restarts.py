"""Each fault of the machine, across restarts, blind spells and a failing hook at seeded moments.

The rules, the store and the hooks' queue are real. Only the readings and the clock are made up.
"""

import json
import os
import random
import threading
from collections import defaultdict

import pytest
from msgspec.structs import replace
from support.driver import GIB
from support.processes import wait_for

from gpuwatch.config import Config, HooksConfig
from gpuwatch.diagnosis.machine.diagnose import MachineDiagnosis
from gpuwatch.diagnosis.wording.machine import machine_finding
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.gpus import Gpu, GpuEvent, GpuProcess
from gpuwatch.model.links import GpuLinks, Port
from gpuwatch.model.machine import MachineSettings, MachineState, ProcessUse, SharedMemory
from gpuwatch.model.report import Source
from gpuwatch.service import delivery
from gpuwatch.service.hooks import Hooks

LINKS = GpuLinks((0, 1), width=16, full_width=16, at_full_speed=True)
GPU = Gpu(
    *(0, "GPU-a"),
    pci_address="0000:3b:00.0",
    memory_used_bytes=0,
    memory_total_bytes=80 * GIB,
    processes=(),
    throttle_reasons=(),
    links=LINKS,
)
PORT = Port("mlx5_0", 1, True, gbps=400, errors={"port_rcv_errors": 0})
USE = ProcessUse(os.getpid(), 1, "train.py", "me")
HEALTHY = MachineState("host", "boot", Source("gpus", "ok"), (GPU,), ports=(PORT,))
STARTING = MachineState("host", "boot", Source("gpus", "failed"), driver_starting=True)


def gpu(**fields):
    return replace(HEALTHY, gpus=(replace(GPU, **fields),))


def holding(size, **use):
    state = gpu(memory_used_bytes=size, processes=(GpuProcess(USE.pid, size),))
    return replace(state, processes=(replace(USE, **use),))


def port(**fields):
    return replace(HEALTHY, ports=(replace(PORT, **fields),))


def shm(used):
    return replace(HEALTHY, shared_memory=(SharedMemory(7, used, 100, USE),))


# Each gives the machine's state so many seconds into the fault.
FAULTS = {
    "lost": lambda t: replace(HEALTHY, gpus=(Gpu(0, error="lost"),), source=STARTING.source),
    "missing": lambda t: replace(HEALTHY, gpus=()),
    "ecc": lambda t: gpu(ecc_uncorrected=1),
    "xid": lambda t: replace(HEALTHY, events=() if t else (GpuEvent(95, "GPU-a", at=1e9),)),
    "driver hang": lambda t: replace(HEALTHY, gpus=(), source=Source("gpus", "timeout")),
    "heat": lambda t: gpu(throttle_reasons=("hardware-thermal",)),
    "power brake": lambda t: gpu(throttle_reasons=("power-brake",)),
    "port down": lambda t: port(up=False),
    "port slower": lambda t: port(gbps=100),
    "port errors": lambda t: port(errors={"port_rcv_errors": 15 * t}),
    "nvlink": lambda t: gpu(links=replace(LINKS, nvlinks_up=(0,), nvlinks_down=(1,))),
    "lanes": lambda t: gpu(links=replace(LINKS, width=8)),
    "fabric": lambda t: gpu(links=replace(LINKS, fabric="in progress")),
    "unowned memory": lambda t: gpu(memory_used_bytes=40 * GIB),
    "leak": lambda t: holding(GIB + t * (12 << 20)),
    "pressure": lambda t: replace(
        gpu(memory_used_bytes=73 * GIB + t * (4 << 20)), sees_all_processes=False
    ),
    "orphan": lambda t: holding(GIB, orphaned=True),
    "shm": lambda t: shm(95 if t < 20 else 85),
}


class Service:
    """The daemon's parts, wired as in the engine."""

    def __init__(self, state):
        self._state, self.now = state, 1000.0
        self.start()

    def start(self):
        self.hooks = Hooks(HooksConfig(command=("hook",)), "host", self._state / "outbox")
        self._rules = MachineDiagnosis(MachineSettings())
        self.tracker = IncidentTracker(self._state, Config(), self.hooks.announce, history=True)
        self._rules.recall(self.tracker.resume(self.now))
        self.hooks.catch_up(self.tracker.current(self.hooks.taken_as_open))

    def stop(self, *, cleanly):
        self.hooks.configure(HooksConfig())
        if cleanly:
            self.tracker.close(resolve=False)

    def tick(self, state):
        self.now += 1
        state = self._rules.named(state)
        for verdict in self._rules.diagnose(state, self.now):
            self.tracker.record(machine_finding(verdict, "host", state.source), self.now)
        self.tracker.expire(self.now, {}, lambda incident, _: self._rules.sees(incident, state))


@pytest.fixture
def pager(monkeypatch):
    class Pager:
        up, heard, calling = True, defaultdict(list), threading.Lock()

    def call(_, body):
        with Pager.calling:
            if Pager.up:
                incident = json.loads(body)
                Pager.heard[incident["id"]].append(incident["ending"] or incident["severity"])
            return None if Pager.up else "it is down"

    monkeypatch.setattr(delivery, "_run", call)
    monkeypatch.setattr(delivery, "_FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(delivery, "_LONGEST_BACKOFF", 0.01)
    return Pager


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("fault", FAULTS)
def test_one_id_no_false_ending_and_the_last_state_is_delivered(tmp_path, pager, fault, seed):
    source, service = random.Random(f"{fault} {seed}"), Service(tmp_path)
    service.tick(HEALTHY)
    for second in range(250):
        service.tick(FAULTS[fault](second))
    (incident,) = service.tracker.open
    blind_until = 0
    for second in range(250, 1000):
        if source.random() < 0.01:
            service.stop(cleanly=source.random() < 0.5)
            service.start()
            blind_until = second + source.choice([0, 1, 40])
        if source.random() < 0.02:
            pager.up = not pager.up
        service.tick(STARTING if second < blind_until else FAULTS[fault](second))
        assert [(i.id, i.severity) for i in service.tracker.open] == [
            (incident.id, incident.severity)
        ], second
    pager.up = False
    for _ in range(700):
        service.tick(gpu(recovery_action=0))
    service.stop(cleanly=False)
    service.start()
    pager.up = True
    wait_for(lambda: pager.heard[incident.id][-1:] == ["recovered"], "the last state")
    service.stop(cleanly=True)
    assert list(pager.heard) == [incident.id] and service.tracker.open == []

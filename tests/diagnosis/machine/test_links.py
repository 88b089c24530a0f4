"""Each fault of a link beside its healthy twin. Ports are read from a tree of files."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.ports import Adapters
from support.processes import wait_for

from gpuwatch.diagnosis.machine.diagnose import MachineDiagnosis
from gpuwatch.diagnosis.wording.machine import machine_finding
from gpuwatch.model.gpus import Gpu, MigInstance
from gpuwatch.model.links import GpuLinks, Port
from gpuwatch.model.machine import MachineSettings, MachineState
from gpuwatch.model.report import Source
from gpuwatch.sensors.ports import PortSensor


class Watch:
    def __init__(self, now=1000, **settings):
        self.now, self._diagnosis = now, MachineDiagnosis(MachineSettings(**settings))

    def see(self, *, gpus=(), ports=(), seconds=7):
        """What it has found by the end of so many seconds."""
        state = MachineState("host", "boot", Source("gpus", "ok"), gpus, ports=ports)
        for _ in range(seconds):
            self.now += 1
            found = [
                machine_finding(v, "host", None) for v in self._diagnosis.diagnose(state, self.now)
            ]
        return [f"{finding.severity}: {finding.summary}" for finding in found]


@pytest.fixture
def adapters(tmp_path):
    return Adapters(tmp_path)


def ports_of(adapters):
    sensor = PortSensor(str(adapters.root))
    sensor.sample(1)
    return wait_for(lambda: sensor.ports)


def test_a_port_goes_down_and_comes_back_slower(adapters):
    watch = Watch()
    adapters.set(0, "up")
    adapters.set(1, "down")
    adapters.set(2, "up", parent=0)
    assert watch.see(ports=ports_of(adapters)) == []
    adapters.set(0, "down", link_downed=1)
    adapters.set(2, "down")
    down = "critical: InfiniBand port mlx5_0:1 has gone down (DOWN, Polling)"
    assert watch.see(ports=ports_of(adapters)) == [down]
    adapters.set(0, "up", gbps=100)
    slower = "warning: InfiniBand port mlx5_0:1 runs at 100 Gb/s, and ran at 400"
    assert watch.see(ports=ports_of(adapters)) == [slower]
    adapters.set(0, gbps=400)
    assert watch.see(ports=ports_of(adapters), seconds=1) == []


@pytest.mark.parametrize(
    ("state", "counters", "found"),
    [
        ("down", {}, False),
        ("unmanaged", {}, False),
        ("down", {"link_downed": 2}, False),
        ("down", {"link_downed": 2, "port_rcv_data": 10**9}, True),
        ("up", {"link_downed": 9, "symbol_error": 65535, "aer_dev_fatal": 1}, False),
        ("up", {"link_downed": "N/A (no PMA)", "port_rcv_data": "N/A (no PMA)"}, False),
    ],
)
def test_what_one_look_proves(adapters, state, counters, found):
    adapters.set(0, state, **counters)
    assert [text[:7] for text in Watch().see(ports=ports_of(adapters))] == ["warning"] * found
    assert Watch(ignored_links=("mlx5_0",)).see(ports=ports_of(adapters)) == []


def test_one_bounce_is_noted_and_three_are_flapping(adapters):
    watch, found = Watch(), []
    for downs in (5, 6, 7, 8):
        adapters.set(0, "up", link_downed=downs)
        found += watch.see(ports=ports_of(adapters), seconds=1)
    assert found == ["info: InfiniBand port mlx5_0:1 went down, and came back"] * 3
    (flapping,) = watch.see(ports=ports_of(adapters))
    assert flapping == "warning: InfiniBand port mlx5_0:1 has gone down 3 times within an hour"
    assert watch.see(ports=ports_of(adapters), seconds=3600) == []


@pytest.mark.parametrize(
    ("counter", "few", "many"),
    [
        ("symbol_error", 100, 500),
        ("port_rcv_errors", 50, 5000),
        ("link_error_recovery", 1, 20),
        ("local_link_integrity_errors", 0, 1),
        ("aer_dev_correctable", 3, 900),
        ("aer_dev_nonfatal", 0, 1),
    ],
)
def test_errors_count_by_their_growth(adapters, counter, few, many):
    watch, found = Watch(), []
    for value in (60_000, 0, few, few + many):
        adapters.set(0, "up", **{counter: value})
        found.append(len(watch.see(ports=ports_of(adapters))))
    assert found == [0, 0, 0, 1]


@given(st.lists(st.integers(0, 2**64), max_size=8))
def test_a_counter_that_only_wraps_or_is_reset_raises_nothing(values):
    watch = Watch()
    for value in sorted(values, reverse=True):
        port = Port("mlx5_0", 1, True, downs=value, errors={"local_link_integrity_errors": value})
        assert watch.see(ports=(port,), seconds=1) + watch.see(ports=(port,)) == []


def gpu(index=0, busy=0, mig=(), **links):
    links = GpuLinks(**{"width": 16, "full_width": 16} | links)
    return Gpu(index, name="H100", utilization_percent=busy, mig_instances=mig, links=links)


def test_only_an_nvlink_that_was_up_can_be_lost():
    watch = Watch()
    assert watch.see(gpus=(gpu(nvlinks_up=(0, 1), nvlinks_down=(2, 3)), gpu(1))) == []
    lost = gpu(nvlinks_up=(0,), nvlinks_down=(1, 2, 3))
    assert watch.see(gpus=(lost, gpu(1))) == ["critical: GPU 0 has lost NVLink 1"]
    assert watch.see(gpus=(lost, gpu(1, mig=(MigInstance(),)))) == []


@pytest.mark.parametrize(
    ("before", "after", "narrowed"),
    [
        ((gpu(),), (gpu(busy=90, width=8),), True),
        ((gpu(),), (gpu(width=8, at_full_speed=True),), True),
        ((gpu(),), (gpu(width=4),), False),
        ((), (gpu(busy=90, width=8), gpu(1)), True),
        ((), (gpu(busy=90, width=8, slot_width=16),), True),
        ((), (gpu(busy=90, width=8, slot_width=8), gpu(1)), False),
        ((), (gpu(busy=90, width=8), gpu(1, busy=90, width=8)), False),
    ],
)
def test_pcie_width(before, after, narrowed):
    watch = Watch()
    watch.see(gpus=before)
    assert watch.see(gpus=after) == ["warning: GPU 0 has 8 of its 16 PCIe lanes"] * narrowed


@pytest.mark.parametrize(
    ("fabric", "uptime", "seconds", "severity"),
    [
        ("registered", 1000, 200, None),
        ("not started", 30, 200, None),
        ("not started", 1000, 7, "critical"),
        ("failed", 30, 7, "critical"),
        ("in progress", 1000, 60, "warning"),
        ("in progress", 1000, 130, "critical"),
    ],
)
def test_the_fabric_manager_is_given_time(fabric, uptime, seconds, severity):
    found = Watch(uptime).see(gpus=(gpu(fabric=fabric), gpu(1, fabric=fabric)), seconds=seconds)
    text = f"{severity}: GPUs 0-1 can't use the NVSwitch fabric (registration: {fabric})"
    assert found == [text] * bool(severity)


def test_efa_has_only_counters_of_its_own(adapters):
    adapters.set(0, "up")
    (port,) = adapters.root.glob("class/infiniband/*/ports/1")
    shutil.rmtree(port / "counters")
    (port / "hw_counters").mkdir()
    for name, value in (("tx_bytes", 700), ("rx_bytes", 300)):
        (port / "hw_counters" / name).write_text(f"{value}\n")
    assert ports_of(adapters)[0].moved_bytes == 1000

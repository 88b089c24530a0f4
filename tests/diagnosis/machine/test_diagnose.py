"""Memory pressure, heat, and the kernel log's GPU errors."""

import pytest
from msgspec.structs import replace
from support.driver import GIB

from gpuwatch import config
from gpuwatch.diagnosis.machine.diagnose import MachineDiagnosis
from gpuwatch.diagnosis.wording.machine import machine_finding
from gpuwatch.formats.logs.kernel import KernelStream
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.gpus import Gpu, GpuEvent, GpuProcess
from gpuwatch.model.machine import MachineSettings, MachineState, ProcessUse
from gpuwatch.model.report import Source
from gpuwatch.sensors.kernel_log import KernelLog

MIB = 1 << 20


def machine(used=0, throttle=(), events=()):
    fields = {
        "memory_used_bytes": used,
        "memory_total_bytes": 80 * GIB,
        "throttle_reasons": throttle,
    }
    gpu = Gpu(0, "GPU-a", pci_address="0000:3b:00.0", processes=(GpuProcess(7, used),), **fields)
    return MachineState("host", "boot", Source("gpus", "ok"), (gpu,), events=tuple(events))


def findings_of(signs, now=1, hold=600):
    state = machine(events=[sign.event(at) for at, sign in signs])
    verdicts = MachineDiagnosis(MachineSettings(hold=hold)).diagnose(state, now)
    return [machine_finding(verdict, state.host, state.source) for verdict in verdicts]


def kinds_over_time(states):
    health = MachineDiagnosis(MachineSettings())
    return [
        [finding.kind for finding in health.diagnose(state, now)]
        for now, state in enumerate(states)
    ]


def test_a_server_that_reserves_its_memory_and_stays_there_is_healthy():
    assert not any(kinds_over_time(machine(min(t, 38) * 2 * GIB) for t in range(400)))


def test_memory_that_is_nearly_gone_and_growing():
    kinds = kinds_over_time(machine(74 * GIB + min(t, 30) * 100 * MIB) for t in range(60))
    assert (kinds[5], kinds[12:35], kinds[-1]) == ([], [["memory_pressure"]] * 23, [])


def test_only_sustained_heat_counts_and_it_does_not_flap():
    hot = "####....####....############.##..###.........."
    kinds = kinds_over_time(machine(throttle=("hardware-thermal",) * (c == "#")) for c in hot)
    assert "".join(".!"[bool(k)] for k in kinds) == "." * 26 + "!" * 14 + "." * 6


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            (
                "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, "
                "GPU has fallen off the bus."
            ),
            ("node", "GPU 0: Xid 79"),
        ),
        (
            "NVRM: Xid (0000:3B:00): 48, An uncorrectable double bit error",
            ("node", "GPU 0: Xid 48"),
        ),
        (
            "NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 31, pid=6402, name=python, Ch 10",
            ("job", "(pid 6402)"),
        ),
        (
            "amdgpu 0000:c3:00.0: amdgpu: GPU reset begin!",
            ("node", "GPU 0000:c3:00.0: the driver began to reset it"),
        ),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", ("node", "GPU 0: Xid 79")),
        (
            "amdgpu 0000:c3:00.0: amdgpu: ring comp_1.1.0 timeout, signaled seq=7, emitted seq=9",
            ("job", "ring comp_1.1.0 timed out"),
        ),
        (
            (
                "NVRM: Xid (PCI:0000:3b:00): 154, "
                "GPU recovery action changed from 0x1 (Reset) to 0x0 (None)"
            ),
            None,
        ),
        ("NVRM: Xid (PCI:0000:3b:00): 45, pid=9, Ch 00000010", None),
    ],
)
def test_kernel_lines(line, expected):
    findings = findings_of(KernelStream().signs([(0, line)]))
    assert [(f.scope, expected[1] in f.summary) for f in findings] == (
        [(expected[0], True)] if expected else []
    )


def test_an_xid_in_the_log_counts_once_across_restarts(tmp_path):
    path = tmp_path / "kmsg"
    path.write_text(
        "4,900,1000000,-;NVRM: Xid (PCI:0000:3b:00): 48, DBE\n SUBSYSTEM=pci\n"
        "12,901,2000000,-;NVRM: Xid (PCI:0000:5e:00): 79, written by a program\n"
    )
    seen = []
    for hold in (600, 600, 0, 600):
        tracker = IncidentTracker(tmp_path, config.build({"watch.hold": hold}), lambda _: None)
        tracker.resume(5)
        for finding in findings_of(KernelLog(str(path), backlog=True).read(), 5, hold):
            tracker.record(finding, 5)
        seen.append([incident.count for incident in tracker.open])
        tracker.close(resolve=False)
    assert seen == [[1]] * 4


@pytest.mark.parametrize(
    ("throttle", "kinds"),
    [
        (("power-brake", "hardware-slowdown"), ["gpu_fault"]),
        (("hardware-slowdown",), ["gpu_fault"]),
        (("hardware-slowdown", "hardware-thermal"), ["overheat"]),
        (("power-cap",), []),
    ],
)
def test_a_slowdown_counts_once_it_lasts(throttle, kinds):
    found = kinds_over_time([machine(throttle=throttle)] * 12)
    assert (found[9], found[11]) == ([], kinds)


@pytest.mark.parametrize(
    ("age", "reading", "severity"),
    [(5, {}, "critical"), (9000, {}, "info"), (9000, {"error": "lost"}, "critical")],
)
def test_an_old_xid_counts_only_if_its_gpu_is_not_healthy_now(age, reading, severity):
    diagnosis, (gpu,) = MachineDiagnosis(MachineSettings()), machine().gpus
    logged = GpuEvent(79, pci_address=gpu.pci_address, at=10_000 - age)
    starting = replace(machine(events=[logged]), gpus=(), driver_starting=True)
    found = diagnosis.diagnose(starting, 10_000)
    found += diagnosis.diagnose(replace(machine(), gpus=(replace(gpu, **reading),)), 10_001)
    assert {verdict.severity for verdict in found} == {severity}


@pytest.mark.parametrize(
    ("reads", "busy", "collectives", "on_gpu", "leaks"),
    [
        (True, 0, None, True, False),
        (False, 0, None, True, False),
        (False, 0, lambda t: 0, False, False),
        (True, 0, None, False, False),
        (True, 90, None, True, True),
        (True, 0, lambda t: t, False, True),
        (False, 0, None, False, True),
    ],
)
def test_growth_is_a_leak_unless_the_job_is_loading(reads, busy, collectives, on_gpu, leaks):
    def state(t):
        grown, (gpu,) = t * 50 * MIB, machine().gpus
        use = ProcessUse(7, 1, "train.py", private_bytes=GIB + grown, room_bytes=99 * GIB - grown)
        use = replace(use, read_bytes=grown * reads, collectives=collectives and collectives(t))
        gpus = (replace(gpu, utilization_percent=busy),) * on_gpu
        return replace(machine(), gpus=gpus, processes=(use,))

    assert any(kinds_over_time(map(state, range(400)))) == leaks


XID = "NVRM: Xid (PCI:0000:3b:00): "
ACTION = XID + "154, GPU recovery action changed from 0x0 (None) to "
SXID = "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): "


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (ACTION + "0x1 (GPU Reset Required)", "gpu_fault critical --gpu-reset -i 0000:3b:00.0`"),
        (ACTION + "0x2 (Node Reboot Required)", "gpu_fault critical Reboot"),
        (ACTION + "0x3 (Drain P2P)", "gpu_fault warning together"),
        (ACTION + "0x4 (Drain and Reset)", "gpu_fault critical no new job"),
        (
            XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x0)",
            "gpu_fault critical reset",
        ),
        (
            XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x026001c6 0x0)",
            "gpu_fault info recurs",
        ),
        (
            XID + "145, RLW_SRC_TRACK Nonfatal XC1 i0 Link 03 (0x00000008 0x0)",
            "gpu_fault info recurs",
        ),
        (SXID + "20034, Fatal, Link 63 LTSSM Fault Up", "link_fault critical --gpu-reset`"),
        (
            SXID + "23001, Non-fatal, Link 4 egress DST-VC credit overflow",
            "link_fault critical Reboot",
        ),
        (SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", None),
        (SXID + "12028, Severity 0 Engine instance 32 Sub-engine instance 00", None),
    ],
)
def test_the_line_decides_how_grave_it_is(line, expected):
    findings = findings_of(KernelStream().signs([(0, line)]))
    if expected is None:
        assert findings == []
    else:
        kind, severity, words = expected.split(" ", 2)
        assert [(f.kind, f.severity, words in f.advice) for f in findings] == [
            (kind, severity, True)
        ]


@pytest.mark.parametrize("works_every", [None, 1800])
def test_whoever_holds_a_gpu_for_an_hour_with_no_work_on_it(works_every):
    health, told = MachineDiagnosis(MachineSettings()), {}
    for now in range(0, 3700, 20):
        state = machine(20 * GIB)
        load = 30 * bool(works_every and now % works_every == 0)
        state = replace(
            state,
            gpus=(replace(state.gpus[0], utilization_percent=load),),
            processes=(ProcessUse(7, 1, "notebook", "ada"),),
        )
        for verdict in health.diagnose(state, now):
            told[now] = machine_finding(verdict, state.host, state.source)
    if works_every:
        assert not told
    else:
        assert (min(told), told[3600].kind, told[3600].severity) == (3600, "idle_gpu", "info")
        assert "ada's notebook (pid 7) holds 20.0 GiB of GPU 0" in told[3600].summary

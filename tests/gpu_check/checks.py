"""The checks. Each takes a sandbox, returns what it saw, and raises if it failed."""

import functools
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from nccl.cases import ASSUMPTIONS, FAULTY, HEALTHY
from support.processes import wait_for

from gpu_check import smi
from gpuwatch.stress.catalogue import BUILT_IN

_TRIALS = 3
_SAMPLES = 5
_BUSY = """
import torch
x = torch.ones(4096, 4096, device="cuda")
print((x @ x).sum().item(), flush=True)
while True:
    (x @ x).sum().item()
"""
_HOLDS = """
import time, torch
x = torch.empty(3 << 20, device="cuda")
print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), flush=True)
time.sleep(3600)
"""
_FAULTS = """
import torch
x = torch.zeros(4096, device="cuda")
unmapped = torch._C._construct_storage_from_data_pointer(0x10000, x.device, 4 * len(x))
x.set_(unmapped).add_(1).sum().item()
"""


class NotRunError(Exception):
    """The check is skipped, for this reason."""


class DiffersError(Exception):
    """The hardware is not as the stand-in has it, in a way that no rule depends on."""


class Check(NamedTuple):
    section: str
    name: str
    run: Callable
    alone: bool = False  # it needs the GPUs to itself


def all_checks(bed, uuids):
    """`uuids` are the GPUs to use, in CUDA's order."""
    partial = functools.partial
    states = {"idle": lambda *_: None, "busy": _keep_busy, "hung": _hang}
    yield Check("Readings", "against nvidia-smi", partial(_readings, uuids), alone=True)
    for name, enter in states.items():
        yield Check("Readings", f"{name} GPU", partial(_state, bed, uuids[0], enter), alone=True)
    yield Check("Readings", "links", partial(_links, uuids), alone=True)
    yield Check("Readings", "traffic and shares", partial(_traffic, bed, uuids[0]), alone=True)
    yield Check("Readings", "a wedged process", partial(_wedge, bed), alone=True)
    yield Check("Memory and faults", "torch's allocator", partial(_allocator, bed, uuids[0]))
    yield Check("Memory and faults", "a fault's kernel", partial(_kernel, bed), alone=True)
    for workload in BUILT_IN:
        yield Check("Workloads", workload.name, partial(_workload, bed, workload.name), alone=True)
    for assumption in ASSUMPTIONS:
        yield Check(
            "Assumptions of the stand-in", assumption.text, partial(_holds, bed, assumption)
        )
    for case in (*FAULTY, *HEALTHY):
        if bed.suits(case) and not any(name.startswith("STANDIN") for name in case.env):
            yield Check("NCCL jobs", str(case), partial(_job, bed, case))


def _gpus(box):
    return {
        gpu["uuid"]: gpu for gpu in box.report("--once", "--no-stress", "--scope=node")[1]["gpus"]
    }


def _readings(uuids, box):
    before, ours, after = smi.readings(), _gpus(box), smi.readings()
    assert ours.keys() == before.keys(), f"gpuwatch lists {[*ours]}, and nvidia-smi {[*before]}"
    wrong = [
        f"GPU {ours[uuid]['index']}: {text}"
        for uuid in uuids
        for text in smi.disagreements(ours[uuid], before[uuid], after[uuid])
    ]
    assert not wrong, "; ".join(wrong)
    return f"{len(smi.READINGS)} readings agree on each GPU"


def _links(uuids, box):
    _, report = box.report("--once", "--no-stress", "--scope=node")
    faults = [each["summary"] for each in report["incidents"] if each["kind"] == "link_fault"]
    assert not faults, "; ".join(faults)
    widths = {
        row["uuid"]: row["pcie.link.width.max"] for row in smi.query("uuid", "pcie.link.width.max")
    }
    links = {gpu["uuid"]: gpu["links"] or {} for gpu in report["gpus"] if gpu["uuid"] in uuids}
    for uuid, ours in links.items():
        assert str(ours.get("full_width")) == str(widths[uuid]), (
            f"{ours}, against {widths[uuid]} lanes"
        )
    return f"the first GPU: {links[uuids[0]]}; {len(report['ports'])} ports"


def _traffic(bed, uuid, box):
    """A process that copies to the first GPU and computes there must show in both readings."""
    _keep_busy(bed, box, _BUSY + "    x.copy_(torch.ones(4096, 4096))\n")
    daemon = box.daemon("--no-stress")

    def readings():
        gpu = next((gpu for gpu in daemon.report()["gpus"] if gpu["uuid"] == uuid), {})
        shares = [process["utilization_percent"] for process in gpu.get("processes") or ()]
        return gpu.get("pcie_rx_bytes_per_second"), max(filter(None, shares), default=None)

    try:
        wait_for(lambda: all(readings()), timeout=15)
    except AssertionError:
        raise DiffersError(
            "PCIe bytes a second, and the process's share: {}, {}".format(*readings())
        ) from None
    return "PCIe receives {} bytes a second, and the process has {}%".format(*readings())


def _wedge(bed, box):
    code = "import torch; torch.cuda._sleep(10**12); print(flush=True); torch.cuda.synchronize()"
    _keep_busy(bed, box, code)
    daemon = box.daemon("--no-stress", stall_after=3)
    summary = daemon.alarm()["summary"]
    assert "spins without work" in summary, summary
    return summary


def _allocator(bed, uuid, box):
    process = box.start([bed.python, "-c", _HOLDS], stdout=subprocess.PIPE)
    theirs = [int(word) for word in process.stdout.readline().split()]
    _, report = box.report("--once", "--stall-after", "1", "--pid", process.pid)
    (memory,) = (m for job in report["jobs"] for row in job["ranks"] for m in row["memory"])
    assert [memory["allocated_bytes"], memory["reserved_bytes"]] == theirs, f"{memory}, {theirs}"
    assert memory["uuid"] in (None, uuid), f"{memory['uuid']} is not {uuid}"
    return f"{theirs[0]} bytes allocated and {theirs[1]} reserved, as torch says"


def _kernel(bed, box):
    done, report = box.run([bed.python, "-c", _FAULTS], "--gpu-core-dump")
    assert [each["kind"] for each in report["incidents"]] == ["cuda_error"], done.stderr[-800:]
    kernel = report["incidents"][0]["kernel"]
    assert kernel, done.stderr[-800:]
    return kernel


def _keep_busy(bed, box, code=_BUSY):
    process = box.start([bed.python, "-c", code], stdout=subprocess.PIPE)
    assert process.stdout.readline(), "the matrix product did not run"


def _hang(bed, box):
    """Rank 0, on the first GPU, waits in an all_reduce."""
    box.start(bed.command(box, "sleeper"))
    wait_for(lambda: box.marked("fault"), "the hang")


def _state(bed, uuid, enter, box):
    enter(bed, box)
    units = {"utilization.gpu": "% busy", "utilization.memory": "% memory", "power.draw": " W"}
    samples = []
    for _ in range(_SAMPLES):
        time.sleep(0.7)  # the driver averages over as much as a second
        samples += (row for row in smi.query("uuid", *units) if row["uuid"] == uuid)
    theirs = {
        int(row["pid"])
        for row in smi.query("gpu_uuid", "pid", of="compute-apps")
        if row["gpu_uuid"] == uuid
    }
    ours = {process["pid"] for process in _gpus(box)[uuid]["processes"] or ()}
    assert theirs <= ours, f"nvidia-smi lists the processes {theirs}, and gpuwatch {ours}"
    values = ([float(row[field]) for row in samples if row[field]] for field in units)
    medians = (f"{statistics.median(each):.0f}" if each else "?" for each in values)
    return ", ".join(map(str.__add__, medians, units.values()))


def _workload(bed, name, box):
    options = ("--trials", _TRIALS, "--timeout", "30s", "--fail-fast")
    _, report = box.report("stress", name, *options, env={"GPUWATCH_STRESS_PYTHON": bed.python})
    (run,) = report["runs"]
    if run["skipped"]:
        raise NotRunError(run["skipped"])
    assert run["outcomes"]["passed"] == _TRIALS, "; ".join(f["summary"] for f in run["failures"])
    assert run["device"] != "cpu", "it ran on the CPU"
    return "; ".join([f"{_TRIALS} trials on {run['device']}", *run["warnings"]])


def _holds(bed, assumption, box):
    if bed.holds(box, assumption):
        return ""
    assert not assumption.relied_on, "a rule depends on it, and it does not hold here"
    raise DiffersError("no rule depends on it")


def _job(bed, case, box):
    # The jobs' long kernels only sleep, which NVML shows as a wedge, so gpuwatch does not get it.
    (box.scratch / "libnvidia-ml.so.1").touch()
    own = {"LD_LIBRARY_PATH": box.env.get("LD_LIBRARY_PATH", "")}
    box.env["LD_LIBRARY_PATH"] = str(box.scratch)
    incident = bed.check(box, case._replace(env=own | case.env))
    return incident["summary"].partition(": ")[2] if incident else "no warning"


def describe_torch(python):
    """Its versions, and the speed of the clock that torch.cuda._sleep counts."""
    code = """
import json, time, torch
torch.cuda._sleep(10**8); torch.cuda.synchronize()
began = time.monotonic()
torch.cuda._sleep(10**9); torch.cuda.synchronize()
print(json.dumps({
    "cycles": 10**9 / (time.monotonic() - began),
    "cuda": torch.version.cuda,
    "nccl": ".".join(map(str, torch.cuda.nccl.version())),
}))
"""
    done = subprocess.run([python, "-c", code], capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise NotRunError(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout.splitlines()[-1])

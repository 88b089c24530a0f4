"""torch's real allocator, over a stand-in GPU of 8 GiB that gpuwatch sees through NVML."""

import json
import subprocess

import pytest
from support.driver import GIB
from support.processes import PROGRAMS, culprit_line, free_port

from gpuwatch.sensors.target import Target

PROGRAM = PROGRAMS / "gpu_memory.py"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture
def job(box, bed, driver):
    (ledger := box.directory / "ledger").mkdir()
    box.env |= {"STANDIN_LEDGER": str(ledger), "STANDIN_MEMORY_GIB": "8"}
    driver.set(count=8)
    for gpu in range(8):
        driver.set(gpu, total=8 * GIB + GIB // 2, utilization=90, memory_utilization=40)

    def command(name, *launcher, **env):
        settings = (f"{key}={value}" for key, value in (bed.env | env).items())
        return ["env", *settings, bed.python, *launcher, PROGRAM, name]

    return command


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["segments", "expandable"])
def test_the_figures_are_torchs_own(box, job, env):
    process, seen = box.start(job("figures", **env), **PIPES), []
    for line in process.stdout:
        target = seen[0] if seen else Target(process.pid)
        seen.append(target)
        ours = {
            str(m.device): [
                *(m.allocated_bytes, m.reserved_bytes, m.peak_allocated_bytes),
                *(m.retries, m.failures),
            ]
            for m in target.allocator.read(target.libraries)
        }
        assert ours == {device: each for device, each in json.loads(line).items() if any(each)}
        print(file=process.stdin, flush=True)
    assert len(seen) == 6 and ours["2"][-1] == 1


@pytest.mark.newest_torch
def test_the_report_has_them_or_says_why_not(box, job):
    plain = box.start(job("holds", HOLD=700), **PIPES)
    other = box.start(
        job("holds", HOLD=9, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"), **PIPES
    )
    assert plain.stdout.readline() and other.stdout.readline()
    flags = ("--once", "--stall-after", "1", "--pid")
    reports = [box.report(*flags, each.pid)[1] for each in (plain, other)]
    rows = {row["pid"]: row for r in reports for each in r["jobs"] for row in each["ranks"]}
    assert (rows[plain.pid]["allocated_bytes"], rows[other.pid]["allocated_bytes"]) == (
        700 << 20,
        None,
    )
    assert [(m["gpu"], m["total_bytes"]) for m in rows[plain.pid]["memory"]] == [(0, 8 * GIB)]
    (source,) = (each for each in reports[1]["sources"] if each["name"] == "allocator")
    assert "cudaMallocAsync" in source["detail"]


def out_of_memory(box, command, *flags):
    _, report = box.run(command, *flags)
    (watched,) = (each for each in report["incidents"] if each["kind"] == "gpu_oom")
    return f"{watched['summary']}. {watched['advice']}", report


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("fragmented", "fragmented"),
        ("too_large", "more than the whole GPU"),
        ("needs_more", "needs more than this GPU has"),
        ("capped", "allowed only 2.00 GiB"),
    ],
)
def test_causes_that_the_message_shows(box, job, name, words):
    assert words in out_of_memory(box, job(name))[0]


@pytest.mark.newest_torch
def test_the_advice_on_fragmentation_helps(box, job):
    assert box.start(job("fragmented", **EXPANDABLE)).wait() == 0


def test_a_neighbour_is_named(box, job):
    neighbour = box.start(job("holds", HOLD=6000), **PIPES)
    assert neighbour.stdout.readline()
    said, _ = out_of_memory(box, job("beside_a_neighbour"))
    assert (
        f"pid {neighbour.pid} (" in said and "'s gpu_memory.py) held 6.15 GiB, and has run" in said
    )


def test_ranks_that_all_opened_one_gpu(box, job):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1")
    said, _ = out_of_memory(box, job("ranks_on_one_gpu", *launcher, f"--master-port={free_port()}"))
    assert "2 other ranks of this job held" in said and "Only rank 2 of 3 ran out" in said


def test_a_leak_is_named_before_memory_runs_out_and_then_as_its_cause(box, job):
    said, report = out_of_memory(box, job("leaks", LEAK=8), "--stall-after", "1")
    (leak,) = (each for each in report["incidents"] if each["kind"] == "memory_leak")
    line = culprit_line("update", PROGRAM)
    named = f"`meter.history` in gpu_memory.py:{line} gains one tensor a step"
    assert "of memory on GPU 0" in leak["summary"] and named in leak["summary"]
    assert "after it leaked" in said and named in said


@pytest.mark.newest_torch
def test_loading_more_than_fits_is_no_leak(box, job):
    said, report = out_of_memory(box, job("loads_too_much"), "--stall-after", "2")
    assert "needs more" in said and "memory_leak" not in [i["kind"] for i in report["incidents"]]


@pytest.mark.newest_torch
def test_a_loop_that_moves_only_its_tensors_is_not_stuck(box, job):
    done, report = box.run(job("only_its_tensors_move"), "--stall-after", "2")
    assert not [each for each in report["incidents"] if each["severity"] != "info"], done.stderr


@pytest.mark.newest_torch
def test_growth_that_is_no_leak_stays_quiet(box, job):
    names = "warms_up varies_its_batches fills_a_deque fills_an_lru_cache fills_its_own_cache"
    done, report = box.run(job("together", JOBS=names, STEPS=500), "--stall-after", "1")
    alarms = [each["summary"] for each in report["incidents"] if each["severity"] != "info"]
    assert (done.returncode, alarms) == (0, []), done.stderr

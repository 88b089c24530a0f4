"""gpuwatch analyze on many dumps, beside torchfrtrace, and on a large log.

python benchmarks/analyze.py [dumps] [scaling] [log] [jobs] [line]

Times are those of the whole command. Memory is the peak sum of the resident sizes of its processes.
"""

import contextlib
import itertools
import json
import os
import random
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import processes, spread, table
from support import dumps

ENTRIES, CULPRIT, REPEATS = 2000, 77, 5
CRASH = """\
Fatal Python error: Segmentation fault

Current thread 0x00007f0000000000 (most recent call first):
  File "/job/train.py", line 15 in decode
"""
TRACEBACK = """\
Traceback (most recent call last):
  File "/job/train.py", line 40, in <module>
    main()
ValueError: label 1001
"""


def measure(command):
    """Seconds, MiB and standard output."""
    with tempfile.TemporaryFile() as output:
        began, peak = time.monotonic(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL)
        ended = os.pidfd_open(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                family = [process, *map(psutil.Process, map(int, children.split()))]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            select.select([ended], [], [], 0.05)
        seconds = time.monotonic() - began
        os.close(ended)
        output.seek(0)
        return seconds, peak / 2**20, output.read()


def analyze(path, check):
    seconds, memory, output = measure([processes.GPUWATCH, "analyze", "--json", path])
    (incident,) = json.loads(output)["incidents"]
    assert check(incident), incident["summary"]
    return seconds, memory


def names_the_culprit(incident):
    return processes.culprit_ranks(incident) == [CULPRIT]


def report(row, name, runs):
    times, sizes = zip(*runs, strict=True)
    row(name, spread(times, 2), spread(sizes, 0))
    return statistics.median(times), statistics.median(sizes)


def one_group(size):
    """The easiest job for torchfrtrace, which takes several times as long with many groups."""
    for rank in range(size):
        recorder = dumps.Recorder(rank, {"0": range(size)})
        for number in range(ENTRIES - (rank == CULPRIT)):
            recorder.call("0", size=1024 * (1 + number % 7), done=number < ENTRIES - 1)
        yield recorder


def against_torchfrtrace(directory):
    folder = dumps.write(directory / "128", one_group(128))
    ours, theirs = [], []
    for _ in range(REPEATS):
        ours.append(analyze(folder, names_the_culprit))
        theirs.append(measure([processes.BIN / "torchfrtrace", folder, "--prefix", "trace_"])[:2])
    row = table(f"128 ranks x {ENTRIES} entries", "Seconds", "MiB")
    own, other = report(row, "gpuwatch analyze", ours), report(row, "torchfrtrace", theirs)
    print(f"\n{other[0] / own[0]:.1f}x the speed, in 1/{other[1] / own[1]:.1f} of the memory\n")


def scaling(directory):
    runs = {128: [], 1280: []}
    for size in runs:
        dumps.write(directory / str(size), dumps.parallel_job(size, ENTRIES, CULPRIT))
    os.sync()  # or writing them back would compete with the first runs
    for size in [*runs] * REPEATS:
        runs[size].append(analyze(directory / str(size), names_the_culprit))
    row = table(f"Ranks x {ENTRIES} entries", "Seconds", "MiB")
    medians = [report(row, size, measured) for size, measured in runs.items()]
    slower, bigger = (large / small for small, large in zip(*medians, strict=True))
    print(f"\n10x the ranks: {slower:.1f}x the time, {bigger:.1f}x the memory\n")


def training_line(rng):
    return (
        f"[rank{rng.randrange(8)}]: 2026-03-04 10:{rng.randrange(60):02}:55,118 INFO train.py:88 "
        f"step {rng.randrange(10**6)} loss {rng.random():.4f} grad_norm {rng.random():.3f}\n"
    )


def prose_line(rng):
    """No two are alike, which is the slowest kind of log to sift."""
    words = ("".join(rng.choices("etaoinshrdlucmfwypvb", k=rng.randint(2, 9))) for _ in range(14))
    return f"sample: {' '.join(words)}\n"


def bar_drawing(rng):
    done = rng.randrange(100)
    bar = f"{'█' * (done // 5)}{rng.choice('▏▎▍▌▋▊▉')}".ljust(20)
    end = "\n" * (rng.random() < 0.001)
    rates = f"01:{done % 60:02}<12:04, 7.31it/s, loss=0.{done}"
    return f"\r{done:3}%|{bar}| {done * 97}/9700 [{rates}]{end}"


def failure(rng, rank=None):
    """A traceback and a watchdog's line, of one of 64 ranks unless another is given."""
    rank, line = rng.randrange(64) if rank is None else rank, rng.randrange(900)
    frames = (
        f'  File "/job/layer_{n}.py", line {line + n}, in forward\n    x = f(x)' for n in range(6)
    )
    lines = "\n".join(("Traceback (most recent call last):", *frames, f"ValueError: label {line}"))
    watchdog = (
        f"[E304 10:15:30.120000000 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught "
        "collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=600000)"
    )
    return "".join(f"[rank{rank}]: {text}\n" for text in (*lines.split("\n"), watchdog))


def large_log(directory):
    row, rng, ranks = table("Log", "MB", "MB/s", "MiB"), random.Random(0), itertools.count()
    for name, line, size in (
        ("training", training_line, 10**9),
        ("prose", prose_line, 10**8),
        ("tqdm", bar_drawing, 3 * 10**8),
        ("failures", failure, 5 * 10**7),
        ("failures, each of a new rank", lambda rng: failure(rng, next(ranks)), 10**7),
    ):
        block = "".join(line(rng) for _ in range(20000)).encode()
        with (path := directory / "job.log").open("wb") as file:
            file.writelines([block] * -(-size // len(block)))
            file.write(f"\n{CRASH}".encode())
        seconds, memory, output = measure([processes.GPUWATCH, "analyze", "--json", path])
        assert json.loads(output)["status"] == "critical"
        megabytes = path.stat().st_size / 1e6
        row(name, f"{megabytes:.0f}", f"{megabytes / seconds:.1f}", f"{memory:.0f}")


def many_jobs(directory):
    """The cost of a file is the time for 2,000 of them less that for 1,000."""
    row, rng = table("Each of a folder's logs", "ms"), random.Random(0)
    for name, ending in (("50 steps", "Training completed\n"), ("and a traceback", TRACEBACK)):
        times = []
        for number in range(2000):
            steps = "".join(training_line(rng) for _ in range(50))
            (directory / f"slurm-{number}.out").write_text(steps + ending)
            if number in (999, 1999):
                command = [processes.GPUWATCH, "analyze", directory]
                times.append(min(measure(command)[0] for _ in range(3)))
        row(name, f"{times[1] - times[0]:.2f}")
        for file in directory.iterdir():
            file.unlink()


def endless_line(directory):
    row, rng = table("A line of 300 MB", "Seconds to refuse it"), random.Random(0)
    for name, line in (("prose", prose_line), ("failures", failure)):
        block = "".join(line(rng) for _ in range(2000)).replace("\n", " ").encode()
        (path := directory / "job.log").write_bytes(block * (3 * 10**8 // len(block)))
        seconds, _, output = measure([processes.GPUWATCH, "analyze", "--json", path])
        assert b"line over the limit" in output
        row(name, f"{seconds:.1f}")


if __name__ == "__main__":
    parts = {
        "dumps": against_torchfrtrace,
        "scaling": scaling,
        "log": large_log,
        "jobs": many_jobs,
        "line": endless_line,
    }
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))

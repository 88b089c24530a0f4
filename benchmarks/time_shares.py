"""`gpuwatch profile` against jobs that time their own phases.

python benchmarks/time_shares.py causes [NAME...]    each way to lose time, and its repair
python benchmarks/time_shares.py frameworks PYTHON   Trainer and Lightning, in that environment
python benchmarks/time_shares.py standin PYTHON      a GPU job over the stand-in driver
python benchmarks/time_shares.py cost                its CPU beside py-spy's, and the slowdown
"""

import contextlib
import itertools
import os
import resource
import signal
import statistics
import sys
import time
from pathlib import Path
from subprocess import DEVNULL

from common import installed, processes, sandbox, table
from nccl.bed import Bed
from support.timing import compare, own_shares, start_timed

CAUSES = {
    "no_workers": "decode_clip",
    "few_workers": "decode_clip",
    "slow_function": "augment",
    "short_epochs": "persistent_workers",
    "slow_storage": "slow storage",
    "checkpoints": "checkpoints",
    "evaluates": "evaluation",
    "recompiles": "recompilation",
    "collects": "garbage collector",
    "scores": "score_predictions",
    "throttled": "CPU quota",
    "many_threads": "OMP_NUM_THREADS",
}


@contextlib.contextmanager
def quota(share):
    """The start of a command that runs in a cgroup with that share of a core. It needs root."""
    old = Path("/sys/fs/cgroup/cpu").is_dir()
    cgroup = Path("/sys/fs/cgroup", "cpu" * old, f"gpuwatch-{os.getpid()}")
    cgroup.mkdir()
    try:
        (cgroup / ("cpu.cfs_quota_us" if old else "cpu.max")).write_text(str(int(share * 100_000)))
        yield "sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"
    finally:
        cgroup.rmdir()


def profiled(name, *, fixed):
    limited = quota(0.4) if name == "throttled" and not fixed else contextlib.nullcontext(())
    with limited as prefix, sandbox() as box:
        return compare(box, start_timed(box, name, *["fixed"] * fixed, prefix=prefix))


def causes(*names):
    row = table("Job", "Error, points", "Step, ours / its own", "Named", "Quiet once fixed", "Gain")
    for name in names or CAUSES:
        slow, fast = profiled(name, fixed=False), profiled(name, fixed=True)
        print(slow.advice, fast.advice, slow.job["time_shares"], slow.own, file=sys.stderr)
        row(
            name,
            f"{100 * max(slow.error(), fast.error()):.1f}",
            f"{(slow.job['step_seconds'] or 0) / slow.own['step']:.2f}",
            CAUSES[name] in slow.advice,
            not fast.advice,
            f"{slow.own['step'] / fast.own['step']:.1f}x",
        )


def standin(python):
    row = table("Job", "Data", "Error, points", "Advice")
    for name in ("healthy", "no_workers", "few_workers"):
        with sandbox() as box:
            env = Bed(python).use_standin(box.directory).env | {"DEVICE": "cuda"}
            found = compare(box, start_timed(box, name, python=python, env=env))
        row(name, f"{found.own['data']:.0%}", f"{100 * found.error():.1f}", found.advice or "none")


def frameworks(python):
    row = table(
        "Job", "Ranks", "Workers", "Data", "Error, points", "Step, ours / its own", "Advice"
    )
    program = processes.PROGRAMS / "timed_frameworks.py"
    shapes = [(1, 0, 0), (1, 0, 0.03), (1, 1, 0.05), (2, 0, 0), (2, 1, 0.05)]
    for name, (ranks, workers, delay) in itertools.product(("trainer", "lightning"), shapes):
        with sandbox() as box:
            job = start_timed(
                box, name, workers, delay, python=python, program=program, ranks=ranks
            )
            found = compare(box, job)
        print(found.advice, found.job["time_shares"], found.own, file=sys.stderr)
        row(
            *(name, ranks, workers, f"{found.own['data']:.0%}", f"{100 * found.error():.1f}"),
            f"{(found.job['step_seconds'] or 0) / found.own['step']:.2f}",
            "names decode_clip" if "decode_clip" in found.advice else found.advice or "none",
        )


def cost():
    def cpu():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    row = table("Profiler", "CPU seconds in 10 s", "In 30 s", "The job's step time, %")
    with sandbox() as box:
        job = start_timed(box, "healthy")
        spy = [installed("py-spy"), "record", "--nonblocking", "-f", "speedscope", "-o", "spy"]
        commands = {
            "gpuwatch": [processes.GPUWATCH, "profile", job.pid, "-o", "own", "--for"],
            "py-spy": [*spy, "--subprocesses", "--pid", job.pid, "--duration"],
        }

        def start(name, seconds):
            return box.start([*commands[name], seconds], stdout=DEVNULL, stderr=DEVNULL)

        def used(name, seconds):
            before = cpu()
            start(name, seconds).wait()
            return f"{cpu() - before:.2f}"

        for name in commands:
            row(name, used(name, 10), used(name, 30), slowdown(job, start(name, 999)))


def slowdown(job, profiler):
    """The profiler runs in every other quarter of a second, for a minute. A 95% interval."""
    time.sleep(2)
    steps = []
    for number in itertools.islice(itertools.cycle((signal.SIGSTOP, signal.SIGCONT)), 241):
        profiler.send_signal(number)
        own_shares(job)
        time.sleep(0.25)
        steps.append(own_shares(job)["step"])
    profiler.kill()
    profiler.wait()
    slower = [200 * steps[n] / (steps[n - 1] + steps[n + 1]) - 100 for n in range(1, 240, 2)]
    return (
        f"{statistics.fmean(slower):+.1f} ± {2 * statistics.stdev(slower) / len(slower) ** 0.5:.1f}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (causes, frameworks, standin, cost)}
    parts[sys.argv[1]](*sys.argv[2:])

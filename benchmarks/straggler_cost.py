"""What looking for stragglers costs a daemon, for a job of 8 ranks that is even and then late.

    python benchmarks/straggler_cost.py [SECONDS]

The cost is too small to show between two daemons, so the engine runs here with those parts timed.
"""

import sys
import time
from collections import defaultdict

from common import processes, sandbox, table

from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.pace import PaceWatch
from gpuwatch.sensors.recorder import arrivals
from gpuwatch.sensors.sampling.profiler import Profiler

SETTLE = 30  # seconds; a new job is compared more often


def timed(owner, name, calls):
    """Adds the CPU time and the wall time of each call to `calls`."""
    function = getattr(owner, name)

    def wrapper(*arguments, **options):
        cpu, began = time.thread_time(), time.monotonic()
        result = function(*arguments, **options)
        calls.append((time.thread_time() - cpu, time.monotonic() - began))
        return result

    setattr(owner, name, wrapper)


def main(seconds):
    calls = defaultdict(list)
    timed(arrivals, "columns_of", calls["comparing"])
    timed(arrivals.ArrivalLog, "add", calls["comparing"])
    timed(PaceWatch, "follow", calls["comparing"])
    timed(Profiler, "_run", calls["sampling"])
    engine = Engine(Config(), None)

    def watch(length):
        end = time.monotonic() + length
        return engine.run(lambda _: time.monotonic() > end).report

    with sandbox() as box:
        job = [sys.executable, processes.PROGRAMS / "paced.py", "ddp", 8, "chronic"]
        # An engine takes its own descendants for helpers, so the job is given another parent.
        box.start(["setsid", "--fork", *job], {"MASTER_PORT": processes.free_port(), "STEP": "0.3"})
        watch(SETTLE)
        for each in calls.values():
            each.clear()
        assert watch(seconds).jobs[0].step_seconds
        even = sum(cpu for each in calls.values() for cpu, _ in each) / seconds
        (box.directory / "go").touch()
        assert [incident.kind for incident in watch(seconds).incidents] == ["straggler"]
    cpu, lasted = map(sum, zip(*calls["sampling"], strict=True))
    row = table("Part", "Share of a core")
    row("Comparing an even job's ranks", f"{even:.2%}")
    row("Sampling a suspect, while that lasts", f"{cpu / lasted:.2%}")
    engine.close()


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)

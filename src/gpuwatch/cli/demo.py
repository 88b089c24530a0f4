"""gpuwatch demo."""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuwatch.capture.supervision import Supervision
from gpuwatch.cli import output
from gpuwatch.config import Config, WatchConfig
from gpuwatch.engine.loop import Engine
from gpuwatch.model.errors import UserError
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Report
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line
from gpuwatch.present.machine import job_lines, source_lines
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.sensors.jobs.tracker import Followed
from gpuwatch.tui.backend.local import PrivateFeed

JOBS = (
    "healthy",
    "mismatch",
    "stalled_rank",
    "straggler",
    "native_crash",
    "starved_loader",
    "leak",
)
_STARTED = "seven real jobs on the CPU; six of them will go wrong"
_FAULTS = {Kind.COLLECTIVE_MISMATCH, Kind.STALLED_RANK, Kind.STRAGGLER, Kind.CRASH}
_FAULTS |= {Kind.UNDERUSED, Kind.MEMORY_LEAK}
_PROGRAM = Path(__file__).parent.parent / "workloads" / "demo.py"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # the launcher forks, so it must have no thread pools
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}
_LAUNCHERS = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "PMI",
    "OMPI_",
    "SLURM_",
)
_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
_STALL_AFTER = 3.0
_DEADLINE = 180.0


def run_demo(settings: Config) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that everything is cleaned up
    with demo_feed(settings) as feed:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            return _print_diagnoses(feed)
        from gpuwatch.tui.app import show

        return show(feed, f"Started {_STARTED} in the next minute.")


@contextlib.contextmanager
def demo_feed(settings: Config) -> Iterator[PrivateFeed]:
    """Starts the demo's jobs, with an engine and a store of their own, and yields their feed.

    The jobs and their files are removed afterwards.
    """
    python = _python_with_torch(settings)
    watch = WatchConfig(stall_after=_STALL_AFTER, hold=float("inf"), trace=settings.watch.trace)
    settings = replace(settings, watch=watch, stress=replace(settings.stress, enabled=False))
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="gpuwatch-demo-")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        jobs = stack.enter_context(contextlib.ExitStack())  # the jobs end after the feed is closed
        feed = stack.enter_context(contextlib.closing(PrivateFeed(settings, Path(folder))))
        logs = [jobs.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in JOBS]
        # All the supervisors are started before any is waited for. Each is in a session of its own,
        # out of reach of the terminal's signals, and ends its job even if gpuwatch is killed.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "start_new_session": True}
        supervisions = [Supervision(feed.engine.note, stdout=f, stderr=f, **options) for f in logs]
        for supervision in supervisions:
            jobs.callback(supervision.close)
        for name, supervision, log in zip(JOBS, supervisions, logs, strict=True):
            _launch(feed.engine, supervision, python, Path(folder, f"{name}.py"), log.fileno())
        yield feed


def _python_with_torch(settings: Config) -> str:
    python = os.path.expanduser(settings.stress.python) or sys.executable
    try:
        missing = subprocess.run([python, "-c", _HAS_TORCH], capture_output=True).returncode
    except OSError as error:
        raise UserError(f"can't run {python}: {error.strerror}. Check stress.python.") from None
    if missing:
        raise UserError(
            f"the demo needs PyTorch. Install it with `{shlex.quote(python)} -m pip install "
            "torch`, or set GPUWATCH_STRESS_PYTHON to a Python that has it."
        )
    return python


def _launch(engine: Engine, supervision: Supervision, python: str, script: Path, log: int) -> None:
    # Run a copy, as frames in site-packages would be taken for a library's and folded away.
    shutil.copyfile(_PROGRAM, script)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS)}
    started = supervision.launch(
        [python, str(script)],
        {os.fsencode(k): os.fsencode(v) for k, v in (inherited | _ENVIRONMENT).items()},
        trace=engine.config.watch.trace,
        owned=True,
        scratch=str(script.parent),
    )
    if started.error or started.pid is None:
        raise UserError(f"can't run {python}: {os.strerror(started.error or 0)}")
    followed = Followed(script.name, f"python {script.name}", functools.partial(tail, log))
    engine.follow(started.pid, followed, supervision)


def is_diagnosed(report: Report | None) -> bool:
    return report is not None and {incident.kind for incident in report.incidents} >= _FAULTS


def _print_diagnoses(feed: PrivateFeed) -> int:
    output.say(f"started {_STARTED}")
    deadline = time.monotonic() + _DEADLINE
    while not is_diagnosed(report := feed.latest()):
        all_failed = report and report.jobs and all(job.state == "failed" for job in report.jobs)
        if all_failed or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    if report is not None:
        for incident in report.incidents:
            output.show([*brief(incident, frames=True), Line()])
        output.show(
            [*job_lines(report.jobs), *source_lines([s for s in report.sources if s.blind])]
        )
    if not is_diagnosed(report):
        raise UserError("not every fault of the demo was diagnosed; what was seen is above")
    return 0

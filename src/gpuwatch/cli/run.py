"""gpuwatch run."""

import contextlib
import errno
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.capture import stderr
from gpuwatch.capture.supervision import Supervision
from gpuwatch.cli import output
from gpuwatch.cli.account import Account
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.view import View
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.jobs import RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Report
from gpuwatch.model.secrets import masked, secret_values
from gpuwatch.present.incidents import brief, headline
from gpuwatch.present.lines import Line
from gpuwatch.sensors.jobs import commands
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.sensors.jobs.tracker import Followed
from gpuwatch.system import procfs
from gpuwatch.system.helpers import FOR_THE_JOB

KILLED_A_HANG = 124
_FORWARDED = (*FOR_THE_JOB, signal.SIGTSTP, signal.SIGCONT)
# Seconds. A job that runs this long after being asked to end is taken to have carried on.
_WINDING_DOWN = 300.0
_NO_NATIVE = "crashes get faulthandler's Python frames only"
# These make the driver print a CUDA fault and its kernel. The dump leaves out the GPU's memory, so
# that it takes only seconds.
_GPU_CORE_DUMP = {
    b"CUDA_ENABLE_COREDUMP_ON_EXCEPTION": b"1",
    b"CUDA_COREDUMP_SHOW_PROGRESS": b"1",
    b"CUDA_COREDUMP_GENERATION_FLAGS": b"skip_nonrelocated_elf_images,skip_global_memory,"
    b"skip_shared_memory,skip_local_memory,skip_constbank_memory",
}


class KillRule(NamedTuple):
    """When `run` kills a hung job. A hang that is proved is always killed at once."""

    # Seconds that an unproved hang may last; None means until it is critical.
    after: float | None = None
    at_warning: bool = False

    def applies_to(self, incident: Incident) -> bool:
        waited = incident.waited_seconds
        if waited is None or incident.resolved_at or incident.event or incident.severity == "info":
            return False
        if incident.proved:
            return True
        if incident.unseen and incident.severity != "critical":
            return False  # if the culprit is on another host, that host's `run` ends the job
        if self.after is not None:
            return waited >= self.after
        return (
            incident.kind is not Kind.SLOW_RANK
            if self.at_warning
            else incident.severity == "critical"
        )


def run_command(
    settings: config.Config,
    command: Sequence[str],
    report_path: Path | None,
    kill: KillRule | None,
    *,
    gpu_core_dump: bool,
) -> int:
    if report_path is not None:
        output.check_writable(report_path)

    def announce(incident: Incident) -> None:
        _announce(incident, engine.why_unstored(incident))

    engine = Engine(settings, config.state_directory(), only_followed=True, announce=announce)
    job = _Run(engine, command, _environment(gpu_core_dump=gpu_core_dump), kill)
    try:
        code, report = job.to_the_end()
    finally:
        engine.close(ending="killed" if job.killed else None)
    output.show(job.account.lines(), err=True)
    if (profile := job.account.profile) is not None:
        shares = {"time_shares": profile.shares, "profile": profile}
        report = replace(report, jobs=tuple(replace(each, **shares) for each in report.jobs))
    if report_path is not None:
        try:
            output.write_private(report_path, output.as_json(report))
        except UserError as error:  # the job's own exit status still stands
            output.say(str(error))
    if job.interrupted:
        # A shell loop stops at Ctrl-C only if its command dies of SIGINT, so die as the job did.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


def _announce(incident: Incident, unstored: str | None) -> None:
    if not incident.counts:
        lines = [headline(incident)]
    else:
        text = (
            f"Not stored: {unstored}" if unstored else f"Details: gpuwatch incidents {incident.id}"
        )
        more = Line(text, "faint", indent=2)
        lines = [*brief(incident, frames=True), more]
    lines[0].text = f"gpuwatch: {lines[0].text}"
    output.show(lines, err=True)


def _environment(*, gpu_core_dump: bool) -> dict[bytes, bytes]:
    """The environment as gpuwatch got it, before Python's start-up added to it."""
    items = Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = dict(item.partition(b"=")[::2] for item in items if b"=" in item)
    if b"TORCH_NCCL_TRACE_BUFFER_SIZE" not in environment:
        environment.setdefault(b"TORCH_FR_BUFFER_SIZE", b"2000")  # off by default before 2.11
    return _GPU_CORE_DUMP | environment if gpu_core_dump else environment


class _Run:
    def __init__(
        self,
        engine: Engine,
        command: Sequence[str],
        environment: dict[bytes, bytes],
        kill: KillRule | None,
    ) -> None:
        self._engine, self._command, self._rule = engine, command, kill
        self._environment, self.account = environment, Account(engine)
        self._suspended = threading.Event()
        self._received: dict[int, float] = {}  # when each signal last came
        self.killed = self.interrupted = False

    def to_the_end(self) -> tuple[int, Report]:
        engine, command = self._engine, self._command
        copy, read_stderr = self._stderr_source()
        # `cwd` keeps subprocess from using posix_spawn, which leaves two signals ignored.
        inherit = {"close_fds": False, "cwd": "."}
        supervision = Supervision(engine.note, self._stopped, engine.wake, **inherit)
        with contextlib.closing(supervision):
            trace = engine.config.watch.trace
            for number in _FORWARDED:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, lambda number, _: self._pass_on(supervision, number))
            started = supervision.launch(command, self._environment, trace=trace, stderr_copy=copy)
            if started.error or started.pid is None:
                missing = started.error == errno.ENOENT
                reason = "command not found" if missing else os.strerror(started.error or 0)
                output.say(f"{command[0]}: {reason}")
                return 127 if missing else 126, engine.view.report
            if not supervision.traced:
                why = f"ptrace was refused ({started.untraced})" if trace else "tracing is off"
                output.say(f"{why}, so {_NO_NATIVE}")
            name, secrets = commands.short_name(command), secret_values(command, os.environ)
            followed = Followed(
                name,
                masked(command),
                read_stderr,
                asked_to_end=self._was_asked_to_end,
                secrets=secrets,
            )
            engine.follow(started.pid, followed, supervision)
            return self._watch(supervision, started.pid)

    def _was_asked_to_end(self) -> bool:
        asked = (self._received.get(n, -math.inf) for n in (signal.SIGTERM, signal.SIGINT))
        return time.monotonic() - max(asked) < _WINDING_DOWN

    def _pass_on(self, supervision: Supervision, number: int) -> None:
        self._received[number] = time.monotonic()
        supervision.forward(number)

    def _stderr_source(self) -> tuple[int | None, Callable[[], str | None]]:
        """A descriptor for the relay to copy stderr to, and a function that reads stderr's tail.

        The descriptor is None if no relay is needed.
        """
        # A shell at its prompt does job control through stderr, so that must be the terminal.
        shell = os.path.basename(self._command[0]) in commands.SHELLS
        interactive = shell and all(word in ("-i", "-l") for word in self._command[1:])
        with contextlib.suppress(OSError):
            if stderr.is_file(2):
                fd = os.open("/proc/self/fd/2", os.O_RDONLY)
                return None, functools.partial(tail, fd, os.fstat(fd).st_size)
            if self._engine.config.watch.read_stderr and not interactive:
                fd = os.memfd_create("stderr", 0)
                return fd, functools.partial(tail, fd)
        return None, lambda: None

    def _stopped(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._suspended.set()
            self._engine.wake()

    def _watch(self, supervision: Supervision, pid: int) -> tuple[int, Report]:
        def over(view: View) -> bool:
            if self._suspended.is_set():
                self._suspended.clear()
                _suspend_self()
                return False  # this view was made before the command ended
            self.account.follow(view)
            doomed = self._rule is not None and any(
                map(self._rule.applies_to, view.report.incidents)
            )
            return doomed or supervision.finished.is_set()

        self._engine.run(over, patient=False)
        if not supervision.finished.is_set():
            return KILLED_A_HANG, self._kill(supervision, pid)
        code = supervision.exit_code
        if code is None:
            code = self._outlive_supervisor(pid)
        self.interrupted = code == -signal.SIGINT and signal.SIGINT in self._received
        return code if code >= 0 else 128 - code, self._engine.settle(patient=True).report

    def _outlive_supervisor(self, pid: int) -> int:
        output.say("the supervisor was killed; the job runs on, untraced")
        for number in FOR_THE_JOB:
            signal.signal(number, lambda number, _: os.kill(pid, number))

        def root(view: View) -> list[RankState]:
            return [rank for job in view.jobs if job.solo for rank in job.ranks if rank.pid == pid]

        last = self._engine.run(lambda view: all(rank.death for rank in root(view)), patient=False)
        code = next((rank.death.code for rank in root(last) if rank.death), None)
        return 3 if code is None else code

    def _kill(self, supervision: Supervision, pid: int) -> Report:
        report = self._engine.settle().report
        output.say("stacks are taken; ending the hung job")
        self.killed = True
        supervision.condemn(pid)
        for victim in (pid, *procfs.descendants(pid)):
            with contextlib.suppress(OSError):
                os.kill(victim, signal.SIGTERM)
        supervision.finished.wait(2)
        supervision.end()
        # A round trip: the supervisor answers only after reporting every death.
        supervision.stacks([])
        return report


def _suspend_self() -> None:
    """Suspends gpuwatch when its job is suspended, as the shell watches only gpuwatch."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)

"""Counters that tell a working rank from an idle one."""

import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from gpuwatch.model.jobs import RunState
from gpuwatch.system import procfs

# The names of communication and driver threads, which wake or spin even when the job is stuck.
_TRANSPORT = re.compile(
    r"gloo_|pt_gloo|pt_nccl|pt_tcpstore|NCCL |cuda[-0-9]|async$|event_engine|grpc"
)
_STATES: dict[str, RunState] = {"R": "running", "T": "stopped", "D": "disk-sleep"}
# Seconds in a ptrace stop that count as stopped. A tracer that only takes stacks lets go sooner.
_TRACER_PAUSE = 1.5
_OWN_TRACER_PAUSE = 30.0
_PTRACE_EVENT_STOP = 128


class Usage(NamedTuple):
    state: RunState
    cpu: float
    io: int
    transport_cpu: float
    wakeups: int


class Meter:
    """Reads a rank's run state, and its CPU time and I/O with those of its children.

    The totals are sums of increments, so they do not fall when a thread or a child ends.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last: dict[int, tuple[float, int]] = {}
        self._cpu = self._transport_cpu = 0.0
        self._io = 0
        # The lead thread's voluntary context switches, as last read.
        self._switches: int | None = None
        self._by_tracer = 0  # how many of those switches a tracer caused, as when taking stacks
        # During a ptrace stop: the lead thread's count of switches, and when the stop was first
        # seen.
        self._traced: tuple[int, float] | None = None

    def read(self, lead: int, children: Iterable[int]) -> Usage:
        threads = procfs.thread_stats(self._pid)
        if not threads:
            raise ProcessLookupError(self._pid)
        transport = {t.pid for t in threads if _TRANSPORT.match(t.name) and t.pid != lead}
        current = {
            t.pid: (t.cpu, 0 if t.pid in transport else _io(f"{self._pid}/task/{t.pid}"))
            for t in threads
        }
        current[0] = threads[0].reaped_cpu, 0
        for child in children:
            try:
                current[child] = _process_usage(child)
            except OSError:
                continue
        for key, (cpu, io) in current.items():
            old_cpu, old_io = self._last.get(key, (cpu, io))
            if key in transport:
                self._transport_cpu += max(0.0, cpu - old_cpu)
            else:
                self._cpu += max(0.0, cpu - old_cpu)
                self._io += max(0, io - old_io)
        self._last = current
        thread = next((t for t in threads if t.pid == lead), threads[0])
        switches = procfs.wakeups(self._pid, thread.pid)
        if self._switches is not None and (thread.state == "t" or self._traced):
            self._by_tracer += switches - self._switches
        self._switches, state = switches, self._state(thread, switches)
        return Usage(state, self._cpu, self._io, self._transport_cpu, switches - self._by_tracer)

    def _state(self, thread: procfs.Stat, wakeups: int) -> RunState:
        now = time.monotonic()
        if thread.state != "t":
            self._traced = None
        elif self._traced is None or self._traced[0] != wakeups:
            self._traced = wakeups, now
        held = now - self._traced[1] if self._traced else 0.0
        # A debugger consumes the signal behind a stop and gpuwatch's tracer does not, which tells
        # the two apart.
        cause = thread.exit_code & 0xFF if thread.state == "t" else 0
        if thread.stopped or self._frozen():  # frozen by its cgroup, as with `docker pause`
            return "stopped"
        if cause and held >= _OWN_TRACER_PAUSE:
            return "stopped"
        # A stop to take the thread's stack counts as sleeping, as it is no sign of work. A stop to
        # record a crash counts as running.
        if cause:
            return "sleeping" if thread.exit_code >> 8 == _PTRACE_EVENT_STOP else "running"
        return "stopped" if held >= _TRACER_PAUSE else _STATES.get(thread.state, "sleeping")

    def _frozen(self) -> bool:
        directory = procfs.cgroup_directory(self._pid, "freezer")
        for file, sign in (("cgroup.events", b"frozen 1"), ("freezer.state", b"FROZEN")):
            try:
                return sign in procfs.read(f"{directory}/{file}")
            except OSError:
                continue
        return False


def is_stopped_alone(pid: int) -> bool:
    """Whether the process was stopped on its own, and not with its whole session.

    Ctrl-Z needs a terminal, and a cgroup freezer or a scheduler would stop the parent too.
    """
    own = procfs.stat(pid)
    return (
        own.state in "Tt" and not own.terminal and procfs.stat(own.parent or pid).state not in "Tt"
    )


def awaits_input(pid: int) -> bool:
    """Whether the process waits at a prompt, or reads the stdin that it shares with gpuwatch."""
    try:
        blocked = procfs.syscall(pid, pid)
        if blocked is None or blocked.name not in ("read", "select", "pselect", "poll", "ppoll"):
            return False
        source = os.readlink(f"/proc/{pid}/fd/0")
        terminal = source.startswith(("/dev/pts/", "/dev/tty"))
        if blocked.name == "read":
            ours = source == os.readlink("/proc/self/fd/0")
            return blocked.arguments[0] == 0 and (terminal or ours)
        return terminal and blocked.arguments[0] == 1  # line editors wait on just one descriptor
    except OSError:
        return False


def _process_usage(pid: int) -> tuple[float, int]:
    stat = procfs.stat(pid)
    return stat.cpu + stat.reaped_cpu, _io(str(pid))


def _io(task: str) -> int:
    try:
        io = procfs.fields(f"/proc/{task}/io")
    except OSError:
        return 0
    return sum(int(io[name]) for name in ("rchar", "wchar", "read_bytes"))

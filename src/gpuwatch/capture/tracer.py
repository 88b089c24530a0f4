"""Follows a process tree with ptrace, passing every signal through unchanged."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

from gpuwatch.capture import dying, images, ptrace
from gpuwatch.model.jobs import CRASH_SIGNALS
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs


class Tracer:
    """Handles the ptrace events of traced processes, and reports their deaths, exits and stops.

    Every method must be called on one thread: ptrace ties a tracee to its tracing thread.
    """

    def __init__(
        self,
        on_death: Callable[[dying.Remains], None],
        on_exit: Callable[[int, int], None],
        on_stop: Callable[[int, int], None],
    ) -> None:
        self._on_death, self._on_exit, self._on_stop = on_death, on_exit, on_stop
        self._handled: dict[int, ptrace.Fault] = {}  # by thread: the last fault given to a handler
        self._recorded: set[int] = set()
        self.condemned: set[int] = set()  # trees that gpuwatch itself is about to kill

    def attach(self, pid: int) -> bool:
        """Trace a running process, which goes on without a pause."""
        seen: set[int] = set()
        attached = False
        with contextlib.suppress(OSError):
            while fresh := set(procfs.tids(pid)) - seen:
                for tid in fresh:
                    attached |= ptrace.request(ptrace.SEIZE, tid, 0, ptrace.FOLLOW_ALL)
                seen |= fresh
        return attached

    def drain(self, limit: int = 1000) -> bool:
        """Handle waiting events. True if there may be more."""
        for _ in range(limit):
            try:
                event = os.waitid(os.P_ALL, 0, ptrace.PEEK)
            except ChildProcessError:
                return False
            if event is None:
                return False
            tid = event.si_pid
            if event.si_code == os.CLD_TRAPPED:
                self._resume(tid, event.si_status & 0xFF, event.si_status >> 8)
            elif event.si_code == os.CLD_STOPPED:  # a child that is not traced
                os.waitid(os.P_PID, tid, os.WSTOPPED | os.WNOHANG)
                self._on_stop(tid, event.si_status)
            else:
                status = os.waitpid(tid, ptrace.REAP)[1]
                self._handled.pop(tid, None)
                self._recorded.discard(tid)
                self.condemned.discard(tid)
                self._on_exit(tid, os.waitstatus_to_exitcode(status))
        return True

    def _resume(self, tid: int, number: int, event: int) -> None:
        if event == ptrace.EVENT_STOP and number in procfs.STOP_SIGNALS:
            ptrace.request(ptrace.LISTEN, tid)  # it stays stopped until SIGCONT, as if untraced
            self._on_stop(tid, number)
            return
        try:
            if event == ptrace.EVENT_EXIT:
                self._leaving(tid, ptrace.event_message(tid))
            elif event == ptrace.EVENT_EXEC:
                self._handled.pop(tid, None)
            elif not event and number in CRASH_SIGNALS:
                self._signalled(tid, number)
        except OSError:
            pass  # the process was killed meanwhile
        finally:
            ptrace.request(ptrace.CONT, tid, 0, 0 if event else number)

    def _signalled(self, tid: int, number: int) -> None:
        status = procfs.fields(f"/proc/{tid}/status")
        fault = ptrace.fault(tid, number)
        if (int(status["SigCgt"], 16) | int(status["SigIgn"], 16)) >> (number - 1) & 1:
            # The program handles or ignores this signal, so it may survive, and the fault is only
            # remembered. Handlers chain by raising the signal again. Such a repeat has no address,
            # and does not replace the real fault.
            if fault.address is not None or tid not in self._handled:
                self._handled[tid] = fault
        else:
            self._record(int(status["Tgid"]), -number, tid, fault.address, stack=True)

    def _leaving(self, tid: int, status: int) -> None:
        if not status:
            return
        pid = int(procfs.fields(f"/proc/{tid}/status")["Tgid"])
        code = os.waitstatus_to_exitcode(status)
        if code == -signal.SIGKILL:
            if self.condemned.isdisjoint((pid, *procfs.ancestors(pid))):
                self._record(pid, code, None, None, stack=True)
        elif -code in CRASH_SIGNALS:
            # The process is dying of a signal that had a handler when we passed it on. Another
            # thread's fault removed the handler just afterwards.
            threads = (t for t in (tid, *procfs.tids(pid)) if t in self._handled)
            suspect = next((t for t in threads if self._handled[t].signal == -code), None)
            self._record(pid, code, suspect, None, stack=True)
        elif code > 0:
            # Some libraries catch a fault, print something, and exit from the handler.
            suspect = next((t for t in procfs.tids(pid) if t in self._handled), None)
            self._record(pid, code, suspect, None, stack=suspect is not None)

    def _record(
        self, pid: int, code: int, tid: int | None, address: int | None, *, stack: bool
    ) -> None:
        if pid not in self._recorded:
            self._recorded.add(pid)
            earlier = self._handled.get(tid or 0)
            self._on_death(dying.record(pid, code, tid, address, earlier, stack=stack))

    def image(self, pid: int) -> images.Image:
        """Copies the stacks of a live traced process, which only its tracer can pause."""
        return images.take(Target(pid, torch=False), self._interrupted)

    @contextlib.contextmanager
    def _interrupted(self, tid: int) -> Iterator[ptrace.Registers | None]:
        status = None
        if ptrace.request(ptrace.INTERRUPT, tid):
            status = ptrace.await_stop(tid, time.monotonic() + 0.2)
        try:
            yield None if status is None else ptrace.registers(tid)
        finally:
            if status is not None:
                self._resume(tid, status & 0xFF, status >> 8)

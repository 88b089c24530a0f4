"""The process that is a job's parent and tracer.

It is apart from the engine so that the job never waits for the engine's work, and so that
something is left to end gpuwatch's own trials if gpuwatch is killed.
"""

import contextlib
import errno
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from gpuwatch.capture import dying, protocol, ptrace, stacks
from gpuwatch.capture.stderr import Relay
from gpuwatch.capture.tracer import Tracer
from gpuwatch.model.jobs import Death
from gpuwatch.system import privileges, procfs
from gpuwatch.system.helpers import FOR_THE_JOB

# The supervisor blocks these signals. They are meant for the job, which shares its process group.
_BLOCKED = {*FOR_THE_JOB, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_AT_ONCE = 32  # the most deaths that one unwinder process is given


class Supervisor:
    def __init__(self, channel: protocol.Channel) -> None:
        self._channel = channel
        self._tracer = Tracer(self._died, self._exited, self._stopped)
        self._launch: protocol.Launch | None = None
        self._root: int | None = None
        self._root_recorded = False
        self._group_signals: dict[int, float] = {}  # when each signal last reached the whole group
        self._relay: Relay | None = None
        self._slow: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unfinished: queue.SimpleQueue[dying.Remains] = queue.SimpleQueue()
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)

    def run(self) -> None:
        first = self._channel.receive()
        try:
            if isinstance(first, protocol.Launch):
                self._start(first)  # this forks, so it must come before any thread is started
            elif first is not None:
                self._obey(first)
            threading.Thread(target=self._work, daemon=True).start()
            self._serve()
        finally:
            if self._launch and self._launch.owned:
                self._end_everything()
            if self._launch and self._launch.scratch:
                shutil.rmtree(self._launch.scratch, ignore_errors=True)

    def _serve(self) -> None:
        wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poll = select.poll()
        poll.register(wakeups, select.POLLIN)
        poll.register(self._channel.socket, select.POLLIN)
        while True:
            for fd, _ in poll.poll(0 if self._tracer.drain() else None):
                if fd == wakeups:
                    os.read(wakeups, 4096)
                elif (message := self._channel.receive()) is None:
                    return  # gpuwatch has gone, and exiting detaches every tracee
                else:
                    self._obey(message)

    def _work(self) -> None:
        """Runs the queued unwinding and sending, which are slow and must not hold up a tracee."""
        while True:
            self._slow.get()()

    def _later(self, message: protocol.Message) -> None:
        self._slow.put(lambda: self._channel.send(message))

    def _start(self, launch: protocol.Launch) -> None:
        self._launch = launch
        if launch.stderr_copy is not None:
            os.set_inheritable(launch.stderr_copy, False)
            self._relay = Relay(launch.stderr_copy)
        ptrace.become_subreaper()  # orphans stay our descendants, which Yama requires
        (go, release), (errors, report) = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.close(release)
                self._exec(launch, traced=os.read(go, 1) == b"t")
            except OSError as error:
                os.write(report, bytes([error.errno or 0]))
            finally:
                os._exit(127)
        options = ptrace.FOLLOW_ALL | (ptrace.EXIT_KILL if launch.owned else 0)
        traced = launch.trace and ptrace.request(ptrace.SEIZE, pid, 0, options)
        refusal = ptrace.last_error() if launch.trace and not traced else None
        self._root = pid
        os.write(release, b"t" if traced else b"u")
        for fd in (go, release, report, *([self._relay.writer] if self._relay else ())):
            os.close(fd)
        while not select.select([errors], [], [], 0.002)[0]:
            self._tracer.drain()
        failure = os.read(errors, 1)
        os.close(errors)
        self._channel.send(protocol.Started(pid, failure[0] if failure else None, refusal))
        # Holding the job's pipes open would hide their closing from the other end.
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)

    def _exec(self, launch: protocol.Launch, *, traced: bool) -> None:
        if self._relay is not None:
            for fd in self._relay.replaces:
                os.dup2(self._relay.writer, fd)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them at start-up
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if launch.unprivileged:
            privileges.drop()
        fallback = {} if traced else {b"PYTHONFAULTHANDLER": b"1"}
        command, environment = launch.command, fallback | launch.environment
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            # Do as a shell does, and run a script that has no #! line with /bin/sh.
            script = shutil.which(command[0]) if error.errno == errno.ENOEXEC else None
            if script is None or b"\0" in procfs.read(os.fsdecode(script), 80):
                raise
            os.execve("/bin/sh", [b"sh", script, *command[1:]], environment)

    def _obey(self, message: protocol.Message) -> None:
        match message:
            case protocol.Attach(pid):
                self._tracer.attach(pid)
            case protocol.Condemn(pid) if os.getpid() in procfs.ancestors(pid):
                self._tracer.condemned.add(pid)
            case protocol.End():
                self._end_everything()
            case protocol.Forward(number):
                self._forward(number)
            case protocol.Ask(pids, serial):
                taken = []
                for pid in pids:
                    with contextlib.suppress(OSError):
                        taken.append(self._tracer.image(pid))

                def answer() -> None:
                    unwound = stacks.unwind(taken) if taken else []
                    found = list(map(stacks.process_stack, taken, unwound))
                    self._channel.send(protocol.Answer(found, serial))

                self._slow.put(answer)

    def _forward(self, number: int) -> None:
        # The signal is not forwarded if the supervisor got it too, since the job then has it
        # already. A scheduler signals a job's processes one by one, so wait briefly for ours.
        if signal.sigtimedwait([number], 0.02) is not None:
            self._group_signals[number] = time.monotonic()
        # The kernel merges two signals that come in quick succession into one, so a signal that
        # reached the group a moment ago counts for this request too.
        since = time.monotonic() - self._group_signals.get(number, float("-inf"))
        if since > 0.25 and self._root is not None:
            os.kill(self._root, number)

    def _died(self, remains: dying.Remains) -> None:
        self._root_recorded |= remains.death.pid == self._root
        if remains.death.capturing:
            # The death is sent at once, before its stack is unwound, so that the other ranks are
            # read before their launcher ends them.
            self._channel.send(protocol.Died(remains.death))

        self._unfinished.put(remains)
        self._slow.put(self._finish_deaths)

    def _finish_deaths(self) -> None:
        """Unwinds all waiting deaths together, as the unwinder is slow to start."""
        batch = [self._unfinished.get() for _ in range(min(_AT_ONCE, self._unfinished.qsize()))]
        if batch and self._relay:
            self._relay.flush()
        for death in dying.complete(batch):
            self._channel.send(protocol.Died(death))

    def _exited(self, pid: int, code: int) -> None:
        if pid == self._root:
            self._root = None
            if self._relay:
                self._slow.put(self._relay.flush)
            if not self._root_recorded:
                self._later(protocol.Died(Death(pid, time.monotonic(), code, traced=True)))
            self._later(protocol.Exited(code))

    def _stopped(self, pid: int, number: int) -> None:
        if pid == self._root:
            self._channel.send(protocol.Stopped(number))

    def _end_everything(self) -> None:
        self._tracer.condemned.add(os.getpid())
        deadline = time.monotonic() + 5
        while (victims := procfs.descendants(os.getpid())) and time.monotonic() < deadline:
            for pid in victims:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            self._tracer.drain()


if __name__ == "__main__":
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    Supervisor(protocol.Channel(connection)).run()
    os._exit(0)

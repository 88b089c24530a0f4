"""Makes one hook's calls, on a thread of its own, until each has gone through."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.report import Source
from gpuwatch.model.secrets import without_secrets
from gpuwatch.model.text import count, duration, plain
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.service.outbox import Call, Outbox
from gpuwatch.system import privileges

log = logging.getLogger(__name__)
MAX_WAITING = 1000
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 30.0  # seconds


class Receiver(NamedTuple):
    command: Sequence[str]
    preamble: bytes  # written to the command's stdin before each call's body
    timeout: float
    retries: int  # how many retries may fail before the hook is reported as failing


class Delivery:
    """The queue of one hook's calls, and the thread that makes them.

    The calls about one incident are made in order. A call that fails does not hold up those about
    other incidents.
    """

    def __init__(self, name: str, outbox: Outbox) -> None:
        self._name, self._outbox = name, outbox
        self._changed = threading.Condition()
        self._receiver: Receiver | None = None
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._failures = 0  # in a row
        self._has_news = False  # a new call or receiver has come, so cut any back-off short
        self.waiting = list(outbox.waiting())

    @property
    def source(self) -> Source | None:
        if self._receiver is None:
            return None
        if self._failures <= self._receiver.retries:
            return Source(f"hook-{self._name}", "ok")
        # The reason for the failure is left out: it may quote a job, and every user sees sources.
        detail = f"hooks.{self._name} fails, with {count(len(self.waiting), 'call')} waiting"
        return Source(f"hook-{self._name}", "failed", detail, "See the daemon's log.")

    @property
    def busy(self) -> bool:
        """Whether the hook has calls to make, and is not known to be failing."""
        return bool(self.waiting and (source := self.source) and not source.blind)

    def send_to(self, receiver: Receiver | None) -> None:
        with self._changed:
            self._receiver, self._has_news = receiver, True
            self._changed.notify()
        if receiver is not None and self._thread.ident is None:
            self._thread.start()

    def add(self, call: Call) -> None:
        with self._changed:
            self.waiting.append(call)
            if len(self.waiting) > MAX_WAITING:
                self._drop_one()
            self._has_news = True
            self._changed.notify()

    def _drop_one(self) -> None:
        """Drops the oldest call whose incident has a later call waiting, or else the oldest."""
        calls = Counter(call.incident for call in self.waiting)
        dropped = next((c for c in self.waiting if calls[c.incident] > 1), self.waiting[0])
        self.waiting.remove(dropped)
        dropped.discard()
        log.error(
            "hooks.%s has %d calls waiting, so one about incident %s is dropped",
            *(self._name, MAX_WAITING, dropped.incident),
        )

    def _work(self) -> None:
        if self._name == "command":
            privileges.drop()
        while True:
            with self._changed:
                while not self.waiting or self._receiver is None:
                    self._changed.wait()
                call, receiver, self._has_news = self.waiting[0], self._receiver, False
            try:
                problem = _run(receiver, call.read())
            except OSError as error:
                log.error("a call about incident %s was lost: %s", call.incident, error.strerror)
                problem = None
            with self._changed:
                if problem is None:
                    self._delivered(call)
                else:
                    self._back_off(call, receiver, problem)

    def _delivered(self, call: Call) -> None:
        self._outbox.mark(call.incident, call.state)
        call.discard()
        self.waiting = [each for each in self.waiting if each is not call]
        self._failures = 0

    def _back_off(self, call: Call, receiver: Receiver, problem: str) -> None:
        if self._failures == receiver.retries:
            log.error(
                "hooks.%s failed for incident %s, and will be tried until it works: %s",
                *(self._name, call.incident, plain(problem)),
            )
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _LONGEST_BACKOFF)
        self._failures += 1
        self.waiting = sorted(self.waiting, key=lambda each: each.incident == call.incident)
        self._changed.wait_for(lambda: self._has_news, pause)


@contextlib.contextmanager
def _ended_with_us(group: int) -> Iterator[None]:
    """Has the process group killed if this process dies within the `with` block.

    A shell reads a pipe that only this process holds open, and kills the group if the pipe closes.
    """
    try:
        guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -KILL -{group}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError:
        yield
        return
    with guard:
        try:
            yield
        finally:
            guard.kill()
            guard.wait()


def _run(receiver: Receiver, body: bytes) -> str | None:
    """Runs the hook's command on `body`. Returns what went wrong, or None on success."""
    try:
        with (
            open(os.memfd_create("hook"), "rb") as said,
            subprocess.Popen(
                receiver.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=said,
                start_new_session=True,
            ) as process,
            _ended_with_us(process.pid),
        ):
            try:
                process.communicate(receiver.preamble + body, receiver.timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                return f"it did not finish in {duration(receiver.timeout)}"
            last_line = without_secrets(tail(said.fileno())).strip().rpartition("\n")[2][:200]
            return last_line or f"exit status {process.returncode}" if process.returncode else None
    except OSError as error:
        return f"can't run {receiver.command[0]}: {error.strerror}"

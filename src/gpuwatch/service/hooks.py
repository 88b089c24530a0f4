"""Tells a webhook or a command about incidents, without ever holding up the watch."""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuwatch.config import HooksConfig
from gpuwatch.incidents.store import without_evidence
from gpuwatch.model.incidents import SEVERITY_ORDER, Incident
from gpuwatch.model.report import Source
from gpuwatch.model.secrets import without_secrets
from gpuwatch.model.text import duration, plain
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.service.outbox import Outbox, discard
from gpuwatch.system import privileges
from gpuwatch.system.helpers import helper_command

log = logging.getLogger(__name__)
_MAX_QUEUED = 100
_REFUSED = 65  # as webhook.py exits; importing it would load TLS into the daemon
_LONGEST_BACKOFF = 60.0
_ENDINGS = {"killed": "was killed", "failed": "failed", "ended": "has ended"}


class _Call(NamedTuple):
    command: Sequence[str]
    stdin: bytes
    config: HooksConfig
    incident: str
    kept_in: Path | None


def slack_message(incident: Incident, host: str) -> bytes:
    state = "ACKNOWLEDGED" if incident.acknowledged_at else incident.severity.upper()
    how = f" (the job {_ENDINGS[incident.ending]})" if incident.ending in _ENDINGS else ""
    lines = [f"{'RESOLVED' if incident.resolved_at else state} on {host}: {incident.summary}{how}"]
    if incident.counts:
        for culprit in incident.culprits[:4]:
            name = f"pid {culprit.pid}" if culprit.rank is None else f"rank {culprit.rank}"
            lines += [f"{name} at {culprit.frame}"] if culprit.frame else []
        lines += [incident.advice, f"Details: gpuwatch incidents {incident.id}"]
    # Escaped, a job's text can't be a link or a mention.
    text = plain("\n".join(lines)).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return msgspec.json.encode(
        {"text": text, "mrkdwn": False, "host": host, "incident": without_evidence(incident)}
    )


class Hooks:
    def __init__(self, config: HooksConfig, host: str, outbox: Path | None = None) -> None:
        self.config, self._host = config, host
        self._webhook, self._command = _Caller("webhook"), _Caller("command")
        self._told: set[str] = set()  # open incidents, which may since have become less severe
        self._outboxes = {name: Outbox(outbox, name) for name in ("webhook", "command")}
        for name, own in self._outboxes.items():
            for incident, body, path in own.left_over():
                self._call(name, incident, body, path)

    def announce(self, incident: Incident) -> None:
        config = self.config
        minor = SEVERITY_ORDER[incident.severity] > SEVERITY_ORDER[config.severity]
        if minor and incident.id not in self._told:
            return
        (self._told.discard if incident.resolved_at else self._told.add)(incident.id)
        bodies = {"webhook": slack_message(incident, self._host)} if config.webhook else {}
        bodies |= {"command": msgspec.json.encode(incident) + b"\n"} if config.command else {}
        for name, body in bodies.items():
            self._call(name, incident.id, body, self._outboxes[name].put(incident.id, body))

    def _call(self, hook: str, incident: str, body: bytes, kept_in: Path | None) -> None:
        config = self.config
        if hook == "webhook" and config.webhook:
            helper, url = helper_command("gpuwatch.service.webhook"), config.webhook.encode()
            self._webhook.add(_Call(helper, url + b"\n" + body, config, incident, kept_in))
        elif hook == "command" and config.command:
            self._command.add(_Call(config.command, body, config, incident, kept_in))
        else:
            discard(kept_in)

    def sources(self) -> tuple[Source, ...]:
        pairs = (self.config.webhook, self._webhook), (self.config.command, self._command)
        return tuple(caller.source for configured, caller in pairs if configured)

    def finish(self, seconds: float) -> None:
        """Gives calls that are under way a last chance. The rest are made at the next start."""
        deadline = time.monotonic() + seconds
        while (self._webhook.busy or self._command.busy) and time.monotonic() < deadline:
            time.sleep(0.05)


class _Caller:
    """Makes one hook's calls in order, on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.Queue[_Call] = queue.Queue(_MAX_QUEUED)
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self.source = Source(f"hook-{name}", "ok")

    @property
    def busy(self) -> bool:
        return self._calls.unfinished_tasks > 0

    def add(self, call: _Call) -> None:
        if self._thread.ident is None:
            self._thread.start()
        try:
            self._calls.put_nowait(call)
        except queue.Full:
            self._failed(call, f"{_MAX_QUEUED} calls are already waiting")
            discard(call.kept_in)

    def _failed(self, call: _Call, reason: str) -> None:
        log.error("hooks.%s failed for incident %s: %s", self._name, call.incident, plain(reason))
        # Every user sees sources, and the reason may quote a job.
        detail, remedy = f"the last call of hooks.{self._name} failed", "See the daemon's log."
        self.source = Source(self.source.name, "failed", detail, remedy)

    def _work(self) -> None:
        if self._name == "command":
            privileges.drop()
        while True:
            call = self._calls.get()
            for attempt in range(call.config.retries + 1):
                time.sleep(min(2**attempt / 2, _LONGEST_BACKOFF) if attempt else 0)
                status, reason = _run(call)
                if status == 0 or (status == _REFUSED and self._name == "webhook"):
                    break
            if status == 0:
                self.source = Source(self.source.name, "ok")
            else:
                self._failed(call, reason)
            discard(call.kept_in)
            self._calls.task_done()


@contextlib.contextmanager
def _ended_with_us(group: int) -> Iterator[None]:
    """A shell reads a pipe that only this process holds, and kills the group if that closes."""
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


def _run(call: _Call) -> tuple[int | None, str]:
    """Its exit status, and what to say if that is not 0."""
    try:
        with (
            open(os.memfd_create("hook"), "rb") as said,
            subprocess.Popen(
                call.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=said,
                start_new_session=True,
            ) as process,
            _ended_with_us(process.pid),
        ):
            try:
                process.communicate(call.stdin, call.config.timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                return None, f"it did not finish in {duration(call.config.timeout)}"
            last_line = without_secrets(tail(said.fileno())).strip().rpartition("\n")[2][:200]
            return process.returncode, last_line or f"exit status {process.returncode}"
    except OSError as error:
        return None, f"can't run {call.command[0]}: {error.strerror}"

"""Starts a trial host (workloads/host.py) under a supervisor, and talks to it."""

import itertools
import json
import os
import queue
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpuwatch.capture.supervision import Supervision
from gpuwatch.model.jobs import Death
from gpuwatch.sensors.jobs.logfile import tail

# The package is loaded by path, so the Python that runs it needs no gpuwatch installed.
_BOOT = """\
import importlib, importlib.util, sys
sys.path[:] = [p for p in sys.path if p]
spec = importlib.util.spec_from_file_location("gpuwatch_workloads", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("gpuwatch_workloads.host").main()
"""
_WORKLOADS = Path(__file__).parent.parent / "workloads" / "__init__.py"
Reply = dict[str, Any]


class HostLostError(Exception):
    """The host is gone, so no trial can run."""


class Host:
    def __init__(
        self,
        python: str,
        environment: Mapping[str, str],
        on_death: Callable[[Death], None],
        *,
        trace: bool,
        nice: bool,
        unprivileged: bool,
    ) -> None:
        self._ids = itertools.count()
        self._mailboxes: dict[int, queue.SimpleQueue[Reply]] = {}
        self._sending = threading.Lock()
        self._lost = threading.Event()
        self._socket, theirs = socket.socketpair()
        self._log = os.memfd_create("host-output")
        # In a session of its own, so that Ctrl-C reaches gpuwatch and not the trials.
        self.supervision = Supervision(
            on_death, stdin=theirs, stdout=self._log, stderr=self._log, start_new_session=True
        )
        theirs.close()
        self.scratch = tempfile.mkdtemp(prefix="gpuwatch-")
        encoded = {os.fsencode(k): os.fsencode(v) for k, v in environment.items()}
        started = self.supervision.launch(
            [python, "-c", _BOOT, str(_WORKLOADS)],
            encoded | {b"TMPDIR": os.fsencode(self.scratch)},
            trace=trace,
            owned=True,
            unprivileged=unprivileged,
            scratch=self.scratch,
        )
        self.untraced = started.untraced
        self._problem = started.error and f"can't run {python}: {os.strerror(started.error)}"
        if nice and started.pid and not started.error:
            os.setpriority(os.PRIO_PROCESS, started.pid, 10)
        threading.Thread(target=self._read, name="trial-host", daemon=True).start()

    def open(self, **order: Any) -> int:
        """Send the trial host a new order, and return the id under which its replies come."""
        identifier = next(self._ids)
        self._mailboxes[identifier] = queue.SimpleQueue()
        self.send(identifier, **order)
        return identifier

    def send(self, identifier: int, **order: Any) -> None:
        try:
            with self._sending:
                self._socket.sendall(json.dumps({"id": identifier, **order}).encode() + b"\n")
        except OSError:
            self._lost.set()

    def receive(self, identifier: int, timeout: float) -> Reply | None:
        try:
            return self._mailboxes[identifier].get(timeout=timeout)
        except queue.Empty:
            if self._lost.is_set() or self.supervision.finished.is_set():
                said = tail(self._log).strip().rpartition("\n")[2]
                raise HostLostError(self._problem or f"the trial host ended: {said}") from None
            return None

    def forget(self, identifier: int) -> None:
        del self._mailboxes[identifier]

    def close(self) -> None:
        self.supervision.close()
        self._socket.close()
        os.close(self._log)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _read(self) -> None:
        try:
            with self._socket.makefile("rb") as replies:
                for line in replies:
                    reply = json.loads(line)
                    if mailbox := self._mailboxes.get(reply["id"]):
                        mailbox.put(reply)
        except OSError:
            pass
        self._lost.set()

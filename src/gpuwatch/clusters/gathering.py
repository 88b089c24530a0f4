"""Runs the senders, and keeps the latest snapshot from each."""

import contextlib
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping

from gpuwatch.clusters.cluster import Sender, last_words
from gpuwatch.clusters.wire import Decoder
from gpuwatch.formats.snapshots.schema import Snapshot, decode
from gpuwatch.model.errors import UserError

_GRACE = 5.0  # seconds for a sender to end, once it is asked to


class _Running:
    def __init__(self, sender: Sender, environment: Mapping[str, str]) -> None:
        self.sender, self.has_sent = sender, False
        self.said: deque[bytes] = deque(maxlen=16)
        pipe = subprocess.PIPE
        # A sender that streams snapshots ends when its stdin closes. With a pipe for stdin, that
        # happens even if this process is killed.
        self.process = subprocess.Popen(
            sender.command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
        )


class Gathering:
    """Runs the senders and keeps their latest snapshots. Any thread may read it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._changed = threading.Condition()
        self._running: list[_Running] = []
        # Each latest snapshot and when it came, keyed by the members that it covers.
        self._latest: dict[frozenset[str], tuple[Snapshot, float]] = {}
        self._closed = False
        self.complaints: dict[str, str] = {}  # by member, the last errors that its sender printed

    def start(self, senders: Iterable[Sender]) -> None:
        """Starts those of the senders that cover a member which no running sender covers."""
        with self._changed:
            covered = {name for each in self._running for name in each.sender.covers}
            for sender in () if self._closed else senders:
                if sender.covers <= covered:
                    continue
                try:
                    self._running.append(running := _Running(sender, self._environment))
                except OSError as error:
                    complaint = f"can't run {sender.command[0]}: {error.strerror}"
                    self.complaints |= dict.fromkeys(sender.covers, complaint)
                else:
                    threading.Thread(target=self._listen, args=(running,), daemon=True).start()

    def _listen(self, running: _Running) -> None:
        process, sender, decoder = running.process, running.sender, Decoder()
        complaints = threading.Thread(
            target=running.said.extend, args=(process.stderr,), daemon=True
        )
        complaints.start()
        for line in process.stdout or ():
            try:
                if (raw := decoder.take(line)) is not None:
                    self._take(decode(raw, "what it sent"), running)
            except UserError as error:
                running.said.append(str(error).encode())
        process.wait()
        complaints.join(_GRACE)
        with self._changed:
            self._running.remove(running)
            self.complaints |= dict.fromkeys(sender.covers, last_words(list(running.said)))
            self.start(() if running.has_sent else sender.otherwise)
            self._changed.notify_all()

    def _take(self, snapshot: Snapshot, running: _Running) -> None:
        covers = running.sender.covers
        speaks_for = covers & {snapshot.slurm_node} or covers
        with self._changed:
            running.has_sent = True
            others = {names: own for names, own in self._latest.items() if not names <= speaks_for}
            self._latest = others | {speaks_for: (snapshot, time.monotonic())}

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for all senders to end, and returns whether they have."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, seconds)

    def latest(self, fresh: float) -> tuple[list[Snapshot], set[str]]:
        """The snapshots of the last `fresh` seconds, and the members that they cover."""
        now = time.monotonic()
        own = {names: each for names, (each, at) in self._latest.items() if now - at < fresh}
        return list(own.values()), {name for names in own for name in names}

    def close(self) -> None:
        with self._changed:
            self._closed, running = True, [each.process for each in self._running]
        for process in running:
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()
        if not self.wait(0.5):
            for process in running:
                process.terminate()  # srun then cancels its own step, and no other
        if not self.wait(_GRACE):
            for process in running:
                process.kill()

"""The store as a watch uses it: nothing that goes wrong with the file may stop the watch."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from gpuwatch.config import StoreConfig
from gpuwatch.incidents.store import (
    DamagedStoreError,
    FullStoreError,
    Store,
    StoreError,
    make_directory,
)
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Source

T = TypeVar("T")
_RETRY = 2.0  # seconds before a store that has failed is tried again
_PRUNE_EVERY = 3600.0  # seconds between deletions of old incidents
_DAMAGE_SHOWN = 86400.0  # seconds for which the replacement of a damaged store is reported
_MAX_UNSAVED = 200  # the most resolved incidents that wait in memory; open ones are all kept
_LONGEST_TURN = 1.0  # seconds to wait for another watch to release the lock
_REMEDY = "Incidents are kept in memory, and stored once that is fixed. Or set GPUWATCH_STATE_DIR."


class SafeStore:
    """Wraps the store, so that a failure becomes a `problem` and unsaved incidents wait in memory.

    `current` gives the open incidents, which are written to the new file if the old one is damaged.
    """

    def __init__(
        self, directory: Path | None, caps: StoreConfig, current: Callable[[], Iterable[Incident]]
    ) -> None:
        self._store = Store(directory) if directory else None
        self._current = current
        self.caps = caps
        self.seconds = 0.0  # how long the last use of the store took
        self._unsaved: dict[str, Incident] = {}
        self._failure: Source | None = None
        self._full = False
        self._damage: tuple[Source, float] | None = None
        self._retry_at = self._prune_at = 0.0

    @property
    def problem(self) -> Source | None:
        if self._failure is None and self._damage and time.monotonic() < self._damage[1]:
            return self._damage[0]
        return self._failure

    def use(self, action: Callable[[Store], T]) -> T | None:
        """The result of `action` on the store. None if there is no store, or it fails."""
        if self._store is None or time.monotonic() < self._retry_at:
            return None
        began = time.monotonic()
        try:
            try:
                return action(self._store)
            except DamagedStoreError:
                self._start_afresh(self._store)
                return action(self._store)
        except StoreError as error:
            self._failure = Source("store", "failed", str(error), _REMEDY)
            self._retry_at = time.monotonic() + _RETRY
            self._full = isinstance(error, FullStoreError)
            return None
        finally:
            self.seconds = time.monotonic() - began

    def read(self, action: Callable[[Store], T]) -> T | None:
        """Like `use`, but it also works on a full disk."""
        result = self.use(action)
        if self._store is None or not self._full or time.monotonic() >= self._retry_at:
            return result
        with (
            contextlib.suppress(StoreError),
            contextlib.closing(Store(self._store.path.parent, brief=True)) as brief,
        ):
            return action(brief)
        return None

    @property
    def exists(self) -> bool:
        """Whether there is a store file that may hold incidents.

        An empty file, which is all that can be made on a full disk, does not count.
        """
        try:
            return self._store is not None and self._store.path.stat().st_size > 0
        except OSError as error:
            return isinstance(error, PermissionError)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Holds a lock that keeps out the other watches that share this store.

        If another holder is stuck, this goes ahead without the lock after a short wait.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self._store is not None:
                    make_directory(self._store.path.parent)
                    folder = os.open(self._store.path.parent, os.O_RDONLY)
                    stack.callback(os.close, folder)
                    _take_turn(folder)
            yield

    def _start_afresh(self, store: Store) -> None:
        detail = f"the incident store was damaged, and is kept as {store.set_aside()}"
        remedy = "A new one was started. `sqlite3 FILE .recover` may save the old incidents."
        self._damage = Source("store", "failed", detail, remedy), time.monotonic() + _DAMAGE_SHOWN
        self._unsaved = {incident.id: incident for incident in self._current()} | self._unsaved

    def save(self, incident: Incident) -> None:
        if self._store is not None:
            self._unsaved[incident.id] = incident
            resolved = [each.id for each in self._unsaved.values() if each.resolved_at]
            if len(resolved) > _MAX_UNSAVED:
                del self._unsaved[resolved[0]]
            self.use(self._flush)

    def why_unstored(self, incident: Incident) -> str | None:
        return self._failure.detail if self._failure and incident.id in self._unsaved else None

    def maintain(self) -> None:
        if self._unsaved or self._failure or time.monotonic() > self._prune_at:
            self.use(self._flush)

    def _flush(self, store: Store) -> None:
        for incident in list(self._unsaved.values()):
            store.save(incident)
            del self._unsaved[incident.id]
        store.prune(self.caps.max_age, self.caps.max_size)
        self._failure = None
        self._prune_at = time.monotonic() + min(_PRUNE_EVERY, self.caps.max_age / 2)

    def close(self) -> None:
        self._retry_at = 0.0
        if self._unsaved:
            self.use(self._flush)
        if self._store is not None:
            self._store.close()


def _take_turn(folder: int) -> None:
    deadline = time.monotonic() + _LONGEST_TURN
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.005)

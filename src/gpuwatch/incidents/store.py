"""Incidents in SQLite. Each row holds the incident as the Report gives it."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatch.model.errors import UnknownIncidentError, UserError
from gpuwatch.model.incidents import EVERYTHING, SEVERITY_ORDER, Incident, Selection
from gpuwatch.model.report import wall_time

VERSION = 1
FILE_NAME = "incidents.db"
_SUFFIXES = ("-wal", "-shm", "")
# `head` is the incident without its evidence, so that a long list is quick to read.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS incidents (
    id TEXT PRIMARY KEY, key TEXT NOT NULL, updated REAL NOT NULL, open INTEGER NOT NULL,
    scope TEXT NOT NULL, user TEXT, head TEXT NOT NULL, body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS by_key ON incidents (key, updated);
CREATE INDEX IF NOT EXISTS by_state ON incidents (open, updated);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_VISIBLE = "(:user IS NULL OR user = :user OR scope = 'node')"
_SELECTED = """(open OR updated >= :since) AND (:owner IS NULL OR user = :owner)
    AND (:kind IS NULL OR json_extract(head, '$.kind') = :kind)
    AND (:severities IS NULL OR instr(:severities, json_extract(head, '$.severity')))"""
_NO_ROOM = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN)


class StoreError(UserError):
    pass


class DamagedStoreError(StoreError):
    pass


class FullStoreError(StoreError):
    """The store failed in a way that suggests that its disk is full."""


def without_evidence(incident: Incident) -> Incident:
    return replace(incident, stacks=(), stderr=None, ranks=(), gpus=(), libraries={}, before=())


def make_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: Path) -> int:
    """Opens or creates a file that only the folder's owner may read, even if root creates it."""
    fd = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_CLOEXEC, 0o600)
    status, folder = os.fstat(fd), path.parent.stat()
    with contextlib.suppress(OSError):  # not ours to change, or a file system without owners
        if status.st_mode & 0o077 and not path.is_symlink() and status.st_nlink == 1:
            os.fchmod(fd, 0o600)
        if status.st_uid != folder.st_uid and not status.st_size and not path.is_symlink():
            os.fchown(fd, folder.st_uid, folder.st_gid)
    return fd


class Store:
    """The SQLite file of incidents, which several gpuwatch processes may share.

    Only one thread may use an instance at a time. A method that takes `user` sees only that user's
    incidents and the node's. A `brief` instance may lock other processes out while it is open,
    which lets it read the file on a full disk.
    """

    def __init__(self, directory: Path, *, brief: bool = False) -> None:
        self.path, self._brief = directory / FILE_NAME, brief
        self._data_version: int | None = None
        self._decoder = msgspec.json.Decoder(Incident)
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    def _connect(self, *, alone: bool = False) -> sqlite3.Connection:
        make_directory(self.path.parent)
        # The file is opened here only if it must be. Closing any descriptor of a file drops this
        # process's locks on that file, SQLite's included.
        if not self.path.exists() or self.path.stat().st_mode & 0o077:
            os.close(open_private(self.path))
        self._inode = self.path.stat().st_ino
        self._db = db = sqlite3.connect(
            self.path, 2.0, isolation_level=None, check_same_thread=False
        )
        try:
            if alone:
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = db.execute("PRAGMA user_version").fetchone()
        except sqlite3.OperationalError as error:
            # Sharing a store takes a small file beside it, for which there may be no room.
            # Exclusive locking needs no such file, so a `brief` store tries again with that.
            if alone or not self._brief or error.sqlite_errorcode & 0xFF not in _NO_ROOM:
                raise
            self.close()
            return self._connect(alone=True)
        if version > VERSION:
            raise StoreError(f"{self.path} is from a newer gpuwatch (format {version}); upgrade")
        if version < VERSION:
            db.execute("PRAGMA auto_vacuum = FULL")  # so that the size cap is the file's size
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(_SCHEMA)
        db.executescript(
            "PRAGMA cache_size = -256; PRAGMA wal_autocheckpoint = 128;"
            "PRAGMA journal_size_limit = 524288"
        )
        return db

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db and not (self.path.exists() and self.path.stat().st_ino == self._inode):
                self.close()  # the file was removed, or set aside by another process
            yield self._db or self._connect()
        except StoreError:
            self.close()
            raise
        except (OSError, sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            message = f"the incident store {self.path} can't be used: {reason}"
            if _shows_damage(error):
                raise DamagedStoreError(message) from None
            self.close()
            full = getattr(error, "sqlite_errorcode", 0) & 0xFF in _NO_ROOM
            raise (FullStoreError if full else StoreError)(message) from None

    def check(self) -> None:
        with self._open() as db:
            (result,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if result != "ok":
            raise DamagedStoreError(f"the incident store {self.path} is damaged")

    def set_aside(self) -> Path:
        """Renames the damaged file and its journal, and returns the new path.

        The next use of the store starts a new file.
        """
        name = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        while os.path.lexists(name):
            name += "+"
        try:
            # The files are renamed before the connection is closed, because closing would write the
            # journal into the damaged file.
            for suffix in _SUFFIXES:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(f"{self.path}{suffix}", f"{name}{suffix}")
        except OSError as error:
            raise StoreError(f"can't move the damaged {self.path}: {error.strerror}") from None
        self.close()
        return Path(name)

    def save(self, incident: Incident) -> None:
        row = (
            incident.id,
            incident.key,
            incident.updated_at.timestamp(),
            not incident.resolved_at,
            incident.scope,
            incident.user,
            msgspec.json.encode(without_evidence(incident)).decode(),
            msgspec.json.encode(incident).decode(),
        )
        with self._open() as db:
            db.execute("INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def prune(self, max_age: float, max_bytes: int) -> None:
        """Remove resolved incidents, the oldest first. Open ones are always kept."""
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        with self._open() as db:
            db.execute(
                "DELETE FROM incidents WHERE open = 0 AND updated < ?", (time.time() - max_age,)
            )
            while (used := db.execute(size).fetchone()[0]) > max_bytes:
                (rows,) = db.execute("SELECT count(*) FROM incidents WHERE open = 0").fetchone()
                if not rows:
                    break
                db.execute(
                    "DELETE FROM incidents WHERE id IN "
                    "(SELECT id FROM incidents WHERE open = 0 ORDER BY updated LIMIT ?)",
                    (max(1, rows * (used - max_bytes) // used // 2),),
                )

    def _select(self, clause: str, column: str = "body", **values: object) -> list[Incident]:
        with self._open() as db:
            rows = db.execute(f"SELECT CAST({column} AS BLOB) FROM incidents {clause}", values)
            return [self._decoder.decode(text or b"") for (text,) in rows]

    def changed(self) -> bool:
        """Whether another process has written since the last call."""
        with self._open() as db:
            (version,) = db.execute("PRAGMA data_version").fetchone()
        previous, self._data_version = self._data_version, version
        return bool(version != previous)

    def find(self, prefix: str, user: str | None = None) -> Incident:
        clause = f"WHERE id >= :start AND id < :start || '~' AND {_VISIBLE} LIMIT 2"
        start = prefix if prefix.isascii() else "?"
        found = self._select(clause, start=start, user=user)
        if len(found) > 1:
            raise UserError(f"several incidents start with {prefix!r}; give more of the id")
        if not found:
            raise UnknownIncidentError(f"there is no incident {prefix!r}")
        return found[0]

    def acknowledge(self, prefix: str, user: str | None = None) -> Incident:
        incident = self.find(prefix, user)
        if incident.resolved_at is None:
            if user is not None and incident.scope == "node":
                raise UserError("only root and service.group may acknowledge a fault of the node")
            if not incident.event and incident.scope == "node" and not incident.awaits_repair:
                raise UserError(
                    f"incident {incident.id} is still going on; it resolves when that ends"
                )
            incident = replace(incident, acknowledged_at=wall_time())
            if incident.event:
                incident = replace(
                    incident, resolved_at=incident.acknowledged_at, ending="acknowledged"
                )
            self.save(incident)
        return incident

    def get(self, identifier: str) -> Incident | None:
        return next(iter(self._select("WHERE id = :id", id=identifier)), None)

    def latest(self, key: str) -> Incident | None:
        found = self._select("WHERE key = :key ORDER BY updated DESC LIMIT 1", key=key)
        return next(iter(found), None)

    def since(self, moment: float) -> list[Incident]:
        return self._select("WHERE open IN (0, 1) AND updated > :moment", moment=moment)

    def unresolved(self) -> list[Incident]:
        return self._select("WHERE open = 1")

    def recent(
        self,
        limit: int,
        user: str | None = None,
        wanted: Selection = EVERYTHING,
        *,
        whole: bool = True,
    ) -> list[Incident]:
        least = SEVERITY_ORDER[wanted.severity or "info"]
        severities = " ".join(name for name, order in SEVERITY_ORDER.items() if order <= least)
        return self._select(
            f"WHERE {_VISIBLE} AND {_SELECTED} ORDER BY open DESC, updated DESC LIMIT :limit",
            "body" if whole else "head",
            user=user,
            limit=limit,
            since=wanted.since or 0,
            owner=wanted.user and wanted.user.encode(errors="replace").decode(),
            kind=wanted.kind,
            severities=wanted.severity and severities,
        )

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = self._data_version = None


def _shows_damage(error: Exception) -> bool:
    if not isinstance(error, sqlite3.Error):
        return not isinstance(error, OSError)
    # The statements never change, so SQLITE_ERROR means that the file has other tables than
    # gpuwatch's.
    damaged = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in damaged

"""Answers on a Unix socket, with what each user may see."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatch.incidents.store import Store, StoreError, make_directory, open_private
from gpuwatch.model.errors import UnknownIncidentError, UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.sensors.jobs.job import user_name
from gpuwatch.service import access, limits
from gpuwatch.service.protocol import MAX_REQUEST, Reply, Request
from gpuwatch.service.watch import Watch

_BUSY = f"the daemon takes {limits.RATE} requests a second, {limits.AT_ONCE} at once, from a user"


def claim(lock: Path, holder: str) -> int:
    """Locks the file until this process ends, however it ends, and returns the descriptor.

    If another daemon has the lock, raises UserError, with `holder` saying what that daemon is
    doing.
    """
    fd = open_private(lock)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"a gpuwatch daemon is already {holder}") from None
    return fd


def claim_state(directory: Path) -> None:
    # If the directory can't be used, the store reports that, and the daemon runs without a store.
    with contextlib.suppress(OSError):
        make_directory(directory)
        claim(directory / "daemon.lock", f"running on the state in {directory}")


def listen(path: Path) -> socket.socket:
    """Opens the daemon's socket.

    From now on clients wait for an answer, so none mistakes a daemon that is starting for an absent
    one.
    """
    try:
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o755)
        claim(Path(f"{path}.lock"), f"listening on {path}")
        if os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode):
            path.unlink()  # left by a daemon that was killed
        listening = socket.socket(socket.AF_UNIX)
        listening.bind(str(path))
        path.chmod(0o666)  # what a client sees is decided by its credentials
        listening.listen(256)
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"can't listen on {path}: {reason}. Set GPUWATCH_SOCKET.") from None
    return listening


class Server:
    def __init__(self, listening: socket.socket, watch: Watch, state: Path) -> None:
        self._watch, self._state = watch, state
        # The gid of the group whose members may see every user's jobs.
        self.group: int | None = None
        self.listener = limits.Listener(
            listening,
            lambda connection: access.Peer.of(connection).uid,
            self._answer,
            _line(Reply(error=_BUSY, busy=True)),
        )

    def _answer(self, connection: socket.socket) -> bytes:
        try:
            raw = limits.read_until(connection, b"\n", MAX_REQUEST)
            request = msgspec.json.decode(raw, type=Request)
        except (limits.BadRequestError, ValueError, RecursionError) as error:
            return _line(Reply(error=f"the daemon refused the request: {error}"))
        user = None
        if not access.sees_all(connection, self.group):
            user = user_name(access.Peer.of(connection).uid)
        try:
            return _line(Reply(self._result(request, user)))
        except UserError as error:
            return _line(Reply(error=str(error), unknown=isinstance(error, UnknownIncidentError)))

    def _result(self, request: Request, user: str | None) -> object:
        if request.ask == "report":
            return access.report_for(self._watch.current(), user)
        if request.ask == "measures":
            engine = self._watch.engine
            measures = engine.view.measures(access.report_for(self._watch.current(), user))
            return replace(measures, rules=engine.config.watch.for_hangs)
        if request.ask == "history":
            return self._watch.engine.history.of(access.report_for(self._watch.current(), user))
        if request.ask == "snapshot":
            return self._watch.engine.view.snapshot(access.report_for(self._watch.current(), user))
        with contextlib.closing(Store(self._state, brief=True)) as store:
            if request.ask == "acknowledge":
                return access.incident_for(store.acknowledge(request.id, user), user)
            if request.ask == "incident":
                return self._find(store, request.id, user)
            return self._list(store, request, user)

    def _in_memory(self, user: str | None) -> tuple[Incident, ...]:
        """The incidents in the latest report that `user` may see.

        They are fresher than the store's, and are the only ones available while the store fails.
        """
        return access.report_for(self._watch.current(), user).incidents

    def _find(self, store: Store, prefix: str, user: str | None) -> Incident:
        known = [incident for incident in self._in_memory(user) if incident.id.startswith(prefix)]
        try:
            stored = access.incident_for(store.find(prefix, user), user)
        except (StoreError, UnknownIncidentError):
            if len(known) != 1:
                raise
            return known[0]
        return stored if stored.resolved_at or not known else known[0]

    def _list(self, store: Store, request: Request, user: str | None) -> list[Incident]:
        wanted = request.selection
        found = {each.id: each for each in self._in_memory(user) if wanted.has(each)}
        with contextlib.suppress(StoreError):
            found |= {
                incident.id: access.incident_for(incident, user)
                for incident in store.recent(request.limit, user, wanted, whole=False)
            }
        return list(found.values())


def _line(reply: Reply[object]) -> bytes:
    return msgspec.json.encode(reply) + b"\n"

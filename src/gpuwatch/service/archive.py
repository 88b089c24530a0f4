"""Stored incidents, wherever they are kept for this user: in their own store, or a daemon's."""

import contextlib
import os
from collections.abc import Callable

from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.incidents.entries import have_ended
from gpuwatch.incidents.store import FILE_NAME, Store, StoreError
from gpuwatch.model.errors import UnknownIncidentError, UserError
from gpuwatch.model.incidents import EVERYTHING, Incident, Selection
from gpuwatch.service.client import ask, fetch
from gpuwatch.service.protocol import MAX_LISTED, Action, Request


def _has_store() -> bool:
    try:
        os.stat(config.state_directory() / FILE_NAME)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        pass  # assume that there is a store, so that opening it reports the error
    return True


def recent(limit: int, wanted: Selection = EVERYTHING, *, whole: bool = False) -> list[Incident]:
    """Incidents from the user's own store and from a daemon: open ones first, then the newest.

    Without `whole`, they may lack the evidence that `find` gives.
    """
    found: dict[str, Incident] = {}
    problems: list[UserError] = []
    answered = False
    try:
        if _has_store():
            with contextlib.closing(Store(config.state_directory(), brief=True)) as store:
                stored = store.recent(limit, None, wanted, whole=whole)
            found = {incident.id: incident for incident in _as_they_stand(stored)}
            answered = True
    except StoreError as error:
        problems.append(error)
    try:
        request = Request("incidents", limit=min(limit, MAX_LISTED), selection=wanted)
        served = ask(config.socket_paths(), request, list[Incident])
        answered |= served is not None
        for incident in served or ():
            if incident.id not in found:
                found[incident.id] = _served("incident", incident.id) if whole else incident
    except UserError as error:
        problems.append(error)
    if problems and not answered:
        raise problems[0]
    ordered = sorted(found.values(), key=lambda i: (not i.resolved_at, i.updated_at), reverse=True)
    return ordered[:limit]


def find(prefix: str) -> Incident:
    own = _own(lambda store: store.find(prefix))
    return _as_they_stand([own])[0] if own else _served("incident", prefix)


def _as_they_stand(stored: list[Incident]) -> list[Incident]:
    """The incidents, with those shown as ended whose jobs have gone while nothing was watching.

    A daemon knows better, as it may see processes that are hidden from this one.
    """
    over = {i.id for i in stored if not (i.resolved_at or i.event) and have_ended(i)}
    with contextlib.suppress(UserError):
        if over and fetch(config.socket_paths()) is None:
            return [
                replace(i, resolved_at=i.updated_at, ending="ended") if i.id in over else i
                for i in stored
            ]
    return stored


def acknowledge(prefix: str) -> Incident:
    return _own(lambda store: store.acknowledge(prefix)) or _served("acknowledge", prefix)


def _own(action: Callable[[Store], Incident]) -> Incident | None:
    if not _has_store():
        return None
    try:
        with contextlib.closing(Store(config.state_directory(), brief=True)) as store:
            return action(store)
    except UnknownIncidentError:
        return None
    except StoreError:
        if ask(config.socket_paths(), Request("incidents"), list[Incident]) is None:
            raise
        return None


def _served(action: Action, prefix: str) -> Incident:
    if incident := ask(config.socket_paths(), Request(action, prefix[:64]), Incident):
        return incident
    raise UnknownIncidentError(f"there is no incident {prefix!r} in {config.state_directory()}")

"""gpuwatch snapshot."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.cli import output
from gpuwatch.diagnosis.hangs.activity import moved
from gpuwatch.diagnosis.hangs.policy import longest_watch
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.snapshots import has_gaps, undecided
from gpuwatch.formats.snapshots.schema import Snapshot, decode
from gpuwatch.model.errors import UserError
from gpuwatch.model.report import status_of
from gpuwatch.model.text import count
from gpuwatch.present.lines import Line
from gpuwatch.present.machine import source_lines
from gpuwatch.service.client import ask
from gpuwatch.service.protocol import Request
from gpuwatch.system.kubernetes import host_name

_LOOK_EVERY = 0.5


def write_snapshot(settings: config.Config, directory: Path) -> int:
    prepare(directory)
    progress = output.Progress()
    snapshot = take(settings, lambda: progress.update("", "watching the ranks that are quiet"))
    progress.clear()
    path = save(directory, snapshot)
    ranks = count(sum(len(job.ranks) for job in snapshot.jobs), "rank")
    output.show([Line(f"Wrote {path}: {count(len(snapshot.jobs), 'job')}, {ranks}")])
    blind = status_of((), snapshot.sources) == "unknown"
    output.show(source_lines([s for s in snapshot.sources if s.blind]) if blind else [], err=True)
    return 3 if blind else 0


def take(settings: config.Config, waiting: Callable[[], None]) -> Snapshot:
    snapshot = _settled_from_daemon(waiting) or _from_own_engine(settings, waiting)
    return replace(snapshot, slurm_node=os.environ.get("SLURMD_NODENAME"))


class _Wait:
    """Waits until each rank that was quiet at first has moved, or has been watched long enough."""

    def __init__(self, waiting: Callable[[], None]) -> None:
        self._waiting, self._began = waiting, time.monotonic()
        self._tokens: set[object] | None = None

    def is_over(self, snapshot: Snapshot) -> bool:
        tokens = undecided(snapshot)
        self._tokens = tokens if self._tokens is None else self._tokens & tokens
        deadline = self._began + longest_watch(snapshot.stall_after) + 4 * _LOOK_EVERY
        settled = not self._tokens and not has_gaps(snapshot)
        if not (over := settled or time.monotonic() > deadline):
            self._waiting()
        return over


def from_daemon() -> Snapshot | None:
    """The daemon's snapshot, or None if there is none of this host.

    A socket on a shared disk may belong to another host's daemon.
    """
    with contextlib.suppress(UserError):
        served = ask(config.socket_paths(), Request("snapshot"), Snapshot)
        return served if served and served.host == host_name() else None
    return None


def _settled_from_daemon(waiting: Callable[[], None]) -> Snapshot | None:
    """Asks the daemon, which has been watching already and may read jobs that this user may not."""
    wait = _Wait(waiting)
    while served := from_daemon():
        if wait.is_over(served):
            return served
        time.sleep(_LOOK_EVERY)
    return None


def _from_own_engine(settings: config.Config, waiting: Callable[[], None]) -> Snapshot:
    with contextlib.closing(Engine(settings, None, brisk=True)) as engine:
        wait = _Wait(waiting)
        view = engine.run(
            lambda view: not view.expects_jobs and wait.is_over(view.snapshot(view.report)),
            pause=_LOOK_EVERY,
        )
        # Only a job that has stood still throughout is paused for its native stacks.
        since = view.at - settings.watch.stall_after / 2
        still = [job for job in view.jobs if not any(moved(rank, since) for rank in job.ranks)]
        return view.snapshot(view.report, {job.id: engine.stacks(job) for job in still})


def prepare(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"can't write to {directory}: {error.strerror}") from None


def save(directory: Path, snapshot: Snapshot) -> Path:
    """Writes the snapshot into the folder, and returns its path.

    It replaces an earlier snapshot from the same machine, but no other file.
    """
    name = re.sub(r"[^\w.-]", "_", snapshot.host).lstrip(".")[:100] or "host"
    path = directory / f"{name}.snapshot.json"
    if os.path.lexists(path) and _machine_of(path) != snapshot.machine:
        path = directory / f"{name}-{re.sub(r'[^0-9a-f]', '', snapshot.machine)[:8]}.snapshot.json"
    try:
        with tempfile.TemporaryDirectory(prefix=".gpuwatch-", dir=directory) as private:
            draft = Path(private, "draft")
            draft.touch(0o600)  # it holds stacks and command lines
            draft.write_bytes(msgspec.json.encode(snapshot) + b"\n")
            draft.replace(path)
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror}") from None
    return path


def _machine_of(path: Path) -> str | None:
    with contextlib.suppress(OSError, UserError):
        return decode(path.read_bytes(), str(path)).machine if path.is_file() else None
    return None

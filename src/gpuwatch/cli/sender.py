"""The half of `gpuwatch slurm` and `gpuwatch kubernetes` that runs on each host."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Collection

import msgspec
from msgspec.structs import replace

from gpuwatch.cli import snapshot as snapshots
from gpuwatch.clusters import wire
from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.view import View
from gpuwatch.formats.snapshots.schema import Snapshot

Narrowing = Callable[[Snapshot], Snapshot]  # leaves out the host's other jobs


def send(settings: Config, narrowed: Narrowing, every: float | None) -> int:
    """Prints one snapshot or, with `every`, one each so many seconds until standard input ends."""

    def emit(snapshot: Snapshot) -> None:
        snapshot = replace(narrowed(snapshot), slurm_node=os.environ.get("SLURMD_NODENAME"))
        for line in wire.encode(msgspec.json.encode(snapshot)):
            print(line, flush=True)

    if every is None:
        emit(snapshots.take(settings, lambda: None))
        return 0
    ended, due = threading.Event(), 0.0

    def await_the_end() -> None:
        sys.stdin.buffer.read()
        ended.set()

    threading.Thread(target=await_the_end, daemon=True).start()

    def has_ended(view: View) -> bool:
        nonlocal due
        if view.at >= due and not view.expects_jobs:
            due = view.at + 0.9 * every
            emit(view.snapshot(view.report))
        return ended.is_set()

    with contextlib.suppress(BrokenPipeError):
        while not ended.is_set() and (served := snapshots.from_daemon()):
            emit(served)
            time.sleep(every)
        if not ended.is_set():
            with contextlib.closing(Engine(settings, None)) as engine:
                engine.run(has_ended, patient=False)
    return 0


def of_slurm_job(slurm_job: str) -> Narrowing:
    # A rank that was started by ssh lacks Slurm's variables, so it is matched by its user.
    user = os.environ.get("SLURM_JOB_USER")

    def narrowed(snapshot: Snapshot) -> Snapshot:
        jobs = [
            job
            for job in snapshot.jobs
            if (job.slurm_job or (job.user == user and slurm_job)) == slurm_job
        ]
        others = {job.id for job in snapshot.jobs} - {job.id for job in jobs}
        incidents = [
            each
            for each in snapshot.incidents
            if each.scope == "node" or (each.user == user and each.job not in others)
        ]
        return replace(snapshot, jobs=tuple(jobs), incidents=tuple(incidents))

    return narrowed


def of_pods(pods: Collection[str]) -> Narrowing:
    """Keeps only these pods' jobs. It is for the DaemonSet, which sees every pod of its node."""

    def narrowed(snapshot: Snapshot) -> Snapshot:
        jobs = [job for job in snapshot.jobs if any(rank.pod in pods for rank in job.ranks)]
        ids = {job.id for job in jobs}
        incidents = [i for i in snapshot.incidents if i.scope == "node" or i.job in ids]
        return replace(snapshot, jobs=tuple(jobs), incidents=tuple(incidents))

    return narrowed


def inside_pod(pod: str) -> Narrowing:
    """Labels everything in a snapshot with the pod's name, which can't be learnt from inside."""

    def narrowed(snapshot: Snapshot) -> Snapshot:
        jobs = (
            replace(
                job,
                ranks=tuple(replace(rank, pod=pod) for rank in job.ranks),
                parents=tuple(replace(rank, pod=pod) for rank in job.parents),
            )
            for job in snapshot.jobs
        )
        incidents = (
            replace(each, culprits=tuple(replace(culprit, pod=pod) for culprit in each.culprits))
            for each in snapshot.incidents
        )
        # Pods on the node's network share its host name but not its pids, so the pod's name is used
        # as the host.
        host = pod.rpartition("/")[2]
        return replace(snapshot, host=host, jobs=tuple(jobs), incidents=tuple(incidents))

    return narrowed

"""Takes a job's full stacks in the background, so that a later tick can report them."""

import threading
from collections.abc import Callable, Collection, Hashable

from msgspec.structs import replace

from gpuwatch.capture.live import take_stacks
from gpuwatch.capture.supervision import Supervision
from gpuwatch.model.jobs import JobState
from gpuwatch.model.stacks import ProcessStack

_MAX_CHILDREN = 64


def job_stacks(
    job: JobState, tracer: Supervision | None, *, pause: bool
) -> tuple[ProcessStack, ...]:
    """The stacks of every live rank, followed by those of the ranks' children.

    `tracer` is the supervisor that is tracing these processes, if there is one.
    """
    ranks = {rank.pid: rank for rank in job.processes if rank.death is None}
    children = {pid: rank for rank in ranks.values() for pid in rank.children if pid not in ranks}
    owners = ranks | dict(list(children.items())[:_MAX_CHILDREN])
    found = (
        {s.pid: s for s in tracer.stacks(list(owners))}
        if tracer and tracer.tracing and pause
        else {}
    )
    rest = [pid for pid in owners if pid not in found]
    found |= {stack.pid: stack for stack in take_stacks(rest, pause=pause)}
    return tuple(
        replace(found[pid], rank=owner.rank, host=owner.host, child=pid not in ranks)
        for pid, owner in owners.items()
    )


class Collector:
    def __init__(self, done: Callable[[], None]) -> None:
        self._done = done
        self._taken: dict[Hashable, tuple[ProcessStack, ...] | None] = {}

    def get(
        self, key: Hashable, job: JobState, tracer: Supervision | None, *, pause: bool
    ) -> tuple[ProcessStack, ...] | None:
        """The job's stacks, or None until they are ready. They are taken once for each key."""
        if key not in self._taken:
            self._taken[key] = None

            def take() -> None:
                stacks: tuple[ProcessStack, ...] = ()
                try:
                    stacks = job_stacks(job, tracer, pause=pause)
                finally:
                    self._taken[key] = stacks
                    self._done()

            threading.Thread(target=take, name="stacks", daemon=True).start()
        return self._taken[key]

    def keep(self, keys: Collection[Hashable]) -> None:
        for key, stacks in list(self._taken.items()):
            if key not in keys and stacks is not None:
                del self._taken[key]

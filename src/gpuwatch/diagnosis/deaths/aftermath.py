"""All that is known of one job's end: its logs and, if it was watched, its state and deaths."""

import functools
import os
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths import observed
from gpuwatch.diagnosis.deaths.failures import gather
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.story.reruns import starts_of_reruns
from gpuwatch.diagnosis.story.survival import what_led_to_the_end
from gpuwatch.model.collectives import Collective
from gpuwatch.model.deaths import Failure
from gpuwatch.model.jobs import Death, JobState, RankState
from gpuwatch.model.logs import (
    Exit,
    Landmark,
    Log,
    Noted,
    Raised,
    Sign,
    Standstill,
    Watchdog,
    times_of,
)
from gpuwatch.model.messages import Role, role_of

_UNWATCHED = JobState("", "", "", None, None, ())


class Aftermath:
    """One job's logs and observed deaths, with the failures that are gathered from them.

    `deaths` are those of `job` that count as failures, the first to fail first.
    """

    def __init__(
        self,
        logs: Sequence[Log],
        name: str | None = None,
        job: JobState = _UNWATCHED,
        deaths: Sequence[Death] = (),
        now: float = 0.0,
    ) -> None:
        logs = [what_led_to_the_end(log) for log in _own_part(logs, job, deaths)]
        self.logs, self.job, self.deaths, self.now = logs, job, deaths, now
        self.watched = job is not _UNWATCHED
        self.name = name or next((log.title for log in logs if log.title), None)
        self.ranks = {} if job.solo else {rank.pid: rank for rank in job.ranks}  # by pid
        seen = observed.as_signs(job, deaths)
        self.failures = gather(logs, seen)
        self.exits = [*seen, *(sign for log in logs for sign in log.of(Exit))]
        self.watchdogs = [sign for log in logs for sign in log.of(Watchdog)]
        self.standstills = [s for log in logs for s in log.of(Standstill)]
        logged_size = max((log.world_size or 0 for log in logs), default=0)
        self.world_size = job.world_size or logged_size or None
        ended_by_launcher = any(log.marked(Landmark.SIGNALLED, Landmark.CANCELLED) for log in logs)
        self.cancelled = ended_by_launcher or bool(self.in_role("interrupt"))
        self.covered = self._covered()
        # By pid, the call in which a dead rank's recorder shows that it waited out its timeout.
        self.outlasted: dict[int, Collective] = {}
        # The logged exception because of which a watched server gave up, if no death came first.
        self.server_error: Failure | None = None
        if self.ranks:
            self._add_what_the_watch_knows()

    @classmethod
    def of(cls, job: JobState, deaths: Sequence[Death], now: float) -> "Aftermath":
        return cls(job.logs, job.name, job, deaths, now)

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups(self.job)

    def _covered(self) -> set[int]:
        """The ranks whose failure would show in these files, so that their silence counts."""
        known = (*(log.owner for log in self.logs), *(sign.rank for sign in self.exits))
        covered = {n for n in (*known, *(r.rank for r in self.ranks.values())) if n is not None}
        for log in self.logs:
            # Older releases of torchrun give only the pids of the ranks that they end, so the
            # node's ranks are worked out from a failed rank's numbers and the count of processes.
            listed = [s for s in log.of(Exit) if s.form == "torchrun" and s.rank is not None]
            if sum(sign.first for sign in listed) == 1 and not any(
                s.ended_by_launcher for s in listed
            ):
                first = (listed[0].rank or 0) - (listed[0].local_rank or 0)
                own = range(first, first + log.launched)
                covered |= set(own if listed[0].rank in own else ())
        return covered

    def _add_what_the_watch_knows(self) -> None:
        numbered = {rank.rank: rank for rank in self.ranks.values() if rank.rank is not None}
        gave_up = observed.has_given_up(self.job)
        if gave_up and (first := self._first_logged_error()):
            self.server_error, first.confirmed = first, True
        for failure in self.failures:
            if gave_up and failure.raised and (worker := self.rank_of(failure)):
                failure.rank, failure.confirmed = worker.rank, True
            if failure.pid is None and failure.rank in numbered:
                failure.pid, failure.host = numbered[failure.rank].pid, numbered[failure.rank].host
            if (rank := self.rank_of(failure)) and (
                call := observed.outlasted_call(self.groups, rank)
            ):
                self.outlasted[rank.pid] = call
                failure.role = "timeout" if failure.role == "own" else failure.role
        # Drop an exception that no rank is known to have died of: it was caught and only logged.
        self.failures = [
            f
            for f in self.failures
            if not isinstance(f.sign, Raised) or f.sign.uncaught or f.confirmed or f.role != "own"
        ]

    def _first_logged_error(self) -> Failure | None:
        """The first exception that a named process logged, unless another's death led to it."""
        first = next((each for each in self.failures if each.raised), None)
        if first is None or first.role != "own" or first.pid is None:
            return None
        deaths = (n for log in self.logs for n in log.of(Noted) if n.known.role == "consequence")
        return None if any(noted.line < first.sign.line for noted in deaths) else first

    def came_before_the_cancellation(self, sign: Sign) -> bool:
        """Whether the sign is older than Slurm's line that cancels the job, in the same file.

        Slurm writes that line before it signals the job, so the cancellation can't explain such a
        sign. More likely it is the other way round: MPI cancels a step when it aborts, and a person
        cancels a job that is stuck.
        """
        own = (log for log in self.logs if log.name == sign.file)
        # Other schedulers' marks have a text, and are written after the job has ended.
        lines = [m.line for log in own for m in log.marked(Landmark.CANCELLED) if not m.text]
        return sign.line < min(lines, default=0)

    def rank_of(self, failure: Failure) -> RankState | None:
        return self.ranks.get(failure.pid or 0)

    def failure_of(self, pid: int | None) -> Failure | None:
        return next((f for f in self.failures if f.death and f.death.pid == pid), None)

    def in_role(self, *roles: Role) -> list[Failure]:
        return [failure for failure in self.failures if failure.role in roles]

    def name_at(self, sign: Sign) -> str:
        return self.name or os.path.basename(sign.file)

    def first_of(self, signs: Sequence[Sign], ranks: Sequence[int | None]) -> int | None:
        """Which of `ranks` failed first, if that can be told. `signs` has one sign per rank."""
        if len({sign.file for sign in signs}) == 1 and ranks[0] is not None:
            return ranks[0]
        if times := times_of(signs):
            return ranks[times.index(min(times))]
        firsts = {sign.rank for sign in self.exits if sign.first and sign.rank is not None}
        if len(firsts) == 1 and (None in ranks or firsts <= set(ranks)):
            return min(firsts)
        return ranks[0] if len(set(ranks)) == 1 else None

    def first_among(self, failures: Sequence[Failure]) -> int | None:
        return self.first_of([f.sign for f in failures], [f.rank for f in failures])


def _own_part(logs: Sequence[Log], job: JobState, deaths: Sequence[Death]) -> Sequence[Log]:
    """The logs, without the tracebacks that a command outlived before it failed.

    Those are its children's if it died of its own error, and those of earlier attempts if it is a
    script that ran one program several times.
    """
    root = next((rank for rank in job.ranks if job.solo and rank.pid == job.root), None)
    died = any(death.pid == job.root and (death.code or 0) > 0 for death in deaths)
    if not died or root is None or not logs:
        return logs
    if not root.executable.startswith("python"):
        first = max(starts_of_reruns(logs[0]), default=0)
        return [replace(logs[0], signs=[s for s in logs[0].signs if s.line >= first]), *logs[1:]]
    last = next((each for each in reversed(logs[0].of(Raised)) if each.rooted), None)
    if last is None or role_of(last.error, last.message) != "own" or last.rank is not None:
        return logs
    others = (s for s in logs[0].of(Raised) if s.rooted and s.rank is None and s.line < last.line)
    outlived = {id(sign) for sign in others if not sign.uncaught}
    return [replace(logs[0], signs=[s for s in logs[0].signs if id(s) not in outlived]), *logs[1:]]

"""One job as it is tracked across ticks, from its first rank to its last death."""

import contextlib
import functools
import os
import pwd
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from signal import SIGKILL

from msgspec.structs import replace

from gpuwatch.model.jobs import SHUTDOWN, Death, JobState, Origin, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import Noted
from gpuwatch.model.secrets import masked, secret_values
from gpuwatch.model.text import digest
from gpuwatch.sensors.jobs import names
from gpuwatch.sensors.jobs.employers import is_missed
from gpuwatch.sensors.jobs.logfile import LogFile
from gpuwatch.sensors.jobs.output import Output
from gpuwatch.sensors.jobs.rank import RankSensor
from gpuwatch.sensors.pods import Placement
from gpuwatch.sensors.recorder.agreement import Agreement
from gpuwatch.system import procfs
from gpuwatch.system.helpers import SUPERVISOR

_JOINING = 3.0  # seconds after a rank joins in which the job's calls are not said to agree


@dataclass
class Member:
    sensor: RankSensor
    ancestors: tuple[int, ...]
    log: LogFile
    rank: int | None = None
    cgroup: str | None = None
    employers: tuple[int, ...] = ()  # the pids in `above` whose deaths are watched
    # The pids from `employers_of`; None until they are looked for.
    above: tuple[int, ...] | None = None
    role: str | None = None
    readable: bool = True
    missing: bool = False  # absent from one scan, with no exit event yet
    death: Death | None = None
    placement: Placement | None = None


@dataclass
class TrackedJob:
    id: str
    name: str
    command: str
    user: str | None
    root: int | None = None
    solo: bool = False
    world_size: int | None = None
    origin: Origin = field(default_factory=Origin)
    stderr: str | None = None  # from its ranks' log files, once one has failed
    under_run: bool = False
    shares_store: bool = False
    directory: str | None = None
    bare: bool = False
    read_at: float = 0.0
    agreement: Agreement = field(default_factory=Agreement)
    # When the job last gained a member, whose calls until then were not compared.
    joined_at: float = 0.0
    output: Output = field(default_factory=Output)
    members: dict[int, Member] = field(default_factory=dict)
    parents: dict[int, Member] = field(default_factory=dict)  # a server's engine and front end
    server_parts: set[int] = field(default_factory=set)  # the pids that have been in `parents`
    # Of processes that are not members, if the job is traced.
    deaths: dict[int, Death] = field(default_factory=dict)
    # The processes that its members work for, by pid, each with its death if it has died.
    employers: dict[int, Death | None] = field(default_factory=dict)

    @property
    def has_failures(self) -> bool:
        deaths = (*(member.death for member in self.members.values()), *self.employers.values())
        return any(death and death.code != 0 for death in deaths)

    @property
    def live(self) -> dict[int, Member]:
        return {pid: member for pid, member in self.members.items() if member.death is None}

    def compare_calls(self) -> None:
        """Compares the ranks' collectives.

        This can block, as it reads the ranks' memory where they disagree.
        """
        recorders = (
            member.sensor.target.recorders for member in self.members.values() if member.readable
        )
        self.agreement.compare([h for each in recorders for h in each.readable], len(self.members))

    def read_logs(self) -> None:
        """Reads the logs of the ranks that failed into `stderr` and `output`.

        The log of the first rank to fail goes last, so that it survives if only the tail is kept.
        """
        members = list(self.members.values())
        failed = [(m.death.at, m.log) for m in members if m.death and m.death.code != 0]
        failed = failed or [(0.0, member.log) for member in members if member.above]
        logs = {log.identity: log for _, log in sorted(failed, key=lambda pair: -pair[0])[-8:]}
        writers = Counter(member.log.identity for member in members)
        alone = {
            m.log.identity: pid for pid, m in self.members.items() if writers[m.log.identity] == 1
        }
        texts = [
            (log.read(), alone.get(file) if len(members) > 1 else None)
            for file, log in logs.items()
        ]
        self.output.files = [(text, writer) for text, writer in texts if text]
        self.stderr = "\n".join(text for text, _ in self.output.files) or None

    def over_for(self) -> float:
        ended = [member.death for member in self.members.values() if member.death]
        now = time.monotonic()
        if self.live or any(death.is_incomplete(now) for death in (*ended, *self.deaths.values())):
            return 0.0
        deaths = [death.at for death in ended]
        deaths += (death.at + SHUTDOWN for death in self._missed().values())
        return now - max(deaths, default=0.0)

    def _read_output(self, read: Callable[[], str | None]) -> None:
        """Reads the job's output if the job has failed.

        In a solo job many descendants exit with an error status, and that alone is not a failure.
        """
        own = [member.death for member in self.members.values() if member.death]
        others = [
            d
            for d in self.deaths.values()
            if not self.solo or (d.code or 0) < 0 or d.pid == self.root or d.collectives
        ]
        employers = filter(None, self.employers.values())
        # A server can end its parts in good order after an error, which only its output shows.
        failures = [d for d in (*own, *others, *employers) if d.code != 0 or self.server_parts]
        self.output.update(
            lambda: read() if self.root else self.stderr, failures, over=not self.live
        )

    def state(self, host: str, read_stderr: Callable[[], str | None]) -> JobState:
        self._read_output(read_stderr)
        missed = self._missed()
        ranks = [_rank_state(member, missed.pop(pid, None)) for pid, member in self.members.items()]
        others = [death for pid, death in missed.items() if pid not in self.deaths]
        known = {rank.rank for rank in ranks}
        for death in self.deaths.values():
            # A rank that died before it was ever seen is known by its death alone.
            siblings = any(m.ancestors[:1] == death.ancestors[:1] for m in self.members.values())
            is_rank = death.collectives or death.rank is not None
            if is_rank and death.rank not in known - {None} and siblings and not self.solo:
                ranks.append(
                    RankState(
                        death.rank, death.pid, host, collectives=death.collectives, death=death
                    )
                )
            else:
                others.append(death)
        ranks.sort(key=lambda rank: (rank.rank is None, rank.rank or 0, rank.pid))
        return JobState(
            self.id,
            self.name,
            self.command,
            self.user,
            self.world_size,
            tuple(ranks),
            root=self.root,
            solo=self.solo,
            deaths=tuple(others),
            cancelled=self._launcher_gone(),
            stderr=self.output.text,
            logs=self.output.logs,
            origin=self.origin,
            directory=self.directory,
            bare=self.bare,
            agrees=self.agreement.holds and time.monotonic() > self.joined_at + _JOINING,
            parents=tuple(_rank_state(member, None) for member in self.parents.values()),
            under_run=self.under_run,
            shares_store=self.shares_store,
        )

    def _missed(self) -> dict[int, Death]:
        """The members, and the processes above them, that died while they were needed."""
        if not self.has_failures:
            return {}
        deaths = self.employers | {pid: member.death for pid, member in self.members.items()}
        noted = (sign for log in self.output.logs for sign in log.of(Noted))
        complained = any(sign.known.kind is Kind.CRASH for sign in noted)
        # A server kills its own parts as it shuts down, but then does not complain of their loss.
        failed = {
            pid: d
            for pid in self.server_parts
            if (d := deaths.get(pid)) and ((d.code or 0) > 0 or (d.code == -SIGKILL and complained))
        }
        failed |= {pid: d for pid, d in self.employers.items() if d and d.is_crash}
        killed = {
            pid: death
            for chain in {(pid, *member.employers) for pid, member in self.members.items()}
            for at, pid in enumerate(chain)
            if (death := deaths.get(pid))
            if is_missed(death, chain[at + 1 :], deaths, complained=complained)
        }
        return {pid: replace(death, missed=True) for pid, death in (failed | killed).items()}

    def _launcher_gone(self) -> bool:
        if self.live or self.root is not None:
            return False
        launchers = {m.ancestors[0] for m in self.members.values() if m.ancestors}
        return not any(map(_alive, launchers - self.members.keys()))


def _alive(pid: int) -> bool:
    try:
        return not procfs.stat(pid).exiting
    except OSError:
        return False


def _rank_state(member: Member, missed: Death | None) -> RankState:
    state = replace(
        member.sensor.state,
        rank=member.rank,
        readable=member.readable,
        role=member.role,
        pod=member.placement.pod if member.placement else None,
    )
    if (death := missed or member.death) is None:
        return state
    return replace(state, death=death, collectives=death.collectives or state.collectives)


def job_id(stat: procfs.Stat, *, solo: bool = False) -> str:
    """A job's id, made from one of its processes.

    Every gpuwatch process that sees the job gets the same id, so they share its incident.
    """
    return digest(f"{procfs.boot_id()} {stat.pid} {stat.start} {solo}")


def describe(job: TrackedJob, pid: int, member: Member) -> None:
    """Fill in the name, command and user. This reads the process's memory, so it can block."""
    try:
        arguments = names.telling_arguments(pid, member.ancestors)
        job.output.secrets |= secrets_of(pid) | secret_values(arguments, {})
        real, effective, *_ = map(int, procfs.fields(f"/proc/{pid}/status")["Uid"].split())
        # The user who starts a set-uid program may not read it, so the job is given to the
        # effective user, and is not shown to the user who started it.
        job.user = user_name(effective if effective != real else real)
    except OSError:
        return
    job.directory = directory_of(pid) or job.directory
    runs = list(filter(_is_run, procfs.ancestors(pid))) if job.root is None else []
    job.under_run, job.shares_store = bool(runs), any(map(_has_our_store, runs))
    if any(arguments):
        job.command = masked(arguments)
        job.name = names.name_of(pid, arguments, member.sensor.state)


def secrets_of(pid: int) -> frozenset[str]:
    with contextlib.suppress(OSError):
        return secret_values(procfs.arguments(pid), procfs.environment(pid))
    return frozenset()


def directory_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd".encode()).decode(errors="backslashreplace")
    return None


def _is_run(pid: int) -> bool:
    try:
        return SUPERVISOR in procfs.arguments(pid)[:4]
    except OSError:
        return False


def _has_our_store(pid: int) -> bool:
    variable = "GPUWATCH_STATE_DIR"
    try:
        ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
        return ours and procfs.environment(pid).get(variable) == os.environ.get(variable)
    except OSError:
        return False


@functools.lru_cache(256)
def user_name(uid: int | None = None) -> str:
    uid = os.getuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)

"""What a watch knows of deaths beyond any log: their order, and each rank's last calls."""

import math
import signal
from collections.abc import Sequence

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.needs import unanswering
from gpuwatch.diagnosis.story.survival import what_led_to_the_end
from gpuwatch.model.collectives import Collective
from gpuwatch.model.deaths import Observed, request_behind
from gpuwatch.model.frames import programs
from gpuwatch.model.incidents import Ending
from gpuwatch.model.jobs import HARDWARE_SIGNALS, SHUTDOWN, Death, JobState, RankState
from gpuwatch.model.logs import Raised
from gpuwatch.model.messages import Role, role_of

RELATED = 5.0  # seconds within which one death may be a consequence of another
_SETTLE = 1.0  # seconds for the rest of a job to react to a death
# A fatal traceback can be this many lines from the log's end, as libraries print warnings while the
# interpreter shuts down.
_LAST_LINES = 20
_TRACER_PATIENCE = 20.0  # seconds to wait for the tracer's record before taking it to be gone


def unsettled(job: JobState, now: float) -> bool:
    """Whether it is too early to judge the job's deaths.

    A verdict now could name a consequence, or lack a stack that is on its way.
    """
    abnormal = [death for death in job.all_deaths if death.code != 0]
    if any(death.is_incomplete(now) for death in abnormal):
        return True
    # A program may kill its own worker as it finishes, so wait to see whether it exits with 0.
    if any(
        death.missed and death.code == -signal.SIGKILL and now - death.at < SHUTDOWN
        for death in abnormal
    ):
        return True
    # An exit is seen at once. The tracer's record of it, and of what led to it, comes later.
    bare = [d for d in abnormal if not d.traced and (_tracer_will_record(d) or d.pid == job.root)]
    patience = 2 * _SETTLE if job.root is None else _TRACER_PATIENCE
    if job.traced and any(now - death.at < patience for death in bare):
        return True
    # An untraced crash prints its stack to stderr, which may still be passing through the relay.
    if job.root is not None and any(d.is_crash and now - d.at < _SETTLE for d in bare):
        return True
    # mp.spawn prints a rank's exception only after it has ended the others.
    launching = job.root is not None and all(death.pid != job.root for death in job.all_deaths)
    aborted = any(death.aborted_at_exit and now - death.at < SHUTDOWN for death in abnormal)
    if aborted and launching and (job.solo or not names_a_cause(job)):
        return True
    exits = job.stderr is not None and not job.solo and any((d.code or 0) > 0 for d in abnormal)
    if exits and now - abnormal[-1].at < 2 * _SETTLE and not names_a_cause(job):
        return True
    return bool(abnormal and not job.solo and job.live) and now - abnormal[0].at < _SETTLE


def _tracer_will_record(death: Death) -> bool:
    return death.is_crash or death.code == -signal.SIGKILL


def names_a_cause(job: JobState) -> bool:
    raised = (sign for log in job.logs for sign in log.of(Raised) if sign.error)
    return any(role_of(r.error, r.message) not in ("peer", "relay", "interrupt") for r in raised)


def _has_error(job: JobState, role: Role) -> bool:
    return any(role_of(r.error, r.message) == role for log in job.logs for r in log.of(Raised))


def rank_deaths(job: JobState) -> list[Death]:
    """The deaths that make a distributed job a failure, the first to fail first."""
    ranks = {rank.pid for rank in job.ranks}
    own = (d for d in job.all_deaths if d.pid in ranks or d.is_crash or d.out_of_memory or d.missed)
    # A server's engine that fails kills its workers as it exits, so those kills are left out.
    failed_at = min((d.at for d in job.deaths if d.missed and (d.code or 0) > 0), default=math.inf)
    own = (
        d
        for d in own
        if d.code != -signal.SIGKILL or d.at < failed_at - SHUTDOWN or d.out_of_memory
    )
    # A large process can take a while to exit, so the order of exits misleads. A segfault or an OOM
    # kill is never caused by a peer's end, so it is moved 2 seconds earlier.
    found = sorted(
        (death for death in own if _is_abnormal(death, job)),
        key=lambda d: d.at - 2 * (d.out_of_memory or -(d.code or 0) in HARDWARE_SIGNALS),
    )
    return [] if not found or _on_purpose(job, found) else found


def _is_abnormal(death: Death, job: JobState) -> bool:
    if death.is_crash or death.out_of_memory or death.evicted or death.missed or has_given_up(job):
        return True
    # People end their notebooks and scripts in all manner of ways, so the exit of a process with no
    # peers does not by itself prove a failure.
    lone = job.bare or (job.world_size or len(job.ranks)) <= 1
    if death.code is None:  # an old kernel does not give the exit status
        # A peer that is on its way out too has no need of the rank.
        calls = (rank.call for rank in job.live if rank.call)
        waiting = not job.bare and any(call.kind != "teardown" for call in calls)
        return waiting or (lone and _died_of_an_exception(job, surely=True))
    if death.code > 0 and lone:
        # A server or a notebook's kernel never exits with an error in normal use.
        served = any(rank.has_served for rank in job.ranks if rank.pid == death.pid)
        return served or death.left_at is not None or _died_of_an_exception(job, surely=False)
    return death.code != 0 and not job.bare


def _died_of_an_exception(job: JobState, *, surely: bool) -> bool:
    """Whether the job's output ends in an exception. Always False for a followed command.

    `surely` is for when there is no exit status to show a failure. It accepts only a traceback that
    starts at the main module and shows no sign of having been caught.
    """
    return job.root is None and any(
        raised.rooted and not (raised.logged or raised.doubtful)
        if surely
        else raised.rooted or log.lines - raised.end < _LAST_LINES
        for log in map(what_led_to_the_end, job.logs)
        for raised in log.of(Raised)
        if raised.error and role_of(raised.error, raised.message) != "interrupt"
    )


def has_given_up(job: JobState) -> bool:
    """Whether a server has shut down because its engine failed.

    The server then stops all its processes in good order, and may exit with 0.
    """
    serves = any(each.has_served for each in job.ranks) or bool(job.parents)
    errors = (r for log in job.logs if serves for r in what_led_to_the_end(log).of(Raised))
    return any(r.logged and role_of(r.error, r.message) == "relay" for r in errors)


def _on_purpose(job: JobState, deaths: Sequence[Death]) -> bool:
    first = deaths[0]
    number = -(first.code or 0)
    if first.out_of_memory or first.evicted or first.is_crash or has_given_up(job):
        return False
    if first.code == 1 and job.command.startswith(programs().exit_with_1):
        return not names_a_cause(job)
    if request_behind(first.code):
        others = [rank.death for rank in job.ranks if rank.pid != first.pid]
        failed = [d for d in others if d and (d.code or 0) > 0 and d.code != first.code]
        return number != signal.SIGTERM or job.cancelled or not others or len(failed) < len(others)
    if number == signal.SIGKILL:
        together = [d for d in deaths if d.code == first.code and d.at - first.at < 0.5]
        # If a peer lived to report the lost rank, the launcher went down because of that loss, and
        # the job was not cancelled.
        cancelled = (
            job.cancelled
            and not first.missed
            and not (job.root is None and _has_error(job, "peer"))
        )
        return cancelled or len(together) == len(job.ranks) > 1
    return False


def ending_of(job: JobState) -> Ending | None:
    """How the job ended, going by the first rank to exit abnormally.

    With no such rank, this is None for as long as any rank lives. A command that still runs has
    not ended either, whatever has become of its helpers.
    """
    if job.solo and any(each.pid == job.root for each in job.live):
        return None
    ranks = {rank.pid for rank in job.ranks}
    codes = [death.code for death in job.all_deaths if death.pid in ranks]
    if (code := next(filter(None, codes), None)) is None:
        return None if job.live else "ended"
    killed = request_behind(code) or code in (-signal.SIGKILL, 128 + signal.SIGKILL)
    return "killed" if killed else "failed"


def as_signs(job: JobState, deaths: Sequence[Death]) -> list[Observed]:
    """The deaths in the form in which a launcher would log them.

    An unknown status counts as a plain failure.
    """
    host = job.ranks[0].host if job.ranks else None
    ranks = {rank.pid for rank in job.ranks}
    return [
        Observed(
            form="observed",
            death=death,
            code=-signal.SIGKILL if death.evicted else 1 if death.code is None else death.code,
            # A rank's child inherits its RANK variable, and must not be taken for that rank.
            rank=death.rank if job.solo or death.pid in ranks else None,
            pid=death.pid,
            host=host,
            first=number == 0,
            ended_by_launcher=number > 0 and not job.solo,
            out_of_memory=death.out_of_memory,
        )
        for number, death in enumerate(deaths)
    ]


def _absent_from(groups: Groups, entry: Collective) -> list[RankState]:
    ranks = groups.job.ranks
    if entry.peer is not None and not entry.done:
        owner = next(i for i, rank in enumerate(ranks) if any(e is entry for e in rank.collectives))
        return [] if (peer := unanswering(groups, owner, entry)) is None else [ranks[peer]]
    local, _ = groups.members(entry.group_key)
    return [ranks[i] for i in sorted(local) if groups.enqueued(entry.group_key, i) < entry.seq]


def outlasted_call(groups: Groups, rank: RankState) -> Collective | None:
    """The call in which a dead rank had waited for all of its timeout."""
    if (death := rank.death) is None or not (
        (death.code or 0) > 0 or death.code == -signal.SIGABRT
    ):
        return None
    unfinished = (entry for entry in rank.collectives if not entry.done and not entry.p2p)
    entry = next(unfinished, None) or rank.last_collective
    if entry is None or not entry.timeout or death.at - entry.at < entry.timeout:
        return None
    return entry if not entry.done or _absent_from(groups, entry) else None


def quitter(groups: Groups) -> int | None:
    """The pid of a rank that exited with an error and never made the call its peers failed in."""
    last = filter(None, (rank.last_collective for rank in groups.job.ranks))
    if (entry := max(last, key=lambda entry: entry.at, default=None)) is None:
        return None
    deaths = [
        rank.death
        for rank in _absent_from(groups, entry)
        if rank.death and (rank.death.code or 0) > 0
        if rank.death.collectives or (rank.activity and rank.activity[-1].at > entry.at)
    ]
    return min(deaths, key=lambda death: death.at).pid if deaths else None


def leavers(groups: Groups, failed: Death, *, lost_peer: bool) -> tuple[list[RankState], bool]:
    """The ranks that exited normally around the time of the `failed` rank's death.

    Also returns whether it is certain that they never made the failed rank's last call.
    """
    job = groups.job
    entry = next((rank.last_collective for rank in job.ranks if rank.pid == failed.pid), None)

    def left(rank: RankState) -> bool:
        if rank.death and rank.death.code == 0:
            # A rank that leaves closes its connections first, so the peer that loses it can finish
            # exiting sooner.
            return -RELATED * lost_peer <= failed.at - rank.death.at < RELATED
        return lost_peer and rank.has_finished

    gone = list(filter(left, job.ranks if entry is None else _absent_from(groups, entry)))
    # A rank may have made more calls after it was last read, so its absence from the call is
    # certain only if it was read after that call began.
    read_at = min((rank.activity[-1].at if rank.activity else 0.0 for rank in gone), default=0.0)
    return gone, entry is not None and read_at > entry.at

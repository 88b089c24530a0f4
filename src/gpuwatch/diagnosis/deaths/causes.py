"""Picks the causes from a job's failures, and leaves out what only followed from them."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths import doubts, fates, observed
from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.failures import gather
from gpuwatch.diagnosis.deaths.known import with_known
from gpuwatch.diagnosis.deaths.timeouts import expired_calls, find_timeout
from gpuwatch.diagnosis.hangs.mismatch import passed_too_little
from gpuwatch.diagnosis.hangs.patterns import is_a_call_too_many
from gpuwatch.model.deaths import DeathCause, DeathVerdict, Ending, Failure, Fate
from gpuwatch.model.frames import shows
from gpuwatch.model.hangs import Cause, HangVerdict, Reason, Wait
from gpuwatch.model.incidents import Severity
from gpuwatch.model.jobs import HARDWARE_SIGNALS
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import FailedTest, Noted, Sign, Standstill, times_of
from gpuwatch.model.messages import GPU_TROUBLE

# The forms of exit report that only repeat how the whole command ended.
_ECHOES = ("shell", "wrapper", "srun", "scheduler")


def diagnose_deaths(aftermath: Aftermath) -> list[DeathVerdict]:
    """The verdicts on one job, the root cause first."""
    found = _verdicts(aftermath)
    bare_exit = not found or found[0].cause is DeathCause.UNEXPLAINED_EXIT
    # If the logs give no cause, the error that they end on is taken for it. A watched command is
    # exempt: if it only exits with an error code, its user can see that and needs no incident.
    if bare_exit and not aftermath.watched and (error := doubts.last_error(aftermath)):
        aftermath.failures.append(error)
        found = _verdicts(aftermath)
    return with_known(found[: fates.MAX_VERDICTS], aftermath)


def _verdicts(aftermath: Aftermath) -> list[DeathVerdict]:
    causes = _causes(aftermath)
    found = fates.own_failures(aftermath, causes)
    only_aborts = causes and all(_may_have_waited(failure, aftermath) for failure in causes)
    if only_aborts and not aftermath.in_role("peer"):
        found = [_blameless(aftermath, causes, Kind.CRASH, DeathCause.UNEXPLAINED_ABORT)]
    if disagreed := aftermath.in_role("mismatch"):
        early = causes and (causes[0].before(disagreed[0]) or _was_seen_first(causes[0]))
        found.insert(len(found) if early else 0, _mismatch(aftermath, disagreed))
    if not found and (waited := find_timeout(aftermath) or _other_wait(aftermath)):
        found = [waited]
    # An error inside a failed test is the reason for that failure, and no second incident.
    names = {t.test: t.name or t.test for log in aftermath.logs for t in log.of(FailedTest)}
    found = [replace(v, test=names.get(test := v.test or v.sign.test, test)) for v in found]
    explained = {verdict.test for verdict in found}
    found += [verdict for verdict in fates.failed_tests(aftermath) if verdict.test not in explained]
    return found or _last_resorts(aftermath)


def _causes(aftermath: Aftermath) -> list[Failure]:
    own = [f for f in aftermath.in_role("own") if f.error or not f.raised]
    own = [f for f in own if f.oom_kill or not _is_vague(f)]
    waiting: list[tuple[Sign, int | None]] = [(w, w.rank) for w in expired_calls(aftermath)]
    waiting += [(sign, sign.rank) for sign in aftermath.standstills]
    waiting += [(f.sign, f.rank) for f in aftermath.in_role("timeout", "startup", "mismatch")]
    victims = [(f.sign, f.rank) for f in aftermath.in_role("peer")]
    spoken = [f for f in own if not f.silent and not _is_bare_abort(f)]
    # By file and rank, the line at which a process's trouble began. The entry with no rank stands
    # for the whole file, and is used for errors whose process is not known.
    began: dict[tuple[str, int | None], int] = {}
    for sign, rank in (
        *waiting,
        *victims,
        *((f.sign, f.rank) for f in spoken if f.rank is not None),
    ):
        began[sign.file, rank] = min(sign.line, began.get((sign.file, rank), sign.line))
    for sign, _ in waiting:
        began[sign.file, None] = min(sign.line, began.get((sign.file, None), sign.line))
    troubled = {rank for _, rank in began} - {None}
    restarts, gpu_errors = _restarts(aftermath), _nameless_gpu_errors(spoken[:64])
    noted = (sign.known for log in aftermath.logs for sign in log.of(Noted))
    lost_a_peer = any(known.role == "consequence" and known.kind is Kind.CRASH for known in noted)

    def follows(failure: Failure) -> bool:
        if failure.oom_kill:
            return False
        if failure.code == -signal.SIGKILL and aftermath.server_error is not None:
            return True  # a server that has given up kills whatever does not stop at once
        if failure.silent and failure.rank in troubled and not restarts:
            return True
        if _is_bare_abort(failure) and (waiting or any(f.before(failure) for f in spoken[:64])):
            return True
        # JAX aborts a process that has lost a peer, and says so in a line that names no rank.
        if _is_bare_abort(failure) and failure.death and not failure.first and lost_a_peer:
            return True
        if any(_aborted_after(failure, earlier) for earlier in spoken[:64]):
            return True
        if failure.code == -signal.SIGABRT and any(e in failure.message for e in gpu_errors):
            return True
        if failure.silent and -(failure.code or 0) not in (*HARDWARE_SIGNALS, signal.SIGABRT):
            return aftermath.cancelled or (bool(waiting or spoken) and not failure.first)
        start = began.get((failure.sign.file, failure.rank), failure.sign.line)
        again = any(
            start < line < failure.sign.line for line in restarts.get(failure.sign.file, ())
        )
        nameless_peer = failure.rank is None and not waiting
        return start < failure.sign.line and not again and not nameless_peer

    causes = [failure for failure in own if not follows(failure)]
    # When a peer dies, NCCL reports one of many network errors, so an NCCL error counts as a cause
    # only if there is no other.
    causes = [failure for failure in causes if "NCCL error" not in failure.message] or causes
    several = len({failure.sign.file for failure in causes} - {""}) > 1
    # Within a file, line numbers give the order of failures. Across files, only timestamps do.
    times = dict(zip(causes, times_of([f.sign for f in causes]) if several else (), strict=False))
    return sorted(
        causes,
        key=lambda f: (
            f.oom_kill is None,
            not _was_seen_first(f),
            times.get(f, "").partition(".")[0],
            several and not f.first,
            f.silent and not f.first,
        ),
    )


def _was_seen_first(failure: Failure) -> bool:
    """Whether the watch saw this process die of a signal before the others.

    The order of ordinary exits says nothing, as a rank that raises need not be the first to finish
    exiting.
    """
    return failure.first and failure.death is not None and not failure.raised


def _is_vague(failure: Failure) -> bool:
    """Whether only an exit is known, of a kind that any failure would give.

    Such an exit counts as a cause only if there is no other.
    """
    nameless = failure.rank is None and failure.sign.form in _ECHOES
    abrupt = failure.first and failure.site is not None
    return failure.silent and not abrupt and (nameless or (failure.code or 0) > 0)


def _is_bare_abort(failure: Failure) -> bool:
    return failure.code == -signal.SIGABRT and not failure.message


def _aborted_after(failure: Failure, earlier: Failure) -> bool:
    """Whether a process aborted only as Python shut down, and `earlier` is what ended its script.

    mp.spawn prints a rank's exception after the line about that rank's abort, and not before it.
    """
    if failure.death is not None:
        return earlier.raised and failure.death.aborted_at_exit
    bare = _is_bare_abort(failure) and not failure.error and failure.forms == {"terminate"}
    return earlier.raised and bare and failure.rank in (None, earlier.rank)


def _nameless_gpu_errors(failures: Sequence[Failure]) -> set[str]:
    """The first characters of each GPU error that was raised with no rank named.

    A GPU error persists, so NCCL's watchdog meets the same error that Python has already raised,
    and aborts. These texts identify such an abort as a consequence.
    """
    nameless = (f.message for f in failures if f.raised and f.rank is None)
    return {message[:60] for message in nameless if GPU_TROUBLE.match(message)}


def _may_have_waited(failure: Failure, aftermath: Aftermath) -> bool:
    """Whether a rank that aborted with no message may only have timed out in a collective.

    NCCL's watchdog aborts such a rank, and the watchdog's message may be in another file.
    """
    unwatched = failure.silent and failure.death is None
    return unwatched and _is_bare_abort(failure) and aftermath.world_size != 1


def _restarts(aftermath: Aftermath) -> dict[str, list[int]]:
    """The lines at which torchrun ended an attempt, in the logs that have several."""
    ends: dict[str, list[int]] = {}
    for sign in aftermath.exits:
        if sign.first and sign.form == "torchrun":
            ends.setdefault(sign.file, []).append(sign.line)
    return {file: lines[:64] for file, lines in ends.items() if len(lines) > 1}


def _blameless(
    aftermath: Aftermath, failures: Sequence[Failure], kind: Kind, cause: DeathCause
) -> DeathVerdict:
    first = aftermath.first_among(failures)
    return DeathVerdict(kind, cause, failures[0].sign, failures, first_failed_rank=first)


def _mismatch(aftermath: Aftermath, failures: Sequence[Failure]) -> DeathVerdict:
    verdict = _blameless(aftermath, failures, Kind.COLLECTIVE_MISMATCH, DeathCause.DISAGREED)
    rank = aftermath.rank_of(failures[0]) if failures[0].code == -signal.SIGABRT else None
    hang = passed_too_little(aftermath.groups, rank, aftermath.now) if rank else None
    return replace(verdict, cause=DeathCause.HANG, hang=hang) if hang else verdict


def _other_wait(aftermath: Aftermath) -> DeathVerdict | None:
    if failures := aftermath.in_role("startup"):
        return _blameless(aftermath, failures, Kind.STARTUP_HANG, DeathCause.NOT_ALL_JOINED)
    if stuck := [sign for sign in aftermath.standstills if sign.form == "heartbeat"]:
        failures = [Failure(sign, sign.rank, sign.pid, sign.host) for sign in stuck]
        return _blameless(aftermath, failures, Kind.HANG, DeathCause.WATCHDOG_STUCK)
    return _timers(aftermath.standstills) if aftermath.standstills else None


def _timers(timers: Sequence[Standstill]) -> DeathVerdict:
    def stalled_at(timer: Standstill) -> Failure:
        # When its timer fires, faulthandler marks no thread as current, and prints the main thread
        # last. Reversing the order puts the main thread first.
        threads = sorted(timer.threads, key=lambda thread: thread.current)[::-1]
        plain = [thread._replace(current=False) for thread in threads]
        return Failure(timer, timer.rank, timer.pid, timer.host, threads=plain)

    def communicates(stalled: Failure) -> bool:
        frames = stalled.threads[0].frames[:3] if stalled.threads else []
        return any("/torch/distributed/" in (frame.file or "") for frame in frames)

    stalled = list({(s.rank, s.pid, s.site): s for s in map(stalled_at, timers)}.values())
    idle = [each for each in stalled if not communicates(each)]
    blamed = idle if len(stalled) > len(idle) or len({each.site for each in idle}) == 1 else []
    failures = [*blamed, *(each for each in stalled if each not in blamed)]
    culprits = [Fate(each, Ending.STOOD_STILL, Kind.HANG, "", each.site) for each in blamed]
    return DeathVerdict(
        Kind.HANG, DeathCause.TIMER_FIRED, failures[0].sign, failures, None, culprits
    )


def _last_resorts(aftermath: Aftermath) -> list[DeathVerdict]:
    """What can still be said when no process gave a cause of its own."""
    if slurm := next(
        (s for s in aftermath.exits if s.form == "slurm" and not s.out_of_memory), None
    ):
        severity: Severity = "warning" if slurm.message == "time limit" else "critical"
        return [DeathVerdict(Kind.KILLED, DeathCause.ENDED_BY_SLURM, slurm, severity=severity)]
    if aftermath.cancelled and not any(failure.first for failure in aftermath.failures):
        return []
    silent = [failure for failure in aftermath.in_role("own") if failure.silent]
    if signalled := [f for f in silent if (f.code or 0) < 0 and _is_vague(f)]:
        return fates.own_failures(aftermath, signalled)
    if left := _left_early(aftermath):
        return [left]
    if quitter := _quitter(aftermath, silent):
        return fates.own_failures(aftermath, [quitter])
    relayed = aftermath.in_role("relay")
    if bereft := next((f for f in relayed if f.first and aftermath.rank_of(f)), None):
        return fates.own_failures(aftermath, [_killed_worker(aftermath, bereft) or bereft])
    if bereft := next((f for f in relayed if shows("hands_over_tensors", f.python)), None):
        return fates.own_failures(aftermath, [bereft])
    cut_off = [f for f in aftermath.in_role("own") if f.raised and not f.error and f.first]
    if (victims := aftermath.in_role("peer")) and not cut_off:
        return [_blameless(aftermath, victims, Kind.EXCEPTION, DeathCause.LOST_PEER)]
    if told := [f for f in relayed if not f.error.startswith("torch.")]:
        return fates.own_failures(aftermath, told[:1])
    rest = [failure for failure in aftermath.in_role("own") if not failure.error]
    if first := sorted(rest, key=lambda f: (f.rank is None, not f.first))[:1]:
        return [_blameless(aftermath, first, Kind.EXCEPTION, DeathCause.UNEXPLAINED_EXIT)]
    return fates.own_failures(aftermath, relayed[:1])


def _killed_worker(aftermath: Aftermath, rank: Failure) -> Failure | None:
    """The rank's child that was killed with SIGKILL, if the tracer saw one.

    The rank's own error then only passes on the news of that death.
    """
    job = aftermath.job
    killed = [d for d in job.deaths if d.code == -signal.SIGKILL and d.ancestors[:1] == (rank.pid,)]
    return next(iter(gather((), observed.as_signs(job, killed[-1:]))), None)


def _left_early(aftermath: Aftermath) -> DeathVerdict | None:
    """The verdict, if a rank exited normally but too soon, and so made its peers fail.

    No log shows such an exit, so this needs a watched job.
    """
    if not aftermath.ranks or (failed := aftermath.failure_of(aftermath.deaths[0].pid)) is None:
        return None
    lost_peer = failed.role == "peer"
    gone, owed = observed.leavers(aftermath.groups, aftermath.deaths[0], lost_peer=lost_peer)
    kind = Kind.STALLED_RANK if owed or aftermath.in_role("peer") else Kind.EXCEPTION
    verdict = _blameless(aftermath, [failed], kind, DeathCause.LEFT_EARLY)
    caller = aftermath.rank_of(failed)
    call = caller.last_collective if caller else None
    if caller and call and gone and is_a_call_too_many(aftermath.groups, gone, call):
        kind, wait = Kind.COLLECTIVE_MISMATCH, Wait(call.at, entry=call)
        reason = Reason(kind, Cause.CALL_AFTER_THE_END, [caller], wait, others=gone)
        waits = {aftermath.job.ranks.index(caller): wait}
        hang = HangVerdict(aftermath.job, aftermath.now, kind, [reason], waits=waits)
        return verdict.explained_by(hang)
    return replace(verdict, leavers=gone) if gone else None


def _quitter(aftermath: Aftermath, silent: Sequence[Failure]) -> Failure | None:
    """The failure of a rank that exited with an error of its own accord, printing nothing."""
    if aftermath.ranks and (proved := aftermath.failure_of(observed.quitter(aftermath.groups))):
        return proved if proved.silent else None
    victims = {failure.rank for failure in aftermath.in_role("peer")}
    # A rank that only lost a peer exits with an error too, and that peer may be on another host.
    unseen = bool(aftermath.ranks and aftermath.groups.elsewhere())
    exited = [f for f in silent if f.rank is not None and (f.code or 0) > 0 and None not in victims]
    odd = [f for f in exited if victims or (f.code != 1 and not unseen)]
    if len(odd) == 1:
        return odd[0]
    first = next((f for f in silent if f.first and f.death and aftermath.ranks), None)
    return first if first and first.death and (not unseen or first.death.code is None) else None

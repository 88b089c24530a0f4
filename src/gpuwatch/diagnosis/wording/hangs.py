"""Turns a verdict on a hang into a finding."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.rows import rows, standing_state
from gpuwatch.diagnosis.wording import phrases
from gpuwatch.diagnosis.wording.obstacles import blocked_on, chain_rows
from gpuwatch.diagnosis.wording.phrases import numbered
from gpuwatch.diagnosis.wording.reasons import HIDDEN_TRANSFERS, last_site, words_for
from gpuwatch.model.collectives import UNNAMED, Collective
from gpuwatch.model.hangs import Cause, Certainty, Doubt, HangVerdict, NoVerdict
from gpuwatch.model.incidents import Culprit, Finding, RankRow, hang_key
from gpuwatch.model.jobs import RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker
from gpuwatch.model.stacks import Frame, is_stdlib
from gpuwatch.model.text import count, duration

AGAIN = "Take snapshots on all of the job's hosts at about the same time."
_MISSING_ROWS = 4096  # the most rows that are listed for ranks without a dump
_NAMED_HOSTS = 8
_READINGS = "GPU readings"
_ALL_CAME = (Cause.ALL_PRESENT, Cause.ALL_ENQUEUED, Cause.LAGGING, Cause.CONNECTING)
_DOUBTS = {
    Doubt.TAKEN_APART: "they were taken at different moments, and can't show whether the job "
    "went on or a rank died",
    Doubt.WAITS_TOO_YOUNG: "no rank had waited for long when they were written",
    Doubt.NOTHING_UNFINISHED: "they list no unfinished collective, and can't show a crash or a "
    "hang outside one",
    Doubt.WENT_ON_ELSEWHERE: "the others wait for {}, which went on in other groups",
    Doubt.MAY_HAVE_STOPPED_SINCE: "the others wait for {}, which went on in other groups, "
    "and may or may not have stopped since",
    Doubt.DUMPS_MISSING: "no rank waits in a collective, but there is no dump of {} to check",
    Doubt.MAY_BE_DEADLOCKED_UNSEEN: "no rank waits in a collective, but {} may be deadlocked in "
    f"send or recv: the job uses them, and {HIDDEN_TRANSFERS}",
    Doubt.MAY_WORK_TOGETHER_UNSEEN: "the others wait for {}, which may be at work together: "
    + HIDDEN_TRANSFERS,
    Doubt.STUCK_OR_DUMPED_EARLIER: "either a GPU is stuck in {}, or the others were dumped a "
    "moment later",
    Doubt.CYCLE_OR_BUSY_GPUS: "{} seem to wait for each other, "
    "unless their GPUs were still at work",
}


class Gap(NamedTuple):
    """What a job's snapshots lack."""

    ranks: Sequence[int] = ()
    silent_hosts: Sequence[str] = ()
    empty_hosts: Sequence[str] = ()
    early_hosts: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.ranks or self.early_hosts)

    def __str__(self) -> str:
        notes = [f"none came from {name_hosts(self.silent_hosts)}"] * bool(self.silent_hosts)
        notes += [f"no rank was found on {name_hosts(self.empty_hosts)}"] * bool(self.empty_hosts)
        missing = f"no snapshot has {numbered(self.ranks)}" + f" ({'; '.join(notes)})" * bool(notes)
        early = f"it moved on after the snapshot of {name_hosts(self.early_hosts)}"
        return ", and ".join([missing] * bool(self.ranks) + [early] * bool(self.early_hosts))


def name_hosts(names: Iterable[str]) -> str:
    listed = sorted(set(names))
    more = f" and {len(listed) - _NAMED_HOSTS} more" if len(listed) > _NAMED_HOSTS else ""
    return ", ".join(listed[:_NAMED_HOSTS]) + more


def note_on(outcome: NoVerdict) -> str:
    return _DOUBTS[outcome.doubt].format(numbered(outcome.ranks))


def hang_finding(verdict: HangVerdict, title: str | None = None, gap: Gap | None = None) -> Finding:
    job, sampled = verdict.job, verdict.job.evidence.is_sampled
    parts = [words_for(reason, verdict) for reason in verdict.reasons]
    text, advice = ", and ".join(part.text for part in parts), parts[0].advice
    culprits = tuple(_culprits(verdict))
    entries = (verdict.reasons[0].wait, *verdict.waits.values())
    recorded = any(wait and wait.entry for wait in entries)
    if verdict.kind is Kind.SLOW_RANK and verdict.timeout_in is not None:
        text += f"; {duration(verdict.timeout_in)} left to the collective's timeout"
    reason, evidence = verdict.reasons[0], _evidence(verdict, recorded=recorded)
    explained = reason.cause is Cause.STOPPED or any(c.blocked_on for c in culprits)
    if sampled and evidence == "stacks" and text and not verdict.timed_out and not explained:
        text += " (judged from stacks)"
    if job.evidence.medium == "dumps" and verdict.not_ruled_out:
        advice += f" Not ruled out, for lack of a readable dump: {numbered(verdict.not_ruled_out)}."
    if job.evidence.medium == "snapshots" and culprits:
        text += f", on {name_hosts(culprit.host or '?' for culprit in culprits)}"
    elif gap and verdict.kind in (Kind.HANG, Kind.STARTUP_HANG, Kind.SLOW_RANK):
        text = f"every rank seen is waiting, and {gap}"
        advice = f"{advice if verdict.kind is Kind.STARTUP_HANG else 'Check those hosts.'} {AGAIN}"
    out_of_time = verdict.reasons[0].cause is Cause.OUT_OF_TIME
    still_working = out_of_time and verdict.reasons[0].certainty is Certainty.IS_WORK
    return Finding(
        key=hang_key(job.id),
        kind=verdict.kind,
        severity=verdict.severity,
        summary=f"{title or phrases.title(job)} {_state(verdict)}" + (f": {text}" if text else ""),
        advice=advice,
        job=job.id,
        job_name=job.name,
        user=job.user,
        evidence=evidence,
        culprits=culprits,
        ranks=() if job.solo and out_of_time else _rows(verdict),
        chain=tuple(row for rank in reason.ranks[:1] for row in chain_rows(rank, job)),
        waited_seconds=_rounded(verdict.waited) if sampled else None,
        timeout_in_seconds=_rounded(verdict.timeout_in),
        warning_in_seconds=_rounded(verdict.warning_in),
        proved=verdict.proved,
        unseen=verdict.unseen,
        could_be_work=verdict.reasons[0].certainty >= Certainty.COULD_BE_WORK,
        nobody_missing=(reason.cause in _ALL_CAME or evidence == _READINGS) and not gap,
        signature="still working at the time limit" if still_working else None,
        stacks=phrases.python_stacks(job.processes),
    )


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 1)


def _state(verdict: HangVerdict) -> str:
    job = verdict.job
    if verdict.reasons[0].cause is Cause.OUT_OF_TIME:
        return f"did not finish in {duration(verdict.timeout or 0)}"
    if verdict.timed_out:
        return "timed out" + (f" after {duration(verdict.timeout)}" if verdict.timeout else "")
    if verdict.kind is Kind.COLLECTIVE_MISMATCH and any(
        r.death and r.death.code for r in job.ranks
    ):
        return "failed"
    if verdict.spoils_results:
        return "has wrong results"
    blameless = verdict.unseen and verdict.severity != "critical" and not verdict.blamed
    if verdict.kind is Kind.SLOW_RANK or blameless:
        return "is waiting"
    return "is stuck" if job.evidence.is_sampled else "was stuck"


def _evidence(verdict: HangVerdict, *, recorded: bool) -> str:
    if verdict.job.evidence.medium == "dumps":
        return "recorder dumps"
    _, cause, ranks, wait, *_ = reason = verdict.reasons[0]
    if cause is Cause.BEHIND_IN_NCCL:
        return "NCCL's counters"
    if cause is Cause.AWAITS_OWN_GPU and (ranks or reason.others)[0].gpu_mode == "spins":
        return _READINGS
    if verdict.calls and wait and wait.remote:
        return f"flight recorder; {count(len(wait.remote), 'rank')} on other hosts not compared"
    return "flight recorder" if recorded else "stacks"


def _culprits(verdict: HangVerdict) -> Iterator[Culprit]:
    ranks = verdict.job.processes
    # Keyed by the rank's identity, as ranks on different hosts can have the same pid.
    calls = {id(ranks[index]): wait.entry for index, wait in verdict.waits.items()}
    calls |= {id(ranks[index]): entry for index, entry in verdict.calls.items()}
    for reason in verdict.reasons:
        theirs = (
            reason.wait.entry if reason.wait and reason.cause is Cause.PASSED_TOO_LITTLE else None
        )
        for rank in reason.ranks:
            entry = theirs or calls.get(id(rank))
            frame = _explaining_line(rank, entry, verdict) or rank.line(entry) or last_site(rank)
            blocked = None if entry else blocked_on(rank, verdict.job)
            yield Culprit(rank.rank, rank.pid or None, rank.host or None, frame, blocked)
    yield from (Culprit(n, None, None) for reason in verdict.reasons for n in reason.unseen)


def _explaining_line(
    rank: RankState, entry: Collective | None, verdict: HangVerdict
) -> Frame | None:
    """A line of code that explains the hang better than the rank's current line, if any."""
    if rank.thrown and (rank.thrown.uncaught or rank.thrown.in_cleanup):
        return rank.thrown.frame
    if verdict.branches and entry is not None:
        first = verdict.branches[0]
        return first.line if entry.frames == verdict.calls[first.index].frames else None
    helpers = takewhile(lambda link: link.kind in (Blocker.WORKER, Blocker.TASK), rank.obstacles)
    lines = [link.holder.frame for link in helpers if link.holder and link.holder.frame]
    return next((line for line in reversed(lines) if not is_stdlib(line.file or "")), None)


def _rows(verdict: HangVerdict) -> tuple[RankRow, ...]:
    job = verdict.job
    if job.evidence.medium != "dumps":
        # A culprit that polls, or that has only just stopped, looks busy in its latest samples.
        reason = verdict.reasons[0]
        idlers = reason.ranks if reason.cause in (Cause.BLOCKED, Cause.LOOPS_WITHOUT_WORK) else ()
        states = {(each.pid, each.host, "working"): standing_state(each) for each in idlers}
        return tuple(
            replace(row, state=states.get((row.pid or 0, row.host or "", row.state), row.state))
            for row in rows(job, verdict.now, verdict.waits, verdict.calls)
        )
    named = (
        replace(rank, collectives=tuple(e for e in rank.collectives if e.op != UNNAMED))
        for rank in job.ranks
    )

    def state(index: int) -> str:
        """The state to show for a rank. A dump can't tell whether it runs, is idle or is dead."""
        if index in verdict.stale:
            return "dumped earlier"
        return "not waiting" if all(e.done for e in job.ranks[index].collectives) else "waiting"

    shown = rows(replace(job, ranks=tuple(named)), verdict.now, verdict.waits, verdict.calls)
    dumped = {row.rank: replace(row, state=state(index)) for index, row in enumerate(shown)}
    missing = [n for n in range(job.world_size or 0) if n not in dumped][:_MISSING_ROWS]
    listed = (*dumped.values(), *(RankRow(number, None, None, "no dump") for number in missing))
    return tuple(sorted(listed, key=lambda row: row.rank or 0))

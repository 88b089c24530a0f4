"""Turns a verdict on a job's deaths into a finding."""

import os
import re
import signal
from collections.abc import Sequence
from typing import assert_never

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.doubts import unexplained
from gpuwatch.diagnosis.deaths.timeouts import expired_calls
from gpuwatch.diagnosis.rows import rows
from gpuwatch.diagnosis.wording import fates, phrases
from gpuwatch.diagnosis.wording.gpu_memory import shortage_in
from gpuwatch.diagnosis.wording.hangs import hang_finding
from gpuwatch.diagnosis.wording.log_rows import log_rows
from gpuwatch.diagnosis.wording.phrases import Words, names, numbered
from gpuwatch.diagnosis.wording.reasons import last_site, setting_that_tells
from gpuwatch.model.deaths import DeathCause, DeathVerdict, Failure, Fate
from gpuwatch.model.hangs import Cause, HangVerdict
from gpuwatch.model.incidents import Culprit, Finding, RankRow, hang_key
from gpuwatch.model.jobs import RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.known import filled
from gpuwatch.model.logs import Noted
from gpuwatch.model.messages import gist
from gpuwatch.model.secrets import without_secrets
from gpuwatch.model.stacks import ProcessStack, ThreadStack, is_user_frame
from gpuwatch.model.text import digest, duration, signal_name, spans, who

_STACKS, _STDERR = 64, 8000
# A message with fewer characters than this is quoted whole, and not just from the part that matches
# a known failure.
_WHOLE = 160
_FINGERPRINT = re.compile(
    r"Rank (\d+) is running collective: \w+\([^)]*?OpType=(\w+)"
    r"(?:, TensorShape=(\[[\d, ]{0,60}\]), TensorDtypes=(\w+))?"
)
_BYTES = re.compile(r"op\.nbytes\. (\d+) vs (\d+)")
# What differs between two runs that hit the same bug: numbers, addresses, paths and quoted values.
_VARYING = re.compile(r"\S*[\d/]\S*|'[^']*'|\"[^\"]*\"")
_NAMED_RANK = re.compile(r"(?:task:|^|, ?)(\d{1,7})")
_FROM_DUMPS = (
    "To find out, run `gpuwatch analyze` on the job's Flight Recorder dumps "
    "(TORCH_FR_DUMP_TEMP_FILE sets their path), or start the job with `gpuwatch run`."
)


def death_finding(verdict: DeathVerdict, aftermath: Aftermath, *, root: bool = True) -> Finding:
    """The finding for one verdict on a job's deaths.

    If several processes failed for reasons of their own, only the finding for the `root` cause
    lists the job's ranks.
    """
    job, fate = aftermath.job, verdict.fate
    lead = fate.failure if fate else next(iter(verdict.failures), None)
    death = lead.death if lead else None
    listed = _rows(verdict, aftermath) if root or fate is None else ()
    if verdict.hang is not None:
        finding = _about_a_hang(verdict, verdict.hang, aftermath, listed)
    else:
        summary, advice = _sentences(verdict, aftermath, root=root)
        finding = Finding(
            key="",
            kind=verdict.kind,
            severity=verdict.severity,
            summary=summary,
            advice=advice,
            evidence=_evidence(verdict, aftermath, lead),
            culprits=_culprits(verdict, aftermath),
            ranks=listed,
        )
    aborted = any(failure.code == -signal.SIGABRT for failure in aftermath.failures)
    waited = verdict.cause in (DeathCause.HANG, DeathCause.WATCHDOG_STUCK)
    code = -signal.SIGABRT if waited and aborted else (lead and lead.code) or 0
    output = (death and death.stderr) or job.stderr or (lead and lead.message) or ""
    return replace(
        finding,
        key=_key(verdict, aftermath),
        event=True,
        consequence=verdict.cause in (DeathCause.LOST_PEER, DeathCause.UNEXPLAINED_EXIT),
        job=job.id or finding.job or None,
        job_name=aftermath.name,
        user=job.user,
        waited_seconds=None,
        first_failed_rank=verdict.first_failed_rank,
        test=verdict.test,
        signal=signal_name(-code) if code < 0 else None,
        exit_status=code if code > 0 else None,
        fault_address=None if lead is None or lead.address is None else f"{lead.address:#x}",
        signature=fate.signature if fate else None,
        kernel=verdict.known.facts.get("kernel") if verdict.known else None,
        libraries=death.libraries if death else {},
        stderr=without_secrets(output)[-_STDERR:] or None,
        kernel_log=lead.kernel_line if lead else None,
        stacks=_stacks(verdict, aftermath),
    )


def _key(verdict: DeathVerdict, aftermath: Aftermath) -> str:
    """A key that failures of different runs share, if they can be seen to be the same bug."""
    if (fate := verdict.fate) is not None:
        gist = _VARYING.sub("", fate.failure.message[:200])
        # Two projects can each have a train.py that fails at the same line.
        site, job = fate.failure.site, aftermath.job
        project = f"{job.directory} {site and site.file}" if aftermath.watched else ""
        return "death:" + digest(f"{job.user} {project} {fate.signature} {gist}", 8)
    if aftermath.watched:
        return hang_key(aftermath.job.id)
    if verdict.cause is DeathCause.ENDED_BY_SLURM:
        return f"log:slurm:{verdict.sign.message}"
    if verdict.known is not None and not verdict.known.facts.get("ranks"):
        said = _VARYING.sub("", verdict.known.facts["line"])
        return f"log:{verdict.known.known.name}:{digest(said)}"
    return f"log:{verdict.sign.file}:{verdict.sign.line}"


def _title(verdict: DeathVerdict, aftermath: Aftermath) -> str:
    if aftermath.ranks:
        return phrases.title(aftermath.job)
    name, size = aftermath.name_at(verdict.sign), aftermath.world_size or 0
    return f"{name} ({size} ranks)" if size > 1 else name


def _evidence(verdict: DeathVerdict, aftermath: Aftermath, lead: Failure | None) -> str:
    if not aftermath.watched:
        return f"{verdict.sign.file}:{verdict.sign.line}"
    if lead is not None and lead.death is not None and lead.death.stack is not None:
        return "tracer"
    return "exit status" if verdict.sign.form == "observed" else "stderr"


def _rows(verdict: DeathVerdict, aftermath: Aftermath) -> tuple[RankRow, ...]:
    if aftermath.ranks:
        return rows(
            aftermath.job, aftermath.now, entries=verdict.hang.calls if verdict.hang else None
        )
    return () if verdict.cause is DeathCause.FAILED_TEST else log_rows(aftermath, verdict)


def _parent(failure: Failure, aftermath: Aftermath) -> RankState | None:
    """The rank that the failed process descends from. None if the process is itself a rank."""
    if failure.death is None or failure.death.pid in aftermath.ranks:
        return None
    return next(filter(None, map(aftermath.ranks.get, failure.death.ancestors)), None)


def _rank_of(failure: Failure, aftermath: Aftermath) -> int | None:
    return parent.rank if (parent := _parent(failure, aftermath)) else failure.rank


def _culprits(verdict: DeathVerdict, aftermath: Aftermath) -> tuple[Culprit, ...]:
    if (noted := verdict.known) and verdict.fate is None:
        own = [] if noted.known.innocent or noted.rank is None else [noted.rank]
        return tuple(Culprit(rank, None, None) for rank in _named_ranks(noted) or own)
    if verdict.leavers and verdict.kind is Kind.STALLED_RANK:
        return tuple(Culprit(r.rank, r.pid, r.host, last_site(r)) for r in verdict.leavers)
    return tuple(
        Culprit(_rank_of(fate.failure, aftermath), fate.failure.pid, fate.failure.host, fate.frame)
        for fate in verdict.culprits
    )


def _named_ranks(noted: Noted) -> list[int]:
    return sorted({int(n) for n in _NAMED_RANK.findall(noted.facts.get("ranks", ""))})


def _stacks(verdict: DeathVerdict, aftermath: Aftermath) -> tuple[ProcessStack, ...]:
    failures = [fate.failure for fate in verdict.culprits] if verdict.fate else verdict.failures
    stacks: list[ProcessStack] = []
    for failure in failures:
        if len(stacks) < _STACKS and (stack := failure.stack) is not None:
            printed = failure.death and not failure.death.stack and not failure.raised
            note = "not traced: these are the frames that it printed" if printed else stack.note
            rank = _rank_of(failure, aftermath)
            stacks.append(replace(stack, rank=rank, host=failure.host, note=note))
    shown = {stack.pid for stack in stacks}
    watched = phrases.python_stacks(r for r in aftermath.ranks.values() if r.pid not in shown)
    works = [work for work in expired_calls(aftermath) if work.frames and verdict.hang]
    callers = (
        ProcessStack(w.rank, w.pid, (ThreadStack(None, frames=tuple(w.frames)),), w.host)
        for w in works[:_STACKS]
    )
    return *stacks, *(watched or callers)


def _about_a_hang(
    verdict: DeathVerdict, hang: HangVerdict, aftermath: Aftermath, listed: Sequence[RankRow]
) -> Finding:
    medium = hang.job.evidence.medium
    finding = hang_finding(hang, _title(verdict, aftermath) if medium == "logs" else None)
    advice, evidence = finding.advice, _evidence(verdict, aftermath, None)
    if medium == "logs" and not hang.blamed and hang.kind is Kind.COLLECTIVE_TIMEOUT:
        advice = _advice_without_a_culprit(hang, aftermath, advice)
    first = verdict.first_failed_rank
    if first is not None and first not in hang.blamed and hang.kind is Kind.COLLECTIVE_TIMEOUT:
        advice = f"Rank {first} failed first, but it was only waiting. {advice}"
    if medium != "logs" and verdict.sign.form != "observed":
        evidence = f"{finding.evidence} and {evidence}"
    elif medium != "logs":
        evidence = finding.evidence or evidence
    # The exits in a log give the pids that the watchdogs' lines lack.
    places = {row.rank: row for row in listed} if medium == "logs" else {}
    culprits = (
        replace(c, pid=row.pid, host=row.host, frame=c.frame or row.frame)
        if (row := places.get(c.rank))
        else c
        for c in finding.culprits
    )
    shown = finding.ranks if medium == "dumps" else tuple(listed)
    return replace(finding, advice=advice, evidence=evidence, culprits=tuple(culprits), ranks=shown)


def _advice_without_a_culprit(hang: HangVerdict, aftermath: Aftermath, hint: str) -> str:
    works = expired_calls(aftermath)
    one_call = len({(work.group, work.seq) for work in works}) == 1
    untimed = all(work.started in (None, -1) for work in works)
    if one_call and untimed and len({work.rank for work in works}) > 1 and not hang.not_ruled_out:
        setting = setting_that_tells("nccl2" if works[0].form == "expired" else "nccl")
        kernel = f"If every rank made the call, a kernel may be stuck. {setting}"
        return f"{hint or _FROM_DUMPS} {kernel}"
    if hang.reasons[0].cause is Cause.LATE_RANK_UNKNOWN:
        hint = _silence_of(hang.not_ruled_out)
    return f"{hint} {_FROM_DUMPS}".lstrip()


def _silence_of(ranks: Sequence[int]) -> str:
    return f"Nothing was heard from {numbered(ranks)}." if ranks else ""


def _sentences(verdict: DeathVerdict, aftermath: Aftermath, *, root: bool) -> Words:
    title, first = _title(verdict, aftermath), verdict.first_failed_rank
    if verdict.known is not None:
        return _known(verdict, verdict.known, aftermath, title)
    if verdict.cause is DeathCause.OWN_FAILURE and verdict.fate is not None:
        subject = _subject(verdict.culprits, aftermath)
        text, advice = fates.words_for(verdict.fate, aftermath, several=len(verdict.culprits) > 1)
        text += f", during {verdict.test}" if verdict.test else ""
        advice += _launcher_note(verdict, aftermath) if root else ""
        return Words(f"{title}: {subject} {text}" if subject else f"{title} {text}", advice)
    text, advice = _without_an_own_failure(verdict, aftermath)
    return Words(
        f"{title}: {text}", advice if first is None else f"Rank {first} failed first. {advice}"
    )


def _known(verdict: DeathVerdict, noted: Noted, aftermath: Aftermath, title: str) -> Words:
    lead = next(iter(verdict.failures), None)
    facts = noted.facts | ({"ranks": numbered(ranks)} if (ranks := _named_ranks(noted)) else {})
    if noted.own and lead and lead.raised and len(lead.message) < _WHOLE:
        facts["line"] = lead.message
    fact = gist(filled(noted.known.fact, facts))
    advice = filled(noted.known.advice, {"shm": fates.shm_size(lead, aftermath)})
    fact, advice = shortage_in(noted.message, lead.pid if lead else None, aftermath) or (
        fact,
        advice,
    )
    if verdict.fate is None:
        speaker = noted.rank if not noted.own or lead is None else lead.rank
        reporter = "" if speaker is None else f"Rank {speaker} reported it. "
        return Words(f"{title}: {fact}", reporter + advice)
    subject, failure = _subject(verdict.culprits, aftermath), verdict.fate.failure
    ended = f"raised {failure.error.rpartition('.')[2]}" if failure.raised else "failed"
    if not failure.raised and verdict.fate.signal:
        ended = f"died of {signal_name(verdict.fate.signal)}"
    during = f", during {verdict.test}" if verdict.test else ""
    if not noted.own and failure.message:
        advice += f" Its own error was: {gist(failure.message, 120)}"
    return Words(f"{title}{': ' * bool(subject)}{subject} {ended}{during}: {fact}", advice)


def _subject(culprits: Sequence[Fate], aftermath: Aftermath) -> str:
    """Names the processes that failed. Empty for a followed command, as the title names that."""
    failures = [fate.failure for fate in culprits]
    first = failures[0]
    if "dataloader" in first.forms:
        rank = _rank_of(first, aftermath)
        return f"a DataLoader worker{'' if rank is None else f' of rank {rank}'} (pid {first.pid})"
    if parent := _parent(first, aftermath):
        return f"a child of {names([parent])} (pid {first.pid})"
    if aftermath.job.solo and first.rank is None and first.pid in (None, aftermath.job.root):
        return _script_below(first, aftermath)
    return who((f.rank, f.pid) for f in failures[: None if first.rank is not None else 4])


def _script_below(failure: Failure, aftermath: Aftermath) -> str:
    """The Python script that raised, if the followed command is a shell script that ran it."""
    root = next((each for each in aftermath.job.ranks if each.pid == aftermath.job.root), None)
    script = next((frame for frame in reversed(failure.python) if is_user_frame(frame)), None)
    if not failure.raised or root is None or root.executable.startswith("python") or script is None:
        return ""
    name = os.path.basename(script.file or "")
    return name if script.function == "<module>" and name != aftermath.name else ""


def _last_words(aftermath: Aftermath) -> str:
    """A sentence that quotes the log's gravest unexplained errors, other than reports of exits."""
    exits = {(sign.file, sign.line) for sign in aftermath.exits}
    lines = [each for each in unexplained(aftermath) if (each.file, each.line) not in exits]
    lines = [each for each in lines if "(most recent call last)" not in each.text]
    worst = sorted(lines, key=lambda each: -each.gravity)[:2]
    return "The log also says: " + "; ".join(f'"{gist(e.text)}"' for e in worst) if worst else ""


def _launcher_note(verdict: DeathVerdict, aftermath: Aftermath) -> str:
    blamed = {failure.rank for failure in verdict.failures}
    victims = aftermath.in_role("peer", "timeout")
    named = [f.rank for f in victims if f.first and f.death is None and f.rank not in blamed]
    if not named or None in named or None in blamed:
        return ""
    return f" The launcher names {numbered(named)} first, but that followed from this."


def _without_an_own_failure(verdict: DeathVerdict, aftermath: Aftermath) -> Words:
    failures, sign, fate = verdict.failures, verdict.sign, verdict.fate
    lead = failures[0] if failures else Failure(sign, None, None, None)
    first, everyone = who([(lead.rank, lead.pid)]), who((f.rank, f.pid) for f in failures)
    match verdict.cause:
        case DeathCause.FAILED_TEST:
            reason = f": {fates.error_line(lead)}" if lead.error else ""
            see = (
                f"See {fate.frame}."
                if fate and fate.frame
                else "Its report in the log has the reason."
            )
            advice = fates.advice_for(fate, aftermath, see) if fate else see
            return Words(f"{verdict.test} failed{reason}", advice)
        case DeathCause.LEFT_EARLY:
            text = f"{names(verdict.leavers)} exited normally, then {first} failed"
            return Words(text, phrases.LEFT_EARLY)
        case DeathCause.DISAGREED:
            text = "ranks made different collective calls"
            if sizes := _BYTES.search(lead.message):
                got = f"{first} got {sizes[1]} bytes and expected {sizes[2]}"
                text = f"ranks passed different sizes: {got}"
            elif calls := dict.fromkeys(_FINGERPRINT.findall(lead.message)):
                sides = (f"{' '.join(filter(None, call))} on rank {n}" for n, *call in calls)
                text += f": {' against '.join(sides)}"
            remedy = "." if aftermath.watched else "; `gpuwatch run` names the odd one."
            return Words(
                text,
                "The log can't tell which side is wrong. Every rank must make the same calls, "
                f"with the same element count and dtype{remedy}",
            )
        case DeathCause.NOT_ALL_JOINED:
            return Words(
                f"the ranks did not all join: {gist(lead.message, 160)}",
                "The log can't tell which rank never came. Check that every node was launched, "
                "with the same address, port and world size.",
            )
        case DeathCause.LOST_PEER:
            victims = {failure.rank for failure in failures}
            said = gist(lead.message, 140)
            return Words(
                f"{numbered(victims)} lost a peer, and the log can't tell which or why: {said}",
                f"{_silence_of(sorted(aftermath.covered - victims))} See the peer's log.".lstrip(),
            )
        case DeathCause.WATCHDOG_STUCK:
            waited = f" for {duration(int(sign.message))}" if sign.message else ""
            return Words(
                f"NCCL's watchdog in {numbered(f.rank for f in failures)} was stuck{waited}",
                "A CUDA or NCCL call blocked it, and the log can't tell why or which rank began "
                "it. Check dmesg for an Xid, and take stacks with `gpuwatch stacks` next time.",
            )
        case DeathCause.TIMER_FIRED:
            place = f" at {lead.site}" if lead.site else ""
            if not verdict.culprits:
                advice = (
                    "The log can't tell which process holds up the others. Compare their stacks."
                )
                return Words(f"{everyone} stood still{place} until a timeout", advice)
            text, advice = fates.words_for(verdict.culprits[0], aftermath, several=False)
            blamed = who((each.failure.rank, each.failure.pid) for each in verdict.culprits)
            return Words(f"{blamed} {text}{place} until a timeout", advice)
        case DeathCause.ENDED_BY_SLURM:
            advice = "Ask the cluster's administrators about that node."
            if verdict.severity == "warning":
                advice = (
                    "Raise --time. If it had stopped making progress, `gpuwatch run` finds out why."
                )
            return Words(f"Slurm ended the job: {sign.message}", advice)
        case DeathCause.UNEXPLAINED_ABORT:
            return Words(
                f"{everyone} crashed with SIGABRT, and the log does not say why",
                "A rank that only timed out in NCCL ends this way too. Look for its own output.",
            )
        case DeathCause.UNEXPLAINED_EXIT if aftermath.ranks and aftermath.groups.elsewhere():
            elsewhere = spans(aftermath.groups.elsewhere())
            return Words(
                f"{first} exited first here, with status {lead.code}",
                f"The cause may be in a rank not seen on this host ({elsewhere}). "
                "See the job's log.",
            )
        case (
            DeathCause.UNEXPLAINED_EXIT
            | DeathCause.OWN_FAILURE
            | DeathCause.HANG
            | DeathCause.KNOWN
        ):
            text = f"{first} raised an exception, and the log ends inside its traceback"
            if lead.silent:
                text = f"{first} exited with status {lead.code}, and the log does not say why"
            return Words(text, _last_words(aftermath) or "Look for the rest of its output.")
        case _:
            assert_never(verdict.cause)

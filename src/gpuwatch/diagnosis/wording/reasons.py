"""What each cause of a hang is called, and what to do about it."""

from collections.abc import Sequence

from gpuwatch.diagnosis.hangs import counters, requests
from gpuwatch.diagnosis.wording.mismatches import SAME_TENSORS, mismatch_words
from gpuwatch.diagnosis.wording.obstacles import alike, chain_rows, said_of, why
from gpuwatch.diagnosis.wording.phrases import LEFT_EARLY, Words, names, numbered, subject
from gpuwatch.model.collectives import COUNTERPART, UNNAMED, Collective
from gpuwatch.model.frames import has_a_request, in_a_handler
from gpuwatch.model.hangs import Cause, Certainty, HangVerdict, Reason, Via, Wait
from gpuwatch.model.jobs import RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.known import filled
from gpuwatch.model.stacks import Frame
from gpuwatch.model.streams import name_of
from gpuwatch.model.text import size

HIDDEN_TRANSFERS = "gloo's send and recv leave no entry"
_UNRECORDED = (
    "A collective that is replayed from a CUDA graph, or called directly, leaves no entry."
)
_LOOK_BACK = "Look at what {who} did last: a slow loader, a save or a skipped call."
_MUTE = " If it waits there for requests, add that line to watch.mute_sites in the config."
_UNTOLD = "ranks waited in {op}, and the log can't tell which rank was late"
_LEAVING = (
    "Join or stop every thread and worker, wait for work in flight, and call "
    "destroy_process_group on all ranks.",
    "It left the others early. Look for an exception, a return or a shorter data loader.",
)
_NO_WAIT = Wait(0.0)


def operation(wait: Wait | None) -> str:
    if wait is not None and (entry := wait.entry) is not None:
        op = name_of(wait.launch) if wait.launch else entry.op
        return op if entry.p2p else f"{op} #{entry.seq}"
    if wait is not None and wait.obstacle is not None:
        return f"line for {wait.obstacle.target or 'a lock'}"
    if wait is None or wait.call is None:
        return "a collective"
    return "the collective" if wait.call.op in ("wait", "ucxx") else wait.call.op


def last_site(rank: RankState) -> Frame | None:
    entry = rank.last_collective
    return rank.line(entry) if entry and entry.op != UNNAMED else None


# Text and advice for the causes that need only a template. The facts that a template can use are
# who, is, has, op, owed, pid, size and remote.
_PLAIN = {
    Cause.DIFFERENT_CALL_ON_STACK: (
        "{who} {is} in a different call from the others",
        "Every rank must make the same calls in the same order.",
    ),
    Cause.DIFFERENT_GROUPS: (
        "its ranks have made different groups, and wait in {op}",
        "Every rank must make every new_group call, in the same order, also for a group that it "
        "is not in. Look for one behind a rank check.",
    ),
    Cause.PASSED_TOO_LITTLE: (
        "{who} passed less data to {op} than the others' {size}",
        f"{SAME_TENSORS} gloo aborted it before its own call could be read, so the line shown is "
        "that of the others.",
    ),
    Cause.EXITED: ("{who} exited without calling {owed}", LEFT_EARLY),
    Cause.STOPPED: (
        "{who} {is} stopped",
        "A signal or a debugger stopped it. Resume it with `kill -CONT {pid}`.",
    ),
    Cause.NEVER_CAME: ("{who} never came to {op}", _LOOK_BACK),
    Cause.HUNG_IN_CUDA: (
        "{who} hung inside CUDA or NCCL, and the others waited in {op}",
        _LOOK_BACK,
    ),
    Cause.LAGGING: (
        "{who} {has} not completed {op}, which the others have",
        "Check that rank's GPU: look for an Xid in dmesg.",
    ),
    Cause.MISSING_ELSEWHERE: (
        "every rank here is in {op}; the missing rank is on another host ({remote})",
        "No rank here is to blame, and that one may be at work, as in a checkpoint. "
        "Run gpuwatch on the other hosts to see.",
    ),
    Cause.OUT_OF_STEP_AT_START: (
        "{who} {is} out of step with the others in {op}",
        "Every rank must call {op}, in the same order, even for a group it is not in.",
    ),
    Cause.START_DOES_NOT_FINISH: (
        "{op} does not finish",
        "Check that all ranks call it, and their address, port and network interface.",
    ),
    Cause.CONNECTING: (
        "NCCL is still connecting the ranks in {op}",
        "A large job can take a minute to connect. Beyond that, NCCL_DEBUG=INFO shows where it "
        "stops; check that NCCL_SOCKET_IFNAME names an interface that every rank can reach.",
    ),
    Cause.ALL_PRESENT: (
        "all ranks are in {op} and it does not finish",
        "No rank is missing. Check that all ranks pass the same root and splits. If they do, "
        "suspect a GPU or the network, and run `gpuwatch stress collectives`.",
    ),
    Cause.CALL_TOO_MANY: (_UNTOLD, "Most ranks never called it, so it may be a call too many."),
    Cause.ALL_TIMED_OUT: (
        _UNTOLD,
        "Every rank was waiting: suspect the order of calls, a GPU or the network.",
    ),
    Cause.LATE_RANK_UNKNOWN: (_UNTOLD, ""),
}


def words_for(reason: Reason, verdict: HangVerdict) -> Words:
    """Describes one reason for a hang. The text is a clause, to follow the job's name and state."""
    job, ranks, wait = verdict.job, reason.ranks, reason.wait or _NO_WAIT
    op, who = operation(wait), names(ranks) if ranks else numbered(reason.unseen)
    match reason.cause:
        case Cause.DIFFERENT_CALLS | Cause.DIFFERENT_SIZES | Cause.DIFFERENT_DTYPES:
            return mismatch_words(reason, verdict)
        case Cause.BLOCKED | Cause.LOOPS_WITHOUT_WORK | Cause.BEHIND_IN_NCCL:
            return _held_up(reason, verdict)
        case Cause.WORKING:
            return _working(reason, verdict)
        case Cause.AWAITS_OWN_GPU:
            return _on_gpu(reason)
        case Cause.CYCLE:
            return _cycle(reason, wait, verdict)
        case Cause.CROSSED_CALLS:
            inside = [
                job.ranks[i] for i, w in verdict.waits.items() if w.entry and not w.is_transfer
            ]
            rest = [job.ranks[i] for i, w in verdict.waits.items() if w.is_transfer]
            return Words(
                f"{subject(inside, 'is', 'are')} in {op}, while "
                f"{subject(rest, 'waits', 'wait')} to send or receive",
                "A rank skipped its transfers, or the others made some too many. Every stage must "
                "run every step.",
            )
        case Cause.CALL_AFTER_THE_END:
            return Words(
                f"{who} called {op} after {names(reason.others)} had finished",
                f"No rank had made that call before. Look for a rank check above "
                f"{ranks[0].line(wait.entry)}: every rank must make the call, also in an "
                "evaluation or a save.",
            )
        case Cause.NEVER_CALLED:
            return Words(
                f"{who} never called {_owed(wait)}", _look_after_its_last_call(ranks[0], verdict)
            )
        case Cause.NO_DUMP:
            return _no_dump(who, op, wait.entry)
        case Cause.GPU_NOT_THERE_YET:
            gpus = "its GPU has" if len(ranks) == 1 else "their GPUs have"
            return Words(f"{who} enqueued {op}, but {gpus} not reached it", _earlier_kernel(None))
        case Cause.MISSING_ELSEWHERE if job.evidence.medium == "dumps":
            text = f"every rank with a dump waits, the first in {op}"
            return Words(text, "Too many dumps are missing to name a rank.")
        case Cause.MISSING_ELSEWHERE if wait.is_starting:
            return Words(
                f"the ranks here wait in {op} for {numbered(wait.remote)}, "
                "not started on this host",
                "Check that every node was launched, with the same address, port and world size.",
            )
        case Cause.ALL_ENQUEUED if wait.entry and wait.entry.started is False:
            text = f"all ranks have enqueued {op}, and no GPU has reached it"
            return Words(text, _earlier_kernel(None))
        case Cause.ALL_ENQUEUED:
            setting = setting_that_tells(wait.entry.backend if wait.entry else "nccl")
            return Words(
                f"all ranks have enqueued {op}, and nothing recorded shows which GPU holds it up",
                f"An earlier kernel may still be running on one. {setting} "
                "Also check that all ranks pass the same root and splits.",
            )
        case Cause.TRANSFERRING:
            rate = size(max(rank.traffic or 0 for rank in reason.others))
            return Words(
                f"its ranks are in {op}, and their ports carry {rate} a second",
                "Nothing to do if this is a large transfer that ends before the timeout.",
            )
        case Cause.OUT_OF_TIME if reason.certainty is Certainty.IS_WORK:
            return Words("", "It was still working: raise --timeout if it needs longer.")
        case Cause.OUT_OF_TIME:
            unknown = Words("", "See what it waits for in its stacks.")
            text, advice = why(ranks[0], job, unknown.advice) if ranks else unknown
            return Words(text and f"it {text}", advice)
    facts = {"who": who, "op": op, "owed": _owed(wait), "remote": numbered(wait.remote)}
    facts |= {"is": "is", "has": "has"} if len(ranks) == 1 else {"is": "are", "has": "have"}
    facts |= {
        "pid": str(ranks[0].pid if ranks else ""),
        "size": str(wait.entry and wait.entry.size),
    }
    return Words(*(filled(template, facts) for template in _PLAIN[reason.cause]))


def _owed(wait: Wait) -> str:
    """The call that an absent rank has yet to make.

    If a peer waits in a send, this is the matching recv, and the other way round.
    """
    op = operation(wait)
    other = COUNTERPART.get(op.removeprefix("i"), "transfer")
    return f"the matching {other}" if wait.is_transfer else op


def _held_up(reason: Reason, verdict: HangVerdict) -> Words:
    """What the culprits wait for, and who is kept waiting by that."""
    job, ranks, wait, first = verdict.job, reason.ranks, reason.wait, reason.ranks[0]
    place = f"at {line}" if (line := first.line()) else "in its stack"
    # Muting is suggested only where a leader rank may be waiting for work to hand out, as that is
    # the only long wait that programs make on purpose.
    leads = any(requests.awaits_orders(other, job) for other in job.live if other is not first)
    failed = verdict.proved or verdict.timed_out or reason.kind is Kind.STARTUP_HANG
    by_design = (
        leads and not failed and requests.request_could_wake(first) and not requests.trains(job)
    )
    predicate, advice = why(first, job, f"See what it waits for {place}.{_MUTE * by_design}")
    if reason.cause is Cause.LOOPS_WITHOUT_WORK:
        predicate, advice = why(
            first, job, f"The loop {place} only waits and tries again. Limit it."
        )
        predicate = f"goes round a loop that does no work, and {predicate}"
    if first.call is not None and first.thrown is None:
        predicate = f"is in {first.call.op}" + f" and {predicate}" * bool(first.obstacles)
        advice = advice if first.obstacles and wait is None else _LEAVING[wait is not None]
    text, waiters = said_of(ranks, predicate), reason.others
    if job.solo or (job.bare and len(job.processes) == 1):
        text = f"it {predicate}"
    has = "has" if len(ranks) == 1 else "have"
    then = f"and {has}" if len(alike(ranks)) == len(ranks) else f"and {names(ranks)} {has}"
    if reason.cause is Cause.BEHIND_IN_NCCL:
        op, number = counters.lacking(first, job)[0]
        return Words(
            f"{text}, {then} not launched {op} #{number}", f"NCCL's own counters show it. {advice}"
        )
    match wait.via if wait else None:
        case Via.CALL if (
            wait and len(ranks) == 1 and any(x.ended or x.holder for x in first.obstacles)
        ):
            text = f"{names(ranks)} has not called {_owed(wait)}: it {predicate}"
        case Via.CALL if wait:
            text += f", {then} not called {_owed(wait)}"
        case Via.HOLDER if wait and wait.obstacle:
            text += f", {then} not let go of {wait.obstacle.target or 'the lock'}"
        case Via.GPU:
            text, advice = f"{text} while {_wait_for_gpus(waiters)}", f"{_UNRECORDED} {advice}"
        case Via.STORE:
            text += f", while {subject(waiters, 'waits', 'wait')} for a key in the store"
        case _ if reason.kind is Kind.EXIT_HANG:
            late = ", and never reached teardown" * (first.call is None)
            text = text if first.thrown else f"the work is done, but {text}{late}"
        case _ if in_a_handler(first.frames) or (job.parents and has_a_request(first.frames)):
            text = f"in the middle of a request, {text}"
        case _ if len(job.ranks) > 1 and not job.solo:
            text = f"no rank moves, and {text}"
    return Words(text, advice)


def _working(reason: Reason, verdict: HangVerdict) -> Words:
    text = f"{subject(reason.ranks, 'is', 'are')} still working while the others wait in "
    advice = "Nothing to do if this is a checkpoint or an evaluation that ends before the timeout."
    living = any(link.holder and not link.presumed for link in reason.ranks[0].obstacles)
    for row in list(chain_rows(reason.ranks[0], verdict.job))[:living]:
        advice = f"The work is that of {row.who}{f', at {row.frame}' * bool(row.frame)}. {advice}"
    return Words(text + operation(reason.wait), advice)


def _on_gpu(reason: Reason) -> Words:
    ranks, wait = reason.ranks or reason.others, reason.wait
    advice = _earlier_kernel(ranks[0])
    if wait is not None and wait.via is Via.CALL:
        waiting = subject(
            ranks, "waits for its own GPU and has", "wait for their own GPUs and have"
        )
        return Words(f"{waiting} not called {_owed(wait)}", advice)
    text = (
        "it waits for its GPU" if ranks[0].rank is None and reason.ranks else _wait_for_gpus(ranks)
    )
    if ranks[0].gpu_mode == "spins":
        gpu = ranks[0].gpu
        busy, watts = gpu and gpu.utilization_percent, (gpu and gpu.power_watts) or 0
        whose = "its GPU" if ranks[0].rank is None else f"the GPU of {names(ranks)}"
        text = f"{whose} spins" if len(ranks) == 1 else f"the GPUs of {names(ranks)} spin"
        text += " without work" + f" ({busy}% busy, no memory traffic, {watts:.0f} W)" * bool(gpu)
    if reason.ranks:
        return Words(text, advice)
    return Words(
        f"{text}, and nothing recorded shows which rank holds up the rest",
        f"{_UNRECORDED} With CUDA_LAUNCH_BLOCKING=1 each rank stops at the launch that hangs.",
    )


def _cycle(reason: Reason, wait: Wait, verdict: HangVerdict) -> Words:
    if wait.obstacle is not None:
        ranks = verdict.job.ranks
        waiter = next(ranks[index] for index, other in verdict.waits.items() if other is wait)
        predicate, _ = why(waiter, verdict.job)
        return Words(
            f"{names(reason.ranks)} wait for each other: {names([waiter])} {predicate}",
            "A rank must not wait for the others while it holds what they need. Release it before "
            "the collective.",
        )
    advice = (
        "Each send needs its recv to be posted. Reorder them, or use batch_isend_irecv."
        if wait.is_transfer
        else "Ranks that share groups must use them in the same order, and skip no call."
    )
    if reason.certainty is Certainty.PROVED:
        return Words(f"{names(reason.ranks)} wait for each other", advice)
    advice += " A long kernel ahead of these calls would look the same."
    return Words(f"{names(reason.ranks)} seem to wait for each other", advice)


def _look_after_its_last_call(rank: RankState, verdict: HangVerdict) -> str:
    if line := rank.line():
        return f"See what it waits for at {line}."
    after = (
        f"the call at {site}" if (site := last_site(rank)) else f"{names([rank])}'s last collective"
    )
    advice = f"Look at what follows {after}: a blocked loader, an early exit or a skipped call."
    if verdict.job.evidence.hides_transfers:
        advice += f" It may be waiting for a peer there, as {HIDDEN_TRANSFERS}."
    return advice


def _no_dump(missing: str, op: str, entry: Collective | None) -> Words:
    if entry is not None and entry.backend not in ("nccl", "gloo"):
        return Words(
            f"{missing} did not time out with the others in {op}",
            "This NCCL backend dumps only the ranks that time out, so it was busy or stuck "
            "elsewhere, or had died. See its log; `gpuwatch run` gives its line.",
        )
    return Words(
        f"{missing} left no usable dump, and the others waited in {op}",
        "A rank that has died or holds the GIL writes no dump. See its log, and dmesg.",
    )


def _wait_for_gpus(ranks: Sequence[RankState]) -> str:
    return subject(ranks, "waits for its GPU", "wait for their GPUs")


def _earlier_kernel(rank: RankState | None) -> str:
    line = rank.line() if rank else None
    return (
        f"A kernel that was launched before {f'the line at {line}' if line else 'that call'} is "
        "still running, or never ends. With CUDA_LAUNCH_BLOCKING=1 the rank stops at its launch."
    )


def setting_that_tells(backend: str) -> str:
    """A sentence that names the setting that would show which rank's GPU is stuck."""
    if backend == "nccl":
        return "With TORCH_NCCL_ENABLE_TIMING=1 gpuwatch can name the rank whose GPU is stuck."
    # From torch 2.15 on, the recorder no longer notes when a call starts on the GPU.
    return "With CUDA_LAUNCH_BLOCKING=1 gpuwatch can name the stuck kernel's rank and line."

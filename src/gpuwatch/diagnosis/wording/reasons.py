"""What each cause of a hang is called, and what to do about it."""

from collections.abc import Sequence
from typing import assert_never

from gpuwatch.diagnosis.hangs import counters
from gpuwatch.diagnosis.wording.mismatches import SAME_TENSORS, mismatch_words
from gpuwatch.diagnosis.wording.obstacles import chain_of, said_of, why
from gpuwatch.diagnosis.wording.phrases import LEFT_EARLY, Words, names, numbered, subject
from gpuwatch.model.collectives import COUNTERPART, UNNAMED, Collective
from gpuwatch.model.hangs import Cause, Certainty, HangVerdict, Reason, Wait
from gpuwatch.model.jobs import RankState
from gpuwatch.model.stacks import Frame
from gpuwatch.model.streams import name_of
from gpuwatch.model.text import size

HIDDEN_TRANSFERS = "gloo's send and recv leave no entry"
_UNRECORDED = (
    "A collective that is replayed from a CUDA graph, or called directly, leaves no entry."
)
_LOOK_BACK = "Look at what {} did last: a slow loader, a save or a skipped call."
_MUTE = " If this wait is by design, add it to watch.mute_sites in the config."
_NO_WAIT = Wait(0.0)


def operation(wait: Wait | None) -> str:
    if wait is not None and (entry := wait.entry) is not None:
        op = name_of(wait.launch) if wait.launch else entry.op
        return op if entry.p2p else f"{op} #{entry.seq}"
    if wait is not None and wait.obstacle is not None:
        return f"line for {wait.obstacle.target}"
    if wait is None or wait.call is None:
        return "a collective"
    return "the collective" if wait.call.op in ("wait", "ucxx") else wait.call.op


def last_site(rank: RankState) -> Frame | None:
    entry = rank.last_collective
    return rank.line(entry) if entry and entry.op != UNNAMED else None


def words_for(reason: Reason, verdict: HangVerdict) -> Words:
    """The text is a clause, to follow the job's name and state."""
    ranks, wait, medium = reason.ranks, reason.wait or _NO_WAIT, verdict.job.evidence.medium
    op = operation(wait)
    # What an absent rank owes to one that waits in a transfer is the other side of it.
    matching = f"the matching {COUNTERPART.get(op.removeprefix('i'), 'transfer')}"
    owed = matching if wait.is_transfer else op
    they_are, have = subject(ranks, "is", "are"), "has" if len(ranks) == 1 else "have"
    place = f"at {line}" if ranks and (line := ranks[0].line()) else "in its stack"
    see = "" if ranks and chain_of(ranks[0]) else f"See what it waits for {place}."
    owes = f"let go of {wait.obstacle.target}" if wait.obstacle else f"called {owed}"
    absent = f"{have} not {owes}"
    job = verdict.job

    def explained(predicate: str, advice: str, then: str = "") -> Words:
        """What its obstacles say, or else `predicate` and `advice`."""
        predicate, advice = why(ranks, job, Words(predicate, advice))
        text = said_of(ranks, predicate)
        if then and not text.startswith(f"{names(ranks)} "):
            return Words(f"{text}, and {names(ranks)} {then}", advice)
        return Words(f"{text}{',' * (predicate != 'is idle')} and {then}" if then else text, advice)

    match reason.cause:
        case Cause.DIFFERENT_CALLS | Cause.DIFFERENT_SIZES | Cause.DIFFERENT_DTYPES:
            return mismatch_words(reason, verdict)
        case Cause.PASSED_TOO_LITTLE:
            theirs = wait.entry and wait.entry.size
            return Words(
                f"{names(ranks)} passed less data to {op} than the others' {theirs}",
                f"{SAME_TENSORS} gloo aborted it before its own call could be read, so the line "
                "shown is that of the others.",
            )
        case Cause.DIFFERENT_CALL_ON_STACK:
            return Words(
                f"{they_are} in a different call from the others",
                "Every rank must make the same calls in the same order.",
            )
        case Cause.CYCLE:
            return _cycle(reason, wait, verdict)
        case Cause.CROSSED_CALLS:
            inside = [job.ranks[i] for i, w in verdict.waits.items() if not w.is_transfer]
            rest = [job.ranks[i] for i, w in verdict.waits.items() if w.is_transfer]
            return Words(
                f"{subject(inside, 'is', 'are')} in {op}, while "
                f"{subject(rest, 'waits', 'wait')} to send or receive",
                "A rank skipped its transfers, or the others made some too many. Every stage must "
                "run every step.",
            )
        case Cause.CALL_AFTER_THE_END:
            return call_after_the_end(ranks, reason.others, wait.entry)
        case Cause.EXITED:
            return Words(f"{names(ranks)} exited without calling {owed}", LEFT_EARLY)
        case Cause.STOPPED:
            return Words(
                f"{they_are} stopped",
                f"A signal or a debugger stopped it. Resume it with `kill -CONT {ranks[0].pid}`.",
            )
        case Cause.BLOCKED_IN_KERNEL:
            return explained(
                "is blocked in the kernel (D state)",
                f"Check the storage or device that it uses {place}, and dmesg.",
            )
        case Cause.IN_TEARDOWN:
            left = f"is in {ranks[0].call and ranks[0].call.op}"
            advice = (
                "It left the others early. Look for an exception, a return or a shorter data "
                "loader."
            )
            if ranks[0].thrown is not None:
                return explained(left, advice, f"never called {owed}")
            return Words(f"{said_of(ranks, left)} and never called {owed}", advice)
        case Cause.HOLDS_GIL:
            holder = ranks[0].gil_holder
            return explained(
                "is blocked holding the GIL",
                f"Thread {holder and holder.tid} is in a native call that keeps the GIL, so no "
                "other Python thread can run. Release the GIL around that call, or give it a "
                "timeout.",
            )
        case Cause.AWAITS_LOADER:
            advice = "Its DataLoader delivers no batch. See the stacks of its workers."
            return explained("is idle", advice, absent)
        case Cause.IDLE:
            by_design = not wait.is_starting and not verdict.timed_out
            return explained("is idle", (see + _MUTE * by_design).strip(), absent)
        case Cause.LOOPS_WITHOUT_WORK:
            advice = f"The loop {place} only waits and tries again. Give it a limit."
            return explained("goes round a loop that does no work", advice, absent)
        case Cause.WORKING:
            return Words(
                f"{they_are} still working while the others wait in {op}",
                "Nothing to do if this is a checkpoint or an evaluation that ends before the "
                "timeout.",
            )
        case Cause.AWAITS_OWN_GPU:
            waiting = subject(ranks, "waits for its own GPU", "wait for their own GPUs")
            return Words(f"{waiting} and {have} not called {owed}", _earlier_kernel(ranks[0]))
        case Cause.NEVER_CALLED:
            advice = see if ranks[0].frames else _look_after_its_last_call(ranks[0], verdict)
            return Words(f"{names(ranks)} never called {owed}", advice)
        case Cause.NO_DUMP:
            return _no_dump(numbered(reason.unseen), op, wait.entry)
        case Cause.NEVER_CAME:
            late = numbered(reason.unseen)
            return Words(f"{late} never came to {op}", _LOOK_BACK.format(late))
        case Cause.HUNG_IN_CUDA:
            late = numbered(reason.unseen)
            text = f"{late} hung inside CUDA or NCCL, and the others waited in {op}"
            return Words(text, _LOOK_BACK.format(late))
        case Cause.GPU_NOT_THERE_YET:
            gpus = "its GPU has" if len(ranks) == 1 else "their GPUs have"
            text = f"{names(ranks)} enqueued {op}, but {gpus} not reached it"
            return Words(text, _earlier_kernel(None))
        case Cause.LAGGING:
            return Words(
                f"{names(ranks)} {have} not completed {op}, which the others have",
                "Check that rank's GPU: look for an Xid in dmesg.",
            )
        case Cause.MISSING_ELSEWHERE if medium == "dumps":
            return Words(
                f"every rank with a dump waits, the first in {op}",
                "Too many dumps are missing to name a rank.",
            )
        case Cause.MISSING_ELSEWHERE if wait.is_starting:
            others = numbered(wait.remote)
            return Words(
                f"the ranks here wait in {op} for {others}, not started on this host",
                "Check that every node was launched, with the same address, port and world size.",
            )
        case Cause.MISSING_ELSEWHERE:
            others = numbered(wait.remote)
            return Words(
                f"every rank here is in {op}; the missing rank is on another host ({others})",
                "No rank here is to blame, and that one may be at work, as in a checkpoint. "
                "Run gpuwatch on the other hosts to see.",
            )
        case Cause.OUT_OF_STEP_AT_START:
            return Words(
                f"{they_are} out of step with the others in {op}",
                f"Every rank must call {op}, in the same order, even for a group it is not in.",
            )
        case Cause.START_DOES_NOT_FINISH:
            return Words(
                f"{op} does not finish",
                "Check that all ranks call it, and their address, port and network interface.",
            )
        case Cause.CONNECTING:
            return Words(
                f"NCCL is still connecting the ranks in {op}",
                "A large job can take a minute to connect. Beyond that, NCCL_DEBUG=INFO shows "
                "where it stops; check that NCCL_SOCKET_IFNAME names an interface that every rank "
                "can reach.",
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
        case Cause.ALL_PRESENT:
            return Words(
                f"all ranks are in {op} and it does not finish",
                "No rank is missing. Check that all ranks pass the same root and splits. If they "
                "do, suspect a GPU or the network, and run `gpuwatch stress collectives`.",
            )
        case Cause.TRANSFERRING:
            rate = size(max(rank.traffic or 0 for rank in reason.others))
            return Words(
                f"its ranks are in {op}, and their ports carry {rate} a second",
                "Nothing to do if this is a large transfer that ends before the timeout.",
            )
        case Cause.CALL_TOO_MANY | Cause.ALL_TIMED_OUT | Cause.LATE_RANK_UNKNOWN:
            text = f"ranks waited in {op}, and the log can't tell which rank was late"
            return Words(text, _WHAT_THE_LOG_HINTS.get(reason.cause, ""))
        case Cause.CANNOT_EXIT:
            where = f"in {call.op}" if (call := ranks[0].call) else "and never reached teardown"
            text, advice = explained(
                f"is stuck {where}",
                "Join or stop every thread and worker, wait for work in flight, and call "
                "destroy_process_group on all ranks.",
            )
            return Words(text if ranks[0].thrown else f"the work is done, but {text}", advice)
        case Cause.ODD_STACK:
            text, advice = explained("is idle in a different place", see)
            return Words(f"no rank moves, and {text}", advice)
        case Cause.ALL_STILL:
            text, advice = explained("is idle", (see + _MUTE).strip())
            return Words(f"no rank moves, and {text}", f"{_stopped_at(ranks[0])} {advice}".strip())
        case Cause.IDLE_BESIDE_GPU_WAITS:
            text, advice = explained("is idle", see)
            return Words(f"{text} while {_wait_for_gpus(reason.others)}", f"{_UNRECORDED} {advice}")
        case Cause.UNRECORDED_GPU_WAIT if ranks:
            text = "it waits for its GPU" if ranks[0].rank is None else _wait_for_gpus(ranks)
            return Words(text, _earlier_kernel(ranks[0]))
        case Cause.UNRECORDED_GPU_WAIT:
            waiting = _wait_for_gpus(reason.others)
            return Words(
                f"{waiting}, and nothing recorded shows which one holds up the rest",
                f"{_UNRECORDED} With CUDA_LAUNCH_BLOCKING=1 each rank stops at the launch that "
                "hangs.",
            )
        case Cause.GPU_SPINS:
            return _spinning(reason)
        case Cause.BEHIND_IN_NCCL:
            op, number = counters.lacking(ranks[0], job)[0]
            advice = f"NCCL's own counters show it. {see}".strip()
            return explained("is behind", advice, f"{have} not launched {op} #{number}")
        case Cause.LEFT_ITS_REST:
            text, advice = explained("is idle", see)
            return Words(f"in the middle of a request, {text}", advice)
        case Cause.ALONE:
            text = "it and its children are idle, and its stack does not change"
            if (holder := ranks[0].gil_holder) is not None:
                text = f"thread {holder.tid} is blocked holding the GIL"
            predicate, advice = why(ranks, job, Words("", see))
            return Words(f"it {predicate}" if predicate else text, advice)
        case Cause.OUT_OF_TIME:
            if reason.certainty is Certainty.IS_WORK:
                return Words("", "It was still working: raise --timeout if it needs longer.")
            unknown = Words("", "See what it waits for in its stacks.")
            predicate, advice = why(ranks, job, unknown) if ranks else unknown
            return Words(predicate and f"it {predicate}", advice)
        case _:
            assert_never(reason.cause)


_WHAT_THE_LOG_HINTS = {
    Cause.CALL_TOO_MANY: "Most ranks never called it, so it may be a call too many.",
    Cause.ALL_TIMED_OUT: "Every rank was waiting: "
    "suspect the order of calls, a GPU or the network.",
}


def call_after_the_end(
    callers: Sequence[RankState], ended: Sequence[RankState], entry: Collective | None
) -> Words:
    line, op = callers[0].line(entry), operation(Wait(0.0, entry=entry))
    return Words(
        f"{names(callers)} called {op} after {names(ended)} had finished",
        f"No rank had made that call before. Look for a rank check above {line}: every rank must "
        "make the call, also in an evaluation or a save.",
    )


def _spinning(reason: Reason) -> Words:
    ranks, gpu = reason.others, reason.others[0].gpu
    facts = ""
    if gpu is not None:
        facts = (
            f" ({gpu.utilization_percent}% busy, no memory traffic, {gpu.power_watts or 0:.0f} W)"
        )
    if not reason.ranks:
        return Words(
            f"the GPUs of {names(ranks)} spin without work{facts}",
            f"They wait for each other, or for a rank elsewhere. {_UNRECORDED}",
        )
    whose = "its GPU" if ranks[0].rank is None else f"the GPU of {names(ranks)}"
    return Words(f"{whose} spins without work{facts}", _earlier_kernel(reason.ranks[0]))


def _stopped_at(rank: RankState) -> str:
    if (last := rank.last_collective) is None:
        return ""
    return f"The job has stood at {rank.line()} since {operation(Wait(0.0, entry=last))}."


def _cycle(reason: Reason, wait: Wait, verdict: HangVerdict) -> Words:
    if wait.obstacle is not None:
        ranks = verdict.job.ranks
        waiter = next(ranks[index] for index, other in verdict.waits.items() if other is wait)
        predicate, _ = why([waiter], verdict.job, Words(f"waits for {wait.obstacle.target}", ""))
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
    after = f"the call at {site}" if (site := last_site(rank)) else "its last collective"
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
    """Which setting would show whose GPU is stuck."""
    if backend == "nccl":
        return "With TORCH_NCCL_ENABLE_TIMING=1 gpuwatch can name that rank."
    return (
        "With CUDA_LAUNCH_BLOCKING=1 gpuwatch can name that rank and the kernel's line; "
        "TORCH_NCCL_ENABLE_TIMING does not record it from torch 2.15 on."
    )

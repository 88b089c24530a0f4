"""Describes ranks whose calls differ: how, where their code diverged, and what came before."""

import itertools

from gpuwatch.diagnosis.wording.obstacles import the_cause
from gpuwatch.diagnosis.wording.phrases import Words, names, numbered
from gpuwatch.model.hangs import Basis, Branch, Cause, HangVerdict, Reason
from gpuwatch.model.jobs import RankState
from gpuwatch.model.stacks import is_plumbing

SAME_TENSORS = "Every rank must pass the same element count and dtype."
_BENEATH = 3  # the most functions that are named below the frame where the stacks diverge


def mismatch_words(reason: Reason, verdict: HangVerdict) -> Words:
    entry = reason.wait.entry if reason.wait else None
    line = reason.ranks[0].line(entry) if reason.ranks else None
    where = f" around {line.place}" if line else ""
    if reason.cause is Cause.DIFFERENT_CALLS:
        among, alone = "called different collectives", "called a different collective"
    else:
        aspect = "dtype" if reason.cause is Cause.DIFFERENT_DTYPES else "size"
        op = entry and entry.op
        among, alone = f"passed different {aspect}s to {op}", f"passed a different {aspect} to {op}"
    if reason.cause is Cause.DIFFERENT_CALLS or verdict.branches:
        where = "" if verdict.branches else f"{where}, or for a call skipped before it"
        rule = (
            "Every rank must make the same calls in the same order. Look for a rank check, "
            f"an early exit or a shorter data loader{where}."
        )
    else:
        rule = f"{SAME_TENSORS} Check the tensor{where}."
    if reason.cause is not Cause.DIFFERENT_CALLS and verdict.branches:
        rule = f"{SAME_TENSORS} One of them skipped a call, or made one of its own."
    text = f"{names(reason.others)} {among} (a tie: none is the odd one)"
    if reason.ranks:
        text = f"{names(reason.ranks)} {alone}"
    if reason.basis is Basis.PATTERN:
        everyone = "both" if len(reason.others) == 2 else "all"
        text += f", and left the pattern that {everyone} had followed"
    failed = next((r for r in reason.ranks if r.thrown and r.thrown.in_cleanup), None)
    if failed is not None and failed.thrown is not None:
        text = f"{names([failed])} raised {failed.thrown}, and in the clean-up {alone}"
        return Words(text, the_cause(failed.thrown))
    if verdict.thread is not None:
        return Words(
            f"two threads share a group, and {text}",
            f"A background thread, from {verdict.thread}, uses the same group as the main "
            "one, so the calls come in another order on each rank. Give it a group of its own.",
        )
    told = (_swallowed(verdict), _parting(verdict), rule)
    return Words(text, " ".join(filter(None, told)))


def _parting(verdict: HangVerdict) -> str:
    if not verdict.branches:
        return _modules(verdict)
    sides = "; ".join(_side(branch, verdict) for branch in verdict.branches)
    first = verdict.branches[0]
    earlier = first.call.seq != verdict.calls[first.index].seq
    when = f", already at {first.call.op} #{first.call.seq}" * earlier
    return f"The stacks part in {first.frames[0].function}{when}: {sides}."


def _side(branch: Branch, verdict: HangVerdict) -> str:
    top, *rest = branch.frames
    called = (frame.function for frame in rest if not is_plumbing(frame))
    beneath = [str(name) for name, _ in itertools.groupby(called)]
    if len(beneath) > _BENEATH:
        beneath[_BENEATH:] = ["..."]
    # A rank that died before it was read has no stack to name the module from. A peer made the same
    # call in earlier steps, so the name is taken from there.
    earlier = (e for rank in verdict.job.ranks for e in rank.collectives[:-1] if e.module)
    alike = (entry.module for entry in earlier if entry.frames == branch.call.frames)
    module = f" for module {name}" if (name := branch.call.module or next(alike, None)) else ""
    way = " > ".join([*beneath, f"{branch.call.op}{module}"])
    return f"{names([verdict.job.ranks[branch.index]])} goes from {top.place} to {way}"


def _modules(verdict: HangVerdict) -> str:
    """A sentence that names the FSDP module behind each rank's call.

    The modules tell the calls apart where one line of a loop makes them for every layer.
    """
    ranks: dict[str, list[RankState]] = {}
    for index, call in verdict.calls.items():
        if call.module:
            ranks.setdefault(call.module, []).append(verdict.job.ranks[index])
    sides = [f"{module} on {names(alike)}" for module, alike in ranks.items()]
    return f"The call is for module {', and '.join(sides[:3])}." if sides else ""


def _swallowed(verdict: HangVerdict) -> str:
    if (found := verdict.swallowed) is None:
        return ""
    speaker = "the job" if found.rank is None else numbered([found.rank])
    if found.frame is not None:
        return f"On {speaker} this is in a handler of {found.text}, raised at {found.frame}."
    logged = f'Earlier, {speaker} logged "{found.text}" and went on.'
    return f"{logged} A rank that skips a step is left behind."

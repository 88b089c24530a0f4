"""What the calls before a disagreement say: which rank left the pattern, and where it did."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.collectives import UNNAMED, Collective, signature
from gpuwatch.model.hangs import Branch, Swallowed
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.logs import Exit, Raised
from gpuwatch.model.messages import role_of
from gpuwatch.model.secrets import without_secrets
from gpuwatch.model.stacks import Frame, is_stdlib

_HISTORY = 512  # how many of a rank's earlier calls are searched for a pattern
_REPEATS = 2  # times that a call must have followed another, for that to be a pattern


def _before(groups: Groups, index: int, call: Collective) -> list[Collective]:
    own = groups.entries[call.group_key].get(index, ())
    earlier = [e for e in own if e.seq < call.seq and not e.p2p and not e.piece and e.op != UNNAMED]
    return earlier[-_HISTORY:]


def _token(call: Collective) -> Hashable:
    return signature(call), call.frames


def keeps_pattern(groups: Groups, index: int, call: Collective) -> bool:
    """Whether `call` is what the rank's own history predicts.

    The history is searched for the longest run of calls that matches the run just before `call`.
    The same call must have followed that run, and must have followed the previous call at least
    _REPEATS times.
    """
    numbers: dict[Hashable, int] = {}
    past = [numbers.setdefault(_token(e), len(numbers)) for e in _before(groups, index, call)]
    if (made := numbers.get(_token(call))) is None:
        return False
    # For each earlier call, the length of the run before it that matches the run before `call`.
    matched = [0] * len(past)
    for at in range(1, len(past)):
        while matched[at] < min(at, 128) and past[at - 1 - matched[at]] == past[-1 - matched[at]]:
            matched[at] += 1
    precedents = [length for at, length in enumerate(matched) if length and past[at] == made]
    return len(precedents) >= _REPEATS and max(precedents) == max(matched)


def first_parting(groups: Groups, calls: Mapping[int, Collective]) -> Mapping[int, Collective]:
    """Two ranks' calls at the point where they went different ways.

    That can be long before the calls disagree, as when a skipped layer is the size of the next.
    """
    (one, call), (other, their_call) = calls.items()
    theirs = {entry.seq: entry for entry in _before(groups, other, their_call)}
    pairs = [(e, theirs[e.seq]) for e in _before(groups, one, call) if e.seq in theirs]
    differ = [own.frames != their.frames for own, their in pairs]
    shared: set[tuple[Frame, ...]] = set()
    for at, (own, their) in enumerate(pairs):
        if not differ[at]:
            shared.add(own.frames)
        elif {own.frames, their.frames} & shared and 2 * sum(differ[at:]) >= len(pairs) - at:
            return {one: own, other: their}
    return calls


def branches(ranks: Sequence[RankState], calls: Mapping[int, Collective]) -> list[Branch]:
    """Two ranks' stacks, from the first frame in which they differ. Empty if none does.

    The result is also empty if the stacks begin in different functions.
    """
    one, other = (_stack(ranks[index], call)[::-1] for index, call in calls.items())
    for depth, (own, their) in enumerate(zip(one, other, strict=False)):
        if own != their:
            if not depth and (own.file, own.function) != (their.file, their.function):
                break
            sides = zip(calls.items(), (one, other), strict=True)
            return [Branch(index, call, stack[depth:]) for (index, call), stack in sides]
    return []


def _stack(rank: RankState, call: Collective) -> tuple[Frame, ...]:
    """The stack from which a call was made.

    A call from C++ has no frames in its entry. But on gloo the rank is still inside an unfinished
    call, so its present stack is used instead.
    """
    return call.frames or (() if call.done or call.on_gpu or rank.death else rank.frames)


def is_a_call_too_many(groups: Groups, absent: Sequence[RankState], call: Collective) -> bool:
    """Whether most ranks ended normally, and the rest made `call` from a site never used before."""
    local, remote = groups.members(call.group_key)
    ended = all(rank.has_finished for rank in absent)
    if not ended or 2 * len(absent) <= len(local) + len(remote) or call.p2p or not call.frames:
        return False
    earlier = [
        e for own in groups.entries[call.group_key].values() for e in own if e.seq < call.seq
    ]
    return bool(earlier) and all(entry.frames != call.frames for entry in earlier)


def second_thread(calls: Iterable[Collective]) -> Frame | None:
    """The function that a second thread runs, if only some calls come from the main thread."""
    stacks = [call.frames for call in calls if call.frames]
    beside = [stack for stack in stacks if stack[-1].function == "_bootstrap"]
    own = (frame for stack in beside for frame in stack[::-1] if not is_stdlib(frame.file or ""))
    return next(own, None) if len(beside) < len(stacks) else None


def swallowed(job: JobState, suspects: Sequence[RankState]) -> Swallowed | None:
    for rank in suspects:
        if rank.thrown is not None:
            return Swallowed(rank.rank, str(rank.thrown), rank.thrown.frame)
    numbers = {rank.rank for rank in suspects if not (rank.death and (rank.death.code or 0) > 0)}
    for log in reversed(job.logs) if numbers else ():
        for sign in reversed(log.signs):
            if isinstance(sign, Exit) and len(job.live) == len(job.ranks):
                # All ranks are alive, so this exit and all that precedes it belong to an earlier
                # run.
                break
            own = (
                isinstance(sign, Raised)
                and sign.error
                and role_of(sign.error, sign.message) == "own"
            )
            if own and sign.rank in (None, *numbers):
                text = without_secrets(f"{sign.error}: {sign.message}")
                return Swallowed(sign.rank, text.partition("\n")[0][:160])
    return Swallowed(None, job.complaint) if job.complaint else None

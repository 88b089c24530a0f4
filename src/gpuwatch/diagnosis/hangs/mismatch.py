"""Ranks that made different calls under one sequence number."""

import operator
import signal
from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.diagnosis.hangs import patterns
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.collectives import UNNAMED, Collective, GroupKey, Signature, bits_of, signature
from gpuwatch.model.hangs import Basis, Cause, Certainty, HangVerdict, Reason, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind

_LATE = 1.5  # seconds to wait for the remaining ranks' calls before the minority is named
_CALL = operator.attrgetter("seq", "op", "inputs", "outputs", "dtypes")


def find_mismatch(groups: Groups, now: float) -> HangVerdict | None:
    """The verdict on the earliest call on which ranks disagree, if there is one.

    Once a rank is out of step, later disagreements are only consequences.
    """
    found = [pair for key in groups.entries for pair in _disagreements(groups, key)]
    if not found:
        return None
    key, calls = min(found, key=lambda pair: max(entry.at for entry in pair[1].values()))
    local, _ = groups.members(key)
    expected = [i for i in local - calls.keys() if groups.job.ranks[i].death is None]
    if expected and now - max(entry.at for entry in calls.values()) < _LATE:
        return None
    return _verdict(groups, calls, now)


def _disagreements(
    groups: Groups, key: GroupKey
) -> Iterator[tuple[GroupKey, dict[int, Collective]]]:
    made = {call for entries in groups.entries[key].values() for call in map(_CALL, entries)}
    if len(made) == len({call[0] for call in made}):
        return
    by_seq: dict[int, dict[int, Collective]] = defaultdict(dict)
    for index, entries in groups.entries[key].items():
        for entry in entries:
            if not entry.p2p and not entry.piece and entry.op != UNNAMED:
                by_seq[entry.seq][index] = entry
    for seq in sorted(by_seq):
        calls = by_seq[seq]
        if len({(e.op, e.inputs, e.outputs, e.dtypes) for e in calls.values()}) > 1 and (
            len(set(map(signature, calls.values()))) > 1
        ):
            yield key, calls
            return


def _odd_ones(groups: Groups, calls: dict[int, Collective]) -> list[int]:
    """The ranks that differ from the most common call. Empty if no call is the most common."""
    camps = defaultdict(list)
    for index, entry in calls.items():
        camps[signature(entry)].append(index)
    votes = {camp: len(members) for camp, members in camps.items()}
    first = next(iter(calls.values()))
    if first.backend == "gloo" and len({camp[0] for camp in camps}) == 1:
        # gloo aborts a rank that is sent more than it expects. So a rank that aborted before its
        # call was read counts as a vote for the smallest size.
        local, _ = groups.members((first.backend, first.group))
        deaths = [groups.job.ranks[i].death for i in local - calls.keys()]
        aborted = sum(1 for death in deaths if death and death.code == -signal.SIGABRT)
        votes[min(camps, key=_bits)] += aborted
    ranking = sorted(votes, key=votes.__getitem__, reverse=True)
    if votes[ranking[0]] == votes[ranking[1]]:
        return []
    return sorted(index for camp in ranking[1:] for index in camps[camp])


def _break_tie(groups: Groups, calls: dict[int, Collective]) -> tuple[list[int], Basis]:
    """The culprits when no call has the most votes, and the evidence by which they were chosen.

    They are the ranks that are cleaning up after an exception, or else all but those that kept to
    the job's pattern of calls.
    """
    ranks = groups.job.ranks
    failed = [i for i in calls if (thrown := ranks[i].thrown) and thrown.in_cleanup]
    if 0 < len(failed) < len(calls):
        return failed, Basis.EXCEPTION
    speakers = {signature(call): index for index, call in calls.items()}
    steady = [
        c for c, index in speakers.items() if patterns.keeps_pattern(groups, index, calls[index])
    ]
    if len(steady) != 1:
        return [], Basis.MAJORITY
    return sorted(i for i, call in calls.items() if signature(call) != steady[0]), Basis.PATTERN


def _bits(camp: Signature) -> int:
    _, elements, dtype = camp
    return (elements or 0) * bits_of(dtype or "")


def _verdict(groups: Groups, calls: dict[int, Collective], now: float) -> HangVerdict:
    job, odd, basis = groups.job, _odd_ones(groups, calls), Basis.MAJORITY
    if not odd:
        odd, basis = _break_tie(groups, calls)
    signatures = set(map(signature, calls.values()))
    if len({op for op, _, _ in signatures}) > 1:
        cause = Cause.DIFFERENT_CALLS
    elif len({dtype for _, _, dtype in signatures}) > 1:
        cause = Cause.DIFFERENT_DTYPES
    else:
        cause = Cause.DIFFERENT_SIZES
    stuck = not all(entry.done for entry in calls.values()) or any(
        rank.awaits_gpu and not rank.sees_completions for rank in job.ranks
    )
    sample = calls[odd[0]] if odd else next(iter(calls.values()))
    since = max(entry.at for entry in calls.values())
    wait = Wait(since, remote=groups.members(sample.group_key)[1], entry=sample)
    blamed, others = [job.ranks[i] for i in odd], [job.ranks[i] for i in calls]
    reason = Reason(
        Kind.COLLECTIVE_MISMATCH, cause, blamed, wait, Certainty.PROVED, others=others, basis=basis
    )
    waited = now - since if stuck else None
    one = odd[0] if odd else next(iter(calls))
    unlike = (i for i in calls if signature(calls[i]) != signature(sample))
    other = min(unlike, key=lambda index: index in odd)
    parting = patterns.first_parting(groups, {one: sample, other: calls[other]})
    branches = patterns.branches(job.ranks, parting)
    return HangVerdict(
        job,
        now,
        reason.kind,
        [reason],
        calls=calls,
        waited=waited,
        branches=branches,
        swallowed=patterns.swallowed(job, blamed or others),
        thread=patterns.second_thread(calls.values()),
    )


def passed_too_little(groups: Groups, aborted: RankState, now: float) -> HangVerdict | None:
    """The verdict on a rank that gloo aborted for being sent more data than it expected.

    The rank died before its own call was read. So it is blamed only if most of the group made that
    call, and all of those ranks agree.
    """
    job = groups.job
    last = [e for rank in job.ranks if rank.pid != aborted.pid and (e := rank.last_collective)]
    if not last or len({(e.group, e.seq, signature(e)) for e in last}) > 1:
        return None
    members = groups.ranks_of(last[0].group) or ()
    if aborted.rank not in members or 2 * len(last) <= len(members):
        return None
    kind, wait = Kind.COLLECTIVE_MISMATCH, Wait(last[0].at, entry=last[0])
    reason = Reason(kind, Cause.PASSED_TOO_LITTLE, [aborted], wait, Certainty.PROVED)
    return HangVerdict(job, now, kind, [reason])


def with_uneven_groups(reason: Reason, job: JobState) -> Reason:
    """Changes the reason to DIFFERENT_GROUPS if the ranks have made different process groups.

    torch names groups by counting them, so a rank that makes one more is out of step from then on.
    """
    if reason.kind not in (Kind.STARTUP_HANG, Kind.DEADLOCK) or reason.cause is Cause.BLOCKED:
        return reason
    making = {rank.call.makes for rank in job.live if rank.call and rank.call.makes}
    named: dict[str, set[frozenset[int]]] = defaultdict(set)
    for name, ranks in making.union(*(rank.groups.items() for rank in job.ranks)):
        named[name].add(frozenset(ranks))
    # Either one name stands for groups that overlap, or one group is being made under two names.
    overlap = any(sum(map(len, own)) > len(frozenset[int]().union(*own)) for own in named.values())
    uneven = overlap or len({ranks for _, ranks in making}) < len(making)
    if not uneven:
        return reason
    # By chance a rank may get through its new_group, and then wait in the group's first call.
    return reason._replace(kind=Kind.STARTUP_HANG, cause=Cause.DIFFERENT_GROUPS, ranks=[])

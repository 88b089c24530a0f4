"""Ranks that the others wait for, where only dumps or logs show who was absent."""

from collections.abc import Mapping

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.collectives import GroupKey
from gpuwatch.model.hangs import Cause, Reason, Wait
from gpuwatch.model.kinds import Kind


def _queued(groups: Groups, waits: Mapping[int, Wait]) -> dict[GroupKey, int]:
    """In each group, the last collective that a waiting rank has in flight."""
    queued: dict[GroupKey, int] = {}
    for index in waits:
        for entry in groups.job.ranks[index].collectives:
            if not entry.done and not entry.p2p:
                queued[entry.group_key] = max(entry.seq, queued.get(entry.group_key, 0))
    return queued


def expected_later(groups: Groups, waits: Mapping[int, Wait]) -> set[int]:
    """The ranks that have not made, or may not have made, a call that waiting ranks have queued.

    gloo's dumps do not list a group's members, so for gloo the absent rank can only be guessed.
    """
    expected: set[int] = set()
    for key, seq in _queued(groups, waits).items():
        local, _ = groups.members(key)
        expected.update(i for i in local if groups.enqueued(key, i) < seq)
        unlisted = groups.ranks_of(key[1]) is None and groups.job.evidence.medium == "dumps"
        if unlisted and (seq == 1 or len(local) == 1):
            outside = [i for i in range(len(groups.job.ranks)) if i not in waits]
            expected.update(outside if len(outside) == 1 and not groups.elsewhere() else ())
    return expected


def without_dumps(
    groups: Groups, waits: Mapping[int, Wait], first: Wait, *, others: bool
) -> list[Reason]:
    """A reason that blames the ranks which left no dump, if only they can explain a wait.

    `others` says that other causes have already been found.
    """
    missing, evidence = groups.elsewhere(), groups.job.evidence
    if evidence.medium != "dumps" or not missing or len(missing) > len(groups.job.ranks):
        return []
    unexplained = [w for w in waits.values() if not w.on and not w.lagging]
    blamed = set[int]().union(*{wait.remote for wait in unexplained})
    if not others and not blamed:
        unlisted = any(w.entry and groups.ranks_of(w.entry.group) is None for w in unexplained)
        blamed = set(missing if unlisted else ())
    else:
        # A rank with no dump may itself be waiting for a proven culprit, if one call seems to lack
        # them both. So it is blamed only if some call, perhaps one queued later, has been made by
        # every member that did leave a dump.
        if others:
            blamed -= set[int]().union(*{wait.remote for wait in waits.values() if wait.on})
        suspects = set[int]().union(*{wait.remote for wait in waits.values()})
        for key, seq in _queued(groups, waits).items():
            local, remote = groups.members(key)
            if all(groups.enqueued(key, i) >= seq for i in local):
                blamed |= suspects.intersection(remote)
        blamed -= evidence.damaged if others else frozenset()
    reason = Reason(Kind.STALLED_RANK, Cause.NO_DUMP, wait=first, unseen=sorted(blamed))
    return [reason] if blamed else []

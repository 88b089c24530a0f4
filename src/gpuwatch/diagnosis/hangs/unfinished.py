"""Corrects the calls that a recorder shows as finished although they can't have finished."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.collectives import UNNAMED, Collective, GroupKey
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.stacks import user_frame


def with_evident_waits(job: JobState) -> JobState:
    """Marks the calls that can't have finished as unfinished.

    In blocking-wait mode the older NCCL backend records no state, so all its entries read as done.
    """
    if all(rank.sees_completions for rank in job.ranks):
        return job
    groups = Groups(job)
    reached = {
        key: min((groups.enqueued(key, i) for i in groups.members(key)[0]), default=0)
        for key in groups.entries
    }

    def corrected(rank: RankState) -> RankState:
        launched = [entry for entry in rank.collectives if entry.on_gpu and not entry.piece]
        if rank.sees_completions or not launched or not (rank.call or rank.awaits_gpu):
            return rank
        waited = [e for e in launched if not e.p2p and e.seq > reached[e.group_key]]
        here = user_frame(launched[-1].frames) == user_frame(rank.frames)
        if rank.call is not None and (here or rank.call.op == "wait"):
            waited.append(launched[-1])
        ids = {entry.id for entry in waited}
        # Blocking-wait mode has no watchdog, so a call can time out only while the rank's code is
        # inside it.
        timeout = launched[-1].timeout if rank.call else None
        entries = (
            replace(e, done=False, timeout=timeout) if e.on_gpu and e.id in ids else e
            for e in rank.collectives
        )
        return replace(rank, collectives=tuple(entries))

    return replace(job, ranks=tuple(map(corrected, job.ranks)))


def reopened(job: JobState, timed_out: Mapping[GroupKey, int]) -> JobState:
    """Marks each group's calls as unfinished, from the first one that timed out.

    gloo records a call that timed out as if it had finished.
    """

    def reopen(entry: Collective) -> Collective:
        failed = entry.seq >= timed_out.get(entry.group_key, math.inf)
        return replace(entry, done=False) if failed and entry.op != UNNAMED else entry

    ranks = (replace(r, collectives=tuple(map(reopen, r.collectives))) for r in job.ranks)
    return replace(job, ranks=tuple(ranks))

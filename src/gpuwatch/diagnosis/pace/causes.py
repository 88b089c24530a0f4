"""Explains a straggler: where it spends its time, and whether its host or GPU slows it down."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median

from msgspec.structs import replace

from gpuwatch.diagnosis.pace import lateness
from gpuwatch.model.pace import Basis, Doing, Excess, Profile, RankPace, Slowdown, Straggler
from gpuwatch.model.stacks import Frame

_SURE = 3.0  # the standard errors by which a line must stand out from the peers' profiles
_CALLERS_MARGIN = 1.15
_Path = tuple[tuple[Frame, ...], Doing]


def judge(
    by_arrival: Straggler | None, ranks: Sequence[RankPace], *, hidden_waits: bool
) -> Straggler | None:
    """The first verdict that the evidence supports.

    `hidden_waits` says that the job has waits that no recorder entry on this host shows.
    """
    sampled = lateness.by_samples(ranks)
    if by_arrival and sampled and by_arrival.culprits[:1] == sampled.culprits[:1]:
        # A rank that waits for its GPU several times a step loses more than its arrival times show,
        # so a much higher figure from the sampled stacks is preferred.
        more = sampled.lost_share > 1.5 * by_arrival.lost_share + 0.05
        by_arrival = sampled if more else by_arrival
    found = (by_arrival, lateness.by_timings(ranks), lateness.by_clocks(ranks), sampled)
    explained = (_explained(verdict) for verdict in found if verdict)
    return next((each for each in explained if _stands(each, hidden_waits=hidden_waits)), None)


def _stands(verdict: Straggler, *, hidden_waits: bool) -> bool:
    excess, late = verdict.excess, next(iter(verdict.culprits), None)
    if verdict.basis in (Basis.TIMINGS, Basis.CLOCKS):
        return True
    if late is None:
        return not hidden_waits
    # Lateness on the CPU costs nothing while the rank's GPU still has work queued.
    starved = late.gpu_busy is None or late.gpu_busy < 1 - verdict.lost_share / 3
    if not starved and verdict.slowdown is not Slowdown.GPU:
        return False
    if verdict.basis is Basis.SAMPLES or hidden_waits:
        own_work = excess is not None and excess.doing in (Doing.CODE, Doing.LOADER)
        return own_work or (excess is None and verdict.slowdown is not None)
    return True


def _explained(verdict: Straggler) -> Straggler:
    if not verdict.culprits:
        return verdict
    late, peers = verdict.culprits[0], [rank.profile for rank in verdict.others if rank.profile]
    excess = _excess(late.profile, peers) if late.profile and peers else None
    if excess is not None and excess.own - excess.others < verdict.lost_share / 4:
        excess = None  # it is too little to be the reason

    def more(share: Callable[[Profile], float]) -> float:
        return share(late.profile) - median(map(share, peers)) if late.profile and peers else 0.0

    # Time without a core includes time throttled by the quota, so the quota is checked first.
    signs = {
        Slowdown.QUOTA: more(lambda profile: profile.throttled),
        Slowdown.CORES: more(lambda profile: profile.queued),
        Slowdown.DISK: more(lambda profile: profile.in_disk_wait),
        Slowdown.LOADER: excess.own if excess and excess.doing is Doing.LOADER else 0.0,
    }
    cause = next((each for each, share in signs.items() if share >= verdict.lost_share / 2), None)
    on_host = excess is not None and excess.doing in (Doing.CODE, Doing.LOADER)
    waits_for_gpu = excess is not None and excess.doing is Doing.GPU_WAIT
    slow_gpu = verdict.basis is Basis.CLOCKS or (verdict.basis is Basis.TIMINGS and not on_host)
    if slow_gpu or waits_for_gpu:
        cause = Slowdown.GPU
    share = min(1.0, signs.get(cause, 0.0)) if cause else 0.0
    return replace(verdict, excess=excess, slowdown=cause, slowdown_share=share)


def _paths(profiles: Sequence[Profile]) -> tuple[Counter[_Path], int]:
    counts: Counter[_Path] = Counter()
    for profile in profiles:
        counts.update({(place.frames, place.doing): place.samples for place in profile.places})
    return counts, max(1, sum(profile.samples for profile in profiles))


def _excess(late: Profile, peers: Sequence[Profile]) -> Excess | None:
    """The line at which the late rank spends time that its peers don't.

    This is the costliest line of the function that stands out with most statistical certainty. A
    helper that all ranks use stands out less than a caller that only this rank has.
    """
    (own, size), (theirs, their_size) = _paths([late]), _paths(peers)

    def standing(subject: Callable[[Frame], bool], depth: int | None) -> tuple[float, float, float]:
        a, b = (
            sum(n for (frames, _), n in paths.items() if any(map(subject, frames[:depth])))
            for paths in (own, theirs)
        )
        pooled = (a + b) / (size + their_size)
        error = math.sqrt(abs(pooled * (1 - pooled)) * (1 / size + 1 / their_size)) or math.inf
        return (a / size - b / their_size) / error, a / size, b / their_size

    # Frames are tried innermost first, so a caller has to stand out more than its callee to win.
    best: tuple[float, Excess | None] = _SURE, None
    frames = {(depth, frame) for path, _ in own for depth, frame in enumerate(path)}
    for depth, frame in sorted(frames, key=lambda pair: (pair[0], str(pair[1]))):
        line = standing(frame.__eq__, depth + 1)
        function = standing(functools.partial(_is_same_function, frame), depth + 1)
        sure, share, others = max(line, function) if line[0] > 0 else line
        sure += line[0] / 100
        if sure > best[0] * (_CALLERS_MARGIN if depth and best[1] else 1.0):
            doing = max((n, d.value) for (path, d), n in own.items() if frame in path[: depth + 1])
            best = sure, Excess(frame, Doing(doing[1]), share, others)
    return best[1]


def _is_same_function(one: Frame, other: Frame) -> bool:
    return (one.file, one.function) == (other.file, other.function)

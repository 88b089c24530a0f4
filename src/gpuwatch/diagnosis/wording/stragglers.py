"""Turns a verdict on a straggler into a finding."""

from statistics import fmean, median
from typing import assert_never

from gpuwatch.diagnosis.wording.hangs import name_hosts
from gpuwatch.diagnosis.wording.phrases import title
from gpuwatch.model.incidents import Culprit, Finding, RankRow
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.pace import Basis, Pace, RankPace, Slowdown, Straggler
from gpuwatch.model.text import brief_time, who

_EVIDENCE = {
    Basis.ARRIVALS: "arrival times at collectives",
    Basis.SAMPLES: "sampled stacks",
    Basis.TIMINGS: "NCCL's recorded timings",
    Basis.CLOCKS: "the GPUs' clocks",
}
_MOVES = (
    "No one rank is at fault. Usual causes are Python's garbage collector (call gc.freeze(), or "
    "collect on all ranks in the same step), uneven sequence lengths, and too few cores."
)


def straggler_finding(
    verdict: Straggler, job: JobState, pace: Pace, warn_above: float, lasted: float | None = None
) -> Finding:
    late, excess = verdict.culprits, verdict.excess
    whom = who((rank.rank, rank.pid) for rank in late) if late else "a different rank each step"
    if late and job.evidence.medium == "snapshots":
        whom += f", on {name_hosts(rank.host for rank in late)}"
    loss = "up to " * (verdict.basis is Basis.CLOCKS) + f"{verdict.lost_share:.0%}"
    evidence = [_EVIDENCE[verdict.basis], *[_EVIDENCE[Basis.SAMPLES]] * bool(excess)]
    evidence += ["the kernel's counters"] * (verdict.slowdown in (Slowdown.QUOTA, Slowdown.CORES))
    judged = " and ".join(dict.fromkeys(evidence))
    frames = {late[0].pid: excess.frame} if excess else {}
    return Finding(
        key=f"straggler:{job.id}",
        kind=Kind.STRAGGLER,
        severity="warning" if verdict.lost_share > warn_above else "info",
        summary=f"{title(job)} loses {loss} of its time waiting for {whom}",
        advice=f"{_advice(verdict) if late else _MOVES} Judged from {judged}.",
        job=job.id,
        job_name=job.name,
        user=job.user,
        evidence=judged,
        culprits=tuple(Culprit(r.rank, r.pid, r.host, frames.get(r.pid)) for r in late),
        ranks=tuple(_row(rank, verdict, pace) for rank in late),
        only_slows=verdict.slowdown is Slowdown.GPU,
        lost_share=round(verdict.lost_share, 3),
        lasted_seconds=lasted and round(lasted, 1),
    )


def _row(rank: RankPace, verdict: Straggler, pace: Pace) -> RankRow:
    step, state = pace.step_seconds, "late"
    if step is not None:
        seen = rank.late_seconds if verdict.basis is Basis.ARRIVALS else None
        state = (
            f"{brief_time(seen or verdict.lost_share * step)} late in each {brief_time(step)} step"
        )
    if (excess := verdict.excess) is None or rank is not verdict.culprits[0]:
        return RankRow(rank.rank, rank.pid, rank.host, state)
    note = f"{excess.own:.0%} of its time; {excess.others:.0%} on the others"
    return RankRow(rank.rank, rank.pid, rank.host, state, frame=excess.frame, note=note)


def _advice(verdict: Straggler) -> str:
    share, excess = f"{verdict.slowdown_share:.0%}", verdict.excess
    match verdict.slowdown:
        case Slowdown.LOADER:
            return (
                f"It waits for its DataLoader for {share} of its time. Look at its shard and its "
                "storage, or give it more workers."
            )
        case Slowdown.DISK:
            return (
                f"It waits for storage for {share} more of its time. Check the files that it reads."
            )
        case Slowdown.QUOTA:
            return f"Its cgroup's CPU quota stops it for {share} more of its time. Raise the limit."
        case Slowdown.CORES:
            return (
                f"It waits for a core for {share} more of its time. See what else runs on its "
                "cores, and how it is pinned."
            )
        case Slowdown.GPU:
            return _slow_gpu(verdict)
        case None if excess is not None:
            return f"Compare its work at {excess.frame} with the other ranks'."
        case None:
            return (
                "No line stands out, so all its work is slower: compare its inputs and its cores."
            )
        case _:
            assert_never(verdict.slowdown)


def _slow_gpu(verdict: Straggler) -> str:
    late, others = verdict.culprits[0], [rank for rank in verdict.others if rank.clocks]
    typical = median(fmean(rank.clocks) for rank in others) if others else 0
    if not late.clocks or fmean(late.clocks) > 0.95 * typical:
        return "Its GPU takes longer than the others'. Compare the sizes of their inputs."
    facts = [*late.throttles, *([f"{late.watts:.0f} W"] if late.watts else [])]
    return (
        f"Its GPU {late.gpu} runs at {fmean(late.clocks):.0f} MHz"
        + f" ({', '.join(facts)})" * bool(facts)
        + f", and the others at {typical:.0f}. Check its cooling and its power limit."
    )

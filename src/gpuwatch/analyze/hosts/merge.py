"""One verdict from many hosts' snapshots, by the same rules as the live watch."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gpuwatch.analyze.hosts import hostlist, joining
from gpuwatch.config import Config
from gpuwatch.diagnosis.hosts import diagnose_hosts, explained
from gpuwatch.diagnosis.overview import overview
from gpuwatch.diagnosis.pace.causes import judge
from gpuwatch.diagnosis.wording.hangs import AGAIN, Gap, hang_finding
from gpuwatch.diagnosis.wording.links import what_was_checked
from gpuwatch.diagnosis.wording.phrases import title
from gpuwatch.diagnosis.wording.pods import with_pods
from gpuwatch.diagnosis.wording.stragglers import straggler_finding
from gpuwatch.formats.snapshots.packing import NOW, Unpacker
from gpuwatch.formats.snapshots.schema import Snapshot
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.incidents import Finding, Incident
from gpuwatch.model.jobs import Evidence, JobState, Origin, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.pace import Pace
from gpuwatch.model.report import Job, Report, Source, status_of, wall_time, worst_first
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.model.text import digest
from gpuwatch.system.kubernetes import host_name

# A job of up to this many ranks keeps every rank's stacks. A larger job keeps its culprits' stacks,
# and one example of each other distinct stack.
_ALL_STACKS = 64


class _Merged(NamedTuple):
    job: Job
    incident: Incident | None
    gap: str | None  # which of the job's ranks and hosts the snapshots lack, in words


def merge(snapshots: Sequence[Snapshot], settings: Config) -> Report:
    # Hosts' clocks may disagree, but two snapshots of one host can be ordered by their times.
    latest = {(s.host, s.machine): s for s in sorted(snapshots, key=lambda s: s.time)}
    snapshots = [latest[key] for key in sorted(latest)]
    carried = [(s, _placed(incident, s.host)) for s in snapshots for incident in s.incidents]
    jobs, incidents, gaps = [], [], []
    for parts in joining.join(snapshots):
        merged = _merge_job(parts, snapshots, settings.watch.for_hangs, carried)
        jobs.append(merged.job)
        gaps += [merged.gap] if merged.gap else []
        ours = {part.job.id for part in parts}
        if merged.incident is None and len(parts) > 1:
            own = [i for _, i in carried if i.kind is Kind.STRAGGLER and i.job in ours]
            carried = [(s, i) for s, i in carried if i not in own]
            incidents += _straggler(parts, own, settings.watch.straggler_warning)
        elif merged.incident is not None:
            incidents.append(merged.incident)
            carried = [(s, i) for s, i in carried if not (i.is_about_a_hang and i.job in ours)]
    sources = [
        replace(source, detail=f"{snapshot.host}: {source.detail}")
        for snapshot in snapshots
        for source in snapshot.sources
        if source.blind and source.name in ("gpus", "jobs", "recorder")
    ]
    sources += (Source("jobs", "failed", gap, AGAIN) for gap in gaps)
    incidents += (incident for _, incident in carried)
    alone = snapshots[0] if len(snapshots) == 1 else None
    return Report(
        status=status_of(incidents, sources),
        host=alone.host if alone else host_name(),
        time=wall_time(),
        sources=tuple(sources),
        gpus=alone.gpus if alone else (),
        jobs=tuple(jobs),
        incidents=worst_first(incidents),
    )


def _placed(incident: Incident, host: str) -> Incident:
    return replace(incident, summary=f"{host}: {incident.summary}")


def _state(parts: Sequence[joining.Part], ranks: Iterable[RankState]) -> JobState:
    first = min(parts, key=lambda p: min((r.rank or 0 for r in p.job.ranks), default=0)).job
    spawning = [NOW - p.job.spawning for p in parts if p.job.spawning is not None]
    return JobState(
        *(first.id, first.name, first.command, first.user, first.world_size, tuple(ranks)),
        spawning_at=max(spawning, default=None),
        origin=Origin(first.address, first.run, first.slurm_job, first.slurm_nodes),
        evidence=Evidence("snapshots"),
        bare=first.bare,
        was_idle=any(part.job.serves for part in parts),
    )


def _merge_job(
    parts: Sequence[joining.Part],
    snapshots: Sequence[Snapshot],
    settings: HangSettings,
    carried: Sequence[tuple[Snapshot, Incident]],
) -> _Merged:
    settings = settings._replace(stall_after=min(part.snapshot.stall_after for part in parts))
    unpackers = [Unpacker(part.snapshot) for part in parts]
    ranks = [
        (n, unpackers[n].rank(rank)) for n, part in enumerate(parts) for rank in part.job.ranks
    ]
    ranks.sort(key=lambda pair: (pair[1].rank is None, pair[1].rank or 0))
    parents = (unpackers[n].rank(each) for n, part in enumerate(parts) for each in part.job.parents)
    job = replace(_state(parts, (rank for _, rank in ranks)), parents=tuple(parents))
    verdict, early = diagnose_hosts(job, [number for number, _ in ranks], NOW, settings)
    gap = _missing(job, parts, snapshots)._replace(early_hosts=sorted(early))
    finding = with_pods(hang_finding(verdict, gap=gap), job) if verdict else None
    # The trails of recent calls are dropped: they are keyed by pid, and pids are not unique across
    # hosts.
    listed = replace(overview(job, None if early else finding, NOW, settings), recent=())
    pace = _pace(parts)
    listed = replace(listed, step_seconds=pace.step_seconds, pace=pace)
    lacking = f"{title(job)}: {gap}" if gap else None
    if finding is None:
        return _Merged(listed, None, lacking)
    blamed = {(culprit.host, culprit.pid) for culprit in finding.culprits}
    gpus = (g for p in parts for g in p.snapshot.gpus if _holds(p.snapshot.host, g, blamed))
    finding = replace(finding, stacks=_stacks(parts, unpackers, blamed), gpus=tuple(gpus))
    finding = explained(finding, job, ((snapshot.host, other) for snapshot, other in carried))
    if finding.nobody_missing and not finding.likely_cause:
        finding = replace(finding, advice=f"{finding.advice} {_checked(parts)}")
    return _Merged(listed, _incident(finding, parts), lacking)


def _pace(parts: Sequence[joining.Part]) -> Pace:
    ranks = tuple(rank for part in parts for rank in part.job.pace.ranks)
    return replace(parts[0].job.pace, ranks=ranks, pending=False)


def _straggler(
    parts: Sequence[joining.Part], own: Sequence[Incident], warn_above: float
) -> list[Incident]:
    """The incident for the job's straggler, as a list of one or none.

    The hosts' own incidents, in `own`, are preferred, as a host can tell best which of its ranks is
    late. Only if there are none are all hosts compared, which can show that a whole host is late.
    """
    if own:
        return [max(own, key=lambda incident: incident.lost_share or 0)]
    pace = _pace(parts)
    if (verdict := judge(None, pace.ranks, hidden_waits=True)) is None:
        return []
    job = _state(parts, (RankState(r.rank, r.pid, r.host) for r in pace.ranks))
    return [_incident(straggler_finding(verdict, job, pace, warn_above), parts)]


def _checked(parts: Sequence[joining.Part]) -> str:
    taken = list({id(part.snapshot): part.snapshot for part in parts}.values())
    return what_was_checked(
        [gpu for snapshot in taken for gpu in snapshot.gpus],
        (port for snapshot in taken for port in snapshot.ports),
        kernel_log=all(Source("kernel-log", "ok") in snapshot.sources for snapshot in taken),
    )


def _holds(host: str, gpu: Gpu, blamed: Collection[tuple[str | None, int | None]]) -> bool:
    return any((host, process.pid) in blamed for process in gpu.processes or ())


def _missing(job: JobState, parts: Sequence[joining.Part], seen: Sequence[Snapshot]) -> Gap:
    if len(job.ranks) >= (job.world_size or 0):
        return Gap()
    absent = set(range(job.world_size or 0)) - {rank.rank for rank in job.ranks}
    expected = set(hostlist.expand(next((p.job.slurm_nodes for p in parts), None) or ""))

    def unseen(snapshots: Iterable[Snapshot]) -> set[str]:
        names = ((s.slurm_node, s.host, s.host.partition(".")[0]) for s in snapshots)
        return expected.difference(*names)

    silent = unseen(seen)
    empty = unseen(part.snapshot for part in parts) - silent
    return Gap(sorted(absent), sorted(silent), sorted(empty))


def _stacks(
    parts: Sequence[joining.Part],
    unpackers: Sequence[Unpacker],
    blamed: Collection[tuple[str | None, int | None]],
) -> tuple[ProcessStack, ...]:
    small = sum(len(part.job.ranks) for part in parts) <= _ALL_STACKS
    found: list[ProcessStack] = []
    kinds: set[object] = set()
    for (snapshot, job), unpacker in zip(parts, unpackers, strict=True):
        for rank in (*job.ranks, *job.parents):
            kind = tuple(snapshot.frames[p] for thread in rank.threads[:1] for p in thread.frames)
            culprit = (snapshot.host, rank.pid) in blamed and len(found) < 4 * _ALL_STACKS
            if small or culprit or (kind not in kinds and len(kinds) < _ALL_STACKS):
                kinds.add(kind)
                found += unpacker.stacks(rank)
    return tuple(sorted(found, key=lambda stack: (stack.child, stack.rank or 0)))


def _incident(finding: Finding, parts: Sequence[joining.Part]) -> Incident:
    taken = max(part.snapshot.time for part in parts)
    name = digest(f"{finding.key} {taken}")
    return Incident(**asdict(finding), id=name, opened_at=taken, updated_at=taken)

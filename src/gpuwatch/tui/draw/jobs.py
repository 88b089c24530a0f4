"""Jobs in a list, and one job's ranks side by side."""

import math
from collections.abc import Collection, Sequence

from gpuwatch.model.incidents import RankRow
from gpuwatch.model.report import Job
from gpuwatch.model.text import duration, spans
from gpuwatch.present.incidents import operation
from gpuwatch.present.machine import job_size, step_time, without_folders
from gpuwatch.tui.draw.gauges import amount, bar, chart, sparkline
from gpuwatch.tui.draw.gpus import gpu_table
from gpuwatch.tui.draw.memory import memory_rows
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Row, Span, faint, heading
from gpuwatch.tui.scene import Scene

_CHART, _MOST_MEMORY_ROWS = 8, 12
_JOB_STATES = {
    "running": ("●", "good"),
    "slow": ("◐", "info"),
    "idle": ("○", "good"),
    "suspended": ("‖", "faint"),
    "ended": ("○", "faint"),
}
_RANK_TONES = {
    "running": "good",
    "working": "good",
    "idle": "good",
    "waiting": "normal",
    "exited 0": "faint",
}


def job_mark(job: Job) -> Span:
    return Span(*_JOB_STATES.get(job.state, ("✗", "critical")))


def job_state(job: Job) -> Span:
    mark = job_mark(job)
    return Span(f"{mark.text} {job.state}{', muted' * job.muted}", mark.tone)


def rate(job: Job) -> str:
    value = job.collectives_per_second
    return "?" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def progress(job: Job) -> str:
    seconds = job.seconds_since_progress
    return "?" if seconds is None else "now" if seconds < 1 else f"{duration(seconds)} ago"


def _step(job: Job) -> Span:
    text = step_time(job).replace(" a step", "")
    return Span(text, "high" if job.pace.usual_step_seconds else "normal")


def is_moving(job: Job) -> bool:
    """Whether the job has made progress within the last second.

    Ranks are read one after another, so the sequence numbers of a moving job's ranks can't be
    compared.
    """
    return job.state in ("running", "mismatched") and (job.seconds_since_progress or 0) < 1


def _gpus_of(scene: Scene, rows: Sequence[RankRow]) -> str:
    return spans(gpu.index for row in rows for gpu, _ in scene.on_gpus.get(row.pid, ()))


def job_table(scene: Scene, jobs: Sequence[Job], width: int) -> Table[Job]:
    trend = max(6, (width - 32) // 8)

    def history(job: Job) -> Span:
        series = scene.history.values("rate", job.id)
        return sparkline(series, trend, "busy", max(filter(None, series), default=1.0))

    columns: list[Column[Job]] = [
        Column("job", lambda job: Span(scene.name_of(job), "strong"), 14, 38),
        Column("state", job_state, 9, 19, whole=True),
        Column("size", job_size, 7, 18, spare=1),
        Column("coll/s", rate, 6, right=True),
        Column("", history, trend, spare=2),
        *[Column("step", _step, 7, 22, spare=2, whole=True)]
        * any(job.step_seconds for job in jobs),
        Column("progress", progress, 10, 11),
        Column("user", lambda job: job.user or "?", 6, 12, spare=3),
        *[Column("GPUs", lambda job: _gpus_of(scene, job.ranks), 4, 12, spare=4)]
        * bool(scene.report.gpus),
        Column("command", lambda job: faint(without_folders(job.command)), 28, 200, spare=5),
    ]
    return Table(columns, jobs, width)


def has_vitals(job: Job) -> bool:
    return any(row.memory for row in job.ranks)


def job_vitals(scene: Scene, job: Job, width: int, height: int) -> list[Row]:
    """Rows on the job's memory, GPUs, step time and rate of collectives, as far as they fit."""
    used = {gpu.index: gpu for row in job.ranks for gpu, _ in scene.on_gpus.get(row.pid, ())}
    rows = memory_rows(scene, job, width, min(height, _MOST_MEMORY_ROWS))
    if used and len(rows) + len(used) + 3 <= height:
        gpus = [used[index] for index in sorted(used)]
        rows += [Row(), heading("Its GPUs", width), *gpu_table(scene, width, gpus)]
    if len(steps := job.pace.steps) > 1 and len(rows) + _CHART + 2 <= height:
        unit, scale = ("ms", 1000) if max(steps) < 9 else ("s", 1)
        stretched = [scale * steps[n * len(steps) // (width - 5)] for n in range(width - 5)]
        title = heading(f"Step time in {unit}", width, [faint("over the job's life")])
        rows += [Row(), title, *chart(stretched, width, _CHART, "busy", math.ceil(max(stretched)))]
    series = scene.history.values("rate", job.id)
    if (top := max(filter(None, series), default=0)) and len(rows) + _CHART + 2 <= height:
        pace = chart(series, width, _CHART, "busy", min(math.ceil(top), 9999))
        rows += [Row(), heading("Collectives per second", width), *pace]
    return rows


def rank_table(
    scene: Scene, job: Job, rows: Sequence[RankRow], culprits: Collection[int | None], width: int
) -> Table[RankRow]:
    # The highest sequence number that any rank has reached, by process group. A rank has reached
    # call 6 whether it is still in that call or has finished it.
    fronts: dict[str | None, int] = {}
    for row in rows:
        fronts[row.group] = max(fronts.get(row.group, 0), row.seq or 0)

    def name(row: RankRow) -> Span:
        text = row.note or "?" if row.rank is None else str(row.rank)
        return Span(f"> {text}", "critical") if row.pid in culprits else Span(f"  {text}")

    def state(row: RankRow) -> Span:
        return Span(row.state, _RANK_TONES.get(row.state, "high"))

    def behind(row: RankRow) -> Span:
        if not row.seq:
            return faint("?")
        if not (calls := fronts[row.group] - row.seq):
            return faint("0")
        return faint(f"~{calls}") if is_moving(job) else Span(str(calls), "warning")

    def memory(row: RankRow) -> Span:
        sizes = [process.memory_bytes for _, process in scene.on_gpus.get(row.pid, ())]
        known = [size for size in sizes if size is not None]
        return Span(amount(sum(known) if known else None)) if sizes else faint("-")

    def site(row: RankRow) -> Span:
        return Span(str(row.frame or ""), "strong" if row.pid in culprits else "normal")

    waiting = {r.pid: r.waiting_share for r in job.pace.ranks if r.waiting_share is not None}

    def working(row: RankRow) -> list[Span]:
        if row.pid is None or (share := waiting.get(row.pid)) is None:
            return []
        return [*bar(1 - share, 8, "busy"), Span(f"{1 - share:>5.0%}"), faint(f"{share:>6.0%}")]

    several = len(fronts.keys() - {None}) > 1
    on_gpus, has_shares = bool(scene.report.gpus), bool(waiting) and job.state == "running"
    columns: list[Column[RankRow]] = [
        Column("rank", name, 4, 12, whole=True),
        Column("pid", lambda row: faint(str(row.pid or "?")), 7, right=True, spare=3),
        Column("state", state, 7, 10, whole=True),
        Column("collective", operation, 14, 36, whole=True),
        Column("size", lambda row: faint(row.size or ""), 18, 26, spare=4),
        *[Column("group", lambda row: row.group or "", 5, 12, spare=1)] * several,
        *[Column("working        waits", working, 20, spare=1)] * has_shares,
        *[Column("pod", lambda row: row.pod or "", 18, 40, spare=2)] * any(r.pod for r in rows),
        Column("behind", behind, 6, right=True, spare=2),
        *[Column("GPU", lambda row: _gpus_of(scene, [row]), 3, 8, True, spare=3)] * on_gpus,
        *[Column("GPU mem", memory, 7, right=True, spare=2)] * on_gpus,
        Column("call site", site, 26 if width < 90 else 36, 90),
    ]
    return Table(columns, rows, width)

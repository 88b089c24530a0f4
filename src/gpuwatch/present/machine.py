"""GPUs, jobs, stress runs and blind sources, a line each."""

import re
from collections.abc import Sequence

import msgspec

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.report import Job, Source
from gpuwatch.model.runs import Run
from gpuwatch.model.text import brief_time, count, duration, size
from gpuwatch.present.lines import Line, Tone, columns


def _reading(value: float | None, unit: str) -> str:
    return f"{'?' if value is None else round(value)}{unit}"


def gpu_lines(gpus: Sequence[Gpu]) -> list[Line]:
    def cells(gpu: Gpu) -> tuple[str, ...]:
        if gpu.error:
            return f"GPU {gpu.index}", gpu.name or "?", gpu.error
        users = "? processes" if gpu.processes is None else f"{len(gpu.processes)} running"
        return (
            f"GPU {gpu.index}",
            gpu.name or "?",
            f"{size(gpu.memory_used_bytes)} / {size(gpu.memory_total_bytes)}",
            _reading(gpu.utilization_percent, "%"),
            "" if gpu.sm_activity_percent is None else f"SMs {gpu.sm_activity_percent}%",
            "" if gpu.tensor_activity_percent is None else f"tensor {gpu.tensor_activity_percent}%",
            _reading(gpu.temperature_celsius, " C"),
            _reading(gpu.power_watts, " W"),
            _reading(gpu.sm_clock_mhz, " MHz") if gpu.sm_clock_mhz else "",
            users,
            "" if gpu.compute_mode in (None, "default") else gpu.compute_mode or "",
            f"{gpu.ecc_uncorrected} ECC errors" if gpu.ecc_uncorrected else "",
            " ".join(gpu.throttle_reasons or ()),
            f"{len(gpu.mig_instances)} MIG" if gpu.mig_instances else "",
        )

    texts = zip(columns([cells(gpu) for gpu in gpus]), gpus, strict=True)
    return [Line(text, "warning" if gpu.error else "normal") for text, gpu in texts]


def process_lines(gpus: Sequence[Gpu]) -> list[Line]:
    rows = [
        (
            f"GPU {gpu.index}",
            f"pid {process.pid}",
            process.user or "?",
            size(process.memory_bytes),
            "" if process.utilization_percent is None else f"GPU {process.utilization_percent}%",
            "" if process.cpu_percent is None else f"CPU {process.cpu_percent:.0f}%",
            "" if process.rss_bytes is None else f"RSS {size(process.rss_bytes)}",
            "" if process.rank is None else f"rank {process.rank}",
            f"pod {process.pod}" if process.pod else "",
            f"container {process.container}" if process.container and not process.pod else "",
            f"Slurm {process.slurm_job}" if process.slurm_job else "",
            _shortened(process.command or "(not visible from here)"),
        )
        for gpu in gpus
        for process in gpu.processes or ()
    ]
    return [Line(text, "faint", indent=2) for text in columns(rows)]


def without_folders(command: str) -> str:
    return re.sub(r"(?<!\S)/\S*/", "", command)


def _shortened(command: str) -> str:
    text = without_folders(command)
    return text if len(text) <= 40 else f"{text[:37]}..."


def job_size(job: Job) -> str:
    # An inference server's engine and front end are in `job.ranks` too, but are not counted. They
    # have no rank number, and their note gives their role.
    ranks = sum(row.rank is not None or not row.note for row in job.ranks)
    if job.world_size and job.world_size != ranks:
        return f"{ranks} of {job.world_size} ranks"
    return count(ranks, "rank") if job.world_size else count(len(job.ranks), "pid")


def job_state(job: Job) -> str:
    return job.state + ", muted" * job.muted


def step_time(job: Job) -> str:
    if job.step_seconds is None:
        return ""
    usual = job.pace.usual_step_seconds
    return f"{brief_time(job.step_seconds)} a step" + (
        f" (was {brief_time(usual)})" if usual else ""
    )


def job_lines(jobs: Sequence[Job]) -> list[Line]:
    def cells(job: Job) -> tuple[str, ...]:
        progress = ""
        if job.collectives_per_second:
            progress = f"{job.collectives_per_second:g} collectives/s"
        elif job.seconds_since_progress is not None:
            progress = f"last collective {duration(job.seconds_since_progress)} ago"
        return job.name, job.user or "?", job_size(job), job_state(job), progress, step_time(job)

    texts = zip(columns([cells(job) for job in jobs]), jobs, strict=True)
    bad = ("hung", "failed", "mismatched")
    return [Line(text, "warning" if job.state in bad else "normal") for text, job in texts]


def run_status(run: Run) -> str:
    if run.skipped:
        return f"skipped: {run.skipped}"
    tallies = [f"{n} {name}" for name, n in msgspec.structs.asdict(run.outcomes).items() if n]
    if run.running:
        progress = f"{run.outcomes.total}/{run.planned}" if run.planned else str(run.outcomes.total)
        return ", ".join((f"running {progress}", *tallies))
    return f"{', '.join(tallies)} in {run.seconds:.1f} s"


def run_lines(runs: Sequence[Run]) -> list[Line]:
    def tone(run: Run) -> Tone:
        return "faint" if run.skipped else "critical" if run.outcomes.failures else "normal"

    texts = columns([(run.workload, run.device, run_status(run)) for run in runs])
    return [Line(text, tone(run), wrap=True) for text, run in zip(texts, runs, strict=True)]


def run_detail(run: Run) -> list[Line]:
    lines = run_lines([run])
    if run.failure_rate is not None:
        lines.append(Line(f"failures: {run.failure_rate.text}, at 95% confidence", indent=2))
    for group in run.failures:
        lines += [
            Line(
                f"{group.outcome}, {group.rate.text}: {group.signature}",
                "strong",
                indent=2,
                wrap=True,
            ),
            Line(f"stacks: gpuwatch incidents {group.incident}", indent=4),
            Line(f"replay: {group.replay}", indent=4),
        ]
    for facts in (run.counters, run.versions):
        if facts:
            lines.append(Line(", ".join(f"{k} {v}" for k, v in facts.items()), "faint", indent=2))
    return lines + [Line(warning, "warning", indent=2, wrap=True) for warning in run.warnings]


def source_lines(sources: Sequence[Source]) -> list[Line]:
    lines = []
    for source in sources:
        noted = source.name == "recorder" and source.detail
        if noted or (source.state != "ok" and (source.remedy or source.name in ("gpus", "jobs"))):
            tone: Tone = "unknown" if source.blind else "faint"
            detail = source.detail or source.state
            text = f"{detail[0].upper()}{detail[1:]}. {source.remedy or ''}"
            lines.append(Line(text.strip(), tone, wrap=True))
    return lines

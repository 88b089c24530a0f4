"""Processes that are on a GPU or in a job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuwatch.model.report import Job
from gpuwatch.model.text import spans
from gpuwatch.present.machine import without_folders
from gpuwatch.tui.backend.processes import Usage
from gpuwatch.tui.draw.gauges import amount, reading
from gpuwatch.tui.draw.table import Column
from gpuwatch.tui.draw.text import Span, faint
from gpuwatch.tui.scene import Scene

_ENDED = ("exited", "SIG", "signal", "gone")


class Process(NamedTuple):
    pid: int
    command: str | None  # None if it is in another PID namespace
    user: str | None
    usage: Usage
    gpus: tuple[int, ...] = ()
    gpu_bytes: int | None = None
    within: str = ""  # its pod, container or Slurm job
    job: Job | None = None
    rank: int | None = None
    state: str = ""
    culprit: bool = False
    gpu_percent: int | None = None

    @property
    def words(self) -> str:
        """The text, in lower case, that a search of the processes is matched against."""
        parts = (
            *(str(self.pid), self.user, self.command, self.within, self.state),
            *(self.job and self.job.name, self.rank is not None and f"rank:{self.rank}"),
            *(f"gpu:{index}" for index in self.gpus),
        )
        return " ".join(part for part in parts if part).lower() + " "


def list_processes(scene: Scene, usage: Mapping[int, Usage]) -> list[Process]:
    found = {}
    for uses in scene.on_gpus.values():
        first = uses[0][1]
        sizes = [process.memory_bytes for _, process in uses if process.memory_bytes is not None]
        shares = [p.utilization_percent for _, p in uses if p.utilization_percent is not None]
        within = (first.slurm_job and f"slurm:{first.slurm_job}", first.pod or first.container)
        found[first.pid] = Process(
            first.pid,
            first.command,
            first.user,
            Usage(first.cpu_percent, first.rss_bytes),
            tuple(gpu.index for gpu, _ in uses),
            sum(sizes) if sizes else None,
            " ".join(filter(None, within)),
            gpu_percent=max(shares) if shares else None,
        )
    here = None, scene.report.host
    culprits = {c.pid for incident in scene.open for c in incident.culprits if c.host in here}
    for job in scene.jobs:
        for row in job.ranks:
            if (pid := row.pid) is not None and not row.state.startswith(_ENDED):
                unlisted = Process(pid, job.command, job.user, usage.get(pid, Usage(None, None)))
                process = found.get(pid, unlisted)
                found[pid] = process._replace(
                    job=job, rank=row.rank, state=row.state, within=process.within or row.pod or ""
                )
    return [process._replace(culprit=pid in culprits) for pid, process in found.items()]


def _pid(process: Process) -> Span:
    return Span(f"> {process.pid}", "critical") if process.culprit else Span(str(process.pid))


def _command(process: Process) -> Span:
    if process.command is None:
        return faint("(not visible from here)")
    return Span(without_folders(process.command))


def _gpu_memory(process: Process) -> Span:
    return Span(amount(process.gpu_bytes)) if process.gpus else faint("-")


def _known(value: float | None) -> float:
    return -1 if value is None else value


def process_columns(processes: Sequence[Process] = ()) -> list[Column[Process]]:
    """The columns of the table of processes.

    Columns of amounts sort with the largest first. A column that can be sorted is at least one cell
    wider than its title, to leave room for the arrow that marks the sort.
    """
    contained = any(process.within for process in processes)
    measured = any(process.gpu_percent is not None for process in processes)
    busy: Column[Process] = Column(
        "GPU%",
        lambda p: reading(p.gpu_percent, "%") if p.gpus else faint("-"),
        5,
        right=True,
    )
    return [
        Column("pid", _pid, 9, right=True, order=lambda p: p.pid),
        Column("user", lambda p: p.user or "?", 6, 12, order=lambda p: p.user or ""),
        Column("GPU", lambda p: spans(p.gpus) or faint("-"), 4, 9, True, order=lambda p: p.gpus),
        Column("GPU mem", _gpu_memory, 8, right=True, order=lambda p: -_known(p.gpu_bytes)),
        *[busy] * measured,
        Column(
            "CPU",
            lambda p: reading(p.usage.cpu_percent, "%"),
            5,
            right=True,
            order=lambda p: -_known(p.usage.cpu_percent),
        ),
        Column(
            "RSS",
            lambda p: amount(p.usage.rss_bytes),
            6,
            right=True,
            order=lambda p: -_known(p.usage.rss_bytes),
        ),
        Column(
            "rank",
            lambda p: "" if p.rank is None else str(p.rank),
            5,
            right=True,
            order=lambda p: (p.job is None, p.job.id if p.job else "", _known(p.rank)),
        ),
        Column("state", lambda p: p.state, 7, 10, spare=1),
        *[Column("within", lambda p: faint(p.within), 14, 28, spare=2)] * contained,
        Column("command", _command, 20, 400, order=lambda p: _command(p).text),
    ]

"""What fills the GPUs of one job, from its own tensors to what is free."""

from gpuwatch.model.incidents import RankRow
from gpuwatch.model.memory import TorchMemory
from gpuwatch.model.report import Job
from gpuwatch.model.text import count, who
from gpuwatch.tui.draw.gauges import Part, amount, legend, sparkline, stacked_bar
from gpuwatch.tui.draw.text import Row, Span, faint, fit, heading, joined
from gpuwatch.tui.scene import Scene

_PARTS = (
    Part("tensors", "█", "memory"),
    Part("cached", "▒", "memory"),
    Part("outside torch", "▓", "high"),
    Part("others", "■", "faint"),
    Part("free", "·", "rule"),
)
_LABEL, _FRAMING = 18, 4  # the width of a bar's label, and the number of rows that are not bars


def _amounts(scene: Scene, row: RankRow, memory: TorchMemory) -> list[int | None]:
    """The bytes in each of `_PARTS`, in order. Without NVML, only torch's two are known."""
    cached = memory.reserved_bytes - memory.allocated_bytes
    for gpu, process in scene.on_gpus.get(row.pid, ()):
        own, used, total = process.memory_bytes, gpu.memory_used_bytes, gpu.memory_total_bytes
        if gpu.index == memory.gpu and own is not None and used is not None and total:
            rest = own - memory.reserved_bytes, used - own, total - used
            return [memory.allocated_bytes, cached, *(max(0, each) for each in rest)]
    return [memory.allocated_bytes, cached, None, None, None]


def memory_rows(scene: Scene, job: Job, width: int, height: int) -> list[Row]:
    """A bar for each rank's memory on each GPU, the one with the most in tensors first.

    The figures in the heading and the legend are those of the first bar.
    """
    held = [(row, memory) for row in job.ranks for memory in row.memory]
    held.sort(key=lambda each: -each[1].allocated_bytes)
    if not held or height <= _FRAMING:
        return []
    fullest = held[0][1]
    notes = (
        faint(f"peak {amount(fullest.peak_allocated_bytes)}"),
        Span(f"retried {count(fullest.retries, 'time')}" * bool(fullest.retries), "high"),
        Span(f"ran out {count(fullest.failures, 'time')}" * bool(fullest.failures), "bad"),
    )
    rows = [Row(), heading("GPU memory", width, joined(notes))]
    for row, memory in held[: height - _FRAMING]:
        amounts = [each or 0 for each in _amounts(scene, row, memory)]
        amounts[-1] = amounts[-1] or max(0, (memory.total_bytes or 0) - sum(amounts))
        gpu = f"cuda:{memory.device}" if memory.gpu is None else f"GPU {memory.gpu}"
        label = fit([Span(gpu), faint(f" {who([(row.rank, row.pid)])}")], _LABEL)
        rows.append(Row([*label, *stacked_bar(_PARTS, amounts, width - _LABEL)]))
    figures = ["" if each is None else amount(each) for each in _amounts(scene, *held[0])]
    rows.append(Row(fit(legend(_PARTS, figures), width)))
    series = scene.history.values("allocated", job.id)
    past = sparkline(series, width - _LABEL, "memory", max(filter(None, series), default=1.0))
    return [*rows, Row([*fit([faint("tensors over time")], _LABEL), past])]

"""The GPU panel."""

from collections import Counter
from collections.abc import Callable, Sequence

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.history import busy_share, memory_share
from gpuwatch.model.text import count, spans, who
from gpuwatch.tui.draw.gauges import amount, bar, chart, reading, sparkline
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Row, Span, beside, faint, fit, heading, joined
from gpuwatch.tui.scene import Scene

_NEARLY_FULL = 0.95
_CELL = 37  # the width of one GPU in the grid


def gpu_heading(scene: Scene, width: int) -> Row:
    names = Counter(gpu.name or "unknown" for gpu in scene.report.gpus)
    return heading("GPUs", width, joined(faint(f"{n} x {name}") for name, n in names.items()))


def host_row(scene: Scene, width: int) -> list[Row]:
    report, bars = scene.report, max(6, (width - 28) // 9)
    used, total, cpu = (
        report.host_memory_used_bytes,
        report.host_memory_total_bytes,
        report.host_cpu_percent,
    )
    if used is None or not total:
        return []
    spans = [faint("host  memory "), *bar(used / total, bars, "memory")]
    spans += [Span(f" {amount(used)}"), faint(f"/{total / 2**30:.0f}G  CPU ")]
    spans += [*bar(cpu and cpu / 100, bars, "busy"), Span(f" {reading(cpu, '%')}")]
    if up := [port for port in report.ports if port.up]:
        rates = _rates(sum(port.bytes_per_second or 0 for port in up))
        spans += [faint(f"  {count(len(up), 'port')} up "), Span(f"{rates}/s")]
    return [Row(fit(spans, width))]


def _rates(*rates: int | None) -> str:
    """The sum of rates in bytes a second, such as those sent and received; "?" if any is None."""
    return "?" if None in rates else amount(sum(filter(None, rates)))


def _trouble(scene: Scene, gpu: Gpu) -> str:
    blamed = (
        incident.kind.replace("_", " ")
        for incident in scene.open
        if incident.scope == "node" and any(g.identity == gpu.identity for g in incident.gpus)
    )
    words = (
        gpu.error,
        *blamed,
        gpu.ecc_uncorrected and f"{gpu.ecc_uncorrected} ECC",
        *(gpu.throttle_reasons or ()),
    )
    return ", ".join(dict.fromkeys(word for word in words if word))


def _users(scene: Scene, gpu: Gpu) -> list[Span]:
    trouble = _trouble(scene, gpu)
    parts = [Span(trouble and f"! {trouble}", "warning")]
    if gpu.processes is None:
        return joined([*parts, None if gpu.error else Span("?", "unknown")])
    others = len(gpu.processes)
    for job in scene.jobs:
        if members := [(p.rank, p.pid) for p in gpu.processes if p.job == job.id]:
            others -= len(members)
            ranks = [rank for rank, _ in members if rank is not None]
            text = f"{job.name} r{spans(ranks)}" if ranks else f"{job.name} {who(members)}"
            stuck = job.state in ("hung", "mismatched")
            parts.append(Span(f"{job.state}: {text}", "bad") if stuck else Span(text))
    if others:
        parts.append(faint(f"{others} process{'es' * (others > 1)}"))
    if gpu.mig_instances:
        parts.append(faint(count(len(gpu.mig_instances), "MIG instance")))
    return joined(parts) or [faint("idle" if not gpu.utilization_percent else "")]


def _memory_bar(gpu: Gpu, width: int) -> list[Span]:
    share = memory_share(gpu)
    return bar(share, width, "high" if (share or 0) >= _NEARLY_FULL else "memory")


def _busy(gpu: Gpu, width: int) -> list[Span]:
    percent = reading(gpu.utilization_percent, "%")
    return [*bar(busy_share(gpu), width, "busy"), Span(f"{percent:>5}")]


def _traffic_columns(gpus: Sequence[Gpu]) -> list[Column[Gpu]]:
    """The columns of activity and link traffic for which at least one GPU has a reading."""
    cells: dict[str, Callable[[Gpu], str]] = {
        "SMs": lambda gpu: reading(gpu.sm_activity_percent, "%"),
        "tensor": lambda gpu: reading(gpu.tensor_activity_percent, "%"),
        "mem busy": lambda gpu: reading(gpu.memory_utilization_percent, "%"),
        "PCIe/s": lambda gpu: _rates(gpu.pcie_rx_bytes_per_second, gpu.pcie_tx_bytes_per_second),
        "NVLink/s": lambda g: _rates(g.nvlink_rx_bytes_per_second, g.nvlink_tx_bytes_per_second),
    }
    return [
        Column(title, cell, max(4, len(title)), right=True, spare=3)
        for title, cell in cells.items()
        if any(cell(gpu) != "?" for gpu in gpus)
    ]


def gpu_table(scene: Scene, width: int, only: Sequence[Gpu] = ()) -> list[Row]:
    gpus, history = only or scene.report.gpus, scene.history
    bars, trend = max(6, (width - 28) // 9), max(5, (width - 32) // 8)
    wide, past = width >= 150, "history" if trend > 6 else "past"

    def memory(gpu: Gpu) -> list[Span]:
        total = "?" if not gpu.memory_total_bytes else f"{gpu.memory_total_bytes / 2**30:.0f}G"
        used = Span(f"{amount(gpu.memory_used_bytes):>7}")
        return [*_memory_bar(gpu, bars), used, faint(f"/{total}")]

    def power(gpu: Gpu) -> list[Span]:
        limit = [faint(f"/{reading(gpu.power_limit_watts, 'W')}")] * wide
        return [Span(reading(gpu.power_watts, "W")), *limit]

    columns: list[Column[Gpu]] = [
        Column("#", lambda gpu: Span(str(gpu.index), "strong"), len(str(gpus[-1].index)), 0, True),
        Column("memory", memory, bars + 11, bars + 12),
        Column(
            past, lambda g: sparkline(history.values("memory", g.index), trend, "memory"), trend
        ),
        Column("utilisation", lambda gpu: _busy(gpu, bars), bars + 5),
        Column(
            past, lambda gpu: sparkline(history.values("busy", gpu.index), trend, "busy"), trend
        ),
        Column("temp", lambda g: reading(g.temperature_celsius, "°C"), 4, 5, True, spare=1),
        Column("power", power, 10 if wide else 5, 11, right=True, spare=2),
        *[Column("clock", lambda g: reading(g.sm_clock_mhz, " MHz"), 8, right=True)] * wide,
        *_traffic_columns(gpus) * (width >= 110),
        Column("used by", lambda gpu: _users(scene, gpu), 17, 80),
    ]
    table = Table(columns, gpus, width)
    return [table.header(), *table.rows(lambda gpu: ("gpu", gpu.index))]


def gpu_grid(scene: Scene, width: int) -> list[Row]:
    """A compact view with several GPUs to a line, for when there is no room for the table."""

    def cell(gpu: Gpu) -> list[Span]:
        trouble = _trouble(scene, gpu)
        index = Span(f"{gpu.index:<2}", "strong")
        if gpu.error:
            return fit([index, Span(f"! {trouble}", "warning")], _CELL)
        memory = [*_memory_bar(gpu, 6), Span(f"{amount(gpu.memory_used_bytes):>6} ")]
        rest = [
            sparkline(scene.history.values("busy", gpu.index), 4, "busy"),
            faint(f"{reading(gpu.temperature_celsius, '°C'):>5}"),
        ]
        rest = [Span(f"! {trouble}", "warning")] if trouble else rest
        return fit([index, *memory, *_busy(gpu, 6), Span(" "), *rest], _CELL)

    gpus, across = scene.report.gpus, max(1, (width + 3) // (_CELL + 3))
    down = -(-len(gpus) // across)
    return [
        Row(
            [span for gpu in gpus[line::down] for span in (Span(" │ ", "rule"), *cell(gpu))][1:],
            ("gpu", gpus[line].index),
        )
        for line in range(down)
    ]


def gpu_charts(scene: Scene, width: int, height: int) -> list[Row]:
    half = (width - 3) // 2

    def one(quantity: str, title: str) -> list[Row]:
        series = scene.history.values(quantity)
        now = reading(None if series[-1] is None else 100 * series[-1], "%")
        note = [faint(f"{now}, the mean of all GPUs")]
        return [heading(title, half, note), *chart(series, half, height - 1, quantity)]

    return beside(one("memory", "Memory"), half, one("busy", "Utilisation"))

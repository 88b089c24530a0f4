"""Stress runs."""

from collections.abc import Collection, Mapping, Sequence

from gpuwatch.model.runs import Run
from gpuwatch.model.text import count, duration
from gpuwatch.present.machine import run_status
from gpuwatch.tui.draw.gauges import bar
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Row, Span, faint, heading, joined, keyed, wrapped

_OUTCOMES = ("passed", "failed", "crashed", "hung", "wrong")


def run_state(run: Run | None, *, queued: bool = False) -> Span:
    if run is None:
        return Span("… queued", "info") if queued else faint("- not run")
    if run.running:
        return Span("● running", "info")
    if run.skipped:
        return faint("- skipped")
    return Span("✗ failed", "critical") if run.outcomes.failures else Span("✓ passed", "good")


def round_summary(runs: Collection[Run]) -> list[Span]:
    failed = [run.workload for run in runs if run.outcomes.failures]
    running = [run.workload for run in runs if run.running]
    passed = [r for r in runs if r.outcomes.total and not r.outcomes.failures and not r.running]
    skipped = [run.skipped for run in runs if run.skipped]
    parts = (
        Span(f"✗ {', '.join(failed)} failed" if failed else "", "critical"),
        Span(f"running {', '.join(running)}" if running else "", "info"),
        Span(f"✓ {count(len(passed), 'workload')} passed" if passed else "", "good"),
        faint(f"{len(skipped)} skipped: {skipped[0]}" if skipped else ""),
    )
    return joined(parts) or [faint("no workload has run")]


def round_rows(runs: Sequence[Run], width: int) -> list[Row]:
    columns: list[Column[Run]] = [
        Column("", lambda run: run.workload, 10, 24),
        Column("", run_state, 9),
        Column("", lambda run: faint(run.device), 3, 20),
        Column("", lambda run: faint(run.skipped or run_status(run)), 20, 200),
    ]
    return Table(columns, runs, width).rows(lambda run: ("run", run.workload))


def tally_table(
    about: Mapping[str, str], runs: Mapping[str, Run], queued: Collection[str], width: int
) -> Table[str]:
    """A table of each workload's outcomes. `about` maps a workload's name to its description."""

    def tally(outcome: str) -> Column[str]:
        def cell(name: str) -> Span:
            if name not in runs or runs[name].skipped:
                return Span("")
            number = getattr(runs[name].outcomes, outcome)
            tone = "faint" if not number else "good" if outcome == "passed" else "critical"
            return Span(str(number), tone)

        return Column(outcome, cell, len(outcome), 8, right=True)

    def speed(name: str) -> str:
        run = runs.get(name)
        return f"{run.outcomes.total / run.seconds:.2f}" if run and run.seconds else ""

    def failing(name: str) -> str:
        rate = runs[name].failure_rate if name in runs else None
        return f"{rate.value:.1%}" if rate else ""

    def done(name: str) -> list[Span]:
        if (run := runs.get(name)) is None or run.skipped or not run.planned:
            return []
        total = run.outcomes.total
        return [*bar(total / run.planned, 14, "busy"), faint(f" {total}/{run.planned}")]

    columns: list[Column[str]] = [
        Column("workload", lambda name: Span(name, "strong"), 15, 24),
        Column("state", lambda name: run_state(runs.get(name), queued=name in queued), 9),
        Column("device", lambda name: runs[name].device if name in runs else "", 6, 20, spare=1),
        Column("trials", done, 24, spare=2),
        *map(tally, _OUTCOMES),
        Column("failing", failing, 7, right=True),
        Column("trials/s", speed, 8, right=True),
        Column("", lambda name: faint(about[name]), 40, 100, spare=3),
    ]
    return Table(columns, list(about), width)


def run_rows(name: str, description: str, run: Run | None, width: int) -> list[Row]:
    """One run in full. The rows of each failure have the id of its incident as their key."""
    rows = [heading(name, width), *wrapped(description, width, "faint")]
    if run is None:
        return rows
    if run.skipped:
        return rows + wrapped(f"Skipped: {run.skipped}", width, "high")
    of = f" of {run.planned}" if run.planned else ""
    facts = [f"{run.outcomes.total}{of} trials on {run.device} in {duration(run.seconds)}"]
    facts += ["the buggy form"] * run.provoked
    rows += wrapped(", ".join(facts), width)
    if run.failure_rate is not None:
        rows += wrapped(f"Failures: {run.failure_rate.text}, at 95% confidence", width)
    for group in run.failures:
        label = Span(f"✗ {group.outcome} x{group.count}  ", "critical")
        summary = wrapped(group.summary, width, "strong", label=label, most=2)
        replay = wrapped(group.replay, width, label=faint("  replay: "))
        rows += keyed(summary + replay, group.incident)
    for warning in run.warnings:
        rows += wrapped(warning, width, "high", label=Span("! ", "high"))
    if known := {**run.counters, **run.versions}:
        rows += wrapped(", ".join(f"{key} {value}" for key, value in known.items()), width, "faint")
    return rows

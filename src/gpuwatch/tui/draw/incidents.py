"""Incidents in a list, and one incident's evidence."""

from collections.abc import Sequence
from datetime import datetime

from gpuwatch.model.incidents import Incident
from gpuwatch.present.incidents import facts, stderr_tail, trend_lines
from gpuwatch.present.machine import gpu_lines
from gpuwatch.tui.draw.alerts import ago, state_of
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Row, Span, faint, heading, rows_of, wrapped


def _where(incident: Incident) -> str:
    return str(next((culprit.frame for culprit in incident.culprits if culprit.frame), ""))


def words_of(incident: Incident) -> str:
    """The text, in lower case, that a search of the incidents is matched against."""
    parts = (
        *(incident.id, incident.kind, incident.severity, incident.scope, incident.summary),
        *(incident.user, incident.signal, incident.signature, _where(incident)),
        incident.opened_at.astimezone().date().isoformat(),
    )
    return " ".join(filter(None, parts)).lower()


def incident_table(
    incidents: Sequence[Incident], now: datetime, width: int, *, brief: bool = False
) -> Table[Incident]:
    def opened(incident: Incident) -> Span:
        return faint(f"{incident.opened_at.astimezone():%m-%d %H:%M}")

    def summary(incident: Incident) -> list[Span]:
        repeats = [Span(f"x{incident.count} ", "high")] * (incident.count > 1)
        return [*repeats, Span(incident.summary)]

    def age(incident: Incident) -> Span:
        return faint(ago(incident.opened_at, now))

    columns: list[Column[Incident]] = [
        Column("state", state_of, 8),
        Column("age", age, 5, 8, right=True) if brief else Column("opened", opened, 11),
        Column("id", lambda incident: faint(incident.id), 8, spare=4),
        Column("kind", lambda incident: incident.kind, 19, spare=2),
        Column("user", lambda incident: incident.user or "", 8, spare=3),
        Column("summary", summary, min(88, width - 24), 300),
        Column("where", lambda incident: faint(_where(incident)), 28, 60, spare=1),
    ]
    return Table(columns, incidents, width)


def evidence_rows(incident: Incident, width: int) -> list[Row]:
    """The rows of an incident's evidence.

    The row that names another incident as the likely cause has that incident's id in its key, so
    that the user can open it.
    """
    known = facts(incident)
    margin = max(map(len, known)) + 2
    rows = [Row(heading("Evidence", width).spans, ("evidence",))]
    for name, value in known.items():
        key = ("incident", incident.likely_cause) if name == "likely cause" else None
        lines = wrapped(value, width, "key" if key else "normal", label=faint(name.ljust(margin)))
        rows += [Row(line.spans, key) for line in lines]
    if incident.before:
        rows += [Row(), heading("Before it", width), *rows_of(trend_lines(incident.before), width)]
    if incident.gpus:
        rows += [
            Row(),
            heading("GPUs at the time", width),
            *rows_of(gpu_lines(incident.gpus), width),
        ]
    if lines_of_stderr := stderr_tail(incident):
        rows += [Row(), heading("stderr", width)]
        rows += [row for text in lines_of_stderr for row in wrapped(text, width, "faint", most=6)]
    return rows

"""An incident in brief: what is wrong, where, and what to do."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime

from msgspec.structs import replace

from gpuwatch.model.incidents import Incident, RankRow
from gpuwatch.model.kinds import Kind
from gpuwatch.model.stacks import Frame, user_frame
from gpuwatch.model.text import duration, who
from gpuwatch.present.incidents import (
    Alike,
    alike_ranks,
    has_several_homes,
    operation,
    place,
    standing,
)
from gpuwatch.tui.draw.source import Reader, source_rows
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Row, Span, badge, beside, boxed, faint, joined, wrapped

TEXT_TONES = {"critical": "bad", "warning": "high", "info": "info"}
_PLACES = 2


def state_of(incident: Incident) -> Span:
    if not incident.counts:
        return faint(standing(incident).replace("acknowledged", "acked"))
    return Span(incident.severity.upper(), incident.severity)


def ago(when: datetime, now: datetime) -> str:
    seconds = (now - when).total_seconds()
    return f"{seconds / 86400:.0f} days" if seconds >= 2 * 86400 else duration(seconds)


def title(incident: Incident, now: datetime) -> list[Span]:
    waited, left = incident.waited_seconds or incident.lasted_seconds, incident.timeout_in_seconds
    lasting = incident.resolved_at is None and not incident.event
    mark = badge(standing(incident).upper(), incident.severity if incident.counts else "ok")
    parts = (
        Span(incident.kind.replace("_", " "), "strong"),
        Span(f"for {duration(waited)}" if lasting and waited else ""),
        Span("" if lasting and waited else f"{ago(incident.opened_at, now)} ago"),
        Span(f"collective times out in {duration(left)}" if lasting and left else ""),
        Span(f"{incident.count} times" if incident.count > 1 else ""),
        faint(incident.user or ""),
    )
    return [mark, Span(" "), *joined(parts), Span(" ")]


def own_line(incident: Incident) -> tuple[Frame, int | None] | None:
    """The Python frame that the user should look at, and the pid of its process.

    For a crash in native code, this is the Python frame that called that code.
    """
    for culprit in incident.culprits:
        if culprit.frame and culprit.frame.is_python:
            return culprit.frame, culprit.pid
    for stack in incident.stacks:
        for thread in stack.threads:
            if thread.faulted and (frame := user_frame(thread.frames)):
                return frame, stack.pid
    return None


def with_last_line(rows: Sequence[RankRow], incident: Incident | None) -> list[RankRow]:
    """The rows, with a rank that died placed at the line where it died.

    Its row would otherwise give the line of its last collective.
    """
    own = own_line(incident) if incident and incident.event else None
    return [
        replace(row, frame=own[0]) if own and row.pid == own[1] and row.done else row
        for row in rows
    ]


def _places(incident: Incident) -> list[str]:
    by_frame = defaultdict(list)
    for culprit in incident.culprits:
        by_frame[culprit.frame].append((culprit.rank, culprit.pid))
    places = []
    for frame, members in by_frame.items():
        rank, pid = members[0]
        process = f" (pid {pid})" if len(members) == 1 and None not in (rank, pid) else ""
        places.append(f"{who(members)}{process}" + (f" at {frame}" if frame else ""))
    if len(places) > _PLACES:
        places[_PLACES - 1 :] = [f"{places[_PLACES - 1]}, and {len(places) - _PLACES} more"]
    if (own := own_line(incident)) and own[0] not in by_frame:
        places.append(f"called from {own[0]}")
    if not places and incident.scope == "node":
        places = [f"GPU {gpu.index} ({gpu.identity})" for gpu in incident.gpus[:_PLACES]]
    return places


def answers(incident: Incident, width: int, most: int = 40) -> list[Row]:
    """The "What", "Where" and "Do" paragraphs of an incident, each in `most` lines or fewer."""
    tone = "strong" if incident.resolved_at else incident.severity
    rows = wrapped(incident.summary, width, tone, label=faint("What   "), most=most)
    for index, where in enumerate(_places(incident)):
        label = faint(" " * 7 if index else "Where  ")
        rows += wrapped(where, width, "strong", label=label, most=min(most, 2))
    return rows + wrapped(incident.advice, width, label=faint("Do     "), most=most)


def _sizes_differ(incident: Incident) -> bool:
    calls = {(row.op, row.size) for row in incident.ranks}
    return incident.kind is Kind.COLLECTIVE_MISMATCH and len(calls) > len({op for op, _ in calls})


def rank_rows(incident: Incident, width: int, most: int | None = None) -> list[Row]:
    groups = alike_ranks(with_last_line(incident.ranks, incident), incident.culprits)

    def column(text: Callable[[Alike], str], limit: int, spare: int = 0) -> list[Column[Alike]]:
        def cell(group: Alike) -> Span:
            return Span(text(group), "strong" if group.marked else "normal")

        needed = min(limit, max((len(text(group)) for group in groups), default=0))
        return [Column("", cell, needed, 200, spare=spare)] if needed else []

    def varies(value: Callable[[RankRow], object]) -> bool:
        return len({value(row) for row in incident.ranks} - {None}) > 1

    columns = [
        *column(lambda group: f"{'>' if group.marked else ' '} {group.names}", 22),
        *column(lambda group: group.host or "", 28, spare=1) * has_several_homes(incident.ranks),
        *column(lambda group: group.row.state, 36, 1 if varies(lambda row: row.state) else 3),
        *column(lambda group: operation(group.row), 28),
        *column(lambda group: group.row.size or "", 24) * _sizes_differ(incident),
        *column(lambda g: f"group {g.row.group or '?'}", 12, 2) * varies(lambda row: row.group),
        *column(lambda group: place(group.row), 18),
    ]
    rows = Table(columns, groups, width, gap=2).rows()
    if most is not None and len(rows) > most:
        rows[most - 1 :] = [Row([faint(f"  and {len(rows) - most + 1} more")])]
    return rows


def alert_box(
    incident: Incident, now: datetime, width: int, ranks: int, read: Reader | None = None
) -> list[Row]:
    """An incident in a box, with up to `ranks` lines about its ranks.

    Given `read`, the source around the line to blame is shown beside the text.
    """
    own = own_line(incident)
    excerpt = read(*own) if read and own else None
    source = []
    if own and excerpt and excerpt.lines:
        source = source_rows(excerpt, own[0].line, incident.opened_at, 0)
    room = (width - 4) * 3 // 5 if source else width - 4
    rows = answers(incident, room, most=3)
    if ranks and incident.ranks:
        rows += [Row()] * (ranks > 3) + rank_rows(incident, room, ranks)
    tone = TEXT_TONES[incident.severity] if incident.counts else "rule"
    foot = [Span(" enter", "key"), faint(" stacks and evidence ")]
    return boxed(
        title(incident, now), beside(rows, room, source) if source else rows, width, tone, foot
    )

"""An incident, in brief and in full."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.model.incidents import BlockedOn, Incident, RankRow, Trend
from gpuwatch.model.kinds import Kind
from gpuwatch.model.text import duration, size, who
from gpuwatch.present.blame import Marked, is_marked
from gpuwatch.present.lines import Line, columns
from gpuwatch.present.machine import gpu_lines
from gpuwatch.present.stacks import frame_lines, stack_lines

_NO_MEMORY = dict.fromkeys(("allocated_bytes", "reserved_bytes", "peak_allocated_bytes", "memory"))
_BRIEF_ROWS, _BRIEF_FRAMES, _STDERR_LINES = 8, 14, 30


class Alike(NamedTuple):
    """Ranks in the same state, at the same call and line, which are shown as one row."""

    names: str
    row: RankRow
    marked: bool
    host: str | None  # the pod or host of these ranks; None unless they all share one


def alike_ranks(rows: Sequence[RankRow], culprits: Marked = ()) -> list[Alike]:
    """Groups the ranks whose rows differ only in identity, memory and whom they wait for.

    Culprits are grouped apart from the other ranks, and come first.
    """
    found: dict[tuple[bool, RankRow], list[RankRow]] = defaultdict(list)
    for row in rows:
        position = replace(
            row, rank=None, pid=None, host=None, pod=None, waits_for=(), **_NO_MEMORY
        )
        found[is_marked(row, culprits), position].append(row)
    groups = [
        Alike(
            who((member.rank, member.pid) for member in members),
            row,
            marked,
            _home(members[0]) if len(set(map(_home, members))) == 1 else None,
        )
        for (marked, row), members in found.items()
    ]
    return sorted(groups, key=lambda group: not group.marked)


def _home(row: RankRow) -> str | None:
    return row.pod or row.host


def has_several_homes(rows: Sequence[RankRow]) -> bool:
    return len(set(map(_home, rows)) - {None}) > 1


def rank_lines(rows: Sequence[RankRow], culprits: Marked = (), *, sizes: bool = True) -> list[Line]:
    """A table of the ranks, in which alike ranks share a line. Culprits are first, and marked."""
    groups = alike_ranks(rows, culprits)
    several_groups = len({row.group for row in rows} - {None}) > 1
    several_hosts = has_several_homes(rows)
    table = [
        (
            ">" * marked,
            names,
            f"on {host}" if several_hosts and host else "",
            row.state,
            operation(row),
            (sizes and row.size) or "",
            f"group {row.group}" if several_groups and row.group else "",
            place(row),
        )
        for names, row, marked, host in groups
    ]
    texts = zip(columns(table), groups, strict=True)
    return [Line(text, "strong" if group.marked else "normal", indent=2) for text, group in texts]


def place(row: RankRow) -> str:
    return f"{row.frame or ''}" + (f" ({row.note})" if row.note else "")


def operation(row: RankRow) -> str:
    text = f"{row.op} #{row.seq}" if row.seq else row.op or ""
    return f"after {text}" if row.done and text else text


def standing(incident: Incident) -> str:
    """The incident's state in one word. "resolved" means that it passed by itself."""
    if incident.resolved_at is None:
        return "acknowledged" if incident.acknowledged_at else incident.severity
    if incident.ending in ("killed", "failed", "ended", "acknowledged"):
        return incident.ending
    if incident.ending == "expired" and incident.scope == "job":
        return "expired"  # "resolved" would suggest that a crash had been fixed
    return "acknowledged" if incident.acknowledged_at and not incident.ending else "resolved"


def trend_lines(trends: Sequence[Trend]) -> list[Line]:
    def cells(trend: Trend) -> tuple[str, ...]:
        known = [value for value in trend.values if value is not None] or [0.0]
        top = max(*known, 100 * (trend.unit == "%")) or 1
        marks = (" " if v is None else "▁▂▃▄▅▆▇█"[max(0, round(7 * v / top))] for v in trend.values)
        span = f"{min(known):.3g} to {max(known):.3g}{trend.unit} in {duration(trend.seconds)}"
        return trend.name, "".join(marks), span

    return [Line(text) for text in columns([cells(trend) for trend in trends])]


def headline(incident: Incident) -> Line:
    if not incident.counts:
        going_on = "  (it goes on)" * (incident.resolved_at is None)
        return Line(f"{standing(incident).upper()}  {incident.summary}{going_on}", "ok", wrap=True)
    seconds = incident.waited_seconds or incident.lasted_seconds or 0
    waited = f"  (for {duration(seconds)})" if seconds >= 1 else ""
    repeats = f"  ({incident.count} times)" if incident.count > 1 else ""
    text = f"{incident.severity.upper()}  {incident.summary}{waited}{repeats}"
    return Line(text, incident.severity, wrap=True)


def _body(incident: Incident, limit: int | None) -> list[Line]:
    sizes = limit is None or incident.kind is Kind.COLLECTIVE_MISMATCH
    lines = rank_lines(incident.ranks, incident.culprits, sizes=sizes)
    if limit is not None and len(lines) > limit:
        lines = [*lines[:limit], Line("...", "faint", indent=2)]
    if not incident.ranks:
        frames = dict.fromkeys(culprit.frame for culprit in incident.culprits if culprit.frame)
        lines += [Line(f"> {frame}", "strong", indent=2) for frame in frames]
    chain = [(">", row.who, row.does, str(row.frame or "")) for row in incident.chain]
    lines += [Line(text, "strong", indent=2) for text in columns(chain)]
    return [*lines, Line(incident.advice, indent=2, wrap=True)]


def brief(incident: Incident, *, frames: bool = False) -> list[Line]:
    """An incident in a few lines. `frames` adds the innermost frames of the faulting thread."""
    lines = [headline(incident), *_body(incident, _BRIEF_ROWS)]
    threads = [thread for stack in incident.stacks for thread in stack.threads if thread.faulted]
    if frames and threads:
        lines += frame_lines(threads[0].frames, 4, _BRIEF_FRAMES)
    return lines


def _blocked_on(blocked: BlockedOn) -> str:
    return ", ".join(filter(None, (blocked.kind.replace("_", " "), blocked.target, blocked.holder)))


def facts(incident: Incident) -> dict[str, str]:
    """The evidence that is known, by name."""
    left, growth = incident.timeout_in_seconds, incident.growth_bytes_per_second
    full, first = incident.runs_out_in_seconds, incident.first_failed_rank
    blocked = [culprit.blocked_on for culprit in incident.culprits if culprit.blocked_on]
    named = {
        "incident": f"{incident.id}, {incident.kind}, {incident.severity}, {incident.scope} scope",
        "opened": f"{incident.opened_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "resolved": incident.resolved_at
        and f"{incident.resolved_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "likely cause": incident.likely_cause and f"incident {incident.likely_cause}",
        "user": incident.user,
        "command": incident.command,
        "directory": incident.directory,
        "culprit": ", ".join(
            f"pid {c.pid}{f' on {c.host}' if c.host else ''}{f' in pod {c.pod}' if c.pod else ''}"
            for c in incident.culprits[:8]
            if c.pid
        ),
        "blocked on": "; ".join(dict.fromkeys(map(_blocked_on, blocked[:8]))),
        "first to fail": first is not None and f"rank {first}",
        "test": incident.test,
        "evidence": incident.evidence,
        "timeout": left is not None
        and not incident.resolved_at
        and f"the collective's, in {duration(left)}",
        "growth": growth and f"{size(growth * 60)} a minute",
        "runs out in": full is not None and not incident.resolved_at and duration(full),
        "signal": incident.signal,
        "fault address": incident.fault_address,
        "kernel": incident.kernel,
        "exit status": incident.exit_status,
        "signature": incident.signature,
        "kernel log": incident.kernel_log,
        "libraries": ", ".join(f"{name} ({v})" for name, v in sorted(incident.libraries.items())),
    }
    return {name: str(value) for name, value in named.items() if value}


def stderr_tail(incident: Incident) -> list[str]:
    """The last lines of stderr as a terminal would show them: a progress bar in its last state."""
    last = incident.stderr.rstrip().split("\n")[-_STDERR_LINES:] if incident.stderr else []
    return [text.rstrip("\r").rpartition("\r")[2] for text in last]


def detail(incident: Incident) -> list[Line]:
    table = columns(list(facts(incident).items()))
    lines = [headline(incident), *_body(incident, None), Line()]
    lines += [*(Line(text, wrap=True) for text in table), Line()]
    if incident.before:
        lines += [Line("Before it", "info"), *trend_lines(incident.before), Line()]
    if incident.gpus:
        lines += [*gpu_lines(incident.gpus), Line()]
    lines += stack_lines(incident.stacks, incident.culprits)
    if incident.stderr:
        lines.append(Line("stderr", "info"))
        lines += [Line(text, "faint", indent=2) for text in stderr_tail(incident)]
    return lines

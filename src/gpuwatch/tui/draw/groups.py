"""The ranks of a job on many hosts. Ranks that are doing the same thing share a line."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.model.incidents import Culprit, RankRow
from gpuwatch.model.report import Job
from gpuwatch.model.text import count, who
from gpuwatch.present.blame import is_marked
from gpuwatch.present.incidents import operation
from gpuwatch.tui.draw.jobs import is_moving
from gpuwatch.tui.draw.table import Column, Table
from gpuwatch.tui.draw.text import Span, faint


class Group(NamedTuple):
    marked: bool
    does: str
    members: list[RankRow]


def groups_of(job: Job, culprits: Sequence[Culprit]) -> list[Group]:
    """Groups the job's ranks by what they are doing.

    The culprits come first, then the smallest groups, as the odd ones out say the most.
    """
    alike, moving = defaultdict(list), is_moving(job)
    for row in job.ranks:
        # Hosts are read at different moments, so the calls of ranks that move can't be compared.
        passing = moving and row.state == "running"
        does = row.state if passing else f"{row.state} {operation(row)}".strip()
        alike[is_marked(row, culprits[:8]), does, None if passing else row.frame].append(row)
    groups = (Group(marked, does, members) for (marked, does, _), members in alike.items())
    return sorted(groups, key=lambda group: (not group.marked, len(group.members)))


def group_table(groups: Sequence[Group], width: int) -> Table[Group]:
    def names(group: Group) -> Span:
        text = who((row.rank, row.pid) for row in group.members)
        text = text if len(text) < 16 else count(len(group.members), "rank")
        return Span(f"> {text}", "critical") if group.marked else Span(f"  {text}")

    def homes(group: Group) -> Span:
        own, noun = (
            {row.pod or row.host for row in group.members},
            "pod" if group.members[0].pod else "host",
        )
        return Span(own.pop() or "?") if len(own) == 1 else faint(count(len(own), noun))

    def site(group: Group) -> Span:
        frames = {row.frame for row in group.members}
        return Span(
            str(frames.pop() or "") if len(frames) == 1 else "",
            "strong" if group.marked else "normal",
        )

    columns: list[Column[Group]] = [
        Column("ranks", names, max((len(names(each).text) for each in groups[:50]), default=5)),
        Column("where", homes, 8, 36),
        Column("doing", lambda group: group.does, 12, 44, whole=True),
        Column("line", site, 20, 90),
    ]
    return Table(columns, groups, width)

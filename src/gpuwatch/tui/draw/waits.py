"""Who waits for whom, as boxes and arrows. Ranks in the same position share a box."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuwatch.model.incidents import Incident, RankRow
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Job
from gpuwatch.model.text import who
from gpuwatch.present.incidents import operation
from gpuwatch.tui.draw.jobs import is_moving
from gpuwatch.tui.draw.text import Row, Span, beside, boxed, faint, length

Members = frozenset[RankRow]
_WAITS = " ─waits for─▶ "
_MUTUAL = " ◀─each waits─▶ "
_DIFFERS = " ◀─differs─▶ "


class _Box(NamedTuple):
    title: Span
    text: Span
    tone: str = "rule"

    def rows(self, most: int) -> list[Row]:
        width = min(most, max(length([self.title]), length([self.text])) + 4)
        return boxed([self.title], [Row([self.text])], width, self.tone)


def _box(members: Collection[RankRow], culprits: Collection[int | None], text: str) -> _Box:
    names = who((row.rank, row.pid) for row in members)
    if all(row.pid in culprits for row in members):
        return _Box(Span(f" > {names} ", "critical"), Span(text, "strong"), "bad")
    return _Box(Span(f" {names} ", "strong"), Span(text))


def _position(row: RankRow, groups: bool) -> str:
    call = operation(row) + (f", group {row.group}" if groups and row.group else "")
    if not row.op or row.done:
        return f"{row.state} {call}".strip()
    return f"in {call}" if row.state == "waiting" else f"{row.state} in {call}"


def _describe(members: Members, groups: bool = False) -> str:
    positions = {_position(row, groups) for row in members}
    return positions.pop() if len(positions) == 1 else f"in {len(positions)} different places"


def _chain(boxes: Sequence[_Box], arrow: str, width: int) -> list[Row]:
    """Joins the boxes with arrows from left to right, and continues below when a line is full."""
    link = [Row(), Row([faint(arrow)]), Row()]
    most = width - len(arrow)
    done: list[Row] = []
    line = boxes[0].rows(most)
    for box in boxes[1:]:
        piece = beside(link, len(arrow), box.rows(most), gap=0)
        if (used := length(line[0].spans)) + length(piece[0].spans) > width:
            done, line = done + line, piece
        else:
            line = beside(line, used, piece, gap=0)
    return done + line


def _awaited(rows: Sequence[RankRow]) -> dict[RankRow, Members]:
    by_rank = {row.rank: row for row in rows}
    return {row: frozenset(by_rank[n] for n in row.waits_for if n in by_rank) for row in rows}


def _paths(rows: Sequence[RankRow], culprits: Collection[int | None], width: int) -> list[Row]:
    awaited, groups = _awaited(rows), len({row.group for row in rows} - {None}) > 1
    targets = set(awaited.values())
    alike = defaultdict(list)
    for row in rows:
        awaited_in = frozenset(target for target in targets if row in target)
        alike[_position(row, groups), awaited[row], awaited_in, row.pid in culprits].append(row)
    leads_to = {frozenset(members): awaited[members[0]] for members in alike.values()}
    # Paths start at ranks that nobody waits for. What is left after those is in a cycle.
    starts = sorted((node for node in leads_to if leads_to[node]), key=targets.__contains__)
    cycles: list[Row] = []
    others: list[Row] = []
    drawn = set()
    for node in starts:
        if node in drawn:
            continue
        path: list[Members] = []
        while node and node not in drawn and node in leads_to:
            path.append(node)
            drawn.add(node)
            node = leads_to[node]
        boxes = [_box(members, culprits, _describe(members, groups)) for members in path]
        if node == path[0] and len(path) == 2:
            cycles += _chain(boxes, _MUTUAL, width)
        elif node in path:
            cycles += _chain([*boxes, _box(node, culprits, "again: a cycle")], _WAITS, width)
        else:
            boxes += [_box(node, culprits, _describe(node, groups))] if node else []
            others += _chain(boxes, _WAITS, width)
    return cycles + others


def _camps(incident: Incident, culprits: Collection[int | None]) -> list[_Box]:
    """For a mismatch, a box for each set of ranks that made the same call at the disputed point."""
    blamed = [row for row in incident.ranks if row.pid in culprits] or incident.ranks
    ((call_in_question, _),) = Counter((row.group, row.seq) for row in blamed).most_common(1)
    involved = [row for row in incident.ranks if (row.group, row.seq) == call_in_question]
    camps = defaultdict(list)
    rows = involved if len(involved) > 1 else incident.ranks
    for row in sorted(rows, key=lambda row: row.pid in culprits):
        camps[operation(row) or row.state, row.size].append(row)
    sized = len({call for call, _ in camps}) < len(camps)
    return [
        _box(members, culprits, f"{call}, {size}" if sized and size else call)
        for (call, size), members in camps.items()
    ]


def wait_picture(
    job: Job, incident: Incident | None, culprits: Collection[int | None], width: int
) -> list[Row]:
    if incident and incident.kind is Kind.COLLECTIVE_MISMATCH and incident.ranks:
        return _chain(_camps(incident, culprits), _DIFFERS, width)
    if incident and incident.kind is Kind.STRAGGLER:
        late = [row for row in job.ranks if row.pid in culprits]
        text = f"waiting {incident.lost_share or 0:.0%} of the time"
        rest = _box([row for row in job.ranks if row not in late], culprits, text)
        anyone = _Box(Span(" any rank ", "strong"), Span("a different one each step"))
        return _chain(
            [rest, _box(late, culprits, "late in each step") if late else anyone], _WAITS, width
        )
    if job.state == "idle":
        return [Row([faint("Nobody is held up: the job waits for requests.")])]
    if is_moving(job):
        return [Row([faint("Nobody is held up: the job is moving.")])]
    if paths := _paths(job.ranks, culprits, width):
        return paths
    if not (waiting := frozenset(row for row in job.ranks if row.state == "waiting")):
        return [Row([faint("No rank is waiting.")])]
    elsewhere = (job.world_size or 0) > len(job.ranks)
    text = "a rank on another host" if elsewhere else "no rank that can be named"
    unknown = _Box(Span(" ? ", "unknown"), Span(text))
    return _chain([_box(waiting, culprits, _describe(waiting)), unknown], _WAITS, width)

"""Each rank's recent collectives, a letter for each call, lined up to show where they diverge."""

import string
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuwatch.model.report import Job, Trail
from gpuwatch.model.text import who
from gpuwatch.tui.draw.jobs import is_moving
from gpuwatch.tui.draw.text import Row, Span, faint, fit, length, wrapped

_NAME_WIDTH = 24
_CELL = 3
_USUAL_LETTERS = {"all_gather": "G", "all_to_all": "T", "barrier": "W", "reduce_scatter": "S"}


def _letters(trails: Sequence[Trail]) -> dict[str, str]:
    """Chooses a letter for each operation, such as G for all_gather.

    It goes by the operation's name alone, so that a letter keeps its meaning between redraws.
    """
    letters: dict[str, str] = {}
    for op in sorted({_op(call) for trail in trails for call in trail.calls if call}):
        choices = _USUAL_LETTERS.get(op, "") + op.upper().replace("_", "") + string.ascii_uppercase
        letters[op] = next((c for c in choices if c not in letters.values()), "*")
    return letters


def _op(call: str) -> str:
    return call.partition(" ")[0]


def _call(trail: Trail, seq: int) -> str | None:
    index = seq - trail.first_seq
    return trail.calls[index] if 0 <= index < len(trail.calls) else None


def _reached(trail: Trail) -> int:
    return trail.first_seq + len(trail.calls) - 1


def _votes(trails: Sequence[Trail], seq: int) -> Counter[str]:
    votes: Counter[str] = Counter()
    for trail in trails:
        if call := _call(trail, seq):
            votes[call] += len(trail.pids)
    return votes


def parting(trails: Sequence[Trail], *, moving: bool) -> int | None:
    """The sequence number at which the ranks diverge, or None if they do not.

    That is the first call on which they disagree. Failing that, and unless the job is moving, it is
    the first call that some of them have not made.
    """
    least, most = min(map(_reached, trails)), max(map(_reached, trails))
    numbers = range(trails[0].first_seq, most + 1)
    differing = next((seq for seq in numbers if len(_votes(trails, seq)) > 1), None)
    return differing or (least + 1 if least < most and not moving else None)


def _cell(
    trail: Trail, seq: int, votes: Counter[str], letters: dict[str, str], moving: bool
) -> Span:
    if (call := _call(trail, seq)) is None:
        return faint(" · " if seq > _reached(trail) and not moving else " ? ")
    letter = letters[_op(call)]
    if any(other != call and number >= votes[call] for other, number in votes.items()):
        return Span(f"!{letter}!", "badge-critical")
    return Span(f"[{letter}]", "warning") if seq in trail.pending else Span(f" {letter} ", "busy")


def _group_rows(
    job: Job,
    trails: Sequence[Trail],
    culprits: Collection[int | None],
    letters: dict[str, str],
    width: int,
) -> list[Row]:
    ranks = {row.pid: row.rank for row in job.ranks}

    def name(trail: Trail) -> Span:
        text = who((ranks.get(pid), pid) for pid in trail.pids)
        blamed = all(pid in culprits for pid in trail.pids)
        return Span(f"> {text}", "critical") if blamed else Span(f"  {text}")

    names = [name(trail) for trail in trails]
    group = faint(f"  group {trails[0].group}")
    margin = min(_NAME_WIDTH, max(length([span]) for span in (*names, group))) + 1
    last = max(map(_reached, trails))
    first = max(trails[0].first_seq, last + 1 - max(1, (width - margin) // _CELL))
    votes = {seq: _votes(trails, seq) for seq in range(first, last + 1)}
    split = parting(trails, moving=is_moving(job))
    at = last if split is None else min(max(split, first), last)
    mark = faint(f"#{last} ▾") if split is None else Span(f"they part at #{split} ▼", "warning")
    start, end = faint(f" #{first}"), (at - first) * _CELL + 2
    if len(mark.text) > end:  # no room to the left of the arrow
        ruler = [Span(" " * (end - 1)), mark._replace(text=f"{mark.text[-1]} {mark.text[:-2]}")]
    else:
        lead = [start] if len(start.text) + len(mark.text) < end else []
        ruler = [*fit(lead, end - len(mark.text)), mark]
    rows = [Row([*fit([group], margin), *ruler])]
    for label, trail in sorted(
        zip(names, trails, strict=True), key=lambda p: p[0].tone == "normal"
    ):
        cells = (_cell(trail, seq, votes[seq], letters, is_moving(job)) for seq in votes)
        rows.append(Row([*fit([label], margin - 1), Span(" "), *cells]))
    return rows


def _apart(trail: Trail, culprits: Collection[int | None], each: bool) -> list[Trail]:
    """Splits a trail into one for each line that is to be drawn.

    The culprits never share a line with other ranks. With `each`, every rank has its own line.
    """
    lines = defaultdict(list)
    for pid in trail.pids:
        lines[pid if each else pid in culprits].append(pid)
    return [replace(trail, pids=tuple(pids)) for pids in lines.values()]


def collective_strip(
    job: Job, culprits: Collection[int | None], width: int, height: int
) -> list[Row]:
    if not job.recent:
        return [Row([faint("None has been read from its Flight Recorder.")])]
    groups = {trail.group for trail in job.recent}
    each = sum(len(trail.pids) for trail in job.recent) + len(groups) + 1 <= height
    order = {row.pid: index for index, row in enumerate(job.ranks)}
    by_group = defaultdict(list)
    for trail in job.recent:
        for line in _apart(trail, culprits, each):
            by_group[trail.group].append(line)
    letters, rows = _letters(job.recent), []
    for trails in by_group.values():
        trails.sort(key=lambda trail: order.get(trail.pids[0], 0))
        rows += _group_rows(job, trails, culprits, letters, width)
    drawn = "".join(span.text for row in rows for span in row.spans[1:])
    signs = {"[": "[] pending", "!": "! differs", "·": "· not called", "?": "? not read"}
    legend = [f"{letter} {op}" for op, letter in letters.items()]
    legend += [meaning for sign, meaning in signs.items() if sign in drawn]
    text = "  ".join(entry.replace(" ", "\N{NO-BREAK SPACE}") for entry in legend)
    return rows + wrapped(text, width, "faint", label=Span("  "))

"""Spans and rows of text. A span's tone, such as "faint" or "critical", names its style.

The text is never parsed as markup, and it is made safe to print wherever it is measured.
"""

import functools
import itertools
import textwrap
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

from gpuwatch.model.text import one_line
from gpuwatch.present.lines import Line

TONES = (
    *("normal", "strong", "faint", "rule", "heading", "ok", "info", "warning", "critical"),
    *("unknown", "good", "high", "bad", "key", "chosen", "cursor", "band"),
    *("memory", "busy", "memory-past", "busy-past"),
    *("badge-ok", "badge-info", "badge-warning", "badge-critical", "badge-unknown"),
)
_LONGEST_PARAGRAPH = 4000


class Span(NamedTuple):
    text: str
    tone: str = "normal"
    action: str | None = None  # the Textual action that a click runs


Spans = Sequence[Span]


class Row(NamedTuple):
    spans: Spans = ()
    # The cursor stops only at rows that have a key. Adjacent rows with the same key are one item.
    key: Hashable = None


def faint(text: str) -> Span:
    return Span(text, "faint")


def badge(text: str, tone: str) -> Span:
    return Span(f" {text} ", f"badge-{tone}")


@functools.lru_cache(4096)
def _cells(text: str) -> int:
    return cell_len(one_line(text))


def length(spans: Spans) -> int:
    return sum([_cells(span.text) for span in spans])


def fit(spans: Spans, width: int, *, right: bool = False) -> list[Span]:
    """Pads the spans, or cuts them with an ellipsis, to exactly `width` cells."""
    if (spare := width - length(spans)) >= 0:
        padding = [Span(" " * spare)] if spare else []
        return [*padding, *spans] if right else [*spans, *padding]
    result, room = [], width
    for span in spans:
        if room > 0:
            if cell_len(text := one_line(span.text)) >= room:
                text = set_cell_size(text, room - 1) + "…"
            result.append(span._replace(text=text))
            room -= cell_len(text)
    return result


def cut(spans: Spans, width: int) -> Spans:
    """Cuts the spans with an ellipsis if they are wider than `width` cells."""
    return spans if length(spans) <= width else fit(spans, width)


def action_at(spans: Spans, x: int) -> str | None:
    for span in spans:
        if (x := x - length([span])) < 0:
            return span.action
    return None


def joined(parts: Iterable[Span | None], separator: str = " · ") -> list[Span]:
    kept = [part for part in parts if part and part.text]
    return [span for part in kept for span in (Span(separator, "rule"), part)][1:]


def wrapped(
    text: str, width: int, tone: str = "normal", *, label: Span | None = None, most: int = 40
) -> list[Row]:
    """Wraps text into at most `most` rows, with `label` first and later rows indented to match."""
    lead = [label] if label else []
    room = max(width - length(lead), 8)
    text = one_line(text[:_LONGEST_PARAGRAPH])
    lines = [text] if len(text) <= room else textwrap.wrap(text, room, break_on_hyphens=False)
    if not text.isascii():  # textwrap counts characters, and some take two cells
        lines = [piece for line in lines for piece in chop_cells(line, room)]
    if len(lines) > most:
        lines[most - 1 :] = [" ".join(lines[most - 1 :])]
    leads = itertools.chain([lead], itertools.repeat([Span(" " * length(lead))]))
    return [Row([*next(leads), *cut([Span(line, tone)], room)]) for line in lines]


def rows_of(lines: Iterable[Line], width: int) -> list[Row]:
    """Turns lines that `present` made for the command line into rows."""
    rows = []
    for line in lines:
        if line.wrap:
            indent = Span(" " * line.indent)
            rows += wrapped(line.text[line.indent :], width, line.tone, label=indent)
        else:
            rows.append(Row([Span(line.text, line.tone)]))
    return rows


def keyed(rows: Iterable[Row], key: Hashable) -> list[Row]:
    return [Row(row.spans, key) for row in rows]


def heading(title: str, width: int, note: Spans = ()) -> Row:
    spans = [Span(title, "heading"), *([Span("  "), *note] if note else ())]
    return Row(fit([*spans, Span(" " + "─" * max(0, width - length(spans) - 1), "rule")], width))


def boxed(title: Spans, rows: Sequence[Row], width: int, tone: str, foot: Spans = ()) -> list[Row]:
    def edge(text: str) -> Span:
        return Span(text, tone)

    top = cut(title, width - 4)
    foot = foot if length(foot) <= width - 4 else ()
    return [
        Row([edge("╭─"), *top, edge("─" * (width - 3 - length(top)) + "╮")]),
        *(Row([edge("│ "), *fit(row.spans, width - 4), edge(" │")], row.key) for row in rows),
        Row([edge("╰" + "─" * (width - 3 - length(foot))), *foot, edge("─╯")]),
    ]


def beside(left: Sequence[Row], width: int, right: Sequence[Row], gap: int = 3) -> list[Row]:
    """Puts two blocks side by side, the left one `width` cells wide. Rows keep the left's keys."""
    return [
        Row([*fit(a.spans, width), Span(" " * gap), *b.spans], a.key)
        for a, b in itertools.zip_longest(left, right, fillvalue=Row())
    ]

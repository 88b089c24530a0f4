"""Source lines around a frame."""

import math
import textwrap
from collections.abc import Callable, Sequence
from datetime import datetime

from gpuwatch.model.stacks import Frame
from gpuwatch.tui.backend.source import Excerpt
from gpuwatch.tui.draw.text import Row, Span, faint

# Takes a frame and the pid of its process, and returns the source around the frame's line, or None
# while that is still being read.
Reader = Callable[[Frame, int | None], Excerpt | None]


def _same_definition(lines: Sequence[tuple[int, str]], line: int) -> list[tuple[int, str]]:
    """The lines that are in the same definition as `line`.

    Two blank lines in a row are taken to be the boundary between definitions.
    """
    blank = {number for number, text in lines if not text.strip()} - {line}
    gaps = [number for number in blank if number + 1 in blank]
    first = max((gap + 2 for gap in gaps if gap < line), default=0)
    stop = min((gap for gap in gaps if gap > line), default=math.inf)
    return [(number, text) for number, text in lines if first <= number < stop]


def source_rows(
    excerpt: Excerpt | None, line: int | None, when: datetime, indent: int
) -> list[Row]:
    margin = Span(" " * indent)
    if excerpt is None:
        return []
    if excerpt.problem:
        return [Row([margin, faint(f"no source: {excerpt.problem}")])]
    lines = _same_definition(excerpt.lines, line or 0)
    texts = textwrap.dedent("\n".join(text.expandtabs() for _, text in lines)).split("\n")
    digits = len(str(lines[-1][0]))
    rows = [
        Row(
            [
                margin,
                Span(f"> {number:>{digits}}", "key") if here else faint(f"  {number:>{digits}}"),
                Span(" │ ", "rule"),
                Span(text, "strong" if here else "faint"),
            ]
        )
        for (number, _), text in zip(lines, texts, strict=True)
        for here in [number == line]
    ]
    if excerpt.changed_since(when):
        rows.append(Row([margin, Span("The file has changed since.", "high")]))
    return rows

"""A line of output. Its text is made safe here, so no job can draw on the user's terminal."""

import itertools
from collections.abc import Sequence
from typing import Literal

from gpuwatch.model.text import one_line

Tone = Literal["critical", "warning", "info", "ok", "unknown", "strong", "faint", "normal"]


class Line:
    def __init__(
        self,
        text: str = "",
        tone: Tone = "normal",
        *,
        indent: int = 0,
        wrap: bool = False,
        cut: bool = False,
    ) -> None:
        """On a terminal, a long line is broken at words with `wrap`, or shortened with `cut`."""
        self.text = " " * indent + one_line(text)
        self.tone, self.indent, self.wrap, self.cut = tone, indent, wrap, cut


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the cells, leaving out any column that is empty throughout."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return [
        "  ".join(
            cell.ljust(width) for cell, width in zip(row, widths, strict=False) if width
        ).rstrip()
        for row in rows
    ]

"""Joins the lines that a terminal, a pager or a mail program has wrapped."""

import itertools
import re
from collections.abc import Sequence

_TERMINALS = range(72, 241)  # the widths that a terminal may have
_MARGINS = (72, 76, 78, 80, 100, 120, 132)  # the usual widths of programs that wrap at words
_LONGEST_WORD = 70
# The column at which a piece of a log was wrapped is worked out from this many of its first bytes.
_JUDGED = 1 << 16
_DIGITS = re.compile(r"\d+")
# The end of a rule, a table's row or a progress bar. These fill the terminal's width without having
# been wrapped.
_WHOLE = re.compile(r"(?:[-=_*#+─━]{3}|[|│╮╯]|/s\]|%\])$")
_BEGINS = re.compile(r'\[rank\d|Traceback \(| *File "|={5}')


class Unwrapper:
    """Joins lines that a terminal or a program has wrapped.

    The width is judged from the first block with a long line.
    """

    def __init__(self) -> None:
        self._width: int | None = None  # 0 if the log is not wrapped
        self._at_words = False

    def joined(self, block: bytes) -> bytes:
        """The block with its wrapped lines joined.

        Empty lines take the place of those that are joined, so that line numbers stay true.
        """
        if self._width is None:
            self._measure(block[:_JUDGED].decode(errors="replace").split("\n"))
        if not self._width:
            return block
        lines = block.decode(errors="replace").split("\n")
        whole, start = list(lines), 0
        for number, (line, after) in enumerate(itertools.pairwise(lines), 1):
            if self._goes_on(line, after):
                whole[start], whole[number] = whole[start] + " " * self._at_words + after, ""
            else:
                start = number
        return "\n".join(whole).encode()

    def _measure(self, lines: Sequence[str]) -> None:
        widest = max(map(len, lines))
        if widest < _TERMINALS.start:
            self._width = 0 if len(lines) > _TERMINALS.stop else None
            return
        self._width = widest
        cut = self._breaks(lines) if widest in _TERMINALS else 0
        margin = next((each for each in _MARGINS if widest <= each <= widest + 3), 0)
        self._width, self._at_words = margin, True
        broken = self._breaks(lines) if margin else 0
        if cut >= (1 if widest == 80 else 3) and 3 * cut > 2 * broken:
            self._width, self._at_words = widest, False
        elif broken < max(3, len(lines) / 5):
            self._width = 0

    def _breaks(self, lines: Sequence[str]) -> int:
        return sum(itertools.starmap(self._goes_on, itertools.pairwise(lines)))

    def _goes_on(self, line: str, after: str) -> bool:
        room = (self._width or 0) - len(line)
        if room > _LONGEST_WORD * self._at_words or line[:3] == after[:3]:
            return False
        full = (
            room <= len(after.partition(" ")[0]) and after[:1] != " "
            if self._at_words
            else not room
        )
        if not full or not after or not line or _WHOLE.search(line) or _BEGINS.match(after):
            return False
        # Lines that a loop prints can all be of full width without being wrapped. They begin alike,
        # so lines that begin alike are not joined.
        return _DIGITS.sub("", after[:16])[:6] != _DIGITS.sub("", line[:16])[:6]

"""Tables that give up their least useful columns as the terminal narrows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gpuwatch.tui.draw.text import Row, Span, Spans, fit, length

T = TypeVar("T")
_MEASURED = 70  # only this many rows are measured to choose the widths of the columns


@dataclass
class Column(Generic[T]):
    title: str
    cell: Callable[[T], str | Span | Spans]
    width: int  # the least width
    most: int = 0  # the width that it may grow to, if its cells need it
    right: bool = False
    # When room is short, the column with the highest `spare` is left out first; 0 always keeps it.
    spare: int = 0
    order: Callable[[T], Any] | None = None
    action: str | None = None  # the Textual action that a click on the title runs
    # Whether to leave out other columns rather than cut this one's cells. It is for cells that end
    # in a number, which would mislead if it were cut.
    whole: bool = False

    def spans(self, item: T) -> Spans:
        cell = self.cell(item)
        return [Span(cell)] if isinstance(cell, str) else [cell] if isinstance(cell, Span) else cell


class Table(Generic[T]):
    def __init__(
        self, columns: Sequence[Column[T]], items: Sequence[T], width: int, gap: int = 0
    ) -> None:
        self._items = items
        self._gap = gap or (2 if width >= 100 else 1)
        kept = [replace(c, width=max(c.width, self._natural(c))) if c.whole else c for c in columns]
        while (
            kept
            and self._room(kept, width) < 0
            and (worst := max(kept, key=lambda c: c.spare)).spare
        ):
            kept.remove(worst)
        self.columns = kept
        self._widths = [column.width for column in kept]
        wanted = {i: self._natural(c) for i, c in enumerate(kept) if c.most > c.width}
        room = self._room(kept, width)
        # The columns that need the least extra room get it first. The others share the rest.
        queue = sorted(wanted, key=lambda index: wanted[index] - self._widths[index])
        for served, index in enumerate(queue):
            extra = max(0, min(wanted[index] - self._widths[index], room // (len(queue) - served)))
            self._widths[index] += extra
            room -= extra

    def _room(self, columns: Sequence[Column[T]], width: int) -> int:
        return width + self._gap - sum(column.width + self._gap for column in columns)

    def _natural(self, column: Column[T]) -> int:
        longest = max((length(column.spans(item)) for item in self._items[:_MEASURED]), default=0)
        return min(column.most, max(longest, len(column.title)))

    def _line(self, cell: Callable[[Column[T]], Spans]) -> list[Span]:
        spans: list[Span] = []
        for column, width in zip(self.columns, self._widths, strict=True):
            spans += [*fit(cell(column), width, right=column.right), Span(" " * self._gap)]
        return spans[:-1]

    def header(self) -> Row:
        return Row(self._line(lambda column: [Span(column.title, "faint", column.action)]))

    def line(self, index: int) -> list[Span]:
        return self._line(lambda column: column.spans(self._items[index]))

    def rows(self, key: Callable[[T], Hashable] = lambda _: None) -> list[Row]:
        return [Row(self.line(index), key(item)) for index, item in enumerate(self._items)]

"""A scrolling list of rows with a cursor. Only the rows that are in view are drawn."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from gpuwatch.tui.draw.text import Row, Span, Spans, action_at, cut
from gpuwatch.tui.widgets.clicks import run_clicked
from gpuwatch.tui.widgets.palette import Palette

MARGINS = 2  # the cursor's column, and the scroll bar's
# An arrow key jumps to an item up to this many lines out of view. If the next item is further away,
# the key scrolls by a line instead.
_REACH = 3


class Sheet(ScrollView, can_focus=True):
    ALLOW_SELECT = False
    ALLOW_MAXIMIZE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "step(-1)", show=False),
        Binding("down", "step(1)", show=False),
        Binding("pageup", "leaf(-1)", show=False),
        Binding("pagedown", "leaf(1)", show=False),
        Binding("home", "edge(-1)", show=False),
        Binding("end", "edge(1)", show=False),
    ]

    class Moved(Message):
        """The user has put the cursor on another item."""

    @dataclass
    class Clicked(Message):
        """The item under the cursor was clicked, which is as good as Enter."""

        sheet: "Sheet"

    def __init__(self, palette: Palette, id: str, *, follows_top: bool = False) -> None:
        """With `follows_top`, the cursor keeps to the first item until the user moves it."""
        super().__init__(id=id)
        self._palette = palette
        self._starts_at_top = self._follows_top = follows_top
        self._header: Sequence[Row] = ()
        self._keys: Sequence[Hashable] = ()
        self._spans: Callable[[int], Spans] = lambda _: ()
        self._cursor: int | None = None
        self._drawn: dict[int, object] = {}
        self._base, self._room = Style(), 0
        self._unrevealed = False

    @property
    def selected(self) -> Hashable:
        return None if self._cursor is None else self._keys[self._cursor]

    @property
    def _view(self) -> range:
        top = round(self.scroll_y)
        return range(top, top + max(1, self.size.height - len(self._header)))

    def show(self, rows: Sequence[Row], header: Sequence[Row] = ()) -> None:
        self.show_lazily([row.key for row in rows], lambda index: rows[index].spans, header)

    def show_lazily(
        self, keys: Sequence[Hashable], spans: Callable[[int], Spans], header: Sequence[Row] = ()
    ) -> None:
        """Shows a row for each of `keys`, and calls `spans` only for the rows that are drawn.

        The cursor stays on its item. If the view is scrolled, that item also keeps its place on the
        screen.
        """
        before, key, view = self._cursor, self.selected, self._view
        self._keys, self._spans, self._header = keys, functools.lru_cache(256)(spans), header
        kept = key is not None and not self._follows_top and key in keys
        if kept:
            self._cursor = keys.index(key)
        else:
            self._cursor = self._nearest(0 if self._follows_top else before or 0)
        self.virtual_size = Size(0, len(header) + len(keys))
        if kept and before in view and self._cursor != before and self._cursor is not None:
            if view.start:
                self._scroll(view.start + self._cursor - (before or 0))
            self._reveal()
        self._refresh_changes()

    def _refresh_changes(self) -> None:
        changed = [y for y, drawn in self._drawn.items() if drawn != self._content(y)]
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def rewind(self) -> None:
        """Resets the cursor and scrolls to the top, before unrelated rows replace these."""
        self._cursor, self._follows_top = None, self._starts_at_top
        self._scroll(0)

    def select(self, key: Hashable, *, to_top: bool = False) -> None:
        if key in self._keys:
            self._move(self._keys.index(key))
            if to_top and self._cursor is not None:
                self._scroll(self._cursor)

    def _first(self, indexes: Iterable[int], unlike: Hashable = None) -> int | None:
        """The index of the first line of the first item that is met among `indexes`.

        An item is a run of rows with the same key. The item whose key is `unlike` is skipped.
        """
        keys = self._keys
        found = next((i for i in indexes if keys[i] is not None and keys[i] != unlike), None)
        while found and keys[found - 1] == keys[found]:
            found -= 1
        return found

    def _nearest(self, index: int) -> int | None:
        index = max(0, min(index, len(self._keys) - 1))
        below = self._first(range(index, len(self._keys)))
        return self._first(reversed(range(index))) if below is None else below

    def _scroll(self, top: int) -> None:
        self.scroll_to(y=max(0, top), animate=False, force=True)

    def _reveal(self) -> None:
        self._unrevealed = not self.size.height  # it has yet to be laid out
        if (first := self._cursor) is None or self._unrevealed:
            return
        last, view = first, self._view
        while last + 1 < len(self._keys) and self._keys[last + 1] == self._keys[first]:
            last += 1
        if first < view.start:
            self._scroll(first)
        elif last >= view.stop:
            self._scroll(min(first, last + 1 - len(view)))

    def _move(self, index: int | None) -> None:
        if index is not None:
            self._cursor, self._follows_top = index, False
            self._reveal()
            self._refresh_changes()
            self.post_message(self.Moved())

    def action_step(self, direction: int) -> None:
        """Moves to the next item if it is near. Otherwise scrolls, so that no text is skipped."""
        view, cursor = self._view, self._cursor
        if direction > 0:
            start = view.start if cursor is None else max(cursor + 1, view.start)
            near = range(start, min(len(self._keys), view.stop + _REACH))
        else:
            start = min(view.stop if cursor is None else cursor, view.stop, len(self._keys))
            near = range(start - 1, max(-1, view.start - _REACH - 1), -1)
        if (index := self._first(near, unlike=self.selected)) is None:
            self._scroll(view.start + direction)
        self._move(index)

    def action_leaf(self, direction: int) -> None:
        view = self._view
        self._scroll(view.start + direction * len(view))
        index = self._nearest((self._cursor or 0) + direction * len(view))
        self._move(index if index in self._view else None)

    def action_edge(self, direction: int) -> None:
        end = len(self._keys) if direction > 0 else 0
        self._move(self._nearest(end))
        self._scroll(end)

    async def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        index = self._index(offset.y)
        if action := action_at(self._content(offset.y)[0], offset.x - 1):
            await run_clicked(self, action)
        elif index is not None and self._keys[index] is not None:
            if self._keys[index] == self.selected:
                self.post_message(self.Clicked(self))
            self._move(self._first([index]))

    def _index(self, y: int) -> int | None:
        index = y - len(self._header) + self._view.start
        return index if y >= len(self._header) and index < len(self._keys) else None

    def _content(self, y: int) -> tuple[Spans, bool, bool]:
        """A line's spans, whether it has the cursor, and whether it is its item's only line."""
        if (index := self._index(y)) is None:
            return self._header[y].spans if y < len(self._header) else (), False, False
        key = self._keys[index]
        alone = self._keys[max(0, index - 1) : index + 2].count(key) == 1
        return self._spans(index), key is not None and key == self.selected, alone

    def render_lines(self, crop: Region) -> list[Strip]:
        self._base, self._room = self.rich_style, self.scrollable_content_region.width
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        spans, marked, alone = self._drawn[y] = self._content(y)
        base = self._base
        if marked and alone and self.has_focus:
            base = self._palette.tone("band", base)
        mark = Span("▌", "cursor" if self.has_focus else "rule") if marked else Span(" ")
        return self._palette.strip([mark, *cut(spans, self._room - 1)], base, self._room)

    def on_resize(self) -> None:
        self._drawn = {y: drawn for y, drawn in self._drawn.items() if y < self.size.height}
        if self._unrevealed:
            self._reveal()

    on_show = on_resize

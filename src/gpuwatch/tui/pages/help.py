"""The help page: every key, taken from the pages' own bindings, and what the marks mean."""

from collections.abc import Iterable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.tui.draw.text import Row, Span, beside, heading, wrapped
from gpuwatch.tui.pages.base import WIDE, Page
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.keybar import key_name

_MOVING = {
    "1-5": "Go to a tab",
    "↑↓": "Move; also PgUp, PgDn, Home, End and the wheel",
    "tab": "Go to the page's other pane",
    "click": "Select; a second click opens. Hold Shift to select text",
}
_MARKS = {
    ">": "The rank, thread or line to blame",
    "?": "Unknown, which is not the same as zero",
    "~": "About: the job moved while its ranks were read",
    "!": "Something is wrong with this GPU, or this call differs",
    "py, C": "A Python frame, a native frame",
}


class HelpPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.leave", "Back")]

    def compose(self) -> ComposeResult:
        self.main = self.sheet("keys")
        yield self.main

    def _keys(self, bindings: Iterable[Binding]) -> dict[str, str]:
        return {key_name(b, self.app): b.tooltip for b in bindings}

    def draw(self, scene: Scene) -> None:
        self.draw_without_report()

    def draw_without_report(self) -> None:
        shell = self.shell
        pages = {name.capitalize(): self._keys(keys) for name, keys in shell.keys_by_page().items()}
        here = (shell.came_from or "overview").capitalize()
        everywhere = _MOVING | self._keys(documented(type(shell)))
        sections = {here: pages.get(here, {}), "Everywhere": everywhere, "Marks": _MARKS} | pages
        wide = self.columns >= WIDE
        width = self.columns // 2 - 2 if wide else self.columns
        blocks = []
        for title, keys in sections.items():
            rows = [heading(title, width)]
            for key, text in keys.items():
                rows += wrapped(text, width, label=Span(f"{key:>7}  ", "key"))
            blocks.append([*rows, Row()])
        left, right = ([row for rows in part for row in rows] for part in (blocks[:3], blocks[3:]))
        self.main.show(beside(left, width, right) if wide else left + right)


def documented(kind: type) -> list[Binding]:
    """The key bindings that have a tooltip, of a class and of its bases within gpuwatch."""
    ours = (base for base in kind.__mro__ if base.__module__.startswith("gpuwatch"))
    bindings = (binding for base in ours for binding in vars(base).get("BINDINGS", ()))
    return [binding for binding in bindings if binding.tooltip]

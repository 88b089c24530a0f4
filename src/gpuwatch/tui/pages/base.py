"""What all pages share."""

from collections.abc import Hashable
from typing import ClassVar, cast

from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from gpuwatch.tui.draw.text import wrapped
from gpuwatch.tui.pages.shell import Shell
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.sheet import MARGINS, Sheet

WIDE, TALL = 150, 30
_CHROME = 3  # the lines taken by the status line, the tabs and the footer


class Page(Vertical):
    """The base class of the pages.

    A page is laid out from the terminal's size rather than its own, so that it is complete the
    moment it is shown.
    """

    main: Sheet

    @property
    def shell(self) -> Shell:
        return cast(Shell, self.app)

    @property
    def columns(self) -> int:
        return max(40, self.app.size.width - MARGINS)

    @property
    def lines(self) -> int:
        return self.app.size.height - _CHROME

    def sheet(self, id: str, *, follows_top: bool = False) -> Sheet:
        return Sheet(self.shell.palette, id, follows_top=follows_top)

    def draw(self, scene: Scene) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        if self.display and self.shell.scene is not None:
            self.draw(self.shell.scene)
        elif self.display:
            self.draw_without_report()

    def draw_without_report(self) -> None:
        text = self.shell.problem or "Reading the GPUs and jobs…"
        self.main.show(wrapped(text, self.columns, "faint"))

    def arrive(self, subject: Hashable) -> None:
        """Called once the page is shown and drawn. `subject` is the item to go to, if any."""
        if subject is not None:
            self.main.select(subject)

    def action_open(self) -> None:
        """Called on Enter, or on a click on the item under the cursor."""

    def on_sheet_clicked(self) -> None:
        self.action_open()


class SearchablePage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search", tooltip="Show only the rows with all of these words"),
        Binding("escape", "clear", "Clear the search", show=False),
        Binding("down,up", "leave_search", show=False),
    ]
    search: Input

    def search_box(self, hint: str) -> Input:
        self.search = Input(placeholder=hint, compact=True, select_on_focus=False)
        self.search.cursor_blink = False
        self.search.display = False
        return self.search

    def matches(self) -> list[str]:
        # A space is added after gpu:N and rank:N, so that gpu:1 does not match gpu:10.
        words = self.search.value.lower().split()
        return [f"{word} " if word.startswith(("gpu:", "rank:")) else word for word in words]

    def action_search(self) -> None:
        self.search.display = True
        self.screen.set_focus(self.search)

    def action_leave_search(self) -> None:
        self.search.display = bool(self.search.value)
        self.screen.set_focus(self.main)

    def action_clear(self) -> None:
        if not self.search.display:
            self.shell.action_leave()
            return
        with self.prevent(Input.Changed):
            self.search.value = ""
        self.action_leave_search()
        self.redraw()

    def on_input_submitted(self) -> None:
        self.action_leave_search()

    def on_input_changed(self) -> None:
        if self.search.value:
            self.main.rewind()
        self.redraw()

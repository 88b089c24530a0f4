"""What the pages with a stack viewer share: folding, copying and saving."""

from collections.abc import Sequence
from datetime import datetime
from typing import ClassVar

from textual.binding import Binding, BindingType

from gpuwatch.model.stacks import ProcessStack
from gpuwatch.model.text import count
from gpuwatch.present.blame import Marked
from gpuwatch.tui.backend.files import save_markdown
from gpuwatch.tui.draw.stacks import Folds, StackView
from gpuwatch.tui.draw.text import Row, faint, heading
from gpuwatch.tui.pages.base import Page


class ReadingPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.leave", "Back"),
        Binding("enter,space", "open", "Fold", tooltip="Open or close a thread, fold or source"),
        Binding("u", "unfold", "All", tooltip="Unfold every thread and frame, or fold them again"),
        Binding("c", "copy", "Copy", tooltip="Copy as Markdown, for a bug report"),
        Binding("w", "save", "Save", tooltip="Save as Markdown in the working directory"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._folds = Folds()

    def start_afresh(self) -> None:
        self._folds = Folds()
        self.shell.sources.forget()
        self.main.rewind()

    def document(self) -> tuple[str, str] | None:
        """What to copy or save: a file name without its suffix, and the page as Markdown."""
        raise NotImplementedError

    def stack_rows(
        self,
        stacks: Sequence[ProcessStack],
        first: Marked,
        when: datetime,
        width: int,
    ) -> list[Row]:
        threads = count(sum(len(stack.threads) for stack in stacks), "thread")
        view = StackView(self._folds, self.shell.sources.read, when, width)
        note = faint(f"{threads}, innermost frame first" if stacks else "none were taken")
        return [heading("Stacks", width, [note]), *view.rows(stacks, first)]

    def action_open(self) -> None:
        self._folds.toggle(self.main.selected)
        self.redraw()

    def action_unfold(self) -> None:
        self._folds.toggle_everything()
        self.redraw()

    def action_copy(self) -> None:
        if document := self.document():
            self.app.copy_to_clipboard(document[1])
            self.shell.tell("Copied as Markdown. If your terminal ignores that, w saves a file.")

    def action_save(self) -> None:
        if document := self.document():
            shell = self.shell
            shell.attempt(
                lambda: save_markdown(*document), lambda path: shell.tell(f"Saved {path}")
            )

"""The page that takes the stacks of a live process or job, and shows them."""

import functools
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.model.report import wall_time
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.present.markdown import stacks_markdown
from gpuwatch.tui.draw.text import Row, Span, faint, wrapped
from gpuwatch.tui.pages.reading import ReadingPage
from gpuwatch.tui.scene import Scene


class StacksPage(ReadingPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "again", "Again", tooltip="Take the stacks again"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._pid, self._subject, self._when = 0, "", wall_time()
        self._stacks: tuple[ProcessStack, ...] = ()
        self._problem: str | None = None
        self._taking: set[int] = set()

    def compose(self) -> ComposeResult:
        self.main = self.sheet("live-stacks")
        yield self.main

    def load(self, pid: int) -> None:
        self._pid, self._stacks = pid, ()
        self.start_afresh()
        self.action_again()

    def action_again(self) -> None:
        scene, feed, pid = self.shell.scene, self.shell.feed, self._pid
        if scene is None:
            return
        job = scene.job_of(pid)
        self._subject = f"pid {pid} and the rest of {job.name}" if job else f"pid {pid}"
        self._problem = None
        if pid not in self._taking:
            self._taking.add(pid)
            finish = functools.partial(self._finish, pid)
            self.shell.attempt(lambda: feed.stacks(pid, job, scene.report), finish, finish)
        self.redraw()

    def _finish(self, pid: int, result: tuple[ProcessStack, ...] | str) -> None:
        self._taking.discard(pid)
        if pid == self._pid:
            if isinstance(result, str):
                self._problem = result
            else:
                self._stacks, self._when = result, wall_time()
            self.redraw()

    def draw(self, scene: Scene) -> None:
        taken = f"  at {self._when:%H:%M:%S}" if self._stacks else ""
        state = "  taking stacks…" if self._pid in self._taking else taken
        header = [Row([Span(self._subject, "strong"), faint(state)])]
        header += wrapped(self._problem, self.columns, "warning") if self._problem else []
        pids = {stack.pid for stack in self._stacks}
        blamed = [c for incident in scene.open for c in incident.culprits if c.pid in pids]
        rows = self.stack_rows(self._stacks, blamed or {self._pid}, self._when, self.columns)
        self.main.show(rows if self._stacks else [], header)

    def document(self) -> tuple[str, str] | None:
        if not self._stacks:
            return None
        title = f"Stacks of {self._subject} at {self._when:%Y-%m-%d %H:%M:%S}"
        return f"gpuwatch-stacks-{self._pid}", stacks_markdown(title, self._stacks, self._pid)

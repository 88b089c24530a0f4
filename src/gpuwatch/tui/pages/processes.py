"""Every process that is on a GPU or in a job."""

import dataclasses
from collections.abc import Hashable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.model.report import Report
from gpuwatch.tui.backend.processes import Usage, UsageMeter
from gpuwatch.tui.draw.processes import Process, list_processes, process_columns
from gpuwatch.tui.draw.table import Table
from gpuwatch.tui.draw.text import Row, faint, heading, wrapped
from gpuwatch.tui.pages.base import SearchablePage
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.banner import Banner

_ORDERS = {column.title: column.order for column in process_columns() if column.order}
_LARGEST_FIRST = ("GPU mem", "CPU", "RSS")


class ProcessesPage(SearchablePage):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "stacks", "Stacks now", tooltip="Take the stacks of its whole job"),
        Binding("k", "signal", "Signal", tooltip="Send it a signal, after confirmation"),
        Binding("o", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("O", "reverse", "Reverse", show=False, tooltip="Reverse the order"),
        Binding("enter", "open", "Job", show=False, tooltip="Go to its job"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._sort, self._reversed = "GPU mem", False
        self._meter = UsageMeter()
        self._usage: dict[int, Usage] = {}
        self._measured: Report | None = None
        self._measuring = False
        self._shown: dict[Hashable, Process] = {}
        self._total = 0

    def compose(self) -> ComposeResult:
        self.main = self.sheet("process-list")
        self._command = Banner(self.shell.palette, "command")
        yield self.main
        yield self._command
        yield self.search_box("Filter by command, user, pid, state, gpu:N or rank:N")

    def arrive(self, subject: Hashable) -> None:
        """`subject` is a pid, or words to filter by."""
        if subject is not None:
            self.search.value = subject if isinstance(subject, str) else ""
            self.action_leave_search()
            self.redraw()
            self.main.select(subject)

    def _measure(self, scene: Scene) -> None:
        ranks = (row.pid for job in scene.jobs for row in job.ranks)
        pids = [pid for pid in ranks if pid is not None and pid not in scene.on_gpus]
        if pids and not self._measuring and scene.report is not self._measured:
            self._measuring, self._measured = True, scene.report
            self.shell.attempt(
                lambda: self._meter.read(pids, scene.report),
                self._take_usage,
                lambda _: self._take_usage({}),
            )

    def _take_usage(self, usage: dict[int, Usage]) -> None:
        self._usage, self._measuring = usage, False
        self.redraw()

    def draw(self, scene: Scene) -> None:
        self._measure(scene)
        every, words = list_processes(scene, self._usage), self.matches()
        found = [p for p in every if all(word in p.words for word in words)] if words else every
        found.sort(key=lambda process: process.pid)
        found.sort(key=_ORDERS[self._sort], reverse=self._reversed)
        self._shown, self._total = {process.pid: process for process in found}, len(every)
        arrow = "▼" if self._reversed != (self._sort in _LARGEST_FIRST) else "▲"
        columns = [
            dataclasses.replace(
                column,
                title=column.title + arrow * (column.title == self._sort),
                action=f"sort({column.title!r})" if column.order else None,
            )
            for column in process_columns(every)
        ]
        table = Table(columns, found, self.columns)
        if found:
            self.main.show_lazily(list(self._shown), table.line, [table.header()])
        else:
            text = "No process matches." if every else "No process is on a GPU or in a job."
            self.main.show([Row([faint(text)])], [table.header()])
        self.on_sheet_moved()

    def on_sheet_moved(self) -> None:
        process = self._shown.get(self.main.selected)
        rows = wrapped(process.command or "", self.columns, "faint", most=2) if process else []
        some = "" if len(self._shown) == self._total else f"{len(self._shown)} of "
        title = f"pid {process.pid}" if process else "Processes"
        note = faint(f"{some}{self._total} listed, by {self._sort}")
        self._command.show([heading(title, self.columns, [note]), *rows, Row(), Row()][:3])

    def action_sort(self, title: str | None = None) -> None:
        titles = list(_ORDERS)
        self._reversed = title == self._sort and not self._reversed
        self._sort = title or titles[(titles.index(self._sort) + 1) % len(titles)]
        self.main.rewind()
        self.redraw()

    def action_reverse(self) -> None:
        self.action_sort(self._sort)

    def _visible_pid(self) -> int | None:
        """The selected pid. If its process can't be seen from here, says so and returns None.

        In a container, the pid that the GPU driver reports may belong to a different process here.
        """
        process = self._shown.get(self.main.selected)
        if process is None or process.command is None:
            self.shell.tell("That process is not visible from here." if process else "No process.")
            return None
        return process.pid

    def action_stacks(self) -> None:
        if (pid := self._visible_pid()) is not None:
            self.shell.take_stacks(pid)

    def action_signal(self) -> None:
        if (pid := self._visible_pid()) is not None:
            self.shell.offer_signal(pid)

    def action_open(self) -> None:
        if (process := self._shown.get(self.main.selected)) and process.job:
            self.shell.visit("jobs", process.job.id)
        elif process:
            self.shell.tell("It is in no job that you can see. Press s for its stacks.")

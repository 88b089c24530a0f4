"""The first screen."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.tui.draw.overview import OverviewLayout
from gpuwatch.tui.pages.base import Page
from gpuwatch.tui.scene import Scene

_TABS = {"job": "jobs", "run": "stress", "process": "processes"}


class OverviewPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter", "open", "Open", tooltip="Open the alert, GPU, job or run under the cursor"
        ),
        Binding("s", "stacks", "Stacks", tooltip="The alert's stacks, or take the job's now"),
        Binding(
            "a", "acknowledge", "Acknowledge", tooltip="Acknowledge, so that it does not count"
        ),
    ]

    def compose(self) -> ComposeResult:
        self.main = self.sheet("summary", follows_top=True)
        yield self.main

    def draw(self, scene: Scene) -> None:
        shell = self.shell
        runs = list(shell.bench.latest_runs(scene.report).values())
        stale = shell.problem is not None
        layout = OverviewLayout(scene, runs, shell.sources.read, self.columns, stale=stale)
        self.main.show(layout.rows(self.lines))

    def _incident(self) -> str | None:
        """The id of the incident under the cursor, or else of the worst open incident."""
        match self.main.selected:
            case "incident", str(identifier):
                return identifier
        scene = self.shell.scene
        return scene.open[0].id if scene and scene.open else None

    def action_open(self) -> None:
        match self.main.selected:
            case "incident", str(identifier):
                self.shell.open_incident(identifier)
            case "gpu", index:
                self.shell.visit("processes", f"gpu:{index}")
            case str(kind), subject:
                self.shell.visit(_TABS[kind], subject)

    def action_stacks(self) -> None:
        scene = self.shell.scene
        match self.main.selected:
            case "process", int(pid):
                return self.shell.take_stacks(pid)
            case "job", str(identifier) if scene and (job := scene.job(identifier)) and job.ranks:
                return self.shell.take_stacks(job.ranks[0].pid)
        if (incident := self._incident()) is None:
            return self.shell.tell("Nothing is open. Move to a job to take its stacks.")
        return self.shell.open_incident(incident)

    def action_acknowledge(self) -> None:
        self.shell.acknowledge(self._incident())

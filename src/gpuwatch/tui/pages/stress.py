"""Start and stop workloads, and see how they fare."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.tui.backend.bench import Order, workloads
from gpuwatch.tui.draw.alerts import alert_box
from gpuwatch.tui.draw.gpus import gpu_heading, gpu_table
from gpuwatch.tui.draw.runs import run_rows, tally_table
from gpuwatch.tui.draw.text import Row, Span, faint
from gpuwatch.tui.pages.base import WIDE, Page
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.banner import Banner

T = TypeVar("T")
_TRIALS = (20, 100, 1000, None, 2)


def _after(current: T, choices: Sequence[T]) -> T:
    return choices[(choices.index(current) + 1) % len(choices) if current in choices else 0]


class StressPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "start", "Run", tooltip="Start the workload under the cursor"),
        Binding("R", "start_all", "Run all", tooltip="Start every workload, one after another"),
        Binding("x", "stop", "Stop", tooltip="Stop what is running"),
        Binding("enter", "open", "Failure's stack", tooltip="Open the failure's incident"),
        Binding("n", "trials", "Trials", show=False, tooltip="Change the number of trials"),
        Binding("d", "device", "Device", show=False, tooltip="Change the device"),
        Binding("b", "provoke", "Buggy form", show=False, tooltip="Run the buggy form, or not"),
    ]
    _order = Order()

    def compose(self) -> ComposeResult:
        self.main, self._detail = self.sheet("workloads"), self.sheet("run")
        self._around = Banner(self.shell.palette, "around-run")
        yield from (self.main, self._detail, self._around)

    def _about(self, scene: Scene) -> dict[str, str]:
        """Each workload's description, by name.

        A daemon may run workloads that this UI's own settings lack. Their description is empty.
        """
        own = workloads(self.shell.feed.settings)
        return own | {run.workload: "" for run in scene.report.runs if run.workload not in own}

    def draw(self, scene: Scene) -> None:
        bench, about = self.shell.bench, self._about(scene)
        runs = bench.latest_runs(scene.report)
        queued = {name for name in bench.ordered if name not in bench.runs}
        runs = {name: run for name, run in runs.items() if name not in queued}
        table = tally_table(about, runs, queued, self.columns)
        self.main.show(table.rows(lambda name: name), [self._options(), Row(), table.header()])
        name = str(self.main.selected)
        rows = [Row(), *run_rows(name, about[name], runs.get(name), self.columns)]
        self._detail.show(rows)
        room = self.lines - len(about) - 3 - len(rows)
        self._detail.styles.height = len(rows) if room > 0 else None
        self._draw_context(scene, room)

    def _draw_context(self, scene: Scene, room: int) -> None:
        """Draws the selected failure and a table of the GPUs, if there is room."""
        shell, width = self.shell, self.columns
        sections = []
        if incident := shell.current_incidents().get(str(self._detail.selected)):
            read = shell.sources.read if width >= WIDE else None
            sections.append(alert_box(incident, scene.report.time, width, 4, read))
        if scene.report.gpus:
            sections.append([gpu_heading(scene, width), *gpu_table(scene, width)])
        rows: list[Row] = []
        for section in sections:
            if len(rows) + len(section) < room:
                rows += [Row(), *section]
        self._around.show(rows)

    def _options(self) -> Row:
        order = self._order
        options = (
            ("n", "trials", "trials", str(order.trials or "until stopped")),
            ("d", "device", "device", order.device or "what is idle"),
            ("b", "provoke", "buggy form", "on" if order.provoke else "off"),
        )
        spans = []
        for key, action, name, value in options:
            parts = Span(key, "key"), faint(f" {name}: "), Span(value, "strong")
            spans += [*(part._replace(action=action) for part in parts), Span("   ")]
        return Row([*spans, Span("stopping…" if self.shell.bench.stopping else "", "high")])

    def on_sheet_moved(self) -> None:
        self.redraw()

    def _change(self, order: Order) -> None:
        self._order = order
        self.redraw()

    def action_trials(self) -> None:
        self._change(self._order._replace(trials=_after(self._order.trials, _TRIALS)))

    def action_provoke(self) -> None:
        self._change(self._order._replace(provoke=not self._order.provoke))

    def action_device(self) -> None:
        gpus = self.shell.scene.report.gpus if self.shell.scene else ()
        devices = [None, "cpu", *["cuda"] * (len(gpus) > 1), *(f"cuda:{gpu.index}" for gpu in gpus)]
        self._change(self._order._replace(device=_after(self._order.device, devices)))

    def _start(self, names: Sequence[str]) -> None:
        shell = self.shell
        if shell.bench.ordered:
            shell.tell("A workload is running already. Press x to stop it.")
        elif self._order.trials is None and len(names) > 1:
            shell.tell("The first would never end. Press n to choose a number of trials.")
        else:
            shell.attempt(shell.bench.start(names, self._order).result)
            self.redraw()

    def action_start(self) -> None:
        if isinstance(name := self.main.selected, str):
            self._start([name])

    def action_start_all(self) -> None:
        self._start(list(workloads(self.shell.feed.settings)))

    def action_stop(self) -> None:
        shell = self.shell
        if shell.bench.ordered:
            shell.bench.stop()
            self.redraw()
        elif shell.scene and any(run.running for run in shell.scene.report.runs):
            said = "Stopped. No more rounds will start by themselves in this window."
            shell.attempt(shell.feed.stop_schedule, lambda _: shell.tell(said))
        else:
            shell.tell("No workload is running.")

    def action_open(self) -> None:
        if isinstance(incident := self._detail.selected, str):
            self.shell.open_incident(incident)
        else:
            self.shell.tell("This workload has no failure to show. Press r to run it.")

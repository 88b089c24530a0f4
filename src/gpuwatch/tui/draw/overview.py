"""The first screen. What is wrong comes first, and the rest takes as much room as is left."""

from collections.abc import Callable, Sequence

from gpuwatch.model.runs import Run
from gpuwatch.present.machine import source_lines
from gpuwatch.tui.draw import gpus, runs
from gpuwatch.tui.draw.alerts import alert_box
from gpuwatch.tui.draw.incidents import incident_table
from gpuwatch.tui.draw.jobs import job_table
from gpuwatch.tui.draw.processes import list_processes, process_columns
from gpuwatch.tui.draw.source import Reader
from gpuwatch.tui.draw.table import Table
from gpuwatch.tui.draw.text import Row, Span, faint, heading, keyed, rows_of, wrapped
from gpuwatch.tui.scene import Scene

_WIDE = 140
_CHART = 9
_STALE = "What follows is out of date."


def _more(number: int, tab: int) -> list[Span]:
    return [faint(f"{number} more on tab "), Span(str(tab), "key")] if number > 0 else []


class OverviewLayout:
    def __init__(
        self, scene: Scene, stress: Sequence[Run], read: Reader, width: int, *, stale: bool
    ) -> None:
        self._scene, self._stress, self._read, self._width = scene, stress, read, width
        self._stale = stale

    def rows(self, height: int) -> list[Row]:
        """The whole screen, fitted to `height` lines where possible.

        Each section starts at its smallest. They then grow, the most useful first, while there is
        room.
        """
        sections = {
            "stale": [Row([Span(_STALE, "warning")])] * self._stale,
            "alert": self._alert(0),
            "others": self._others(0),
            "blind": self._blind(),
            "gpus": self._gpus(gpus.gpu_grid),
            "charts": [],
            "jobs": self._jobs(2),
            "stress": self._round(whole=False),
            "processes": [],
            "past": [],
        }
        gap = int(height >= 30 or self._size(sections, 1) + 8 <= height)

        def grow(name: str, rows: list[Row]) -> None:
            if self._size(sections | {name: rows}, gap) <= height:
                sections[name] = rows

        def room(name: str) -> int:
            """How many lines the section could have under its heading."""
            return height - self._size(sections | {name: [Row()]}, gap)

        grow("alert", self._alert(2))
        grow("alert", self._alert(3))
        grow("others", self._others(min(room("others"), 2)))
        grow("jobs", self._jobs(min(room("jobs") - 1, 4)))
        grow("gpus", self._gpus(gpus.gpu_table))
        grow("gpus", [*sections["gpus"], *gpus.host_row(self._scene, self._width)])
        grow("alert", self._alert(min(8, room("alert"))))
        grow("others", self._others(min(room("others"), 6)))
        grow("jobs", self._jobs(min(room("jobs") - 1, 12)))
        grow("stress", self._round(whole=True))
        if self._scene.report.gpus and room("charts") >= _CHART + 6:
            grow("charts", gpus.gpu_charts(self._scene, self._width, _CHART))
        grow("past", self._past(min(room("past") // 3, 5)))
        grow("processes", self._processes(room("processes") - 1))
        grow("past", self._past(room("past")))
        return [row for rows in sections.values() if rows for row in (*[Row()] * gap, *rows)][gap:]

    @staticmethod
    def _size(sections: dict[str, list[Row]], gap: int) -> int:
        return sum(len(rows) + gap for rows in sections.values() if rows) - gap

    def _alert(self, ranks: int) -> list[Row]:
        scene = self._scene
        if scene.open:
            worst, read = scene.open[0], self._read if self._width >= _WIDE else None
            box = alert_box(worst, scene.report.time, self._width, max(ranks, 0), read)
            return keyed(box, ("incident", worst.id))
        if self._stale:
            return []
        if scene.report.status == "unknown":
            text = "? Nothing wrong was found, but not everything can be seen."
            return [Row([Span(text, "unknown")])]
        return [Row([Span("✓ Nothing is wrong.", "ok")])]

    def _others(self, most: int) -> list[Row]:
        if not (others := self._scene.open[1:]):
            return []
        shown = others[: max(most, 0)]
        table = incident_table(shown, self._scene.report.time, self._width, brief=True)
        title = heading("Also open", self._width, _more(len(others) - len(shown), 3))
        return [title, *table.rows(lambda incident: ("incident", incident.id))]

    def _past(self, most: int) -> list[Row]:
        past = [incident for incident in self._scene.report.incidents if incident.resolved_at]
        if not (shown := past[: max(most, 0)]):
            return []
        table = incident_table(shown, self._scene.report.time, self._width, brief=True)
        return [heading("Earlier", self._width), *table.rows(lambda i: ("incident", i.id))]

    def _blind(self) -> list[Row]:
        rows = []
        for source in self._scene.report.sources:
            if source.blind or (source.remedy and source.state != "ok" and source.name != "gpus"):
                label = Span(f"? {source.name}  ", "unknown")
                text = f"{source.detail or source.state}. {source.remedy or ''}"
                rows += wrapped(
                    text, self._width, "normal" if source.blind else "faint", label=label
                )
        return [heading("Can't see", self._width), *rows] if rows else []

    def _gpus(self, draw: Callable[[Scene, int], list[Row]]) -> list[Row]:
        scene, width = self._scene, self._width
        if scene.report.gpus:
            return [gpus.gpu_heading(scene, width), *draw(scene, width)]
        about = [source for source in scene.report.sources if source.name == "gpus"]
        if any(source.blind for source in about):
            return [heading("GPUs", width, [Span("can't be read", "unknown")])]
        if draw is gpus.gpu_grid:
            return [heading("GPUs", width, [faint("none")])]
        return [heading("GPUs", width), *rows_of(source_lines(about), width)]

    def _jobs(self, most: int) -> list[Row]:
        jobs = self._scene.jobs
        if not jobs:
            return [heading("Jobs", self._width), Row([faint(self._scene.no_jobs)])]
        shown = jobs[: max(most, 2)]
        table = job_table(self._scene, shown, self._width)
        title = heading("Jobs", self._width, _more(len(jobs) - len(shown), 2))
        return [title, table.header(), *table.rows(lambda job: ("job", job.id))]

    def _round(self, *, whole: bool) -> list[Row]:
        title = heading("Stress", self._width, runs.round_summary(self._stress))
        if whole and self._stress:
            return [title, *runs.round_rows(self._stress, self._width)]
        return keyed([title], ("run", None))

    def _processes(self, most: int) -> list[Row]:
        if most < 2 or not self._scene.on_gpus:
            return []
        found = [process for process in list_processes(self._scene, {}) if process.gpus]
        found.sort(key=lambda process: (not process.culprit, -(process.gpu_bytes or 0) >> 28))
        table = Table(process_columns(found), found[:most], self._width)
        title = heading("Processes", self._width, _more(len(found) - most, 5))
        return [title, table.header(), *table.rows(lambda process: ("process", process.pid))]

"""One job: its ranks, who waits for whom, and its recent collectives."""

from collections.abc import Hashable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from gpuwatch.model.incidents import RankRow
from gpuwatch.model.report import Job
from gpuwatch.model.text import who
from gpuwatch.present.machine import job_size, source_lines, step_time, without_folders
from gpuwatch.tui.backend.profiles import LiveProfile
from gpuwatch.tui.draw import alerts, jobs
from gpuwatch.tui.draw.groups import group_table, groups_of
from gpuwatch.tui.draw.profile import profile_rows
from gpuwatch.tui.draw.source import source_rows
from gpuwatch.tui.draw.strip import collective_strip
from gpuwatch.tui.draw.text import Row, Span, faint, fit, heading, joined, length, rows_of, wrapped
from gpuwatch.tui.draw.waits import wait_picture
from gpuwatch.tui.pages.base import TALL, Page
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.banner import Banner
from gpuwatch.tui.widgets.sheet import MARGINS

_LEAST_RANKS, _RANKS_HEADER, _SOURCE_LINES = 4, 2, 9
_MEMORY_ROWS, _PROFILE_ROWS = 5, 13
_SIDE_BY_SIDE = 170


class JobsPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right",
            "turn(1)",
            "Job",
            key_display="←→",
            priority=True,
            tooltip="The next or previous job",
        ),
        Binding("left", "turn(-1)", show=False, priority=True),
        Binding("enter", "open", "Incident", tooltip="Open this job's incident"),
        Binding("s", "stacks", "Stacks now", tooltip="Take the stacks of every rank"),
        Binding("k", "signal", "Signal", tooltip="Send this rank a signal, after confirmation"),
    ]
    _chosen: str | None = None
    _live: LiveProfile | None = None

    def compose(self) -> ComposeResult:
        self._about = Banner(self.shell.palette, "about-job")
        self._vitals = Banner(self.shell.palette, "vitals")
        self.main, self._pictures = self.sheet("ranks"), self.sheet("pictures")
        self._panes = Vertical(self.main, self._pictures, id="job-panes")
        yield from (self._about, self._panes, self._vitals)

    def arrive(self, subject: Hashable) -> None:
        if isinstance(subject, str):
            self.action_choose(subject)

    def _job(self) -> Job | None:
        return self.shell.scene.job(self._chosen) if self.shell.scene else None

    def draw(self, scene: Scene) -> None:
        job = self._job() or next(iter(scene.jobs), None)
        self._pictures.display = job is not None
        if job is None:
            self._about.show([])
            self._vitals.show([])
            self.main.styles.width = self.main.styles.height = self._panes.styles.height = None
            reasons = () if self.shell.feed.is_local else source_lines(scene.report.sources)
            said = wrapped(scene.no_jobs, self.columns, "faint")
            if scene.open and not self.shell.feed.is_local:
                said = alerts.alert_box(scene.open[0], scene.report.time, self.columns, 0)
            self.main.show([*said, *rows_of(reasons, self.columns)])
            return
        if job.id != self._chosen:
            self._chosen = job.id
            self.main.rewind()
            self._pictures.rewind()
        about, wide = self._introduction(scene, job), self.columns >= _SIDE_BY_SIDE
        self._about.show(about)
        if not self.shell.feed.is_local:
            self._draw_groups(scene, job, self.lines - len(about))
            return
        self._panes.set_class(wide, "wide")
        room, whole = self.lines - len(about), len(job.ranks) + _RANKS_HEADER
        if wide:
            width = self.columns * 11 // 20
            self._draw_ranks(scene, job, width, min(whole, room))
            pictures = self._draw_pictures(scene, job, self.columns - width - MARGINS, room)
            used = max(whole, len(pictures))
        else:
            # Many ranks scroll, so that the pictures under them stay in view.
            least = min(whole, max(_LEAST_RANKS + _RANKS_HEADER, room // 3))
            gap = [Row()] * (self.lines >= TALL)
            pictures = gap + self._draw_pictures(scene, job, self.columns, room - whole - len(gap))
            self._draw_ranks(scene, job, self.columns, max(least, min(whole, room - len(pictures))))
            used = whole + len(pictures)
        self._pictures.show(pictures)
        self._panes.styles.height = max(1, min(room, used))
        self._vitals.show(jobs.job_vitals(scene, job, self.columns, room - used))

    def _draw_groups(self, scene: Scene, job: Job, room: int) -> None:
        incident, width = scene.incident_of(job), self.columns
        groups = groups_of(job, incident.culprits if incident else ())
        table = group_table(groups, width)
        missing = [
            row
            for source in scene.report.sources
            for row in wrapped(
                source.detail or "", width, "unknown", label=Span("? ", "unknown"), most=2
            )
        ][: room // 2]
        self._pictures.display = False
        self.main.styles.width = width + MARGINS
        self.main.styles.height = self._panes.styles.height = max(1, room - len(missing))
        # Each row's key includes a pid, as any pid of the job is enough to ask for its stacks.
        keys = [(group.members[0].pid, number) for number, group in enumerate(groups)]
        self.main.show_lazily(keys, table.line, [heading("Ranks", width), table.header()])
        self._vitals.show(missing)

    @staticmethod
    def _ranks(scene: Scene, job: Job) -> list[RankRow]:
        """The job's ranks, with the culprits first."""
        rows, culprits = (
            alerts.with_last_line(job.ranks, scene.incident_of(job)),
            scene.culprits(job),
        )
        return sorted(rows, key=lambda row: row.pid not in culprits)

    def _draw_ranks(self, scene: Scene, job: Job, width: int, height: int) -> None:
        culprits = scene.culprits(job)
        ranks = self._ranks(scene, job)
        table = jobs.rank_table(scene, job, ranks, culprits, width)
        title = heading("Ranks", width, [faint("> is to blame")] * bool(culprits))
        self.main.styles.width, self.main.styles.height = width + MARGINS, height
        self.main.show_lazily([row.pid for row in ranks], table.line, [title, table.header()])

    def _introduction(self, scene: Scene, job: Job) -> list[Row]:
        width, rows = self.columns, []
        if len(scene.jobs) > 1:
            tabs = [self._tab(other, scene.name_of(other), other is job) for other in scene.jobs]
            index = scene.jobs.index(job)
            start = 0
            while start < index and length(tabs[start : index + 1]) > width - 2:
                start += 1
            rows.append(Row(fit([faint("… ")] * bool(start) + tabs[start:], width)))
        facts = (
            Span(job.name if len(scene.jobs) == 1 else "", "strong"),
            jobs.job_state(job),
            Span(job_size(job)),
            Span(f"{jobs.rate(job)} coll/s"),
            Span(step_time(job), "high" if job.pace.usual_step_seconds else "normal"),
            Span(f"progress {jobs.progress(job)}"),
            Span(job.user or ""),
            faint(without_folders(job.command) if width >= 100 else ""),
        )
        rows.append(Row(fit(joined(facts), width)))
        if (incident := scene.incident_of(job)) is not None:
            if self.lines >= TALL:
                rows += alerts.alert_box(incident, scene.report.time, width, 0)
            else:
                label = Span(f"{incident.severity.upper()} ", incident.severity)
                rows += wrapped(incident.summary, width, "strong", label=label, most=2)
        return rows + [Row()] * (self.lines >= TALL)

    @staticmethod
    def _tab(job: Job, name: str, chosen: bool) -> Span:
        mark, action = jobs.job_mark(job), f"choose({job.id!r})"
        if chosen:
            return Span(f"[{mark.text} {name}]", "chosen", action)
        return Span(f" {mark.text} {name} ", mark.tone, action)

    def _draw_pictures(self, scene: Scene, job: Job, width: int, height: int) -> list[Row]:
        incident, culprits = scene.incident_of(job), scene.culprits(job)
        in_trouble = incident is not None and (incident.is_about_a_hang or incident.event)
        gap, profile = [Row()] * (self.lines >= TALL), None
        if job.state == "running":
            self._live = self._live or LiveProfile()
            profile = self._live.of(job)
        if (profile or jobs.has_vitals(job)) and not (job.recent or in_trouble):
            # There are no waits to draw, so the job's time profile and memory get the room.
            room = height - _MEMORY_ROWS * jobs.has_vitals(job)
            return profile_rows(profile, width, min(room, _PROFILE_ROWS))
        rows = [heading("Who waits for whom", width), *wait_picture(job, incident, culprits, width)]
        if profile is not None:
            timed = profile_rows(profile, width, min(max(height // 2, 4), _PROFILE_ROWS))
            rows = [*timed, *gap, *rows] if culprits else timed
        rows += [*gap, heading("Recent collectives", width)]
        rows += collective_strip(job, culprits, width, height - len(rows))
        ranks = self._ranks(scene, job)
        chosen = (row for row in ranks if row.pid == self.main.selected)
        if (
            (row := next(chosen, next(iter(ranks), None)))
            and row.frame
            and height - len(rows) > _SOURCE_LINES
        ):
            title = heading(
                "Source", width, [faint(f"{who([(row.rank, row.pid)])} at {row.frame}")]
            )
            excerpt = self.shell.sources.read(row.frame, row.pid)
            rows += [*gap, title, *source_rows(excerpt, row.frame.line, scene.report.time, 0)]
        return rows

    def on_sheet_moved(self) -> None:
        self.redraw()

    def action_choose(self, identifier: str) -> None:
        if identifier != self._chosen:
            self._chosen = identifier
            self.main.rewind()
            self._pictures.rewind()
            self.redraw()

    def action_turn(self, step: int) -> None:
        if (scene := self.shell.scene) and (job := self._job()):
            self.action_choose(scene.jobs[(scene.jobs.index(job) + step) % len(scene.jobs)].id)

    def action_open(self) -> None:
        scene, job = self.shell.scene, self._job()
        if scene and job and (incident := scene.incident_of(job)):
            self.shell.open_incident(incident.id)
        else:
            self.shell.tell("There is no open incident here. Press s for stacks.")

    def action_stacks(self) -> None:
        selected = self.main.selected
        self.shell.take_stacks(selected[0] if isinstance(selected, tuple) else selected)

    def action_signal(self) -> None:
        if not self.shell.feed.is_local:
            self.shell.tell("Signals are sent from the rank's own host.")
            return
        self.shell.offer_signal(self.main.selected)

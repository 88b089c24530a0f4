"""One incident in full."""

import functools
from typing import ClassVar

from msgspec.structs import replace
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.model.incidents import Incident
from gpuwatch.present.markdown import incident_markdown
from gpuwatch.tui.draw import alerts
from gpuwatch.tui.draw.incidents import evidence_rows
from gpuwatch.tui.draw.text import Row, faint, fit, heading
from gpuwatch.tui.pages.base import WIDE
from gpuwatch.tui.pages.reading import ReadingPage
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.sheet import MARGINS

_BRIEF_RANKS = 4


class IncidentPage(ReadingPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "acknowledge", "Ack", tooltip="Acknowledge, so that it does not count"),
        Binding("e", "evidence", "Evidence", show=False, tooltip="Go to the evidence, and back"),
        Binding("j", "job", "Job", show=False, tooltip="Go to the incident's job"),
    ]
    incident: Incident | None = None
    _problem: str | None = None
    _wanted = ""

    def compose(self) -> ComposeResult:
        self._side = self.sheet("evidence")
        self.main = self.sheet("incident-stacks", follows_top=True)  # stacks can come later
        yield from (self._side, self.main)

    def load(self, identifier: str, known: Incident | None) -> None:
        """Makes this the incident to show. `known` is a copy to use until a fuller one comes.

        A report has all the evidence only for open incidents, so the others are read from the
        store.
        """
        self._wanted, self.incident, self._problem = identifier, known, None
        self.start_afresh()
        self._side.rewind()
        live = self.shell.current_incidents().get(identifier)
        if live is None or (live.resolved_at and not live.stacks):
            self._problem = "Reading the store…"
            feed = self.shell.feed
            failed = functools.partial(self._failed, identifier)
            self.shell.attempt(lambda: feed.find(identifier), self._loaded, failed)

    def _loaded(self, incident: Incident) -> None:
        if incident.id == self._wanted:
            self.incident, self._problem = incident, None
            self.main.rewind()
            self.redraw()

    def _failed(self, identifier: str, problem: str) -> None:
        if identifier == self._wanted:
            self._problem = problem
            self.redraw()

    def _current(self) -> Incident | None:
        """Brings the incident that is shown up to date from the report, and returns it.

        The report may drop an incident's evidence once it is resolved, so from then on only its
        ending and its times are taken from the report.
        """
        live, known = self.shell.current_incidents().get(self._wanted), self.incident
        if live is not None and (known is None or live.resolved_at is None):
            self.incident = live
        elif live is not None and known is not None:
            times = {"resolved_at": live.resolved_at, "acknowledged_at": live.acknowledged_at}
            self.incident = replace(known, ending=live.ending, **times)
        return self.incident

    def draw(self, scene: Scene) -> None:
        incident = self._current()
        self._side.display = wide = self.columns >= WIDE and incident is not None
        notice = [Row([faint(self._problem)])] if self._problem else []
        if incident is None:
            self.main.show(notice)
            return
        width = self.columns * 9 // 20 if wide else self.columns
        title = Row(fit(alerts.title(incident, scene.report.time), width))
        about, ranks = alerts.answers(incident, width), alerts.rank_rows(incident, width)
        ranks = [heading("Ranks", width), *ranks] if ranks else []
        evidence = evidence_rows(incident, width)
        room = self.columns - width - MARGINS if wide else width
        stacks = notice or self.stack_rows(
            incident.stacks, incident.culprits, incident.opened_at, room
        )
        if wide:
            self._side.styles.width = width + MARGINS
            self._side.show(_spaced([title], about, ranks, evidence))
            self.main.show(stacks)
        elif len(ranks) <= _BRIEF_RANKS + 1:
            self.main.show(_spaced(about + ranks + stacks, evidence), [title])
        else:  # the stacks should begin on the first screen
            self.main.show(_spaced(about + stacks, ranks, evidence), [title])

    def document(self) -> tuple[str, str] | None:
        incident = self.incident
        return (f"gpuwatch-{incident.id}", incident_markdown(incident)) if incident else None

    def action_open(self) -> None:
        match (self._side if self._side.has_focus else self.main).selected:
            case "incident", str(cause):
                self.shell.open_incident(cause)
            case _ if not self._side.has_focus:
                super().action_open()

    def action_evidence(self) -> None:
        if self._side.display:
            self.screen.set_focus(self.main if self._side.has_focus else self._side)
        elif self.main.selected == ("evidence",):
            self.main.action_edge(-1)
        else:
            self.main.select(("evidence",), to_top=True)

    def action_job(self) -> None:
        scene = self.shell.scene
        if scene and self.incident and (job := scene.job(self.incident.job)):
            self.shell.visit("jobs", job.id)
        else:
            self.shell.tell("This incident has no job that is still here.")

    def action_acknowledge(self) -> None:
        self.shell.acknowledge(self._wanted)


def _spaced(*sections: list[Row]) -> list[Row]:
    return [row for rows in sections if rows for row in (Row(), *rows)][1:]

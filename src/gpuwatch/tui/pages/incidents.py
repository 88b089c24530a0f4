"""Open and past incidents."""

import gc
import time
from collections.abc import Callable, Hashable, Iterable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.text import count
from gpuwatch.tui.backend.threads import off_thread
from gpuwatch.tui.draw.alerts import alert_box
from gpuwatch.tui.draw.incidents import incident_table, words_of
from gpuwatch.tui.draw.text import Row, Span, faint, fit, length
from gpuwatch.tui.pages.base import TALL, SearchablePage
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.widgets.banner import Banner

FILTERS: dict[str, Callable[[Incident], bool]] = {
    "all": lambda incident: True,
    "open": lambda incident: incident.resolved_at is None,
    "past": lambda incident: incident.resolved_at is not None,
    "critical": lambda incident: incident.severity == "critical",
    "job": lambda incident: incident.scope == "job",
    "node": lambda incident: incident.scope == "node",
}
_ALL, _LATEST = 20_000, 200  # how many are read at first, and then to catch up
_CATCH_UP = 10.0  # seconds between reads of the newest incidents
_PREVIEW = 13
Entry = tuple[Incident, str]  # an incident, and the text that a search looks in


def _entries(incidents: Iterable[Incident]) -> dict[str, Entry]:
    return {incident.id: (incident, words_of(incident)) for incident in incidents}


def _newest_first(entries: dict[str, Entry]) -> dict[str, Entry]:
    # The sort is quick because all but a few are in order already.
    return dict(sorted(entries.items(), key=lambda item: item[1][0].opened_at, reverse=True))


class IncidentsPage(SearchablePage):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Show the incident in full"),
        Binding("f", "filter", "Filter", tooltip=f"Show in turn: {', '.join(FILTERS)}"),
        Binding(
            "a", "acknowledge", "Acknowledge", tooltip="Acknowledge, so that it does not count"
        ),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._filter = "all"
        self._stored: dict[str, Entry] = {}
        self._asked_at: float | None = None
        self._whole = False
        self._note = "reading the store…"
        self._basis: tuple[object, ...] = ()
        self._past: list[Incident] = []
        self._shown: list[Incident] = []
        self._total = 0

    def compose(self) -> ComposeResult:
        self.main = self.sheet("incident-list")
        self._preview = Banner(self.shell.palette, "preview")
        yield self.main
        yield self._preview
        yield self.search_box("Search by words of the summary, kind, user, file, id or date")

    def _catch_up(self) -> None:
        if self._asked_at is None or time.monotonic() - self._asked_at > _CATCH_UP:
            self._asked_at = float("inf")
            self.call_after_refresh(self.run_worker, self._read_store)

    async def _read_store(self) -> None:
        feed, known, limit = self.shell.feed, self._stored, _LATEST if self._whole else _ALL

        def read() -> dict[str, Entry]:
            fresh = [i for i in feed.recent(limit) if i.id not in known or known[i.id][0] != i]
            merged = _newest_first(known | _entries(fresh)) if fresh else known
            if not known:
                # Exempt the incidents from garbage collection. They live as long as the UI, and
                # each full collection would visit them all.
                gc.freeze()
            return merged

        try:
            self._stored, self._whole, self._note = await off_thread(read), True, ""
        except UserError as error:
            self._note = str(error)
        self._asked_at = time.monotonic()
        self.redraw()

    def _listed(self) -> list[Incident]:
        """The incidents that pass the filter and the search, with the open ones first.

        The list of past incidents is long, so it is rebuilt only when its inputs change.
        """
        wanted, words = FILTERS[self._filter], self.matches()

        def chosen(entries: Iterable[Entry]) -> list[Incident]:
            for word in words:
                entries = [entry for entry in entries if word in entry[1]]
            return [incident for incident, _ in entries if wanted(incident)]

        current = self.shell.current_incidents()
        states = {key: incident.resolved_at for key, incident in current.items()}
        basis = self._stored, self._filter, words, states
        if basis != self._basis:
            self._basis = basis
            resolved = _entries(incident for incident in current.values() if incident.resolved_at)
            unstored = resolved.keys() - self._stored.keys()
            merged = self._stored | resolved
            for key in current.keys() - resolved.keys():
                merged.pop(key, None)
            self._total = len(merged) + len(current) - len(resolved)
            self._past = chosen((_newest_first(merged) if unstored else merged).values())
        live = chosen(_entries(i for i in current.values() if not i.resolved_at).values())
        return live + self._past

    def draw(self, scene: Scene) -> None:
        self._catch_up()
        self._shown = self._listed()
        total = self._total
        table = incident_table(self._shown, scene.report.time, self.columns)
        header = [self._filter_row(total), table.header()]
        if self._shown:
            self.main.show_lazily([incident.id for incident in self._shown], table.line, header)
        else:
            text = "No incident matches." if total else "There has been no incident."
            self.main.show([Row(), Row([faint(text)])], header[:1])
        self.on_sheet_moved()

    def _filter_row(self, total: int) -> Row:
        choices = [
            Span(f"[{name}]", "chosen") if name == self._filter else faint(f" {name} ")
            for name in FILTERS
        ]
        spans = [s._replace(action=f"filter({n!r})") for s, n in zip(choices, FILTERS, strict=True)]
        some = "" if len(self._shown) == total else f"{len(self._shown)} of "
        note = Span(self._note, "high") if self._note else faint(some + count(total, "incident"))
        return Row([*spans, Span("  "), *fit([note], self.columns - length(spans) - 2, right=True)])

    def on_sheet_moved(self) -> None:
        scene, key = self.shell.scene, self.main.selected
        if scene is None or key is None or self.lines < TALL:
            self._preview.show([])
            return
        incident = next(incident for incident in self._shown if incident.id == key)
        box = alert_box(incident, scene.report.time, self.columns, 4)
        self._preview.show([Row(), *box, *[Row()] * _PREVIEW][:_PREVIEW])

    def arrive(self, subject: Hashable) -> None:
        if self._asked_at != float("inf"):
            self._asked_at = None
            self._catch_up()

    def action_filter(self, name: str | None = None) -> None:
        names = list(FILTERS)
        self._filter = name or names[(names.index(self._filter) + 1) % len(names)]
        self.main.rewind()
        self.redraw()

    def action_open(self) -> None:
        if isinstance(key := self.main.selected, str):
            self.shell.open_incident(key, self._stored[key][0] if key in self._stored else None)

    def action_acknowledge(self) -> None:
        self.shell.acknowledge(self.main.selected)

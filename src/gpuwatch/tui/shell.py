"""The Textual application: it holds the pages, and carries out what they ask for."""

import asyncio
import functools
import os
from collections.abc import Callable, Hashable, Iterable
from signal import Signals
from typing import Any, ClassVar, TypeVar

import psutil
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.notifications import SeverityLevel
from textual.screen import Screen

from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.text import one_line
from gpuwatch.tui import themes
from gpuwatch.tui.backend import processes
from gpuwatch.tui.backend.bench import Bench
from gpuwatch.tui.backend.feed import Feed
from gpuwatch.tui.backend.poller import Poller
from gpuwatch.tui.backend.threads import off_thread
from gpuwatch.tui.confirm import SignalDialog
from gpuwatch.tui.draw.processes import list_processes
from gpuwatch.tui.draw.status import status_row, tab_row
from gpuwatch.tui.driver import PromptDriver
from gpuwatch.tui.pages.base import Page
from gpuwatch.tui.pages.help import HelpPage, documented
from gpuwatch.tui.pages.incident import IncidentPage
from gpuwatch.tui.pages.incidents import IncidentsPage
from gpuwatch.tui.pages.jobs import JobsPage
from gpuwatch.tui.pages.overview import OverviewPage
from gpuwatch.tui.pages.processes import ProcessesPage
from gpuwatch.tui.pages.stacks import StacksPage
from gpuwatch.tui.pages.stress import StressPage
from gpuwatch.tui.scene import Scene
from gpuwatch.tui.sources import Sources
from gpuwatch.tui.widgets.banner import Banner
from gpuwatch.tui.widgets.keybar import KeyBar, key_name
from gpuwatch.tui.widgets.palette import Palette

T = TypeVar("T")
TABS = ("overview", "jobs", "incidents", "stress", "processes")
_TOASTS = 2  # the most notifications of new incidents that are shown at once


class News(Message):
    """Something that a page draws from has changed. Any thread may post it."""

    def can_replace(self, message: Message) -> bool:
        return isinstance(message, News)


class GpuwatchApp(App[None]):
    TITLE = "gpuwatch"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "Sheet"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(n), f"tab('{name}')", show=False) for n, name in enumerate(TABS, 1)),
        Binding("escape", "leave", "Back", show=False, tooltip="Go back"),
        Binding(
            "t",
            "light_or_dark",
            "Light or dark",
            show=False,
            tooltip="Switch between light and dark",
        ),
        Binding("ctrl+p", "command_palette", "Commands", tooltip="Find a command"),
        Binding("question_mark", "help", "Help", tooltip="Every key, and what the marks mean"),
        Binding("q", "quit", "Quit", tooltip="Quit. Workloads that were started here end too"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("ctrl+z", "suspend_process", show=False),
    ]

    def __init__(self, feed: Feed, greeting: str = "") -> None:
        if not os.environ.get("NO_COLOR"):
            # An empty NO_COLOR should count as unset, but Textual would obey it.
            os.environ.pop("NO_COLOR", None)
        # With the terminal's own (ANSI) colours, Textual takes NO_COLOR to mean no colour at all.
        # With any other colours, it would draw in shades of grey.
        super().__init__(PromptDriver, ansi_color="NO_COLOR" in os.environ or None)
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        first = themes.TERMINALS_OWN if self.no_color else themes.first_theme()
        self.theme = first if first in self.available_themes else themes.DARK.name
        self.animation_level = "none"
        self.feed, self.palette, self._greeting = feed, Palette(), greeting
        self.scene: Scene | None = None
        self.bench = Bench(feed.settings, feed.state, self._announce)
        self.sources = Sources(self._is_live, self._announce)
        self._poller = Poller(feed, self._announce)
        self._status, self._tabs = Banner(self.palette, "status"), Banner(self.palette, "tabs")
        self._footer = KeyBar(self.palette, "keybar")
        self._incident, self._stacks = IncidentPage("incident"), StacksPage("stacks")
        self.pages: dict[str, Page] = {
            "overview": OverviewPage(id="overview"),
            "jobs": JobsPage(id="jobs"),
            "incidents": IncidentsPage("incidents"),
            "stress": StressPage(id="stress"),
            "processes": ProcessesPage("processes"),
            "incident": self._incident,
            "stacks": self._stacks,
            "help": HelpPage(id="help"),
        }
        self._tab_names = TABS if feed.is_local else TABS[:3]
        self._trail = ["overview" if feed.is_local else "jobs"]
        self._alerted: set[str] | None = None
        self._acknowledged: dict[str, Incident] = {}

    @property
    def page(self) -> Page:
        return self.pages[self._trail[-1]]

    @property
    def came_from(self) -> str | None:
        return self._trail[-2] if len(self._trail) > 1 else None

    def compose(self) -> ComposeResult:
        for page in self.pages.values():
            page.display = page is self.page
        yield from (self.palette, self._status, self._tabs, *self.pages.values())
        yield self._footer

    def on_mount(self) -> None:
        # Exit cleanly on these signals, so that the terminal is restored and workloads end.
        if not self.is_headless:
            for number in (Signals.SIGTERM, Signals.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        self.app_resume_signal.subscribe(self, lambda _: self.screen.refresh(layout=True))
        self._poller.start()
        self.set_interval(2, self._notice_silence)
        self.screen.set_focus(self.page.main, scroll_visible=False)
        self._draw_status()
        if self._greeting:
            self.tell(self._greeting)

    def on_unmount(self) -> None:
        self._poller.stop()
        self.bench.stop()

    def on_resize(self) -> None:
        self.call_later(self.on_news)

    def on_descendant_focus(self) -> None:
        self._footer.redraw()

    @property
    def problem(self) -> str | None:
        return self._poller.problem

    def _announce(self) -> None:
        if self.is_running:
            self.post_message(News())

    def on_news(self) -> None:
        report = self._poller.report
        if report is not None and (self.scene is None or report is not self.scene.report):
            self.scene = Scene(report, self._poller.history)
            self._raise_alerts(self.scene)
        if self.page.is_mounted and self.is_running:
            self._draw_status()
            self.page.redraw()

    def _notice_silence(self) -> None:
        if self.problem is not None:
            self.on_news()

    def _draw_status(self) -> None:
        width, problem = self.size.width, self.problem
        tab = next(name for name in reversed(self._trail) if name in TABS)
        self._status.show([status_row(self.scene, self.feed.origin, problem, width)])
        self._tabs.show([tab_row(self._tab_names, tab, width)])
        self._footer.redraw()
        self.page.set_class(problem is not None, "stale")

    def _raise_alerts(self, scene: Scene) -> None:
        """Rings the bell and shows a notification for incidents that have just become critical.

        Incidents that were already critical when the UI opened are on its first screen, so they
        raise no alert.
        """
        critical = {i.id: i for i in scene.open if i.severity == "critical" and i.counts}
        known, self._alerted = self._alerted, set(critical)
        if known is not None and (new := [i for key, i in critical.items() if key not in known]):
            self.bell()
            for incident in new[:_TOASTS]:
                self.tell(incident.summary[:300], "error", title="CRITICAL")

    def _is_live(self, pid: int) -> bool:
        return (
            self.scene is not None
            and self.feed.is_local
            and (pid in self.scene.on_gpus or bool(self.scene.job_of(pid)))
        )

    def current_incidents(self) -> dict[str, Incident]:
        """Incidents by id: the report's, root cause first, then those of this UI's workloads."""
        reported = {i.id: i for i in self.scene.report.incidents} if self.scene else {}
        found = reported | self.bench.incidents
        # Show the user's acknowledgements at once, without waiting for a report that has them.
        for key, acknowledged in self._acknowledged.items():
            # This applies only to resolved incidents. An incident that is still open may alert
            # again, so the report's version of it is kept.
            if (
                acknowledged.resolved_at
                and found.get(key, acknowledged).count == acknowledged.count
            ):
                found[key] = acknowledged
        return found

    def _go(self, trail: list[str], subject: Hashable = None) -> None:
        self.page.display = False
        self._trail = trail
        self.page.display = True
        self.screen_stack[0].set_focus(self.page.main, scroll_visible=False)
        self._draw_status()
        self.page.redraw()
        self.page.arrive(subject)

    def visit(self, name: str, subject: Hashable = None) -> None:
        """Go to a page, so that Escape comes back to the current one."""
        if name in TABS and name not in self._tab_names:
            return
        kept = self._trail[: self._trail.index(name)] if name in self._trail else self._trail
        self._go([*kept, name], subject)

    def action_tab(self, name: str) -> None:
        if name in self._tab_names:
            self._go([name])

    def action_leave(self) -> None:
        self._go(self._trail[:-1] or ["overview"])

    def action_help(self) -> None:
        if self._trail[-1] == "help":
            self.action_leave()
        else:
            self.visit("help")

    def action_light_or_dark(self) -> None:
        if not self.no_color:
            self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    def keys_by_page(self) -> dict[str, list[Binding]]:
        return {name: keys for name, p in self.pages.items() if (keys := documented(type(p)))}

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for node in (self.page, self):
            for binding in documented(type(node)):
                run = functools.partial(self.run_action, binding.action, node)
                if binding.action != "command_palette":
                    yield SystemCommand(binding.tooltip, f"Key {key_name(binding, self)}", run)
        for number, name in enumerate(self._tab_names, 1):
            go = functools.partial(self.action_tab, name)
            yield SystemCommand(f"Go to {name}", f"Key {number}", go)
        if not self.no_color:
            yield SystemCommand("Choose a theme", "Any of Textual's", self.action_change_theme)

    def tell(self, text: str, severity: SeverityLevel = "information", title: str = "") -> None:
        self.notify(one_line(text), title=title, severity=severity, markup=False)

    def attempt(
        self,
        work: Callable[[], T],
        then: Callable[[T], object] = lambda _: None,
        otherwise: Callable[[str], object] | None = None,
    ) -> None:
        """Do `work` off the UI thread, and pass its result to `then`.

        If it raises UserError or OSError, the message goes to `otherwise`, or else into a toast.
        """

        async def run() -> None:
            try:
                result = await off_thread(work)
            except (UserError, OSError) as error:
                text = str(error)[:1].upper() + str(error)[1:]
                (otherwise or functools.partial(self.tell, severity="warning"))(text)
            else:
                then(result)

        self.run_worker(run())

    def open_incident(self, identifier: str, known: Incident | None = None) -> None:
        self._incident.load(identifier, known)
        self.visit("incident")

    def acknowledge(self, identifier: Hashable) -> None:
        def done(incident: Incident) -> None:
            self._acknowledged[incident.id] = incident
            again = "" if incident.resolved_at else " It alerts again if it changes."
            self.tell(
                f"Acknowledged.{again}" if incident.acknowledged_at else "It is resolved already."
            )
            self.page.redraw()

        if isinstance(identifier, str):
            self.attempt(lambda: self.feed.acknowledge(identifier), done)
        else:
            self.tell("There is no incident to acknowledge.")

    def take_stacks(self, pid: Hashable) -> None:
        if isinstance(pid, int):
            self._stacks.load(pid)
            self.visit("stacks")

    def offer_signal(self, pid: Hashable) -> None:
        if (scene := self.scene) is None or not isinstance(pid, int):
            return
        if (listed := next((p for p in list_processes(scene, {}) if p.pid == pid), None)) is None:
            self.tell(f"Pid {pid} has ended.")
            return
        rank = f", rank {listed.rank} of {listed.job.name}" if listed.job else ""
        subject = f"pid {pid} of {listed.user or '?'}{rank if listed.rank is not None else ''}"

        def ask(process: psutil.Process) -> None:
            def answered(number: Signals | None) -> None:
                if number is not None:
                    sent = f"Sent {number.name} to pid {pid}."
                    self.attempt(lambda: processes.send(process, number), lambda _: self.tell(sent))

            if len(self.screen_stack) == 1:
                self.push_screen(
                    SignalDialog(self.palette, subject, listed.command or ""), answered
                )

        self.attempt(lambda: processes.claim(pid, scene.report), ask)

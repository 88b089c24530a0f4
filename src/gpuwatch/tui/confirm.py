"""Asks which signal to send, and whether to."""

from signal import Signals
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from gpuwatch.tui.draw.text import Row, Span, faint, wrapped
from gpuwatch.tui.widgets.palette import Palette
from gpuwatch.tui.widgets.sheet import Sheet

_SIGNALS = {
    Signals.SIGTERM: "ask it to end",
    Signals.SIGINT: "interrupt it, as Ctrl-C does",
    Signals.SIGKILL: "end it at once, with no clean-up",
    Signals.SIGABRT: "abort it, with a core dump if those are on",
    Signals.SIGSTOP: "pause it",
    Signals.SIGCONT: "resume it",
    Signals.SIGHUP: "ends it, unless it handles this",
    Signals.SIGUSR1: "ends it, unless it handles this",
    Signals.SIGUSR2: "ends it, unless it handles this",
}
_WIDTH = 64


class SignalDialog(ModalScreen[Signals | None]):
    """Lets the user choose a signal, and returns it, or None if they cancel.

    Only the y key confirms. People press Enter by habit, so it does nothing here.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "send", "Send"),
        Binding("escape,n,q", "dismiss(None)", "Cancel"),
    ]

    def __init__(self, palette: Palette, subject: str, command: str) -> None:
        super().__init__()
        self._sheet = Sheet(palette, "signals")
        self._header = [
            *wrapped(f"Send a signal to {subject}?", _WIDTH, "strong", most=2),
            *wrapped(command, _WIDTH, "faint", most=2),
            Row(),
        ]

    def compose(self) -> ComposeResult:
        self.on_sheet_moved()
        yield self._sheet

    def on_sheet_moved(self) -> None:
        chosen = self._sheet.selected or Signals.SIGTERM.name
        rows = [Row([Span(f"{s.name:<9}"), faint(text)], s.name) for s, text in _SIGNALS.items()]
        send = Span(f" y  Send {chosen} ", "badge-critical", "send")
        cancel = Span(" esc  Cancel ", "chosen", "dismiss(None)")
        self._sheet.show([*rows, Row(), Row([send, Span("   "), cancel])], self._header)

    def action_send(self) -> None:
        self.dismiss(Signals[str(self._sheet.selected)])

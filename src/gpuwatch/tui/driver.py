"""Textual's terminal driver, made to answer Escape at once and to end with its terminal."""

import codecs
import contextlib
import io
import os
import select
from typing import Any

from textual import constants
from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver
from textual.messages import ExitApp

_IDLE_WAIT = 0.2  # seconds between the input thread's checks of whether it should end


class _Output(io.FileIO):
    """The terminal's output, which ignores write errors.

    A failed write, as when SSH drops, would kill Textual's writer thread, and Textual would then
    wait for that thread for ever.
    """

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data)
        return len(data)


class PromptDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Draw on stdout. Textual draws on stderr, but `gpuwatch 2>log` should still show the UI.
        raw = _Output(1, "w", closefd=False)
        self._file = io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "replace")

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return os.read(self.fileno, 4096)
        return b""

    def run_input_thread(self) -> None:
        """Reads keys from the terminal, and recognises Escape sooner than Textual does.

        Only the pause after it tells the Escape key from the start of an escape sequence, and
        Textual checks for that pause only ten times a second.
        """
        parser, decoder = XTermParser(), codecs.getincrementaldecoder("utf-8")("replace")
        wait = _IDLE_WAIT
        while not self.exit_event.is_set():
            if select.select([self.fileno], [], [], wait)[0]:
                if not (data := self._read()):  # the terminal is gone
                    self.send_message(ExitApp())
                    return
                text = decoder.decode(data)
                events, wait = parser.feed(text) if text else (), constants.ESCAPE_DELAY
            else:
                events, wait = parser.tick(), _IDLE_WAIT
            for event in events:
                self.process_message(event)

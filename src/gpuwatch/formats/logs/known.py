"""Lines that the table of known failures has an entry for."""

import re

from gpuwatch.formats.logs.base import MAX_MESSAGE, Line, OpenLog, Reader
from gpuwatch.formats.logs.frames import demangled
from gpuwatch.formats.logs.suspects import is_calm
from gpuwatch.model.known import recognise, table
from gpuwatch.model.logs import Noted

_UNDOING = {entry.undone: entry for entry in table() if entry.undone}


class KnownLines(Reader):
    CUES = (*{cue: None for entry in table() for cue in entry.cues}, *_UNDOING)
    PATIENCE = 8

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._growing: Noted | None = None  # a message that may have more lines

    def read(self, line: Line) -> None:
        if found := recognise(line.text):
            entry, facts = found
            noted = Noted(known=entry, facts=facts, message=line.text)
            calm = line.level in ("W", "I", "D") or (entry.fallback and is_calm(line.text))
            self.log.add(noted, line).quiet = calm and not entry.warning
            if entry.more:
                self._growing = noted
                self.expect_more()
        elif (growing := self._growing) and re.search(growing.known.more, line.text):
            growing.message = f"{growing.message} {line.text}"[:MAX_MESSAGE]
            growing.facts = growing.known.facts_in(growing.message) or growing.facts
            if "kernel" in growing.facts:
                growing.facts["kernel"] = demangled(growing.facts["kernel"])
            self.expect_more()
        for words, entry in _UNDOING.items():
            if words in line.text:
                for sign in self.log.signs[-256:]:
                    sign.harmless |= isinstance(sign, Noted) and sign.known is entry

    def close(self) -> None:
        self._growing = None

"""Reads what a failing job has printed, and parses it into signs for diagnosis."""

import functools
import math
import re
import time
from collections.abc import Callable, Sequence

from gpuwatch.model.jobs import Death
from gpuwatch.model.logs import Log, Raised
from gpuwatch.model.secrets import without_secrets, without_values

_AFTERWARDS = 5.0  # seconds after a failure in which more of its report may come
_MARK, _OWN_FILES, _RECENT = 1000, 8, 200
_OWN_LINE = re.compile(r"(?m)^gpuwatch: .*")
_COMPLAINT = re.compile(r"(?i:out of memory|\bskipp?(ing|ed)\b.*\b(batch|step|update))|\bOOM\b")


class Output:
    def __init__(self) -> None:
        self.text: str | None = None
        self.logs: tuple[Log, ...] = ()
        # Each log's text, with its writer's pid if only one rank writes to it.
        self.files: list[tuple[str, int | None]] = []
        self._mark = ""
        self._read_at = -math.inf
        # The job's secret values, to be masked in its output.
        self.secrets: frozenset[str] = frozenset()

    def masked(self, text: str | None) -> str | None:
        return text and without_values(text, self.secrets)

    def skip(self, text: str | None) -> None:
        """Makes `update` leave out `text`, the output of an earlier job, as before a restart."""
        self._mark = (text or "")[-_MARK:]

    def update(
        self, read: Callable[[], str | None], failures: Sequence[Death], *, over: bool
    ) -> None:
        """Reads and parses the job's output, if there are failures.

        If the job runs on, the parsing stops a few seconds after the last failure.
        """
        if not failures or (not over and self._read_at > max(d.at for d in failures) + _AFTERWARDS):
            return
        self._read_at, text = time.monotonic(), read()
        self.text = self.masked(text.split(self._mark, 1)[-1] if text and self._mark else text)
        writers = {self.masked(own) or "": pid for own, pid in self.files}
        texts = list(writers) or [self.text or ""]
        # The deaths of processes that share a file each carry its tail, and the latest has the
        # most.
        for death in sorted(failures, key=lambda death: -death.at):
            own = death.stderr or ""
            if len(texts) <= _OWN_FILES and not any(own[-200:] in known for known in texts):
                texts.append(own)
        self.logs = tuple(
            _parsed(text, number, writers.get(text)) for number, text in enumerate(texts) if text
        )


def while_running(texts: Sequence[str]) -> tuple[tuple[Log, ...], str | None]:
    """The parsed logs of a running job that have tracebacks, and its last complaint.

    A complaint is a line about running out of memory, or about skipping a batch or a step.
    """
    logs = tuple(_parsed(text, n) for n, text in enumerate(texts) if "Traceback" in text)
    lines = (line.strip() for text in texts for line in reversed(text.splitlines()[-_RECENT:]))
    return logs, next(
        (without_secrets(line[:400])[:160] for line in lines if _COMPLAINT.search(line[:400])), None
    )


@functools.lru_cache(2 * _OWN_FILES)
def _parsed(text: str, number: int, writer: int | None = None) -> Log:
    # Imported late: the readers' patterns are slow to compile, and a healthy job never needs them.
    from gpuwatch.formats.logs.reader import read_text

    # gpuwatch's own lines are removed, as another rank's `run` may write its verdict to this file.
    log = read_text(_OWN_LINE.sub("", text), f"stderr {number}")
    for sign in log.of(Raised):
        sign.pid = sign.pid or writer
    return log

"""What a hook has been told and is yet to be told, kept so that a restart loses neither."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

RESOLVED = "resolved"


class Call(NamedTuple):
    incident: str
    state: str  # a token that changes whenever the hook is to hear of the incident again
    body: bytes | Path  # the file that holds the body, or the body itself if it could not be saved

    def read(self) -> bytes:
        return self.body.read_bytes() if isinstance(self.body, Path) else self.body

    def discard(self) -> None:
        if isinstance(self.body, Path):
            with contextlib.suppress(OSError):
                self.body.unlink()


class Outbox:
    """One hook's state on disk.

    There is a file for each call that is waiting. In `told/` there is an empty file for each open
    incident that the hook has been told of.
    """

    def __init__(self, directory: Path | None, hook: str) -> None:
        self._directory, self._hook = directory, hook

    def put(self, incident: str, state: str, body: bytes) -> Call:
        with contextlib.suppress(OSError):
            if self._directory is not None:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                (draft := self._directory / f"draft-{self._hook}").write_bytes(body)
                path = self._directory / f"{time.time_ns()}.{incident}.{state}.{self._hook}"
                return Call(incident, state, draft.replace(path))
        return Call(incident, state, body)

    def waiting(self) -> Iterator[Call]:
        """The saved calls that have yet to be made, the oldest first."""
        for path in self._files(f"*.*.{self._hook}"):
            _, incident, state, *_ = path.name.split(".")
            yield Call(incident, state, path)

    def told(self) -> dict[str, str]:
        """The last state that was delivered to the hook, by incident id."""
        names = (path.name.split(".") for path in self._files(f"told/*.*.{self._hook}"))
        return {incident: state for incident, state, *_ in names}

    def mark(self, incident: str, state: str) -> None:
        with contextlib.suppress(OSError):
            stale = self._files(f"told/{incident}.*.{self._hook}")
            own = self._directory and self._directory / "told" / f"{incident}.{state}.{self._hook}"
            if own and state != RESOLVED:
                own.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                own.touch(0o600)
            for path in set(stale) - {own}:
                path.unlink()

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self._directory.glob(pattern)) if self._directory else []

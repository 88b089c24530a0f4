"""The variables that may count a job's steps."""

import contextlib
import re
from collections.abc import Sequence

from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.sensors.cpython.objects import Code
from gpuwatch.system.memory import UnreadableError

COUNTER = re.compile(r"(?i)(^|[._])(steps?|i|it|iter|iter_num|iteration|batch_idx|batch_index)$")
_OF_FRAMEWORKS = ("step", "batch_idx")
_REMEMBERED = 512  # functions whose variables' names are cached


class Counters:
    def __init__(self) -> None:
        self._names: dict[Code, tuple[str, ...]] = {}

    def read(self, python: Interpreter, frames: Sequence[PyFrame]) -> dict[str, int]:
        """The values of the possible step counters, by "function.name", outermost frame first."""
        found = {}
        for frame in reversed(frames):
            with contextlib.suppress(UnreadableError):
                for name in self._names_in(python, frame):
                    if (value := python.objects.small_int(python.lookup(frame, name))) is not None:
                        found[f"{frame.code.name}.{name}"] = value
        return found

    def _names_in(self, python: Interpreter, frame: PyFrame) -> tuple[str, ...]:
        if (names := self._names.get(frame.code)) is None:
            if len(self._names) > _REMEMBERED:
                self._names.clear()
            own, trains = is_user_frame(frame.frame), "train" in frame.code.file
            mentioned = python.objects.identifiers(frame.code) if own or trains else ()
            names = tuple(
                n for n in sorted(mentioned) if n in _OF_FRAMEWORKS or (own and COUNTER.search(n))
            )
            self._names[frame.code] = names
        return names

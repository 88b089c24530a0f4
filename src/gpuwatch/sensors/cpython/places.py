"""Tells from one sample to the next whether a thread's Python code has moved."""

import time
from collections.abc import Sequence

from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.sensors.cpython.objects import Code
from gpuwatch.system.memory import UnreadableError

_INNERMOST = 16  # frames whose variables are compared
_REMEMBERED = 256  # functions whose variables are kept from the last sample
_COUNTERS = 16  # the most variables of one function whose values are read


def own_frames(frames: Sequence[PyFrame]) -> Sequence[PyFrame]:
    """The user's frames, or all the frames of an installed application.

    The only user code in such an application is its script in `bin`, which would show no movement.
    """
    own = [frame for frame in frames if is_user_frame(frame.frame)]
    return frames if all("/bin/" in frame.code.file for frame in own) else own


class Places:
    def __init__(self) -> None:
        self._last: dict[Code, tuple[int, ...]] = {}
        self._rebound: dict[Code, set[int]] = {}

    def of(self, python: Interpreter | None, frames: Sequence[PyFrame]) -> int:
        """A number that changes when the frames reach another line or rebind a variable."""
        if python is None:
            return 0
        if len(self._last) > _REMEMBERED:
            self._last, self._rebound = {}, {}
        try:
            return hash(tuple(self._state(python, frame) for frame in frames[:_INNERMOST]))
        except UnreadableError:
            return hash(time.monotonic())  # it changed while being read

    def _state(self, python: Interpreter, frame: PyFrame) -> object:
        """The parts of a frame that are compared between samples.

        CPython reuses the memory of freed ints, so a loop's counter can be at the same address in
        two samples. Its value is therefore read too.
        """
        addresses = python.variables(frame)
        pairs = enumerate(zip(self._last.get(frame.code, ()), addresses, strict=False))
        rebound = self._rebound.setdefault(frame.code, set())
        rebound.update(slot for slot, (before, now) in pairs if before != now)
        self._last[frame.code] = addresses
        counters = (
            addresses[slot] for slot in sorted(rebound)[-_COUNTERS:] if slot < len(addresses)
        )
        return frame.frame, addresses, tuple(python.objects.small_int(at & ~3) for at in counters)


class Unchanged:
    """How long a value has stayed the same, from sample to sample."""

    def __init__(self) -> None:
        self._value: object = None
        self.since, self.samples = 0.0, 0

    def see(self, value: object, now: float) -> None:
        if value != self._value or not self.samples:
            self._value, self.since, self.samples = value, now, 0
        self.samples += 1

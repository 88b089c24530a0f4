"""Whether data flows on a socket that a process waits for. The kernel counts no I/O for sockets."""

from collections import deque
from collections.abc import Sequence

from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle

# A download wakes its thread for each piece, but taking the thread's stack wakes it too. So it must
# be woken more than _AT_ONCE times between two looks, or at _OFTEN of the last _LOOKS.
_AT_ONCE, _OFTEN, _LOOKS = 6, 3, 8


class Traffic:
    """Compares each look at a chain of obstacles with the look before."""

    def __init__(self) -> None:
        self._last: Obstacle | None = None
        self._woken: deque[bool] = deque(maxlen=_LOOKS)

    def flows(self, chain: Sequence[Obstacle]) -> bool:
        own = (link for link in chain if link.kind not in WITHIN_PROGRAM and not link.presumed)
        if (link := next(own, None)) is None or link.kind is not Blocker.SOCKET or link.stage:
            return False
        last, self._last = self._last, link
        if last is None or last.target != link.target:
            self._woken.clear()
            return False
        # The kernel buffers megabytes, so a slow upload goes on for long without waking its sender.
        if link.unread < last.unread:
            return True
        woken = 0 if link.timed else link.wakeups - last.wakeups
        self._woken.append(woken > 0)
        return woken > _AT_ONCE or (woken > 0 and sum(self._woken) >= _OFTEN)

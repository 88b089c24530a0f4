"""Compares each new collective across a job's ranks, so diagnosis need not compare them all."""

import contextlib
from collections.abc import Iterable

from gpuwatch.model.collectives import Collective, signature
from gpuwatch.sensors.recorder.history import History
from gpuwatch.system.memory import UnreadableError

_REMEMBERED = 8192  # calls. A rank can be some thousands of calls ahead of another.
_Calls = dict[History, Collective]


class Agreement:
    def __init__(self) -> None:
        self.holds = True  # the ranks have agreed on every call that has been read
        self._open: dict[tuple[str, str, int], _Calls] = {}  # by backend, group and number

    def compare(self, histories: Iterable[History], members: int) -> None:
        """Compares the calls that are new in each history. `members` is the number of ranks.

        If some calls disagree, the earliest of them is pinned in each rank's history, so that it is
        still there for diagnosis to explain.
        """
        disputed: dict[tuple[str, str, int], _Calls] = {}
        for history in histories:
            fresh, history.uncompared = history.uncompared, []
            for entry in fresh:
                if entry.p2p or entry.piece:
                    continue
                key = entry.backend, entry.group, entry.seq
                calls = self._open.setdefault(key, {})
                calls[history] = entry
                if len(calls) > 1 and (
                    key in disputed or _differ(entry, next(iter(calls.values())))
                ):
                    disputed[key] = calls
                elif len(calls) == members:
                    del self._open[key]  # every rank has made this call, and all agree
        if disputed:
            self.holds = False
            for history, entry in min(disputed.values(), key=_last_arrival).items():
                with contextlib.suppress(UnreadableError):
                    history.complete(entry)
        if len(self._open) > _REMEMBERED:
            self._open = dict(list(self._open.items())[_REMEMBERED // 2 :])


def _differ(one: Collective, other: Collective) -> bool:
    alike = one.op == other.op and one.inputs == other.inputs and one.dtypes == other.dtypes
    return not (alike and one.outputs == other.outputs) and signature(one) != signature(other)


def _last_arrival(calls: _Calls) -> float:
    return max(entry.at for entry in calls.values())

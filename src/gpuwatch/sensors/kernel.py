"""What the kernel says about a death: its log, and the cgroup's count of OOM kills."""

import re
import signal
import time
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from gpuwatch.model.jobs import Death
from gpuwatch.model.logs import Exit, Fault, Sign
from gpuwatch.sensors.kernel_log import KernelLog
from gpuwatch.system import procfs

_WINDOW = 5.0  # the most seconds that may lie between a death and the kernel's evidence for it


class KernelEvidence:
    def __init__(self, log: KernelLog) -> None:
        self._log, self.source = log, log.source
        self._signs: deque[tuple[float, Sign]] = deque(maxlen=256)
        self._oom_counts: dict[str, tuple[int, float | None]] = {}

    def poll(self, cgroups: Iterable[str]) -> None:
        now = time.monotonic()
        self._signs += (pair for pair in self._log.read() if isinstance(pair[1], Exit | Fault))
        counts = {}
        for cgroup in set(cgroups):
            kills = _oom_kills(cgroup)
            before, rose_at = self._oom_counts.get(cgroup, (kills, None))
            counts[cgroup] = kills, now if kills > before else rose_at
        self._oom_counts = counts

    def annotate(self, death: Death, cgroup: str | None, tids: Iterable[int]) -> Death:
        if death.code is not None and death.code >= 0:
            return death
        ids = {death.pid, *tids}
        for sign in (sign for at, sign in self._signs if abs(at - death.at) < _WINDOW):
            line = sign.message
            if isinstance(sign, Exit) and sign.pid == death.pid:
                return replace(death, code=sign.code, out_of_memory=True, kernel_line=line)
            if isinstance(sign, Fault) and sign.pid in ids:
                address = death.fault_address if sign.address is None else sign.address
                return replace(death, kernel_line=line, fault_address=address)
        rose_at = self._oom_counts.get(cgroup or "", (0, None))[1]
        if death.code == -signal.SIGKILL and rose_at and abs(rose_at - death.at) < _WINDOW:
            line = f"the oom_kill count of {cgroup} rose"
            return replace(death, out_of_memory=True, kernel_line=line)
        return death

    def close(self) -> None:
        self._log.close()


def _oom_kills(cgroup: str) -> int:
    for name in ("memory.events", "memory.oom_control"):
        try:
            if match := re.search(rb"^oom_kill (\d+)", procfs.read(f"{cgroup}/{name}"), re.M):
                return int(match[1])
        except OSError:
            continue
    return 0

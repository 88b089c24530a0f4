"""The parent of one trial's processes. It reports how they ended, and leaves none behind."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE = 3.0  # seconds that a failed process's peers may live on, so their stacks can be taken
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}


def keep(count: int, log: str, send: Callable[..., None]) -> int:
    """Fork `count` processes, in each of which this returns that process's rank.

    The calling process becomes their keeper, and never returns.
    """
    os.setsid()
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    pids = []
    for rank in range(count):
        if (pid := os.fork()) == 0:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            return rank
        pids.append(pid)
    send(root=pids[0] if count == 1 else os.getpid())
    codes = _wait(pids)
    send(codes=list(codes.values()))
    while len(codes) < count and signal.sigwait(_SIGNALS) != signal.SIGTERM:
        pass  # the runner orders the end, by SIGTERM, once it is done with the survivors
    _kill_descendants()
    os._exit(0)


def block_signals() -> set[int | signal.Signals]:
    """Blocks the signals that the keeper waits for, and returns the previous mask.

    It is called before the keeper is forked, so that an early order to stop is not lost.
    """
    return signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _wait(pids: list[int]) -> dict[int, int]:
    """Waits for the processes, and returns their exit codes by pid, in order of ending.

    Once one has failed, it waits only `_GRACE` seconds for the others.
    """
    codes: dict[int, int] = {}
    deadline = float("inf")
    while len(codes) < len(pids) and time.monotonic() < deadline:
        event = signal.sigtimedwait(_SIGNALS, 0.5)
        if event is not None and event.si_signo == signal.SIGTERM:
            _kill_descendants()
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in pids:
                    codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        if any(codes.values()):
            deadline = min(deadline, time.monotonic() + _GRACE)
    return codes


def _kill_descendants() -> None:
    """Kills every descendant of this process.

    This process is a subreaper, so orphans become its children. Killing its children until none is
    left therefore ends them all.
    """
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    os.kill(pid, signal.SIGKILL)
                time.sleep(0.005)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found

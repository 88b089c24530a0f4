"""Keeps the tail of a job's stderr, where Python prints an uncaught exception.

A file is simply read back. A pipe or terminal can't be, so a relay stands in between. The relay
is its own process and lives as long as the job does, so the job's writes work on if gpuwatch dies.
"""

import contextlib
import os
import select
import signal
import socket
import stat
import subprocess
import termios
import time

from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.system import procfs
from gpuwatch.system.helpers import FOR_THE_JOB

_TAIL = 1 << 16
_FLUSHED, _FINISHED = b"!", b"."
_KILLED = (
    b"gpuwatch: the relay of the job's stderr was killed, and a spare took over. Up to 4 KiB may "
    b"be missing, and errors after that point were not read.\n"
)


def is_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode)


class Relay:
    """Forks the relay process, which passes the job's stderr on and keeps its tail in `copy`.

    The job should be given `writer` in place of each descriptor in `replaces`.
    """

    def __init__(self, copy: int) -> None:
        terminal = os.isatty(2)
        reader, self.writer = _terminal_like(2) if terminal else os.pipe()
        # With 2>&1 both streams must go through the relay, or their lines would change order.
        shared = not terminal and os.path.sameopenfile(1, 2)
        self.replaces = (1, 2) if shared else (2,)
        self._control, theirs = socket.socketpair()
        alive, self._spare = _stand_by(reader)
        self._over = False
        if os.fork() == 0:
            try:
                kept = sorted({2, reader, copy, alive, theirs.fileno()})
                for low, high in zip((-1, *kept), (*kept, 1 << 20), strict=True):
                    if low + 1 < high:
                        os.closerange(low + 1, high)
                # An error means that the terminal has closed, or that stderr has no reader left.
                with contextlib.suppress(OSError):
                    _relay(reader, copy, theirs.fileno())
                theirs.send(_FINISHED)
            finally:
                os._exit(0)
        os.close(reader)
        os.close(alive)
        theirs.close()

    def flush(self) -> None:
        """Wait until all that the job has written so far is passed on."""
        answer = b""
        with contextlib.suppress(OSError):
            self._control.send(b"?")
        with contextlib.suppress(OSError):
            answer = self._control.recv(1)
        while not answer and self._spare and _is_copying(self._spare):
            time.sleep(0.02)
        if not answer and not self._over:
            with contextlib.suppress(OSError):
                os.write(2, _KILLED)
        self._over |= answer != _FLUSHED


def _is_copying(spare: int) -> bool:
    """Whether the spare `cat` is still passing output on.

    Once it has passed everything on, it either ends or blocks waiting for more to read.
    """
    with contextlib.suppress(OSError):
        for pid in (spare, *procfs.descendants(spare)):
            call = procfs.syscall(pid, pid)
            waits = call is not None and call.name in ("read", "wait4", "waitid")
            if not waits and procfs.stat(pid).state in "RSD":
                return True
    return False


def _stand_by(reader: int) -> tuple[int, int | None]:
    """Starts a spare `cat` that takes over the job's stderr if the relay dies.

    Without a reader, the job's next write would kill the job. Returns a descriptor for the relay to
    hold, whose closing wakes the spare, and the spare's pid. The spare is not a Python process and
    has no "gpuwatch" in its command line, so a `pkill` of either name leaves it alone.
    """
    waits, alive = os.pipe()
    ignored = " ".join(map(str, map(int, FOR_THE_JOB)))
    # The first cat writes to the job's stderr. If a write fails, as on a full disk, it exits with 1
    # and the second reads the rest into /dev/null. SIGPIPE ends both, so the job gets it too.
    script = f"trap '' {ignored}; read _ <&1; exec >&2 2>/dev/null; cat; [ $? = 1 ] && cat >&2"
    spare = None
    with contextlib.suppress(OSError):
        spare = subprocess.Popen(["/bin/sh", "-c", script], stdin=reader, stdout=waits, cwd="/").pid
    os.close(waits)
    return alive, spare


def _terminal_like(fd: int) -> tuple[int, int]:
    reader, writer = os.openpty()
    modes = termios.tcgetattr(fd)
    modes[1] &= ~termios.OPOST  # the real terminal does the newline translation
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    termios.tcsetwinsize(writer, termios.tcgetwinsize(fd))
    return reader, writer


def _relay(reader: int, copy: int, control: int) -> None:
    if os.isatty(reader):
        signal.signal(
            signal.SIGWINCH, lambda *_: termios.tcsetwinsize(reader, termios.tcgetwinsize(2))
        )
    watched = [reader, control]
    while True:
        ready = select.select(watched, [], [])[0]
        if control in ready:
            if not _asked(control):
                watched.remove(control)
                continue
            # The loop is bounded, as a process that the job left behind may keep writing.
            for _ in range(1024):
                if not select.select([reader], [], [], 0)[0] or not _pass_on(reader, copy):
                    break
            with contextlib.suppress(OSError):
                os.write(control, _FLUSHED)
        elif not _pass_on(reader, copy):
            return


def _asked(control: int) -> bool:
    """Reads one request to flush. False once the supervisor has gone.

    If the supervisor went in the middle of a request, the read fails instead of returning nothing.
    """
    try:
        return bool(os.read(control, 1))
    except OSError:
        return False


def _pass_on(reader: int, copy: int) -> bool:
    """Copies one chunk of the job's output to stderr and to `copy`. False at the end of it.

    It reads no more than stderr can accept at once, so that little is lost if the relay is killed.
    """
    select.select([], [2], [])
    data = os.read(reader, select.PIPE_BUF)
    with contextlib.suppress(OSError):  # losing gpuwatch's copy must not interrupt the job's output
        if os.fstat(copy).st_size > 16 * _TAIL:
            recent = tail(copy).encode()
            os.pwrite(copy, recent, 0)
            os.ftruncate(copy, len(recent))
        os.pwrite(copy, data, os.fstat(copy).st_size)
    rest = memoryview(data)
    while rest:
        select.select([], [2], [])  # someone may have made the descriptor non-blocking
        try:
            rest = rest[os.write(2, rest) :]
        except BlockingIOError:
            continue
        except BrokenPipeError:
            raise  # the job then gets SIGPIPE, as it would without gpuwatch
        except OSError:
            # Drop the data. Without gpuwatch, the job's write would fail and the job would go on.
            break
    return bool(data)

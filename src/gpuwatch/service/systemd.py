"""What the daemon tells systemd: its state, its signs of life, and its log lines' priority."""

import contextlib
import logging
import os
import socket
import sys

_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}


class Notifier:
    """Tells systemd of the daemon's state.

    It removes systemd's variables from the environment, so that no child process can notify systemd
    too.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period = os.environ.pop("WATCHDOG_USEC", "")
        ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog = int(period) / 1e6 if period.isdigit() and int(period) and ours else None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def send(self, *assignments: str) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                message = "\n".join(assignments).encode(errors="replace")
                self._socket.sendto(message, socket.MSG_DONTWAIT, self._address)


class _JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"<{_PRIORITIES.get(record.levelno, 6)}>{super().format(record)}"


def set_up_logging() -> None:
    """Logs to stderr, with a priority on each line for the journal, or else with the time.

    The journal adds the time itself, and reads the priority from the start of each line.
    """
    handler = logging.StreamHandler()
    stream = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])

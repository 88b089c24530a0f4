"""Wording shared by diagnoses and displays."""

import hashlib
import re
import signal
from collections.abc import Iterable

# Characters that JSON does not escape, but that a terminal may obey or that reorder or break a
# line.
BEYOND_JSON = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_CONTROLS = re.compile(f"[\x00-\x08\x0b-\x1f{BEYOND_JSON}\ud800-\udfff\ufffe\uffff]")
_MOST_PIDS = 8  # in one list


def plain(text: str) -> str:
    """Make a job's text safe for a terminal: control characters become visible escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """`plain`, with no line break or tab left either."""
    return text if text.isprintable() else plain(text).replace("\n", "\\n").expandtabs()


def digest(text: str, size: int = 4) -> str:
    """A short id that every process, on any host, works out alike. Stores and snapshots hold it."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def spans(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 -> "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


def who(members: Iterable[tuple[int | None, int | None]]) -> str:
    """Name (rank, pid) pairs: by rank where it is known, else by pid."""
    pairs = set(members)
    ranks = {rank for rank, _ in pairs if rank is not None}
    pids = sorted(pid for rank, pid in pairs if rank is None and pid is not None)
    parts = []
    if ranks:
        parts.append(f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}")
    if pids:
        more = f" and {len(pids) - _MOST_PIDS} more" * (len(pids) > _MOST_PIDS)
        parts.append(f"pid{'s' * (len(pids) > 1)} {', '.join(map(str, pids[:_MOST_PIDS]))}{more}")
    return " and ".join(parts) or "a process"


def by_pid(pids: Iterable[int]) -> str:
    return who((None, pid) for pid in pids)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def brief_time(seconds: float) -> str:
    """Formats a short time, such as that of a step or a part of a step."""
    return f"{seconds * 1000:.0f} ms" if seconds < 2 else f"{seconds:.1f} s"


def size(number: float | None) -> str:
    if number is None:
        return "?"
    return f"{number / 2**30:.1f} GiB" if number >= 2**30 else f"{number / 2**20:.0f} MiB"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_text(code: int) -> str:
    """How a process ended, in words. `code` is an exit status, or minus a signal's number."""
    return f"exited {code}" if code >= 0 else signal_name(-code)

"""What the benchmarks share. They start their jobs with the tests' helpers."""

import contextlib
import os
import shutil
import signal
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import processes

__all__ = ["installed", "processes", "sandbox", "spread", "table"]

# A benchmark that is told to end unwinds as on Ctrl-C, so that it ends the processes it started.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def installed(program):
    found = shutil.which(program, path=f"{processes.BIN}:{os.environ['PATH']}")
    return found or sys.exit(f"this needs {program} on the PATH")


@contextlib.contextmanager
def sandbox():
    with (
        tempfile.TemporaryDirectory(prefix="gw") as directory,
        contextlib.closing(processes.Sandbox(directory)) as box,
    ):
        yield box


def spread(values, digits=1):
    """The median, and the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(*heading):
    """Print a Markdown table's heading, and return the function that prints a row."""

    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    row(*heading)
    row(*["---"] * len(heading))
    return row

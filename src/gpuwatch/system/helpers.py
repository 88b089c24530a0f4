"""How gpuwatch starts its own helper processes."""

import os
import signal
import sys
from collections.abc import Sequence

SUPERVISOR = "gpuwatch.capture.supervisor"


def helper_command(module: str) -> list[str]:
    # -P keeps the working directory, which may be a job's, off the import path.
    return [sys.executable, "-P", "-m", module]


# Signals that are meant for a job. By default they would also end the helpers in its process group.
FOR_THE_JOB = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1),
    *(signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGVTALRM, signal.SIGPROF),
    *(signal.SIGPWR, signal.SIGIO, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
)


def is_helper(arguments: Sequence[str]) -> bool:
    """Whether a Python command line is gpuwatch's own, or one of its helpers'."""
    first = [os.path.basename(argument) for argument in arguments[:4]]
    return any(word == "gpuwatch" or word.startswith("gpuwatch.") for word in first[1:])

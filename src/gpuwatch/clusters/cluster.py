"""The interface that Slurm and Kubernetes both implement, and helpers to run their commands."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Finding

LAUNCH = 30  # seconds that a command such as srun or kubectl may take


class Sender(NamedTuple):
    """A command that prints snapshots."""

    command: tuple[str, ...]
    covers: frozenset[str]  # the nodes or pods whose snapshots it prints
    otherwise: tuple["Sender", ...] = ()  # the senders to try if this one sends nothing


class Layout(NamedTuple):
    """The job's members at present: how to reach those that run, and what became of the rest."""

    senders: Sequence[Sender]
    absent: Mapping[str, str] = {}  # the members that are not running, and why
    failures: Sequence[Finding] = ()  # the failures that the scheduler knows of


class JobEndedError(UserError):
    pass


class Cluster(Protocol):
    title: str
    noun: str  # what its members are called: "node" or "pod"
    environment: dict[str, str]

    def look(self, flags: Sequence[str], limit: float | None) -> Layout:
        """Finds the job's members. The senders get `flags`, and may run for `limit` seconds."""

    def remedy(self, complaint: str) -> str:
        """What to do about members that sent nothing."""


def ask(command: Sequence[str], environment: Mapping[str, str]) -> tuple[bytes | None, str]:
    """Runs a command. Returns its stdout, or None if it failed, and the end of its stderr."""
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=LAUNCH
        )
    except subprocess.TimeoutExpired:
        return None, f"{command[0]} did not finish in time"
    except OSError as error:
        remedy = "Run this where it is installed."
        raise UserError(f"can't run {command[0]}: {error.strerror}. {remedy}") from None
    return None if done.returncode else done.stdout, last_words(done.stderr.splitlines())


def last_words(lines: Sequence[bytes]) -> str:
    said = dict.fromkeys(filter(None, (line.decode(errors="replace").strip() for line in lines)))
    return "; ".join(list(said)[-3:])[:600]

"""How processes ended, and verdicts on which ending caused the others."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuwatch.model.hangs import HangVerdict
from gpuwatch.model.incidents import Severity
from gpuwatch.model.jobs import Death, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import Exit, Form, Noted, Raised, Sign, Thread
from gpuwatch.model.messages import Role
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack, user_frame

_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGQUIT)


def request_behind(code: int | None) -> int | None:
    """The signal by which a process was asked to end, if its exit status shows one."""
    by_shell = {128 + signal.SIGINT: signal.SIGINT, 128 + signal.SIGTERM: signal.SIGTERM}
    return -(code or 0) if -(code or 0) in _REQUESTS else by_shell.get(code or 0)


class Observed(Exit, kw_only=True):
    """An exit that gpuwatch saw itself."""

    death: Death


@dataclass(eq=False)
class Failure:
    """One process's failure, put together from every report of it.

    The reports come from the process itself, its launcher, the kernel and gpuwatch.
    """

    sign: Sign  # the first report
    rank: int | None
    pid: int | None
    host: str | None
    code: int | None = None  # the exit status, or minus the signal
    role: Role = "own"
    error: str = ""
    message: str = ""
    address: int | None = None
    native: list[Frame] = field(default_factory=list)
    python: list[Frame] = field(default_factory=list)  # the frames of its Python traceback
    threads: list[Thread] = field(default_factory=list)
    forms: set[Form] = field(default_factory=set)
    first: bool = False  # its launcher, or gpuwatch, saw it fail first
    confirmed: bool = False  # its exit was seen from outside the process
    kernel_line: str | None = None
    oom_kill: Exit | None = None
    death: Death | None = None  # if gpuwatch saw it

    @property
    def raised(self) -> bool:
        return isinstance(self.sign, Raised) and "dataloader" not in self.forms

    @property
    def silent(self) -> bool:
        """Whether the process printed nothing about its failure, so that only its exit is known."""
        return isinstance(self.sign, Exit)

    @property
    def site(self) -> Frame | None:
        """The user's line, as far as a log or the tracer gives it."""
        if self.silent and self.death is not None and self.death.left_at is not None:
            return self.death.left_at
        threads = sorted(self.threads, key=lambda thread: not thread.current)
        return user_frame(self.python or (threads[0].frames if threads else ()))

    @property
    def stack(self) -> ProcessStack | None:
        """The stacks that the tracer captured, or else those that the process printed.

        The thread that failed comes first.
        """
        if self.death is not None and self.death.stack is not None and not self.raised:
            return self.death.stack
        current = next((thread for thread in self.threads if thread.current), None)
        frames = (*self.native, *self.python, *(current.frames if current else ()))
        name = current.name if current else None
        threads = [ThreadStack(None, name, True, frames=frames)] if frames else []
        others = (thread for thread in self.threads if thread is not current)
        threads += (ThreadStack(None, t.name, frames=tuple(t.frames)) for t in others)
        return ProcessStack(self.rank, self.pid, tuple(threads), self.host) if threads else None

    def before(self, other: "Failure") -> bool:
        return self.sign.file == other.sign.file and self.sign.line < other.sign.line


class Ending(Enum):
    CRASHED = auto()
    RAISED = auto()
    EXITED = auto()  # with an error, and no traceback
    KILLED = auto()
    OUT_OF_MEMORY = auto()
    STOOD_STILL = auto()  # the process made no progress until a timeout ended it
    VANISHED = auto()  # the process is gone, and the kernel did not say how it ended


class Fate(NamedTuple):
    """What kind of end a failure was, and the signature by which its repeats are known."""

    failure: Failure
    ending: Ending
    kind: Kind
    signature: str  # the same each time that this failure recurs
    frame: Frame | None
    signal: int | None = None


class DeathCause(Enum):
    OWN_FAILURE = auto()
    # A line matches the table of known failures, and no process reported a failure of its own.
    KNOWN = auto()
    FAILED_TEST = auto()
    HANG = auto()  # the processes died of a timeout, or of a mismatch between their calls
    LEFT_EARLY = auto()
    DISAGREED = auto()  # the ranks' calls differed, and the message does not say which was wrong
    NOT_ALL_JOINED = auto()
    LOST_PEER = auto()
    WATCHDOG_STUCK = auto()
    TIMER_FIRED = auto()
    ENDED_BY_SLURM = auto()
    UNEXPLAINED_ABORT = auto()
    UNEXPLAINED_EXIT = auto()


class DeathVerdict(Struct, frozen=True):
    kind: Kind
    cause: DeathCause
    sign: Sign  # where the evidence begins
    failures: Sequence[Failure] = ()  # the failures that this explains, the earliest first
    # The fate of the first of `failures`, if that process failed by itself.
    fate: Fate | None = None
    culprits: Sequence[Fate] = ()
    leavers: Sequence[RankState] = ()  # ranks that exited normally, but too soon
    hang: HangVerdict | None = None
    first_failed_rank: int | None = None
    test: str | None = None
    severity: Severity = "critical"
    known: Noted | None = None

    def explained_by(self, hang: HangVerdict) -> "DeathVerdict":
        """This verdict, with its cause replaced by a hang that the Flight Recorders show."""
        return replace(
            self,
            kind=hang.kind,
            cause=DeathCause.HANG,
            hang=hang,
            fate=None,
            culprits=(),
            known=None,
        )

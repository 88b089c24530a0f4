"""What a log can say about a failure. Readers fill a sign in as its lines arrive."""

from collections.abc import Hashable, Sequence
from enum import StrEnum, auto
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from gpuwatch.model.gpu_faults import meaning_of
from gpuwatch.model.gpus import GpuEvent, Reset
from gpuwatch.model.known import Known
from gpuwatch.model.stacks import Frame

# How many lines count as the end of a log. All of these are read, and even a mild error in them
# counts.
NEAR_THE_END = 150
# Who printed a sign, or in which of its formats.
Form = Literal[
    "", "python", "cut", "bare", "recorded", "dataloader",
    "faulthandler", "timer", "ucx", "mpi", "absl", "mxnet", "terminate", "watchdog", "check",
    "torchrun", "spawn", "mpirun", "srun", "slurm", "shell", "wrapper", "kernel", "observed",
    "scheduler",
    "counters", "error", "expired", "heartbeat", "xid", "amdgpu",
]  # fmt: skip


class Speaker(NamedTuple):
    """The process that wrote a line, as far as the line's prefixes identify it."""

    # From torch's own prefix, which its C++ code puts only on the first line of a message.
    rank: int | None = None
    mpi_rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # the task's number, from `srun --label`
    pid: int | None = None
    host: str | None = None
    label: str | None = None  # a container or a CI job
    service: int | None = None  # syslog's pid, which may be that of the writer's parent

    @property
    def stream(self) -> "Speaker":
        return self if self.rank is None else self._replace(rank=None)


NOBODY = Speaker()


class Sign(Struct, kw_only=True):
    form: Form = ""
    speaker: Speaker = NOBODY
    file: str = ""
    line: int = 0
    clock: str = ""  # "YYYY-MM-DD hh:mm:ss.f", with zeros for what its stamp leaves out
    test: str | None = None  # the failed test whose report contains this sign
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    error: str = ""  # an exception's class
    message: str = ""
    frames: list[Frame] = []  # innermost first
    harmless: bool = False

    @property
    def last_line(self) -> int:
        return self.line

    @property
    def likeness(self) -> Hashable:
        subject = self.speaker, self.rank, self.pid, self.test
        return type(self), self.form, subject, self.error, self.harmless, tuple(self.frames[:3])

    @property
    def weight(self) -> int:
        return len(self.frames) + len(self.message) // 100


class Thread(NamedTuple):
    current: bool
    name: str | None
    frames: list[Frame]


class Fault(Sign, kw_only=True):
    """A process's own report of a fatal signal. `frames` are native."""

    signal: int | None = None
    address: int | None = None
    threads: list[Thread] = []
    doubtful: bool = False  # a stack with no heading, which may have been printed on request

    @property
    def likeness(self) -> Hashable:
        python = tuple(frame for t in self.threads if t.current for frame in t.frames[:3])
        return super().likeness, self.signal, python, tuple(self.frames[3:8])

    @property
    def weight(self) -> int:
        return len(self.frames) + sum(len(thread.frames) for thread in self.threads)


class Standstill(Fault, kw_only=True):
    """A report from a timer that found a process making no progress."""


class Raised(Sign, kw_only=True):
    """A Python traceback. `error` is empty if the log ends inside it."""

    uncaught: bool = False  # printed by torch's excepthook, or relayed by a launcher
    # The traceback starts at the main module, as that of an uncaught exception does.
    rooted: bool = False
    excused: bool = False  # the line before it, or its logger's level, says that it is handled
    retried: bool = False  # a line just after it says that the program retries or carries on
    logged: bool = False  # a logger printed it, or the line before says that it was caught
    mixed: bool = False  # other processes' tracebacks are interleaved with its lines
    doubtful: bool = False  # set by the diagnosis, if it is unclear whether its process lived on
    end: int = 0  # its last line
    first_of_chain: "Raised | None" = None  # the exception whose handling led to this one

    @property
    def last_line(self) -> int:
        return self.end or self.line


class Exit(Sign, kw_only=True):
    """A launcher's, a shell's or the kernel's report of how a process ended."""

    code: int = 0  # the exit status, or minus the signal
    task: int | None = None
    first: bool = False  # the first failure that its launcher saw
    ended_by_launcher: bool = False  # the process ended after its launcher had begun to end the job
    out_of_memory: bool = False
    # The cgroup whose memory ran out: "" if it is not named, and None if the whole machine's memory
    # ran out.
    cgroup: str | None = None


class Watchdog(Sign, kw_only=True):
    """What NCCL's watchdog says of one rank in one group. `seq` is the call that timed out.

    nccl2 gives no number, and its timeouts have the form "expired".
    """

    group: str | None = None
    default_group: bool | None = None
    group_rank: int | None = None
    seq: int | None = None
    op: str | None = None
    sizes: tuple[int, int] | None = None
    timeout: float | None = None
    enqueued: int | None = None
    started: int | None = None  # -1 unless NCCL's timing is on
    completed: int | None = None

    @property
    def likeness(self) -> Hashable:
        return self.speaker, self.group, self.group_rank, self.seq


class FailedTest(Sign, kw_only=True):
    """A test that failed.

    `test` is its title in the test runner's report, and `name` is its full name, once that is seen.
    """

    name: str = ""

    @property
    def likeness(self) -> Hashable:
        return self.name, self.test


class GpuError(Sign, kw_only=True):
    address: str = ""
    uuid: str | None = None
    xid: int | None = None
    ring: str | None = None
    reset: Reset | None = None
    memory_lost: bool = False
    of_switch: bool = False

    def event(self, at: float = 0.0) -> GpuEvent:
        where = self.uuid, self.address or None, self.pid
        amd = self.ring, self.reset, self.memory_lost
        return GpuEvent(self.xid, *where, self.message, at, *amd, self.of_switch)

    @property
    def likeness(self) -> Hashable:
        return self.address, self.xid, self.pid, meaning_of(self.event())


class Noted(Sign, kw_only=True):
    """A line that the table of known failures has an entry for."""

    known: Known
    facts: dict[str, str]
    quiet: bool = False  # it was logged as a warning, or at a lower level
    own: bool = False  # the match is in a failure's own error message, not in a separate line

    @property
    def likeness(self) -> Hashable:
        return self.known.name, self.speaker, self.harmless


class Suspect(Sign, kw_only=True):
    """A line that looks like trouble. `error` is set if it reads as an exception."""

    text: str
    gravity: int  # 1 for a worrying word, 2 for an error, 3 for what reads as an exception


S = TypeVar("S", bound=Sign)


class Landmark(StrEnum):
    """What a line shows of a job's course. landmarks.toml has the words for most of these."""

    START = auto()  # a new run begins here
    REPEAT = auto()  # the log's first lines come again, or the job says that it resumes
    PREFACE = auto()  # the scheduler's report above this line is about the output below it
    SETUP = auto()
    WORK = auto()
    BAR = auto()  # a progress bar, which a dying process draws once more
    # The program itself says that it has finished. A batch script's saying so does not count.
    DONE = auto()
    LIFE = auto()  # output that shows only that the program is still running
    SHUTDOWN = auto()  # a server begins to shut down
    SIGNALLED = auto()  # a launcher or a scheduler was told to end the job
    CANCELLED = auto()  # a person cancelled the job
    LAUNCHED = auto()  # torchrun ended a process, or saw it fail
    SIZE = auto()  # the line gives the size of a process group
    WEB_PAGE = auto()
    DUMP = auto()  # the line is part of a Flight Recorder dump that was printed as text


class Mark(NamedTuple):
    line: int
    what: Landmark
    text: str = ""  # the line's text, starting at the words that make it a landmark
    rank: int | None = None
    clock: str = ""
    number: int | None = None  # the number of a step, or the size of a group
    total: int | None = None  # how many steps there are in all
    flushed: bool = False  # a logger or a bar wrote it, so it can't have waited in a buffer


class Log(Struct):
    """What one file says, or one run's part of it."""

    name: str
    signs: list[Sign] = []
    marks: list[Mark] = []  # in the order of their lines, and only of the lines that were sampled
    suspects: list[Suspect] = []  # as with the marks, only those of sampled lines
    first_line: int = 1
    lines: int = 0  # the number of its last line
    title: str | None = None  # the job's name
    owner: int | None = None  # the one rank that wrote it
    overflowed: bool = False  # it had more signs than were kept
    passed_over: str | None = None  # what part of it was not read

    def marked(self, *kinds: Landmark) -> list[Mark]:
        return [mark for mark in self.marks if mark.what in kinds]

    @property
    def world_size(self) -> int | None:
        """The largest group size that the log mentions.

        Subgroups' sizes are logged in the same words, so a smaller size says nothing of the world.
        """
        return max((mark.number or 0 for mark in self.marked(Landmark.SIZE)), default=0) or None

    @property
    def launched(self) -> int:
        return len(self.marked(Landmark.LAUNCHED))

    def of(self, kind: type[S]) -> list[S]:
        return [sign for sign in self.signs if type(sign) is kind and not sign.harmless]


def times_of(signs: Sequence[Sign]) -> list[str]:
    """The signs' time stamps, without the year or the date if any stamp lacks it.

    The list is empty unless every sign has a stamp.
    """
    clocks = [sign.clock for sign in signs]
    missing = (part for part in ("0000-00-00 ", "0000-") for c in clocks if c.startswith(part))
    start = len(next(missing, ""))
    return [clock[start:] for clock in clocks] if all(clocks) else []

"""What a quiet thread waits for, and the exception that it is dealing with.

Snapshots hold these as they are, so a field may be added but never changed.
"""

from enum import StrEnum, auto

from gpuwatch.model.messages import role_of
from gpuwatch.model.secrets import Masked
from gpuwatch.model.stacks import Frame


class Blocker(StrEnum):
    """What a thread is blocked on. The values are public, as a culprit's `blocked_on.kind`."""

    FILE_LOCK = auto()  # flock or fcntl, which the kernel releases when the holder ends
    LOCK_FILE = auto()  # a file whose mere existence is the lock
    MISSING_FILE = auto()
    FILE = auto()  # the file system does not answer
    PIPE = auto()
    SOCKET = auto()
    TERMINAL = auto()
    DEBUGGER = auto()
    CHILD = auto()
    WORKER = auto()  # a worker of a DataLoader or of a pool
    TASK = auto()  # an asyncio task
    STORE_KEY = auto()
    DATABASE = auto()  # an SQLite file that another process has locked
    THREAD = auto()
    MUTEX = auto()
    GIL = auto()
    LOCK = auto()  # a Python lock, or any other lock that is not a glibc mutex
    SIGNAL = auto()  # an event, a condition, a queue or a future
    SPIN = auto()
    SLEEP = auto()
    OTHER = auto()


class Party(Masked, frozen=True, omit_defaults=True):
    """The process, thread or task that another waits for.

    For another user's process, only the pid and the program are read.
    """

    pid: int
    program: str
    tid: int | None = None  # set when one thread is meant
    thread: str | None = None  # that thread's name
    frame: Frame | None = None
    working: bool = False  # it, or a process below it, uses the CPU
    stopped: bool = False
    # The kernel's name for the process, such as "srun" when `program` is the script that srun runs.
    executable: str = ""
    # Seconds since it last worked, if it was seen to work earlier in this wait.
    worked_ago: float | None = None
    task: str | None = None  # its function, when an asyncio task is meant


class Ended(Masked, frozen=True, omit_defaults=True):
    """A thread, a task or a worker that should have ended a wait, and has died."""

    name: str  # such as "thread prefetch"
    cause: str  # its exception, its signal or its exit status
    frame: Frame | None = None


class Obstacle(Masked, frozen=True, omit_defaults=True):
    """One link of a chain. The next link is what this one's holder waits for in turn."""

    kind: Blocker
    target: str | None = None
    holder: Party | None = None
    presumed: bool = False  # nothing records a holder, and this is the likeliest thread
    # A timeout may end the wait; on a socket, only a timeout of a few seconds counts.
    timed: bool = False
    closes_cycle: bool = False  # its holder is earlier in the chain
    holder_gone: bool = False
    forked: bool = False  # the waiter's memory began as a copy of its parent's
    writing: bool = False
    stage: str | None = None  # a socket's state: "connecting", "unaccepted" or "listening"
    mount: str | None = None
    age: float | None = None  # of a lock file or a spin, in seconds
    stirs: bool = False  # a spin's native stack keeps changing, so it may be work
    predates: bool = False  # the lock file is older than the process that waits for it
    own_alarm: bool = False  # the socket is the one through which an event loop wakes itself
    nobody_left: bool = False  # no thread, task or process remains that could end the wait
    ends_in: float | None = None  # for a sleep, an upper bound on the seconds that were left
    ended: Ended | None = None
    for_requests: bool = False  # only a client can end the wait, as on a listening socket
    # Whatever should end the wait has ended, and no code that still runs seems able to end it.
    in_vain: bool = False
    unread: int = 0  # the bytes that were sent on the socket, and that its peer has yet to take
    wakeups: int = 0  # how often the waiter on a socket was woken, if it is not the lead thread
    # On a chain's first link: seconds since a thread, task or child that might end the wait moved.
    stirred_ago: float | None = None


class Thrown(Masked, frozen=True, omit_defaults=True):
    error: str
    message: str = ""
    frame: Frame | None = None  # where it was raised
    uncaught: bool = False
    # The exception has put the thread in a `finally` block or an `__exit__`.
    in_cleanup: bool = False

    @property
    def is_interrupt(self) -> bool:
        """Whether it came from Ctrl-C or a launcher's signal, and so is not the program's fault."""
        return role_of(self.error, "") == "interrupt"

    def __str__(self) -> str:
        return (f"{self.error}: {self.message}" if self.message else self.error)[:200]


# The holders of these belong to the waiter's own program: its threads, tasks and children.
WITHIN_PROGRAM = frozenset(
    {Blocker.WORKER, Blocker.CHILD, Blocker.THREAD, Blocker.TASK}
    | {Blocker.MUTEX, Blocker.GIL, Blocker.LOCK}
)

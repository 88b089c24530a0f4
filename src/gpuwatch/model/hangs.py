"""Verdicts on a job that does not move, before they are put into words."""

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.model.collectives import Collective
from gpuwatch.model.incidents import Severity
from gpuwatch.model.jobs import Call, JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Obstacle
from gpuwatch.model.stacks import Frame, is_plumbing, is_user_frame
from gpuwatch.model.streams import Launch

# The factor between the delays of a hang's alerts. A wait that may be work becomes a warning after
# this many times `stall_after`, and a warning becomes critical after this many times its own delay.
PATIENCE = 6


class HangSettings(NamedTuple):
    stall_after: float = 10.0
    mute_commands: tuple[str, ...] = ()
    mute_sites: tuple[str, ...] = ()


class Certainty(IntEnum):
    """How sure it is that a chain of waits is a hang, with the surest value first.

    It depends on what the chain ends in, and decides how soon to warn.
    """

    PROVED = auto()
    SUSPECTED = auto()
    COULD_BE_WORK = auto()
    UNSEEN = auto()  # the chain ends at a rank on another host, which may be at work
    IS_WORK = auto()


class Via(Enum):
    """How one process waits for another."""

    CALL = auto()  # a collective, a transfer or a rendezvous
    HOLDER = auto()  # the other process holds a lock, or the far end of a pipe
    STORE = auto()
    REPLY = auto()
    CHILD = auto()
    TEARDOWN = auto()
    BACKWARD = auto()  # in the backward pass, where DDP reduces gradients with no record
    GPU = auto()  # through its GPU, whose kernel may be a collective that left no entry
    # Most ranks are stopped at the same place in the code, so they are taken to wait for the rest.
    SAME_PLACE = auto()


class Wait(NamedTuple):
    """An edge of the wait-for graph."""

    since: float
    on: frozenset[int] = frozenset()  # whom it waits for, as indexes in job.processes
    remote: tuple[int, ...] = ()  # ranks on other hosts that it may be waiting for
    entry: Collective | None = None
    call: Call | None = None
    exact: bool = True  # `on` is known, rather than "whoever is not waiting"
    lagging: bool = False  # a peer has already completed the call that this rank is still in
    incomplete: bool = False  # some of `on` have not even enqueued their part
    launch: Launch | None = None  # for a wait on the GPU
    # The ranks whose GPUs have not started the call, although other ranks' GPUs have.
    unstarted: frozenset[int] = frozenset()
    obstacle: Obstacle | None = None  # for a wait on a lock or a pipe that another rank holds
    via: Via = Via.CALL
    certainty: Certainty = Certainty.PROVED  # no verdict that rests on this edge is surer

    @property
    def is_transfer(self) -> bool:
        return self.entry.p2p if self.entry else self.call is not None and self.call.kind == "p2p"

    @property
    def is_starting(self) -> bool:
        return self.call is not None and self.call.kind == "rendezvous"


class Cause(Enum):
    # The ranks disagree.
    DIFFERENT_CALLS = auto()
    DIFFERENT_SIZES = auto()
    DIFFERENT_DTYPES = auto()
    # gloo aborted the rank for passing too little data, before its call could be read.
    PASSED_TOO_LITTLE = auto()
    DIFFERENT_CALL_ON_STACK = auto()
    DIFFERENT_GROUPS = auto()
    CYCLE = auto()
    CROSSED_CALLS = auto()  # some are in a collective, and the rest in transfers
    CALL_AFTER_THE_END = auto()
    # The chain ends at a process that waits for no other.
    EXITED = auto()
    STOPPED = auto()
    BLOCKED = auto()  # the process's obstacles say what it is blocked on
    LOOPS_WITHOUT_WORK = auto()
    WORKING = auto()
    AWAITS_OWN_GPU = auto()
    BEHIND_IN_NCCL = auto()
    NEVER_CALLED = auto()  # the evidence can't show what it did instead
    NO_DUMP = auto()
    # From a log: the rank is the only one that printed nothing, or a barrier's error names it.
    NEVER_CAME = auto()
    HUNG_IN_CUDA = auto()
    # The chain ends in a call that every rank in view has made.
    GPU_NOT_THERE_YET = auto()
    LAGGING = auto()
    MISSING_ELSEWHERE = auto()
    OUT_OF_STEP_AT_START = auto()
    START_DOES_NOT_FINISH = auto()
    CONNECTING = auto()
    ALL_ENQUEUED = auto()
    ALL_PRESENT = auto()
    TRANSFERRING = auto()
    # A time limit ran out, and nothing shows whose fault it was.
    CALL_TOO_MANY = auto()
    ALL_TIMED_OUT = auto()
    LATE_RANK_UNKNOWN = auto()
    OUT_OF_TIME = auto()


class Basis(Enum):
    """The evidence by which the culprits of a mismatch were chosen."""

    MAJORITY = auto()
    EXCEPTION = auto()
    PATTERN = auto()


class Branch(Struct, frozen=True):
    """The frames that led one rank to its call, from where its stack differs from another's."""

    index: int  # in job.ranks
    call: Collective
    frames: Sequence[Frame]  # outermost first

    @property
    def line(self) -> Frame | None:
        """The frame to show for this branch.

        That is the first frame of the user's own code at or below the point where the stacks part.
        Failing that, it is the framework's frame at that point, unless that only passes the call
        on.
        """
        own = (frame for frame in self.frames if is_user_frame(frame))
        return next(own, None) or (None if is_plumbing(self.frames[0]) else self.frames[0])


class Swallowed(NamedTuple):
    """An exception that a suspected rank survived, and that may have made it skip a call."""

    rank: int | None
    text: str
    frame: Frame | None = None  # where it was raised, if the rank is still handling it


class Reason(NamedTuple):
    """One thing that holds a job up. `ranks` and `unseen` are its culprits."""

    kind: Kind
    cause: Cause
    ranks: Sequence[RankState] = ()
    wait: Wait | None = None  # the wait of one of the ranks that it holds up
    certainty: Certainty = Certainty.SUSPECTED
    unseen: Sequence[int] = ()  # the numbers of culprits for which there is no RankState
    others: Sequence[RankState] = ()  # ranks that are involved, but not to blame
    basis: Basis = Basis.MAJORITY

    def unless_work(self, could_be_work: bool = True) -> "Reason":
        return self.at_most(Certainty.COULD_BE_WORK) if could_be_work else self

    def at_most(self, certainty: Certainty) -> "Reason":
        return self._replace(certainty=max(self.certainty, certainty))


class Stall(NamedTuple):
    reasons: Sequence[Reason]
    since: float


class HangVerdict(Struct, frozen=True):
    job: JobState
    now: float
    kind: Kind
    reasons: Sequence[Reason]
    severity: Severity = "critical"
    waits: Mapping[int, Wait] = {}  # by index in job.processes
    calls: Mapping[int, Collective] = {}  # the calls that disagree, by index in job.processes
    # A culprit's branch, then that of a rank which it disagrees with.
    branches: Sequence[Branch] = ()
    # The function of a second thread that makes calls on the same group as the main thread.
    thread: Frame | None = None
    swallowed: Swallowed | None = None
    waited: float | None = None
    warning_in: float | None = None  # seconds until a wait that may be work becomes a warning
    timeout_in: float | None = None
    unseen: bool = False  # the job may be waiting for a rank on another host
    timed_out: bool = False
    timeout: float | None = None  # the timeout that ran out, in seconds
    not_ruled_out: Sequence[int] = ()  # ranks that left no evidence either way
    stale: frozenset[int] = frozenset()  # indexes of ranks that went on after their dumps

    @property
    def proved(self) -> bool:
        return self.timed_out or self.reasons[0].certainty is Certainty.PROVED

    @property
    def spoils_results(self) -> bool:
        """Whether the ranks' calls disagreed without hanging, so that results may be wrong."""
        return bool(self.calls) and self.waited is None and not self.timed_out

    @property
    def blamed(self) -> set[int | None]:
        return {n for r in self.reasons for n in (*(rank.rank for rank in r.ranks), *r.unseen)}


class Doubt(Enum):
    """Why dumps give no verdict."""

    TAKEN_APART = auto()
    WAITS_TOO_YOUNG = auto()
    NOTHING_UNFINISHED = auto()
    WENT_ON_ELSEWHERE = auto()
    # The values from here on mean that the dumps can't rule out a hang. `NoVerdict.blind` relies on
    # this order.
    MAY_HAVE_STOPPED_SINCE = auto()
    DUMPS_MISSING = auto()
    MAY_BE_DEADLOCKED_UNSEEN = auto()
    MAY_WORK_TOGETHER_UNSEEN = auto()
    STUCK_OR_DUMPED_EARLIER = auto()
    CYCLE_OR_BUSY_GPUS = auto()


class NoVerdict(NamedTuple):
    doubt: Doubt
    ranks: Sequence[int | None] = ()

    @property
    def blind(self) -> bool:
        return self.doubt.value >= Doubt.MAY_HAVE_STOPPED_SINCE.value

"""How fast a job goes, and which of its ranks holds the others up.

Snapshots hold `Pace` and its parts as they are, so a field may be added but never changed.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gpuwatch.model.stacks import Frame

# The time watched is split into this many parts, and lateness counts only if it shows in each.
THIRDS = 3
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=1 << 20)]


class Beat(NamedTuple):
    """What repeats of one call have in common, as far as is known without decoding each."""

    group: str
    name: int  # a number that identifies the operation
    elements: int = 0  # the element count of its first tensor
    transfer: bool = False
    blocks: bool = False  # the call does not return until every member has made it


class Arrivals(NamedTuple):
    """Consecutive calls of one rank, with their times by the host's wall clock, in ns."""

    times: Sequence[int]
    seqs: Sequence[int]
    beats: Sequence[Beat]


class Doing(Enum):
    """What a sampled stack shows. The values are stored."""

    CODE = "code"
    LOADER = "loader"
    BACKWARD = "backward"
    GPU_WAIT = "gpu"
    PEER_WAIT = "peers"


class Place(Struct, frozen=True):
    frames: tuple[Frame, ...]  # the user's own, innermost first
    doing: Doing
    samples: Count


class Profile(Struct, frozen=True, omit_defaults=True):
    """Where one rank's lead thread spent its time. Shares are of that time."""

    samples: Count
    places: tuple[Place, ...]
    # The share spent waiting for peers or its GPU, in each third of the time watched.
    waiting: tuple[Share, Share, Share]
    queued: float = 0.0  # the share in which it was runnable but had no core
    throttled: float = 0.0  # the share in which its cgroup had used up its CPU quota
    in_disk_wait: float = 0.0


class RankPace(Struct, frozen=True, omit_defaults=True):
    rank: int | None
    pid: int
    host: str = ""
    waiting_share: float | None = None
    # How much later it is than the median of the other ranks, per step.
    late_seconds: float | None = None
    # The share of its time that it would wait if every call blocked its host.
    lead_share: float | None = None
    # Its lateness as a share of the step time: first for the median step, then over all steps.
    late_shares: tuple[float, float] | None = None
    profile: Profile | None = None
    gpu: int | None = None  # the index of its GPU
    gpu_model: str | None = None
    # The SM clock of its GPU while that was busy, in each third of the time watched.
    clocks: tuple[Annotated[float, Meta(gt=0)], ...] = ()
    gpu_busy: float | None = None  # its GPU's utilisation, from 0 to 1
    throttles: tuple[str, ...] = ()
    watts: float | None = None
    # The share of its GPU's time that went on collectives, by NCCL's timing, in each third of the
    # time watched.
    in_collectives: tuple[float, ...] = ()


class Pace(Struct, frozen=True, omit_defaults=True):
    step_seconds: float | None = None
    usual_step_seconds: float | None = None  # set only while steps take markedly longer than this
    steps: tuple[float, ...] = ()  # step times, spread evenly over the job's life
    ranks: tuple[RankPace, ...] = ()
    lost_share: float | None = None
    pending: bool = False  # a suspect's stacks are being sampled, and a verdict may follow
    sampling: bool = False  # its ranks' stacks are being sampled, for comparison with other hosts'


class Basis(Enum):
    ARRIVALS = auto()
    SAMPLES = auto()
    TIMINGS = auto()
    CLOCKS = auto()


class Slowdown(Enum):
    LOADER = auto()
    DISK = auto()
    QUOTA = auto()
    CORES = auto()
    GPU = auto()


class Excess(NamedTuple):
    """A line at which a rank spends time that its peers don't."""

    frame: Frame
    doing: Doing
    own: float
    others: float


class Straggler(Struct, frozen=True):
    basis: Basis
    # The late ranks, the worst first; empty if different ranks are late in turn.
    culprits: Sequence[RankPace]
    lost_share: float
    others: Sequence[RankPace] = ()
    excess: Excess | None = None
    slowdown: Slowdown | None = None
    slowdown_share: float = 0.0

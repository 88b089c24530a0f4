"""How fast a job goes, and which of its ranks holds the others up.

Snapshots hold `Pace` and its parts as they are, so a field may be added but never changed.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gpuwatch.model.stacks import Frame

THIRDS = 3  # lateness counts only if it shows in each of so many parts of the time watched
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=1 << 20)]


class Beat(NamedTuple):
    """What repeats of one call have in common, as far as is known without decoding each."""

    group: str
    name: int  # stands for the operation
    elements: int = 0  # of its first tensor
    transfer: bool = False
    blocks: bool = False  # the host is held until every member has come


class Arrivals(NamedTuple):
    """A run of a rank's calls, with none left out. Times are by the host's wall clock, in ns."""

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
    waiting: tuple[Share, Share, Share]  # for peers or its GPU, in each third
    queued: float = 0.0  # it could run, and had no core
    throttled: float = 0.0  # its cgroup had used up its CPU quota
    in_disk_wait: float = 0.0


class RankPace(Struct, frozen=True, omit_defaults=True):
    rank: int | None
    pid: int
    host: str = ""
    waiting_share: float | None = None
    late_seconds: float | None = None  # in each step, against the median of the others
    # The share of its time that it would wait if every call blocked its host.
    lead_share: float | None = None
    late_shares: tuple[float, float] | None = None  # in its typical step, and over all steps
    profile: Profile | None = None
    gpu: int | None = None  # its index
    gpu_model: str | None = None
    # The SM clock of its busy GPU, in each third of the time watched.
    clocks: tuple[Annotated[float, Meta(gt=0)], ...] = ()
    gpu_busy: float | None = None  # a share
    throttles: tuple[str, ...] = ()
    watts: float | None = None
    in_collectives: tuple[float, ...] = ()  # its GPU's share, by NCCL's timing, in each third


class Pace(Struct, frozen=True, omit_defaults=True):
    step_seconds: float | None = None
    usual_step_seconds: float | None = None  # set while it is markedly slower than that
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
    culprits: Sequence[RankPace]  # the latest first; none if lateness moves among the ranks
    lost_share: float
    others: Sequence[RankPace] = ()
    excess: Excess | None = None
    slowdown: Slowdown | None = None
    slowdown_share: float = 0.0

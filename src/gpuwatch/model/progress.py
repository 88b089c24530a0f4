"""What metrics need beyond the Report."""

from msgspec import Struct

from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.report import Report


class GroupProgress(Struct, frozen=True):
    group: str
    backend: str
    enqueued: int
    completed: int


class RankProgress(Struct, frozen=True):
    rank: int
    progress: tuple[GroupProgress, ...]
    waited: dict[str, float]  # how many seconds its current wait has lasted, in each of its groups


class JobProgress(Struct, frozen=True):
    cluster_job: str  # an id for the job that is the same on each of its hosts
    ranks: tuple[RankProgress, ...]


class Measures(Struct, frozen=True):
    report: Report
    jobs: dict[str, JobProgress] = {}
    source_seconds: dict[str, float] = {}
    trials: dict[str, dict[str, int]] = {}  # workload -> outcome -> how many since the start
    rules: HangSettings | None = None  # the settings with which the Report was made

"""The interface of a source of a rank's collectives, and the sample that the sources fill in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from gpuwatch.model.jobs import RankState
from gpuwatch.model.report import Source
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.target import Target

# Seconds without a new collective after which a rank's stacks and counters are read. The longer
# time is for a host with many ranks, and can delay an alert by a tick.
QUIET, QUIET_AMONG_MANY = 0.25, 1.25


@dataclass
class Sample:
    """One look at a rank, which the sources fill in turn."""

    before: RankState  # the rank's state at the previous sample
    state: RankState
    at: float
    budget: int  # how many new entries a source may decode
    wants_stacks: bool  # read the stacks even if the rank is moving
    quiet: float = QUIET
    threads: list[PyThread] = field(default_factory=list)  # the lead thread is first

    @property
    def moving(self) -> bool:
        """Whether the rank has just made a collective, so that costly reads can be skipped."""
        newest = self.state.last_collective
        return newest is not None and self.at - newest.at < self.quiet and not self.wants_stacks


class CollectiveSource(ABC):
    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def read(self, sample: Sample) -> None:
        """Adds this source's readings to `sample.state`. May raise OSError if the rank ended."""

    @classmethod
    def health(cls, readers: Sequence[tuple[Self, RankState]]) -> Source | None:
        """This source's status for the Report, given the reader and state of each live rank."""
        return None

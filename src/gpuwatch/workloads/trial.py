"""What a workload is given, and how it reports."""

import json
import os
import random
import time
from dataclasses import dataclass, field
from typing import Any


class WrongResultError(Exception):
    """The computation finished, with the wrong answer."""


@dataclass
class Request:
    gpus: int  # 0 to run on the CPU
    provoke: bool


@dataclass
class Plan:
    processes: int = 1
    skip: str | None = None
    exclusive: bool = False  # one trial at a time
    on_cpu: bool = False  # the trials run on the CPU even if GPUs were requested
    versions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Trial:
    seed: int
    rank: int
    size: int
    gpus: int
    provoke: bool
    directory: str
    memory_cap: int
    notes: dict[str, Any] = field(default_factory=dict)

    def shared_random(self) -> random.Random:
        """A random generator that gives the same sequence on every rank."""
        return random.Random(self.seed)

    def own_random(self, thread: int = 0) -> random.Random:
        return random.Random(f"{self.seed} {self.rank} {thread}")

    def note(self, **values: Any) -> None:
        """Records values for the runner. They are saved at once, as the trial may die early."""
        self.notes.update(values)
        path = os.path.join(self.directory, f"notes-{self.rank}")
        with open(f"{path}.new", "w") as file:
            json.dump(self.notes, file)
        os.replace(f"{path}.new", f"{path}.json")


def jitter(source: random.Random, longest: float = 0.002) -> None:
    """Sometimes pauses briefly, so that the threads' relative timing varies with the seed."""
    if source.random() < 0.5:
        time.sleep(source.uniform(0, longest))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise WrongResultError(problem)

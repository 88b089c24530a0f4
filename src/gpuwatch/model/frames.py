"""What frameworks' own frames mean, by the table in frames.toml."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from gpuwatch.model.stacks import Frame, is_user_frame

Meaning = Literal[
    "trains", "runs_backward", "loads_data", "debugs", "awaits_nodes", "keeps_house",
    "polls_for_requests", "waits_for_requests", "reads_a_queue", "may_serve", "awaits_remote_work",
    "hands_over_tensors", "evaluates", "starts_workers", "reads_a_socket", "joins_threads",
    "handles_a_request", "awaits_a_thread", "awaits_a_loop", "runs_a_cell",
]  # fmt: skip


class Phase(StrEnum):
    """Where a job's time goes. The values are public."""

    DATA = auto()
    COMPUTE = auto()
    COMMUNICATION = auto()
    CHECKPOINT = auto()
    COMPILE = auto()
    OTHER = auto()


class Loop(Struct, frozen=True, forbid_unknown_fields=True):
    frame: str
    rests: str
    name: str | None = None
    role: str | None = None
    may_listen: bool = False
    awaited_in: str | None = None


class Programs(Struct, frozen=True, forbid_unknown_fields=True):
    work_elsewhere: frozenset[str]
    exit_with_1: tuple[str, ...]
    streams: frozenset[str]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    meanings: dict[Meaning, str]
    phases: dict[Phase, str]
    guesses: dict[Phase, str]
    programs: Programs
    loop: tuple[Loop, ...]


class Duty(NamedTuple):
    """The work loop that a thread is in, and whether it is waiting for its next piece of work."""

    loop: Loop
    resting: bool


class _Reading(NamedTuple):
    meanings: frozenset[Meaning]
    loop: Loop | None
    awaits: frozenset[Loop]


@functools.cache
def _table() -> _Table:
    return msgspec.toml.decode(Path(__file__).with_name("frames.toml").read_bytes(), type=_Table)


def programs() -> Programs:
    return _table().programs


@functools.lru_cache(8192)
def _read(file: str | None, function: str | None) -> _Reading:
    table, text = _table(), f"{file}:{function}"
    return _Reading(
        frozenset(name for name, pattern in table.meanings.items() if re.search(pattern, text)),
        next((loop for loop in table.loop if re.search(loop.frame, text)), None),
        frozenset(x for x in table.loop if x.awaited_in and re.search(x.awaited_in, text)),
    )


@functools.lru_cache(8192)
def _phases(file: str | None, function: str | None) -> tuple[frozenset[Phase], Phase | None]:
    table, text = _table(), f"{file}:{function}"
    return (
        frozenset(phase for phase, pattern in table.phases.items() if re.search(pattern, text)),
        next((phase for phase, pattern in table.guesses.items() if re.search(pattern, text)), None),
    )


def phase_shown(frames: Iterable[Frame]) -> Phase | None:
    shown = frozenset[Phase]().union(*(_phases(f.file, f.function)[0] for f in frames))
    return next((phase for phase in _table().phases if phase in shown), None)


def phase_guessed(frames: Iterable[Frame]) -> Phase | None:
    """The phase that the user's function names suggest.

    A name such as `train_step` counts only for the innermost frame, as it says nothing of the
    functions that it calls.
    """
    guesses = ((depth, _phases(f.file, f.function)[1]) for depth, f in enumerate(frames))
    return next((p for depth, p in guesses if p and (p is not Phase.COMPUTE or not depth)), None)


def on_top(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The frames that are deeper in the stack than the user's innermost frame.

    Only these show what the thread waits for. A framework's loop that is further out is running the
    user's code, and so is not waiting.
    """
    return itertools.takewhile(lambda frame: not is_user_frame(frame), frames)


def shows(meaning: Meaning, frames: Iterable[Frame]) -> bool:
    return any(meaning in _read(frame.file, frame.function).meanings for frame in frames)


def duty_of(frames: Sequence[Frame]) -> Duty | None:
    for depth, frame in enumerate(frames):
        if loop := _read(frame.file, frame.function).loop:
            calls = frames[:depth][::-1]
            path = " ".join(
                f"{os.path.basename(call.file or '')}:{call.function}" for call in calls
            )
            return Duty(
                loop, not any(map(is_user_frame, calls)) and bool(re.search(loop.rests, path))
            )
    return None


def in_a_handler(frames: Sequence[Frame]) -> bool:
    """Whether a web framework has called the user's code to answer one request."""
    inner = list(itertools.takewhile(lambda f: not shows("handles_a_request", [f]), frames))
    return len(inner) < len(frames) and any(map(is_user_frame, inner))


def has_a_request(frames: Sequence[Frame]) -> bool:
    """Whether the thread has taken a client's request or a notebook's cell, and not finished it."""
    duty = duty_of(frames)
    return bool(duty and duty.loop.name is None and not duty.resting) or in_a_handler(frames)


def waits_for_requests(frames: Sequence[Frame]) -> bool:
    duty = duty_of(frames)
    return bool(duty and duty.resting) or shows("waits_for_requests", on_top(frames))


def awaited_loops(frames: Iterable[Frame]) -> frozenset[Loop]:
    """The work loops, such as a pool's workers, for whose results the thread may be waiting."""
    return frozenset[Loop]().union(*(_read(f.file, f.function).awaits for f in on_top(frames)))

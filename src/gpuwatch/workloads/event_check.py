"""The logic of the event-wait workload, kept free of CUDA so that fake streams can test it."""

import time
from typing import Any, Protocol

from .trial import require

_LONGEST_LAG = 1.0  # seconds that an event may take to show as complete


class Streams(Protocol):
    """A producer stream and a consumer stream. All but `consume` return without waiting."""

    def produce(self, value: int) -> Any:
        """Queue a delay, then a write of `value`, then an event, which is returned."""

    def wait(self, event: Any) -> None:
        """Make the consumer stream wait for the event."""

    def consume(self) -> set[int]:
        """Read the buffer on the consumer stream, synchronise that, and give the values seen."""

    def producer_done(self) -> bool: ...


def check(streams: Streams, rounds: int, *, wait: bool) -> int:
    """Checks, `rounds` times, that the consumer reads what the producer has just written.

    Returns how often the producer said "not done" after the consumer had seen its data.
    """
    lagged = 0
    for value in range(1, rounds + 1):
        event = streams.produce(value)
        if wait:
            streams.wait(event)
        require(streams.consume() == {value}, "the consumer stream read stale data")
        if not streams.producer_done():
            lagged += 1
            deadline = time.monotonic() + _LONGEST_LAG
            while not streams.producer_done():
                require(time.monotonic() < deadline, "a finished stream still says it is busy")
                time.sleep(0.001)
    return lagged

"""Checks that a stream sees another's data after waiting on its event.

It is modelled on pytorch#62602, in which a stream on ROCm said "not done" after another had waited
on its event.
"""

import itertools
from typing import Any

import torch

from .devices import claim, torch_plan
from .event_check import check
from .trial import Plan, Request, Trial


def prepare(request: Request) -> Plan:
    plan = torch_plan(request)
    plan.exclusive = True
    if not request.gpus:
        plan.skip = "needs a GPU: on the CPU, streams do nothing and events are always done"
    return plan


class CudaStreams:
    def __init__(self, source: Any, destination: Any, delay_cycles: int) -> None:
        self._producer, self._consumer = torch.cuda.Stream(source), torch.cuda.Stream(destination)
        self._buffer = torch.zeros(1 << 16, dtype=torch.int32, device=source)
        self._copy = torch.zeros_like(self._buffer, device=destination)
        self._delay = delay_cycles
        torch.cuda.synchronize(source)
        torch.cuda.synchronize(destination)

    def produce(self, value: int) -> Any:
        with torch.cuda.device(self._producer.device), torch.cuda.stream(self._producer):
            torch.cuda._sleep(self._delay)
            self._buffer.fill_(value)
            return self._producer.record_event()

    def wait(self, event: Any) -> None:
        self._consumer.wait_event(event)

    def consume(self) -> set[int]:
        with torch.cuda.device(self._consumer.device), torch.cuda.stream(self._consumer):
            self._copy.copy_(self._buffer, non_blocking=True)
            self._consumer.synchronize()
            return set(self._copy.cpu().unique().tolist())

    def producer_done(self) -> bool:
        return bool(self._producer.query())


def run(trial: Trial) -> None:
    devices = [claim(trial, index) for index in range(trial.gpus)]
    pairs = list(itertools.permutations(devices, 2)) or [(devices[0], devices[0])]
    shared = trial.shared_random()
    lagged = 0
    for source, destination in pairs:
        streams = CudaStreams(source, destination, shared.randint(1_000_000, 5_000_000))
        lagged += check(streams, max(4, 40 // len(pairs)), wait=not trial.provoke)
    trial.note(counters={"lagging_query": lagged})

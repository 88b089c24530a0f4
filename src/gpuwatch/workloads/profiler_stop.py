"""Starts and stops torch's profiler while many threads work under it.

It is modelled on pytorch#136304, in which the profiler was stopped while other threads still used
it.
"""

import contextlib
import importlib
import threading
import time
from typing import Any

import torch

from .devices import claim, torch_plan
from .threads import Workers
from .trial import Plan, Request, Trial, require

_THREADS = 8


def prepare(request: Request) -> Plan:
    plan = torch_plan(request)
    with contextlib.suppress(ImportError):
        # Imported before the fork, or every trial would import it again.
        importlib.import_module("torch._inductor.config")
    try:
        _all_threads()
    except TypeError:
        plan.skip = f"torch {torch.__version__} can't profile all threads: pip install -U torch"
    return plan


def _all_threads() -> Any:
    # The default profiler sees no worker threads, so it would test nothing.
    return torch.profiler._ExperimentalConfig(profile_all_threads=True)


def run(trial: Trial) -> None:
    device, shared = claim(trial, trial.seed), trial.shared_random()
    cycles = 60 if trial.provoke else 3
    begin, running, parked = (threading.Barrier(_THREADS + 1) for _ in range(3))
    halt = threading.Event()

    def step(index: int) -> None:
        with torch.profiler.record_function(f"worker-{index}"):
            ones = torch.ones(64, device=device)
            total = (ones + ones).cpu().sum().item()
        require(total == 128, f"a sum under the profiler gave {total}, not 128")

    def work(index: int) -> None:
        for _ in range(cycles):
            begin.wait()
            step(index)
            running.wait()
            for _ in range(100):
                if halt.is_set():
                    break
                step(index)
            parked.wait()

    workers = Workers(_THREADS, work, begin, running, parked)
    activities = [torch.profiler.ProfilerActivity.CPU]
    if trial.gpus:
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    for _ in range(cycles):
        # with_stack is left off: it crashes now and then even behind a barrier.
        profiler = torch.profiler.profile(
            activities=activities,
            profile_memory=True,
            record_shapes=True,
            experimental_config=_all_threads(),
        )
        halt.clear()
        profiler.start()
        workers.meet(begin)
        workers.meet(running)
        time.sleep(shared.uniform(0, 0.004))
        if trial.provoke:
            profiler.stop()
        halt.set()
        workers.meet(parked)
        if not trial.provoke:
            profiler.stop()
            # Read the raw events, as building the usual tree of them would take most of a trial.
            names = {event.name() for event in profiler.profiler.kineto_results.events()}
            lost = [index for index in range(_THREADS) if f"worker-{index}" not in names]
            require(not lost, f"the profile has no events from {len(lost)} of {_THREADS} threads")
    workers.join()

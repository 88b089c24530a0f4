"""Runs workloads that a user asks for, under an engine of their own."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.view import View
from gpuwatch.model.machine import MachineState
from gpuwatch.model.report import Report
from gpuwatch.stress.catalogue import Workload
from gpuwatch.stress.devices import Devices
from gpuwatch.stress.runner import Options, Session


def run_workloads(
    settings: Config,
    state: Path,
    workloads: Sequence[Workload],
    choose: Callable[[MachineState], Devices],
    options: Options,
    stop: threading.Event,
    progress: Callable[[Report], object],
) -> Report:
    """Runs the workloads, and returns a Report with their results.

    Setting `stop` ends the run early, and the Report then has the trials so far.
    """
    # A trial's incident is open for the whole run, however long ago it last recurred.
    settings = replace(settings, watch=replace(settings.watch, hold=math.inf))
    engine = Engine(settings, state, only_followed=True)
    with contextlib.closing(engine), ThreadPoolExecutor(1) as pool:
        engine.run(lambda view: not view.driver_starting or stop.is_set())
        session = Session(engine.trials, settings, choose(engine.trials.machine), options, stop)
        work = pool.submit(session.run, workloads)
        work.add_done_callback(lambda _: engine.wake())

        def ended(view: View) -> bool:
            progress(view.report)
            return work.done()

        try:
            engine.run(ended, pause=0.5, patient=False)
        finally:
            stop.set()
        return replace(engine.settle().report, runs=tuple(work.result()))

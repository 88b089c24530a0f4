"""Repeats workloads, several trials at a time."""

import itertools
import math
import os
import random
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.diagnosis.wording.trials import P2P_IS_BROKEN
from gpuwatch.model.kinds import Kind
from gpuwatch.model.runs import Run
from gpuwatch.model.text import digest
from gpuwatch.sensors.jobs.job import directory_of
from gpuwatch.stress import catalogue
from gpuwatch.stress.catalogue import Workload
from gpuwatch.stress.devices import Devices, intruded
from gpuwatch.stress.host import Host, HostLostError
from gpuwatch.stress.tally import Tally
from gpuwatch.stress.trial import Result, TrialRunner
from gpuwatch.stress.watcher import Watcher

_WORKLOAD_ENVIRONMENT = {
    # Keep all network traffic on the loopback interface.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "UCX_NET_DEVICES": "lo",
    # The trial host forks, so it must have no thread pools.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}
_LAUNCHER_PREFIXES = ("MASTER_", "TORCHELASTIC_", "PMI", "OMPI_", "SLURM_PROCID", "SLURM_STEP_ID")


@dataclass
class Options:
    trials: int | None
    timeout: float
    seconds: float | None = None  # for each workload
    provoke: bool = False
    fail_fast: bool = False
    parallel: int | None = None
    seed: int = field(default_factory=lambda: random.randrange(1_000_000))
    scheduled: bool = False
    unprivileged: bool = False  # trials get none of this process's capabilities
    deadline: float = math.inf  # for all workloads together, on the monotonic clock


def retry_without_p2p(hung: Result, rerun: Callable[[int, dict[str, str]], Result]) -> Result:
    if hung.finding and rerun(hung.seed, {"NCCL_P2P_DISABLE": "1"}).outcome == "passed":
        hung.finding = replace(hung.finding, advice=P2P_IS_BROKEN)
    return hung


class Session:
    """Runs workloads on one set of devices. They share a trial host, so torch loads once."""

    def __init__(
        self,
        watcher: Watcher,
        config: Config,
        devices: Devices,
        options: Options,
        stop: threading.Event,
    ) -> None:
        self._watcher, self._config, self._devices, self._options = (
            watcher,
            config,
            devices,
            options,
        )
        self._stop = stop
        self._hosts: dict[bool, Host] = {}
        self._lock = threading.Lock()
        self._gave_way = False
        self._own_processes = 0

    def run(self, workloads: Sequence[Workload]) -> list[Run]:
        runs = []
        try:
            for workload in workloads:
                runs.append(run := self._run(workload))
                self._watcher.publish(run)
                if run.outcomes.failures and self._options.fail_fast:
                    break
        finally:
            for host in self._hosts.values():
                host.close()
        return runs

    def _called_off(self) -> str | None:
        if self._options.scheduled and self._devices.gpus and not self._gave_way:
            machine = self._watcher.machine
            self._gave_way = machine.driver_released or intruded(
                self._devices, machine.gpus, self._own_processes
            )
        if self._gave_way:
            return "gave way to another process"
        if time.monotonic() > self._options.deadline:
            return "the round's time ran out"
        return "interrupted" if self._stop.is_set() else None

    def _host(self, workload: Workload) -> Host:
        if (is_command := bool(workload.command)) not in self._hosts:
            environment = dict(os.environ)
            if is_command:
                environment.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
            else:
                environment = {
                    k: v for k, v in environment.items() if not k.startswith(_LAUNCHER_PREFIXES)
                }
                transports = "tcp,self,sm" + (",cuda_copy,cuda_ipc" if self._devices.gpus else "")
                environment = {"UCX_TLS": transports} | environment | _WORKLOAD_ENVIRONMENT
            if not is_command or self._devices.gpus:
                environment |= self._devices.environment()
            python = sys.executable if is_command else self._config.stress.python or sys.executable
            self._hosts[is_command] = Host(
                os.path.expanduser(python),
                environment,
                self._watcher.note,
                trace=self._config.watch.trace,
                nice=self._options.scheduled,
                unprivileged=self._options.unprivileged,
            )
        return self._hosts[is_command]

    def _plan(self, host: Host, workload: Workload) -> dict[str, Any]:
        if workload.command:
            missing = shutil.which(workload.command[0]) is None
            return {"skip": f"{workload.command[0]}: command not found" if missing else None}
        request = {"gpus": len(self._devices.gpus), "provoke": self._options.provoke}
        identifier = host.open(do="prepare", workload=workload.module, request=request)
        deadline = time.monotonic() + max(120.0, self._options.timeout)
        while (reply := host.receive(identifier, 0.1)) is None:
            if reason := self._called_off():
                return {"skip": reason}
            if time.monotonic() > deadline:
                raise HostLostError("importing it did not finish")
        return dict(reply["plan"])

    def _run(self, workload: Workload) -> Run:
        options = self._options
        provoked = options.provoke and not workload.command
        base = Run(workload.name, str(self._devices), provoked=provoked, planned=options.trials)
        if reason := self._devices.unavailable or self._called_off():
            return replace(base, skipped=reason)
        self._watcher.publish(replace(base, running=True))
        tally = Tally(workload, base, workload.name in catalogue.available(self._config.stress))
        try:
            host = self._host(workload)
            if (plan := self._plan(host, workload))["skip"]:
                return replace(base, skipped=plan["skip"], versions=plan.get("versions", {}))
            tally = Tally(workload, self._describe(base, plan, host), tally.named)
            reason = self._repeat(host, plan, tally) or self._called_off()
        except HostLostError as error:
            reason = str(error)
            self._hosts.pop(bool(workload.command)).close()
        run = tally.run(running=False)
        if reason and run.outcomes.total:
            return replace(run, warnings=(*run.warnings, f"ended early: {reason}"))
        return run if run.outcomes.total else replace(run, skipped=reason or "no trial finished")

    def _describe(self, base: Run, plan: dict[str, Any], host: Host) -> Run:
        driver = {"driver": version} if (version := self._watcher.machine.driver) else {}
        warnings = list(plan.get("warnings", ()))
        if host.untraced:
            warnings.append(
                f"ptrace was refused ({host.untraced}), so crashes have no native stacks"
            )
        device = "cpu" if plan.get("on_cpu") else base.device
        versions = plan.get("versions", {}) | driver
        return replace(base, device=device, versions=versions, warnings=tuple(warnings))

    def _repeat(self, host: Host, plan: dict[str, Any], tally: Tally) -> str | None:
        """Runs the workload's trials. Returns why it can't run here, if a trial found that out."""
        options = self._options
        gpus = 0 if plan.get("on_cpu") else len(self._devices.gpus)
        settings = {
            "size": plan.get("processes", 1),
            "gpus": gpus,
            "provoke": options.provoke,
            "memory_cap": self._config.stress.gpu_memory,
        }
        cores = len(os.sched_getaffinity(0))
        # A scheduled round runs one trial at a time, so that the memory cap is the whole round's.
        alone = plan.get("exclusive") or options.scheduled
        parallel = 1 if alone else options.parallel or min(cores, gpus or 8)
        self._own_processes = parallel * settings["size"]
        seeds = itertools.islice(itertools.count(options.seed), options.trials)
        until = time.monotonic() + (options.seconds or math.inf)
        failed = threading.Event()
        unsuited: list[str] = []

        def called_off() -> bool:
            return failed.is_set() or bool(unsuited) or self._called_off() is not None

        runner = TrialRunner(
            host, self._watcher, tally.workload, settings, options.timeout, called_off
        )

        def work() -> None:
            while not called_off() and time.monotonic() < until:
                with self._lock:
                    seed = next(seeds, None)
                if seed is None:
                    return
                result = self._second_look(runner.run(seed), runner.run, tally, gpus)
                if reason := result.notes.get("unsuited"):
                    unsuited.append(reason)
                    return
                self._count(result, tally)
                if result.finding and options.fail_fast:
                    failed.set()

        with ThreadPoolExecutor(parallel) as pool:
            for future in [pool.submit(work) for _ in range(parallel)]:
                future.result()
        return next(iter(unsuited), None)

    def _second_look(
        self,
        result: Result,
        rerun: Callable[[int, dict[str, str]], Result],
        tally: Tally,
        gpus: int,
    ) -> Result:
        if result.finding is None:
            return result
        if self._options.scheduled:
            # Being starved by real jobs, or colliding with one that just began, is not a fault.
            starved = not gpus and result.finding.kind is Kind.SLOW_RANK
            if starved or self._called_off():
                return Result(result.seed, None)
        nccl_hang = result.outcome == "hung" and tally.workload.name == "collectives" and gpus > 1
        if nccl_hang and not self._options.provoke:
            return retry_without_p2p(result, rerun)
        return result

    def _count(self, result: Result, tally: Tally) -> None:
        failures = []
        for finding in filter(None, (result.finding, *result.more)):
            scope = "node" if self._options.scheduled else "job"
            identity = f"{tally.workload} {tally.base.provoked} {scope} {finding.signature}"
            key = "trial:" + digest(f"{identity} {os.getuid()} {directory_of(os.getpid())}", 8)
            kind = Kind.HANG if finding.kind is Kind.SLOW_RANK else finding.kind
            incident = self._watcher.record(
                replace(finding, key=key, kind=kind, scope=scope, severity="critical", event=True)
            )
            failures.append((finding, incident))
        with self._lock:
            tally.add(result, failures)
            self._watcher.publish(tally.run(running=True))

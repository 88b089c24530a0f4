"""Runs one trial to its end, and says how it ended."""

import contextlib
import functools
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuwatch.diagnosis.files import LoggedJob, diagnose_files
from gpuwatch.diagnosis.wording import trials
from gpuwatch.formats.logs.reader import read_text
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import Death
from gpuwatch.model.kinds import Kind
from gpuwatch.model.runs import Outcome
from gpuwatch.model.secrets import masked, secret_values, without_secrets, without_values
from gpuwatch.sensors.jobs.job import user_name
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.sensors.jobs.tracker import Followed
from gpuwatch.stress.catalogue import Workload
from gpuwatch.stress.host import Host
from gpuwatch.stress.watcher import Watcher

_POLL = 0.1
_OWN_ERRORS = (Kind.EXCEPTION, Kind.GPU_OOM, Kind.CUDA_ERROR, Kind.NETWORK_ERROR)
_OUTCOMES: dict[Kind, Outcome] = {
    **dict.fromkeys((Kind.CRASH, Kind.KILLED, Kind.HOST_OOM), "crashed"),
    **dict.fromkeys(_OWN_ERRORS, "failed"),
    Kind.WRONG_RESULT: "wrong",
}


@dataclass
class Result:
    seed: int
    outcome: Outcome | None  # None if it was called off
    finding: Finding | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    more: Sequence[Finding] = ()  # further tests that failed in the same trial


@dataclass
class TrialRunner:
    host: Host
    watcher: Watcher
    workload: Workload
    settings: Mapping[str, Any]  # the fields of workloads.trial.Trial that all trials share
    timeout: float
    called_off: Callable[[], bool]

    @functools.cached_property
    def _secrets(self) -> frozenset[str]:
        return secret_values(self.workload.command, os.environ)

    def run(self, seed: int, environment: Mapping[str, str] | None = None) -> Result:
        directory = tempfile.mkdtemp(dir=self.host.scratch, prefix="")
        log = Path(directory, "output")
        order = self._order(seed, directory, environment or {})
        identifier = self.host.open(do="start", **order)
        root = None
        try:
            while (reply := self.host.receive(identifier, _POLL)) is None:
                if self.called_off():
                    return Result(seed, None)
            root = reply["root"]
            command = masked(self.workload.command) or f"gpuwatch stress {self.workload.name}"
            followed = Followed(
                self.workload.name, command, lambda: _read(log), secrets=self._secrets
            )
            self.watcher.follow(root, followed, self.host.supervision)
            ended, codes, finding = self._await(identifier, root)
            if not ended:
                return Result(seed, None)
            return self._judge(seed, codes, finding, _notes(directory), log)
        finally:
            if root is not None:
                self.watcher.unfollow(root)
                self.host.supervision.condemn(root)
            self._clean_up(identifier)
            shutil.rmtree(directory, ignore_errors=True)

    def _order(self, seed: int, directory: str, extra: Mapping[str, str]) -> dict[str, Any]:
        environment = {"TMPDIR": directory, "GPUWATCH_SEED": str(seed), **extra}
        trial = {**self.settings, "seed": seed, "directory": directory}
        if not self.workload.command:
            return {"workload": self.workload.module, "trial": trial, "environment": environment}
        # Parallel trials of a distributed command would otherwise meet on port 29500.
        port = str(_free_port())
        environment |= {k: port for k in ("MASTER_PORT", "PET_MASTER_PORT") if k not in os.environ}
        return {"command": self.workload.command, "trial": trial, "environment": environment}

    def _await(self, identifier: int, root: int) -> tuple[bool, list[int], Finding | None]:
        deadline = time.monotonic() + self.timeout
        while (reply := self.host.receive(identifier, _POLL)) is None:
            if self.called_off():
                return False, [], None
            if finding := self.watcher.verdict(root):
                return True, [], finding
            if time.monotonic() > deadline:
                finding = self.watcher.conclude(root, self.called_off, overdue=self.timeout)
                return finding is not None, [], finding
        codes: list[int] = reply["codes"]
        failure = next((code for code in codes if code), 0)
        if not failure and not self.workload.command:
            return True, codes, None
        # Ask for no stacks, only to wait until the tracer has sent all that it saw.
        self.host.supervision.stacks([])
        if failure and (self.settings["size"] > 1 or not self.host.supervision.traced):
            self.watcher.note(Death(root, time.monotonic(), failure, traced=True))
        finding = self.watcher.conclude(root, self.called_off)
        return finding is not None or not self.called_off(), codes, finding

    def _clean_up(self, identifier: int) -> None:
        self.host.send(identifier, do="end")
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            if "ended" in (self.host.receive(identifier, _POLL) or ()):
                break
        self.host.forget(identifier)

    def _judge(
        self, seed: int, codes: list[int], finding: Finding | None, notes: dict[str, Any], log: Path
    ) -> Result:
        if finding is None and not any(codes):
            return Result(seed, "passed", None, notes)
        if "unsuited" in notes:
            return Result(seed, None, None, notes)
        name, output = self.workload.name, without_values(_read(log) or "", self._secrets)
        status = next((code for code in codes if code), 1)
        more: list[Finding] = []
        if finding is None or finding.kind is Kind.EXCEPTION or finding.test:
            # Read the log too: a test runner prints its report, which names the tests that failed,
            # after its job has ended.
            logged = diagnose_files([LoggedJob([read_text(output)], name)]).findings
            told = [replace(each, user=user_name(), evidence="stderr") for each in logged]
            says_more = told and (told[0].test or told[0].kind not in _OWN_ERRORS)
            if told and (finding is None or (says_more and finding.test is None)):
                finding = told[0]
            more = [each for each in told if each.test not in (None, finding and finding.test)]
        finding = finding or trials.failed(name, status, user_name())
        if wrong := notes.get("wrong"):
            finding = trials.wrong_result(finding, name, wrong)
        first, *rest = (_signed(each, output) for each in (finding, *more))
        distinct = {each.signature: each for each in rest if each.signature != first.signature}
        return Result(seed, _OUTCOMES.get(first.kind, "hung"), first, notes, [*distinct.values()])


def _signed(finding: Finding, output: str) -> Finding:
    frame = finding.culprits[0].frame if finding.culprits else None
    signature = finding.signature or (f"{finding.kind} at {frame}" if frame else finding.kind)
    return replace(finding, signature=signature, stderr=without_secrets(output)[-8000:] or None)


def _read(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            return tail(file.fileno())
    except OSError:
        return None


def _notes(directory: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for path in sorted(Path(directory).glob("notes-*.json")):
        with contextlib.suppress(OSError, ValueError):
            merged |= json.loads(path.read_bytes())
    return merged


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

"""Adds up a run's trials."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatch.model.incidents import Finding
from gpuwatch.model.runs import FailureGroup, Outcome, Outcomes, Run
from gpuwatch.model.secrets import masked
from gpuwatch.stress.catalogue import Workload
from gpuwatch.stress.statistics import rate
from gpuwatch.stress.trial import Result

_SEEDS_KEPT = 100


@dataclass
class Tally:
    workload: Workload
    base: Run
    named: bool  # whether `gpuwatch stress` knows the workload by name, for a replay
    _began: float = field(default_factory=time.monotonic)
    _outcomes: Counter[str] = field(default_factory=Counter)
    _counters: Counter[str] = field(default_factory=Counter)
    _warnings: dict[str, None] = field(default_factory=dict)
    _groups: dict[str, FailureGroup] = field(default_factory=dict)

    def add(self, result: Result, failures: Sequence[tuple[Finding, str]]) -> None:
        """Counts one trial. `failures` pairs each of its findings with the id of its incident."""
        if result.outcome is None:
            self._counters["called_off"] += 1
            return
        self._outcomes[result.outcome] += 1
        self._counters.update(result.notes.get("counters", {}))
        self._warnings |= dict.fromkeys(result.notes.get("warnings", ()))
        finding = result.finding
        if (planted := result.notes.get("culprit")) is not None:
            named = [culprit.rank for culprit in finding.culprits] if finding else []
            self._counters["culprit_named" if named == [planted] else "culprit_missed"] += 1
        for failure, incident in failures:
            self._add_to_group(result.outcome, result.seed, failure, incident)

    def _add_to_group(self, outcome: Outcome, seed: int, finding: Finding, incident: str) -> None:
        signature = finding.signature or finding.kind
        group = self._groups.get(signature) or FailureGroup(
            outcome,
            signature,
            finding.summary,
            0,
            rate(0, 1),
            (),
            self._replay(seed),
            incident,
        )
        seeds = (*group.seeds, seed)[:_SEEDS_KEPT]
        self._groups[signature] = replace(group, count=group.count + 1, seeds=seeds)

    def _replay(self, seed: int) -> str:
        words = ["gpuwatch", "stress", *[self.workload.name] * self.named]
        words += ["--seed", str(seed), "--trials", "1", *["--provoke"] * self.base.provoked]
        if not self.workload.command:
            words += ["--device", self.base.device]
        return shlex.join(words) + ("" if self.named else f" -- {masked(self.workload.command)}")

    def run(self, *, running: bool) -> Run:
        outcomes = Outcomes(**self._outcomes)
        groups = sorted(self._groups.values(), key=lambda group: -group.count)
        return replace(
            self.base,
            running=running,
            outcomes=outcomes,
            seconds=round(time.monotonic() - self._began, 2),
            failure_rate=rate(outcomes.failures, outcomes.total) if outcomes.total else None,
            failures=tuple(replace(g, rate=rate(g.count, outcomes.total)) for g in groups),
            counters=dict(self._counters),
            warnings=(*self.base.warnings, *self._warnings),
        )

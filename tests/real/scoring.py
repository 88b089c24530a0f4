"""Compares what gpuwatch said with what was done to the program."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from real.catalogue import FAULTS, HERE


class Truth(NamedTuple):
    fault: str
    pid: int
    owner: int  # the rank of a loader's worker; otherwise the victim itself
    harmless: bool = False  # the program caught the error, or replaced the process, and went on


class Score(NamedTuple):
    process: bool = False
    line: bool = False
    cause: bool = False
    wrong: bool = False  # it blamed another process
    silent: bool = False  # it raised no alarm

    @property
    def miss(self):
        """What went wrong, if anything did."""
        if self.silent or self.wrong:
            return "no alarm" if self.silent else "wrong culprit"
        return ", ".join(f"no {part}" for part in self._fields[:3] if not getattr(self, part))


def is_alarm(finding, fault=None):
    """A straggler is only ever info, so it counts where slowness is the fault."""
    if fault == "slow":
        return finding.kind == "straggler" and bool(finding.culprits)
    return finding.severity != "info"


def is_known_miss(*kind):
    patterns = (HERE / "known-misses.txt").read_text().splitlines()
    return any(fnmatchcase(", ".join(kind), pattern) for pattern in patterns)


def score_log(report, fault):
    """What `analyze` makes of the log of a program that a fault has ended."""
    if not (lead := next(iter(report.incidents), None)):
        return "no failure" if report.status == "ok" else "can't tell"
    if FAULTS[fault].is_named_in(f"{lead.summary} {lead.advice}"):
        return "the same cause"
    return "another cause" if lead.signature else "can't tell"


def score(finding, truth):
    if finding is None:
        return Score(True, True, True) if truth.harmless else Score(silent=True)
    fault, text = FAULTS[truth.fault], f"{finding.summary} {finding.advice}"
    blamed = {culprit.pid for culprit in finding.culprits}
    frames = [culprit.frame for culprit in finding.culprits if culprit.frame]
    if fault.fatal:  # a crash's own frame is native, and the user's line is further down its stack
        threads = (thread for stack in finding.stacks for thread in stack.threads)
        frames += [frame for thread in threads if thread.faulted for frame in thread.frames]
    at_line = any((f.file or "").endswith("/plugin.py") and f.line in fault.lines for f in frames)
    # A loader's worker belongs to its rank, but the verdict has to lead on to it.
    leads_on = at_line or re.search(rf"\b{truth.pid}\b", text) is not None
    process = blamed == {truth.pid} or (blamed == {truth.owner} and leads_on)
    line = process and (at_line or not fault.lines)
    return Score(process, line, fault.is_named_in(text), bool(blamed - {truth.pid, truth.owner}))

"""The result of diagnosing one job on one tick."""

from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

from gpuwatch.model.incidents import Ending, Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Job

REPORT_IT = "That is a fault in gpuwatch: please report it, with the traceback in its log."


class Diagnosed(NamedTuple):
    job: JobState
    findings: Sequence[Finding]
    settled: bool  # every related death has been seen, and its stacks have been taken
    # The job's entry in the Report. None for a trial, and for a launcher whose ranks are listed as
    # a job.
    listed: Job | None = None
    trial: bool = False
    loss: Finding | None = None  # a finding of lost time: a straggler, or else underused GPUs
    ending: Ending | None = None
    # This and the next field are set only for a one-off command such as --once.
    undecided: Set[object] = frozenset()
    undersampled: bool = False
    unhurried: bool = False  # the job need not be sampled on every tick
    # The kinds of incident that the job is seen not to have, in case an earlier gpuwatch process
    # left such an incident open.
    ruled_out: Collection[Kind] = ()

"""What a tick has made of one job."""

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
    settled: bool  # its deaths have played out, and its stacks are in
    listed: Job | None = None  # a launcher whose ranks speak for it is not, and nor is a trial
    trial: bool = False
    loss: Finding | None = None  # a straggler, or else what keeps its GPUs waiting
    ending: Ending | None = None
    undecided: Set[object] = frozenset()  # these two only for a command that waits for an answer
    undersampled: bool = False
    unhurried: bool = False  # it need only be read now and then
    ruled_out: Collection[Kind] = ()  # of what an earlier watch may have found in this job

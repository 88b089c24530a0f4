"""Decides whether a fault of a GPU or a link can have caused a job's trouble."""

from collections.abc import Iterable
from typing import TypeVar

from gpuwatch.model.incidents import SEVERITY_ORDER, Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind

F = TypeVar("F", bound=Finding)
_TYPICAL = {Kind.CUDA_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.HANG, Kind.STALLED_RANK}
_POSSIBLE = _TYPICAL | {Kind.CRASH, Kind.EXCEPTION, Kind.STARTUP_HANG, Kind.EXIT_HANG}
_WAITS = {Kind.COLLECTIVE_TIMEOUT, Kind.HANG, Kind.STARTUP_HANG, Kind.SLOW_RANK}


def likely_cause(
    trouble: Finding, faults: Iterable[tuple[F, bool | None]]
) -> tuple[F, bool] | None:
    """The gravest fault that can explain the trouble, and whether the job surely used its device.

    Each of `faults` is paired with whether the job used its device, or None if that is not known.
    """
    for fault, used in sorted(faults, key=lambda pair: SEVERITY_ORDER[pair[0].severity]):
        if used is not False and can_explain(fault, trouble, on_its_gpu=bool(used)):
            return fault, bool(used)
    return None


def can_explain(fault: Finding, trouble: Finding, *, on_its_gpu: bool) -> bool:
    """Whether the fault can explain the job's trouble.

    If the job is not known to have run on that GPU, fewer kinds of trouble are put down to it.
    """
    if trouble.kind is Kind.STRAGGLER:
        slows = fault.kind is Kind.OVERHEAT or fault.only_slows
        return slows and fault.adapter is None and trouble.only_slows
    if fault.kind is Kind.LINK_FAULT:
        return _link_can_explain(fault, trouble)
    if fault.kind not in (Kind.GPU_FAULT, Kind.DRIVER_HANG):
        return False
    if fault.severity == "critical":
        return trouble.kind in (_POSSIBLE if on_its_gpu else _TYPICAL)
    # A lasting warning, such as a memory row that awaits remapping, stops no job. An Xid that the
    # job itself caused does.
    ends_a_job = fault.scope == "job" or trouble.kind is Kind.CUDA_ERROR
    struck = fault.event and fault.severity == "warning" and ends_a_job
    return on_its_gpu and struck and trouble.kind in _POSSIBLE


def _link_can_explain(fault: Finding, trouble: Finding) -> bool:
    """Whether a link's fault can explain the job's trouble.

    It can't explain a wait for a rank that never made its call, as no link held that rank up.
    """
    if fault.only_slows:
        return False
    if trouble.kind is Kind.CUDA_ERROR:
        return fault.adapter is None and fault.severity == "critical"
    unblamed = trouble.nobody_missing or not trouble.culprits
    return trouble.kind is Kind.NETWORK_ERROR or (trouble.kind in _WAITS and unblamed)


def uses_adapter(job: JobState, adapter: str, host: str | None = None) -> bool | None:
    """Whether the job uses the network adapter, or None if that is not known.

    An open adapter is no proof, as NCCL opens every adapter even when all ranks are on one host.
    """
    ranks = [rank for rank in job.ranks if host in (None, rank.host)]
    opened = {name for rank in ranks for name in rank.adapters}
    if adapter in opened:
        return True if job.spans_hosts else None
    # A job that spans hosts may use an adapter without being seen to open any: a RoCE port also
    # carries TCP, and a rank may have died before its open files were listed.
    return None if ranks and job.spans_hosts and not opened else False

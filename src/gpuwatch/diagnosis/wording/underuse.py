"""What keeps a GPU waiting, and the one thing to change."""

from collections.abc import Collection
from typing import assert_never

from gpuwatch.diagnosis.wording.phrases import Words, title
from gpuwatch.model.incidents import Culprit, Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.samples import Underuse, Waste
from gpuwatch.model.text import count, spans


def underuse_finding(found: Underuse, job: JobState, gpus: Collection[int]) -> Finding:
    (what, advice), recording = _words(found), found.recording
    share = f"{found.lost_share:.0%}"
    summary = f"{title(job)} loses {share} of its time to {what}"
    if gpus and found.waste is not Waste.EVALUATION:
        named = f"GPU{'s' * (len(gpus) > 1)} {spans(gpus)}"
        summary = f"{title(job)} keeps {named} waiting for {what} {share} of the time"
    host = next((rank.host for rank in job.ranks), None)
    return Finding(
        key=f"underused:{job.id}",
        kind=Kind.UNDERUSED,
        severity="info",
        summary=summary,
        advice=advice,
        job=job.id,
        job_name=job.name,
        user=job.user,
        evidence="sampled stacks",
        culprits=(Culprit(recording.rank, recording.pid, host, found.frame),),
        lost_share=round(found.lost_share, 3),
    )


def _words(found: Underuse) -> Words:
    recording, cores, where = found.recording, found.recording.cores, _where(found)
    match found.waste:
        case Waste.NO_LOADER:
            return Words(
                "data",
                f"{where}Read batches ahead of the loop, as a DataLoader with num_workers does.",
            )
        case Waste.NO_WORKERS:
            return Words("data", f"Its DataLoader has no workers. {where}{_more_workers(found)}")
        case Waste.SLOW_WORKERS:
            return Words("data", f"{where}{_more_workers(found)}")
        case Waste.RESTARTED_WORKERS:
            return Words(
                "data",
                "Its DataLoader starts new workers for each epoch. Set persistent_workers=True.",
            )
        case Waste.SLOW_HANDOVER:
            return Words(
                "data",
                "Its workers are mostly idle, so more won't help. Hand over fewer and larger "
                "tensors, or raise prefetch_factor if a few batches are much slower than the rest.",
            )
        case Waste.SLOW_STORAGE:
            return Words(
                "data from slow storage",
                f"{where}That is spent waiting for reads. Copy the data to a local disk, or raise "
                "num_workers so that more reads overlap.",
            )
        case Waste.CHECKPOINTS:
            return Words(
                "checkpoints",
                f"{where}Save less often, or in the background with "
                "torch.distributed.checkpoint.async_save.",
            )
        case Waste.EVALUATION:
            return Words("evaluation", f"{where}Evaluate less often, or on fewer examples.")
        case Waste.RECOMPILATION:
            again = f"One function has been compiled {recording.recompiles + 1} times. "
            return Words(
                "recompilation",
                f"{again * bool(recording.recompiles)}{where}Pad inputs to a few shapes, or pass "
                "dynamic=True. TORCH_LOGS=recompiles says what changes.",
            )
        case Waste.GARBAGE_COLLECTOR:
            return Words(
                "Python's garbage collector",
                "Call gc.freeze() once the data and the model are loaded, and gc.collect() less "
                "often, if at all.",
            )
        case Waste.HOST_CODE:
            return Words("code outside the model", f"{where}Run it less often, or make it faster.")
        case Waste.QUOTA:
            return Words(
                "its CPU quota",
                f"Its cgroup may use {cores.quota:g} of the {cores.allowed:g} cores, and is "
                "throttled. Raise the container's CPU limit, or use fewer threads and workers.",
            )
        case Waste.TOO_MANY_THREADS:
            return Words(
                "threads that compete for cores",
                f"A process has {cores.busy_threads} busy threads, and the job "
                f"{count(round(cores.allowed), 'core')}. Lower OMP_NUM_THREADS or "
                "torch.set_num_threads, so that all ranks and workers fit.",
            )
        case _:
            assert_never(found.waste)


def _where(found: Underuse) -> str:
    if (frame := found.frame) is None:
        return ""
    place, workers = f"{frame.function} ({frame.place})", found.recording.workers
    share = f"{found.frame_share:.0%}"
    if not found.in_helpers:
        return f"It spends {share} of its time in {place}. "
    if workers > 1:
        return f"Its {workers} loader workers spend {share} of theirs in {place}. "
    return f"Its loader {'worker' if workers else 'thread'} spends {share} of its time in {place}. "


def _more_workers(found: Underuse) -> str:
    free, function = round(found.recording.cores.free - 0.1), found.frame and found.frame.function
    change = "raise" if found.recording.workers else "set"
    if found.in_helpers and not found.recording.workers:
        return "Load in more threads or processes, or make that faster."
    if free >= 1:
        more = f"{count(free, 'core')} {'is' if free == 1 else 'are'} free: {change} num_workers."
        if function and not found.mostly_asleep:
            more += f" Or make {function} faster, or do its work once in advance."
        return more
    if found.mostly_asleep:
        return f"That is mostly waiting, which needs no core: {change} num_workers."
    return (
        f"No core is free, so more workers won't help: make {function or 'loading'} faster, do its "
        "work once in advance, or give the job more cores."
    )

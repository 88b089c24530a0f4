"""When a quiet process needs a closer look, and when it has been watched for long enough."""

from gpuwatch.diagnosis.hangs import activity, chains, requests
from gpuwatch.diagnosis.hangs.edges.calls import heads
from gpuwatch.model import frames
from gpuwatch.model.collectives import gaps_between, usual_pause
from gpuwatch.model.jobs import JobState, RankState

_QUIET = 1.5  # seconds with no collective, after which a rank's waits are looked into


def needs_a_look(process: RankState, now: float, stall_after: float) -> bool:
    """Whether to inspect a process: it is in no collective, and quiet for longer than usual."""
    in_call = process.call is not None and process.call.kind != "teardown"
    if not process.activity or in_call or frames.waits_for_requests(process.frames):
        return False
    if (last := activity.last_collective(process)) is None:
        return len(process.activity) == 1 or process.gpu_mode != "works"
    least = max(
        min(_QUIET, stall_after / 3),
        min(2 * usual_pause(gaps_between(process.collectives)), 0.75 * stall_after),
    )
    return now - last > least


def is_undersampled(job: JobState, now: float, stall_after: float) -> bool:
    """Whether a rank waits, and there are too few recent samples to tell for whom."""
    waits = any(rank.call or heads(rank) for rank in job.live)
    sparse = any(
        not r.readable or not activity.is_well_sampled(r, now, stall_after) for r in job.live
    )
    return waits and sparse and not job.bare


def undecided_waits(job: JobState) -> set[object]:
    """A token for each wait that could turn out to be a hang.

    A token disappears when its process moves.
    """
    tokens: set[object] = set()
    idle, needs_more_evidence = requests.idle(job), job.bare and not requests.trains(job)
    for index, each in enumerate(job.processes):
        if each.death is not None or index in idle:
            continue
        tokens |= {(each.pid, head.backend, head.id) for head in heads(each)}
        if not each.readable:
            tokens.add((each.pid, "unread"))
        elif each.activity and _may_be_stuck(each, needs_more_evidence=needs_more_evidence):
            tokens.add((each.pid, each.activity[-1].place, activity.last_collective(each)))
            tokens |= {(each.pid, each.line())} if each.groups and not each.call else set()
    return tokens


def _may_be_stuck(process: RankState, *, needs_more_evidence: bool) -> bool:
    """Whether the process may be stuck.

    `needs_more_evidence` is for a process that nothing is known to be waiting for.
    """
    if process.gpu_mode in ("spins", "works"):
        return process.gpu_mode == "spins" or process.call is not None
    if needs_more_evidence and not frames.has_a_request(process.frames):
        parked = requests.is_parked(process) and not chains.is_proved_stuck(process)
        faulty = chains.shows_a_fault(process) and not parked
        return faulty or not requests.request_could_wake(process) or process.awaits_gpu is not False
    unseen = process.call is not None or process.recorder != "on" or process.on_gpu
    return unseen or process.state != "running" or chains.spin_of(process) is not None

"""What a chain of waits ends in: a process that waits for no other, and what it is doing."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, chains
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.edges.calls import SETTLED, heads
from gpuwatch.model import frames
from gpuwatch.model.hangs import Cause, Certainty, Reason, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker
from gpuwatch.model.stacks import is_user_frame

# Another host can end these waits, over the network or through a shared file system.
_SHARED = (
    *(Blocker.SOCKET, Blocker.STORE_KEY, Blocker.DATABASE),
    *(Blocker.MISSING_FILE, Blocker.LOCK_FILE, Blocker.FILE_LOCK),
)


def judge(last: Sequence[RankState], wait: Wait | None, clock: Clock) -> Reason | None:
    """Why the `last` processes, at which `wait` ends, stand still. None if it is too early to tell.

    The process that is most surely stuck is named. Unless it shows a fault, it may be waiting for
    one of the others in a way that can't be seen, so the least sure of them decides how soon to
    warn.
    """
    found = [_end_of(process, clock) for process in last]
    ends = sorted(filter(None, found), key=lambda end: (end.certainty, not shows_a_fault(end)))
    if not ends:
        return None
    lead, least = ends[0], ends[-1].certainty
    if lead.certainty is Certainty.PROVED or lead.cause in (Cause.EXITED, Cause.STOPPED):
        least = lead.certainty
    elif least is Certainty.IS_WORK:
        lead = ends[-1]
    elif None in found:
        return None
    elif shows_a_fault(lead):
        least = lead.certainty
    alike = (e for e in ends if e.cause is lead.cause)
    named = [e.ranks[0] for e in alike if wait or shows_a_fault(e) == shows_a_fault(lead)]
    kind = Kind.STARTUP_HANG if wait and wait.is_starting else lead.kind
    return lead._replace(kind=kind, ranks=named, wait=wait, certainty=least)


def shows_a_fault(end: Reason) -> bool:
    """Whether the culprit is in a state that no healthy job shows, even with nothing to do."""
    leaving = any(each.call and each.call.kind == "teardown" for each in end.ranks[:1])
    halted = end.cause in (Cause.EXITED, Cause.STOPPED)
    return halted or leaving or any(map(chains.shows_a_fault, end.ranks[:1]))


def _end_of(process: RankState, clock: Clock) -> Reason | None:
    def end(cause: Cause, certainty: Certainty = Certainty.SUSPECTED) -> Reason:
        kind = Kind.SLOW_RANK if certainty is Certainty.IS_WORK else Kind.STALLED_RANK
        return Reason(kind, cause, [_as_told(process)], certainty=certainty)

    if process.death is not None or process.state == "stopped":
        return end(Cause.EXITED if process.death else Cause.STOPPED)
    if not process.readable:
        # If the window has no sample, then even reading the process has blocked for the whole wait,
        # as happens when it is stuck in a driver.
        return None if activity.window(process, clock.window_start) else end(Cause.BLOCKED)
    since, certainty = activity.held_by_gpu(process)
    if process.gpu_mode == "spins" and since <= clock.window_start:
        return end(Cause.AWAITS_OWN_GPU, certainty)
    moves = activity.working(process, clock.window_start)
    if moves and not activity.does_no_work(process, clock.window_start):
        return None if _may_only_spin(process, clock) else end(Cause.WORKING, Certainty.IS_WORK)
    if process.awaits_gpu:
        return end(Cause.AWAITS_OWN_GPU, Certainty.COULD_BE_WORK)
    if not activity.watched_enough(process, clock):
        return None
    usual = Certainty.COULD_BE_WORK if moves else Certainty.SUSPECTED
    return end(
        Cause.LOOPS_WITHOUT_WORK if moves else Cause.BLOCKED, _by_chain(process, clock) or usual
    )


def _by_chain(process: RankState, clock: Clock) -> Certainty | None:
    # Only the code shows that the work beside a wait in vain can't end it, and that may mislead.
    if chains.waits_in_vain(process) and activity.uses_resources(process, clock.window_start):
        return Certainty.COULD_BE_WORK
    if chains.is_proved_stuck(process):
        return Certainty.PROVED
    if spin := chains.spin_of(process):
        sure = not spin.stirs and (spin.holder or (process.call and not process.on_gpu))
        return Certainty.SUSPECTED if sure else Certainty.COULD_BE_WORK
    if (ago := chains.holder_worked_ago(process)) is not None and ago < clock.threshold:
        served = process.served_ago is not None and process.served_ago < clock.threshold
        guessed = any(link.presumed for link in process.obstacles)
        return Certainty.COULD_BE_WORK if guessed and not served else Certainty.IS_WORK
    if chains.shows_a_fault(process):
        return Certainty.SUSPECTED
    if any(link.holder and link.holder.working for link in chains.firm(process)):
        return Certainty.COULD_BE_WORK  # a worker that waits for the disk uses little CPU
    if chains.helpers_stir(process, clock.threshold):
        return Certainty.COULD_BE_WORK
    unseen = works_elsewhere(process) or frames.shows("awaits_nodes", process.frames)
    return Certainty.UNSEEN if unseen else None


def works_elsewhere(process: RankState) -> bool:
    """Whether the process is, or waits for, a program whose work runs outside its process tree."""
    children = (link.holder for link in process.obstacles if link.kind is Blocker.CHILD)
    names = {process.executable, *(child.executable for child in children if child)}
    remote = frames.shows("awaits_remote_work", frames.on_top(process.frames))
    return remote or not frames.programs().work_elsewhere.isdisjoint(names)


def _may_only_spin(process: RankState, clock: Clock) -> bool:
    """Whether the process's CPU use may yet turn out to be a busy wait.

    At first sight, a host that spins or waits for its GPU looks like one that works.
    """
    young = activity.observed(process, -math.inf) < SETTLED
    unsure = (process.on_gpu and young) or activity.may_be_spinning(process, clock)
    return unsure and not activity.moved(process, clock.window_start)


def _as_told(process: RankState) -> RankState:
    """The process as the verdict describes it.

    Links that say nothing are left out, and the thread that a spinning GPU holds up comes first.
    """
    links, threads = process.obstacles, process.threads
    if chains.spin_of(process) is None:
        links = tuple(link for link in links if link.kind is not Blocker.SPIN)
    passing = (link.presumed or (link.holder and link.holder.working) for link in links[-2:-1])
    if any(passing) and links[-1].kind is Blocker.SLEEP:
        links = links[:-1]
    bystander = any(link.for_requests or link.kind is Blocker.TASK for link in links) or (
        frames.in_a_handler(process.frames) and not process.awaits_gpu
    )
    if process.gpu_mode == "spins" and bystander:
        others = (each for each in threads[1:] if not frames.waits_for_requests(each.frames))
        own = [thread for thread in others if any(map(is_user_frame, thread.frames))]
        links, threads = ((), (*own, threads[0])) if own else (links, threads)
    return replace(process, obstacles=links, threads=threads)


def quiet_since(end: Reason, clock: Clock) -> float:
    """When the culprits, or the programs that they wait for, last worked.

    A wait for them is timed only from then.
    """
    if end.cause is Cause.AWAITS_OWN_GPU:
        return max(activity.held_by_gpu(each)[0] for each in end.ranks)
    if end.certainty is Certainty.IS_WORK or end.cause in (Cause.EXITED, Cause.STOPPED):
        return -math.inf
    own = (activity.unworked_since(each, clock.threshold) for each in end.ranks)
    sure = (each for each in end.ranks if not any(link.presumed for link in each.obstacles))
    holders = (clock.now - ago for ago in map(chains.holder_worked_ago, sure) if ago)
    served = (clock.now - each.served_ago for each in end.ranks if each.served_ago)
    return max(*own, *holders, *served, -math.inf)


def with_other_hosts(reason: Reason, job: JobState) -> Reason:
    """Lowers the certainty to UNSEEN if a healthy rank on another host could explain the wait."""
    exempt = reason.certainty is Certainty.PROVED or reason.kind in (
        Kind.COLLECTIVE_MISMATCH,
        Kind.DEADLOCK,
    )
    if (
        exempt
        or (job.world_size or 0) <= len(job.ranks)
        or not all(map(_may_await_a_peer, reason.ranks))
    ):
        return reason
    # With a rendezvous on loopback, all ranks are on this host, so one that is not seen has never
    # started. That does not hold where this gpuwatch sees only some of the host's ranks: in a pod,
    # or when a launcher gave each rank a `gpuwatch run` of its own.
    starting, origin = reason.wait is not None and reason.wait.is_starting, job.origin
    apart = job.root is not None and bool(origin.run or origin.slurm_job)
    apart |= origin.in_a_pod or any(rank.pod for rank in job.ranks)
    local = starting and (origin.is_loopback or origin.address is None) and not apart
    return reason if local else reason.at_most(Certainty.UNSEEN)


def _may_await_a_peer(rank: RankState) -> bool:
    failed = rank.thrown and (rank.thrown.uncaught or rank.thrown.in_cleanup)
    if failed or rank.death is not None or rank.state == "stopped":
        return False
    calls = (rank.call is not None and not rank.call.is_exit) or bool(heads(rank))
    calls |= rank.role is not None and bool(frames.awaited_loops(rank.frames))
    on_gpu = bool(rank.awaits_gpu) or rank.gpu_mode == "spins"
    # A loop that keeps waking may be polling a store or a shared folder for another host's result.
    recent = rank.activity[-8:]
    polls = len({sample.wakeups for sample in recent}) > max(2, len(recent) // 2)
    return calls or on_gpu or polls or any(link.kind in _SHARED for link in rank.obstacles)

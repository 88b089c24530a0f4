"""Tells a process that waits for requests from one that is stuck."""

import itertools
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gpuwatch.diagnosis.hangs import counters
from gpuwatch.diagnosis.hangs.waits import heads
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker
from gpuwatch.model.stacks import Frame, is_user_frame

# Where servers, actors and notebooks wait to be given work.
_INBOX = re.compile(
    r"/multiprocessing/(connection|managers)\.py|/asyncio/(base_events|runners)\.py"
    r"|/socketserver\.py|/zmq/|/grpc/|/ray/_private/worker\.py|/ipykernel/|/distributed/rpc/"
)
# vLLM's workers and its engine: a call, and its caller. Other callers wait there for a result.
_VLLM_RESTS = {("dequeue", "worker_busy_loop"), ("get", "_process_input_queue")}
# SGLang's schedulers go round their loop all the time, and run a batch only below these.
_SGLANG_LOOP, _SGLANG_WORK = "event_loop_", re.compile(r"run_batch|batch_result|batch_sample|_pp_")
_QUEUES = ("/queue.py", "/multiprocessing/queues.py")
_HANDING_OUT = ("broadcast", "scatter", "recv", "irecv")


def trains(job: JobState) -> bool:
    """DDP reduces gradients from C++ or inside backward."""
    return any(
        not entry.frames or any("backward" in (f.function or "") for f in entry.frames)
        for rank in job.ranks
        for entry in rank.collectives[-64:]
    )


def loads_data(rank: RankState) -> bool:
    return any("/torch/utils/data/" in (frame.file or "") for frame in rank.frames[:12])


def _by_its_framework(frames: Sequence[Frame]) -> bool | None:
    """None if it is no server that is known."""
    files, names = (
        [frame.file or "" for frame in frames],
        [frame.function or "" for frame in frames],
    )
    if any("/vllm/v1/e" in file for file in files):  # its engine and its executors
        return not _VLLM_RESTS.isdisjoint(pairwise(names))
    if any(
        "/sglang/" in file and name.startswith(_SGLANG_LOOP)
        for file, name in zip(files, names, strict=True)
    ):
        return not any(
            _SGLANG_WORK.search(name) for name in names if not name.startswith(_SGLANG_LOOP)
        )
    return None


def _beneath_own_code(frames: Sequence[Frame]) -> Iterator[Frame]:
    """A notebook's cell, or a request's handler, runs on top of the loop that waits."""
    return itertools.takewhile(lambda frame: not is_user_frame(frame), frames[:8])


def is_inbox(frames: Sequence[Frame]) -> bool:
    return any(_INBOX.search(frame.file or "") for frame in _beneath_own_code(frames))


def rests(rank: RankState, job: JobState) -> bool:
    """It is where a healthy process waits for its next request, or for its user."""
    if (known := _by_its_framework(rank.frames)) is not None:
        return known and rank.call is None
    if rank.call is not None or loads_data(rank):
        return False
    first = rank.obstacle
    # A training loop's queue is fed by its own prefetching, and a server's by its clients.
    if any((frame.file or "").endswith(_QUEUES) for frame in _beneath_own_code(rank.frames)):
        return not trains(job) and not (first and first.nobody_left)
    listens = first is not None and first.stage == "listening"
    prompts = first is not None and first.kind in (Blocker.TERMINAL, Blocker.DEBUGGER)
    at_prompt = rank.awaits_input or (prompts and first is not None and not first.writing)
    return rank.rests or listens or at_prompt or is_inbox(rank.frames)


def resting(job: JobState) -> list[RankState]:
    return [rank for rank in job.live if rests(rank, job)]


def awaits_orders(rank: RankState, job: JobState) -> bool:
    """It is in a call by which a leader hands out a request."""
    ops = [entry.op for entry in heads(rank)] or ([rank.call.op] if rank.call else [])
    ops = ops or counters.ahead_in(rank, job)
    return bool(ops) and all(op.startswith(_HANDING_OUT) for op in ops)


def is_idle(job: JobState) -> bool:
    """Each rank rests with no work on its GPU, or waits for the orders of one that does."""
    if not all(rank.activity for rank in job.live):
        return _polls_for_requests(job)
    at_rest = resting(job)
    others = [rank for rank in job.live if not any(rank is each for each in at_rest)]
    if not at_rest or any(rank.gpu_mode in ("works", "spins") for rank in at_rest):
        return False
    # Somebody at a debugger's prompt holds the others up, and so does a trainer's loader.
    if others and (
        trains(job) or any(rank.awaits_input or _is_at_prompt(rank) for rank in at_rest)
    ):
        return False
    return all(awaits_orders(rank, job) for rank in others)


def _is_at_prompt(rank: RankState) -> bool:
    return rank.obstacle is not None and rank.obstacle.kind in (Blocker.TERMINAL, Blocker.DEBUGGER)


def _polls_for_requests(job: JobState) -> bool:
    """Idle SGLang ranks broadcast an empty list of requests again and again."""
    return all(
        rank.gpu_mode != "works"
        and rank.collectives
        and all(any(f.function == "recv_requests" for f in e.frames) for e in rank.collectives[-8:])
        for rank in job.live
    )

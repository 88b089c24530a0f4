"""Runs mixed collectives, and checks their results and the Flight Recorder's entries.

It is modelled on pytorch#142260, which turned the Flight Recorder on so that stuck collectives
could be explained.
"""

import functools
import json
import os
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .devices import claim, torch_plan
from .trial import Plan, Request, Trial, jitter, require

_STEPS = 40
_CPU_RANKS = 3  # the fewest ranks among which one can be the odd one out
_OPS = ("all_reduce", "broadcast", "all_gather", "reduce", "all_to_all", "barrier")


class Group(NamedTuple):
    handle: Any
    ranks: list[int]


def prepare(request: Request) -> Plan:
    plan = torch_plan(request)
    plan.on_cpu = not request.gpus or (request.provoke and request.gpus < _CPU_RANKS)
    plan.processes = _CPU_RANKS if plan.on_cpu else request.gpus
    plan.exclusive = not plan.on_cpu
    if not dist.is_available():
        plan.skip = "this torch was built without torch.distributed"
    elif request.gpus and plan.on_cpu:
        plan.warnings.append("provoking needs 3 ranks, so it ran over gloo")
    return plan


def run(trial: Trial) -> None:
    device = claim(trial, trial.rank)
    # A FileStore, because TCPStore listens on every interface.
    store = dist.FileStore(os.path.join(trial.directory, "store"), trial.size)
    backend = "nccl" if trial.gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=trial.rank, world_size=trial.size)
    everyone = list(range(trial.size))
    groups = [Group(dist.group.WORLD, everyone)]
    if trial.size > 2:
        groups += [Group(dist.new_group(ranks), ranks) for ranks in (everyone[:-1], everyone[1:])]

    shared, own = trial.shared_random(), trial.own_random()
    fault_at = shared.randrange(_STEPS) if trial.provoke else None
    made: list[tuple[str, str]] = []
    in_flight: list[Callable[[], None]] = []
    previous = None
    for step in range(_STEPS):
        group, op, length = shared.choice(groups), shared.choice(_OPS), shared.randint(1, 4096)
        root, asynchronous = shared.choice(group.ranks), shared.random() < 0.4
        if step == fault_at or (trial.gpus and group is not previous):
            _finish(in_flight)  # NCCL may deadlock when two communicators run at once
        previous = group
        if step == fault_at:
            _fall_out_of_step(trial, shared, device)
        if trial.rank in group.ranks:
            jitter(own)
            in_flight.append(_start(op, group, trial.rank, root, length, step, device))
            made.append((group.handle.group_name, op))
            if not asynchronous:
                _finish(in_flight)
    _finish(in_flight)
    check_recorder(made, backend)
    dist.barrier()
    dist.destroy_process_group()


def _finish(in_flight: list[Callable[[], None]]) -> None:
    while in_flight:
        in_flight.pop(0)()


def _start(
    op: str, group: Group, rank: int, root: int, length: int, step: int, device: Any
) -> Callable[[], None]:
    """Begin one collective, and return the function that waits for it and checks its values."""
    kind = {"dtype": torch.float32, "device": device}
    filled = functools.partial(torch.full, (length,), **kind)
    options = {"group": group.handle, "async_op": True}
    mine = filled(step + rank)
    results, expected = [mine], [sum(step + member for member in group.ranks)]
    if op == "all_reduce":
        work = dist.all_reduce(mine, **options)
    elif op == "broadcast":
        work, expected = dist.broadcast(mine, src=root, **options), [step + root]
    elif op == "reduce":
        work, results = dist.reduce(mine, dst=root, **options), results if rank == root else []
    elif op == "barrier":
        work, results = dist.barrier(**options), []
    else:
        expected = [step + member for member in group.ranks]
        whole = functools.partial(torch.full, (length * len(group.ranks),), **kind)
        received = whole(-1)
        results = list(received.chunk(len(group.ranks)))
        if op == "all_gather":
            work = dist.all_gather(results, mine, **options)
        else:
            work = dist.all_to_all_single(received, whole(step + rank), **options)

    def finish() -> None:
        work.wait()
        for result, value in zip(results, expected, strict=False):
            # Compare on the CPU, so that a faulty GPU does not check its own results.
            require(bool((result.cpu() == value).all()), f"{op} gave wrong values")

    return finish


def _fall_out_of_step(trial: Trial, shared: random.Random, device: Any) -> None:
    culprit, skips = shared.randrange(trial.size), shared.random() < 0.5
    trial.note(culprit=culprit)
    tensor = torch.ones(256, device=device)
    if trial.rank != culprit:
        dist.all_reduce(tensor)
    elif not skips:
        dist.broadcast(tensor, src=(culprit + 1) % trial.size)
    dist.barrier()


def _recorded(backend: str) -> list[Any]:
    c10d = torch._C._distributed_c10d
    if backend != "nccl":
        dump = c10d._dump_fr_trace_json()
    elif (name := dist.group.WORLD._get_backend(torch.device("cuda")).name()) == "nccl":
        dump = c10d._dump_nccl_trace_json()
    else:  # from torch 2.15, the "nccl" backend is really nccl2, which has a recorder of its own
        dump = c10d._dump_fr_trace_json(backend=name)
    return list(json.loads(dump).get("entries", []))


def check_recorder(made: list[tuple[str, str]], backend: str) -> None:
    entries = _recorded(backend)
    require(len(entries) == len(made), "the flight recorder has not one entry for each call")
    for entry, (group, op) in zip(entries, made, strict=True):
        same = entry["process_group"][0] == group and op in entry["profiling_name"]
        require(same, f"the flight recorder has {entry['profiling_name']} where {op} was called")

"""Whether one process is a rank, which one, and what ties it to its peers."""

import os
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from gpuwatch.model.jobs import Origin
from gpuwatch.sensors import jax, nccl
from gpuwatch.sensors.target import C10D, Group, Target
from gpuwatch.system import procfs
from gpuwatch.system.helpers import is_helper
from gpuwatch.system.memory import Memory, UnreadableError

BACKEND_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl_watchd", "pt_nccl_heartbt")
_JAX_THREADS = 8  # a JAX client has more threads than this, and a worker forked from it has fewer
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Identity(NamedTuple):
    # It has, or is making, a process group; otherwise only its launcher calls it a rank.
    certain: bool
    rank: int | None
    world_size: int | None
    local_index: int | None
    ties: frozenset[Hashable]  # processes that share any of these are one job
    # The launcher's variables and mp.spawn's index. A child inherits these, so they do not prove
    # that it is a rank.
    marks: tuple[object, ...]
    spawned: bool  # it was started by mp.spawn
    origin: Origin
    bare: bool = False  # it is on a GPU, and nothing says that it is a rank


def has_backend_threads(pid: int) -> bool:
    """Whether the process has gloo's or NCCL's threads.

    Thread names are public, so this works on a process that may not be read.
    """
    return any(thread.name.startswith(BACKEND_THREADS) for thread in procfs.thread_stats(pid))


def identify(target: Target, stat: procfs.Stat, *, on_gpu: bool = False) -> Identity | None:
    groups = target.groups()
    if groups and stat.forked and not _made_its_own(groups[0], target, stat):
        return None  # a forked worker, with a frozen copy of its parent's groups
    env = target.environment()
    spawn_index, joining = _from_stack(target)
    rank, world_size = from_environment(env)
    marks = (rank, world_size, env.get("LOCAL_RANK"), spawn_index)
    local_index = _number(env.get("LOCAL_RANK"))
    if spawn_index is not None:
        rank, world_size, local_index = None, None, spawn_index  # the variables are the parent's

    method = member = None
    if groups:
        exact = target.rank_in(groups[0])
        trusted = rank if world_size == len(groups[0].ranks) else None
        rank, world_size = trusted if exact is None else exact, len(groups[0].ranks)
        method = _init_method(target)
    elif joining is not None:
        launched_as = from_environment(env)
        rank = launched_as[0] if joining.rank is None else joining.rank
        world_size = joining.world_size or launched_as[1]
        method = joining.method
    elif (member := jax.membership(target)) is not None:
        if stat.forked and stat.threads < _JAX_THREADS:
            return None
        rank, world_size, method = member
    # Without a readable interpreter, a backend's threads are the only sign of a group.
    certain = bool(groups or joining or member) or (
        target.python is None and has_backend_threads(target.pid)
    )
    if not certain and is_helper(procfs.arguments(target.pid)):
        return None  # under srun, `gpuwatch run` has the variables of the rank that it starts
    if not certain and rank is None and local_index is None and not target.has_library("libucxx"):
        return _bare(target, stat, env) if on_gpu else None
    address, spawned = _rendezvous(env, method), spawn_index is not None
    ties = _ties(target.pid, stat.parent, env, address, spawned=spawned)
    run = env.get("TORCHELASTIC_RUN_ID") or env.get("PMIX_NAMESPACE")
    slurm = env.get("SLURM_JOB_ID"), env.get("SLURM_JOB_NODELIST")
    origin = Origin(address, run, *slurm, "KUBERNETES_SERVICE_HOST" in env)
    return Identity(certain, rank, world_size, local_index, ties, marks, spawned, origin)


def _bare(target: Target, stat: procfs.Stat, env: Mapping[str, str]) -> Identity:
    """The identity of a process that is on a GPU, but has no process group.

    Its peers are its workers, its fellow workers, and the members of its NCCL communicators.
    """
    worker = stat.forked or any("multiprocessing" in word for word in procfs.arguments(stat.pid))
    ties: set[Hashable] = {("family", pid) for pid in (stat.pid, *[stat.parent] * worker)}
    shared = [each for each in nccl.communicators(target) if each.size > 1]
    ties |= {("nccl", each.hash) for each in shared}
    widest = max(shared, key=lambda each: (each.size, each.hash), default=None)
    owner = os.stat(f"/proc/{stat.pid}").st_uid
    run = f"{widest.hash:x}" if widest else None
    return Identity(
        *(False, widest.rank if widest else None, widest.size if widest else None, None),
        *(frozenset((owner, tie) for tie in ties), (), False),
        Origin(None, run, env.get("SLURM_JOB_ID"), env.get("SLURM_JOB_NODELIST")),
        bare=True,
    )


def _made_its_own(group: Group, target: Target, stat: procfs.Stat) -> bool:
    """Whether a forked process made this group itself, and did not inherit it.

    A backend's threads prove that it did. Not every backend names its threads, so there are other
    checks too.
    """
    if has_backend_threads(target.pid):
        return True
    try:
        has_parent = procfs.stat(stat.parent).stack_start == stat.stack_start
        # A fork has its parent's addresses, so an inherited group is at the same one there.
        theirs = Memory(stat.parent).read_some(group.address + 8, 16) if has_parent else None
    except OSError:
        has_parent, theirs = False, None
    if theirs == target.memory.read_some(group.address + 8, 16):
        return False
    target.recorders.read(1)
    if entries := target.recorders.collectives:
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (stat.start + 1) / procfs.TICKS
        return time.monotonic() - max(entry.at for entry in entries) < age
    return has_parent


def from_environment(env: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The rank and world size that a launcher put in the environment."""
    if "LOCAL_RANK" in env and "RANK" not in env:
        # Lightning. Slurm's or MPI's variables then number the nodes, not the ranks.
        return None, _number(env.get("WORLD_SIZE"))
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        rank, size = _number(env.get(rank_name)), _number(env.get(size_name))
        if rank is not None and size and rank < size and (size > 1 or rank_name == "RANK"):
            return rank, size
    return None, None


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 8 else None


class _Joining(NamedTuple):
    rank: int | None
    world_size: int | None
    method: str | None


def _from_stack(target: Target) -> tuple[int | None, _Joining | None]:
    """mp.spawn's index, and the arguments of an init_process_group call in progress."""
    index = joining = None
    if (python := target.python) is None or "libtorch_cpu.so" not in target.libraries:
        return None, None
    number = python.objects.small_int
    try:
        for thread in target.python_threads():
            for frame in thread.frames:
                name, file = frame.code.name, frame.code.file
                if name == "_wrap" and file.endswith("torch/multiprocessing/spawn.py"):
                    index = number(python.local(frame, "i"))
                elif name == "init_process_group" and file.endswith("distributed_c10d.py"):
                    joining = _Joining(
                        number(python.local(frame, "rank")),
                        number(python.local(frame, "world_size")),
                        _text(target, python.local(frame, "init_method")),
                    )
    except UnreadableError:
        pass
    return index, joining


def _text(target: Target, address: int) -> str | None:
    assert target.python is not None
    objects = target.python.objects
    return objects.text(address) if objects.is_a(address, "PyUnicode_Type") else None


def _init_method(target: Target) -> str | None:
    assert target.python is not None
    try:
        return _text(target, target.python.module_global(C10D, "_default_pg_init_method"))
    except UnreadableError:
        return None


def _rendezvous(env: Mapping[str, str], method: str | None) -> str | None:
    method = method and method.partition("?")[0]
    if method and method != "env://":
        return method.removeprefix("tcp://")
    return f"{env.get('MASTER_ADDR')}:{env['MASTER_PORT']}" if "MASTER_PORT" in env else None


def _ties(
    pid: int, parent: int, env: Mapping[str, str], address: str | None, *, spawned: bool
) -> frozenset[Hashable]:
    ties: set[Hashable] = set()
    if address:
        local = address.startswith(("127.", "localhost", "[::1]", "::1", "0.0.0.0"))
        ties.add((address, os.readlink(f"/proc/{pid}/ns/net") if local else None))
    if mpi_job := env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid"):
        ties.add(("mpi", mpi_job))
    elif "SLURM_STEP_ID" in env and "LOCAL_RANK" not in env and not spawned:
        ties.add(("slurm", env.get("SLURM_JOB_ID"), env["SLURM_STEP_ID"]))
    if spawned or not ties or "TORCHELASTIC_RUN_ID" in env:
        ties.add(("parent", parent))
    owner = procfs.fields(f"/proc/{pid}/status")["Uid"].split()[0]
    return frozenset((owner, env.get("TORCHELASTIC_RESTART_COUNT"), tie) for tie in ties)

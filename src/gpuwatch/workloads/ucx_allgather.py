"""Runs all-gathers over ucxx on host, device and managed memory, and checks the results.

It is modelled on rapidsai/ucxx#749, in which UCX 1.22.0 segfaulted on a receive and the surviving
process waited for ever.
"""

import asyncio
import contextlib
import ctypes
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import ucxx
from ucxx.types import Tag

from .trial import Plan, Request, Trial, require

_RANKS = 3
_ROUNDS = 12
Allocator = Callable[[Any], Any]  # a NumPy array -> a buffer with its contents


def prepare(request: Request) -> Plan:
    # Import cuda.core now. Otherwise ucxx's progress thread would, and an endpoint times out if
    # that thread is slow. The import does not load the driver, so trials can still be forked after
    # it.
    with contextlib.suppress(ImportError):
        importlib.import_module("cuda.core")
    version = ".".join(map(str, ucxx.get_ucx_version()))
    plan = Plan(_RANKS, exclusive=bool(request.gpus), versions={"ucx": version})
    plan.versions["ucxx"] = ucxx.__version__
    if version == "1.22.0":
        plan.warnings.append(
            "UCX 1.22.0 crashes on a receive into async managed memory (rapidsai/ucxx#749): "
            "use another version, or set UCX_CUDA_COPY_DMABUF=no"
        )
    return plan


def run(trial: Trial) -> None:
    asyncio.run(_all_gather(trial))


def _allocators(trial: Trial) -> dict[str, Allocator]:
    kinds: dict[str, Allocator] = {"host": np.copy}
    if not trial.gpus:
        return kinds
    rmm = importlib.import_module("rmm")
    importlib.import_module("rmm._cuda.gpu").setDevice(trial.rank % trial.gpus)

    def from_resource(resource: Any) -> Allocator:
        def allocate(array: Any) -> Any:
            buffer = rmm.DeviceBuffer(size=array.nbytes, mr=resource)
            buffer.copy_from_host(array)
            buffer.copy_to_host()  # synchronises, as UCX knows nothing of the stream
            return buffer

        return allocate

    kinds["device"] = from_resource(rmm.mr.CudaMemoryResource())
    try:
        experimental = importlib.import_module("rmm.mr.experimental")
        kinds["managed"] = from_resource(experimental.CudaAsyncManagedMemoryResource())
    except (ImportError, AttributeError, RuntimeError):
        trial.note(
            warnings=["async managed memory was not tested: it needs CUDA 13 and a newer RMM"]
        )
    return kinds


async def _exchange(trial: Trial, topic: str, mine: bytes) -> dict[int, bytes]:
    """Gives `mine` to the other ranks, waits for theirs, and returns those by rank.

    It uses files, because a ucxx listener binds every network interface.
    """
    paths = [os.path.join(trial.directory, f"{topic}-{rank}") for rank in range(trial.size)]
    with open(f"{paths[trial.rank]}.new", "wb") as file:
        file.write(mine)
    os.replace(file.name, paths[trial.rank])
    while not all(map(os.path.exists, paths)):
        await asyncio.sleep(0.005)
    theirs = {}
    for rank in set(range(trial.size)) - {trial.rank}:
        with open(paths[rank], "rb") as peer_file:
            theirs[rank] = peer_file.read()
    return theirs


def _contents(seed: int, round_number: int, rank: int, size: int) -> Any:
    return np.random.default_rng([seed, round_number, rank]).integers(0, 256, size, dtype="u1")


def _crash() -> None:
    ctypes.string_at(16)


async def _all_gather(trial: Trial) -> None:
    allocators = list(_allocators(trial).items())
    ucxx.init()
    addresses = await _exchange(trial, "address", bytes(ucxx.get_worker_address()))
    peers = {
        rank: await ucxx.create_endpoint_from_worker_address(ucxx.get_ucx_address_from_buffer(raw))
        for rank, raw in addresses.items()
    }
    shared, own = trial.shared_random(), trial.own_random()
    culprit = shared.randrange(trial.size) if trial.provoke else None
    if culprit is not None:
        trial.note(culprit=culprit)
    for number in range(_ROUNDS):
        kind, allocate = allocators[number % len(allocators)]
        size = shared.choice((64, 4096, 1 << 20))
        if trial.provoke and number == _ROUNDS // 2:
            await _exchange(trial, "midway", b"")
            size = 64  # a small send completes without its receiver, so the survivors just wait
            if trial.rank == culprit:
                await asyncio.sleep(0.1)
                _crash()
        await asyncio.sleep(own.uniform(0, 0.002))
        mine = allocate(_contents(trial.seed, number, trial.rank, size))
        received = {rank: allocate(np.zeros(size, "u1")) for rank in peers}
        await asyncio.gather(
            *(
                peer.send(mine, tag=number << 8 | trial.rank, force_tag=True)
                for peer in peers.values()
            ),
            *(ucxx.recv(received[rank], tag=Tag(number << 8 | rank)) for rank in peers),
        )
        for rank, buffer in received.items():
            data = buffer if kind == "host" else buffer.copy_to_host()
            intact = np.array_equal(data, _contents(trial.seed, number, rank, size))
            require(intact, f"an all-gather into {kind} memory gave wrong contents")
    await _exchange(trial, "done", b"")  # nobody hangs up while a peer is still receiving

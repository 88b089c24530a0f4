"""The jobs of `gpuwatch demo`: each trains a small model on the CPU, in three ranks or alone.

It is run as a script, under the name of a function in JOBS or ALONE. Each fault is real, and
nothing here knows of gpuwatch.
"""

import ctypes
import datetime
import itertools
import mmap
import os
import queue
import resource
import signal
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

RANKS = 3
FEATURES = 64
FAULT_AT = 25  # steps
CACHED_CLIPS = 350


def fresh_batch() -> "torch.Tensor":
    time.sleep(0.1)
    return torch.randn(16, FEATURES)


def train_step(model: "torch.nn.Linear", batch: "torch.Tensor", step: int) -> "torch.Tensor":
    model.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    dist.all_reduce(model.weight.grad)
    with torch.no_grad():
        model.weight -= 0.01 * model.weight.grad / RANKS
    if step % 4 == 0:
        dist.all_gather([torch.empty(()) for _ in range(RANKS)], loss.detach())
    return loss.detach()


def healthy(model: "torch.nn.Linear", rank: int) -> None:
    for step in itertools.count():
        train_step(model, fresh_batch(), step)


def mismatch(model: "torch.nn.Linear", rank: int) -> None:
    for step in itertools.count():
        loss = train_step(model, fresh_batch(), step)
        if step == FAULT_AT and rank == 0:
            # Only one rank makes this call.
            dist.broadcast(loss, src=0)


def stalled_rank(model: "torch.nn.Linear", rank: int) -> None:
    batches: queue.Queue[torch.Tensor] = queue.Queue()
    for step in itertools.count():
        if step < FAULT_AT or rank != 2:  # rank 2's shard runs out, and nothing says so
            batches.put(fresh_batch())
        batch = batches.get()
        train_step(model, batch, step)


def augment(batch: "torch.Tensor", rank: int) -> "torch.Tensor":
    if rank == 1:
        time.sleep(0.05)  # its shard is on slower storage
    return batch.flip(1)


def straggler(model: "torch.nn.Linear", rank: int) -> None:
    for step in itertools.count():
        train_step(model, augment(fresh_batch(), rank), step)


def native_crash(model: "torch.nn.Linear", rank: int) -> None:
    shard = mmap.mmap(-1, 1 << 20)
    address = ctypes.addressof(ctypes.c_char.from_buffer(shard))
    view = (ctypes.c_float * FEATURES).from_address(address)
    offsets = torch.frombuffer(view, dtype=torch.float32)
    for step in itertools.count():
        batch = fresh_batch()
        if step == 2 * FAULT_AT and rank == 1:
            shard.close()  # `offsets` still points into it
        batch += offsets
        train_step(model, batch, step)


class Clips:
    """The first clips are in a local cache, and the rest have to be fetched."""

    def __getitem__(self, index: int) -> "torch.Tensor":
        time.sleep(0.001 if index < CACHED_CLIPS else 0.25)
        return torch.randn(FEATURES)

    def __len__(self) -> int:
        return 10**9


def forward(model: "torch.nn.Linear", batch: "torch.Tensor") -> "torch.Tensor":
    time.sleep(0.05)  # stands for the time that a large model takes
    return model(batch).square().mean()


def starved_loader(model: "torch.nn.Linear") -> None:
    for batch in torch.utils.data.DataLoader(Clips()):
        forward(model, batch).backward()


def leak(model: "torch.nn.Linear") -> None:
    # With this limit the leak ends in a MemoryError after five minutes, and harms nothing else.
    with open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[0]) * mmap.PAGESIZE + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    history = []
    while True:
        batch = torch.randn(640, FEATURES)
        forward(model, batch).backward()
        history.append(batch)


ALONE = {job.__name__: job for job in (starved_loader, leak)}
JOBS = {job.__name__: job for job in (healthy, mismatch, stalled_rank, straggler, native_crash)}


def run_rank(job: Callable[["torch.nn.Linear", int], None], rank: int, meeting: str) -> None:
    forever = datetime.timedelta(days=30)  # a hang is left for the user to look at
    dist.init_process_group("gloo", meeting, forever, world_size=RANKS, rank=rank)
    job(torch.nn.Linear(FEATURES, FEATURES, bias=False), rank)


def main() -> None:
    """Forks the ranks, so torch is imported once. Like torchrun, ends them all if one fails."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stem = os.path.splitext(os.path.abspath(__file__))[0]
    if job := ALONE.get(os.path.basename(stem)):
        return job(torch.nn.Linear(FEATURES, FEATURES))
    ranks = []
    for rank in range(RANKS):
        if (pid := os.fork()) == 0:
            return run_rank(JOBS[os.path.basename(stem)], rank, f"file://{stem}.store")
        ranks.append(pid)
    ranks.remove(os.wait()[0])
    time.sleep(0.1)
    for pid in ranks:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
    sys.exit(1)


if __name__ == "__main__":
    main()

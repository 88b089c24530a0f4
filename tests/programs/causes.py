"""Jobs whose verdict has to give the cause. They are launched as those of scenarios.py are."""

import asyncio
import atexit
import ctypes
import fcntl
import json
import logging
import mmap
import multiprocessing
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import blocked
import scenarios
import torch
import torch.distributed as dist
from scenarios import Samples, mark, reduce, steps
from torch.utils.file_baton import FileBaton


def lock_held_outside(rank):
    for faulty in steps(rank, 1):
        if faulty:
            fcntl.flock(blocked.held_lock("flock"), fcntl.LOCK_EX)  # culprit
        reduce()


def lock_held_by_a_waiter(rank):
    with open("cache.lock", "w") as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        reduce()
        if rank == 1:
            fcntl.flock(lock, fcntl.LOCK_EX)
        reduce()


def killed_build(rank):
    if rank == 0:
        os.close(os.open("lock", os.O_CREAT))
        os.utime("lock", (0, time.time() - 86400))
    reduce()
    FileBaton("lock").wait()  # culprit


def decode():
    blocked.releasing.pthread_mutex_lock(blocked.first)  # culprit


def forked_under_a_mutex(rank):
    if rank == 1:
        blocked.beside(blocked.hold_then_need_gil)
    samples = Samples(decode if rank == 1 else None)
    for _ in torch.utils.data.DataLoader(samples, num_workers=2):
        reduce()


def spin():
    blocked.releasing.pthread_spin_init(blocked.first, 0)
    blocked.releasing.pthread_spin_lock(blocked.first)
    threading.Timer(0.05, print).start()
    blocked.keeping.pthread_spin_lock(blocked.first)  # culprit


def spins_with_the_gil(rank):
    for faulty in steps(rank, 1):
        if faulty:
            spin()
        reduce()


def spins_at_exit(rank):
    reduce()
    if rank == 1:
        atexit.register(spin)


def stuck_in_finally(rank):
    try:
        for faulty in steps(rank, 1):
            if faulty:
                raise ValueError("bad label")  # culprit
            reduce()
    finally:
        queue.Queue().get()


def barrier_in_finally(rank):
    try:
        if rank == 1:
            raise ValueError("bad label")  # culprit
        reduce()
    finally:
        dist.barrier()


def cannot_exit(rank):
    threading.Thread(target=threading.Event().wait, name="uploader").start()
    for faulty in steps(rank, 1):
        if faulty:
            raise ValueError("bad label")  # culprit
        reduce()


def swallows(rank):
    for faulty in steps(rank, 1):
        try:
            if faulty:
                raise MemoryError("no room")
            reduce()
        except MemoryError:
            logging.exception("skipping")
    dist.barrier()  # culprit


def gather():
    dist.all_gather([torch.empty(4) for _ in range(dist.get_world_size())], torch.ones(4))


def vision_encoder():
    gather()


def skips_a_branch(rank):
    for faulty in steps(rank, 1):
        if not faulty:
            vision_encoder()
        reduce()  # culprit


def skips_a_block(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vision, self.text = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)

        def forward(self, x, has_image):
            if has_image:
                x = self.vision(x)
            return self.text(x)  # culprit

    net, mesh = Net(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (net.vision, net.text, net):
        fully_shard(module, mesh=mesh)
    for faulty in steps(rank, 1):
        net(torch.ones(2, 6), not faulty).sum().backward()
        dist.barrier()


def evaluates_alone(rank):
    scenarios.healthy(rank)
    if rank == 0:
        dist.all_reduce(torch.ones(1))  # culprit


def stage_skips_a_step(rank):
    data = torch.ones(8)
    for faulty in steps(rank, 1):
        if not faulty:
            if rank > 0:
                dist.irecv(data, rank - 1).wait()
            if rank < 2:
                dist.isend(data, rank + 1).wait()
        dist.all_reduce(data)  # culprit


def all_blocked(rank):
    for faulty in steps(rank, rank):
        if faulty:
            os.read(os.pipe()[0], 1)  # culprit
        reduce()


def all_await_requests(rank):
    reduce()
    mark(f"idle-{rank}")
    multiprocessing.Queue().get()


def retries(rank):
    for faulty in steps(rank, 1):
        attempts = 0
        while faulty:
            try:
                json.loads("{")
            except ValueError:
                attempts += 1
                time.sleep(0.25)  # culprit
        reduce()


def feeder_dies(rank):
    batches = queue.Queue()
    for faulty in steps(rank, 1):
        if faulty:
            threading.Thread(target=blocked.fill, args=(batches,)).start()
            batches.get()  # culprit
        reduce()


def feeder_dies_beside_a_monitor(rank):
    def monitor():
        while Path("/proc/self/maps").read_bytes():
            time.sleep(0.2)

    batches = queue.Queue()
    threading.Thread(target=monitor, daemon=True).start()
    for faulty in steps(rank, 1):
        if faulty:
            threading.Thread(target=blocked.fill, args=(batches,)).start()
            batches.get()  # culprit
        reduce()


def starves_its_pool(rank):
    pool = ThreadPoolExecutor(1)
    for faulty in steps(rank, 1):
        if faulty:
            pool.submit(lambda: pool.submit(int).result()).result()  # culprit
        reduce()


def upload_never_ends(rank):
    for faulty in steps(rank, 1):
        if faulty:
            ThreadPoolExecutor().submit(lambda: time.sleep(600)).result()
        reduce()


def downloads_in_asyncio(rank):
    async def download():
        await asyncio.Event().wait()  # culprit

    for faulty in steps(rank, 0):
        if faulty:
            asyncio.run(download())
        dist.broadcast(torch.ones(8), src=0)


def key_never_set(rank):
    store, version = dist.distributed_c10d._get_default_store(), 4
    for faulty in steps(rank, 1):
        if faulty:
            store.get(f"weights/{version}")  # culprit
        reduce()


def extra_group(rank):
    if rank == 0:
        dist.new_group([0])
    reduce(dist.new_group([0, 1]))


def two_threads_share_a_group(rank):
    def save():
        dist.broadcast(torch.ones(8), src=0)

    if rank == 0:
        threading.Thread(target=save).start()
        time.sleep(3600)
    reduce()


def mapped_file_shrinks(rank):
    for faulty in steps(rank, 1):
        if faulty:
            with open("weights.bin", "w+b") as file:
                file.truncate(1 << 20)
                view = mmap.mmap(file.fileno(), 0)
                file.truncate(0)
            torch.frombuffer(view, dtype=torch.uint8).sum()
        reduce()


def faults_in_a_template(rank):
    for faulty in steps(rank, 1):
        if faulty:
            torch.frombuffer((ctypes.c_char * 4096).from_address(4096), dtype=torch.uint8).sum()
        reduce()


def batch_too_big(rank):
    for _ in torch.utils.data.DataLoader(torch.ones(4, 1 << 21), num_workers=int(rank == 1)):
        reduce()


if __name__ == "__main__":
    for name in sys.argv[1].split(","):
        vars(scenarios).setdefault(name, globals()[name])
    scenarios.launch(*sys.argv[1:])

"""Rank 1's prefetch thread dies, and the job hangs."""

import itertools
import queue
import threading

import torch
import torch.distributed as dist


def read_shard(batches):
    for group in itertools.count():
        if dist.get_rank() == 1 and group == 40:
            raise ValueError(f"row group {group} is empty")
        batches.put(torch.randn(8))


dist.init_process_group("gloo")
batches = queue.Queue(2)
threading.Thread(target=read_shard, args=[batches], name="prefetch", daemon=True).start()
while True:
    gradient = batches.get()
    dist.all_reduce(gradient)

"""Rank 0 alone calls barrier."""

import torch
import torch.distributed as dist


def save_checkpoint():
    dist.barrier()


dist.init_process_group("gloo")
for step in range(1, 100):
    dist.all_reduce(torch.randn(9))
    if step % 25 == 0 and dist.get_rank() == 0:
        save_checkpoint()

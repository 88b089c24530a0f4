"""Rank 1 takes longer over each step."""

import time

import torch
import torch.distributed as dist


def augment():
    time.sleep(0.1 if dist.get_rank() == 1 else 0)


dist.init_process_group("gloo")
while True:
    augment()
    time.sleep(0.2)
    dist.all_reduce(torch.randn(1000))

"""Rank 1 raises, and takes the other ranks with it."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(200):
    labels = torch.zeros(31 if (step, dist.get_rank()) == (120, 1) else 32, dtype=torch.long)
    loss = torch.nn.functional.cross_entropy(torch.randn(32, 10), labels)
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss:.3f}", flush=True)

"""The GPU has enough free memory, but only in small pieces."""

import torch


def take(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")


kept = []
blocks = [take(1000) for _ in range(7)]
while blocks:
    blocks.pop()
    kept.append(take(510))
logits = take(2000)

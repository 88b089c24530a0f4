"""Each step's output is kept on the GPU."""

import itertools

import torch


class Meter:
    def __init__(self):
        self.history = []

    def update(self, logits):
        self.history.append(logits)


meter = Meter()
for _step in itertools.count():
    activations = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    meter.update(torch.empty(12 << 20, dtype=torch.uint8, device="cuda"))
    sum(range(6_000_000))  # stands for the step's work
    del activations

"""Each step's output is kept on the GPU."""

import time

import torch


class Meter:
    def __init__(self):
        self.history = []

    def update(self, logits):
        self.history.append(logits)


meter = Meter()
while True:
    activations = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    meter.update(torch.empty(12 << 20, dtype=torch.uint8, device="cuda"))
    time.sleep(0.1)
    del activations

"""Runs convolutions on several threads and streams, and then exits, to test the shutdown.

It is modelled on mxnet#14382, in which storage was destroyed before the engine, so that short
processes crashed at exit.
"""

import contextlib
import threading

import torch

from .devices import claim, torch_plan
from .threads import Workers
from .trial import Plan, Request, Trial, jitter, require

_ROUNDS = 8


def prepare(request: Request) -> Plan:
    return torch_plan(request)


def run(trial: Trial) -> None:
    device, shared = claim(trial, trial.seed), trial.shared_random()
    count = shared.randint(2, 4)
    streams = [torch.cuda.Stream() for _ in range(shared.randint(1, 2) if trial.gpus else 0)]
    generator = torch.Generator().manual_seed(trial.seed)
    # Small whole numbers, so that every algorithm and precision gives nearly the exact answer.
    image = torch.randint(-3, 4, (2, 3, 32, 32), generator=generator).float()
    kernel = torch.randint(-3, 4, (4, 3, 3, 3), generator=generator).float()
    patches = torch.nn.functional.unfold(image.double(), 3, padding=1)
    expected = (kernel.double().flatten(1) @ patches).reshape(2, 4, 32, 32).float()
    running = threading.Barrier(count + 1)

    def convolve(index: int) -> None:
        stream = torch.cuda.stream(streams[index % len(streams)]) if streams else None
        with stream or contextlib.nullcontext():
            result = torch.nn.functional.conv2d(image.to(device), kernel.to(device), padding=1)
            error = (result.cpu() - expected).abs().max().item()
        require(error < 0.25, f"a convolution differs from the reference by {error:.3g}")

    def work(index: int) -> None:
        own = trial.own_random(index)
        convolve(index)
        running.wait()
        for _ in range(_ROUNDS):
            jitter(own)
            convolve(index)
        while trial.provoke:
            convolve(index)

    workers = Workers(count, work, running)
    workers.meet(running)
    if trial.provoke:
        jitter(shared, 0.02)  # then return, so that the process exits with threads inside torch
    else:
        workers.join()

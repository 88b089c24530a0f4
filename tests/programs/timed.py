"""Trains a small model, and times its own phases: timed.py NAME [fixed].

Each name is a way to lose time, and with "fixed" the job follows gpuwatch's advice on it. It prints
a line once it steps, and answers each line of its input with its shares since the one before.
"""

import collections
import contextlib
import gc
import itertools
import json
import os
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

NAME, FIXED = sys.argv[1], "fixed" in sys.argv
DEVICE = os.environ.get("DEVICE", "cpu")
spent, steps = collections.Counter(), [0]


@contextlib.contextmanager
def timed(phase):
    began = time.perf_counter()
    yield
    spent[phase] += time.perf_counter() - began


def answer():
    while os.read(0, 64):  # a thread that holds sys.stdin's lock would block each new worker
        total = spent.total()
        shares = {phase: seconds / total for phase, seconds in spent.items()}
        print(json.dumps(shares | {"step": total / max(1, steps[0])}), flush=True)
        spent.clear()
        steps[0] = 0


def decode_clip():
    time.sleep(0.06)


def augment():
    end = time.thread_time() + 0.08
    while time.thread_time() < end:
        sum(range(200))


def serve_slowly(connection):
    while connection.recv(1):
        time.sleep(0.06)
        connection.send(b"x")


class Clips(Dataset):
    share = None

    def __len__(self):
        return 4 if NAME == "short_epochs" else 10**5

    def read_shard(self):
        if self.share is None:  # stands for a file server
            self.share, server = socket.socketpair()
            if os.fork() == 0:
                self.share.close()
                serve_slowly(server)
                os._exit(0)
        self.share.send(b"?")
        os.read(self.share.fileno(), 1)

    def __getitem__(self, index):
        if NAME in ("no_workers", "few_workers"):
            decode_clip()
        elif NAME == "slow_function" and not FIXED:
            augment()
        elif NAME == "slow_storage" and not FIXED:
            self.read_shard()
        return torch.ones(128, 256)


def evaluate(model):
    with torch.no_grad():
        for _ in range(150):
            model(torch.ones(128, 256))


def score_predictions():
    end = time.thread_time() + 0.03
    while time.thread_time() < end:
        sorted(range(200))


def model_for(device):
    if device != "cpu":
        return None
    layers = (torch.nn.Linear(256, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 256))
    model = torch.nn.Sequential(*layers)
    return torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def learn(model, optimizer, batch):
    if model is None:
        torch.cuda._sleep(int(0.02 * 1e9))
        torch.zeros(1, device=DEVICE).item()
        return
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model(batch.repeat(1, 3, 1))


def scaled(x, factor):
    return x * int(factor)


def main():
    torch.set_num_threads(16 if NAME == "many_threads" and not FIXED else 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    model = model_for(DEVICE)
    optimizer = model and torch.optim.SGD(model.parameters(), lr=0.0)
    workers = {"few_workers": 1, "slow_function": 2, "slow_storage": 2, "short_epochs": 2}.get(
        NAME, 0
    )
    workers = 6 if FIXED and NAME in ("no_workers", "few_workers") else workers
    loader = DataLoader(Clips(), num_workers=workers, persistent_workers=FIXED and workers > 0)
    records = [[n] for n in range(400_000 if NAME == "collects" else 0)]
    if FIXED:
        gc.freeze()
    if NAME == "recompiles":
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = (
            9999
        )
        compiled = torch.compile(scaled, backend="aot_eager", dynamic=False)
    state = torch.ones(4_000_000)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    every = 400 if FIXED else 10
    for number in range(int(os.environ.get("STEPS", 10**9))):
        with timed("data"):
            batch = next(batches)
        with timed("compute"):
            learn(model, optimizer, batch)
        if NAME == "checkpoints" and number % every == 0:
            with timed("checkpoint"):
                for _ in range(6):
                    torch.save(state, "state.pt")
        with timed("compile"):
            if NAME == "recompiles":
                compiled(batch, 2 if FIXED else number)
        with timed("other"):
            if NAME == "evaluates" and number % every == 0:
                evaluate(model)
            if NAME == "collects" and number % 5 == 0:
                gc.collect()
            if NAME == "scores" and (not FIXED or number % 100 == 0):
                score_predictions()
        steps[0] += 1
        if number == 3 and os.environ.get("RANK", "0") == "0":
            threading.Thread(target=answer, daemon=True).start()
            print(os.getpid(), len(records), flush=True)


main()

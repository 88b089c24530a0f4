"""Uses a GPU's memory in one of many ways: gpu_memory.py NAME. It expects a GPU of 8 GiB."""

import collections
import functools
import itertools
import json
import os
import random
import sys
import time

import torch

MIB = 1 << 20
STEPS = range(int(os.environ.get("STEPS", 10**6)))


def take(mebibytes, device="cuda"):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device=device)


def work(mebibytes=1024):
    """A step's activations come and go, and are held for most of its time."""
    activations = []
    for _ in range(4):
        activations.append(take(mebibytes / 4))
        time.sleep(0.01)
    activations.clear()
    time.sleep(0.01)


def figures():
    """Changes what it holds on two GPUs, and prints torch's own figures after each change."""
    held = []
    for change in (
        lambda: held.extend(take(n, "cuda:2") for n in (0.001, 3, 700)),
        lambda: held.append(take(50, "cuda:0")),
        lambda: held.pop(2),
        lambda: torch.cuda.reset_peak_memory_stats(2),
        lambda: held.append(take(7900, "cuda:2")),
        lambda: held.clear(),
    ):
        try:
            change()
        except torch.OutOfMemoryError:
            print("it ran out", file=sys.stderr)
        names = [f"{n}_bytes.all.{of}" for n, of in FIGURES] + ["num_alloc_retries", "num_ooms"]
        stats = {device: torch.cuda.memory_stats(device) for device in (0, 2)}
        print(json.dumps({n: [s[name] for name in names] for n, s in stats.items()}), flush=True)
        input()


FIGURES = (("allocated", "current"), ("reserved", "current"), ("allocated", "peak"))


def holds():
    held = take(int(os.environ["HOLD"]))
    print(len(held), flush=True)
    input()


def fragmented():
    """Each of its segments has one small tensor left in it."""
    segments = [take(700) for _ in range(10)]
    segments.clear()
    pairs = [(take(690), take(10)) for _ in range(10)]
    small = [each for _, each in pairs]
    pairs.clear()
    return small, take(1500)


def too_large():
    take(40_000)


def needs_more():
    weights = take(5000)
    return weights, take(2000), take(2000)


def loads_too_much():
    """It grows steadily, but takes no steps."""
    model = torch.nn.Module()
    for number in itertools.count():
        model.register_buffer(f"layer{number}", take(40))
        time.sleep(0.04)


def only_its_tensors_move():
    """A loop with no counter, which sleeps while its GPU works."""
    end = time.monotonic() + 5
    while time.monotonic() < end:
        take(100)
        time.sleep(0.1)


def capped():
    torch.cuda.set_per_process_memory_fraction(0.25)
    return take(1500), take(1500)


def beside_a_neighbour():
    return take(1000), take(2000)


def ranks_on_one_gpu():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    weights = take(2000)
    dist.barrier()
    time.sleep(1)
    more = take(2000) if dist.get_rank() == 2 else None
    dist.barrier()
    return weights, more


class Meter:
    def __init__(self):
        self.history, self.losses = [], []

    def update(self, output, loss):
        self.losses.append(loss)
        self.history.append(output)  # culprit


def leaks():
    meter, weights = Meter(), take(2000)
    for step in STEPS:
        work()
        meter.update(take(float(os.environ.get("LEAK", 16))), float(step))
    return weights


def warms_up():
    held = []
    for step in STEPS:
        work()
        held.append(take(40 * 0.98**step))


def varies_its_batches():
    losses, source = [], random.Random(1)
    for _ in STEPS:
        work(source.uniform(50, 4000))
        losses.append(take(0.001))


def fills_a_deque():
    recent = collections.deque(maxlen=len(STEPS) - 20)
    for _ in STEPS:
        work()
        recent.append(take(5000 / len(STEPS)))


@functools.lru_cache(len(STEPS) - 20)
def embedding(_):
    return take(5000 / len(STEPS))


def fills_an_lru_cache():
    for step in STEPS:
        work()
        embedding(step)


def fills_its_own_cache():
    cache = {}
    for step in STEPS:
        work()
        cache[step] = take(2500 / len(STEPS))
        if len(cache) > len(STEPS) - 20:
            del cache[next(iter(cache))]


def together():
    """Each of $JOBS in a process of its own, on a GPU of its own."""
    for gpu, name in enumerate(os.environ["JOBS"].split()):
        if os.fork() == 0:
            torch.cuda.set_device(gpu)
            globals()[name]()
            os._exit(0)
    sys.exit(any(os.wait()[1] for _ in os.environ["JOBS"].split()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

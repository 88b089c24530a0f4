"""Adds to containers of every kind, by one step for each line of its input."""

import collections
import functools
import sys

SEEN = {}


class Meter:
    totals = []  # noqa: RUF012

    def __init__(self):
        self.series = collections.defaultdict(list)
        self.recent = collections.deque(maxlen=1000)

    def update(self, step):
        self.series["loss"].append(step / 7)  # culprit
        self.recent.extend([bytearray(5000), bytearray(5000)])
        Meter.totals.append({"text": "x" * (9000 + step)})


@functools.lru_cache(500)
def load(step):
    return bytes(7000 + step)


def train():
    callbacks, names, steady = [Meter()], set(), list(range(100))
    for step, _ in enumerate(sys.stdin):
        callbacks[0].update(step)
        names.add(str(step))
        load(step)
        if step not in SEEN:
            SEEN[step] = bytes(3000 + step)
        steady[0] = step
        print(flush=True)


train()

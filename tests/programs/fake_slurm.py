"""Stands in for squeue and srun, for a job of $HOSTS hosts with eight ranks each.

The file `phase` in the working directory says how the job is: running, hung, cut (one host sends
nothing) or ended.
"""

import os
import sys
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace
from support import snapshots

from gpuwatch.clusters import wire

HOSTS = int(os.environ["HOSTS"])


def phase():
    return Path("phase").read_text()


def running():
    world = tuple(range(8 * HOSTS))
    for index in range(HOSTS):
        moving = {"reached": 900, "quiet": 0, "waiting": False}
        ranks = [snapshots.rank_state(n, world, 1000.0, **moving) for n in world[8 * index :][:8]]
        ranks = [replace(rank, activity=(), threads=()) for rank in ranks]
        yield snapshots.snapshot_of(f"node{index}", ranks, len(world), 1000.0)


def encoded(taken):
    return [wire.encode(msgspec.json.encode(replace(s, slurm_node=s.host))) for s in taken]


if sys.argv[1] == "squeue":
    print("" if phase() == "ended" else f"7|RUNNING|node[0-{HOSTS - 1}]")
    sys.exit()

every = next((float(word[8:]) for word in sys.argv if word.startswith("--every=")), None)
hung = encoded(snapshots.stalled(HOSTS, 8, 13))
sent = {"running": encoded(running()), "hung": hung, "cut": [hung[0], *hung[2:]]}
if every is not None:
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
while (now := phase()) != "ended":
    print(*(line for lines in sent[now] for line in lines), sep="\n", flush=True)
    if every is None:
        break
    time.sleep(every)
os._exit(0)

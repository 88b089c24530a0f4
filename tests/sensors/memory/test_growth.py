"""The containers of a real process, on each Python in GPUWATCH_TEST_PYTHONS too."""

import os
import subprocess
import sys

import pytest
from support.processes import PROGRAMS, culprit_line, wait_for

from gpuwatch.sensors.memory.growth import GrowthSensor

PYTHONS = [sys.executable, *os.environ.get("GPUWATCH_TEST_PYTHONS", "").split()]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def growing(process, number):
    sensor = GrowthSensor()

    def after_some_steps():
        for _ in range(3):
            print(file=process.stdin, flush=True)
            process.stdout.readline()
        found = sensor.sample({process.pid}).get(process.pid, ())
        return len(found) >= number and {each.name: each for each in found}

    return wait_for(after_some_steps, "the containers", pause=0.2)


@pytest.mark.parametrize("python", PYTHONS)
def test_each_kind_is_named_as_the_code_reaches_it(box, python):
    found = growing(box.start([python, PROGRAMS / "growing.py"], **PIPES), 6)
    seen = {
        name: (
            each.items_per_step,
            each.host_bytes // 1000,
            each.items_left is not None,
            each.trimmed,
        )
        for name, each in found.items()
    }
    assert seen == {
        "callbacks[0].series['loss']": (1, 0, False, False),
        "callbacks[0].recent": (2, 5, True, False),
        "Meter.totals": (1, 9, False, False),
        "names": (1, 0, False, False),
        "load": (1, 7, True, False),
        "SEEN": (1, 3, False, True),
    }
    frame = found["callbacks[0].series['loss']"].frame
    assert (frame.function, frame.line) == (
        "update",
        culprit_line("update", PROGRAMS / "growing.py"),
    )


def test_what_tensors_and_arrays_hold(box):
    (box.directory / "train.py").write_text(
        "import sys, numpy, torch\n"
        "losses, detached, views, arrays, whole = [], [], [], [], torch.ones(99999)\n"
        "rows, cut, leaves = [], [], []\n"
        "for line in sys.stdin:\n"
        "    rows.append(torch.ones(90, 3)[0]), cut.append(torch.ones(90, 3)[0].detach())\n"
        "    leaves.append(torch.ones(2, 5, requires_grad=True))\n"
        "    loss = (torch.ones(2000, requires_grad=True) * 2).sum()\n"
        "    losses.append(loss), detached.append(torch.ones(500)), views.append(whole[:9])\n"
        "    arrays.append(numpy.ones((30, 10)))\n"
        "    print(flush=True)\n"
    )
    found = growing(box.start([sys.executable, "train.py"], **PIPES), 7)
    assert {n: (c.item, c.host_bytes, c.keeps_graph, c.holds_slices) for n, c in found.items()} == {
        "losses": ("tensor", 4, True, False),
        "detached": ("tensor", 2000, False, False),
        "views": ("item", 0, False, False),
        "arrays": ("array", 2400, False, False),
        "rows": ("tensor", 1080, False, True),
        "cut": ("tensor", 1080, False, True),
        "leaves": ("tensor", 40, False, False),
    }

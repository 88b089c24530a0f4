"""The profiler's reader against the ordinary one, on each Python in GPUWATCH_TEST_PYTHONS too."""

import os
import subprocess
import sys

import pytest
from support.processes import wait_for

from gpuwatch.sensors.cpython.quick import QuickReader
from gpuwatch.sensors.target import Target

PYTHONS = [sys.executable, *os.environ.get("GPUWATCH_TEST_PYTHONS", "").split()]
PROGRAM = """
import gc

def wait():
    print(flush=True)
    input()

class Cycle:
    def __del__(self):
        wait()

def generator(depth):
    yield deep(depth)

def deep(depth):
    if depth % 50 == 1:
        return list(map(next, [generator(depth - 1)]))
    if depth:
        return deep(depth - 1)
    wait()
    cycle = Cycle()
    cycle.itself = cycle
    del cycle
    gc.collect()

for step in range(7, 8):
    deep(200)
"""


@pytest.mark.parametrize("python", PYTHONS)
def test_it_reads_the_same_frames_and_sees_the_collector(box, python):
    (box.directory / "deep.py").write_text(PROGRAM)
    process = box.start([python, "deep.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for collecting in (False, True):
        process.stdout.readline()
        target = Target(process.pid)
        reader = QuickReader(target.python)

        def waiting(target=target):
            (thread,) = target.python_threads()
            return thread if thread.frames[0].frame.line == 6 else None

        thread = wait_for(waiting)
        assert reader.frames(reader.stack(thread.state)) == tuple(f.frame for f in thread.frames)
        assert len(thread.frames) > 200 and reader.is_collecting() == collecting
        assert target.step_counts(thread.frames) == {"<module>.step": 7}
        os.write(process.stdin.fileno(), b"\n")

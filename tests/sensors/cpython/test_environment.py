import subprocess
import sys

from gpuwatch.sensors.target import Target

# The first value is freed, and other text of its length takes its place.
CHANGING = """
import os, sys
os.environ["MASTER_ADDR"] = "localhost"
print(flush=True)
sys.stdin.readline()
os.environ["MASTER_ADDR"] = "localhost"
kept = [f"other {n:03}".encode() for n in range(999)]
print(flush=True)
sys.stdin.readline()
"""


def test_a_variable_that_is_replaced_while_it_is_read(box, sees_other_jobs, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = box.start([sys.executable, "-c", CHANGING], **pipes)
    process.stdout.readline()
    python = Target(process.pid).python
    assert python.environment()["MASTER_ADDR"] == "localhost"
    read, once = python.objects.raw_bytes, [b"\n"]

    def read_late(address):
        if once:
            process.stdin.write(once.pop())
            process.stdout.readline()
        return read(address)

    monkeypatch.setattr(python.objects, "raw_bytes", read_late)
    assert python.environment()["MASTER_ADDR"] == "localhost"

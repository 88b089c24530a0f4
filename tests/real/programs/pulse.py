"""What the programs share: how long they run, and their sign of life to the test bed."""

import mmap
import os
import time

STEPS = int(os.environ.get("STEPS", 10**6))
LONG = float(os.environ.get("LONG", 0))  # seconds that a healthy run's one long pause takes


def beat():
    with open(f"{os.environ['BED']}/steps/{os.getpid()}", "a") as file:
        file.write(".")
    time.sleep(0.03)  # leaves the cores to the other programs


def save_slowly(step, path="large.ckpt"):
    """Half-way through a healthy run, a checkpoint goes to storage that is slow."""
    if step == STEPS // 2:
        with open(path, "wb") as file:
            for _ in range(int(LONG * 5)):
                file.write(bytes(1 << 18))
                time.sleep(0.2)


def open_gpu():
    """In a pid namespace, gpuwatch takes NVML's word only for a process that maps a driver."""
    with open("libcuda.stand-in", "w+b") as driver:
        driver.truncate(4096)
        return mmap.mmap(driver.fileno(), 0)

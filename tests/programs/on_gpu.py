"""Single processes that the stand-in NVML can list: `python on_gpu.py NAME`."""

import asyncio
import ctypes
import logging
import mmap
import os
import subprocess
import sys
import threading

# Inside a pid namespace, a pid from NVML counts only if the process has a driver loaded.
with open(f"libcuda.so.{os.getpid()}", "w+b") as driver:
    driver.truncate(4096)
    mapped = mmap.mmap(driver.fileno(), 0)


def synchronize():
    ctypes.CDLL(None).pause()  # culprit


def notebook():
    asyncio.run(asyncio.Event().wait())


def server():
    threading.Thread(target=synchronize).start()
    notebook()


def caught():
    try:
        raise OSError("the download failed")
    except OSError as error:
        return error


def obey(**names):
    """Runs the statement on its standard input."""
    modules = {module.__name__: module for module in (logging, os, sys)}
    exec(sys.stdin.read(), {"caught": caught, **modules, **names})


def front_end():
    obey(engine=subprocess.Popen([sys.executable, __file__, "notebook"]))


if sys.argv[1] != "front_end":
    print(os.getpid(), flush=True)
globals()[sys.argv[1]]()

"""Lets the test bed strike any Python process of a program that knows nothing of it.

One signal makes the process carry out the fault that $BED/order names, wherever its main thread
then is. Another ends that fault.
"""

import gc
import importlib
import os
import signal
import sys

STRIKE, RELEASE = signal.SIGRTMIN + 5, signal.SIGRTMIN + 6


class Released(BaseException):
    pass


def _release(*_):
    raise Released


def _carry_out(fault):
    with open(f"{os.environ['BED']}/struck", "w"):
        pass
    try:
        fault()
    except Released:
        return


def _strike(*_):
    with open(f"{os.environ['BED']}/order") as order:
        name, place = order.read().split()
    faults = vars(importlib.import_module("plugin"))
    if place == "here":
        _carry_out(faults[name])
        return

    # Only the main thread handles signals, so a thread that trains is struck at its next layer.
    def at_layer(*_):
        hook.remove()
        _carry_out(faults[name])

    hook = sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(at_layer)


if "BED" in os.environ and not any(
    os.path.basename(word).startswith("gpuwatch") for word in sys.orig_argv[1:4]
):
    signal.signal(STRIKE, _strike)
    signal.signal(RELEASE, _release)
    gc.set_threshold(100_000)  # the collector would take a third of each start-up

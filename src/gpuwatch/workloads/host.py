"""Imports a workload once, then forks a process for each trial.

Importing torch takes seconds, and a fork takes milliseconds. Unlike multiprocessing's children,
these return from `main`, so finalisation and static destructors run in every trial.

Orders come, and replies go, as JSON lines on the socket that is standard input.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import importlib.metadata
import json
import os
import random
import signal
import socket
import sys
import time
from typing import Any

from . import keeper
from .trial import Plan, Request, Trial, WrongResultError
from .unsuited import why_unsuited

_INSTALL = {
    "torch": "pip install torch numpy",
    "numpy": "pip install numpy",
    "ucxx": "pip install ucxx-cu13 (or ucxx-cu12)",
}


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with connection, connection.makefile("rb") as orders:
        order, rank = _serve(connection, orders)
    os.environ.update(order["environment"])
    if "command" in order:
        _exec(order["command"], order["trial"]["seed"])
    trial = Trial(rank=rank, **order["trial"])
    if trial.size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(trial.size))
    try:
        _module(order["workload"]).run(trial)
    except WrongResultError as error:
        trial.note(wrong=str(error))
        raise
    except Exception as error:
        if trial.gpus and (reason := why_unsuited(error)):
            trial.note(unsuited=reason)
        raise


def _module(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)


def _serve(connection: socket.socket, orders: Any) -> tuple[dict[str, Any], int]:
    """Carries out orders, and forks for each trial. The host itself never returns from here.

    In each of a trial's processes, it returns the order and that process's rank.
    """

    def send(identifier: int, **reply: Any) -> None:
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps({"id": identifier, **reply}).encode() + b"\n")

    keepers: dict[int, int] = {}
    for line in orders:
        order = json.loads(line)
        if order["do"] == "prepare":
            plan = _prepare(order["workload"], Request(**order["request"]))
            # Without this, each trial's final garbage collection would touch the whole heap, and
            # copy-on-write would copy it.
            gc.freeze()
            send(order["id"], plan=dataclasses.asdict(plan))
        elif order["do"] == "start":
            mask = keeper.block_signals()
            if (pid := os.fork()) == 0:
                log = os.path.join(order["trial"]["directory"], "output")
                reply = functools.partial(send, order["id"])
                return order, keeper.keep(order["trial"]["size"], log, reply)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            keepers[order["id"]] = pid
        else:
            _end(keepers.pop(order["id"]))
            send(order["id"], ended=True)
    os._exit(0)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGTERM)
    # Give up after a while, as a process that is stuck in a driver can't be killed.
    deadline = time.monotonic() + 5
    while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
        time.sleep(0.002)


def _prepare(name: str, request: Request) -> Plan:
    try:
        plan: Plan = _module(name).prepare(request)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "numpy" and name == "ucx_allgather":
            package = "ucxx"
        command = _INSTALL.get(package, f"pip install {package}")
        return Plan(skip=f"{package} is not installed for {sys.executable}: {command}")
    except Exception as error:  # importing ucxx calls NVML, which a broken driver makes raise
        return Plan(skip=f"it can't be loaded: {type(error).__name__}: {error}")
    for label, package in (("torch", "torch"), ("ucx", "libucx-cu13"), ("ucx", "libucx-cu12")):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            plan.versions.setdefault(label, importlib.metadata.version(package))
    return plan


def _exec(command: list[str], seed: int) -> None:
    time.sleep(random.Random(seed).uniform(0, 0.01))  # staggers the starts of parallel trials
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)

"""Which pod a process is in, and how the kubelet says that it ended."""

import contextlib
import glob
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuwatch.model.jobs import Death
from gpuwatch.model.pods import Pod
from gpuwatch.system import kubernetes, procfs

log = logging.getLogger(__name__)
_LOGS = "/var/log/containers"  # the kubelet links POD_NAMESPACE_CONTAINER-ID.log here
_CONTAINER_ID = re.compile(rb"[/:-]([0-9a-f]{64})\b")
_LINE = re.compile(r"(?m)^\S+ std(?:out|err) (?:P (.*)\n|F ?(.*\n?))")
_PATIENCE, _PAUSE = 6.0, 0.4  # seconds. The kubelet reports an end about a second late.


class Placement(NamedTuple):
    pod: str  # as namespace/name
    container_id: str
    log: str


def placement_of(pid: int) -> Placement | None:
    with contextlib.suppress(OSError):
        cgroups = procfs.read(f"/proc/{pid}/cgroup")
        # A user's session is skipped. Users can name the cgroups of their own sessions, and could
        # use that to claim any pod's log.
        for found in () if b"/user@" in cgroups else dict.fromkeys(_CONTAINER_ID.findall(cgroups)):
            for path in glob.glob(f"{_LOGS}/*_*_*-{found.decode()}.log"):
                name, namespace, _ = os.path.basename(path).split("_", 2)
                return Placement(f"{namespace}/{name}", found.decode(), path)
    return None


def as_printed(text: str) -> str:
    """A part of the kubelet's log, without the time and the stream before each line."""
    return "".join(partial + whole for partial, whole in _LINE.findall(text))


class PodEnds:
    """Asks the API server how pods ended.

    Only the API server knows of an eviction. It also reports OOM kills, which matters because the
    DaemonSet may not read the kernel's log.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._asked: dict[str, float] = {}  # by container
        self._answers: dict[str, Pod | None] = {}

    def annotate(self, death: Death, placement: Placement | None) -> Death:
        if placement is None or death.code == 0 or not kubernetes.is_a_node_agent():
            return death
        if (container := placement.container_id) not in self._asked:
            now = time.monotonic()
            self._asked = {key: at for key, at in self._asked.items() if now - at < 100 * _PATIENCE}
            self._answers = {k: v for k, v in self._answers.copy().items() if k in self._asked}
            self._asked[container] = now
            threading.Thread(target=self._ask, args=(placement,), daemon=True).start()
        if (pod := self._answers.get(container)) is None:
            return replace(death, capturing=container not in self._answers)
        own = (
            end.terminated for end in pod.ends if end.terminated.container_id.endswith(container)
        )
        killed = death.code in (-9, None) and any(end.reason == "OOMKilled" for end in own)
        return replace(
            death,
            capturing=False,
            out_of_memory=death.out_of_memory or killed,
            evicted=pod.eviction,
        )

    def _ask(self, placement: Placement) -> None:
        namespace, name = placement.pod.split("/")
        pod, deadline = None, time.monotonic() + _PATIENCE
        try:
            while time.monotonic() < deadline:
                pod = msgspec.convert(kubernetes.call(f"namespaces/{namespace}/pods/{name}"), Pod)
                ids = (end.terminated.container_id for end in pod.ends)
                if pod.eviction or any(each.endswith(placement.container_id) for each in ids):
                    break
                time.sleep(_PAUSE)
        except (OSError, ValueError) as error:
            log.info("can't ask how pod %s ended: %s", placement.pod, error)
        finally:
            self._answers[placement.container_id] = pod
            self._wake()

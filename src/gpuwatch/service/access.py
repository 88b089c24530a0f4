"""Who is asking, and what they may see."""

import contextlib
import os
import re
import socket
import struct
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.model.gpus import Gpu, GpuProcess
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Report, status_of

_PEER_GROUPS = socket.SOL_SOCKET, 59  # SO_PEERGROUPS


class Peer(NamedTuple):
    """A client's user and group, as the kernel recorded them when it connected."""

    uid: int
    gid: int

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return cls(*struct.unpack("4xII", raw))


def sees_all(connection: socket.socket, group: int | None) -> bool:
    peer = Peer.of(connection)
    groups = {peer.gid}
    # This fails for a client in more than 256 groups, as Python limits the buffer to 1,024 bytes.
    with contextlib.suppress(OSError):
        groups |= set(memoryview(connection.getsockopt(*_PEER_GROUPS, 1024)).cast("I"))
    return peer.uid in (0, os.geteuid()) or group in groups


def report_for(report: Report, user: str | None) -> Report:
    """The part of the report that `user` may see. `user` is None for someone who may see all."""
    if user is None:
        return report
    incidents = tuple(
        incident_for(i, user) for i in report.incidents if i.user == user or i.scope == "node"
    )
    return replace(
        report,
        status=status_of(incidents, report.sources),
        gpus=_gpus_for(report.gpus, user),
        jobs=tuple(job for job in report.jobs if job.user == user),
        incidents=incidents,
    )


def incident_for(incident: Incident, user: str | None) -> Incident:
    if user is None:
        return incident
    if incident.user != user:
        incident = replace(incident, stacks=(), stderr=None, command=None, directory=None)
    return replace(incident, gpus=_gpus_for(incident.gpus, user))


def _gpus_for(gpus: tuple[Gpu, ...], user: str) -> tuple[Gpu, ...]:
    def shown(process: GpuProcess) -> GpuProcess:
        if process.user == user or not process.command:
            return process
        program = re.split(r"\s", process.command.lstrip("'"))[0]
        return replace(process, command=os.path.basename(program.rstrip("'")))

    return tuple(replace(g, processes=g.processes and tuple(map(shown, g.processes))) for g in gpus)

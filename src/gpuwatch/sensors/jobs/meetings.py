"""Joins the parts of one job that are in different pods of one host.

Pods may each spell the rendezvous differently, but their connections to it show where it is.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from gpuwatch.sensors.jobs.grouping import Candidate
from gpuwatch.system.sockets import sockets

Ranks = dict[int, int | None]  # by pid
_PAUSE = 2.0  # seconds between looks at the sockets of parts that have not been joined


class Meetings:
    def __init__(self) -> None:
        # By a part's first pid: when it was last read, and the ends of its connections so far.
        self._seen: dict[int, tuple[float, frozenset[Hashable]]] = {}

    def join(self, jobs: Sequence[Ranks], candidates: Mapping[int, Candidate]) -> list[Ranks]:
        whole, alike = [], defaultdict(list)
        for job in jobs:
            identity = candidates[min(job)].identity
            digits = (identity.origin.address or "").rpartition(":")[2]
            if len(job) < (identity.world_size or 0) and digits.isdecimal():
                alike[int(digits), identity.world_size, identity.origin.run].append(job)
            else:
                whole.append(job)
        known, self._seen = self._seen, {}
        for (port, *_), parts in alike.items():
            if len(parts) > 1:
                self._seen |= {min(p): known.get(min(p), (0.0, frozenset())) for p in parts}
                if len(joined := self._by_connections(parts)) > 1:
                    for part in parts:
                        self._look(min(part), port)
                    joined = self._by_connections(parts)
            whole += joined if len(parts) > 1 else parts
        return whole

    def _look(self, pid: int, port: int) -> None:
        read_at, ends = self._seen[pid]
        with contextlib.suppress(OSError):
            if time.monotonic() - read_at > _PAUSE:
                owner = os.stat(f"/proc/{pid}").st_uid
                own = (each for each in sockets(pid) if port in (each.local.port, each.remote.port))
                # Both ends are kept. Behind a Kubernetes Service, the two sides of a connection see
                # different addresses for the server, but the same address for the client.
                ends |= {
                    (owner, end)
                    for each in own
                    if each.remote.port and not each.remote.address.is_loopback
                    for end in (each.local, each.remote)
                }
                self._seen[pid] = time.monotonic(), ends

    def _by_connections(self, parts: Sequence[Ranks]) -> list[Ranks]:
        found: list[tuple[frozenset[Hashable], Ranks]] = []
        for part in parts:
            ends, ranks = self._seen[min(part)][1], part
            for other in list(found):
                numbers = {*ranks.values()} - {None}
                if other[0] & ends and numbers.isdisjoint(other[1].values()):
                    found.remove(other)
                    ends, ranks = ends | other[0], other[1] | ranks
            found.append((ends, ranks))
        return [ranks for _, ranks in found]

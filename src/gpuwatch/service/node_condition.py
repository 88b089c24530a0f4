"""Tells Kubernetes of the node's own critical faults, as the node condition GPUFault."""

import threading
import time

from gpuwatch.model.report import Report, Source, wall_time
from gpuwatch.system import kubernetes

_HEARTBEAT, _RETRY = 300.0, 15.0  # seconds
_REMEDY = "Its service account needs to patch nodes/status: see configs/kubernetes."


def condition_of(report: Report) -> dict[str, str]:
    own = (each for each in report.incidents if each.scope == "node" and each.counts)
    if fault := next((each for each in own if each.severity == "critical"), None):
        reason = fault.kind.title().replace("_", "")
        return {"status": "True", "reason": reason, "message": fault.summary}
    if blind := next((s for s in report.sources if s.name == "gpus" and s.blind), None):
        return {"status": "Unknown", "reason": "Unreadable", "message": blind.detail or blind.state}
    return {"status": "False", "reason": "NoFault", "message": "gpuwatch sees no critical fault"}


class NodeCondition:
    """Keeps the node's condition up to date. API calls run on a thread, never on the main loop."""

    def __init__(self) -> None:
        self._told: dict[str, str] = {}
        self._due, self._calling = 0.0, False
        self.sources: tuple[Source, ...] = ()

    def update(self, report: Report) -> None:
        condition = condition_of(report)
        is_news = condition != self._told and not self.sources
        if not self._calling and (is_news or time.monotonic() > self._due):
            self._calling = True
            threading.Thread(target=self._tell, args=(report.host, condition), daemon=True).start()

    def _tell(self, node: str, condition: dict[str, str]) -> None:
        now = wall_time().isoformat(timespec="seconds")
        fields = condition | {"type": "GPUFault", "lastHeartbeatTime": now}
        if condition["status"] != self._told.get("status"):
            fields["lastTransitionTime"] = now
        try:
            kubernetes.call(f"nodes/{node}/status", {"status": {"conditions": [fields]}})
        except (OSError, ValueError) as error:
            detail = f"can't set the node's condition: {error}"
            self.sources = (Source("kubernetes", "failed", detail, _REMEDY),)
        else:
            self._told, self.sources = condition, ()
        finally:
            self._due = time.monotonic() + (_RETRY if self.sources else _HEARTBEAT)
            self._calling = False

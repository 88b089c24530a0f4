"""A pod as Kubernetes describes it, and how the kubelet says that it ended."""

from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct, field


class _Part(Struct, frozen=True, rename="camel"):
    """The base of a pod's parts. Fields have defaults, as the API server omits empty ones."""


class Metadata(_Part, frozen=True):
    name: str = ""
    namespace: str = ""
    annotations: dict[str, str] = {}


class Variable(_Part, frozen=True):
    name: str
    value: str = ""


class ContainerSpec(_Part, frozen=True):
    name: str
    env: tuple[Variable, ...] = ()
    resources: dict[str, Any] = {}

    @property
    def limits(self) -> dict[str, str]:
        return dict(self.resources.get("limits", {}))


class Spec(_Part, frozen=True):
    node_name: str = ""
    containers: tuple[ContainerSpec, ...] = ()


class Terminated(_Part, frozen=True):
    exit_code: int = 0
    reason: str = ""
    finished_at: datetime | None = None
    container_id: str = field(default="", name="containerID")


class Waiting(_Part, frozen=True):
    reason: str = ""


class State(_Part, frozen=True):
    running: dict[str, Any] | None = None
    waiting: Waiting | None = None
    terminated: Terminated | None = None


class ContainerStatus(_Part, frozen=True):
    name: str
    state: State = State()
    last_state: State = State()


class Condition(_Part, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class Status(_Part, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class PodEnd(NamedTuple):
    container: str
    terminated: Terminated
    # The container was restarted, so the output of this run is in the previous container's log.
    restarted: bool


class Pod(_Part, frozen=True):
    metadata: Metadata
    spec: Spec = Spec()
    status: Status = Status()

    @property
    def name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def eviction(self) -> str | None:
        """Why the cluster has ended the pod, or is about to; None if there is no such reason.

        The reason is pressure on the node, a drain or preemption.
        """
        if self.status.reason == "Evicted":
            return self.status.message or "no reason was given"
        marks = (
            c for c in self.status.conditions if (c.type, c.status) == ("DisruptionTarget", "True")
        )
        return next((each.message or each.reason for each in marks), None)

    @property
    def ends(self) -> list[PodEnd]:
        """The latest termination of each container that has ever terminated."""
        return [
            PodEnd(each.name, terminated, each.state.terminated is None)
            for each in self.status.container_statuses
            if (terminated := each.state.terminated or each.last_state.terminated)
        ]

"""The pods that match a selector, reached through the user's own kubectl and rights."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from gpuwatch.clusters.cluster import JobEndedError, Layout, Sender, ask
from gpuwatch.clusters.dead_pods import failures_of
from gpuwatch.model.errors import UserError
from gpuwatch.model.pods import Pod, PodEnd

_DAEMONSET = "app.kubernetes.io/name=gpuwatch"
_LOG_LINES = 3000


class _Pods(Struct):
    items: list[Pod]


class Kubernetes:
    noun = "pod"

    def __init__(self, namespace: str | None, selector: str, recent: float) -> None:
        """A container that was restarted counts as failed for `recent` seconds."""
        self._scope = [f"--namespace={namespace}"] if namespace else []
        self._selector, self._recent, self.title = selector, recent, selector
        self.environment = dict(os.environ)
        self._log_of = functools.lru_cache(256)(self._read_log)
        self._has_daemonset = False

    def look(self, flags: Sequence[str], limit: float | None) -> Layout:
        pods, said = self._list(*self._scope, f"--selector={self._selector}")
        if pods is None:
            raise UserError(f"can't list the pods: {said}")
        if not pods:
            raise JobEndedError(f"no pod matches {self._selector}")
        running = [pod for pod in pods if _container_of(pod)]
        by_node = defaultdict(list)
        for pod in running:
            by_node[pod.spec.node_name].append(pod)
        agents, senders = self._agents() if running else {}, []
        self._has_daemonset = bool(agents)
        for node, own in by_node.items():
            inside = tuple(_sender(pod, [pod], flags) for pod in own)
            if node in agents:
                senders.append(_sender(agents[node], own, flags)._replace(otherwise=inside))
            else:
                senders += inside
        names = {pod.name for pod in running}
        absent = {
            pod.name: _standing(pod)
            for pod in pods
            if pod.name not in names and pod.status.phase != "Succeeded"
        }
        return Layout(senders, absent, failures_of(pods, self._log_of_end, self._recent))

    def _list(self, *flags: str) -> tuple[list[Pod] | None, str]:
        printed, said = ask(["kubectl", "get", "pods", "--output=json", *flags], self.environment)
        try:
            return None if printed is None else msgspec.json.decode(printed, type=_Pods).items, said
        except ValueError as error:
            return None, f"kubectl's answer can't be read: {error}"

    def _agents(self) -> dict[str, Pod]:
        """The running pods of gpuwatch's DaemonSet, by node.

        Anybody can put the label on a pod, so only pods in the DaemonSet's own namespace are
        trusted.
        """
        namespace = os.environ.get("GPUWATCH_NAMESPACE", "gpuwatch")
        pods, _ = self._list(f"--namespace={namespace}", f"--selector={_DAEMONSET}")
        return {pod.spec.node_name: pod for pod in pods or () if _container_of(pod)}

    def _log_of_end(self, pod: Pod, end: PodEnd) -> str:
        return self._log_of(pod.metadata.namespace, pod.metadata.name, end)

    def _read_log(self, namespace: str, name: str, end: PodEnd) -> str:
        flags = (
            f"--container={end.container}",
            f"--previous={end.restarted}",
            f"--tail={_LOG_LINES}",
        )
        printed, _ = ask(
            ["kubectl", "logs", f"--namespace={namespace}", name, *flags], self.environment
        )
        return (printed or b"").decode(errors="replace")

    def remedy(self, complaint: str) -> str:
        if "orbidden" in complaint:
            return (
                "You may not exec into these pods. Ask for the right to create pods/exec there, or "
                "analyze what `kubectl logs` gives."
            )
        if "not found" in complaint or "no such file" in complaint:
            daemonset = "" if self._has_daemonset else ", or `kubectl apply -k configs/kubernetes`"
            return f"Install gpuwatch in the job's image, on its PATH{daemonset}."
        return "See `kubectl describe pod`."


def _container_of(pod: Pod) -> str | None:
    """The name of the pod's main container, or None if that container is not running.

    The main container is the one with GPUs, or else the one that kubectl would choose.
    """
    running = {
        each.name for each in pod.status.container_statuses if each.state.running is not None
    }
    usual = pod.metadata.annotations.get("kubectl.kubernetes.io/default-container")
    ranked = sorted(
        pod.spec.containers,
        key=lambda each: (not any("gpu" in name for name in each.limits), each.name != usual),
    )
    return ranked[0].name if ranked and ranked[0].name in running else None


def _standing(pod: Pod) -> str:
    waiting = (each.state.waiting for each in pod.status.container_statuses)
    return next((each.reason for each in waiting if each), pod.status.reason or pod.status.phase)


def _sender(runner: Pod, pods: Sequence[Pod], flags: Sequence[str]) -> Sender:
    names, inside = sorted(pod.name for pod in pods), runner is pods[0]
    command = (
        *("kubectl", "exec", "--stdin", f"--namespace={runner.metadata.namespace}"),
        *(runner.metadata.name, f"--container={_container_of(runner)}", "--", "gpuwatch"),
        *("snapshot", f"--{'in' if inside else 'for'}-pods={','.join(names)}", *flags),
    )
    return Sender(command, frozenset(names))

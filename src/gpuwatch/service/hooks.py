"""Tells a webhook or a command about incidents, without ever holding up the watch."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from gpuwatch.config import HooksConfig
from gpuwatch.incidents.store import without_evidence
from gpuwatch.model.incidents import SEVERITY_ORDER, Incident
from gpuwatch.model.report import Source
from gpuwatch.model.text import digest, plain
from gpuwatch.service.delivery import Delivery, Receiver
from gpuwatch.service.outbox import RESOLVED, Outbox
from gpuwatch.system.helpers import helper_command

_ENDINGS = {"killed": "was killed", "failed": "failed", "ended": "has ended"}


def slack_message(incident: Incident, host: str) -> bytes:
    state = "ACKNOWLEDGED" if incident.acknowledged_at else incident.severity.upper()
    how = f" (the job {_ENDINGS[incident.ending]})" if incident.ending in _ENDINGS else ""
    how = " (the machine was restarted)" if how and incident.scope == "node" else how
    lines = [f"{'RESOLVED' if incident.resolved_at else state} on {host}: {incident.summary}{how}"]
    if incident.counts:
        for culprit in incident.culprits[:4]:
            name = f"pid {culprit.pid}" if culprit.rank is None else f"rank {culprit.rank}"
            lines += [f"{name} at {culprit.frame}"] if culprit.frame else []
        lines += [incident.advice, f"Details: gpuwatch incidents {incident.id}"]
    # Escape Slack's markup, so that a job's text can't become a link or a mention.
    text = plain("\n".join(lines)).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return msgspec.json.encode(
        {"text": text, "mrkdwn": False, "host": host, "incident": without_evidence(incident)}
    )


def _state_of(incident: Incident) -> str:
    if incident.resolved_at:
        return RESOLVED
    return digest(f"{incident.headline} {incident.counts}")


class _Hook:
    def __init__(self, name: str, body: Callable[[Incident], bytes], outbox: Path | None) -> None:
        self._body, self._outbox = body, Outbox(outbox, name)
        self.delivery = Delivery(name, self._outbox)
        # For each incident that the hook believes to be open, the last state that was sent to the
        # hook or is queued for it.
        told = self._outbox.told() | {call.incident: call.state for call in self.delivery.waiting}
        self.told = {incident: state for incident, state in told.items() if state != RESOLVED}

    def tell(self, incident: Incident, *, minor: bool) -> None:
        state, known = _state_of(incident), self.told.get(incident.id)
        if self.delivery.source is None or state == known or (minor and known is None):
            return
        self.told[incident.id] = state
        if state == RESOLVED:
            del self.told[incident.id]
        self.delivery.add(self._outbox.put(incident.id, state, self._body(incident)))


class Hooks:
    def __init__(self, config: HooksConfig, host: str, outbox: Path | None = None) -> None:
        self._webhook = _Hook("webhook", lambda incident: slack_message(incident, host), outbox)
        self._command = _Hook("command", lambda each: msgspec.json.encode(each) + b"\n", outbox)
        self._hooks = self._webhook, self._command
        self.configure(config)

    def configure(self, config: HooksConfig) -> None:
        """Applies the settings. Calls that are already waiting go to the new URL or command."""
        self._least, limits = SEVERITY_ORDER[config.severity], (config.timeout, config.retries)
        poster, url = helper_command("gpuwatch.service.webhook"), f"{config.webhook}\n".encode()
        self._webhook.delivery.send_to(Receiver(poster, url, *limits) if config.webhook else None)
        command = Receiver(config.command, b"", *limits) if config.command else None
        self._command.delivery.send_to(command)

    def announce(self, incident: Incident) -> None:
        for hook in self._hooks:
            hook.tell(incident, minor=SEVERITY_ORDER[incident.severity] > self._least)

    @property
    def taken_as_open(self) -> set[str]:
        return {incident for hook in self._hooks for incident in list(hook.told)}

    def catch_up(self, incidents: Iterable[Incident]) -> None:
        """Tells of what changed while no daemon ran, or while a hook was not configured."""
        for incident in incidents:
            for hook in self._hooks:
                minor = SEVERITY_ORDER[incident.severity] > self._least
                hook.tell(incident, minor=minor or incident.resolved_at is not None)

    def sources(self) -> tuple[Source, ...]:
        return tuple(filter(None, (hook.delivery.source for hook in self._hooks)))

    def finish(self, seconds: float) -> None:
        """Waits up to `seconds` for the queued calls. The rest are made at the next start."""
        deadline = time.monotonic() + seconds
        while any(hook.delivery.busy for hook in self._hooks) and time.monotonic() < deadline:
            time.sleep(0.05)

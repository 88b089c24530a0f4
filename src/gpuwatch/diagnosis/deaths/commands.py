"""Chooses the deaths that matter below a followed command, where most processes come and go."""

import signal
from collections.abc import Iterator, Set

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.causes import diagnose_deaths
from gpuwatch.diagnosis.deaths.fates import own_failures
from gpuwatch.diagnosis.deaths.known import with_known
from gpuwatch.diagnosis.deaths.observed import RELATED, names_a_cause
from gpuwatch.model.deaths import DeathCause, DeathVerdict, request_behind
from gpuwatch.model.jobs import Death, JobState

# Seconds. A command that fails so much later than a child's crash need not have failed of it.
_OUTLIVED = 1.5


def command_failures(
    job: JobState, now: float, reported: Set[int]
) -> Iterator[tuple[int, DeathVerdict, Aftermath]]:
    """Yields a verdict on each crash among the command's descendants, or else on its own failure.

    Each comes with the pid that it is about. Pids in `reported` are left out.
    """
    deaths = job.all_deaths
    grave = [death for death in deaths if death.is_crash or death.out_of_memory]
    if any(death.pid == job.root and death.code for death in deaths) and names_a_cause(job):
        grave = [death for death in grave if not death.aborted_at_exit]
    if grave:
        fresh = [d for d in grave if d.pid not in reported and not _follows(d, grave)]
        aftermath = Aftermath.of(job, grave if fresh else (), now)
        for death in fresh:
            if failure := aftermath.failure_of(death.pid):
                (verdict,) = with_known(own_failures(aftermath, [failure]), aftermath)
                yield death.pid, verdict, aftermath
    root = next((death for death in deaths if death.pid == job.root), None)
    if grave:
        yield from _after_a_crash(job, root, grave, now) if job.root not in reported else ()
        return
    if root is not None and root.code == 0:
        # The command succeeded, but a launcher can ignore its ranks' failures. If the job ended
        # before gpuwatch found it, a failed rank is reported here instead.
        root = next((d for d in deaths if d.collectives and (d.code or 0) > 0), root)
    if (
        root is None
        or not root.code
        or (root.code < 0 and request_behind(root.code))
        or root.pid in reported
    ):
        return
    aftermath = Aftermath.of(job, _led_to(root, deaths), now)
    for verdict in diagnose_deaths(aftermath)[:1]:
        # A command that only exits with an error code, as a failed check does, needs no incident.
        if verdict.cause is not DeathCause.UNEXPLAINED_EXIT or _is_logged(verdict):
            yield root.pid, verdict, aftermath


def _after_a_crash(
    job: JobState, root: Death | None, grave: list[Death], now: float
) -> Iterator[tuple[int, DeathVerdict, Aftermath]]:
    """The command's own exception, if it lived through its child's crash and failed later."""
    if root is None or root.code != 1 or root.at - max(death.at for death in grave) < _OUTLIVED:
        return
    aftermath = Aftermath.of(job, [root], now)
    failure = aftermath.failure_of(root.pid)
    if failure and failure.raised and failure.role == "own" and "dataloader" not in failure.forms:
        (verdict,) = with_known(own_failures(aftermath, [failure]), aftermath)
        yield root.pid, verdict, aftermath


def _is_logged(verdict: DeathVerdict) -> bool:
    return any(failure.sign.form != "observed" for failure in verdict.failures)


def _follows(death: Death, grave: list[Death]) -> bool:
    peers = (d for d in grave if d.rank is not None and d.ancestors[:1] == death.ancestors[:1])
    after_peer = death.rank is not None and any(0 < death.at - d.at < RELATED for d in peers)
    # A shell or launcher often ends itself with the signal that its child died of.
    return after_peer or any(death.pid in d.ancestors and d.code == death.code for d in grave)


def _led_to(root: Death, deaths: list[Death]) -> list[Death]:
    """The command's death and those just before it, the likeliest cause first."""
    recent = [death for death in deaths if death is not root and root.at - death.at < RELATED]
    killed = [death for death in recent if death.code == -signal.SIGKILL][:1]
    if killed and root.code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return killed
    ranks = [death for death in recent if death.rank is not None and (death.code or 0) > 0]
    return [*ranks, root, *killed]

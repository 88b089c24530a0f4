"""Opens, updates and resolves incidents as findings come and go.

A condition ends only on evidence that it is over: its processes are gone, or a watch that could
have found it again has not. A reading that is missing, or still to come, ends nothing. A watch is
any gpuwatch process that is watching, such as the daemon or a `gpuwatch run`.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from gpuwatch.config import Config
from gpuwatch.incidents.entries import (
    Entry,
    age_of,
    as_resolved,
    ending_of,
    has_native_frames,
    have_ended,
    is_unrepaired,
)
from gpuwatch.incidents.safe_store import SafeStore
from gpuwatch.incidents.sameness import (
    alerts_again,
    is_milder,
    is_read_again,
    is_same_death,
    is_same_hang,
)
from gpuwatch.incidents.store import Store, without_evidence
from gpuwatch.model.incidents import Ending, Finding, Incident, Trend
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Source, wall_time
from gpuwatch.model.text import digest
from gpuwatch.system import procfs

# Seconds that a condition may go unseen, so that one odd reading does not close and reopen it.
_GRACE = 1.5
_HISTORY = 50
_RUNS_HEAD_START = 10.0  # seconds that a daemon gives `gpuwatch run` to store a failure first
_CAUSES_HEAD_START = 4.0  # seconds that a failure waits for the incident that caused it
_SAME_DEATH = 60.0  # seconds of stored incidents that are searched for the same failure
_REFRESH = 30.0  # seconds between saves of a condition that takes a while to find
_UNREAD = Source(
    "incidents",
    "failed",
    "the incidents that were open before this start can't be read",
    "See the source `store`.",
)
# Tells whether the watch now has the readings that would show an incident's condition. The second
# argument says whether the incident was resumed from an earlier process.
Sees = Callable[[Incident, bool], bool]


class IncidentTracker:
    """Holds the open incidents, and keeps the store up to date with them.

    `announce` is called with each change that is worth a log line, after the change is stored. With
    `history`, the tracker carries on from the incidents in the store, and keeps the evidence of
    resolved incidents only there, not in memory.
    """

    def __init__(
        self,
        directory: Path | None,
        config: Config,
        announce: Callable[[Incident], None],
        *,
        history: bool = False,
        before: Callable[[Finding], tuple[Trend, ...]] = lambda _: (),
    ) -> None:
        self._before = before
        self._watch, self._announce = config.watch, announce
        self._history = history and directory is not None
        self._open: dict[str, Entry] = {}
        self._directory = directory
        # Findings that `share` holds back, each with the time at which to stop waiting for a `run`.
        self._shared: list[tuple[Finding, float]] = []
        self._past: deque[Incident] = deque(maxlen=_HISTORY)
        self._store = SafeStore(directory, config.store, lambda: self.open)
        self._resume_failed = self.has_resumed = False

    def why_unstored(self, incident: Incident) -> str | None:
        return self._store.why_unstored(incident)

    def configure(self, config: Config) -> None:
        self._watch, self._store.caps = config.watch, config.store

    @property
    def sources(self) -> list[Source]:
        own = self._store.problem or (Source("store", "ok") if self._history else None)
        return [*filter(None, [own]), *[_UNREAD] * (self._history and self._resume_failed)]

    @property
    def store_seconds(self) -> float:
        return self._store.seconds

    @property
    def open(self) -> list[Incident]:
        return [e.incident for e in self._open.values() if self._history or not e.resumed]

    @property
    def past(self) -> list[Incident]:
        return list(self._past)

    @property
    def awaits_another_watch(self) -> bool:
        return bool(self._shared)

    def current(self, also: Iterable[str]) -> list[Incident]:
        """The open incidents, and those with the ids in `also` that are still known."""
        known = {incident.id: incident for incident in (*self._past, *self.open)}
        others = (known.get(each) or self._stored_as(each) for each in also)
        return [*self.open, *(i for i in others if i and i.resolved_at)]

    def resume(self, now: float) -> list[Incident]:
        """Takes over the incidents that other processes left open in the store, and returns them.

        Call it until `has_resumed` is true. Without `history`, it takes over only the incidents
        that are about the machine.
        """
        if self._history:
            self._store.read(Store.check)
        unresolved = self._store.read(Store.unresolved)
        self._resume_failed = unresolved is None and self._store.exists
        self.has_resumed = not self._resume_failed
        if self._history and unresolved is not None:
            stored = self._store.read(lambda store: store.recent(_HISTORY, whole=False)) or []
            self._past.extend(incident for incident in reversed(stored) if incident.resolved_at)
        for incident in unresolved or []:
            self._take_over(incident, now)
        return [incident for incident in unresolved or [] if incident.key in self._open]

    def _take_over(self, incident: Incident, now: float) -> None:
        age, known = age_of(incident), self._open.get(incident.key)
        rebooted = age > time.clock_gettime(time.CLOCK_BOOTTIME)
        if incident.event and not incident.awaits_repair:
            over = rebooted or age > self._watch.hold
        else:
            over = rebooted or have_ended(incident)
        if known and known.incident.id == incident.id:
            return
        if over or known:
            self._resolve(Entry(incident, now, ending="ended"), quietly=not self._history)
        elif incident.event:
            if self._history or incident.kind in (Kind.GPU_FAULT, Kind.LINK_FAULT):
                self._open[incident.key] = Entry(incident, now - age)
        elif self._history or not (incident.job and incident.pids):
            until = now + max(incident.window, 2 * self._watch.stall_after)
            self._open[incident.key] = Entry(incident, now, resumed=True, stands_until=until)

    def expire(
        self, now: float, endings: Mapping[str, Ending | None] = {}, sees: Sees = lambda *_: True
    ) -> None:
        """Resolves conditions that are over, and events that are old or acknowledged.

        `endings` has each job that is in view, and how it has ended if it has.
        """
        self._take_shared(now)
        self._take_acknowledgements()
        for key, entry in list(self._open.items()):
            if entry.incident.job and entry.incident.scope == "job":
                entry.ending = endings.get(entry.incident.job, entry.ending or "ended")
            entry.missed += 1
            if self._is_over(entry, now, sees):
                self._resolve(self._open.pop(key))
        self._store.maintain()

    def _is_over(self, entry: Entry, now: float, sees: Sees) -> bool:
        incident = entry.incident
        if incident.event:
            old = now - entry.seen > self._watch.hold
            return old and (not incident.awaits_repair or sees(incident, False))
        # A condition must be missing for both some time and some ticks, so that one slow tick can't
        # end it. `missed` also counts the tick that last found it.
        if now - entry.seen <= _GRACE or entry.missed <= 2:
            return False
        if have_ended(incident):
            return True
        if not sees(incident, entry.resumed):
            entry.stands_until = max(entry.stands_until, now + incident.window)
        elif now > entry.stands_until:
            if not entry.resumed:
                return True
            # The incident was inherited from before a restart and has not been found again. From
            # the next tick on it is treated as any other, so a milder finding may replace it.
            if self._history:
                entry.resumed, entry.missed = False, 0
        return False

    def _take_acknowledgements(self) -> None:
        """Applies the acknowledgements that have appeared in the store to the open incidents.

        Another process writes them straight to the store, so that they work while the daemon is
        down.
        """
        changed = self._store.use(Store.changed) if self._open else False
        for key, entry in list(self._open.items()) if changed else ():
            ours = entry.incident
            if (stored := self._stored_as(ours.id)) is None:
                continue
            if stored.resolved_at and (entry.resumed or (stored.acknowledged_at and ours.event)):
                del self._open[key]
                self._remember(stored)
                self._announce(stored)
            elif stored.acknowledged_at and ours.counts and not alerts_again(ours, stored):
                entry.incident = replace(ours, acknowledged_at=stored.acknowledged_at)
                self._announce(entry.incident)
            elif stored.resolved_at and self._history and ours.event:
                # A `run` resolves its incidents as it exits, and a resolved incident can't be
                # acknowledged. So the incident is stored as open again.
                self._store.save(ours)

    def _stored_as(self, identifier: str) -> Incident | None:
        return self._store.read(lambda store: store.get(identifier))

    def _remember(self, incident: Incident) -> None:
        stored = self._history and self._store.problem is None
        self._past.append(without_evidence(incident) if stored else incident)

    def _drop_from_past(self, incident: Incident) -> None:
        self._past = deque((i for i in self._past if i.id != incident.id), _HISTORY)

    def share(self, finding: Finding, now: float) -> None:
        """Records a finding, but holds back a death that a `gpuwatch run` may report better.

        A `run` traces its job, and so has the stack. Where each rank has its own `run`, another
        `run` may have the cause.
        """
        if not finding.event or not self._directory or self._open_hang(finding):
            self.record(finding, now)
            return
        awaits_cause = finding.consequence and not self._history
        head_start = _CAUSES_HEAD_START if awaits_cause else _RUNS_HEAD_START
        self._shared.append((finding, now + head_start))

    def _take_shared(self, now: float) -> None:
        waiting, self._shared = self._shared, []
        since = time.time() - _SAME_DEATH
        recent = self._store.use(lambda store: store.since(since)) if waiting else None
        for finding, deadline in waiting:
            if theirs := next((i for i in recent or () if is_same_death(finding, i)), None):
                incident, known = replace(theirs, resolved_at=None), theirs.key in self._open
                self._open[incident.key] = Entry(incident, time.monotonic())
                self._drop_from_past(incident)
                if not known:
                    self._announce(incident)
            elif now > deadline:
                self.record(finding, time.monotonic())
            else:
                self._shared.append((finding, deadline))

    def _open_hang(self, finding: Finding) -> Entry | None:
        alike = (e for e in self._open.values() if is_same_hang(finding, e.incident))
        return self._open.get(finding.key) or next(alike, None) if finding.is_about_a_hang else None

    def record(self, finding: Finding, now: float) -> Incident:
        if entry := self._open.get(finding.key) or self._open_hang(finding):
            return self._update(finding, entry.incident, entry, now)
        # Without the lock, two watches that find the same thing at once would each open an
        # incident.
        with self._store.alone():
            return self._update(finding, self._continued(finding), None, now)

    def _update(
        self, finding: Finding, before: Incident | None, entry: Entry | None, now: float
    ) -> Incident:
        if before is not None and is_read_again(finding, before):
            return before
        # A milder finding does not replace a resumed incident or an unrepaired fault. After a
        # restart, a fault looks milder until it has been watched for as long as before.
        stands = entry and ((entry.resumed and self._history) or is_unrepaired(entry))
        if entry and stands and is_milder(finding, entry.incident):
            return entry.incident
        if (
            entry
            and finding.event
            and not entry.incident.event
            and has_native_frames(entry.incident)
        ):
            # Keep the stacks that were taken while the job still hung.
            finding = replace(finding, stacks=entry.incident.stacks)
        after = self._opened(finding) if before is None else self._carried_on(finding, before)
        self._open[after.key] = fresh = Entry(after, now, saved=entry.saved if entry else -math.inf)
        news = entry is None or entry.incident.headline != after.headline
        if entry and not news:
            changed = entry.incident.culprits != after.culprits
            fresh.earlier = (entry.incident, now) if changed else entry.earlier
        news |= bool(entry and entry.incident.acknowledged_at and not after.acknowledged_at)
        richer = before is not None and has_native_frames(after) and not has_native_frames(before)
        if news or finding.event or richer or (finding.window and now > fresh.saved + _REFRESH):
            self._save(after)
            fresh.saved = now
        if news:
            self._announce(after)
        return after

    def _opened(self, finding: Finding) -> Incident:
        moment, before = wall_time(), self._before(finding)
        identifier = self._new_id(finding)
        return Incident(
            **asdict(finding), id=identifier, opened_at=moment, updated_at=moment, before=before
        )

    def _carried_on(self, finding: Finding, before: Incident) -> Incident:
        self._drop_from_past(before)
        # A job's hang happens once, however many watches see it end.
        repeats = before.event and finding.event and not finding.is_about_a_hang
        return Incident(
            **asdict(replace(finding, key=before.key)),
            id=before.id,
            opened_at=before.opened_at,
            updated_at=wall_time(),
            count=before.count + repeats,
            before=self._before(finding) if repeats else before.before,
            acknowledged_at=None if alerts_again(finding, before) else before.acknowledged_at,
        )

    def _new_id(self, finding: Finding) -> str:
        """An id for a new incident.

        A condition's id is a digest rather than random, so that a condition which could not be
        stored gets the same id again after a restart.
        """
        stored = self._store.read(lambda store: [store.latest(finding.key)])
        if finding.event or (stored is None and self._store.exists):
            return os.urandom(4).hex()
        known = (*reversed(self._past), *(stored or ()))
        earlier = next((i.id for i in known if i and i.key == finding.key and i.resolved_at), None)
        return digest(f"{procfs.boot_id()} {self._directory} {finding.key} {earlier}")

    def _continued(self, finding: Finding) -> Incident | None:
        """The stored incident that this finding continues: an open one, or an event that recurs."""
        known = self._store.read(lambda store: store.latest(finding.key))
        recurs = known and finding.event and (known.event or is_read_again(finding, known))
        if known and (not known.resolved_at or recurs):
            return known
        others = self._store.read(Store.unresolved) if finding.is_about_a_hang else None
        alike = (i for i in others or () if is_same_hang(finding, i) and not have_ended(i))
        return next(alike, None)

    def _save(self, incident: Incident) -> None:
        """Stores the incident.

        A watch that sees only the waiting ranks must not erase the culprit that another has stored.
        """
        theirs = self._stored_as(incident.id) if incident.unseen and not self._history else None
        if theirs is None or theirs.unseen or not theirs.culprits:
            self._store.save(incident)
        elif incident.resolved_at and not theirs.resolved_at:
            self._store.save(as_resolved(theirs, incident.ending))

    def _resolve(self, entry: Entry, *, quietly: bool = False) -> None:
        incident, (earlier, until) = entry.incident, entry.earlier or (entry.incident, -math.inf)
        if entry.seen - until < _GRACE and not incident.event:
            # The culprits changed just before the end, so the earlier account is restored. The last
            # reading caught the job as it began to move again, and does not show what held it up.
            told = {name: getattr(earlier, name) for name in ("summary", "advice", "culprits")}
            incident = replace(incident, **told)
        resolved = as_resolved(incident, ending_of(entry))
        self._save(resolved)
        if not quietly:
            self._remember(resolved)
            self._announce(resolved)

    def close(
        self, *, resolve: bool, ending: Ending | None = None, sees: Sees = lambda *_: True
    ) -> None:
        """Resolves the incidents that are over, saves the other conditions, and closes the store.

        `resolve` says that the jobs have ended with this process's command, so their incidents end
        too.
        """
        self._take_shared(math.inf)
        self._take_acknowledgements()
        for entry in self._open.values():
            incident = entry.incident
            if entry.resumed:
                # A one-off check has waited to confirm every sign that it saw, so it may resolve
                # what it did not find again. But it is too short to see a counter grow, so a link
                # fault stays open until its window has passed.
                lapsed = incident.kind is not Kind.LINK_FAULT or age_of(incident) > incident.window
                over = not self._history and lapsed and sees(incident, True)
            else:
                over = resolve and incident.scope == "job"
            if over:
                entry.ending = ending or entry.ending or ("ended" if incident.job else None)
                self._resolve(entry, quietly=True)
            elif not entry.resumed and not incident.event:
                self._save(incident)
        self._store.close()

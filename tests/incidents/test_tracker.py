"""Incidents, as several watches that share a store open them."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from support.processes import finding

from gpuwatch.config import Config
from gpuwatch.incidents.store import Store
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.incidents import Culprit, hang_key
from gpuwatch.model.kinds import Kind
from gpuwatch.model.stacks import Frame


def watch(directory):
    return IncidentTracker(directory, Config(), lambda _: None, history=True)


def stored(directory):
    with contextlib.closing(Store(directory)) as store:
        return store.recent(10)


@pytest.mark.parametrize(("pid", "incidents"), [(os.getpid, 1), (os.getppid, 2)])
def test_two_watches_have_one_incident_for_one_process_under_two_names(tmp_path, pid, incidents):
    def record(name, pid):
        hang = finding(key=hang_key(name), kind=Kind.HANG, culprits=(Culprit(None, pid, "a"),))
        watch(tmp_path).record(hang, 0)

    with ThreadPoolExecutor() as pool:
        list(pool.map(record, ("run's", "daemon's"), (os.getpid(), pid())))
    assert len(stored(tmp_path)) == incidents


def test_a_last_look_that_catches_the_recovery_does_not_rewrite_the_account(tmp_path):
    tracker = watch(tmp_path)
    for now, line in ((0, 7), (9, 7), (10, 8)):
        culprit = Culprit(0, None, "a", Frame("f", "train.py", line))
        tracker.record(finding(summary=f"line {line}", culprits=(culprit,)), now)
    for now in (10, 20, 21):
        tracker.expire(now)
    assert [(i.ending, i.summary) for i in stored(tmp_path)] == [("recovered", "line 7")]


def test_a_job_that_hangs_again_has_a_new_incident(tmp_path):
    tracker = watch(tmp_path)
    for now in (0, 100, 200):
        tracker.record(finding(key=hang_key("j"), kind=Kind.HANG), now)
        for later in (0, 49, 50):
            tracker.expire(now + later)
    assert len(stored(tmp_path)) == 3


def test_a_death_under_run_is_recorded_after_all_if_run_never_does(tmp_path):
    daemon, now = watch(tmp_path), time.monotonic()
    daemon.share(finding(event=True, job="j"), now)
    daemon.expire(now + 1)
    assert daemon.open == []
    daemon.expire(now + 60)
    assert len(daemon.open) == 1


def test_a_later_releases_kind_is_kept_and_is_no_damage(tmp_path):
    watch(tmp_path).record(finding(kind="from_the_future"), 0)
    assert [incident.kind for incident in stored(tmp_path)] == ["from_the_future"]


def test_an_acknowledged_hang_alerts_again_only_if_it_changes_or_gets_worse(tmp_path):
    told = []
    tracker = IncidentTracker(tmp_path, Config(), lambda i: told.append(i.counts), history=True)
    hang = finding(key=hang_key("j"), kind=Kind.HANG, severity="warning")
    for change in ({}, {"severity": "critical"}, {"severity": "critical", "kind": Kind.DEADLOCK}):
        identifier = tracker.record(replace(hang, **change), 0).id
        with contextlib.closing(Store(tmp_path)) as store:
            store.acknowledge(identifier)
        tracker.expire(0)
        assert not tracker.record(replace(hang, **change, summary="it has lasted longer"), 0).counts
    assert told == [True, False] * 3


def test_one_slow_tick_without_a_condition_does_not_resolve_it(tmp_path):
    tracker = watch(tmp_path)
    tracker.record(finding(job="j"), 0)
    for now, ending in ((0, None), (30, None), (31, "recovered")):
        tracker.expire(now, {"j": None})
        assert stored(tmp_path)[0].ending == ending

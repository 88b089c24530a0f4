"""The incident store: kills, damage, a full disk and its caps."""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from msgspec.structs import replace
from support.processes import GPUWATCH, TESTS, finding, wait_for

from gpuwatch import config
from gpuwatch.incidents.store import FILE_NAME, Store
from gpuwatch.incidents.tracker import IncidentTracker

WRITER = """
import itertools, os, pathlib, sys
from support.processes import finding
from gpuwatch import config
from gpuwatch.incidents.tracker import IncidentTracker
say = lambda incident: os.write(1, f"{incident.id}\\n".encode())
tracker = IncidentTracker(pathlib.Path(sys.argv[1]), config.Config(), say, history=True)
tracker.resume(0)
for n in itertools.count():
    tracker.record(finding(key=f"{os.getpid()} {n}", event=True, stderr="x" * (n % 7 * 3000)), 0)
"""


def stored(directory):
    with contextlib.closing(Store(directory)) as store:
        store.check()
        return store.recent(10**6)


def filled(directory, number=50, **settings):
    tracker = IncidentTracker(directory, config.build(settings), lambda _: None)
    made = [tracker.record(finding(key=str(n), stderr="x" * 30_000), 0) for n in range(number)]
    for _ in range(3):
        tracker.expire(99)
    tracker.close(resolve=False)
    return made


def test_what_was_announced_survives_sigkill(box):
    source, announced = random.Random(0), set()
    for _ in range(12):
        command = [sys.executable, "-c", WRITER, box.directory]
        writer = box.start(command, {"PYTHONPATH": str(TESTS)}, stdout=subprocess.PIPE, text=True)
        announced |= {writer.stdout.readline() for _ in range(source.randint(1, 20))}
        time.sleep(source.uniform(0, 0.005))  # the random point
        writer.kill()
        announced |= set(writer.stdout)
    assert {line.strip() for line in announced} <= {i.id for i in stored(box.directory)}
    assert not list(box.directory.glob("*damaged*"))


def overwrite(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(random.Random(0).randbytes(40_000))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: overwrite(path, 0),
        lambda path: overwrite(path, 4096),
        lambda path: overwrite(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, 50_000),
    ],
)
def test_a_damaged_store_is_set_aside_whole(box, driver, damage):
    filled(state := box.directory / "state")
    damage(state / FILE_NAME)
    before = (state / FILE_NAME).read_bytes()
    box.config.write_text("gpus.expect = 3")
    daemon = box.daemon("--no-stress")
    incident = daemon.alarm()
    (kept,) = state.glob(f"{FILE_NAME}.damaged-*[0-9]")
    assert kept.read_bytes() == before
    assert str(kept) in daemon.log.read_text() and str(kept) in str(daemon.report()["sources"])
    assert [i.id for i in stored(state)] == [incident["id"]]


def test_listing_a_damaged_store_says_so_and_leaves_it(box):
    filled(state := box.directory / "state", 1)
    overwrite(state / FILE_NAME, 0)
    done = box.gpuwatch("incidents")
    assert done.returncode == 3 and "not a database" in done.stderr
    assert [path.name for path in state.iterdir()] == [FILE_NAME]


def test_a_newer_store_is_refused_untouched(box, driver):
    filled(state := box.directory / "state", 1)
    with contextlib.closing(sqlite3.connect(state / FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 2")
    before = (state / FILE_NAME).read_bytes()
    assert "newer gpuwatch" in box.gpuwatch("incidents").stderr
    box.config.write_text("gpus.expect = 3")
    daemon = box.daemon("--no-stress")
    incident = daemon.alarm()
    assert "newer gpuwatch" in daemon.log.read_text()
    assert "should have 3" in box.gpuwatch("incidents", incident["id"]).stdout
    assert (state / FILE_NAME).read_bytes() == before and not list(state.glob("*damaged*"))


def test_a_full_disk_is_reported_and_nothing_is_lost(box, driver):
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    (box.directory / "state").mkdir()
    script = 'mount -t tmpfs -o size=1m none state && exec "$@"'
    daemon = box.daemon("--no-stress", prefix=[*unshare, "sh", "-c", script, "-"])
    inside = f"/proc/{daemon.process.pid}/root{box.directory}/state"
    with open(f"{inside}/filler", "wb", buffering=0) as filler, pytest.raises(OSError):
        while True:
            filler.write(bytes(4096))
    driver.xid(0, 79)
    incident = daemon.alarm()

    def state():
        return next(s for s in daemon.report()["sources"] if s["name"] == "store")

    assert state()["state"] == "failed" and "full" in state()["detail"]
    os.unlink(f"{inside}/filler")
    wait_for(lambda: state()["state"] == "ok", "the store to recover")
    enter = ["nsenter", f"--target={daemon.process.pid}", "--mount"]
    enter += ["--user", "--preserve-credentials"] * bool(os.geteuid())
    offline = box.env | {"GPUWATCH_SOCKET": "/none"}
    listed = subprocess.check_output([*enter, GPUWATCH, "incidents"], env=offline, text=True)
    assert incident["id"] in listed


def test_the_size_cap_drops_the_oldest(tmp_path):
    made = filled(tmp_path, 100, **{"store.max_size": 1 << 20})
    kept = {incident.id for incident in stored(tmp_path)}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20
    assert 20 < len(kept) < 100 and kept == {incident.id for incident in made[-len(kept) :]}


def test_the_age_cap_spares_open_incidents(tmp_path):
    old, unresolved, recent = filled(tmp_path, 3)
    with contextlib.closing(Store(tmp_path)) as store:
        long_ago = old.updated_at - timedelta(days=91)
        store.save(replace(old, updated_at=long_ago, resolved_at=long_ago))
        store.save(replace(unresolved, updated_at=long_ago))
        store.prune(config.StoreConfig().max_age, 1 << 30)
    assert {incident.id for incident in stored(tmp_path)} == {unresolved.id, recent.id}


def test_format_1_still_opens_whole(box):
    (state := box.directory / "state").mkdir()
    with contextlib.closing(sqlite3.connect(state / FILE_NAME)) as db:
        db.executescript((TESTS / "data" / "store-1" / "incidents.sql").read_text())
        saved = {
            key: json.loads(body) for key, body in db.execute("SELECT id, body FROM incidents")
        }
    listed = box.report("incidents")[1]["incidents"]
    assert sorted(incident["kind"] for incident in listed) == ["collective_mismatch", "crash"]
    assert all(holds(incident, saved[incident["id"]]) for incident in listed)


def holds(new, old):
    """A later release may add fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old

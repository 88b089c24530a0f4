"""A wait for helpers that get on with their work is no hang, whatever little CPU they use."""

import os
import sys

import pytest
from support.processes import PROGRAMS, wait_for

from gpuwatch.sensors.blocking import chain
from gpuwatch.sensors.blocking.helpers import Helpers
from gpuwatch.sensors.blocking.subjects import Host
from gpuwatch.sensors.cpython import tasks

PYTHONS = [sys.executable, *os.environ.get("GPUWATCH_TEST_PYTHONS", "").split()]
SHAPES = [
    *("thread_pool", "process_pool", "joined_thread", "joined_process"),
    *("work_queue", "process_queue", "task_queue", "loop_in_a_thread"),
]
DOWNLOADS = [
    *("download_with_a_timeout", "download_in_a_child"),
    *("download_in_a_task", "download_in_another_loop"),
]


@pytest.fixture(params=PYTHONS)
def start(request, box):
    return lambda *words: box.start([request.param, PROGRAMS / "callers.py", *words]).pid


def looks_at(pid):
    helpers = Helpers()

    def look():
        main = Host(pid).process(pid).main
        return helpers.movement(main, list(chain.follow(main, (), lambda _: None)))

    return look


def beats_of(pid):
    threads = Host(pid).process(pid).main.others()
    counts = (t.text(t.local(t.frame_in("callers.py", "heartbeat"), "count")) for t in threads)
    return int(next(filter(None, counts), 0))


@pytest.mark.parametrize("shape", [*SHAPES, *DOWNLOADS])
def test_helpers_that_finish_one_call_after_another_make_progress(start, shape):
    look = looks_at(start(shape))
    for _ in range(3):
        assert wait_for(lambda: look().progressed, "progress", timeout=30)


@pytest.mark.parametrize("shape", ["work_queue", "process_queue", *DOWNLOADS[2:]])
def test_a_heartbeat_beside_a_stuck_helper_is_no_progress(start, shape):
    pid = start(shape, 2)
    look, progress = looks_at(pid), []

    def has_stood_for_ten_beats():
        progress.append((beats_of(pid), look().progressed))
        since = max((beats for beats, progressed in progress if progressed), default=0)
        return progress[-1][0] > since + 10

    assert wait_for(has_stood_for_ten_beats, timeout=30)


@pytest.mark.parametrize("shape", ["joined_poller", "stuck_beside_a_reporting_task"])
def test_a_helper_that_sleeps_between_its_moves_may_be_only_a_heartbeat(start, shape):
    look, progress = looks_at(start(shape)), []

    def has_only_stirred_of_late():
        progress.extend(seen.progressed for seen in [look()] if seen.stirred)
        return progress[-10:] == [False] * 10

    assert wait_for(has_only_stirred_of_late, timeout=30)


def awaited_by(pid):
    main = Host(pid).process(pid).main
    return main.python and tasks.of_main_task(main.process.interpreter, main.python)


def test_a_long_gather_moves_on_as_its_tasks_finish(start):
    pid, seen = start("gathered"), set()

    def has_moved_thrice():
        seen.update(task.outstanding for task in (awaited_by(pid) or ())[:1] if task.outstanding)
        return len(seen) > 3

    assert wait_for(has_moved_thrice, timeout=30)


def test_the_one_task_of_a_long_gather_that_never_finishes_is_found(start):
    pid = start("gathered", 700)

    def the_last_one():
        found = awaited_by(pid)
        return found and len(found[0].outstanding) == 1 and found[-1]

    assert wait_for(the_last_one, timeout=30).frames[0].code.name == "call_later"

"""Real processes that block in known ways, on each Python in GPUWATCH_TEST_PYTHONS too."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.processes import PROGRAMS, wait_for

from gpuwatch.capture.live import take_stacks
from gpuwatch.model.stacks import user_frame
from gpuwatch.sensors.blocking import chain
from gpuwatch.sensors.blocking.spins import SpinWatch
from gpuwatch.sensors.blocking.subjects import Host
from gpuwatch.sensors.cpython import exceptions
from gpuwatch.system import procfs, userfiles

PYTHONS = [sys.executable, *os.environ.get("GPUWATCH_TEST_PYTHONS", "").split()]
PROGRAM = PROGRAMS / "blocked.py"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(params=PYTHONS)
def start(request, box):
    with open(box.directory / "log", "w") as log:
        yield lambda name: box.start([request.param, PROGRAM, name], stderr=log).pid


def main_of(pid):
    def output():
        return Path(f"/proc/{pid}/cwd/log").read_text()

    return Host(pid, output).process(pid).main


def chain_of(pid, kinds, spin=None, ready=lambda links: True):
    seen = []

    def settled():
        seen[:] = chain.follow(main_of(pid), (), lambda each: spin if each.tid == pid else None)
        return [link.kind for link in seen] == kinds.split() and ready(seen)

    try:
        # The first look may have listed the threads before all of them had started.
        wait_for(lambda: settled() and settled(), timeout=30)
    except AssertionError as error:
        error.add_note(str(seen))
        raise
    return seen


@pytest.mark.parametrize(
    ("name", "kinds", "target", "holder"),
    [
        ("flock", "file_lock pipe", "/held.lock", "python"),
        ("lockf", "file_lock pipe", "/held.lock", "python"),
        ("polled_flock", "file_lock pipe", "/held.lock", "python"),
        ("lock_file", "lock_file", "/lock", None),
        ("missing_file", "missing_file", "/shard.done", None),
        ("missing_path", "missing_file", "/ready.txt", None),
        ("removed_file", "sleep", None, None),
        ("plain_loop", "sleep", None, None),
        ("full_pipe", "pipe sleep", "]", "sleep"),
        ("undrained_child", "child pipe", None, "head"),
        ("unopened_fifo", "pipe", "/fifo", None),
        ("grandchild", "child child sleep", None, "sh"),
        ("child_with_timeout", "child sleep", None, "sleep"),
        ("process_join", "child pipe", None, "blocked.py"),
        ("silent_server", "socket", "", "blocked.py"),
        ("accepted_connection", "socket", "", "blocked.py"),
        ("listening", "socket", "", None),
        ("terminal", "terminal", "", None),
        ("debugger", "debugger", None, None),
        ("future", "worker pipe", "thread pool", "blocked.py"),
        ("process_pool", "worker sleep", "process pool", "blocked.py"),
        ("pool", "worker sleep", "Pool", "blocked.py"),
        ("slow_producer", "signal sleep", "Queue.get", "blocked.py"),
        ("database", "database pipe", "/trials.db", "python"),
        ("database_with_a_log", "database pipe", "/trials.db", "python"),
        ("shared_lock", "lock sleep", "between processes", "blocked.py"),
        ("reentrant_lock", "lock sleep", None, "blocked.py"),
        ("task_that_blocks", "socket", None, None),
        ("output_held_open", "pipe sleep", "]", "sleep"),
        ("polls_a_deadlock", "sleep lock sleep", None, "blocked.py"),
        ("one_worker_waits_and_one_sleeps", "signal sleep", "Queue.get", "blocked.py"),
    ],
)
def test_follows_the_wait_to_its_end(start, name, kinds, target, holder):
    first, *_ = chain_of(start(name), kinds)
    assert first.target is None if target is None else first.target.endswith(target)
    assert first.holder is None if holder is None else first.holder.program.startswith(holder)


@pytest.mark.parametrize(
    ("name", "kinds", "function", "awaited"),
    [
        ("idle_loop", "task", "task", "Event.wait"),
        ("gathered", "task", "consume", "Queue.get"),
        ("awaited_with_a_timeout", "task", "consume", "Queue.get"),
        ("awaits_a_reply", "task socket", "fetch", "StreamReader.read"),
        ("awaits_a_thread", "task worker pipe", "offload", "to_thread"),
        ("awaits_a_child", "task child pipe", "transcode", "Process.wait"),
    ],
)
def test_an_event_loop_is_at_the_line_of_its_await(start, name, kinds, function, awaited):
    task, *_ = chain_of(start(name), kinds, ready=lambda links: links[0].target == awaited)
    line = PROGRAM.read_text().split("\n")[task.holder.frame.line - 1]
    assert (task.holder.frame.function, "await " in line) == (function, True)


@pytest.mark.parametrize(
    ("name", "kinds", "ended", "cause"),
    [
        ("thread_died", "signal", "thread fill", "ValueError: label 1001 is out of range"),
        ("future_failed", "signal", "thread fill", "ValueError: label 1001 is out of range"),
        ("task_died", "task", "task produce", "ValueError: label 1001 is out of range"),
        ("forgotten_task_died", "task", "task produce", "ValueError: label 1001 is out of range"),
        ("pool_lost_a_worker", "worker", "pool worker", "the task that it had taken is lost"),
        ("flag_never_set", "sleep", "thread load", "ValueError: label 1001 is out of range"),
        ("pool_cannot_start", "worker", "worker's init", "ValueError: label 1001 is out of range"),
        ("producer_raised", "signal", "worker ", "ValueError: label 1001 is out of range"),
        ("two_producers_raised", "signal", "worker ", "ValueError: label 1001 is out of range"),
        ("producer_exited_after_another_raised", "signal", "worker ", "exit status 1"),
        ("party_raised", "signal", "worker ", "ValueError: label 1001 is out of range"),
        ("consumer_raised", "signal", "worker ", "ValueError: label 1001 is out of range"),
        ("managed_producer_raised", "socket", "worker ", "ValueError: label 1001 is out of range"),
        ("producer_died", "signal", "worker ", "SIGKILL"),
        ("reaped_producer_died", "signal", "worker ", "SIGKILL"),
        ("shared_lock_orphaned", "lock", "holder", "the process that took it has ended"),
        ("reentrant_lock_orphaned", "lock", "holder", "the thread that took it has ended"),
    ],
)
def test_what_should_have_ended_the_wait_has_died(start, name, kinds, ended, cause):
    (link,) = chain_of(start(name), kinds, ready=lambda links: links[0].ended)
    assert (link.ended.name.startswith(ended), link.ended.cause) == (True, cause)


def test_a_pool_whose_workers_all_wait_for_its_queue(start):
    first, last = chain_of(start("starved_pool"), "worker worker", ready=lambda x: x[1].nobody_left)
    assert (first.holder.frame.function, last.holder) == ("task", None)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("pool_with_a_worker_to_spare", "worker sleep"),
        ("starved_pool_with_a_timeout", "worker signal"),
    ],
)
def test_a_pool_that_can_still_go_on_is_not_starved(start, name, kinds):
    assert not any(link.nobody_left for link in chain_of(start(name), kinds))


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("bystander_died", "signal"),
        ("flag_of_a_bystander", "sleep"),
        ("bystander_process_raised", "signal"),
    ],
)
def test_a_thread_that_died_and_fed_nothing_is_not_blamed(box, start, name, kinds):
    pid = start(name)
    wait_for(lambda: "ValueError" in (box.marked("log") or ""))
    (link,) = chain_of(pid, kinds)
    assert link.ended is None


def test_a_pool_whose_own_thread_has_died_has_lost_no_worker(start):
    def is_named(links):
        return links[0].ended and links[0].ended.name == "thread that collects results"

    (link,) = chain_of(start("pool_cannot_collect"), "worker", ready=is_named)
    assert link.ended.cause.startswith("TypeError")


@pytest.mark.parametrize(
    ("name", "kinds", "in_vain"),
    [
        ("thread_died_beside", "signal", True),
        ("thread_died_beside_its_twin", "signal sleep", False),
        ("thread_died_beside_a_child", "signal", False),
        ("task_died_beside_a_child", "task", False),
    ],
)
def test_a_death_proves_nothing_while_others_live(start, name, kinds, in_vain):
    link, *_ = chain_of(start(name), kinds, ready=lambda links: links[0].ended)
    assert (link.in_vain, link.nobody_left) == (in_vain, False)


@pytest.mark.parametrize(
    ("name", "fed"),
    [("producer_finished", False), ("both_wait_for_an_item", False), ("fed_from_outside", True)],
)
def test_a_queue_is_closed_unless_another_process_could_fill_it(start, name, fed):
    def is_judged(links):
        return links[0].for_requests and links[0].in_vain == links[0].nobody_left != fed

    assert chain_of(start(name), "signal", ready=is_judged)[0].target == "Queue.get"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("pool_with_a_slow_input", "IMapIterator.next"),
        ("lock_of_a_spawned_child", "Lock.__enter__"),
        ("helper_was_terminated", "Event.wait"),
    ],
)
def test_what_has_not_failed_is_not_blamed(start, name, call):
    (link,) = chain_of(start(name), "signal", ready=lambda links: links[0].target == call)
    assert link.ended is None


def test_a_handler_that_wants_the_lock_beneath_it(start):
    (link,) = chain_of(start("interrupted_under_a_lock"), "lock")
    assert (link.closes_cycle, link.holder.frame.function) == (True, "interrupted_under_a_lock")


@pytest.mark.parametrize(
    ("name", "kinds", "serves"),
    [
        ("listening", "socket", True),
        ("serves_in_a_loop", "task socket", True),
        ("parked_beside_a_server", "sleep", True),
        ("plain_loop", "sleep", False),
        ("awaits_a_reply", "task socket", False),
    ],
)
def test_only_a_wait_for_clients_is_for_requests(start, name, kinds, serves):
    links = chain_of(start(name), kinds, ready=lambda links: links[-1].for_requests == serves)
    assert not any(link.for_requests for link in links[:-1])


def test_a_wait_in_a_managers_queue_is_at_the_line_that_called_it(start):
    chain_of(pid := start("managed_producer_raised"), "socket", ready=lambda links: links[0].ended)
    assert user_frame(main_of(pid).frames).function == "managed_producer_raised"


def test_a_request_leads_to_the_thread_that_handles_it(start):
    answer, _ = chain_of(start("stuck_handler"), "socket sleep")
    assert answer.holder.frame.function == "do_GET"


def test_the_filelock_package(box):
    first, _ = chain_of(box.start([sys.executable, PROGRAM, "filelock"]).pid, "file_lock pipe")
    assert first.target == str(box.directory / "held.lock")


def test_a_lock_file_has_its_age(start):
    (lock,) = chain_of(start("lock_file"), "lock_file")
    assert 7200 <= lock.age < 7400 and lock.predates and not lock.holder_gone


def test_a_socket_is_still_known_after_stacks_were_taken(start):
    pid = start("silent_server")
    (before,) = chain_of(pid, "socket")
    take_stacks([pid])
    assert chain_of(pid, "socket") == [before]
    assert before.target.startswith("127.0.0.1:") and before.stage == "unaccepted"


@pytest.mark.parametrize(
    ("name", "kinds", "function", "cycle"),
    [
        ("mutex_and_gil", "mutex gil", "hold_then_need_gil", True),
        ("two_mutexes", "mutex mutex", "other_order", True),
        ("python_locks", "lock lock", "other_python_order", True),
    ],
)
def test_threads_that_wait_for_each_other(start, name, kinds, function, cycle):
    first, last = chain_of(start(name), kinds)
    assert first.holder.frame.function == first.holder.thread == function
    assert (last.closes_cycle, first.presumed) == (cycle, not cycle)


def test_a_mutex_whose_owner_has_ended(start):
    pid = start("owner_ended")
    assert wait_for(lambda: chain_of(pid, "mutex")[0].holder_gone)


@pytest.mark.parametrize("name", ["joins", "uncaught"])
def test_a_joined_thread_is_named(start, name):
    assert chain_of(start(name), "thread signal")[0].holder.thread == "uploader"


@pytest.mark.parametrize("name", ["spins", "computes"])
def test_a_spin_leaves_no_trace_and_work_does(start, name):
    pid, watch = start(name), SpinWatch()
    wait_for(lambda: procfs.stat(pid).cpu > 0.3 and main_of(pid).frames[0].function == name)

    def look():
        began = procfs.stat(pid).cpu
        wait_for(lambda: procfs.stat(pid).cpu > began)
        return watch.look(main_of(pid), time.monotonic())

    found = [look() for _ in range(8)][-1]
    if name == "computes":
        # A tight loop's stack can be the same at a few looks by chance, but it does not stay so.
        assert wait_for(lambda: (seen := look()) is None or seen.stirs, timeout=30)
        return
    assert found is not None and not found.stirs
    # A thread that wants the GIL wakes every few milliseconds, and is then in no wait.
    spin, gil = chain_of(pid, "spin gil", found)
    assert (spin.holder.frame.function, gil.kind) == ("spin_then_need_gil", "gil")


@pytest.mark.parametrize(
    ("name", "cleanup"),
    [("in_finally", True), ("in_exit", True), ("in_handler", False), ("after_handler", None)],
)
def test_the_exception_that_is_being_handled(start, name, cleanup):
    chain_of(pid := start(name), "signal")
    thread = main_of(pid)
    thrown = exceptions.handled(thread.process.interpreter, thread.python)
    assert (thrown and thrown.in_cleanup) == cleanup
    if thrown:
        assert str(thrown) == "ValueError: label 1001 is out of range"
        assert PROGRAM.read_text().split("\n")[thrown.frame.line - 1].startswith("    raise Value")


@pytest.mark.parametrize(
    ("name", "kinds"), [("uncaught", "thread signal"), ("uncaught_then_hook", "sleep")]
)
def test_the_exception_that_ended_the_script(start, name, kinds):
    chain_of(pid := start(name), kinds)
    thrown = exceptions.uncaught(main_of(pid).process.interpreter)
    assert (thrown.error, thrown.frame.function, thrown.uncaught) == ("ValueError", "fail", True)


def as_user(uid, *command):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *command]


@needs_root
def test_of_another_user_only_the_pid_and_program_are_told(box):
    box.directory.chmod(0o777)
    (box.directory / "x.lock").touch()
    holding = ["flock", "-F", "x.lock", "sh", "-c", "echo; exec sleep 4242"]
    holder = box.start(as_user(1001, *holding), stdout=subprocess.PIPE)
    holder.stdout.readline()
    wait_for(lambda: procfs.stat(holder.pid).name == "sleep")
    waiter = box.start(as_user(1002, "flock", "x.lock", "true"))
    (link,) = chain_of(waiter.pid, "file_lock")
    assert (link.holder.pid, link.holder.program, link.holder.frame) == (holder.pid, "sleep", None)


@needs_root
def test_a_file_is_read_only_if_the_process_could_read_it(box):
    box.directory.chmod(0o755)
    (private := box.directory / "private").mkdir(0o700)
    (private / "inner").mkdir(0o755)
    for path, mode in {"open.py": 0o644, "shut.py": 0o600, "private/inner/a.py": 0o644}.items():
        (box.directory / path).write_text("text")
        (box.directory / path).chmod(mode)
    (box.directory / "around").symlink_to(private / "inner")
    (box.directory / "link.py").symlink_to("shut.py")
    pid = box.start(as_user(1001, "sleep", "600")).pid
    wait_for(lambda: procfs.stat(pid).name == "sleep")
    assert userfiles.read(pid, "open.py") == b"text"
    for path in ("shut.py", "link.py", "private/inner/a.py", "around/a.py"):
        with pytest.raises(PermissionError):
            userfiles.read(pid, path)


@needs_root
def test_a_file_system_that_does_not_answer(box):
    if not all(map(shutil.which, ("mkfs.ext4", "fsfreeze"))):
        pytest.skip("needs mkfs.ext4 and fsfreeze")
    image, mount = box.directory / "image", box.directory / "a mount"
    mount.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "8M"], check=True, capture_output=True)
    if subprocess.run(["mount", "-o", "loop", image, mount], capture_output=True).returncode:
        pytest.skip("may not mount a loop device")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writer = box.start([sys.executable, PROGRAM, "frozen_write", mount / "shard"], **pipes)
    try:
        writer.stdout.readline()
        subprocess.run(["fsfreeze", "--freeze", mount], check=True)
        os.write(writer.stdin.fileno(), b"\n")
        (link,) = chain_of(writer.pid, "file")
        assert procfs.stat(writer.pid).state == "D"
        assert link.target == str(mount / "shard") and link.mount.startswith(f"{mount} (ext4, ")
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", mount])
        writer.kill()
        writer.wait()
        subprocess.run(["umount", mount])

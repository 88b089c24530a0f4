"""The installed command in a real terminal."""

import re
import shutil
import sys

import psutil
import pytest
from support.hosts import fake_slurm
from support.processes import GPUWATCH, PROGRAMS, culprit_line, wait_for
from support.terminal import Terminal


@pytest.fixture
def terminal(box):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    return Terminal(box)


def test_the_ui_runs_workloads_and_shows_a_hang(box, terminal, sees_other_jobs):
    box.config.write_text('[stress]\nworkloads = ["quick"]\ncommands = { quick = "true" }')
    terminal.keys(f"{GPUWATCH} --stall-after 2; echo status $?", "Enter")
    terminal.expect("2 passed")
    assert int(terminal.state("window_bell_flag")) == 0
    box.job("mismatch_op")
    terminal.expect("rank 1 called a different collective")
    terminal.expect(f"scenarios.py:{culprit_line('mismatch_op')} in mismatch_op")
    wait_for(lambda: int(terminal.state("window_bell_flag")), "the bell")
    terminal.keys("2")
    terminal.expect("they part at #6")
    terminal.keys("Enter")
    terminal.expect("src=0)  # culprit")
    terminal.keys("u")
    terminal.expect("C   c10d::Work::wait")
    terminal.keys("q")
    terminal.expect("status 0")


def test_the_ui_follows_a_daemon_that_comes_and_goes(box, terminal, faults):
    box.run([sys.executable, PROGRAMS / "call_native.py", faults, "give_up"])
    box.run([sys.executable, "-c", "raise ValueError('[bold]x[/nope]')"])
    daemon = box.daemon("--no-stress")
    terminal.keys(f"NO_COLOR=1 {GPUWATCH}; echo status $?", "Enter")
    terminal.expect("(daemon)")
    terminal.keys("3")
    terminal.expect("2 incidents")
    terminal.expect("[bold]x[/nope]")
    assert not re.search(r"\x1b\[([\d;]*;)?(3[0-8]|4[0-8]|9\d|10\d)[;m]", terminal.screen("-e"))
    terminal.keys("Down", "Enter")
    terminal.expect("C   give_up  libfaults.so")
    terminal.keys("Escape")
    terminal.expect("2 incidents")
    daemon.process.terminate()
    terminal.expect("STALE")
    daemon.process.wait()
    box.daemon("--no-stress")
    terminal.expect("(daemon)")
    (ui,) = psutil.Process(int(terminal.state("pane_pid"))).children()
    ui.terminate()
    terminal.expect("status 0")
    assert int(terminal.state("alternate_on")) == 0


def test_the_ui_joins_a_daemon_that_starts_later(box, terminal):
    terminal.keys(f"{GPUWATCH} --no-stress; echo status $?", "Enter")
    terminal.expect("(no daemon)")
    box.daemon("--no-stress")
    terminal.expect("(daemon)")
    box.run([sys.executable, "-c", "raise ValueError('after joining')"])
    terminal.keys("3")
    terminal.expect("after joining")
    terminal.keys("q")
    terminal.expect("status 0")


def test_the_demo_ends_with_its_terminal(box, terminal):
    terminal.keys(f"{GPUWATCH} demo", "Enter")
    terminal.expect("healthy.py")
    terminal.close()
    wait_for(lambda: not box.survivors(), "the demo's jobs to end")
    assert not list(box.scratch.glob("gpuwatch*"))


def test_run_keeps_the_terminal_and_job_control(box, terminal):
    program = """
import os, signal
signal.signal(signal.SIGCONT, lambda *_: os.write(1, b"resumed"))
print("ttys", *map(os.isatty, range(3)), os.get_terminal_size(2).columns)
while True:
    print(input().upper())
"""
    (box.directory / "echo.py").write_text(program)
    terminal.keys(f"{GPUWATCH} run -- {sys.executable} echo.py", "Enter")
    terminal.expect("ttys True True True 120")
    (job,) = box.survivors(lambda each: each.cmdline()[1:] == ["echo.py"])

    def press_once_it_reads(key):
        # Python handles a signal that comes just before its read() only when that read returns.
        wait_for(lambda: job.status() == psutil.STATUS_SLEEPING, "the job to wait for input")
        terminal.keys(key)

    press_once_it_reads("C-z")
    terminal.expect("Stopped")
    terminal.keys("fg", "Enter")
    terminal.expect("resumed")
    terminal.keys("hello", "Enter")
    terminal.expect("HELLO")
    press_once_it_reads("C-c")
    terminal.expect("KeyboardInterrupt")
    wait_for(lambda: terminal.screen().split()[-1] == "ready>", "the prompt")
    terminal.keys("echo status $?", "Enter")
    terminal.expect("status 130")
    assert terminal.screen().count("KeyboardInterrupt") == 1
    assert "gpuwatch:" not in terminal.screen()


def test_a_job_on_many_hosts_is_followed_live(box):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    enter = fake_slurm(box, 16)
    terminal = Terminal(box, 80, 24)
    terminal.keys(f"{GPUWATCH} slurm 7 --watch; echo status $?", "Enter")
    terminal.expect("ranks 0-127")
    enter("hung")
    terminal.expect("> rank 13")
    assert re.search(r"> rank 13 +node1 .*\n.*127 ranks +16 hosts +waiting", terminal.screen())

    enter("cut")  # the culprit's own host
    terminal.expect("no snapshot came from node1")
    assert "> rank" not in terminal.screen() and " OK " not in terminal.screen()
    enter("running")
    terminal.expect(" OK ")
    terminal.keys("3")
    terminal.expect("resolved")
    terminal.expect(" 1 incident")  # the count comes once the stored ones have been read

    enter("ended")
    terminal.keys("2")
    terminal.expect("Slurm has no running job 7")
    terminal.keys("q")
    terminal.expect("status 0")

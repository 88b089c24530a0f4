"""The installed UI on a 200x60 pseudo-terminal, over eight stand-in GPUs.

python benchmarks/ui.py paint | keys | hosts | demo | idle [PATH_TO_NVITOP]
"""

import compileall
import contextlib
import fcntl
import os
import re
import select
import shutil
import struct
import sys
import termios
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import psutil
from common import processes, sandbox, spread, table
from msgspec.structs import replace
from support import reports
from support.driver import GIB, Driver, build_driver
from support.hosts import fake_slurm

from gpuwatch.incidents.store import Store
from gpuwatch.model.report import wall_time

PROCESSES, INCIDENTS = 500, 10_000
ROUNDS, STARTS, IDLE_SECONDS = 6, 9, 30
MODES = "No daemon", "Attached to a daemon"
UI = processes.GPUWATCH, "--no-stress"
ESCAPES = re.compile(rb"\x1b(\[[0-9;?<>=$ ]*[a-zA-Z~]|\][^\x07\x1b]*|\(B)")
UP, DOWN, PAGE_DOWN, END, HOME, ESCAPE = "\x1b[A", "\x1b[B", "\x1b[6~", "\x1b[F", "\x1b[H", "\x1b"
# What is pressed, and text that is drawn only once it has been acted on.
KEYS = [
    ("Go to Processes", "5", rf"{PROCESSES} listed"),
    ("Down a process", DOWN, r"pid \d+"),
    ("Page down", PAGE_DOWN, r"pid \d+"),
    ("Sort", "o", r"listed, by"),
    ("Open the filter", "/", r"Filter by"),
    ("Type in the filter", "7", rf"\d+ of {PROCESSES} listed"),
    ("Escape from the filter", ESCAPE, rf"  {PROCESSES} listed"),
    ("Ask to signal", "k", r"Send SIGTERM"),
    ("Cancel", "n", r"listed, by"),
    ("Go to Incidents", "3", r"\[all\]"),
    ("Down an incident", DOWN, r"What +sweep"),
    ("To the last incident", END, r"sweep_9999\.py"),
    ("Open an incident", "\r", r"Evidence"),
    ("Escape from it", ESCAPE, r"\[all\]"),
    ("To the first incident", HOME, r"sweep_0\.py"),
    ("Open the search", "/", r"Search by"),
    ("Type in the search", "9", rf"\d+ of {INCIDENTS} incidents"),
    ("Escape from the search", ESCAPE, rf"  {INCIDENTS} incidents"),
    *(("Next filter", "f", rf"\[{name}\]") for name in ("open", "past", "critical", "job", "node")),
    ("Next filter", "f", r"\[all\]"),
    ("Go to Stress", "4", r"buggy form"),
    ("Help", "?", r"Everywhere"),
    ("Go to Overview", "1", r"utilisation"),
]


class Terminal:
    def __init__(self, box, *command):
        self._fd, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
        env = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "COLUMNS": "200", "LINES": "60"}
        self._seen, self.began = b"", time.monotonic()
        self.process = box.start(command, env, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)

    def saw(self, pattern):
        return re.search(pattern.encode(), ESCAPES.sub(b"", self._seen))

    def expect(self, pattern):
        """When it was drawn, since the start or the last key."""
        while not self.saw(pattern):
            assert select.select([self._fd], [], [], 20)[0], (pattern, self._seen[-2000:])
            self._seen += os.read(self._fd, 1 << 20)
            self._arrived = time.monotonic()
        return self._arrived

    def press(self, key, pattern):
        self._seen, began = b"", time.monotonic()
        os.write(self._fd, key.encode())
        return self.expect(pattern) - began

    def drain(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self._fd], [], [], left)[0]:
                self._seen += os.read(self._fd, 1 << 20)

    def close(self):
        os.write(self._fd, b"q")
        with contextlib.suppress(OSError):
            self.drain(10)
        self.process.wait()
        os.close(self._fd)


@contextlib.contextmanager
def machine(process_count, incident_count):
    with sandbox() as box:
        library = build_driver(box.directory / "lib", "-DFOR_NVITOP")
        driver = Driver(box, library)
        driver.set(count=8)
        # Inside a container, only a process that has CUDA loaded is taken for the driver's.
        cuda = shutil.copy(library / "libnvidia-ml.so.1", library / "libcuda.so.1")
        pids = [
            box.start(["sleep", 900], {"LD_PRELOAD": str(cuda)}).pid for _ in range(process_count)
        ]
        for gpu in range(8):
            driver.set(gpu, utilization=90, processes=dict.fromkeys(pids[gpu::8], GIB // 2))
        with contextlib.closing(Store(Path(box.env["GPUWATCH_STATE_DIR"]))) as store:
            for number in range(incident_count):
                store.save(recent(reports.past(number), number))
        yield box, driver


def recent(incident, number):
    """So that the store does not drop it for its age."""
    when = wall_time() - timedelta(minutes=number + 1)
    return replace(incident, opened_at=when, updated_at=when, resolved_at=when)


def modes(box):
    yield MODES[0]
    box.daemon("--no-stress", stall_after=10)
    yield MODES[1]


def paint():
    row = table("Seconds from starting `gpuwatch`", "To the first paint", "To the GPUs' readings")
    for count in (8, PROCESSES):
        with machine(count, INCIDENTS) as (box, _):
            for name in modes(box):
                first, readings = [], []
                for _ in range(STARTS):
                    with contextlib.closing(Terminal(box, *UI)) as ui:
                        first.append(ui.expect("Overview") - ui.began)
                        readings.append(ui.expect("8 x Stand-in") - ui.began)
                row(f"{name}, {count} processes", spread(first, 2), spread(readings, 2))


def while_loading(ui):
    times = []
    while not ui.saw(f"{INCIDENTS} incidents"):
        key, row = (UP, 0) if len(times) % 2 else (DOWN, 1)
        times.append(1000 * ui.press(key, rf"What +sweep_{row}\.py"))
        ui.drain(0.03)
    return times


def keys():
    results = defaultdict(lambda: defaultdict(list))
    with machine(PROCESSES, INCIDENTS) as (box, _):
        for name in modes(box):
            with contextlib.closing(Terminal(box, *UI)) as ui:
                ui.expect("8 x Stand-in")
                for turn in range(ROUNDS):
                    for what, key, pattern in KEYS:
                        ui.drain(0.2)
                        results[what][name].append(1000 * ui.press(key, pattern))
                        if key == "3" and turn == 0:
                            results["Up and down, while the store is read"][name] = while_loading(
                                ui
                            )
    row = table("Milliseconds from a key to its answer", *MODES)
    for what, by_mode in results.items():
        row(what, *(spread(by_mode[mode], 0) for mode in MODES))
    every = {mode: [ms for by_mode in results.values() for ms in by_mode[mode]] for mode in MODES}
    row("All keys", *(spread(times, 0) for times in every.values()))
    row("Over 100 ms", *(f"{sum(ms > 100 for ms in t)} of {len(t)}" for t in every.values()))


def hosts():
    """`gpuwatch slurm --watch` on a simulated job of 128 hosts with eight ranks each."""
    row = table("Milliseconds from a key to its answer, with 1,024 ranks", "", "Over 100 ms")
    with sandbox() as box:
        enter = fake_slurm(box, 128)
        with contextlib.closing(Terminal(box, processes.GPUWATCH, "slurm", "7", "--watch")) as ui:
            for phase, sign in (("running", "128 hosts"), ("hung", "> rank 13")):
                enter(phase)
                ui.expect(sign)
                times = []
                for key, pattern in [
                    ("1", "GPUs|Jobs ─"),
                    ("?", "Everywhere"),
                    ("2", "doing"),
                ] * 25:
                    ui.drain(0.2)
                    times.append(1000 * ui.press(key, pattern))
                row(phase, spread(times, 0), f"{sum(ms > 100 for ms in times)} of {len(times)}")


def cpu_seconds(process):
    family = psutil.Process(process.pid)
    return sum(sum(member.cpu_times()[:4]) for member in (family, *family.children(True)))


def idle(nvitop=processes.BIN / "nvitop"):
    """One program at a time, with a process on each GPU and readings that keep changing."""
    row = table(f"Idle for {IDLE_SECONDS} s, with helpers", "% of one core", "MiB resident")
    with machine(8, 0) as (box, driver):

        def measure(name, *command, daemon=None):
            with contextlib.closing(Terminal(box, *command)) as ui:
                ui.expect("Stand-in")
                ui.drain(3)
                watched = {name: ui.process} | ({"Its daemon": daemon.process} if daemon else {})
                before = {what: cpu_seconds(process) for what, process in watched.items()}
                for second in range(IDLE_SECONDS):
                    for gpu in range(8):
                        driver.set(gpu, utilization=60 + (7 * second + 11 * gpu) % 40)
                    ui.drain(1)
                for what, process in watched.items():
                    share = 100 * (cpu_seconds(process) - before[what]) / IDLE_SECONDS
                    family = psutil.Process(process.pid)
                    rss = sum(p.memory_info().rss for p in (family, *family.children(True)))
                    row(what, f"{share:.1f}", rss >> 20)

        measure("`nvitop`, every 2 s (its default)", nvitop)
        measure("`nvitop --interval 1`", nvitop, "--interval", "1")
        measure("`gpuwatch --no-stress`, every second", processes.GPUWATCH, "--no-stress")
        daemon = box.daemon("--no-stress", stall_after=10)
        measure("`gpuwatch`, attached to a daemon", processes.GPUWATCH, daemon=daemon)


def demo():
    seconds = []
    with sandbox() as box:
        for _ in range(3):
            with contextlib.closing(Terminal(box, processes.GPUWATCH, "demo")) as ui:
                verdicts = "called a different collective", "rank 2 waits", "crashed with SIGSEGV"
                seconds.append(max(map(ui.expect, verdicts)) - ui.began)
    table("From starting `gpuwatch demo`", "Seconds")(
        "The hangs and the crash are diagnosed", spread(seconds)
    )


if __name__ == "__main__":
    compileall.compile_dir(processes.TESTS.parent / "src", quiet=1)  # as pip would have
    parts = {part.__name__: part for part in (paint, keys, hosts, demo, idle)}
    parts[sys.argv[1]](*sys.argv[2:])

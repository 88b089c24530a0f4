"""Starts real jobs and real gpuwatch processes, and ends only those."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import msgspec
import psutil

from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Finding
from gpuwatch.service.client import fetch

TESTS = Path(__file__).parent.parent
PROGRAMS = TESTS / "programs"
SCENARIOS = PROGRAMS / "scenarios.py"
BIN = Path(sys.executable).parent
GPUWATCH = str(BIN / "gpuwatch")
_FIRST_PORT = 20_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw8")[2:])
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def wait_for(condition, what="the condition", timeout=60, pause=0.05):
    """A long wait and a costly condition are polled less often, to leave the cores to the jobs."""
    began = asked = time.monotonic()
    while not (result := condition()):
        now = time.monotonic()
        assert now < began + timeout, f"timed out waiting for {what}"
        time.sleep(max(pause, min(pause * 4, (now - began) / 10), min(0.5, 2 * (now - asked))))
        asked = time.monotonic()
    return result


def free_port():
    """Below the kernel's own range and apart for each worker, so that nobody takes it meanwhile."""
    for port in itertools.islice(_PORTS, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return str(port)
    raise AssertionError("no port is free")


def culprit_line(function, path=SCENARIOS):
    source = path.read_text()
    start = re.search(rf"def {function}\(", source).start()
    return source[: source.index("# culprit", start)].count("\n") + 1


def compile_native(compiler, source, output, *flags):
    options = ["-O1", "-fno-optimize-sibling-calls", "-fPIC", "-pthread", "-w", *flags]
    subprocess.run([compiler, *options, TESTS / "native" / source, "-o", output], check=True)
    return str(output)


def scenario_command(name, launcher="fork", size=3, program=SCENARIOS):
    if launcher == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return [str(BIN / "torchrun"), f"--nproc-per-node={size}", *address, str(program), name]
    return [sys.executable, str(program), name, launcher, str(size)]


def finding(**fields):
    plain = {"key": "k", "kind": "crash", "severity": "critical", "summary": "s", "advice": "a"}
    return Finding(**(plain | fields))


class Sandbox:
    """A directory, an environment that points gpuwatch into it, and the processes started there."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.tag = uuid.uuid4().hex
        self.config = self.directory / "config.toml"
        self.config.write_text("")
        self.scratch = self.directory / "tmp"
        self.scratch.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GPUWATCH_")}
        self.env = inherited | {
            "GPUWATCH_CONFIG": str(self.config),
            "GPUWATCH_STATE_DIR": str(self.directory / "state"),
            "GPUWATCH_SOCKET": str(self.directory / "s"),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "UCX_NET_DEVICES": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # its search for plugins slows every import
            "PYTHONPATH": str(PROGRAMS / "startup"),
            "MARK_DIR": str(self.directory),
            "TMPDIR": str(self.scratch),
            "SANDBOX_TAG": self.tag,
        }
        self._started = []

    def start(self, command, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        environment = self.env | (env or {})
        process = subprocess.Popen(
            list(map(str, command)), env=environment, cwd=self.directory, **options
        )
        self._started.append(process)
        return process

    def job(self, name, launcher="fork", size=3, **env):
        return self.start(
            scenario_command(name, launcher, size), {"MASTER_PORT": free_port(), **env}
        )

    def jobs(self, names, size=3, program=SCENARIOS):
        """Side by side, each in a folder of its name. Importing torch is most of a job's cost."""
        ports = " ".join(free_port() for _ in names)
        return self.start(
            scenario_command(",".join(names), "together", size, program), {"PORTS": ports}
        )

    def gpuwatch(self, *arguments, env=None, prefix=(), input=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.start([*prefix, GPUWATCH, *arguments], env, text=True, **pipes)
        stdout, stderr = process.communicate(input)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def report(self, *arguments, **options):
        """The exit status and the Report of a command that takes --json."""
        split = arguments.index("--") if "--" in arguments else len(arguments)
        done = self.gpuwatch(*arguments[:split], "--json", *arguments[split:], **options)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def run(self, command, *flags, **options):
        """`gpuwatch run`: the finished process and its Report."""
        path = self.directory / "report.json"
        done = self.gpuwatch("run", "--report", path, *flags, "--", *command, **options)
        return done, json.loads(path.read_text())

    def daemon(self, *flags, stall_after=1.5, env=None, prefix=()):
        return Daemon(
            self, [*prefix, GPUWATCH, "daemon", "--stall-after", stall_after, *flags], env
        )

    @contextlib.contextmanager
    def gate(self):
        """Jobs that are started inside it wait before their fault until it ends."""
        with open(self.directory / "gate", "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            self.env["GATED"] = "1"
            yield

    def marked(self, name):
        path = self.directory / name
        return path.exists() and path.read_text()

    def survivors(self, wanted=lambda process: True):
        """Live processes that were started here, wherever they have been re-parented to.

        `wanted` may read a process that ends meanwhile.
        """
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SANDBOX_TAG") == self.tag and wanted(process):
                    found.append(process)
        return found

    def close(self):
        while survivors := self.survivors():
            for process in survivors:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for process in self._started:
            process.kill()
            process.wait()


class Daemon:
    def __init__(self, sandbox, command, env):
        self._socket = Path((sandbox.env | (env or {}))["GPUWATCH_SOCKET"])
        self.log = sandbox.directory / "daemon.log"
        with self.log.open("a") as log:
            self.process = sandbox.start(command, env, stderr=log)
        wait_for(self._answers, "the daemon")

    def _answers(self):
        """On a loaded machine its first tick can outlast a client's patience."""
        with contextlib.suppress(UserError):
            return fetch([self._socket])
        return None

    def report(self):
        return json.loads(msgspec.json.encode(fetch([self._socket])))

    def sampled_at(self):
        return fetch([self._socket]).time.timestamp()

    def incidents(self):
        return self.report()["incidents"]

    def wait_until_it_sees(self, ranks=3, seq=5):
        """A gated job, with every rank's last call read."""

        def seen():
            rows = [row for job in self.report()["jobs"] for row in job["ranks"]]
            return [(row["seq"], row["done"]) for row in rows] == [(seq, True)] * ranks

        wait_for(seen, "the job")

    def alarms(self):
        return [incident for incident in self.incidents() if incident["severity"] != "info"]

    def alarm(self, ready=lambda incident: True):
        """The first alarm, which must be the only one."""
        try:
            wait_for(lambda: any(map(ready, self.alarms())), "an incident")
        except AssertionError as error:
            error.add_note(f"{self.log.read_text()}{self.report()['jobs']}")
            raise
        incident, *others = self.alarms()
        assert not others, [each["summary"] for each in (incident, *others)]
        return incident

    def alarm_in(self, folder, ready=lambda incident: True):
        """The same, for one of several jobs."""

        def own():
            return [each for each in self.alarms() if Path(each["directory"]).name == folder]

        try:
            wait_for(lambda: any(map(ready, own())), f"an incident of {folder}", pause=0.3)
        except AssertionError as error:
            error.add_note(self.log.read_text())
            raise
        incident, *others = own()
        assert not others, [each["summary"] for each in (incident, *others)]
        return incident


def frames_of(stack):
    return [frame for thread in stack["threads"] for frame in thread["frames"]]


def has_native_frames(incident):
    return any(frame["library"] for stack in incident["stacks"] for frame in frames_of(stack))


def culprit_ranks(incident):
    return sorted(culprit["rank"] for culprit in incident["culprits"])

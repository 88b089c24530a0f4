"""Two hosts on one machine: namespaces with their own names and pids, which share loopback."""

import subprocess
import sys

import psutil
import pytest

from support.processes import PROGRAMS, TESTS, free_port, scenario_command, wait_for

_UNSHARE = ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]


def require_namespaces():
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("making hosts needs root")


class Host:
    def __init__(self, box, name):
        self._box, self.name = box, name
        script = f"hostname {name}; echo; sleep infinity & wait"
        outer = box.start([*_UNSHARE, "sh", "-c", script], stdout=subprocess.PIPE)
        outer.stdout.readline()
        (init,) = wait_for(psutil.Process(outer.pid).children)
        self.enter = ["nsenter", f"--target={init.pid}", "--uts", "--pid", "--mount", "--wd"]
        self.env = {
            "GPUWATCH_STATE_DIR": str(box.directory / f"{name}-state"),
            "GPUWATCH_SOCKET": str(box.directory / f"{name}.sock"),
        }

    def gpuwatch(self, *arguments):
        return self._box.gpuwatch(*arguments, prefix=self.enter, env=self.env)

    def daemon(self, *flags, **options):
        return self._box.daemon("--no-stress", *flags, prefix=self.enter, env=self.env, **options)


def start_job(box, hosts, name, each=2, prefix=()):
    """One launcher on each host."""
    command = [*prefix, *scenario_command(name, size=each * len(hosts))]
    shared = {"MASTER_PORT": free_port(), "LOCAL_SIZE": str(each)}
    return [
        box.start([*host.enter, *command], host.env | shared | {"FIRST_RANK": str(index * each)})
        for index, host in enumerate(hosts)
    ]


def fake_slurm(box, hosts):
    """Returns the function that sets the phase of its job 7."""
    (folder := box.directory / "bin").mkdir()
    for name in ("squeue", "srun"):
        command = f'{sys.executable} {PROGRAMS / "fake_slurm.py"} {name} "$@"'
        (folder / name).write_text(f"#!/bin/sh\nPYTHONPATH={TESTS} HOSTS={hosts} exec {command}\n")
        (folder / name).chmod(0o755)
    box.env["PATH"] = f"{folder}:{box.env['PATH']}"

    def enter(phase):
        (box.directory / "next").write_text(phase)
        (box.directory / "next").replace(box.directory / "phase")

    enter("running")
    return enter

"""Runs a case under `gpuwatch run`, on the stand-in or on real GPUs, and checks the answer."""

import json
import re
import subprocess
from pathlib import Path

from support.processes import TESTS, culprit_line, culprit_ranks, free_port, wait_for

from nccl.cases import COULD_BE_WORK, PROVED, SUSPECTED

JOBS = Path(__file__).with_name("jobs")
STALL_AFTER = 3
_DESCRIBE = """
import importlib.metadata, json, sysconfig
print(json.dumps([importlib.metadata.version("torch"), sysconfig.get_path("purelib")]))
"""
_HEADERS = (
    *("nvidia/cu13/include", "nvidia/cuda_runtime/include"),  # CUDA 13's and CUDA 12's
    *("nvidia/nccl/include", "triton/backends/nvidia/include"),
)
# CUDA's half-precision headers need files that the wheels lack.
_WITHOUT = ("__CUDA_FP16_H__", "__CUDA_BF16_H__", "__CUDA_FP8_H__")


class Bed:
    """A Python with a CUDA build of torch, and the environment in which its jobs run."""

    def __init__(self, python, env=None):
        self.python, self.env = str(python), env or {}
        self.version, self._packages = json.loads(
            subprocess.check_output([python, "-c", _DESCRIBE])
        )
        self.release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        self.backend = "nccl" if self.release < (2, 15) else "nccl2"
        self.nccl_library = Path(self._packages, "nvidia/nccl/lib/libnccl.so.2")

    def __str__(self):
        return self.version

    def use_standin(self, directory):
        """Builds it against the headers that came with this torch."""
        library = Path(directory, "libcuda.so.1")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}"]
        flags += [f"-isystem{self._packages}/{folder}" for folder in _HEADERS]
        flags += ["-fno-omit-frame-pointer"]  # as in CUDA's own runtime
        flags += [f"-D{guard}" for guard in _WITHOUT]
        sources = sorted(Path(__file__).with_name("standin").glob("*.cc"))
        subprocess.run(["c++", *flags, *sources, "-o", library], check=True)
        self.env |= {"LD_PRELOAD": str(library), "STANDIN": "1"}
        return self

    def suits(self, case):
        return case.backend in (None, self.backend)

    def command(self, box, job, size=2, *, torchrun=False, **env):
        """The settings are part of the command, so that gpuwatch itself runs without them."""
        port = free_port()
        settings = {
            "MASTER_PORT": port,
            "LONG": 2.5 * STALL_AFTER,
            "TORCH_FR_DUMP_TEMP_FILE": box.directory / "trace_",
            "PYTHONPATH": TESTS.parent / "src",
        }
        start = [JOBS, job, size]
        if torchrun:
            address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
            start = ["-m", "torch.distributed.run", f"--nproc-per-node={size}", *address]
            start += [JOBS / "__main__.py", job]
        assignments = (f"{name}={value}" for name, value in (settings | self.env | env).items())
        return ["env", *assignments, self.python, *map(str, start)]

    def check(self, box, case):
        """Raises AssertionError for a wrong answer. Returns the incident, for a faulty job."""
        command = self.command(box, case.job, case.size, **case.env)
        done, report = box.run(command, "--on-hang", "kill", "--stall-after", STALL_AFTER)
        alarms = [incident for incident in report["incidents"] if incident["severity"] != "info"]
        if case.kind is None:
            assert (done.returncode, alarms) == (0, []), done.stderr[-3000:]
            return None
        assert (done.returncode, len(alarms)) == (124, 1), done.stderr[-3000:]
        expect(case, alarms[0])
        return alarms[0]

    def holds(self, box, assumption):
        box.start(self.command(box, assumption.job))
        wait_for(lambda: box.marked("holds") or box.marked("differs"), assumption.job)
        return bool(box.marked("holds"))


def line_of(function):
    path = next(p for p in sorted(JOBS.glob("*.py")) if f"def {function}(" in p.read_text())
    return culprit_line(function, path)


def expect(case, incident, stall_after=STALL_AFTER):
    said = f"{incident['summary']}. {incident['advice']}"
    assert (incident["kind"], culprit_ranks(incident)) == (case.kind, [*case.culprits]), said
    if case.line_in != "":
        lines = {culprit["frame"]["line"] for culprit in incident["culprits"]}
        assert lines <= {line_of(case.line_in or case.job)}, f"{said} at lines {lines}"
    assert case.says in said, said
    assert (incident["severity"] == "critical") == (case.pace == PROVED), said
    earliest = {PROVED: 0, SUSPECTED: stall_after, COULD_BE_WORK: 6 * stall_after}[case.pace]
    assert (incident["waited_seconds"] or 0) >= earliest - 0.1, said

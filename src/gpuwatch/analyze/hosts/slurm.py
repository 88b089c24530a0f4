"""Takes snapshots on a Slurm job's nodes. They come back through srun, and need no shared disk."""

import base64
import os
import re
import secrets
import subprocess
import zlib
from collections import defaultdict
from typing import NamedTuple

from gpuwatch.analyze.hosts import hostlist
from gpuwatch.diagnosis.hangs.policy import longest_watch
from gpuwatch.model.errors import UserError
from gpuwatch.system.helpers import helper_command

_LINE = 900  # characters: srun keeps tasks' lines apart only up to 1,024
_WIRE = re.compile(rb"gpuwatch-([0-9a-f]{16}) (\S+)$", re.M)
_MAX_SNAPSHOT = 1 << 28
_LAUNCH = 30  # seconds
# The others describe the caller's own job or options, which the step must not inherit.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class Allocation(NamedTuple):
    id: str  # a number of its own, even for a task of an array
    nodes: list[str]


def to_wire(raw: bytes) -> str:
    text, sender = base64.b64encode(zlib.compress(raw)).decode(), secrets.token_hex(8)
    return "".join(f"gpuwatch-{sender} {text[i : i + _LINE]}\n" for i in range(0, len(text), _LINE))


def from_wire(output: bytes) -> list[bytes]:
    """Each snapshot that came whole. Other lines, such as a task prolog's, are ignored."""
    pieces, found = defaultdict(list), []
    for sender, piece in _WIRE.findall(output):
        pieces[sender].append(piece)
    for own in pieces.values():
        try:
            reader = zlib.decompressobj()
            raw = reader.decompress(base64.b64decode(b"".join(own)), _MAX_SNAPSHOT)
        except (ValueError, zlib.error):
            continue
        found += [raw] if reader.eof else []
    return found


def _run(command: list[str], limit: float) -> tuple[bytes, str]:
    """What it printed within the limit, and its last complaint."""
    theirs = "SLURM_", "SRUN_", "SQUEUE_"
    environment = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(theirs)}
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    try:
        process = subprocess.Popen(
            command, env=environment, stdin=nothing, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        remedy = "Run this where Slurm's commands are installed."
        raise UserError(f"can't run {command[0]}: {error.strerror}. {remedy}") from None
    try:
        printed, said = process.communicate(timeout=limit)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.terminate()  # srun then cancels its own step, and no other
        try:
            printed, said = process.communicate(timeout=5)
        except subprocess.TimeoutExpired as late:
            process.kill()
            printed, said = late.stdout or b"", late.stderr or b""
        said += f"\n{command[0]} did not finish in time".encode()
    lines = dict.fromkeys(filter(None, said.decode(errors="replace").splitlines()))
    return printed, "; ".join(list(lines)[-3:])[:600]


def find(job: str) -> Allocation:
    if not re.fullmatch(r"\d+([_+]\d+)?", job, re.ASCII):
        raise UserError(f"{job!r} is not a Slurm job id, such as 4242 or 4242_7")
    printed, said = _run(["squeue", "--noheader", f"--jobs={job}", "--format=%A|%T|%N"], _LAUNCH)
    rows = [line.split("|") for line in printed.decode(errors="replace").split()]
    if not (rows := [row for row in rows if len(row) == 3]):
        raise UserError(f"Slurm has no running job {job}" + (f" ({said})" if said else ""))
    if len(rows) > 1:
        raise UserError(f"job {job} has several parts; name one as squeue does, such as {job}_0")
    number, state, nodes = rows[0]
    if state != "RUNNING":
        raise UserError(f"job {job} is {state.lower()}, not running")
    return Allocation(number, hostlist.expand(nodes))


def collect(job: Allocation, stall_after: float) -> tuple[list[bytes], str]:
    size, limit = len(job.nodes), _LAUNCH + longest_watch(stall_after) + stall_after + 15
    step = [
        *("srun", f"--jobid={job.id}", "--overlap", "--job-name=gpuwatch", "--chdir=/"),
        *(f"--nodes={size}", f"--ntasks={size}", "--ntasks-per-node=1", "--cpus-per-task=1"),
        *("--mem=0", "--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"),
        *(f"--immediate={_LAUNCH}", f"--time={int(limit) // 60 + 1}"),
    ]
    own = ["snapshot", "--for-slurm-job", job.id, f"--stall-after={stall_after:f}"]
    printed, said = _run([*step, *helper_command("gpuwatch"), *own], limit)
    return from_wire(printed), said

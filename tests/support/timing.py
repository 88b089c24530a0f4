"""Profiles a job that times its own phases, such as programs/timed.py."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

from support.processes import PROGRAMS, free_port

TIMED = PROGRAMS / "timed.py"


class Comparison(NamedTuple):
    job: dict  # as the Report lists it
    advice: str  # empty if there is none
    own: dict  # the job's own shares, and its step time

    def error(self):
        """The largest, of any share. A job's own clock takes DDP's waits for computing."""
        ours = dict(self.job["time_shares"])
        ours["compute"] += ours.pop("communication")
        return max(abs(share - self.own.get(phase, 0)) for phase, share in ours.items())


def start_timed(
    box, *arguments, python=sys.executable, program=TIMED, ranks=1, env=None, prefix=()
):
    """Returns its first rank, once that steps."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": free_port()}
    log = os.open(box.directory / "job.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    started = [
        box.start(
            [*prefix, python, program, *arguments],
            (env or {}) | (shared | {"RANK": str(n), "LOCAL_RANK": str(n)} if ranks > 1 else {}),
            stderr=log,
            **pipes,
        )
        for n in range(ranks)
    ]
    os.close(log)
    assert started[0].stdout.readline(), (box.directory / "job.log").read_text()
    return started[0]


def own_shares(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(box, process, *flags):
    own_shares(process)
    status, report = box.report("profile", process.pid, *flags)
    own = own_shares(process)
    assert status == 0
    said = (
        f"{i['summary']}. {i['advice']}" for i in report["incidents"] if i["kind"] == "underused"
    )
    return Comparison(report["jobs"][0], " ".join(said), own)

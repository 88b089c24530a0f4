"""Makes the manual's outputs, by running the programs in scripts/examples under gpuwatch.

python scripts/manual.py [NAME...]

Each function below fills the blocks that follow `<!-- output: NAME -->` in the README and docs.
Those that need a GPU use the stand-in driver, and so the torch of `make test-nccl`.
No other distributed job may be running.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from datetime import datetime
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from nccl.bed import Bed  # noqa: E402
from support.processes import BIN, Sandbox, free_port, wait_for  # noqa: E402

CUDA_PYTHON = ROOT / ".matrix/torch-2.16.0/bin/python"
ONCE = "gpuwatch --once --no-stress"


def place(box, example, name="train.py"):
    shutil.copyfile(ROOT / "scripts/examples" / f"{example}.py", box.directory / name)


def start(box, example, ranks=0):
    place(box, example)
    torchrun = ["torchrun", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    with (box.directory / "train.out").open("w") as log:
        return box.start([*(torchrun if ranks else ["python"]), "train.py"], stdout=log, stderr=log)


def typed(box, command, since=""):
    """The command and what it printed, from the first line that matches `since`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = box.start(shlex.split(command), text=True, **pipes).communicate()[0]
    found = re.search(f"(?m)^{since}", printed)
    assert found, printed
    lines = [f"$ {command}"]
    printed = printed[found.start() :].replace(f"{box.directory}/", "")
    for line in re.sub(r"/\S+/site-packages/", ".../", printed).rstrip().splitlines():
        indent = re.match(" *", line)[0]
        lines += textwrap.wrap(line, 100, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "\n".join(lines)


def alarm_of(box, example, ranks):
    daemon = box.daemon("--no-stress", stall_after=10)
    start(box, example, ranks)
    (first,) = wait_for(daemon.incidents, "an incident", 120)
    # By then its ranks are seen to wait.
    due = datetime.fromisoformat(first["opened_at"]).timestamp() + 3
    wait_for(lambda: daemon.sampled_at() > due)
    return typed(box, ONCE, "(CRITICAL|WARNING|INFO)").partition("\n\n")[0]


def use_a_gpu(box):
    shim = box.directory / "bin/python"
    shim.parent.mkdir()
    settings = Bed(str(CUDA_PYTHON)).use_standin(box.directory).env
    settings["STANDIN_MEMORY_GIB"] = "8"
    assignments = shlex.join(f"{name}={value}" for name, value in settings.items())
    shim.write_text(f'#!/bin/sh\nexec env {assignments} {CUDA_PYTHON} "$@"\n')
    shim.chmod(0o755)
    box.env["PATH"] = f"{shim.parent}:{box.env['PATH']}"


def dead_thread(box):
    return alarm_of(box, "dead_thread", 4)


def mismatch(box):
    return alarm_of(box, "mismatch", 4)


def straggler(box):
    return alarm_of(box, "straggler", 3)


def crash(box):
    place(box, "crash")
    return typed(box, "gpuwatch run -- python train.py", "gpuwatch: CRITICAL")


def log(box):
    start(box, "bad_batch", 4).wait()
    return typed(box, "gpuwatch analyze train.out")


def leak(box):
    use_a_gpu(box)
    place(box, "leak")
    shown = typed(box, "gpuwatch run -- python train.py", "gpuwatch: ")
    return shown.partition("\nTraceback")[0]


def fragmented(box):
    use_a_gpu(box)
    start(box, "fragmented").wait()
    return typed(box, "gpuwatch analyze train.out")


def profile(box):
    job = start(box, "slow_loader")
    wait_for(lambda: "step 5" in (box.directory / "train.out").read_text(), "its steps")
    return typed(box, f"gpuwatch profile {job.pid}", "(INFO|train.py)")


def flaky(box):
    place(box, "flaky", "test_loader.py")
    command = "gpuwatch stress --trials 40 --seed 1 -- pytest test_loader.py"
    return typed(box, command, "(CRITICAL|WARNING|pytest)")


def main(names):
    for make in (dead_thread, mismatch, straggler, crash, log, leak, fragmented, profile, flaky):
        if names and make.__name__ not in names:
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Sandbox(folder)) as box:
            box.env["PATH"] = f"{BIN}:{box.env['PATH']}"
            print(shown := make(box), end="\n\n", flush=True)
        block = re.compile(rf"(<!-- output: {make.__name__} -->\n```console\n).*?(```)", re.S)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
            page.write_text(
                block.sub(lambda m, new=shown: f"{m[1]}{new}\n{m[2]}", page.read_text())
            )


if __name__ == "__main__":
    main(sys.argv[1:])

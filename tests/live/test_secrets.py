"""Secrets that are planted in a real job's arguments, paths, exceptions and stderr."""

import json
import random
import stat
import sys

import pytest
from support.driver import GIB
from support.processes import free_port, wait_for
from support.secrets import FORMS, new_secret

JOB = """
import json, os, sys, threading
texts = json.load(open(os.environ["TEXTS"]))
print(*texts, sep="\\n", file=sys.stderr)
error = RuntimeError(f"{os.environ['DB_PASSWORD']} is wrong; {sys.argv[2]} too; {texts[0]}")
if "RANK" not in os.environ:
    raise error
import torch.distributed as dist
dist.init_process_group("gloo")
try:
    if dist.get_rank():
        raise error
    dist.barrier()
finally:
    threading.Event().wait()
"""


def plant(box, seed):
    """The job's command, its variables and every secret in them."""
    source = random.Random(seed)
    secrets = [new_secret(source) for _ in range(len(FORMS) + 4)]
    texts = [form.replace("SECRET!", secret) for form, secret in zip(FORMS, secrets, strict=False)]
    source.shuffle(texts)
    (folder := box.scratch / f"token={secrets[-1]}").mkdir()
    (folder / "job.py").write_text(JOB)
    (box.scratch / "texts").write_text(json.dumps(texts))
    enter = ["env", f"--chdir={folder}", sys.executable, folder / "job.py"]
    command = [*enter, "--password", secrets[-2], "--api-keys", "a", secrets[-3], "--x", *texts[:4]]
    return command, {"TEXTS": str(box.scratch / "texts"), "DB_PASSWORD": secrets[-4]}, secrets


def assert_none_told(box, secrets, printed):
    files = (p for p in box.directory.rglob("*") if p.is_file() and box.scratch not in p.parents)
    outputs = {str(path): path.read_text(errors="replace") for path in files}
    outputs |= {" ".join(map(str, done.args[:2])): done.stdout for done in printed}
    assert [(name, s) for name, text in outputs.items() for s in secrets if s in text] == []
    assert sum("... is wrong; ... too" in text for text in outputs.values()) >= 3


@pytest.mark.parametrize("seed", range(3))
def test_a_job_that_fails(box, seed):
    command, env, secrets = plant(box, seed)
    done, report = box.run(command, env=env)
    (incident,) = report["incidents"]
    assert incident["culprits"][0]["frame"]["file"].endswith("/job.py")
    assert not any(secret in done.stderr.partition("gpuwatch:")[2] for secret in secrets)
    stress = box.gpuwatch("stress", "--trials=1", "--junit=j.xml", "--", *command, env=env)
    assert_none_told(box, secrets, [stress, box.gpuwatch("incidents", incident["id"])])
    for name in ("report.json", "j.xml"):
        assert stat.S_IMODE((box.directory / name).stat().st_mode) == 0o600


def test_a_job_that_hangs_under_a_daemon(box, driver, sees_other_jobs):
    command, env, secrets = plant(box, 3)
    box.config.write_text("hooks.command = \"sh -c 'cat >> told'\"")
    daemon = box.daemon("--no-stress")
    env |= {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    with open(box.scratch / "stderr", "w") as stderr:
        ranks = [box.start(command, env | {"RANK": rank}, stderr=stderr) for rank in "01"]
    driver.set(0, processes={rank.pid: GIB for rank in ranks})
    daemon.alarm(lambda incident: "is wrong" in incident["summary"])
    wait_for(lambda: "is wrong" in (box.marked("told") or ""), "the hook")
    commands = ["--once", "--json"], ["snapshot", "-o", "out"], ["stacks", ranks[1].pid, "--json"]
    assert_none_told(box, secrets, [box.gpuwatch(*words) for words in commands])

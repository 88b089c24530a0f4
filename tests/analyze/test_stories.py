"""A log is its job's story: runs, what each survived, and how the last one ended."""

import itertools
import json
import pickle
import pprint
import random
import re
import shutil
import sys
import textwrap

import pytest
from support.analysis import DATA, LOGS, answers, problems, report_of

JOB_LOGS = DATA / "job-logs"
EXPECTED = json.loads((JOB_LOGS / "expected.json").read_text())
FOLDERS = ("job-logs", "known-failures", "logs", "tool-logs")
CASES = sorted(path for folder in FOLDERS for path in (DATA / folder).glob("*.log"))
OPENING = "job 4711 starts on oak3\nloading the corpus from /data\n"


def steps(first=1, last=5):
    return "".join(f"step {n} loss {1 / n:.3f}\n" for n in range(first, last + 1))


def raised(error="ValueError: label 1001", file="/job/train.py", function="<module>"):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in {function}\n{error}\n'


def of_rank(number, text):
    return textwrap.indent(text, f"[rank{number}]: ")


TIME_LIMIT = (
    "slurmstepd: error: *** JOB 1 ON oak3 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***\n"
)
CANCELLED = "slurmstepd: error: *** JOB 1 ON oak3 CANCELLED AT 2026-01-02T03:04:05 ***\n"
KILLED = "./job.sh: line 4: 4242 Killed                  python train.py\n"
EXITED = "srun: error: oak3: task 0: Exited with exit code 1\n"
FINISHED = "Training completed\n"


@pytest.fixture
def on(tmp_path):
    def report(text=None, **files):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for name, content in (files or {"job.log": text}).items():
            (folder / name).write_text(content)
        return report_of(folder)

    return report


def said(report):
    return " ".join(f"{i['summary']} {i['advice']}" for i in report["incidents"][:1])


@pytest.mark.parametrize("name", EXPECTED)
def test_logs_as_jobs_leave_them(name):
    expected, report = EXPECTED[name], report_of(JOB_LOGS / name)
    assert expected["alerts"] in (None, len(report["incidents"]))
    if expected["healthy"]:
        assert report["status"] == "ok"
        return
    (kind, ranks), text = answers(report)[0], said(report).lower()
    assert kind in (expected["kinds"] or [kind]) and expected["ranks"] in (None, ranks)
    assert all(any(word.lower() in text for word in words) for words in expected["mentions"]), text
    assert not any(word.lower() in text for word in expected["absent"]), text


def with_a_harmless_error(text, rng):
    errors = (
        raised("ModuleNotFoundError: No module named 'apex'", "<string>"),
        "Error: the optional profile 'site' could not be loaded\n",
        "WARNING could not reach the tracker, retrying\n"
        + raised("OSError: down", function="ping"),
    )
    return rng.choice(errors) + steps() + text


def after_an_earlier_run(text, rng):
    ending = rng.choice((raised("KeyError: 'lr'") + EXITED, TIME_LIMIT, CANCELLED, KILLED))
    opening = rng.choice((OPENING, "nohup: ignoring input\n"))
    return opening + steps() + ending + opening + steps(6, 9) + text


def with_an_epilogue(text, rng):
    lines = ["copying results to /home/me", "Job finished successfully", "Done.", "End time: noon"]
    return text.rstrip("\n") + "\n" + "".join(f"{line}\n" for line in rng.sample(lines, 3))


def at_another_time_and_place(text, rng):
    hours = rng.randrange(1, 24)
    text = re.sub(r"\b(\d\d)(?=:\d\d:\d\d)", lambda m: f"{(int(m[1]) + hours) % 24:02}", text)
    return re.sub(r"\b(alder|ibis|oak|fir)(?=-?\d)", "elm", text)


CHANGES = (with_a_harmless_error, after_an_earlier_run, with_an_epilogue, at_another_time_and_place)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("seed", range(3))
def test_the_verdict_stays_the_same(on, change, seed):
    for path in CASES:
        text, rng = path.read_text(errors="replace"), random.Random(f"{seed} {path.name}")
        plain, changed = on(text), on(change(text, rng))
        assert answers(changed) == answers(plain), (path.name, said(changed))
        assert changed["status"] == plain["status"], (path.name, problems(changed))


def test_other_jobs_beside_it_change_nothing(on):
    others = {"sweep_a.log": OPENING + steps() + CANCELLED, "sweep_b.log": steps() + FINISHED}
    for path in CASES:
        text = path.read_text(errors="replace")
        assert answers(on(**{"job.log": text}, **others)) == answers(on(text)), path.name


@pytest.mark.parametrize("seed", range(3))
def test_renumbered_ranks_renumber_the_culprit(on, seed):
    order = random.Random(seed).sample(range(4), 4)
    number = re.compile(r"(?i)((?:rank|\[default|-- process |: process )[ :=]*)([0-3])\b")
    for path in CASES:
        text = path.read_text(errors="replace")
        if "[rank" in text and not re.search(
            r"(?m)task|^\d+: |\[\d+,\d+\]|rank ?[4-9]|size=3", text
        ):
            changed = on(number.sub(lambda m: f"{m[1]}{order[int(m[2])]}", text))
            expected = [(k, sorted(order[n] for n in ranks)) for k, ranks in answers(on(text))]
            assert [(k, sorted(ranks)) for k, ranks in answers(changed)] == expected, path.name


# Cut at certain lines, these are the very logs of other failures: a rank that never timed out,
# tasks that were killed, and an error of NCCL's that names no peer.
READ_AS_ANOTHER = ("nccl_everyone_waits", "slurm_oom", "nccl_connect_fails")


@pytest.mark.parametrize("seed", range(3))
def test_less_of_a_log_never_gives_another_culprit(on, seed):
    for path in (each for each in CASES if each.stem not in READ_AS_ANOTHER):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        allowed = {None, *(rank for _, ranks in answers(on("".join(lines))) for rank in ranks)}
        cut = random.Random(f"{seed} {path.name}").randrange(len(lines))
        for part in (lines[:cut], lines[cut:]):
            blamed = {rank for _, ranks in answers(on("".join(part))) for rank in ranks}
            assert blamed <= allowed, (path.name, cut)


BAR = "".join(f"\r{n:3}%|###| {n}/100 [00:10<00:00, 9it/s]" for n in range(101)) + "\n"
TORCHRUN = (
    "E0102 03:04:05.000 7 api.py:1] failed (exitcode: 1) local_rank: 0 (pid: 8) of binary: x\n"
)
SUMMARY = TORCHRUN + raised("torch.distributed.ChildFailedError: ", "/env/bin/torchrun")
SUMMARY += "Root Cause (first observed failure):\n  host      : oak3\n"
SUMMARY += "  rank      : 0 (local_rank: 0)\n  exitcode  : 1 (pid: 8)\n"


@pytest.mark.parametrize(
    ("log", "status", "words", "earlier"),
    [
        # A new run begins.
        (OPENING + raised() + OPENING + steps(), "ok", "", 1),
        (OPENING + steps() + TIME_LIMIT + OPENING + steps(6, 9) + FINISHED, "ok", "", 1),
        (steps() + KILLED + "Resuming from step 5\n" + steps(6, 9), "ok", "", 1),
        (steps() + raised() + steps() + raised("KeyError: 3"), "critical", "KeyError", 1),
        (OPENING + steps() + CANCELLED + OPENING + steps() + KILLED, "critical", "SIGKILL", 1),
        (raised() + BAR + FINISHED, "ok", "", 1),
        (raised() + raised("KeyError: 3"), "critical", "KeyError", 1),
        (raised() + SUMMARY + raised("KeyError: 3") + SUMMARY, "critical", "KeyError", 1),
        ("".join(OPENING + raised(f"KeyError: {n}") for n in "abc") + OPENING, "unknown", "", 3),
        # None does: this is buffered output, a period of grace, or the other tasks' work.
        (raised() + OPENING + steps() + EXITED, "critical", "label 1001", 0),
        (OPENING + raised() + OPENING + steps() + TORCHRUN, "critical", "label 1001", 0),
        (steps() + TIME_LIMIT + steps(6, 9), "warning", "time limit", 0),
        (
            steps() + "srun: error: oak3: task 3: Killed\n" + steps(6, 9) + FINISHED,
            "critical",
            "3",
            0,
        ),
        (BAR[:900] + raised() + BAR[860:900] + "\n", "critical", "label 1001", 0),
        (of_rank(1, raised()) + BAR + of_rank(0, raised()), "critical", "ranks 0-1", 0),
        (raised() + raised("OSError: no model", "/job/test.py"), "critical", "label 1001", 0),
        # It can't be told.
        (OPENING + steps() + raised() + BAR + OPENING + steps(), "unknown", "", 1),
        (
            steps() + raised("KeyboardInterrupt") + "hello\n" * 9 + "FATAL: no data\n",
            "unknown",
            "",
            0,
        ),
        ("Could not load it:\n" + raised(function="probe") + "other words\n" * 9, "unknown", "", 0),
        (raised() + steps() + FINISHED, "unknown", "", 0),
        (steps() + raised() + "evaluating\n" + BAR, "unknown", "", 1),
        (OPENING + steps() + TIME_LIMIT + OPENING, "unknown", "", 1),
    ],
    ids=itertools.count(),
)
def test_where_a_run_ends(on, log, status, words, earlier):
    report = on(log)
    assert (report["status"], len(report["jobs"][0]["earlier_runs"])) == (status, earlier)
    assert words in said(report)


def test_the_verdict_says_where_it_comes_from_and_how_far_the_job_had_come(box):
    log = OPENING + raised("KeyError: 3") + OPENING
    log += "".join(f"2026-01-02 03:04:0{n} INFO epoch 2/8 step {n}0\n" for n in range(5)) + raised()
    shown = box.gpuwatch("analyze", "-", input=log).stdout
    assert "input:13; the job was last seen at epoch 2 of 8, step 40, 2026-01-02 03:04:04" in shown
    assert "lines 1-5: a process raised KeyError: 3" in shown


@pytest.mark.parametrize("width", [80, 100, 132])
@pytest.mark.parametrize("name", ["nccl_everyone_waits", "nccl_silent_rank", "c10_cuda_error"])
def test_a_wrapped_log(on, name, width):
    text = (LOGS / f"{name}.log").read_text()
    lines = text.splitlines()
    hard = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
    assert answers(on("\n".join(hard))) == answers(on(text))
    at_words = on("\n".join(textwrap.fill(line, width) for line in lines))
    allowed = {None, *answers(on(text))[0][1]}
    assert {rank for _, ranks in answers(at_words) for rank in ranks} <= allowed
    assert at_words["status"] != "ok"


def test_what_is_no_log_is_not_ok(on):
    page = "<!DOCTYPE html>\n<html><title>Sign in</title><p>Step 1 of 2: done</p></html>\n"
    assert "web page" in problems(on(page))
    dump = pickle.loads((DATA / "dumps/stuck_user_code/pickle/rank_0").read_bytes())
    for text in (pprint.pformat(dump), json.dumps(dump, indent=2)[900:]):
        assert "recorder dump" in problems(on(text))
    assert "neither work nor an end" in problems(on(OPENING))


LSF = "Sender: LSF System <lsfadmin@oak>\nSubject: Job 1: <x> in cluster <y> {}\n\n{}\n\n{}\n"
ABOVE, BELOW = "The output (if any) is above this job summary.", "The output (if any) follows:"


@pytest.mark.parametrize(
    ("log", "status", "words"),
    [
        (steps() + LSF.format("Done", "Successfully completed.", ABOVE), "ok", ""),
        (
            steps() + LSF.format("Exited", "Exited with exit code 137.", ABOVE),
            "critical",
            "SIGKILL",
        ),
        (
            LSF.format("Exited", "Exited with exit code 2.", BELOW) + steps(1, 300),
            "critical",
            "status 2",
        ),
        (
            LSF.format("Exited", "Exited with exit code 1.", BELOW) + raised(),
            "critical",
            "label 1001",
        ),
        (
            LSF.format("Exited", "Exited with exit code 1.", BELOW)
            + raised()
            + LSF.format("Done", "Successfully completed.", BELOW)
            + steps(),
            "ok",
            "",
        ),
        (
            steps()
            + LSF.format(
                "Exited", "TERM_OWNER: job killed by owner.\nExited with exit code 130.", ABOVE
            ),
            "ok",
            "",
        ),
        (steps() + "   Exit Status:        267\n", "critical", "SIGSEGV"),
        (steps() + "Exit_status=1\n", "critical", "status 1"),
        (steps() + "   Exit Status:        0\n", "ok", ""),
        (steps() + "State: TIMEOUT (exit code 0)\n", "warning", "time limit"),
    ],
    ids=itertools.count(),
)
def test_a_schedulers_report(on, log, status, words):
    report = on(log)
    assert (report["status"], words in said(report)) == (status, True), said(report)


SERVED = "".join(f'INFO:     10.0.0.1:{n} - "POST /generate HTTP/1.1" 200 OK\n' for n in range(4))
DRAINING = "[2026-01-02 03:04:05] SIGTERM received. signum=None frame=None. Draining requests\n"
CHILD = "[2026-01-02 03:04:05] Subprocess scheduler_0 (pid=9) crashed with exit code -15.\n"
WAITING = (
    "INFO 01-02 03:04:05 [a.py:1] No available shared memory broadcast block found in 60 seconds.\n"
)
COMPILING = "INFO 01-02 03:03:05 [b.py:1] Dynamo bytecode transform time: 9.1 s\n"


@pytest.mark.parametrize(
    ("log", "status"),
    [
        (SERVED + DRAINING + CHILD, "ok"),
        (SERVED + CHILD + DRAINING, "critical"),
        (
            SERVED + raised(function="handle") + SERVED.split("200")[0] + "400 Bad\n" + DRAINING,
            "ok",
        ),
        (COMPILING + WAITING * 2, "ok"),
        (COMPILING + WAITING * 20, "warning"),
        (COMPILING + SERVED + WAITING * 2, "warning"),
    ],
    ids=itertools.count(),
)
def test_a_servers_own_course_is_no_failure(on, log, status):
    assert on(log)["status"] == status


@pytest.mark.parametrize(
    "opening", [raised("XlaRuntimeError: {}"), "F0102 03:04:05.1 7 client.h:80] {}\n"]
)
def test_a_barrier_that_names_several_tasks(on, opening):
    tasks = "".join(f"/job:jax_worker/replica:0/task:{n}\n" for n in (7, 2, 3, 11, 5))
    log = opening.format("DEADLINE_EXCEEDED: Barrier timed out. Id: sync.")
    log += "# of tasks that reached the barrier: 11/16.\n"
    log += "The first task at the barrier: /job:jax_worker/replica:0/task:0. "
    log += "Some timed out task names:\n"
    assert answers(on(log + tasks)) == [("startup_hang", [2, 3, 5, 7, 11])]


THREAD = "Exception in thread prefetch:\n" + raised("OSError: no shard").replace(
    "\n", '\n  File "/usr/lib/python3.11/threading.py", line 9, in _bootstrap_inner\n', 1
).replace("<module>", "read")


@pytest.mark.parametrize(
    ("ending", "words"),
    [(TIME_LIMIT, "no shard"), (KILLED, "SIGKILL"), (raised(), "label 1001"), ("", "")],
    ids=itertools.count(),
)
def test_a_threads_end_explains_only_a_wait(on, ending, words):
    report = on(steps() + THREAD + ending)
    assert (len(report["incidents"]), words in said(report)) == (bool(ending), True)
    assert report["status"] != "ok"


def test_torchscript_gives_the_error_that_it_met(on):
    log = raised("RuntimeError: The following operation failed in the TorchScript interpreter.")
    log += "Traceback of TorchScript (most recent call last):\n" + "    x = f(x)\n" * 60
    assert answers(on(log + "RuntimeError: CUDA out of memory.\n")) == [("gpu_oom", [None])]


def test_a_failed_test_leads_its_wrapper_script(on):
    log = "FAILED tests/test_a.py::test_sum - assert 1 == 2\n==== 1 failed, 3 passed in 1.2s ====\n"
    report = on(log + raised("RuntimeError: test_a failed!", "/job/run_tests.py"))
    assert [each["test"] for each in report["incidents"]] == ["tests/test_a.py::test_sum"]


def test_dumps_do_not_replace_a_logs_cause(tmp_path):
    shutil.copytree(DATA / "dumps/stuck_user_code", tmp_path / "dumps")
    (tmp_path / "job.log").write_text(steps() + "srun: error: Node failure on oak7\n")
    assert "node failure on oak7" in said(report_of(tmp_path))


PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer [10.0.0.2]:1"


def of_rank(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        (
            {
                "train_4711123.out": steps(),
                "train_4711123.err": raised(),
                "train_4711124.out": steps(),
            },
            2,
        ),
        ({"sim.o8812": steps(), "sim.e8812": raised(), "sim.o8813": steps()}, 2),
        ({"slurm-9_0.out": raised(), "slurm-9_1.out": steps()}, 2),
        (
            {"lr_small.log": of_rank(0, raised()), "lr_big.log": of_rank(2, raised("KeyError: 3"))},
            2,
        ),
        ({"stdout": steps(), "stderr": raised()}, 1),
        ({"node1.log": steps(), "node2.log": raised()}, 1),
        ({"oak.log": of_rank(0, raised(PEER)), "elm.log": of_rank(8, raised())}, 1),
        ({"rank0.log": steps(), "rank1.log": raised(), "launcher.log": TORCHRUN}, 1),
    ],
    ids=itertools.count(),
)
def test_files_are_sorted_into_jobs(on, files, jobs):
    report = on(**files)
    assert (len(report["jobs"]), report["status"]) == (jobs, "critical")
    assert not any("lost a peer" in each["summary"] for each in report["incidents"])


def test_many_jobs_fit_a_screen(box):
    endings = (
        [FINISHED] * 20 + [TIME_LIMIT] * 9 + [raised(f"E{'r' * n}Error: x") for n in range(21)]
    )
    for number, ending in enumerate(endings * 4):
        (box.scratch / f"slurm-{number}.out").write_text(steps() + ending)
    done = box.gpuwatch("analyze", box.scratch)
    lines = done.stdout.splitlines()
    assert (done.returncode, len(lines) < 24) == (2, True), done.stdout
    assert re.match(r" +36 failed +such as .*time limit", lines[0]), lines
    assert sum(int(line[:5]) for line in lines if line[:5].strip().isdigit()) == 200


def test_under_run_a_childs_failure_does_not_hide_the_jobs_own(box):
    (box.directory / "probe.py").write_text("import no_such_package\n")
    (box.directory / "check.py").write_text("raise OSError('no scratch disk')\n")
    script = (
        "import os, sys\nfor n in 'probe', 'check': os.system(f'{sys.executable} {n}.py')\n[][3]"
    )
    (box.directory / "job.py").write_text(script)
    (incident,) = box.run([sys.executable, "job.py"])[1]["incidents"]
    assert "IndexError" in incident["summary"]


@pytest.mark.parametrize("seed", range(40))
def test_tracebacks_that_are_mixed_at_any_write(on, seed):
    writes = ["Traceback (most recent call last):\n"]
    for line, function, source in ((9, "<module>", "train()"), (7, "train", "return steps")):
        writes += [f'  File "/job/t.py", line {line}, in {function}\n', "    ", source, "\n"]
    writes += [*"    ^^^^\n"]
    writes += ["NameError", ": ", "name 'steps' is not defined", "\n"]
    rng = random.Random(seed)
    ranks, log = [list(writes) for _ in range(rng.choice((2, 4, 8, 16)))], ""
    while ranks := list(filter(None, ranks)):
        own, burst = rng.choice(ranks), rng.choice((1, 1, 2, 5, 13))
        log += "".join(own[:burst])
        del own[:burst]
    incident, *more = on(log)["incidents"]
    assert not more and incident["summary"].endswith("NameError: name 'steps' is not defined"), log


STEP_CANCELLED = "slurmstepd: error: *** STEP 1.0 ON oak3 CANCELLED AT 2026-01-02T03:04:05 ***\n"
BROKEN_LINK = "oak3:7:9 [0] net_ib.cc:7 NCCL WARN NET/IB : Got completion with error 12, opcode 1\n"
HYDRA = f"Error executing job with overrides: {['model.width=4096'] * 40}\n"
HYDRA_ENDS = "detail\n" * 99 + "Set HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
CAUGHT = "ERROR: bad sample\n" + raised("TypeError: no answer", function="score")
OF_FILE = CAUGHT.replace("no answer", "no answer in {}")
WRAPPED = raised("XlaRuntimeError: CpuCallback error: Traceback (most recent call last):")
WRAPPED += '  File "/job/train.py", line 30, in report\n'
POOL = '  File "/usr/lib/python3.11/multiprocessing/pool.py", line 125, in worker\n'
FROM_A_POOL = raised(function="tokenize").replace("  File", f"{POOL}  File")
FROM_A_POOL += "\nThe above exception was the direct cause of it:\n\n"
LSF = "Sender: LSF System <lsf@oak3>\n{}\nExited with exit code {}.\n"
TWO_INTERRUPTS = "Traceback (most recent call last):\n" + raised("KeyboardInterrupt")
TWO_INTERRUPTS += '  File "/job/train.py", line 9, in <module>\n    step()\nTerminated\n'
HEADLESS = raised().partition("\n")[2]


@pytest.mark.parametrize(
    ("log", "status", "words"),
    [
        # A cancellation or a time limit does not explain what came before it.
        ("[oak3:7] *** An error occurred in MPI_Bcast\n" + STEP_CANCELLED, "critical", "MPI_Bcast"),
        ("UCX  ERROR can't register memory\n" + STEP_CANCELLED, "unknown", ""),
        (BROKEN_LINK + CANCELLED, "critical", "Got completion with error"),
        (BROKEN_LINK + TIME_LIMIT, "critical", "Got completion with error"),
        (CANCELLED + BROKEN_LINK + "UCX  ERROR can't register memory\n", "ok", ""),
        ("UCX  ERROR can't register memory\n" + steps(6, 9) + CANCELLED, "ok", ""),
        # It does explain the signal with which a scheduler ends the job.
        ("User defined signal 2\n" + LSF.format("TERM_RUNLIMIT: killed", 140), "warning", "limit"),
        (TWO_INTERRUPTS + "\n" * 20 + LSF.format("TERM_OWNER: killed", 143), "ok", ""),
        # The error that matters is inside another report.
        (HYDRA + "\n" + raised(function="main") + HYDRA_ENDS, "critical", "label 1001"),
        (WRAPPED + "KeyboardInterrupt:\n", "ok", ""),
        (WRAPPED + "KeyError: 'lr'\n", "critical", "KeyError: 'lr'"),
        (FROM_A_POOL + raised(), "critical", "train.py:7 in tokenize"),
        (steps(6, 200) + HEADLESS, "critical", "train.py:7 in <module>"),
        (raised("NotFoundError: 2 root error(s) found.") + "  (0) a.jpg\n", "critical", "a.jpg"),
        (raised("bdb.BdbQuit"), "ok", ""),
        # A progress bar leaves its line open for whatever comes next.
        (BAR[:900].rpartition("\r")[0] + "Killed\n", "critical", "SIGKILL"),
        ("7/90 [=>....] - loss: 0.5Segmentation fault (core dumped)\n", "critical", "SIGSEGV"),
        ("3 of 90 processes were Killed\n" + steps(6, 9), "ok", ""),
        # An error that the job has lived through before is routine, and another is not.
        (CAUGHT + steps(6, 9) + CAUGHT, "ok", ""),
        (CAUGHT + steps(6, 9) + CAUGHT.replace("TypeError", "OSError"), "critical", "OSError"),
        (CAUGHT + steps(6, 9) + CAUGHT + EXITED, "critical", ""),
        (OF_FILE.format("a/1.png") + steps(6, 9) + OF_FILE.format("b/22.png"), "ok", ""),
        (CAUGHT + steps(6, 9) + "TypeError: no answer\n", "ok", ""),
        # One that only looks like it, or that has taken the place of the steps, may be fatal.
        (CAUGHT + steps(6, 9) + CAUGHT.replace("no answer", "the disk is gone"), "unknown", ""),
        (CAUGHT + steps(6, 9) + "TypeError: the disk is gone\n", "unknown", ""),
        (CAUGHT + steps(6, 9) + CAUGHT * 20, "unknown", ""),
        # A script whose second command finds no environment has failed.
        ("./job.sh: line 9: conda: command not found\n", "unknown", ""),
        ("(pid=) W0718 19:14:23.746729  31 base.cc:82] Unable to dump statistics\n", "ok", ""),
    ],
    ids=itertools.count(),
)
def test_what_an_ending_explains(on, log, status, words):
    report = on(steps() + log)
    assert report["status"] == status and words in said(report), (said(report), problems(report))


@pytest.mark.parametrize(("output", "status"), [(steps(), "ok"), ("starting\n", "unknown")])
def test_a_module_that_would_not_load_is_excused_by_work_in_another_file(on, output, status):
    error = 'Lmod has detected the following error: The following module(s) are unknown: "cuda"\n'
    assert on(**{"job.err": error, "job.out": output})["status"] == status


@pytest.mark.parametrize(
    "later",
    [
        "oak3:7:9 [0] NCCL INFO Channel 63/64 : 0 1\n",
        "[09/10 04:09:04 train]: a remark\n",
        "srun: Terminating job step 405737.0\n",
        "a long report of no interest\n" * 400,
    ],
    ids=["channels", "a date", "Slurm's step", "far from the end"],
)
def test_the_job_was_last_seen_at_its_last_step(on, later):
    assert on(steps(1, 900) + later)["jobs"][0]["progress"].startswith("step 900")


@pytest.mark.parametrize(
    ("script", "words"), [("/job/train.py", "ActorDiedError"), ("/job/launch.py", "label 1001")]
)
def test_a_dead_worker_is_a_new_runs_failure_only_if_it_ends_the_same_script(on, script, words):
    relayed = raised("ray.exceptions.ActorDiedError: The actor died unexpectedly", script)
    assert words in said(on(OPENING + raised() + OPENING + relayed))


def test_an_estimate_of_the_time_left_is_no_time_stamp(on):
    log = "".join(f"step {n} loss 0.5 eta: 1:02:{60 - n}\n" for n in range(1, 6))
    assert on(log)["jobs"][0]["progress"] == "step 5"

"""A log of a job that failed is never OK, however it arrives. Healthy twins stay OK."""

import gzip
import itertools
import json
import lzma
import re
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.analysis import DATA, LOGS, answers, problems, report_of

from gpuwatch.formats.logs import blocks
from gpuwatch.model import known
from gpuwatch.model.messages import gist

KNOWN = DATA / "known-failures"
EXPECTED = json.loads((KNOWN / "expected.json").read_text())
STEPS = "".join(f"step {step} loss 0.5\n" for step in range(300))
TRACEBACK = """\
Traceback (most recent call last):
  File "/job/train.py", line 40, in <module>
    main()
  File "/job/train.py", line 12, in load
    raise ValueError("label 1001")
ValueError: label 1001
"""


@pytest.fixture
def on(tmp_path):
    def report(text):
        (tmp_path / "job.log").write_text(text)
        return report_of(tmp_path / "job.log")

    return report


def said(report):
    return " ".join(f"{i['summary']} {i['advice']}" for i in report["incidents"][:1])


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("before", ["", STEPS * 20], ids=["alone", "far into a log"])
def test_known_failures(on, name, before):
    expected, report = EXPECTED[name], on(before + (KNOWN / name).read_text())
    kind, ranks = answers(report)[0]
    assert kind in expected["kinds"] and expected["ranks"] in (None, ranks)
    for words in expected["mentions"]:
        assert any(word.lower() in said(report).lower() for word in words), said(report)


# One line for each entry of the table, in the words of the program that prints it.
LINES = {
    "ib_completion": "NET/IB: Got completion from peer 10.0.0.2<1> with status=IBV_WC_X(12) op",
    "ib_completion_without_peer": "NCCL WARN NET/IB : Got completion with error 12, opcode 0",
    "ib_port_event": "NCCL WARN NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)",
    "ib_registration": "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
    "ib_connection": "Call to ibv_modify_qp failed with 110 Connection timed out",
    "nccl_connect": "socketStartConnect: Connect to 10.0.0.2<4> failed : No route to host",
    "nccl_connect_without_peer": "socketPollConnect: exceeded timeouts (3)",
    "nccl_no_interface": "NCCL WARN Bootstrap : no socket interface found",
    "nccl_duplicate_gpu": "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
    "nccl_shared_memory": "NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes",
    "nccl_out_of_memory": "NCCL WARN Cuda failure 2 'out of memory'",
    "nccl_nvls": "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152",
    "nccl_cuda": "NCCL WARN Cuda failure 217 'peer access is not supported'",
    "nccl_lost_peer": "socketProgress: Connection closed by remote peer oak-3<41822>",
    "nccl_tests": "oak: Test NCCL failure common.cu:958 'internal error'",
    "nccl_warning": "NCCL WARN Could not find NET with id 0",
    "port_taken": "failed to bind to [::]:29500 (errno: 98 - Address already in use).",
    "store_unreachable": "The client socket has timed out after 9s while trying to connect to (oak, 29500).",
    "communicator_set_up": "[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
    "gloo_unreachable": "RuntimeError: Unable to find address for: ib9",
    "hangup": "Received Signals.SIGHUP death signal, shutting down workers",
    "different_collectives": "Detected mismatch between collectives on ranks.",
    "ddp_unused_parameters": "RuntimeError: Expected to have finished reduction in the prior",
    "device_index": "Loss.cu:250: nll_loss: block: [0,0,0], thread: [1,0,0] Assertion `t < n_classes` failed.",
    "device_assertion": "x.cu:9: f: block: [0,0,0], thread: [1,0,0] Assertion `p >= 0` failed.",
    "rocm_page_fault": "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2.",
    "rocm_exception": "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang",
    "no_kernel_image": "CUDA error: no kernel image is available for execution on the device",
    "driver_too_old": "Failed to initialize NVML: Driver/library version mismatch",
    "device_ordinal": "RuntimeError: CUDA error: invalid device ordinal",
    "gpu_hardware": "CUDA error: uncorrectable ECC error encountered",
    "xla_out_of_memory": "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
    "xla_rendezvous_ended": "Termination timeout of 40 seconds exceeded. Exiting",
    "xla_rendezvous": "This thread has been waiting for 10 seconds and may be stuck:",
    "jax_barrier": "DEADLINE_EXCEEDED: Barrier timed out. Id: cluster_register.",
    "jax_heartbeat": "Task /job:jax_worker/replica:0/task:3 heartbeat timeout. This indicates",
    "jax_coordination": "Terminating process because the JAX distributed service detected",
    "vllm_worker_died": "Worker VllmWorkerProcess pid 81 died, exit code: -11",
    "vllm_engine_died": "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.",
    "vllm_engine_stuck": "TimeoutError: RPC call to execute_model timed out.",
    "server_cache_too_small": "ValueError: No available memory for the cache blocks.",
    "sglang_watchdog": "Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)",
    "sglang_child_failed": "Rank 0 scheduler is dead. Please check if there are relevant logs.",
    "loss_scale": "Exception: Current loss scale already at minimum - cannot decrease scale",
    "megatron_nan": "AssertionError: Rank 3: found NaN in local grad norm in backward pass",
    "extension_build": "RuntimeError: Error building extension 'fused_adam'",
    "horovod_stall": "HorovodAllreduce_0 [missing ranks: 1, 2]",
    "ray_out_of_memory": "Task was killed due to the node running low on memory.",
    "ray_node_died": "The node has been marked dead because the detector has missed heartbeats",
    "ray_worker_died": "A worker died or was killed while executing a task",
    "loader_shared_memory": "This might be caused by insufficient shared memory (shm).",
    "disk_full": "OSError: [Errno 122] Disk quota exceeded: '/out/model.pt'",
    "checkpoint_write": "[enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0",
    "checkpoint_damaged": "PytorchStreamReader failed reading zip: failed finding central directory",
    "open_files": "RuntimeError: received 0 items of ancdata",
    "host_allocation": "terminate called after throwing an instance of 'std::bad_alloc'",
    "slurm_node_failure": "srun: error: Node failure on oak7",
    "slurm_preemption": "*** JOB 1 ON oak CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***",
    "kubernetes_out_of_memory": "trainer-0   0/1     OOMKilled   0          4m",
    "kubernetes_eviction": "Message: The node was low on resource: ephemeral-storage.",
    "mpi_daemons": "ORTE was unable to reliably start one or more daemons.",
    "store_wait": "waitForInput: socket SocketImpl(fd=9, addr=[a]:1, remote=[oak]:2) timed out after 600ms",
    "bare_gpu_out_of_memory": "stopping: CUDA out of memory. Tried to allocate 2.58 GiB",
    "bare_gpu_error": "CUDA error: an illegal memory access was encountered",
    "ssh": "ssh: Could not resolve hostname worker-1: Name or service not known",
    "scheduler_time_limit": "=>> PBS: job killed: walltime 7230 exceeded limit 7200",
    "scheduler_memory_limit": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
    "scheduler_other": "=>> PBS: job killed: ncpus 17.2 exceeded limit 8 (sum)",
    "mpi_error": "[oak3:538] *** An error occurred in MPI_Bcast",
    "mpi_abort": "MPI_ABORT was invoked on rank 5 in communicator MPI_COMM_WORLD",
    "notebook_kernel": "AsyncIOLoopKernelRestarter: restarting kernel (2/5), keep random ports",
    "native_assertion": "python: /src/pool.cc:31: void Pool::put(int): Assertion `n > 0' failed.",
    "heap_corruption": "free(): invalid pointer",
    "native_library": "python: symbol lookup error: /lib/libops.so: undefined symbol: scatter",
    "compiler_abort": "LLVM ERROR: Failed to compute parent layout for slice layout.",
    "two_openmp_runtimes": "OMP: Error #15: Initializing libomp.so, but found another.",
    "thread_limit": "libgomp: Thread creation failed: Resource temporarily unavailable",
    "deepep_timeout": "DeepEP timeout for dispatch receivers, rank 6, responsible_channel = 2",
    "nvshmem_transport": "ibrc.cpp:9: non-zero status: 19 ibv_create_qp failed",
    "diverged": "Loss is inf, stopping training",
    "store_barrier": "Waiting in store based barrier for rank: 2 (world_size=4, num_workers_joined=3, x)",
    "operation_out_of_memory": "W op_kernel.cc:9] OP_REQUIRES failed at a.cc:1 : RESOURCE_EXHAUSTED: OOM when",
    "vllm_worker_silent": "INFO 01-02 03:04:05 [a.py:1] No available shared memory broadcast block found in 60 seconds.",
    "ray_native_exception": "Unhandled exception: St12system_error. what(): no more threads",
    "vllm_engine_exited": "WARNING 01-02 03:04:05 [core_client.py:728] [shutdown] MPClient: engine core exited unexpectedly; starting cleanup",
    "cuda_core_dump": "coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ASSERT (12)",
    "vllm_ray_worker_died": "RayWorkerProc rank=3 died unexpectedly, shutting down executor.",
    "sglang_child_died": "Subprocess detokenizer (pid=71) crashed with exit code -11. Triggering",
    "crash_under_run": "gpuwatch: CRITICAL  train.py crashed with SIGSEGV in decode",
    "hydra_failed": "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.",
    "hydra_config": "Could not override 'model.width'.",
    "bad_arguments": "train.py: error: argument --lr: expected one argument",
    "no_script": "python3: can't open file '/job/tran.py': [Errno 2] No such file or directory",
    "hydra_bad_termination": "=   KILLED BY SIGNAL: 11 (Segmentation fault)",
}


ENDS_THE_JOB = {
    e.name for e in known.table() if e.alone == "always" and e.kind in ("killed", "host_oom")
}


@pytest.mark.parametrize("entry", known.table(), ids=lambda entry: entry.name)
def test_each_entry_and_a_job_that_outlives_its_line(on, entry):
    found, facts = known.recognise(LINES[entry.name])
    assert found is entry and all(len(cue) <= 48 for cue in entry.cues)
    assert not re.search(r"[{}]", known.filled(entry.fact, facts) + known.filled(entry.advice, {}))
    last, outlived = (on(f"{STEPS}{LINES[entry.name]}\n{after}") for after in ("", STEPS))
    if entry.alone != "never":
        advice = known.filled(entry.advice, facts)
        assert advice and advice in said(last) and last["status"] in ("warning", "critical")
    # No process outlives std::terminate, so what follows that line is another's output.
    stands = entry.alone == "always" or "terminate" in LINES[entry.name]
    stands &= entry.name not in ENDS_THE_JOB  # so all that work is a later run's
    assert bool(outlived["incidents"]) == stands, outlived["incidents"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("native_assertion", "`n > 0` failed at pool.cc:31"),
        ("heap_corruption", "invalid pointer"),
        ("native_library", "undefined symbol: scatter"),
        ("compiler_abort", "parent layout"),
    ],
)
def test_a_bare_abort_is_told_with_its_last_words(on, name, words):
    (incident,) = on(f"{STEPS}{LINES[name]}\nAborted (core dumped)\n")["incidents"]
    assert incident["kind"] == "crash" and words in incident["summary"]


def test_the_rank_that_calls_mpi_abort_is_not_blamed_for_that(on):
    assert answers(on(f"{STEPS}{LINES['mpi_abort']}\n")) == [("exception", [])]


def test_every_schedulers_time_limit_is_a_warning(on):
    assert on(f"{STEPS}{LINES['scheduler_time_limit']}\n")["status"] == "warning"


def test_a_native_traceback_is_no_exception(on):
    report = on(
        f"{STEPS}C++ Traceback (most recent call last):\n-----\n0   ops::Scatter(int)\n\n"
        "FatalError: `Segmentation fault` is detected by the operating system.\n"
        "  [SignalInfo: *** SIGSEGV (@0x8) received by PID 71 (TID 0x7f00) from PID 8 ***]\n"
    )
    assert answers(report) == [("crash", [None])]


@pytest.mark.parametrize(
    "text",
    [
        "NCCL WARN NET/IB : mlx5_2:1 Got non-fatal async event: client reregistration(17)\n"
        + STEPS,
        f"{STEPS}socketPollConnect: connect to 10.0.0.2<1> returned Connection refused, retrying (1/34)\n",
        "E0203 11:20:41.5 1 rendezvous.cc:38] This thread has been waiting for 10 seconds and may "
        "be stuck:\nE0203 11:20:43.5 1 rendezvous.cc:47] Thread is unstuck! It was a false-positive\n",
        f"{STEPS}mean absolute error: 0.31\nerror rate 0.02, 0 failed\n",
        f"ERROR could not reach the tracker\n{STEPS}",
        f"{STEPS}ERROR: the upload failed\nTraining finished\n",
        f"{STEPS}WARNING: CUDA out of memory. Tried to allocate 2 GiB; halving the batch\n",
        f"{STEPS}WARNING: failed to import flash_attn, falling back\n",
        f"{STEPS}E0000 00:00:17 1 cuda_dnn.cc:8310] Unable to register cuDNN factory\n",
        f'{STEPS}Traceback (most recent call last):\n  File "/a.py", line 1, in <module>\n'
        "KeyboardInterrupt\nsrun: error: oak: task 0: Exited with exit code 130\n",
        f"{TRACEBACK}{STEPS}{TRACEBACK}{STEPS}",
        f"{TRACEBACK}{STEPS}step 300/300\nTraining finished\n",
        f"ERROR: could not read a sample:\n{TRACEBACK}{STEPS}",
    ],
    ids=itertools.count(),
)
def test_scary_words_in_a_healthy_log(on, text):
    report = on(text)
    assert report["incidents"] == []
    assert report["status"] == "ok" or text.count("Traceback") == 2, problems(report)


@pytest.mark.parametrize(
    "ending",
    [
        "FATAL: the licence server gave up",
        "[2026-01-01 10:00:00] [ERROR] shard 7 is corrupt\nclosing files\nbye",
        "container trainer exited with code 137",
        "./run.sh: line 4: torchrun: command not found",
        "Received 15 death signal, shutting down workers\nSignalException: got signal: 15",
        "Exception in thread Thread-1:\nTraceback (most recent call last):\n"
        '  File "/e/lib/python3.11/threading.py", line 9, in _bootstrap_inner\nKeyError: 3',
    ],
)
def test_what_no_rule_explains_is_shown_and_is_not_ok(on, ending):
    report = on(f"{STEPS}{ending}\n")
    assert (report["status"], report["incidents"]) == ("unknown", [])
    assert any(line[-12:] in problems(report) for line in ending.split("\n"))


def test_the_command_shows_it_and_exits_3(box):
    done = box.gpuwatch("analyze", "-", input=f"{STEPS}FATAL: \x1b]0;x\x08 no licence\n")
    assert (done.returncode, "standard input:301: FATAL" in done.stdout) == (3, True)
    assert "OK" not in done.stdout and "\x08" not in done.stdout


def each_line(template):
    return "".join(template.format(line=line, n=n) for n, line in enumerate(TRACEBACK.splitlines()))


def records(**fields):
    lines = TRACEBACK.splitlines() if None in fields.values() else [None]
    each = ({k: line if v is None else v for k, v in fields.items()} for line in lines)
    return "".join(json.dumps(record) + "\n" for record in each)


CELL = """\
---------------------------------------------------------------------------
\x1b[0;31mValueError\x1b[0m                                Traceback (most recent call last)
Cell \x1b[0;32mIn[3], line 2\x1b[0m
      1 import train
----> 2 train.main()

File /job/train.py:12, in load(path)
     11 def load(path):
---> 12     raise ValueError("label 1001")

\x1b[0;31mValueError\x1b[0m: label 1001
"""
ARRIVALS = {
    "before buffered output": TRACEBACK + STEPS,
    "in the middle of it": STEPS + TRACEBACK + STEPS,
    "around it": TRACEBACK.replace("    main()\n", f"    main()\n{STEPS}ste").replace(
        "ValueError: l", f"{STEPS}step 3ValueError: l"
    ),
    "IPython": CELL,
    "old IPython": CELL.replace("File /job/train.py:12, in", "/job/train.py in"),
    "papermill": TRACEBACK.replace(
        "ValueError: label 1001", "papermill.PapermillExecutionError: "
    ).replace("line 12, in load", "line 9, in execute")
    + f'Exception encountered at "In [3]":\n{CELL}',
    "mpiexec -l": each_line("[3] {line}\n"),
    "PALS": each_line("nid001 3: {line}\n"),
    "a JSON logger": records(level="ERROR", message="the step failed", exc_info=TRACEBACK),
    "journalctl -o json": records(_PID="71", _HOSTNAME="oak", PRIORITY="6", MESSAGE=None),
    "a logger on each line": each_line("2026-01-01 10:00:0{n},120 - stderr - ERROR - {line}\n"),
    "Airflow": each_line("[2026-01-01T10:00:0{n}.120+0000] {{subprocess.py:93}} INFO - {line}\n"),
    "loguru": each_line("2026-01-01 10:00:0{n}.120 | ERROR    | main:write:8 - {line}\n"),
    "SGLang": "[2026-01-01 10:00:00 TP1] Scheduler hit an exception: "
    + TRACEBACK.replace("<module>", "run"),
    "Hydra": "Error executing job with overrides: []\n"
    + TRACEBACK.replace("<module>", "main")
    + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
    "Ray": TRACEBACK.replace(
        "ValueError: label 1001", "ray.exceptions.RayTaskError(ValueError): ray::f()"
    ).replace("line 12, in load", "line 9, in get")
    + TRACEBACK.partition("main()\n")[2],
}


@pytest.mark.parametrize("way", ARRIVALS)
@pytest.mark.parametrize("before", ["", STEPS], ids=["alone", "after steps"])
def test_a_traceback_as_it_arrives(on, way, before):
    (incident,) = on(before + ARRIVALS[way])["incidents"]
    assert incident["summary"].endswith("raised ValueError: label 1001")
    assert (incident["culprits"][0]["frame"]["line"], incident["kind"]) == (12, "exception")
    assert incident["culprits"][0]["rank"] == (3 if way in ("mpiexec -l", "PALS") else None)


def test_a_real_traceback_through_a_pipe(box, on):
    (box.directory / "t.py").write_text("for n in range(900): print('step', n)\n[][0]\n")
    command = f"env -u PYTHONUNBUFFERED {sys.executable} t.py | grep -v Warning"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = box.start(["sh", "-c", command], **pipes).communicate()[0]
    assert "IndexError" in said(on(output)), output


def test_a_notebook_gives_its_outputs_and_not_its_source(tmp_path):
    outputs = [{"output_type": "error", "traceback": CELL.splitlines()}]
    cells = [
        {"source": ["FATAL = 1\n"], "outputs": [{"text": STEPS}]},
        {"source": [], "outputs": outputs},
    ]
    for count, status in ((1, "ok"), (2, "critical")):
        (tmp_path / "run.ipynb").write_text(json.dumps({"cells": cells[:count]}, indent=1))
        assert report_of(tmp_path / "run.ipynb")["status"] == status


def test_a_services_pid_is_not_each_of_its_processes(on):
    lines = (DATA / "tool-logs/multi_gloo_segv.log").read_text().splitlines()
    prefixed = "".join(f"Mar 04 09:12:55 oak train.sh[4711]: {line}\n" for line in lines)
    assert answers(on(prefixed)) == answers(on("\n".join(lines))) == [("crash", [1])]


def test_a_flood_of_failures_keeps_its_first_its_last_and_any_new_one(on):
    flood = "".join(
        f"[rank{n % 4}]: {line}\n" for n in range(4000) for line in TRACEBACK.splitlines()
    )
    odd = "".join(f"[rank9]: {line}\n" for line in TRACEBACK.replace("Value", "Key").splitlines())
    report = on(flood * 2 + odd + flood * 2)
    assert sorted(answers(report)) == [("exception", [0, 1, 2, 3]), ("exception", [9])]
    assert "only the first and last" in report["sources"][0]["detail"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.log").write_text(STEPS)
    assert report_of(tmp_path / "job")["status"] == "ok"
    return tmp_path / "job"


def test_a_compressed_log_that_is_cut_off(folder):
    for text, status in ((STEPS, "unknown"), (TRACEBACK + STEPS, "critical")):
        (folder / "old.log.gz").write_bytes(gzip.compress(text.encode())[:-30])
        report = report_of(folder)
        assert (report["status"], "cut off" in problems(report)) == (status, True)


def test_a_rotated_log_and_a_linked_folder_are_read(folder):
    (folder / "dumps").symlink_to(DATA / "dumps/stuck_user_code")
    (folder / "up").symlink_to("..")
    assert [kind for kind, _ in answers(report_of(folder))] == ["stalled_rank"]
    (folder / "train.log.1.xz").write_bytes(lzma.compress(TRACEBACK.encode()))
    assert "ValueError" in said(report_of(folder))


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("train.log.1.zst", b"\x28\xb5\x2f\xfd" + bytes(range(64)), "unknown"),
        ("core.4711", b"\x7fELF\2\1\1" + bytes(9) + b"\4\0" + bytes(range(64)), "unknown"),
        ("logs.zip", None, "unknown"),
        ("model.pt", None, "ok"),
        ("events.json", records(message=None).encode(), "critical"),
        ("config.json", b'{"message": "FATAL"}\n', "ok"),
    ],
)
def test_what_is_passed_over_in_a_folder(folder, name, content, status):
    with zipfile.ZipFile(folder / name, "w") as archive:
        archive.writestr("data", bytes(range(256)))
    if content is not None:
        (folder / name).write_bytes(content)
    assert report_of(folder)["status"] == status


def test_a_link_that_leads_nowhere(folder):
    (folder / "dumps").symlink_to("/nowhere/dumps")
    assert "dumps: it is a link that leads nowhere" in problems(report_of(folder))


def test_the_middle_of_a_huge_line_is_said_to_be_unread(on, monkeypatch):
    monkeypatch.setattr(blocks, "_SEARCHED", 1 << 20)
    report = on("token " * 700_000 + "\n")
    assert (report["status"], "middle of a line" in problems(report)) == ("unknown", True)


@pytest.mark.parametrize("sort", [False, True])
def test_a_report_of_gpuwatch_is_shown_as_its_incidents(on, sort):
    first = report_of(LOGS / "nccl_silent_rank.log")
    again = on(json.dumps(first, indent=2, sort_keys=sort))
    assert (again["status"], again["incidents"]) == ("critical", first["incidents"])
    assert on(json.dumps(first["incidents"][0]))["incidents"] == first["incidents"]
    assert on(json.dumps(on("FATAL: no licence\n")))["status"] == "unknown"
    assert on(json.dumps(on(STEPS)))["status"] == "ok"


def test_run_uses_the_table_too(box):
    script = f'echo "{LINES["ib_completion"]}" >&2; exit 1'
    done, report = box.run(["sh", "-c", script])
    assert (done.returncode, answers(report)) == (1, [("network_error", [])])
    assert box.run(["sh", "-c", script.replace("exit 1", "true")])[1]["incidents"] == []


@given(st.text(), st.integers(20, 300))
def test_a_gist_is_short(text, limit):
    assert len(gist(text, limit)) <= limit + 5


def test_a_gist_keeps_the_end_and_drops_boilerplate():
    message = (
        "NCCL error in: /pytorch/torch/csrc/NCCLUtils.cpp:94, internal error - please report this "
        "issue to the NCCL developers, NCCL version 2.27.5 ncclInternalError: Internal check "
        "failed. Last error: Could not find NET with id 0"
    )
    assert gist(message) == "NCCL error, internal error Last error: Could not find NET with id 0"


RATES = (
    "Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {} tokens/s, Running: 3 reqs\n"
)
ECC = "CUDA error: uncorrectable ECC error encountered"


@pytest.mark.parametrize(
    ("entry", "stuck", "moving"),
    [
        ("store_barrier", "", "Rank 2: Completed store-based barrier for key:k with 4 nodes.\n"),
        ("vllm_worker_silent", RATES.format(0.0) * 3, RATES.format(41.5) * 3),
        ("vllm_worker_silent", "", "INFO:     Application startup complete.\n"),
    ],
)
def test_a_wait_that_the_log_ends_in(on, entry, stuck, moving):
    waits = f"{LINES[entry]}\n" * 3
    assert on(waits + stuck)["status"] == "warning"
    assert on(waits + moving)["status"] == "ok"


def test_a_wait_on_the_way_does_not_explain_a_later_death(on):
    for entry in ("store_barrier", "vllm_worker_silent"):
        report = on(f"{LINES[entry]}\nsrun: error: oak: task 0: Killed\n")
        assert (report["status"], answers(report)[0][0]) == ("critical", "killed")


@pytest.mark.parametrize(
    ("log", "kind", "words"),
    [
        (
            "E cuda_event.cc:4] failed to query event: CUDA_ERROR_ILLEGAL_ADDRESS\n"
            "F gpu_event_mgr.cc:2] Unexpected Event status: 1\nAborted (core dumped)\n",
            "cuda_error",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
        ),
        (
            f"{LINES['ray_worker_died']}\n(Trainer pid=7) {LINES['ray_native_exception']}\n",
            "crash",
            "no more threads",
        ),
        (
            TRACEBACK.replace(
                "ValueError: label 1001",
                "SystemError: (Fatal) DataLoader process (pid 9) exited is killed by signal: Killed.",
            ),
            "killed",
            "pid 9",
        ),
        (
            TRACEBACK.replace("ValueError: label 1001", f"RuntimeError: {ECC}")
            + "terminate called after throwing an instance of 'std::runtime_error'\n"
            + f"  what():  [Rank 1] NCCL watchdog thread terminated with exception: {ECC}\n",
            "cuda_error",
            "ECC",
        ),
    ],
)
def test_one_incident_carries_the_deeper_cause(on, log, kind, words):
    report = on(STEPS + log)
    assert [found for found, _ in answers(report)] == [kind] and words in said(report)


def test_an_abort_for_another_reason_is_not_taken_for_a_gpu_errors_echo(on):
    raised = TRACEBACK.replace("ValueError: label 1001", f"RuntimeError: {ECC}")
    abort = (
        "terminate called after throwing an instance of 'std::logic_error'\n  what():  no pool\n"
    )
    assert sorted(kind for kind, _ in answers(on(raised + abort))) == ["crash", "cuda_error"]


def test_vllms_prefix_names_the_rank(on):
    lines = "".join(f"(VllmWorker rank=2 pid=50) {line}\n" for line in TRACEBACK.splitlines())
    assert answers(on(lines)) == [("exception", [2])]


def test_memory_that_an_allocator_can_do_without(on):
    line = (
        "W C:\\tf\\bfc.cc:2] Allocator ran out of memory. The caller says this is not a failure\n"
    )
    assert on(STEPS + line * 3)["status"] == "ok"

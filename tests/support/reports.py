"""Reports for the UI's tests. They are the same on every machine and at every time."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from gpuwatch.diagnosis.overview import overview
from gpuwatch.model.gpus import Gpu, GpuProcess
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.incidents import Culprit, Incident, RankRow
from gpuwatch.model.report import Report, Source, status_of, worst_first
from gpuwatch.model.runs import FailureGroup, Outcomes, Run
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack
from gpuwatch.stress.statistics import rate
from support import states

NOW = datetime(2026, 3, 14, 2, 26, 53, tzinfo=UTC)
HOST = "node-17"
GIB = 1 << 30
FIRST_PID = 5_000_000  # above the kernel's limit, so that it is no real process's
_TORCH = "/opt/env/lib/python3.12/site-packages/torch"
STEP = Frame("train_step", "/job/train.py", 12)
SAVE = Frame("save", "/job/train.py", 6)
LOAD = Frame("next_batch", "/job/data.py", 4)
MAIN = Frame("<module>", "/job/train.py", 18)
FILES = {
    "/job/train.py": """\
import torch.distributed as dist

def save(model, rank):
    if rank == 0:
        torch.save(model.state_dict(), "last.pt")
        dist.barrier()

def train_step(model, batch):
    loss = model(batch).mean()
    loss.backward()
    for grad in model.buckets():
        dist.all_reduce(grad)
    return loss

for step, batch in enumerate(loader):
    if step % 500 == 0:
        save(model, rank)
    train_step(model, batch)
""",
    "/job/data.py": """\
def next_batch(self):
    self.asked += 1
    # The reader thread fills the queue.
    batch = self.queue.get()
    return batch.cuda()
""",
}


def native(library, *functions):
    return [Frame(name, library=f"/usr/lib/{library}", offset=64) for name in functions]


def in_collective(op, site):
    return (
        *native("libc.so.6", "__futex_abstimed_wait_common", "pthread_cond_wait"),
        *native("libtorch_cpu.so", "c10d::Work::wait(std::chrono::milliseconds)"),
        Frame(op, f"{_TORCH}/distributed/distributed_c10d.py", 2935),
        Frame("wrapper", f"{_TORCH}/distributed/c10d_logger.py", 83),
        site,
        MAIN,
        *native("libpython3.12.so", "run_mod", "pyrun_file", "Py_RunMain"),
    )


IN_QUEUE = (
    *native("libc.so.6", "__futex_abstimed_wait_common", "sem_wait"),
    Frame("wait", "/usr/lib/python3.12/threading.py", 355),
    Frame("get", "/usr/lib/python3.12/queue.py", 171),
    LOAD,
    MAIN,
)
FAULTING = (
    *native("libc.so.6", "__memmove_avx_unaligned"),
    *native("libfused.so", "fused::pack(float*, long)", "fused::forward(at::Tensor const&)"),
    *native("libtorch_python.so", "pybind11::cpp_function::dispatcher", "THPFunction_apply"),
    *native("libpython3.12.so", "cfunction_call", "_PyObject_MakeTpCall"),
    Frame("_call_impl", f"{_TORCH}/nn/modules/module.py", 1790),
    replace(STEP, line=9),
    MAIN,
)


def stack(rank, frames, **marks):
    pid = FIRST_PID + rank
    polling = tuple(native("libc.so.6", "epoll_wait") + native("libtorch_cpu.so", "Loop::run"))
    threads = (
        ThreadStack(pid + 1000, "pt_nccl_watchdg", frames=polling),
        ThreadStack(pid, "python", frames=tuple(frames), **marks),
    )
    return ProcessStack(rank, pid, threads, HOST)


def incident(id, kind, summary, advice="Look into it.", *, ago=60, **fields):
    opened = NOW - timedelta(seconds=ago)
    defaults = {"severity": "critical", "user": "ada", "opened_at": opened, "updated_at": opened}
    return Incident(id=id, key=id, kind=kind, summary=summary, advice=advice, **defaults | fields)


def rank_state(rank, last, *, first_pid=FIRST_PID, stuck_in=None, idle=0):
    """It has finished `last` calls, and may be in one more."""
    at = states.START - idle
    ops = ["all_gather", "all_reduce", "all_reduce", "reduce_scatter"]
    numbers = range(last - 30, last + 1)
    calls = [states.entry(n, n, ops[n % 4], at=at - (last - n) / 42, size=4096) for n in numbers]
    if stuck_in:
        calls.append(states.entry(last + 1, last + 1, stuck_in, at=at, size=4096, done=False))
    threads = (ThreadStack(1, frames=(STEP,)),)
    state = states.rank(rank, calls, activity=(), threads=threads, rate=0.0 if idle else 42.0)
    return replace(state, pid=first_pid + rank, host=HOST)


def job(id, name, ranks, finding=None):
    command = f"/opt/env/bin/python -u {name} --config configs/7b.yaml --bf16"
    state = replace(states.job(ranks), id=id, name=name, command=command, user="ada")
    return overview(state, finding, states.START, HangSettings())


def healthy_job(size=4, id="j-eval", name="finetune.py", first_pid=FIRST_PID + 500):
    return job(id, name, [rank_state(n, 880, first_pid=first_pid) for n in range(size)])


def row(rank, state, op=None, seq=None, frame=STEP, **fields):
    size = "4096 x float32" if seq and op != "barrier" else None
    return RankRow(rank, FIRST_PID + rank, HOST, state, op, seq, seq and "0", size, frame, **fields)


def hang(kind, cause, advice, rows, stacks, culprits, **fields):
    return incident(
        "5f1e9c02",
        kind,
        f"train.py ({len(rows)} ranks) is stuck: {cause}",
        advice,
        job="j-train",
        evidence="flight recorder",
        culprits=tuple(Culprit(n, FIRST_PID + n, HOST, rows[n].frame) for n in culprits),
        ranks=tuple(rows),
        stacks=tuple(stack(n, frames) for n, frames in enumerate(stacks)),
        waited_seconds=74.0,
        timeout_in_seconds=526.0,
        **fields,
    )


def mismatch(size=4):
    """A job whose rank 0 is in a barrier, and its incident."""
    calls = [("barrier", SAVE), *[("all_reduce", STEP)] * (size - 1)]
    found = hang(
        "collective_mismatch",
        "rank 0 called a different collective",
        "Every rank must make the same calls in the same order. Look for a rank check around "
        "train.py:6.",
        [row(n, "waiting", op, 1502, site) for n, (op, site) in enumerate(calls)],
        [in_collective(*call) for call in calls],
        [0],
    )
    ranks = [rank_state(n, 1501, stuck_in=op, idle=74) for n, (op, _) in enumerate(calls)]
    return job("j-train", "train.py", ranks, found), found


def stall(size=4, late=2, **fields):
    rows = [row(n, "waiting", "all_reduce", 1502, waits_for=(late,)) for n in range(size)]
    rows[late] = row(late, "blocked", "all_reduce", 1501, LOAD, done=True)
    found = hang(
        "stalled_rank",
        f"rank {late} does no work, and has not called all_reduce #1502",
        "See what it waits for at data.py:4 in next_batch.",
        rows,
        [IN_QUEUE if n == late else in_collective("all_reduce", STEP) for n in range(size)],
        [late],
        **fields,
    )
    ranks = [rank_state(n, 1501, stuck_in=n != late and "all_reduce", idle=74) for n in range(size)]
    return job("j-train", "train.py", ranks, found), found


def crash(id="c7a3d410", **fields):
    rows = [row(n, "SIGSEGV" if n == 1 else "SIGTERM", "all_reduce", 311) for n in range(4)]
    defaults = {
        "event": True,
        "signal": "SIGSEGV",
        "fault_address": "0x7f3a00000010",
        "signature": "SIGSEGV in fused::pack",
        "culprits": (Culprit(1, FIRST_PID + 1, HOST, FAULTING[1]),),
        "ranks": tuple(rows),
        "stacks": (stack(0, in_collective("all_reduce", STEP)), stack(1, FAULTING, faulted=True)),
        "libraries": {"libfused.so": "1.4.2"},
        "stderr": "step 310 loss 2.41\nFatal Python error: Segmentation fault\n",
    }
    return incident(
        id,
        "crash",
        "train.py (4 ranks): rank 1 crashed with SIGSEGV in fused::pack",
        "The fault is in native code, called from train.py:9. Report it with this stack.",
        **defaults | fields,
    )


def past(number):
    kinds = ("stalled_rank", "gpu_oom", "exception", "overheat")
    kind, scope = kinds[number % 4], "node" if number % 4 == 3 else "job"
    return incident(
        f"{0xA0000000 + number * 7919:08x}",
        kind,
        f"sweep_{number}.py (8 ranks): rank {number % 8} had trouble with {kind.replace('_', ' ')}",
        ago=3600 * (number + 1),
        scope=scope,
        severity="warning" if number % 2 else "critical",
        resolved_at=NOW - timedelta(seconds=3600 * number + 60),
        culprits=(Culprit(number % 8, FIRST_PID, HOST, STEP),),
    )


def gpus(number, jobs=()):
    members = [(job, rank) for job in jobs for rank in job.ranks]
    found = []
    for index in range(number):
        own = members[index::number]
        share = (52 + 3 * index) * GIB // max(len(own), 1)
        processes = tuple(
            GpuProcess(r.pid, share, job.user, job.command, 99.0, 9 * GIB, job.id, r.rank)
            for job, r in own
        )
        readings = {
            "memory_used_bytes": share * len(own),
            "memory_total_bytes": 80 * GIB,
            "utilization_percent": 100 - 2 * index if own else 0,
            "temperature_celsius": 58 + index if own else 31,
            "power_watts": 410.0 + 20 * index if own else 71.0,
            "power_limit_watts": 700.0,
            "sm_clock_mhz": 1980,
        }
        found.append(Gpu(index, f"GPU-{index}", "NVIDIA H100", processes=processes, **readings))
    return tuple(found)


def runs(failure=None):
    good = {"outcomes": Outcomes(2), "planned": 2, "seconds": 3.1, "failure_rate": rate(0, 2)}
    found = [Run(name, "cuda:6,7", **good) for name in ("collectives", "engine-shutdown")]
    if failure:
        replay = "gpuwatch stress profiler-stop --seed 7 --trials 1"
        summary = "profiler-stop crashed with SIGSEGV in fused::pack"
        group = FailureGroup("crashed", "SIGSEGV", summary, 3, rate(3, 20), (7,), replay, failure)
        bad = {"outcomes": Outcomes(17, crashed=3), "planned": 20, "failure_rate": rate(3, 20)}
        found.append(Run("profiler-stop", "cuda:6,7", seconds=41.0, failures=(group,), **bad))
    return (*found, Run("ucx-allgather", "cuda:6,7", skipped="ucxx is not installed"))


def report(jobs=(), incidents=(), *, devices=0, sources=(), **fields):
    none = Source("gpus", "absent", "this machine has no GPU")
    sources = (Source("gpus", "ok") if devices else none, *sources)
    known = {
        "status": status_of(incidents, sources),
        "host": HOST,
        "time": NOW,
        "sources": sources,
        "gpus": gpus(devices, jobs),
        "jobs": tuple(jobs),
        "incidents": worst_first(incidents),
    }
    return Report(**known | fields)


DENIED = Source(
    "jobs",
    "denied",
    "no permission to read the job with pid 4410",
    "Run gpuwatch with sudo, or install the gpuwatch service.",
)


def empty():
    return report()


def healthy():
    return report([healthy_job()], [past(0)], devices=4, runs=runs())


def hung():
    stuck, found = mismatch()
    return report([healthy_job(2), stuck], [found, past(0), past(1)], devices=8, runs=runs())


def crashed():
    return report([], [crash(), past(0)], devices=2, runs=runs("c7a3d410"), sources=[DENIED])


def large():
    stuck, found = stall(64, 37)
    hot = incident("0b7e55aa", "overheat", "GPU 5 is slowed by heat", severity="warning", ago=20)
    cards = list(gpus(8, [stuck]))
    cards[5] = replace(cards[5], throttle_reasons=("thermal",), temperature_celsius=89)
    incidents = [found, hot, *map(past, range(6))]
    return report([stuck], incidents, devices=8, gpus=tuple(cards), runs=runs())

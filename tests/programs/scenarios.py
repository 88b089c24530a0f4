"""Distributed jobs with known answers. None of them knows of gpuwatch.

    torchrun ... scenarios.py NAME      or      python scenarios.py NAME fork|spawn|mpi|slurm N
    python scenarios.py NAME,NAME... together N

The line that gpuwatch should name ends in "# culprit". A job that reaches its fault writes the time
to $MARK_DIR/fault, and one that can resume waits for a line on the FIFO $MARK_DIR/resume. With
GATED set, every rank waits before the faulty step for as long as $MARK_DIR/gate is locked.
"""

import ctypes
import datetime
import fcntl
import functools
import gc
import importlib
import multiprocessing
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

LONG = float(os.environ.get("LONG", 4))  # how long a healthy job's slow part takes
STEPS = 20


def mark(name):
    if directory := os.environ.get("MARK_DIR"):
        with open(f"{directory}/{name}.{os.getpid()}", "w") as file:
            file.write(repr(time.time()))
        os.replace(file.name, f"{directory}/{name}")


def wait_at_gate():
    if os.environ.get("GATED"):
        with open(f"{os.environ['MARK_DIR']}/gate") as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)


def steps(rank, faulty_rank):
    """Yields True at the one step at which this rank should go wrong."""
    for step in range(STEPS):
        if step == 5:
            time.sleep(float(os.environ.get("DELAY", 0)))
            wait_at_gate()
        if faulty := step == 5 and rank == faulty_rank:
            mark("fault")
        yield faulty


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(128, 128) @ torch.ones(128, 128)


def reduce(group=None):
    dist.all_reduce(torch.ones(1024), group=group)


def stuck_loader(rank):
    for faulty in steps(rank, 2):
        if faulty:
            queue.Queue().get()  # culprit
        reduce()


def stuck_in_a_crowd(rank):
    for _ in range(int(os.environ.get("THREADS", 300))):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    for faulty in steps(rank, 1):
        if faulty:
            threading.Event().wait()  # culprit
        reduce()


def stuck_then_resumes(rank):
    for faulty in steps(rank, 1):
        if faulty:
            os.read(os.open(f"{os.environ['MARK_DIR']}/resume", os.O_RDONLY), 1)  # culprit
        reduce()
    healthy(rank, 10**6)


def stuck_polling(rank):
    for faulty in steps(rank, 0):
        while faulty and not os.path.exists("/never"):
            time.sleep(0.2)  # culprit
        reduce()


def stuck_gil(rank):
    for faulty in steps(rank, 2):
        if faulty:
            ctypes.PyDLL(None).sleep(3600)  # culprit
        reduce()


def stopped(rank):
    for faulty in steps(rank, 1):
        if faulty:
            os.kill(os.getpid(), signal.SIGSTOP)  # culprit
        reduce()


def stuck_in_thread(rank):
    """As under Ray, the job's code does not run on the main thread."""

    def train():
        for faulty in steps(rank, 1):
            if faulty:
                time.sleep(3600)  # culprit
            reduce()

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


class Samples(torch.utils.data.Dataset):
    def __init__(self, third):
        self.third = third

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3 and self.third:
            self.third()  # culprit
        return index


def stuck_worker(rank):
    samples = Samples(threading.Event().wait if rank == 1 else None)
    for _ in torch.utils.data.DataLoader(samples, num_workers=1):
        reduce()


def async_missing(rank):
    for faulty in steps(rank, 1):
        if faulty:
            time.sleep(3600)  # culprit
        for work in [dist.all_reduce(torch.ones(8), async_op=True) for _ in range(4)]:
            work.wait()


def mismatch_op(rank):
    for faulty in steps(rank, 1):
        if faulty:
            dist.broadcast(torch.ones(1024), src=0)  # culprit
        else:
            reduce()


def mismatch_size(rank):
    for faulty in steps(rank, int(os.environ.get("ODD_RANK", 1))):
        dist.all_reduce(torch.ones(512 if faulty else 1024))  # culprit


def mismatch_silent(rank):
    for faulty in steps(rank, 0):
        dist.all_reduce(torch.ones(8, dtype=torch.int32 if faulty else torch.float32))  # culprit
    time.sleep(3600)


def mismatch_in_a_burst(rank):
    """It does not hang, and far more calls follow it at once than are decoded."""
    healthy(rank, 10)
    wait_at_gate()
    for call in range(1500):
        odd = call == 300 and rank == 1
        dist.all_reduce(torch.ones(8, dtype=torch.int32 if odd else torch.float32))  # culprit
    mark(f"burst-{rank}")
    time.sleep(3600)


def skipped_call(rank):
    for faulty in steps(rank, 1):
        if not faulty:
            reduce()
    dist.barrier()  # culprit


def ddp_uneven(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    for _ in range(5 if rank == 1 else 8):
        model(torch.randn(4, 32)).sum().backward()
    dist.barrier()  # culprit


def group_order(rank):
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    for faulty in steps(rank, 1):
        for group in (second, first) if faulty else (first, second):
            if rank < 2:
                dist.all_reduce(torch.ones(8), group=group)  # culprit
        reduce()


def recv_cycle(rank):
    data = torch.ones(8)
    for faulty in steps(rank, 0):
        if rank == 0 and not faulty:
            dist.send(data, 1)
        if rank < 2:
            dist.recv(data, 1 - rank)  # culprit
        if rank == 1:
            dist.send(data, 0)
        reduce()


def irecv_cycle(rank):
    reduce()
    if rank < 2:
        dist.irecv(torch.ones(8), 1 - rank).wait()  # culprit
    reduce()


def pipeline_stall(rank):
    data = torch.ones(8)
    for faulty in steps(rank, 0):
        if faulty:
            time.sleep(3600)  # culprit
        if rank > 0:
            dist.irecv(data, rank - 1).wait()
        if rank < 2:
            dist.send(data, rank + 1)
        reduce()


def wrong_root(rank):
    """Each rank waits for a broadcast from the next, so all are in one call that can't finish."""
    reduce()
    mark("fault")
    dist.broadcast(torch.ones(8), src=(rank + 1) % 3)


def late_start(rank):
    if rank == 1:
        mark("fault")
        time.sleep(3600)  # culprit


def stuck_at_exit(rank):
    reduce()
    if rank == 1:
        mark("fault")
        threading.Thread(target=threading.Event().wait).start()


def dies(rank):
    for faulty in steps(rank, 1):
        if faulty:
            os.kill(os.getpid(), signal.SIGKILL)  # culprit
        reduce()


def segfaults(rank):
    for faulty in steps(rank, 1):
        if faulty:
            ctypes.string_at(16)  # culprit
        reduce()


def raises(rank):
    for faulty in steps(rank, 2):
        if faulty:
            raise ValueError("bad batch")  # culprit
        reduce()


def aborts_after_raising(rank):
    """As when one of gloo's threads asks for the GIL while the interpreter shuts down."""
    if rank == 2:
        terminate = ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev
        ctypes.CDLL(None).__cxa_atexit(terminate, None, None)
    for faulty in steps(rank, 2):
        if faulty:
            raise ValueError("bad batch")  # culprit
        reduce()


def fails_with(rank, error):
    for faulty in steps(rank, 2):
        if faulty:
            raise error  # culprit
        reduce()


def gpu_is_full(rank):
    fails_with(rank, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"))


def kernel_faults(rank):
    fails_with(rank, RuntimeError("CUDA error: an illegal memory access was encountered"))


def fabric_fails(rank):
    last = "NET/IB: Got completion from peer 10.0.0.2<4> with status=12 opcode=0 len=0"
    fails_with(
        rank, dist.DistBackendError(f"NCCL error: remote process exited. Last error: {last}")
    )


def outgrows_its_cgroup(rank):
    for faulty in steps(rank, 1):
        if faulty:
            with open(f"{os.environ['CGROUP']}/cgroup.procs", "w") as members:
                members.write(str(os.getpid()))
            bytearray(b"x") * 2**30  # culprit
        reduce()


def fails_twice(rank):
    """Under torchrun: by an exception and then by a crash, each before there is a group."""
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("bad batch")
    ctypes.string_at(16) if rank == 1 else time.sleep(3600)


def quits(rank):
    for faulty in steps(rank, 1):
        if faulty:
            os._exit(3)  # culprit
        reduce()


def works_for_ever(rank):
    for faulty in steps(rank, 1):
        if faulty:
            compute(3600)  # culprit
        reduce()


def times_out(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    for faulty in steps(rank, 2):
        if faulty:
            time.sleep(3600)  # culprit
        reduce(group)


def healthy(rank, count=None):
    for _ in range(count or int(LONG / 0.02)):
        time.sleep(0.02)
        reduce()


def healthy_checkpoint(rank):
    reduce()
    if rank == 0:
        mark("fault")
        with tempfile.TemporaryFile() as file:
            for _ in range(int(LONG / 0.2)):
                torch.save(torch.zeros(16384), file)
                time.sleep(0.2)
    dist.barrier()


def healthy_long_compute(rank):
    reduce()
    compute(LONG)
    reduce()


def healthy_straggler(rank):
    for _ in range(int(LONG / 2)):
        compute(2 if rank == 2 else 0.01)
        reduce()


def healthy_slow_worker(rank):
    samples = Samples(functools.partial(compute, LONG) if rank == 1 else None)
    for _ in torch.utils.data.DataLoader(samples, num_workers=1):
        reduce()


def healthy_subgroups(rank):
    """Two ranks work in their own group while the third waits for them."""
    pair = dist.new_group([0, 1])
    for _ in range(int(LONG / 0.05) if rank < 2 else 0):
        time.sleep(0.05)
        reduce(pair)
    reduce()


def healthy_overlap(rank):
    """Asynchronous calls in opposite orders, which is no deadlock while the ranks do more."""
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if rank < 2:
        first = dist.all_reduce(torch.ones(1024), group=groups[rank], async_op=True)
        time.sleep(LONG / 4)  # less than stall_after, or the third rank would rightly complain
        compute(LONG / 2)
        reduce(groups[1 - rank])
        first.wait()
    reduce()


def healthy_ping_pong(rank):
    data = torch.ones(8)
    for _ in range(int(LONG / 0.01) if rank < 2 else 0):
        for operation in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            operation(data, 1 - rank)
        time.sleep(0.01)
    reduce()


def healthy_uneven_arguments(rank):
    size = dist.get_world_size()
    dist.all_reduce(torch.ones((4, 6) if rank else (24,)))
    sent, received = [rank + 1] * size, list(range(1, size + 1))
    dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent)
    pieces = [torch.ones(4) for _ in range(size)] if rank == 0 else None
    dist.gather(torch.ones(4), pieces, dst=0)
    dist.scatter(torch.ones(4), pieces, src=0)
    dist.all_gather_object([None] * size, "x" * (rank + 1))
    dist.broadcast_object_list([rank * "y"], src=1)
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(2 * size))
    healthy(rank)


def healthy_restarts(rank):
    """The default group is destroyed and made again, and its numbering starts over."""
    for turn in range(3):
        for _ in range(3):
            dist.all_reduce(torch.ones(8 + turn))
        dist.destroy_process_group()
        time.sleep(LONG / 8)
        store = dist.FileStore(f"{os.environ['MARK_DIR']}/store-{turn}", 3)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        compute(LONG / 4 if rank == 1 else 0)
    reduce()


def recv_times_out(rank):
    pair = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=1))
    if rank == 0:
        dist.recv(torch.ones(8), 1, group=pair)
    if rank == 1:
        time.sleep(LONG)  # culprit


def healthy_leftovers(rank):
    """Calls that may leave an entry unfinished, then a pause."""
    dist.monitored_barrier()
    if rank == 0:
        unwaited = dist.isend(torch.ones(8), 1)
    if rank == 1:
        dist.recv(torch.ones(8), 0)
    time.sleep(LONG)
    dist.barrier()
    return unwaited.wait() if rank == 0 else None


def sleeps_through_a_download(rank):
    reduce()
    time.sleep(LONG if rank == 0 else 0)
    dist.barrier()


def healthy_compile(rank):
    """Rank 0 compiles until LONG has passed, as a large model does once."""
    reduce()
    end, width = time.monotonic() + LONG, 8
    backend = "inductor" if LONG > 10 else "aot_eager"  # a C++ compiler takes too long for a test
    while rank == 0 and time.monotonic() < end:
        torch.compiler.reset()
        width += 1
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
        torch.compile(layers, backend=backend)(torch.ones(2, width))
    dist.barrier()


SLOW_SERVER = """
import socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
if __import__("os").fork():
    sys.exit(print(server.getsockname()[1]))
sys.stdout.close()
client, parts = server.accept()[0], int(float(sys.argv[1]) / 0.05)
client.recv(4096)
client.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % (100 * parts))
for _ in range(parts):
    time.sleep(0.05)
    client.sendall(bytes(100))
"""


def healthy_slow_download(rank):
    """Into memory, at 2 kB a second, from a server that is no child of the job."""
    reduce()
    if rank == 0:
        command = [sys.executable, "-c", SLOW_SERVER, str(LONG)]
        port = int(subprocess.Popen(command, stdout=subprocess.PIPE).stdout.readline())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"http://127.0.0.1:{port}/weights", timeout=60).read()
    dist.barrier()


BUSY_SERVER = """
import socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
if __import__("os").fork():
    sys.exit(print(server.getsockname()[1]))
sys.stdout.close()
client, end = server.accept()[0], time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    pass
"""


def healthy_busy_server(rank):
    """Rank 0 waits for a reply that a server on this host is working out."""
    reduce()
    if rank == 0:
        command = [sys.executable, "-c", BUSY_SERVER, str(LONG)]
        port = int(subprocess.Popen(command, stdout=subprocess.PIPE).stdout.readline())
        socket.create_connection(("127.0.0.1", port)).recv(1)
    dist.barrier()


def healthy_preparation(rank):
    """Every rank prepares its data, with workers, and makes no collective meanwhile."""
    reduce()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(compute, [LONG / 4] * 4)
    reduce()


def healthy_shared_cache(rank):
    """One rank fills a cache under its lock, and the others queue for that."""
    reduce()
    with open(f"{os.environ['MARK_DIR']}/cache.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compute(LONG / 3)
    reduce()


def healthy_long_call_with_the_gil(rank):
    """One native call keeps the GIL, while a progress bar's thread wants it."""
    reduce()
    if rank == 0:
        end = time.monotonic() + min(LONG, 15) / 2  # by the clock, however loaded the machine is
        threading.Timer(0.1, print).start()
        any(map(end.__lt__, iter(time.monotonic, None)))
    reduce()


def main(rank, size, name):
    scenario = globals()[name]
    if name in ("late_start", "fails_twice"):
        scenario(rank)
    dist.init_process_group(os.environ.get("BACKEND", "gloo"), rank=rank, world_size=size)
    if dist.get_backend() == "nccl":
        torch.set_default_device(f"cuda:{rank}")
    scenario(rank)
    if dist.get_backend() == "nccl":
        torch.cuda.synchronize()
    dist.destroy_process_group()
    mark(f"done-{rank}")


def fork(name, size):
    """Like torchrun, but torch is imported once, and a failed rank's peers are left alone."""
    first = int(os.environ.get("FIRST_RANK", 0))
    for rank in range(first, first + int(os.environ.get("LOCAL_SIZE", size))):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank - first), WORLD_SIZE=str(size))
            return main(rank, size, name)
    return wait_for_children()


def wait_for_children():
    while True:
        try:
            os.wait()
        except ChildProcessError:
            return


def together(names, size):
    """Each job is forked from one import of torch, and has a folder and a port of its own."""
    for name, port in zip(names.split(","), os.environ["PORTS"].split(), strict=True):
        if os.fork() == 0:
            os.makedirs(name)
            os.chdir(name)
            os.environ.update(MASTER_PORT=port, MARK_DIR=os.getcwd())
            os.dup2(os.open("job.log", os.O_WRONLY | os.O_CREAT), 2)
            return fork(name, size)
    return wait_for_children()


def launch(name, how="torchrun", size=None):
    torch.set_num_threads(1)
    if re.search("ddp_uneven|skips_a_block|healthy_compile", name) and how != "torchrun":
        importlib.import_module("torch._dynamo")  # once, and not in each rank
    gc.freeze()  # or each rank's last collection copies all of torch, which slows the suite
    variable = {"torchrun": "RANK", "mpi": "OMPI_COMM_WORLD_RANK", "slurm": "SLURM_PROCID"}
    size = int(size or os.environ["WORLD_SIZE"])
    if how == "fork":
        fork(name, size)
    elif how == "together":
        together(name, size)
    elif how == "spawn":
        mp.spawn(main, args=(size, name), nprocs=size)
    else:
        main(int(os.environ[variable[how]]), size, name)


if __name__ == "__main__":
    launch(*sys.argv[1:4])

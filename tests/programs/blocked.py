"""One process that blocks in a known way. It needs no torch, so it runs on any Python.

    python blocked.py NAME

It blocks in its main thread, in the current folder.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import ctypes
import fcntl
import functools
import gc
import http.server
import multiprocessing
import os
import pathlib
import queue
import select
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request

keeping, releasing = ctypes.PyDLL(None), ctypes.CDLL(None)  # the GIL, during a call
first, second = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
forking = multiprocessing.get_context("fork")
HOLD = "import fcntl, sys; f = open('held.lock', 'w'); fcntl.{}(f, fcntl.LOCK_EX); print(); input()"


def beside(function, *arguments, name=None):
    """Runs it on a thread, and returns once it has called the function that it is given."""
    ready = threading.Event()
    threading.Thread(target=function, args=(ready.set, *arguments), name=name).start()
    ready.wait()


def held_lock(how):
    command = [sys.executable, "-uc", HOLD.format(how)]
    held_lock.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    held_lock.holder.stdout.readline()
    return open("held.lock", "w")


def flock():
    fcntl.flock(held_lock("flock"), fcntl.LOCK_EX)


def lockf():
    fcntl.lockf(held_lock("lockf"), fcntl.LOCK_EX)


def polled_flock():
    file = held_lock("flock")
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.2)


def filelock():
    import filelock

    held_lock("flock")
    filelock.FileLock("held.lock").acquire()


class Build:
    def __init__(self, folder):
        self.folder = folder

    def wait(self):
        while os.path.exists(os.path.join(self.folder, "lock")):
            time.sleep(0.2)


def lock_file():
    pathlib.Path("lock").touch()
    os.utime("lock", (0, time.time() - 7200))
    Build(os.getcwd()).wait()


def removed_file():
    """It has just been removed, and the loop has yet to wake."""
    open("busy", "w").close()
    while os.path.exists("busy"):
        os.remove("busy")
        time.sleep(999)


def missing_file():
    folder, name = pathlib.Path.cwd(), "shard"
    str(folder)
    while not (folder / f"{name}.done").exists():
        time.sleep(0.2)


def missing_path():
    marker = pathlib.Path("ready.txt")
    while not marker.is_file():
        time.sleep(0.2)


def plain_loop():
    password = "./hunter2"
    while password:
        time.sleep(0.2)


def full_pipe():
    sink = subprocess.Popen(["sleep", "600"], stdin=subprocess.PIPE)
    sink.stdin.write(bytes(1 << 20))


def undrained_child():
    subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE).wait()


def unopened_fifo():
    os.mkfifo("fifo")
    os.open("fifo", os.O_RDONLY)


def grandchild():
    os.system("sleep 600; true")


def child_with_timeout():
    subprocess.run(["sleep", "600"], capture_output=True, timeout=500)


def process_join():
    child = multiprocessing.get_context("fork").Process(target=os.read, args=(os.pipe()[0], 1))
    child.start()
    child.join()


def silent_server():
    server = socket.create_server(("127.0.0.1", 0))
    urllib.request.urlopen(f"http://127.0.0.1:{server.getsockname()[1]}/", timeout=600)


def accepted_connection():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    kept = server.accept()
    select.select([client], [], [])
    return kept


def idle_loop():
    async def task():
        await asyncio.Event().wait()

    asyncio.run(task())


def task_that_blocks():
    async def task():
        near, far = socket.socketpair()
        select.select([near], [], [])
        return far

    asyncio.run(task())


async def consume(items):
    await items.get()


async def produce(items):
    await items.put(fail())


def gathered():
    async def main():
        await asyncio.gather(asyncio.sleep(600), consume(asyncio.Queue()))

    asyncio.run(main())


def awaited_with_a_timeout():
    async def main():
        await asyncio.wait_for(consume(asyncio.Queue()), 600)

    asyncio.run(main())


def task_died():
    async def main():
        producer = asyncio.create_task(produce(items := asyncio.Queue()))
        await consume(items)
        await producer

    asyncio.run(main())


def forgotten_task_died():
    async def main():
        asyncio.create_task(produce(items := asyncio.Queue()))  # noqa: RUF006
        await asyncio.sleep(0.01)
        gc.collect()
        await consume(items)

    asyncio.run(main())


def awaits_a_reply():
    async def fetch(address):
        reader, writer = await asyncio.open_connection(*address)
        await reader.read(1)
        writer.close()

    server = socket.create_server(("127.0.0.1", 0))
    asyncio.run(fetch(server.getsockname()))


def awaits_a_thread():
    async def offload():
        await asyncio.to_thread(os.read, os.pipe()[0], 1)

    asyncio.run(offload())


def serves_in_a_loop():
    async def serve():
        await (await asyncio.start_server(print, "127.0.0.1")).serve_forever()

    asyncio.run(serve())


def parked_beside_a_server():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever).start()
    time.sleep(600)


def fill(batches):
    batches.put(fail())


def thread_died():
    threading.Thread(target=fill, args=(batches := queue.Queue(),)).start()
    batches.get()


def future_failed():
    filling = concurrent.futures.ThreadPoolExecutor().submit(fill, batches := queue.Queue())
    batches.get()
    filling.result()


def bystander_died():
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    queue.Queue().get()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pool():
    forking.Pool(2).apply(time.sleep, (600,))


def process_pool():
    concurrent.futures.ProcessPoolExecutor(2, forking).submit(time.sleep, 600).result()


def starved_pool(workers=2, tasks=2, timeout=None):
    """Each task gives the pool another once all have started, and waits for that."""
    executor, started = concurrent.futures.ThreadPoolExecutor(workers), threading.Barrier(tasks)

    def task():
        started.wait()
        executor.submit(time.sleep, 600).result(timeout)

    concurrent.futures.wait([executor.submit(task) for _ in range(tasks)])


def pool_with_a_worker_to_spare():
    starved_pool(workers=3)


def starved_pool_with_a_timeout():
    starved_pool(workers=1, tasks=1, timeout=600)


def monitor():
    while True:
        time.sleep(0.1)


def thread_died_beside(other=monitor):
    threading.Thread(target=other, daemon=True).start()
    thread_died()


def thread_died_beside_its_twin():
    def fill_slowly():
        queue.Queue().put(time.sleep(600))

    thread_died_beside(fill_slowly)


def flag_never_set():
    state = {}

    def load():
        state["ready"] = fail()

    threading.Thread(target=load).start()
    while not state:
        time.sleep(0.1)


def flag_of_a_bystander():
    state = {}
    threading.Thread(target=fail).start()
    while not state:
        time.sleep(0.1)


def polls_a_deadlock():
    (thread := threading.Thread(target=reentrant_lock, daemon=True)).start()
    while thread.is_alive():
        time.sleep(0.1)


def pool_cannot_start():
    forking.Pool(2, initializer=lambda: time.sleep(0.1) or fail()).apply(int)


class UnpicklableError(Exception):
    def __init__(self, path, why):
        super().__init__(f"{path}: {why}")


def refuse():
    raise UnpicklableError("a.parquet", "corrupt")


def pool_cannot_collect():
    forking.Pool(1).apply(refuse)


def producer_raised():
    forking.Process(target=fill, args=(batches := forking.Queue(),)).start()
    batches.get()


def two_producers_raised():
    batches = forking.Queue()
    first = forking.Process(target=fill, args=(batches,), name="first producer")
    first.start()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    second = forking.Process(target=os.stat, args=("/nonexistent",))
    second.start()
    second.join()
    batches.get()


def producer_exited_after_another_raised():
    def probe():
        (child := forking.Process(target=fail)).start()
        child.join()

    probe()
    forking.Process(target=sys.exit, args=(1,)).start()
    forking.Queue().get()


def take_part(barrier):
    fail()
    barrier.wait()


def party_raised(target=take_part):
    forking.Process(target=target, args=(barrier := forking.Barrier(2),)).start()
    barrier.wait()


def helper_was_terminated():
    (helper := forking.Process(target=monitor)).start()
    helper.terminate()
    helper.join()
    forking.Event().wait()


def bystander_process_raised():
    party_raised(lambda _: fail())


def work_off(items):
    fail()
    items.get()
    items.task_done()


def consumer_raised():
    forking.Process(target=work_off, args=(items := forking.JoinableQueue(),)).start()
    items.put(1)
    items.join()


def managed_producer_raised():
    manager = forking.Manager()
    forking.Process(target=fill, args=(batches := manager.Queue(),)).start()
    batches.get()


def joins_before_it_drains():
    results = forking.Queue()
    (child := forking.Process(target=results.put, args=(bytes(10**6),))).start()
    child.join()


def stuck_handler():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(600)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    forking.Process(target=server.serve_forever).start()
    server.socket.close()
    urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/", timeout=600)


def producer_finished():
    (producer := forking.Process(target=int)).start()
    producer.join()
    forking.Queue().get()


def relay(source, sink):
    sink.put(source.get())


def both_wait_for_an_item(*others):
    ours, theirs = forking.Queue(), forking.Queue()
    forking.Process(target=relay, args=(theirs, ours)).start()
    for other in others:
        forking.Process(target=other).start()
    ours.get()


def one_worker_waits_and_one_sleeps():
    both_wait_for_an_item(monitor)


def fed_from_outside():
    """A process that is no descendant any more holds the queue's other end."""
    batches = forking.Queue()
    if os.fork() == 0:
        if os.fork() == 0:
            time.sleep(600)
        os._exit(0)
    os.wait()
    batches.get()


def output_held_open():
    subprocess.run("sleep 600 &", shell=True, capture_output=True, check=True)


def awaits_a_child():
    async def transcode():
        child = await asyncio.create_subprocess_exec("yes", stdout=subprocess.PIPE)
        await child.wait()

    asyncio.run(transcode())


def slow_upload(drains=True):
    listener = socket.create_server(("127.0.0.1", 0))

    def take_slowly():
        connection, _ = listener.accept()
        while drains and connection.recv(2000):
            time.sleep(0.1)
        time.sleep(600)

    forking.Process(target=take_slowly, daemon=True).start()
    connection = socket.create_connection(listener.getsockname())
    listener.close()
    connection.sendall(bytes(1_000_000))
    connection.shutdown(socket.SHUT_WR)
    pathlib.Path("sent").write_text("all of it")
    connection.recv(1)


def stalled_upload():
    slow_upload(drains=False)


def slow_download_in_a_thread(pause=0.1):
    listener, results = socket.create_server(("127.0.0.1", 0)), queue.Queue()

    def trickle():
        connection, _ = listener.accept()
        while connection.send(bytes(100)):
            time.sleep(pause)

    def fetch():
        results.put(connection.makefile("rb").read())

    forking.Process(target=trickle, daemon=True).start()
    connection = socket.create_connection(listener.getsockname())
    listener.close()
    threading.Thread(target=fetch).start()
    pathlib.Path("sent").write_text("the request")
    results.get()


def stalled_download_in_a_thread():
    slow_download_in_a_thread(pause=600)


def thread_died_beside_a_child():
    with subprocess.Popen(["sleep", "600"]):
        thread_died()


def task_died_beside_a_child():
    with subprocess.Popen(["sleep", "600"]):
        task_died()


def pool_lost_a_worker():
    forking.Pool(2).apply(die)


def pool_with_a_slow_input():
    next(forking.Pool(1).imap(print, iter(functools.partial(time.sleep, 600), 0)))


def hold_for_long(lock, taken):
    hold(lock, taken.set, 600)


def lock_of_a_spawned_child():
    spawning = multiprocessing.get_context("spawn")
    lock, taken = spawning.Lock(), spawning.Event()
    spawning.Process(target=hold_for_long, args=(lock, taken)).start()
    taken.wait()
    with lock:
        pass


def slow_producer():
    forking.Process(target=time.sleep, args=(600,)).start()
    forking.Queue().get()


def producer_died():
    forking.Process(target=die).start()
    forking.Queue().get()


def reaped_producer_died():
    producers = [forking.Process(target=die)]
    producers[0].start()
    producers[0].join()
    forking.Queue().get()


def hold(lock, ready, seconds):
    lock.acquire()
    ready()
    time.sleep(seconds)


def shared_lock(seconds=600):
    lock, taken = forking.Lock(), forking.Event()
    forking.Process(target=hold, args=(lock, taken.set, seconds)).start()
    taken.wait()
    with lock:
        pass


def shared_lock_orphaned():
    shared_lock(0)


def reentrant_lock(seconds=600):
    lock = threading.RLock()
    beside(lambda ready: hold(lock, ready, seconds))
    lock.acquire()


def reentrant_lock_orphaned():
    reentrant_lock(0)


def interrupted_under_a_lock():
    guard = threading.Lock()

    def handler(*_):
        with guard:
            pass

    signal.signal(signal.SIGUSR1, handler)
    with guard:
        signal.raise_signal(signal.SIGUSR1)


def database(journal="delete"):
    own = sqlite3.connect("trials.db", timeout=600)
    own.executescript(f"pragma journal_mode={journal}; create table trials (loss)")
    writes = "import sqlite3; d = sqlite3.connect('trials.db'); d.execute('begin immediate')"
    command = [sys.executable, "-uc", f"{writes}; print(); input()"]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    own.execute("insert into trials values (1)")


def database_with_a_log():
    database("wal")


def listening():
    socket.create_server(("127.0.0.1", 0)).accept()


def terminal():
    os.dup2(os.openpty()[1], 0)
    input()


def debugger():
    os.dup2(os.openpty()[1], 0)
    breakpoint()
    return


def hold_then_need_gil(ready):
    releasing.pthread_mutex_lock(first)
    ready()
    while True:
        releasing.usleep(1000)


def mutex_and_gil():
    beside(hold_then_need_gil)
    keeping.pthread_mutex_lock(first)


def other_order(ready):
    releasing.pthread_mutex_lock(second)
    ready()
    releasing.pthread_mutex_lock(first)


def two_mutexes():
    releasing.pthread_mutex_lock(first)
    beside(other_order)
    releasing.pthread_mutex_lock(second)


def owner_ended():
    owner = threading.Thread(target=releasing.pthread_mutex_lock, args=(first,))
    owner.start()
    owner.join()
    releasing.pthread_mutex_lock(first)


def other_python_order(ready, one, two):
    with two:
        ready()
        with one:
            pass


def python_locks():
    one, two = threading.Lock(), threading.Lock()
    with one:
        beside(other_python_order, one, two)
        with two:
            pass


def joins():
    thread = threading.Thread(target=queue.Queue().get, name="uploader")
    thread.start()
    thread.join()


def future():
    concurrent.futures.ThreadPoolExecutor().submit(os.read, os.pipe()[0], 1).result()


def spin_then_need_gil(ready):
    releasing.pthread_spin_lock(first)
    ready()
    while True:
        releasing.usleep(1000)


def spins():
    releasing.pthread_spin_init(first, 0)
    beside(spin_then_need_gil)
    keeping.pthread_spin_lock(first)


def computes():
    max(map(len, map(str, range(10**15))))


def fail():
    raise ValueError("label 1001 is out of range")


def in_finally():
    try:
        fail()
    finally:
        threading.Event().wait()


@contextlib.contextmanager
def uploading():
    try:
        yield
    finally:
        threading.Event().wait()


def in_exit():
    with uploading():
        fail()


def in_handler():
    try:
        fail()
    except ValueError:
        threading.Event().wait()


def after_handler():
    with contextlib.suppress(ValueError):
        fail()
    threading.Event().wait()


def uncaught():
    threading.Thread(target=threading.Event().wait, name="uploader").start()
    fail()


def uncaught_then_hook():
    atexit.register(time.sleep, 600)
    fail()


def frozen_write():
    with open(sys.argv[2], "w") as file:
        print(flush=True)
        input()
        file.write("x")


if __name__ == "__main__":
    globals()[sys.argv[1]]()

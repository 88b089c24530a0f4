"""The faults, as code of the user's own. No name here gives away a cause that is scored.

The lines that gpuwatch may name end in "# culprit".
"""

import asyncio
import ctypes
import mmap
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time


def back_off():
    time.sleep(3600)  # culprit


def update_cache():
    guard, taken = threading.Lock(), threading.Event()
    done = threading.Event()

    def refresh():
        with guard:
            taken.set()
            done.wait()  # culprit

    threading.Thread(target=refresh, daemon=True).start()
    taken.wait()
    try:
        guard.acquire()  # culprit
    finally:
        done.set()


def next_item():
    queue.Queue().get()  # culprit


def download():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as connection,
    ):
        connection.recv(1)  # culprit


def gather_results():
    async def collect():
        await asyncio.Event().wait()  # culprit

    # A server's own loop may be running beneath this call.
    outer, loop = asyncio._get_running_loop(), asyncio.SelectorEventLoop()
    asyncio._set_running_loop(None)
    try:
        loop.run_until_complete(collect())
    finally:
        asyncio._set_running_loop(outer)


def call_extension():
    """The test bed ends it by writing the lock's first bytes back into the file."""
    libc, path = ctypes.CDLL(None), f"{os.environ['BED']}/word"
    with open(path, "w+b") as file:
        file.truncate(8)
        shared = mmap.mmap(file.fileno(), 8)
    word = ctypes.byref(ctypes.c_int.from_buffer(shared))
    libc.pthread_spin_init(word, 1)
    shared[4:8] = shared[:4]
    libc.pthread_spin_lock(word)
    libc.pthread_spin_lock(word)  # culprit


def next_shard():
    shards = queue.Queue()

    def read_ahead():
        shards.put(int("row group 4"))  # culprit

    threading.Thread(target=read_ahead, daemon=True).start()
    shards.get()  # culprit


def _tokenize():
    os.kill(os.getpid(), signal.SIGKILL)


def preprocess():
    multiprocessing.current_process()._config["daemon"] = False  # or a worker may have no pool
    pool = multiprocessing.get_context("fork").Pool(1, signal.signal, (15, signal.SIG_DFL))
    try:
        pool.apply(_tokenize)  # culprit
    finally:
        pool.terminate()


def augment():
    def more_work(*_):
        if os.path.exists(f"{os.environ['BED']}/order"):
            time.sleep(0.15)  # culprit
            signal.setitimer(signal.ITIMER_REAL, 0.05)

    signal.signal(signal.SIGALRM, more_work)
    more_work()


def decode():
    ctypes.string_at(8)  # culprit


def validate():
    raise ArithmeticError("the batch is corrupt")  # culprit


def give_up():
    os._exit(3)

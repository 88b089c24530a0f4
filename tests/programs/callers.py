"""A main thread that only waits, while its helpers call a slow service and use almost no CPU.

    python callers.py NAME [STUCK]

With STUCK, the call of that number never returns. A heartbeat goes on in any case.
"""

import asyncio
import concurrent.futures
import multiprocessing
import os
import queue
import select
import socket
import subprocess
import sys
import threading
import time

CALLS, LATENCY = 3000, 0.1
STUCK = int(sys.argv[2]) if sys.argv[2:] else None
NUMBERS = range(CALLS if STUCK is None else STUCK + 3)
forking = multiprocessing.get_context("fork")
silent, _ = os.pipe()


def call(number):
    select.select([silent], [], [], 600 if number == STUCK else LATENCY)


async def call_later(number):
    loop = asyncio.get_running_loop()
    answer = loop.create_future()
    # The first calls come back at once, so that the unfinished ones are far down the list.
    delay = 600 if number == STUCK else LATENCY if number > 1500 else 0
    loop.call_later(delay, answer.set_result, None)
    await answer


def call_all():
    for number in NUMBERS:
        call(number)


def heartbeat():
    beats, count = queue.Queue(), 0
    while True:
        beats.put(count := count + 1)
        call(beats.get() * -1)
        beats.task_done()


def thread_pool():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for number in NUMBERS:
            pool.submit(call, number)


def process_pool():
    with forking.Pool(2) as pool:
        pool.map(call, NUMBERS)


def joined_thread(kind=threading.Thread):
    (helper := kind(target=call_all)).start()
    helper.join()


def joined_process():
    joined_thread(forking.Process)


def work_off(items):
    while True:
        call(items.get())
        items.task_done()


def work_queue(kind=threading.Thread, make=queue.Queue):
    items = make()
    for _ in range(2):
        kind(target=work_off, args=(items,)).start()
    for number in NUMBERS:
        items.put(number)
    items.join()


def process_queue():
    work_queue(forking.Process, forking.JoinableQueue)


def task_queue():
    async def work(items):
        while True:
            await call_later(await items.get())
            items.task_done()

    async def main():
        items = asyncio.Queue()
        for number in NUMBERS:
            items.put_nowait(number)
        workers = [asyncio.create_task(work(items)) for _ in range(2)]
        await items.join()
        return workers

    asyncio.run(main())


def gathered():
    async def limited(number, limit):
        async with limit:
            await call_later(number)

    async def main():
        limit = asyncio.Semaphore(2)
        await asyncio.gather(*(limited(number, limit) for number in NUMBERS))

    asyncio.run(main())


def loop_in_a_thread():
    async def main():
        for number in NUMBERS:
            await call_later(number)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever).start()
    asyncio.run_coroutine_threadsafe(main(), loop).result()


def dripping():
    """A connection on which a kilobyte arrives at a time. With STUCK, only pings do."""
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    theirs, _ = server.accept()

    def send():
        while True:
            theirs.sendall(bytes(1000 if STUCK is None else 1))
            time.sleep(LATENCY)

    forking.Process(target=send).start()
    return client


def download_with_a_timeout():
    (connection := dripping()).settimeout(3)
    connection.makefile("rb").read()


def download_in_a_child():
    subprocess.run(["wc", "-c"], stdin=dripping(), check=True)


async def download(connection):
    reader, _writer = await asyncio.open_connection(sock=connection)
    await reader.read()


def download_in_a_task():
    asyncio.run(download(dripping()))


def stuck_beside_a_reporting_task():
    async def report(connection):
        reader, _writer = await asyncio.open_connection(sock=connection)
        while await reader.read(10**6):
            await asyncio.sleep(LATENCY)

    async def main(connection):
        await asyncio.gather(report(connection), wait_for_ever())

    async def wait_for_ever():
        await asyncio.Event().wait()

    asyncio.run(main(dripping()))


def download_in_another_loop():
    loop, connection = asyncio.new_event_loop(), dripping()
    threading.Thread(target=loop.run_forever).start()
    asyncio.run_coroutine_threadsafe(download(connection), loop).result()


def joined_poller():
    def poll():
        for _attempt in range(10**6):
            time.sleep(LATENCY)

    (helper := threading.Thread(target=poll)).start()
    helper.join()


if __name__ == "__main__":
    if STUCK is not None:
        threading.Thread(target=heartbeat).start()
    globals()[sys.argv[1]]()

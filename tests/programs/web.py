"""Real web servers and a real notebook, each with one piece of work in hand: `python web.py NAME`.

Once its handler or cell has begun, each writes the pid that holds the GPU to the file pid-NAME.
"""

import asyncio
import http.client
import mmap
import os
import queue
import socket
import sys
import threading

listener = socket.create_server(("127.0.0.1", 0))


def open_gpu():
    """Inside a pid namespace, a pid from NVML counts only if the process has a driver loaded."""
    with open(f"libcuda.so.{os.getpid()}", "w+b") as driver:
        driver.truncate(4096)
        return mmap.mmap(driver.fileno(), 0)


def begin():
    with open(f"pid-{sys.argv[1]}", "w") as file:
        file.write(str(os.getpid()))


def ask(path):
    """Starts a client, in a process of its own, that asks again whenever it gets an answer."""
    if os.fork() == 0:
        while True:
            connection = http.client.HTTPConnection(*listener.getsockname())
            connection.request("GET", path)
            connection.getresponse().read()


async def await_result():
    begin()
    await asyncio.Queue().get()  # culprit


def get_result():
    begin()
    queue.Queue().get()  # culprit


async def await_dead_batcher():
    results = asyncio.Queue()

    async def batcher():
        results.put_nowait(int("row group 4"))

    task = asyncio.create_task(batcher())
    begin()
    await results.get()  # culprit
    return task


async def long_poll():
    begin()
    await asyncio.sleep(0.5)


def with_fastapi(_):
    import fastapi
    import uvicorn

    async def events():
        yield "data: hello\n\n"
        await await_result()

    async def in_background(later: fastapi.BackgroundTasks):
        if not os.path.exists(f"pid-{sys.argv[1]}"):
            later.add_task(get_result)
        await asyncio.sleep(0.5)

    app = fastapi.FastAPI()
    for handler in (await_result, get_result, await_dead_batcher, long_poll, in_background):
        app.get(f"/{handler.__name__}")(handler)
    app.get("/stream")(lambda: fastapi.responses.StreamingResponse(events()))
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def with_aiohttp(path):
    from aiohttp import web

    async def answer(request):
        if path == "stream":
            response = web.StreamResponse()
            await response.prepare(request)
        await await_result()

    app = web.Application()
    app.router.add_get(f"/{path}", answer)
    web.run_app(app, sock=listener, print=None)


def with_flask(_):
    import flask
    from werkzeug.serving import make_server

    def events():
        yield "data: hello\n\n"
        get_result()

    app = flask.Flask("web")
    app.get("/get_result")(get_result)
    app.get("/stream")(lambda: flask.Response(events()))
    make_server("127.0.0.1", 0, app, threaded=True, fd=listener.fileno()).serve_forever()


CELLS = {
    "await_result": "await web.await_result()",
    "background": "task = asyncio.ensure_future(web.await_result())",
    "serves": "server = await asyncio.start_server(print, sock=web.listener)\n"
    "web.begin()\n"
    "await server.serve_forever()",
}


def with_jupyter(cell):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=f"kernel-{cell}")
    manager.start_kernel(env=os.environ | {"PYTHONPATH": os.path.dirname(__file__)})
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)
    client.execute(f"import asyncio, sys, web\nsys.argv[1] = {sys.argv[1]!r}\ngpu = web.open_gpu()")
    client.execute(CELLS[cell])
    threading.Event().wait()


if __name__ == "__main__":
    framework, _, work = sys.argv[1].partition("-")
    if framework != "jupyter":
        ask(f"/{work}")
        gpu = open_gpu()
    globals()[f"with_{framework}"](work)

"""A request or a cell that hangs while its server's event loop goes on waiting for more."""

import sys

from support.driver import GIB
from support.processes import PROGRAMS, culprit_line, wait_for

WEB = PROGRAMS / "web.py"
# Each program, the function whose line is at fault, and words that the verdict must hold.
HUNG = {
    "fastapi-await_result": ("await_result", "awaits Queue.get in task await_result"),
    "fastapi-get_result": ("get_result", "waits in Queue.get"),
    "fastapi-await_dead_batcher": ("await_dead_batcher", "ValueError"),
    "aiohttp-await_result": ("await_result", "awaits Queue.get in task answer"),
    "flask-get_result": ("get_result", "waits in Queue.get"),
    "jupyter-await_result": ("await_result", "awaits Queue.get in task await_result"),
}
HEALTHY = (
    *("fastapi-stream", "fastapi-long_poll", "fastapi-in_background", "aiohttp-stream"),
    *("flask-stream", "jupyter-background", "jupyter-serves"),
)


def test_a_hung_handler_is_named_and_streams_and_polls_are_left_alone(box, driver, sees_other_jobs):
    names = [*HUNG, *HEALTHY]
    for name in names:
        box.start([sys.executable, WEB, name])
    pids = {name: int(wait_for(lambda n=name: box.marked(f"pid-{n}"), name, 120)) for name in names}
    driver.set(count=len(names))
    for gpu, pid in enumerate(pids.values()):
        driver.set(gpu, processes={pid: GIB})
    daemon = box.daemon("--no-stress")

    def alarms():
        return {incident["culprits"][0]["pid"]: incident for incident in daemon.alarms()}

    wait_for(lambda: alarms().keys() >= {pids[name] for name in HUNG}, "every alarm", pause=0.3)
    found = alarms()
    for name, (function, words) in HUNG.items():
        incident = found.pop(pids[name])
        assert incident["culprits"][0]["frame"]["line"] == culprit_line(function, WEB), name
        assert words in f"{incident['summary']} {incident['advice']}", name
    assert not found
    assert len(daemon.report()["jobs"]) == len(names)

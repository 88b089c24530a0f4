"""Opens the UI."""

import contextlib
import gc
import os
import sys

from gpuwatch import config
from gpuwatch.config import Config
from gpuwatch.model.errors import UserError
from gpuwatch.service.client import fetch
from gpuwatch.tui.backend.feed import DaemonFeed, Feed
from gpuwatch.tui.backend.threads import in_background

_FIRST_ANSWER = 0.3  # seconds that the UI waits at start-up to learn whether a daemon runs


def run_ui(settings: Config) -> int:
    with contextlib.closing(_open_feed(settings)) as feed:
        return show(feed)


def show(feed: Feed, greeting: str = "") -> int:
    # Textual reads these variables when it is imported. With its defaults, the response to a key
    # would take up to 130 ms longer.
    os.environ.setdefault("ESCDELAY", "10")
    os.environ.setdefault("TEXTUAL_FPS", "240")
    # This slow import comes late, so that the feed takes its first reading in the meantime.
    from gpuwatch.tui.shell import GpuwatchApp

    app = GpuwatchApp(feed, greeting)
    # A full garbage collection delays the response to a key. So exempt the objects that the imports
    # made, and collect less often.
    gc.freeze()
    gc.set_threshold(5000, 10, 50)
    sys.setswitchinterval(0.001)  # the UI gets the GIL back sooner from a thread that is at work
    with contextlib.closing(app.bench):
        app.run()
    return 3 if app.return_code else 0


def _open_feed(settings: Config) -> Feed:
    state = config.state_directory()
    try:
        absent = in_background(lambda: fetch(config.socket_paths())).result(_FIRST_ANSWER) is None
    except (TimeoutError, UserError):
        absent = False  # a daemon is there but slow or broken, and the UI will say so
    if not absent:
        return DaemonFeed(settings, state)
    from gpuwatch.sensors.gpus.nvidia import NvidiaSensor

    nvidia = NvidiaSensor(settings.for_machine)
    nvidia.ask()  # the driver is read while the engine is imported
    from gpuwatch.tui.backend.local import JoiningFeed

    return JoiningFeed(settings, state, history=True, nvidia=nvidia)

"""gpuwatch's side of a supervisor process."""

import contextlib
import os
import queue
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpuwatch.capture import protocol
from gpuwatch.model.errors import UserError
from gpuwatch.model.jobs import Death
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.system.helpers import SUPERVISOR, helper_command

_ANSWER_DEADLINE = 60.0


class Supervision:
    """Starts a supervisor process, sends it requests and receives its reports.

    The callbacks run on this object's reader thread. `popen` is passed to subprocess.Popen, to set
    the supervisor's descriptors.
    """

    def __init__(
        self,
        on_death: Callable[[Death], None],
        on_stop: Callable[[int], None] = lambda _: None,
        on_exit: Callable[[], None] = lambda: None,
        **popen: Any,
    ) -> None:
        self._on_death, self._on_stop, self._on_exit = on_death, on_stop, on_exit
        ours, theirs = socket.socketpair()
        theirs.set_inheritable(popen.get("close_fds") is False)
        if popen.get("close_fds") is not False:
            popen["pass_fds"] = [theirs.fileno()]
        command = [*helper_command(SUPERVISOR), str(theirs.fileno())]
        self.process = subprocess.Popen(command, **popen)
        theirs.close()
        self._channel = protocol.Channel(ours)
        self._replies: queue.SimpleQueue[protocol.Message | None] = queue.SimpleQueue()
        self._asking, self._serial = threading.Lock(), 0
        self.traced = True
        self.exit_code: int | None = None
        self.finished = threading.Event()  # the command has ended, or the supervisor has
        self._reader = threading.Thread(target=self._read, name="supervision", daemon=True)
        self._reader.start()

    @property
    def tracing(self) -> bool:
        """Whether the supervisor is still tracing, and so may report more deaths."""
        return self.traced and self._reader.is_alive()

    def launch(
        self, command: Sequence[str], environment: Mapping[bytes, bytes], **options: Any
    ) -> protocol.Started:
        launch = protocol.Launch([*map(os.fsencode, command)], dict(environment), **options)
        self._channel.send(launch)
        if not isinstance(started := self._replies.get(), protocol.Started):
            raise UserError("the supervisor process ended before it could start the command")
        self.traced = launch.trace and started.untraced is None
        return started

    def attach(self, pid: int) -> None:
        self._channel.send(protocol.Attach(pid))

    def forward(self, number: int) -> None:
        self._channel.send(protocol.Forward(number))

    def condemn(self, pid: int) -> None:
        self._channel.send(protocol.Condemn(pid))

    def end(self) -> None:
        self._channel.send(protocol.End())

    def stacks(self, pids: Sequence[int]) -> list[ProcessStack]:
        """The stacks of traced processes. On return, every death so far has gone to `on_death`."""
        with self._asking, contextlib.suppress(queue.Empty):
            self._serial += 1
            asked = self._channel.send(protocol.Ask(list(pids), self._serial))
            # A late answer to an earlier request, which timed out, may arrive first.
            while asked and (reply := self._replies.get(timeout=_ANSWER_DEADLINE)) is not None:
                if isinstance(reply, protocol.Answer) and reply.serial == self._serial:
                    return reply.stacks
        return []

    def close(self) -> None:
        """Ends the supervisor.

        A user's job runs on untraced, and one of gpuwatch's own is killed.
        """
        self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._channel.socket.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def _read(self) -> None:
        unfinished: dict[int, Death] = {}
        while (message := self._channel.receive()) is not None:
            match message:
                case protocol.Died(death):
                    if unfinished.pop(death.pid, None) is None and death.capturing:
                        unfinished[death.pid] = death
                    self._on_death(death)
                case protocol.Stopped(number):
                    self._on_stop(number)
                case protocol.Exited(code):
                    self.exit_code = code
                    self.finished.set()
                    self._on_exit()
                case _:
                    self._replies.put(message)
        for death in unfinished.values():  # the supervisor ended before it had sent their stacks
            self._on_death(replace(death, capturing=False))
        self._replies.put(None)
        self.finished.set()
        self._on_exit()

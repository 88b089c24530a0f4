"""Messages between gpuwatch and its supervisor process."""

import socket
import struct
import threading

import msgspec

from gpuwatch.model.jobs import Death
from gpuwatch.model.stacks import ProcessStack


class Launch(msgspec.Struct, tag=True):
    command: list[bytes]
    environment: dict[bytes, bytes]
    trace: bool = True
    owned: bool = False  # the processes are gpuwatch's own, and must not outlive gpuwatch
    unprivileged: bool = False  # the command gets none of gpuwatch's capabilities
    scratch: str | None = None  # a directory to remove at the end
    stderr_copy: int | None = None  # a descriptor of the file where the relay keeps stderr's tail


class Attach(msgspec.Struct, tag=True):
    pid: int


class Forward(msgspec.Struct, tag=True):
    """Pass a signal on to the command, unless it was sent to the whole process group."""

    signal: int


class Condemn(msgspec.Struct, tag=True):
    """This process and its descendants are about to be killed on purpose: ignore their deaths."""

    pid: int


class End(msgspec.Struct, tag=True):
    """Kill everything that the command started."""


class Ask(msgspec.Struct, tag=True):
    """Asks for the stacks of these traced processes.

    The `Answer` is sent after every death that has been recorded so far.
    """

    pids: list[int]
    serial: int


class Started(msgspec.Struct, tag=True):
    pid: int | None
    error: int | None = None  # the errno of exec
    untraced: str | None = None  # why ptrace was refused


class Died(msgspec.Struct, tag=True):
    death: Death


class Stopped(msgspec.Struct, tag=True):
    signal: int


class Exited(msgspec.Struct, tag=True):
    code: int


class Answer(msgspec.Struct, tag=True):
    stacks: list[ProcessStack]
    serial: int  # the serial of the `Ask` that this answers


Message = (
    Launch | Attach | Forward | Condemn | End | Ask | Started | Died | Stopped | Exited | Answer
)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lock = threading.RLock()  # re-entrant, because signal handlers send messages too
        self._decoder = msgspec.msgpack.Decoder(Message)

    def send(self, message: Message) -> bool:
        data = msgspec.msgpack.encode(message)
        try:
            with self._lock:
                self.socket.sendall(struct.pack("<I", len(data)) + data)
        except OSError:
            return False
        return True

    def receive(self) -> Message | None:
        """Waits for the next message. None once the other side is gone."""
        try:
            (size,) = struct.unpack("<I", self._exactly(4))
            message: Message = self._decoder.decode(self._exactly(size))
        except (OSError, EOFError):
            return None
        return message

    def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self.socket.recv(size - len(data))):
                raise EOFError
            data += piece
        return bytes(data)

"""A server that no client can stall or swamp.

Each client has a limit on its requests and connections, and each connection is served by a thread
of its own, under deadlines.
"""

import contextlib
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable

RATE, BURST = 50, 100  # requests a second, for each client
AT_ONCE, AT_ONCE_IN_ALL = 16, 128  # open connections, for each client and for all together
READ_DEADLINE, WRITE_DEADLINE = 2.0, 10.0
log = logging.getLogger(__name__)


class BadRequestError(Exception):
    pass


def read_until(connection: socket.socket, end: bytes, limit: int) -> bytes:
    """Reads a request of at most `limit` bytes, and returns what comes before `end`.

    The deadline is for the whole request, so that a client can't keep the connection open by
    sending a byte a second.
    """
    data, deadline = b"", time.monotonic() + READ_DEADLINE
    while end not in data:
        if len(data) >= limit:
            raise BadRequestError(f"a request may not be over {limit} bytes")
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        try:
            more = connection.recv(limit - len(data))
        except TimeoutError:
            raise BadRequestError(f"a request must arrive in {READ_DEADLINE:.0f} s") from None
        if not more:
            raise BadRequestError("the request was cut short")
        data += more
    return data.partition(end)[0]


class Listener:
    """Accepts connections, and serves each on a thread of its own, within the limits.

    `client_of` names the client whose limits a connection counts against, and `answer` makes the
    reply. A client that is over a limit is sent `refusal`.
    """

    def __init__(
        self,
        listening: socket.socket,
        client_of: Callable[[socket.socket], Hashable],
        answer: Callable[[socket.socket], bytes],
        refusal: bytes,
    ) -> None:
        self._socket, self._client_of = listening, client_of
        self._answer, self._refusal = answer, refusal
        self._lock = threading.Lock()
        self._connections: Counter[Hashable] = Counter()
        self._free_at: dict[Hashable, float] = {}  # when each client's allowance will be full again
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes accept
        self._socket.close()

    def _charge(self, client: Hashable, requests: float) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = {k: at for k, at in self._free_at.items() if at > now}
            self._free_at[client] = self._free_at.get(client, now) + requests / RATE

    def _admit(self, client: Hashable) -> bool:
        with self._lock:
            if (
                self._free_at.get(client, 0.0) - time.monotonic() > BURST / RATE
                or self._connections[client] >= AT_ONCE
                or self._connections.total() >= AT_ONCE_IN_ALL
            ):
                return False
            self._connections[client] += 1
        self._charge(client, 1)
        return True

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(0.1)  # out of descriptors, or closed
                continue
            with contextlib.suppress(OSError):
                if self._admit(client := self._client_of(connection)):
                    self._hand_over(connection, client)
                    continue
                connection.send(self._refusal, socket.MSG_DONTWAIT)
            connection.close()
            time.sleep(0.001)  # so that a flood of connections can't keep the GIL from the engine

    def _hand_over(self, connection: socket.socket, client: Hashable) -> None:
        try:
            threading.Thread(target=self._serve, args=(connection, client), daemon=True).start()
        except RuntimeError:  # out of threads
            self._release(connection, client)

    def _serve(self, connection: socket.socket, client: Hashable) -> None:
        try:
            began = time.thread_time()
            reply = self._answer(connection)
            # A request also costs its CPU time, so that one client gets a tenth of a core at most.
            self._charge(client, 10 * RATE * (time.thread_time() - began))
            connection.settimeout(WRITE_DEADLINE)
            connection.sendall(reply)
        except OSError:
            pass  # the client has gone, or does not read
        except Exception:
            log.exception("a request failed")
        finally:
            self._release(connection, client)

    def _release(self, connection: socket.socket, client: Hashable) -> None:
        connection.close()
        with self._lock:
            self._connections -= Counter([client])

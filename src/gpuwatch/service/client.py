"""Sends requests to a daemon over its Unix socket."""

import contextlib
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpuwatch.model.errors import UnknownIncidentError, UserError
from gpuwatch.model.report import Report
from gpuwatch.service.protocol import Reply, Request

T = TypeVar("T")
_TIMEOUT = 10.0
_PAUSE = 0.1


def fetch(paths: Iterable[Path]) -> Report | None:
    return ask(paths, Request("report"), Report)


def ask(paths: Iterable[Path], request: Request, kind: type[T]) -> T | None:
    """Sends the request to the first daemon found at `paths`, and returns the result.

    Returns None if there is no daemon. Raises UserError if there is one and it refuses or does not
    answer.
    """
    for path in paths:
        deadline = time.monotonic() + _TIMEOUT
        while (reply := _exchange(path, request, kind)) is not None:
            if reply.error is None:
                result: T | None = reply.result
                return result
            if not reply.busy or time.monotonic() > deadline:
                raise (UnknownIncidentError if reply.unknown else UserError)(reply.error)
            time.sleep(_PAUSE)
    return None


def _exchange(path: Path, request: Request, kind: Any) -> Reply[Any] | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        try:
            connection.connect(str(path))
        except BlockingIOError:
            return Reply(error=f"the daemon at {path} takes no more connections", busy=True)
        except OSError:
            return None
        try:
            # A daemon that refuses the connection closes it early, but its reply can still be read.
            with contextlib.suppress(BrokenPipeError):
                connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as reply:
                return msgspec.json.decode(reply.readline(), type=Reply[kind])
        except (OSError, msgspec.DecodeError) as error:
            raise UserError(f"the daemon at {path} gave no answer: {error}") from None

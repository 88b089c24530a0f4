"""Serves the metrics over HTTP, under the same limits as the socket."""

import socket
from collections.abc import Callable
from http import HTTPStatus

from gpuwatch.config import split_address
from gpuwatch.model.errors import UserError
from gpuwatch.model.progress import Measures
from gpuwatch.service import limits, metrics

_MAX_REQUEST = 8192  # bytes


def export(address: str, measures: Callable[[], Measures]) -> limits.Listener:
    """Opens the metrics port at once. Requests are answered once the Listener is started."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (while")[0]
        raise UserError(f"can't serve metrics on {address}: {reason}") from None

    def answer(connection: socket.socket) -> bytes:
        try:
            words = limits.read_until(connection, b"\r\n\r\n", _MAX_REQUEST).split(None, 2)
            if len(words) < 3 or words[0] != b"GET":
                return _response(HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n")
            if words[1].partition(b"?")[0] not in (b"/metrics", b"/"):
                return _response(HTTPStatus.NOT_FOUND, b"metrics are at /metrics\n")
            return _response(HTTPStatus.OK, metrics.render(measures()))
        except limits.BadRequestError as error:
            return _response(HTTPStatus.BAD_REQUEST, f"{error}\n".encode())
        except UserError as error:
            return _response(HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n".encode())

    refusal = _response(HTTPStatus.TOO_MANY_REQUESTS, b"too many requests\n")
    return limits.Listener(listening, lambda c: c.getpeername()[0], answer, refusal)


def _response(status: HTTPStatus, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body

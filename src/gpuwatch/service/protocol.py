"""The socket's messages: one JSON line each way. They are internal."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from gpuwatch.model.incidents import Selection

T = TypeVar("T")
MAX_REQUEST = 1024  # bytes
MAX_LISTED = 20_000
Action = Literal[
    "report", "measures", "history", "snapshot", "incidents", "incident", "acknowledge"
]


class Request(Struct, omit_defaults=True):
    """A client's request.

    No request makes the daemon run, read or signal anything of the client's choice.
    """

    ask: Action
    id: Annotated[str, Meta(max_length=64)] = ""
    limit: Annotated[int, Meta(ge=0, le=MAX_LISTED)] = 0
    selection: Selection = Selection()


class Reply(Struct, Generic[T], omit_defaults=True):
    result: T | None = None
    error: str | None = None
    unknown: bool = False  # the error is that the incident does not exist, or is hidden
    busy: bool = False  # the error is a limit, so asking again soon may work

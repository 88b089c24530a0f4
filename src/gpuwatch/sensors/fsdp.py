"""Works out which module an FSDP collective was made for.

The Flight Recorder does not say: it holds only the stack frames of the call.
"""

import contextlib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.model.collectives import Collective
from gpuwatch.model.stacks import Frame, is_stdlib
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.instances import as_text, attributes
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.sensors.target import Target
from gpuwatch.system.memory import UnreadableError

_FSDP = "/distributed/fsdp/"
_CALLED = re.compile(r"\bself\.([\w.\[\]]+)\(")
_LAST = 32  # how many of a rank's latest collectives get their module's name
Modules = dict[tuple[str, int], str]  # by an entry's backend and id


def named(entries: tuple[Collective, ...], modules: Modules) -> tuple[Collective, ...]:
    if not modules:
        return entries
    return tuple(
        replace(entry, module=name) if (name := modules.get((entry.backend, entry.id))) else entry
        for entry in entries
    )


def modules_of(target: Target, entries: Sequence[Collective], frames: Sequence[PyFrame]) -> Modules:
    """The module's name for the latest FSDP entries, and for the earliest unfinished ones.

    `frames` is the current stack of the thread that makes the calls.
    """
    unfinished = [entry for entry in entries if not entry.done][:_LAST]
    sharded = [
        entry
        for entry in (*unfinished, *entries[-_LAST:])
        if any(_FSDP in (frame.file or "") for frame in entry.frames[:8])
    ]
    callers = {(entry.backend, entry.id): _caller(entry.frames) for entry in sharded}
    names = {caller: _called_at(target.pid, caller) for caller in set(callers.values()) if caller}
    found = {key: name for key, caller in callers.items() if caller and (name := names[caller])}
    with contextlib.suppress(UnreadableError):
        if sharded and sharded[-1] is entries[-1] and (name := _in_progress(target, frames)):
            found[entries[-1].backend, entries[-1].id] = name
    return found


def _caller(frames: Sequence[Frame]) -> Frame | None:
    outside = (f for f in frames if "/torch/" not in (f.file or "") and not is_stdlib(f.file or ""))
    return next(outside, None)


def _called_at(pid: int, frame: Frame) -> str | None:
    """The name of the module that a source line calls, if it calls exactly one.

    With NCCL the thread has long since returned from the call, so only the line's text can tell.
    """
    called = _CALLED.findall(source.line_at(pid, frame))
    return called[0] if len(called) == 1 else None


def _in_progress(target: Target, frames: Sequence[PyFrame]) -> str | None:
    for frame in frames:
        if target.python and _FSDP in frame.code.file:
            objects = target.python.objects
            own = attributes(objects, target.python.local(frame, "self"))
            if name := as_text(objects, own.get("_module_fqn", 0)):
                return name[:120]
    return None

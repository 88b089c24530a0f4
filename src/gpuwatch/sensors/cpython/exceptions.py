"""The exception that a thread is handling, or that has ended the program."""

import errno
import os

from msgspec.structs import replace

from gpuwatch.model.obstacles import Thrown
from gpuwatch.model.stacks import Frame, is_stdlib, user_frame
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.instances import as_text, is_exception, type_name
from gpuwatch.sensors.cpython.interpreter import MAX_FRAMES, Interpreter, PyThread
from gpuwatch.system.memory import UnreadableError

_NO_ERRORS = ("SystemExit", "GeneratorExit", "StopIteration", "StopAsyncIteration")
_OS_ERRORS = {str(number): os.strerror(number) for number in errno.errorcode}
_CLEANERS = ("__exit__", "__aexit__")


def uncaught(python: Interpreter) -> Thrown | None:
    """The uncaught exception that Python last printed, from `sys.last_value`.

    Call this only while the process exits, as pytest keeps its failures in the same place.
    """
    error = python.module_global("sys", "last_value")
    if not is_exception(python.objects, error):
        return None
    return replace(described(python, error)[0], uncaught=True)


def described(python: Interpreter, error: int) -> tuple[Thrown, list[Frame]]:
    """An exception, and its traceback."""
    frames = _traceback(python, error)
    return Thrown(_name(python, error), _message(python, error), user_frame(frames)), frames


def handled(python: Interpreter, thread: PyThread) -> Thrown | None:
    """The innermost exception that the thread is handling, or None.

    Exceptions that are not errors, such as StopIteration, are passed over. So are those whose
    traceback lies wholly in the standard library.
    """
    memory, at = python.objects.memory, python.objects.layout
    item = memory.word(thread.state + at["thread_handling"])
    errors: list[int] = []
    while item and len(errors) < 32:  # each running generator has an item of its own
        errors.append(memory.word(item + at["handled"]))
        item = memory.word(item + at["handled_before"])
    for error in errors:
        for _ in range(4):  # follow `__context__`, the exception during which this one was raised
            if not is_exception(python.objects, error):
                break
            frames = _traceback(python, error)
            if _name(python, error) not in _NO_ERRORS and not all(map(_is_internal, frames)):
                cleaning = _is_cleaning_up(python, thread, frames[-1])
                name, message = _name(python, error), _message(python, error)
                return Thrown(name, message, user_frame(frames), in_cleanup=cleaning)
            error = memory.word(error + at["error_context"])
    return None


def _is_internal(frame: Frame) -> bool:
    return is_stdlib(frame.file or "")


def _is_cleaning_up(python: Interpreter, thread: PyThread, reached: Frame) -> bool:
    """Whether the thread is in an `__exit__` or a `finally` block on the exception's way out.

    `reached` is the outermost frame of the traceback, which is as far as the exception has got.
    """
    for each in thread.frames:
        if each.frame.function in _CLEANERS:
            return True
        if (each.frame.file, each.frame.function) == (reached.file, reached.function):
            return any(text.startswith("finally") for text in source.statements(python, each))
    return False


def _name(python: Interpreter, error: int) -> str:
    return type_name(python.objects, error)


def _message(python: Interpreter, error: int) -> str:
    """The first line of the exception's message, from its arguments, as `__str__` can't be run."""
    objects = python.objects
    try:
        arguments = objects.items(objects.memory.word(error + objects.layout["error_args"]))
        texts = [as_text(objects, argument) for argument in arguments[:3]]
    except UnreadableError:
        return ""
    match texts:
        case [str(number), str(text)] if _OS_ERRORS.get(number) == text:
            return f"[Errno {number}] {text}"
    return ", ".join(filter(None, texts)).strip().partition("\n")[0][:300]


def _traceback(python: Interpreter, error: int) -> list[Frame]:
    """The frames of the exception's traceback, innermost first."""
    objects = python.objects
    memory, at = objects.memory, objects.layout
    frames: list[Frame] = []
    entry = memory.word(error + at["error_traceback"])
    while entry and len(frames) < MAX_FRAMES and type_name(objects, entry) == "traceback":
        frame = memory.word(entry + at["traceback_frame"])
        data = memory.word(frame + at["frame_data"]) if "frame_data" in at else frame
        code = objects.code(memory.word(data + at["frame_code"]) & ~3)
        frames.append(objects.frame(code, memory.word(entry + at["traceback_position"]) & 0xFFFFFF))
        entry = memory.word(entry + at["traceback_next"])
    return frames[::-1]

"""Finds the file or the variable that a sleeping loop polls for.

The kernel shows only the sleep, so the loop's source code is read.
"""

import ast
import os
import re
import time
from collections.abc import Iterator

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.files import lock_holder
from gpuwatch.sensors.blocking.scope import Scope
from gpuwatch.sensors.blocking.sleeps import is_asleep
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.instances import attributes
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.system import descriptors, procfs, userfiles

_TESTS = ("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "access", "stat")
_ATTEMPTS = ("open", "mkdir", "makedirs", "touch", "load")
_LOCK = re.compile(r"(?<![bcf])lock|flock|\.lck", re.I)  # not "block" or "clock"
_LOCK_PATH = re.compile(r"_?lock_?(file|path|dir)\w*")
_LOOP = re.compile(r"(while|for)\b")
_IDLES = re.compile(r"(\w+\.)*(sleep|print|debug|info)\(")
_SETS = r"\b({})\b(\[.*\])?( *\+?=[^=]|\.(append|add|set|put|update)\()"
_FRAMES = 4  # frames to search for the loop, as it may sleep in a helper function


def wait_in_polling_loop(thread: Thread, call: procfs.Syscall) -> Step | None:
    if (python := thread.process.interpreter) is None or not is_asleep(call):
        return None
    for frame in thread.py_frames[:_FRAMES]:
        loops = (text for text in source.statements(python, frame) if _LOOP.match(text))
        loop = next(loops, "")
        if step := _of_loop(thread, python, frame, loop) or _of_lock_object(thread, python, frame):
            return step
        if loop and "/filelock/" not in frame.code.file:
            break
    return None


def setters_awaited(thread: Thread) -> re.Pattern[str] | None:
    """If the thread only sleeps until some variables change, a pattern for code that sets them."""
    if (python := thread.process.interpreter) is None or not thread.py_frames:
        return None
    loops = (text for text in source.statements(python, thread.py_frames[0]) if _LOOP.match(text))
    match source.parsed(next(loops, "")):
        case ast.Module(body=[ast.While(test=test, body=body)]) if all(map(_only_idles, body)):
            names = {getattr(node, "attr", getattr(node, "id", "self")) for node in ast.walk(test)}
            if words := "|".join(sorted(names - {"self"})):
                return re.compile(_SETS.format(words))
    return None


def _only_idles(statement: ast.stmt) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call and _IDLES.match(ast.unparse(statement)) is not None


def _of_loop(thread: Thread, python: Interpreter, frame: PyFrame, loop: str) -> Step | None:
    tree = source.parsed(loop)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    try:
        until_gone = _awaiting_removal(tree)
    except RecursionError:
        return None
    scope = Scope(thread, python, frame)
    for call in calls:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if name in ("flock", "lockf") and (step := _locked_descriptor(thread)):
            return step
        if name not in (*_TESTS, *_ATTEMPTS):
            continue
        for subject in (getattr(call.func, "value", None), *call.args[:1]):
            if subject is not None and (path := scope.text(subject)):
                is_lock = _LOCK.search(f"{os.path.basename(path)} {ast.unparse(subject)}")
                awaited = name in _TESTS and call not in until_gone
                if step := _describe(thread, path, is_lock=bool(is_lock), awaited=awaited):
                    return step
    return None


def _awaiting_removal(tree: ast.AST) -> set[ast.AST]:
    """The parts of a loop's conditions that keep it going for as long as they are true.

    If such a part tests for a file, the loop waits for that file to go, and not to appear.
    """

    def parts(test: ast.expr, *, goes_on: bool) -> Iterator[ast.AST]:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                yield from parts(inner, goes_on=not goes_on)
            case ast.BoolOp(values=values):
                for value in values:
                    yield from parts(value, goes_on=goes_on)
            case _ if goes_on:
                yield test

    found: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.While):
            found.update(parts(node.test, goes_on=True))
        elif isinstance(node, ast.If):
            leaves = isinstance(node.body[-1], (ast.Break, ast.Return, ast.Raise))
            waits = isinstance(node.body[-1], ast.Continue) or "sleep" in ast.unparse(node.body[-1])
            found.update(parts(node.test, goes_on=waits) if leaves or waits else ())
    return found


def _of_lock_object(thread: Thread, python: Interpreter, frame: PyFrame) -> Step | None:
    """The wait for the file that a lock class polls for.

    The class tries the file in another method than the one that sleeps, so the path is looked for
    among the frame's variables and the object's attributes.
    """
    for name, address in _variables(thread, python, frame):
        if _LOCK_PATH.fullmatch(name) and (path := thread.text(address)):
            return _describe(thread, path, is_lock=True, awaited=False)
    return None


def _variables(thread: Thread, python: Interpreter, frame: PyFrame) -> Iterator[tuple[str, int]]:
    yield from python.locals(frame).items()
    own = thread.self_of(frame)
    yield from own.items()
    yield from attributes(python.objects, own.get("_context", 0)).items()


def _locked_descriptor(thread: Thread) -> Step | None:
    process = thread.process
    for opened in descriptors.descriptors(process.pid):
        if not opened.link.startswith("/") or "\nlock:" in opened.info():
            continue
        if holder := lock_holder(process, opened.link, os.stat(opened.path).st_ino):
            return Step(Obstacle(Blocker.FILE_LOCK, opened.link, timed=True), holder)
    return None


def _describe(thread: Thread, path: str, *, is_lock: bool, awaited: bool) -> Step | None:
    process = thread.process
    if "\0" in path or "://" in path:
        return None
    path = userfiles.absolute(process.pid, path)
    try:
        found = userfiles.status(process.pid, path)
    except FileNotFoundError:
        return Step(Obstacle(Blocker.MISSING_FILE, path, timed=True)) if awaited else None
    if not is_lock:
        return None
    if holder := lock_holder(process, path, found.st_ino):
        return Step(Obstacle(Blocker.FILE_LOCK, path, timed=True), holder)
    age = max(0.0, time.time() - found.st_mtime)
    uptime = time.clock_gettime(time.CLOCK_BOOTTIME) - process.stat.start / procfs.TICKS
    openers = descriptors.openers(path, process.host.nearest_first(process.pid))
    holder = process.host.first_of(each.pid for each in openers)
    # torch's extension builder keeps its lock file open. For that lock alone, a file that no
    # process has open shows that the holder has gone.
    gone = holder is None and age > uptime and bool(thread.frame_in("/file_baton.py", "wait"))
    lock = Obstacle(
        Blocker.LOCK_FILE, path, timed=True, holder_gone=gone, age=age, predates=age > uptime
    )
    return Step(lock, holder)

"""Reads the code that a frame is at, to find the object or the path that it waits on."""

import ast
import contextlib
import os
from collections.abc import Iterator

from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.instances import attributes
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.system.memory import UnreadableError


class Scope:
    """Works out an expression's value from a frame's variables, without running any code."""

    def __init__(self, thread: Thread, python: Interpreter, frame: PyFrame) -> None:
        self._thread, self._python, self._frame = thread, python, frame

    def calls(self, *methods: str) -> Iterator[tuple[int, list[ast.expr]]]:
        """Calls of `methods` on the frame's line, each as its object's address and arguments."""
        for statement in source.statements(self._python, self._frame)[:1]:
            for node in ast.walk(source.parsed(statement)):
                match node:
                    case ast.Call(func=ast.Attribute(value=owner, attr=name), lineno=1):
                        if name in methods and (address := self.address(owner)):
                            yield address, node.args

    def entered(self) -> Iterator[list[int]]:
        """The addresses of the context managers of each statement that the frame is at or inside.

        The innermost statement comes first. A statement that is not a `with` gives an empty list.
        """
        for statement in source.statements(self._python, self._frame):
            match source.parsed(statement) if statement.startswith("with") else None:
                case ast.Module(body=[ast.With(items=items)]):
                    yield [
                        address for item in items if (address := self.address(item.context_expr))
                    ]
                case _:
                    yield []

    def text(self, node: ast.expr) -> str | None:
        with contextlib.suppress(UnreadableError, RecursionError):
            return self._text(node)
        return None

    def _text(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.List(elts=[first, *_]):
                return self._text(first)
            case ast.JoinedStr(values=parts):
                return "".join(map(self._text, parts))
            case ast.FormattedValue(value=value, format_spec=None, conversion=-1):
                return self._text(value)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._text(left) + self._text(right)
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return os.path.join(self._text(left), self._text(right))
            case ast.Call(func=function, args=[first, *rest]) if ast.unparse(function).endswith(
                ("path.join", "osp.join", "Path", "str")
            ):
                return os.path.join(self._text(first), *map(self._text, rest))
        if (found := self._thread.text(self.address(node))) is None:
            raise UnreadableError("not a path")
        return found

    def address(self, node: ast.expr) -> int:
        match node:
            case ast.Name(id=name):
                return self._python.lookup(self._frame, name)
            case ast.Attribute(value=owner, attr=name):
                return attributes(self._python.objects, self.address(owner)).get(name, 0)
        return 0

"""Printing. Results go to stdout, and progress to stderr."""

import contextlib
import functools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import msgspec

from gpuwatch.model.errors import UserError
from gpuwatch.model.report import Report
from gpuwatch.model.text import BEYOND_JSON
from gpuwatch.present.lines import Line

_STYLES: dict[str, dict[str, Any]] = {
    "critical": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow", "bold": True},
    "unknown": {"fg": "magenta"},
    "info": {"fg": "cyan"},
    "ok": {"fg": "green"},
    "strong": {"bold": True},
    "faint": {"dim": True},
}


def show(lines: Iterable[Line], *, err: bool = False) -> None:
    terminal = (sys.stderr if err else sys.stdout).isatty()
    colour = terminal and not os.environ.get("NO_COLOR")
    width = shutil.get_terminal_size().columns
    texts = []
    for line in lines:
        text = line.text
        if terminal and line.wrap:
            indent = " " * (line.indent or 2)
            text = textwrap.fill(
                text, max(width, 40), subsequent_indent=indent, break_on_hyphens=False
            )
        elif terminal and line.cut and len(text) > width:
            text = text[: width - 1] + "…"
        texts.append(click.style(text, **_STYLES.get(line.tone, {})) if colour else text)
    if texts:
        with contextlib.suppress(OSError) if err else contextlib.nullcontext():
            click.echo("\n".join(texts), err=err)


def say(message: str) -> None:
    show([Line(f"gpuwatch: {message}", wrap=True)], err=True)


def as_json(report: Report) -> bytes:
    text = msgspec.json.format(msgspec.json.encode(report), indent=2).decode()
    return (
        re.sub(f"[{BEYOND_JSON}]", lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"
    )


def show_json(report: Report) -> None:
    click.echo(as_json(report), nl=False)


def check_writable(path: Path) -> None:
    """Raises UserError if the file can't be written.

    Call it before a long run, so that the run's result is not lost at the end.
    """
    existed = path.exists()
    try:
        if not path.is_fifo():
            path.open("ab").close()
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def write_private(path: Path, data: bytes) -> None:
    """Writes a file that only its owner may read, as it holds commands, stacks or output."""
    try:
        with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
            # Leave the mode of /dev/stdout's target alone.
            if path.is_file() and not path.is_symlink():
                with contextlib.suppress(PermissionError):  # the file may belong to another user
                    os.fchmod(file.fileno(), 0o600)
            file.write(data)
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror}") from None


class Progress:
    """One line on stderr that is redrawn on a terminal. Elsewhere it is printed when it changes."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._topic: object = None
        self._drawn = False

    def update(self, topic: object, text: str) -> None:
        if self._terminal:
            width = shutil.get_terminal_size().columns - 1
            click.echo(f"\r\x1b[K{Line(text).text[:width]}", err=True, nl=False)
            self._drawn = True
        elif topic != self._topic:
            show([Line(text)], err=True)
        self._topic = topic

    def clear(self) -> None:
        if self._drawn:
            click.echo("\r\x1b[K", err=True, nl=False)
            self._drawn = False

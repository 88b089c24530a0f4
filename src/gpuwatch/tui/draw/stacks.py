"""The stack viewer.

It groups threads with identical stacks, folds library frames away, and shows the source under the
user's own frame.
"""

import itertools
import os
import re
from collections.abc import Hashable, Sequence
from datetime import datetime

from gpuwatch.model.stacks import (
    Frame,
    ProcessStack,
    ThreadStack,
    is_user_frame,
    meaningful,
    short_symbol,
    user_frame,
)
from gpuwatch.model.text import count
from gpuwatch.present.blame import Marked, is_marked
from gpuwatch.present.stacks import Member, grouped, heading, is_background, note_lines
from gpuwatch.tui.draw.source import Reader, source_rows
from gpuwatch.tui.draw.text import Row, Span, faint, length, rows_of

_PACKAGE = re.compile(r"/(?:site|dist)-packages/(([^/]+).*)")
_WRAPPER = re.compile(r"wrap|decorat|^inner$|_call_impl")
_FAULT_FRAMES = 3
_OPEN_GROUPS = 6


class Folds:
    """Which threads, folds and excerpts the user has opened or closed, overriding the defaults."""

    def __init__(self) -> None:
        self._chosen: dict[Hashable, bool] = {}
        self._shown: dict[Hashable, bool] = {}
        self.everything = False

    def is_open(self, key: Hashable, usually: bool) -> bool:
        self._shown[key] = self._chosen.get(key, usually)
        return self._shown[key]

    def toggle(self, key: Hashable) -> None:
        if key in self._shown:
            self._chosen[key] = not self._shown[key]

    def toggle_everything(self) -> None:
        self.everything = not self.everything
        self._chosen.clear()


def _origin(frame: Frame) -> str:
    if not frame.is_python:
        return os.path.basename(frame.library or "unknown code").partition(".so")[0]
    match = _PACKAGE.search(frame.file or "")
    return match[2] if match else os.path.basename(frame.file or "")


def _frame_row(frame: Frame, repeats: int, width: int, key: Hashable) -> Row:
    times = [Span(f"  ({repeats} times)", "high")] * (repeats > 1)
    if not frame.is_python:
        library = os.path.basename(frame.library or ("" if frame.function else "unknown code"))
        name = short_symbol(frame.function) if frame.function else f"+{frame.offset or 0:#x}"
        if len(name) > (room := max(20, width - len(library) - 10)):
            name = f"…{name[1 - room :]}"  # cut from the left, as the namespaces matter least
        return Row([Span("  C   ", "unknown"), Span(name), faint(f"  {library}"), *times], key)
    own, file = is_user_frame(frame), frame.file or ""
    lead = [Span("  py  ", "info"), Span(f"{frame.function}  ", "strong" if own else "normal")]
    place = f"{match[1] if (match := _PACKAGE.search(file)) else file}:{frame.line or '?'}"
    if len(place) > (room := max(16, width - length([*lead, *times]))):
        place = f"…{place[1 - room :]}"
    return Row([*lead, Span(place, "key" if own else "faint"), *times], key)


def _worth_showing(thread: ThreadStack) -> set[Frame]:
    """The frames that are not folded away.

    These are the user's frames and the library call that they made. The innermost frames are kept
    too if the thread faulted, holds the GIL or has no Python frame.
    """
    frames, own = thread.frames, user_frame(thread.frames)
    kept = {frame for frame in frames if is_user_frame(frame) or frame == own}
    if own is not None:
        inner = (frame for frame in frames[: frames.index(own)] if frame.is_python)
        kept.update([frame for frame in inner if not _WRAPPER.search(frame.function or "")][-1:])
    if thread.faulted or thread.holds_gil or own is None:
        kept.update(meaningful(frames)[:_FAULT_FRAMES])
    return kept


class StackView:
    def __init__(self, folds: Folds, read: Reader, when: datetime, width: int) -> None:
        self._folds, self._read, self._when, self._width = folds, read, when, width

    def rows(self, stacks: Sequence[ProcessStack], first: Marked) -> list[Row]:
        rows = rows_of(note_lines(stacks), self._width)
        # The (rank, pid) of each blamed process that has been listed. Only the first of a process's
        # threads gets the mark of blame.
        pointed_at: set[tuple[int | None, int | None]] = set()
        for index, members in enumerate(grouped(stacks, first)):
            marked = {(each.rank, each.pid) for each, _ in members if is_marked(each, first)}
            rows += self._group(members, index, leads=not marked <= pointed_at)
            pointed_at |= marked
        return rows

    def _group(self, members: list[Member], index: int, *, leads: bool) -> list[Row]:
        process, thread = members[0]
        python = any(frame.is_python for frame in thread.frames)
        # The key must stay the same when native frames are added, so it uses the thread's id. A log
        # may give no thread id, and then the frames stand in for it.
        key = "thread", process.rank, process.pid, thread.tid or thread.frames, python
        notable = not is_background(thread)
        usually = self._folds.everything or index == 0 or (notable and index < _OPEN_GROUPS)
        is_open = self._folds.is_open(key, usually)
        blamed = thread.faulted or (notable and leads)
        title = Span(heading(members), "critical" if blamed else "heading" if notable else "faint")
        lead = [faint("▾ " if is_open else "▸ "), *[Span("> ", "critical")] * blamed, title]
        if is_open:
            return [Row(lead, key), *self._frames(thread, process.pid, key), Row()]
        top = user_frame(thread.frames) or next(iter(meaningful(thread.frames)), thread.frames[0])
        return [Row([*lead, faint(f"  {top}")], key)]

    def _frames(self, thread: ThreadStack, pid: int | None, group: Hashable) -> list[Row]:
        kept, own = _worth_showing(thread), user_frame(thread.frames)
        runs = [(frame, len(list(run))) for frame, run in itertools.groupby(thread.frames)]
        innermost = next((index for index, (frame, _) in enumerate(runs) if frame == own), None)
        rows = []
        for shown, stretch in itertools.groupby(enumerate(runs), lambda item: item[1][0] in kept):
            items = list(stretch)
            if not shown and len(items) > 1 and not self._folds.everything:
                key = "fold", group, items[0][0]
                is_open = self._folds.is_open(key, False)
                rows.append(_fold_row([run for _, run in items], is_open, key))
                if not is_open:
                    continue
            for index, (frame, repeats) in items:
                key = "frame", group, index
                rows.append(_frame_row(frame, repeats, self._width, key))
                if frame.is_python and self._folds.is_open(key, index == innermost):
                    rows += source_rows(self._read(frame, pid), frame.line, self._when, 6)
        return rows


def _fold_row(runs: Sequence[tuple[Frame, int]], is_open: bool, key: Hashable) -> Row:
    origins = ", ".join(dict.fromkeys(_origin(frame) for frame, _ in runs))
    frames = count(sum(repeats for _, repeats in runs), "library frame")
    return Row([faint(f"  {'▾' if is_open else '▸'}   {frames}: {origins}")], key)

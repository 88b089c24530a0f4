"""Stacks, with identical threads shown once."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from gpuwatch.model.frames import on_top, shows, waits_for_requests
from gpuwatch.model.incidents import Culprit
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack, is_stdlib, is_user_frame
from gpuwatch.model.text import count, who
from gpuwatch.present.blame import Marked, is_marked
from gpuwatch.present.lines import Line

Member = tuple[ProcessStack, ThreadStack]


def frame_lines(frames: Sequence[Frame], indent: int, limit: int | None = None) -> list[Line]:
    lines = []
    for frame, run in itertools.groupby(frames):
        repeats = len(list(run))
        suffix = f"  ({repeats} times)" if repeats > 1 else ""
        if frame.is_python:
            text = f"py  {frame.function}  {frame.file}:{frame.line or '?'}{suffix}"
            lines.append(Line(text, "strong" if is_user_frame(frame) else "normal", indent=indent))
        else:
            lines.append(Line(f"C   {frame}{suffix}", "faint", indent=indent))
    if limit is not None and len(lines) > limit:
        own = next((line for line in lines[limit:] if line.tone == "strong"), None)
        return [*lines[:limit], Line("...", "faint", indent=indent), *([own] if own else [])]
    return lines


def heading(members: Sequence[Member]) -> str:
    own = [(process.rank, process.pid) for process, _ in members if not process.child]
    children = [process for process, _ in members if process.child]
    parts = [who(own)] if own else []
    if children:
        numbered = [(child.rank, None) for child in children if child.rank is not None]
        parent = f" of {who(numbered)}" if numbered else ""
        parts.append(f"child {who((None, child.pid) for child in children)}{parent}")
    thread = members[0][1]
    names = ", ".join(sorted({t.name for _, t in members if t.name})[:3])
    if len(members) > 1:
        threads = count(len(members), "thread")
    else:
        threads = "thread" if thread.tid is None else f"thread {thread.tid}"
    marks = " [faulted]" * thread.faulted + " [holds the GIL]" * thread.holds_gil
    return f"{' and '.join(parts)}, {threads}{f' ({names})' if names else ''}{marks}"


def is_background(thread: ThreadStack) -> bool:
    """Whether the thread only waits for work or does a library's chores, like tqdm's monitor."""
    if thread.faulted or thread.holds_gil:
        return False
    frames = thread.frames
    chores = shows("keeps_house", on_top(frames)) or waits_for_requests(frames)
    return chores or not _has_own_code(thread)


def _has_own_code(thread: ThreadStack) -> bool:
    """Whether the thread has a Python frame from outside the standard library."""
    return any(frame.is_python and not is_stdlib(frame.file or "") for frame in thread.frames)


def grouped(stacks: Sequence[ProcessStack], first: Marked = ()) -> list[list[Member]]:
    """Groups the threads that have identical stacks, with the most telling groups first.

    Threads that faulted lead, followed by those of the processes in `first` and of their workers.
    """
    groups: dict[object, list[Member]] = defaultdict(list)
    for process in stacks:
        for thread in process.threads:
            if thread.frames:
                groups[thread.frames, thread.faulted, thread.holds_gil].append((process, thread))

    ranks = {process.rank for process in stacks if is_marked(process, first)} - {None}
    lines = {mark.frame for mark in first if isinstance(mark, Culprit)}

    def is_marked_main(member: Member) -> bool:
        process, thread = member
        return process.pid == thread.tid and _has_own_code(thread) and is_marked(process, first)

    def order(members: list[Member]) -> tuple[bool, ...]:
        thread = members[0][1]
        blamed = any(p.rank in ranks or is_marked(p, first) for p, _ in members)
        return (
            not thread.faulted,
            lines.isdisjoint(thread.frames) or not blamed,
            not any(frame.is_python for frame in thread.frames),
            is_background(thread) and not any(map(is_marked_main, members)),
            not any(is_marked(process, first) for process, _ in members),
            not any(process.child and process.rank in ranks for process, _ in members),
            all(process.child for process, _ in members),
            not any(map(is_user_frame, thread.frames)),
            not any(process.pid == each.tid for process, each in members),  # the main thread
        )

    return sorted(groups.values(), key=order)


def note_lines(stacks: Sequence[ProcessStack]) -> list[Line]:
    """What is missing from the stacks, and why."""
    notes = defaultdict(list)
    for process in stacks:
        if process.note:
            notes[process.note].append((None if process.child else process.rank, process.pid))
    return [
        Line(f"{who(members)}: {note}", "warning", wrap=True) for note, members in notes.items()
    ]


def stack_lines(stacks: Sequence[ProcessStack], first: Marked = ()) -> list[Line]:
    lines = note_lines(stacks)
    for members in grouped(stacks, first):
        lines += [Line(heading(members), "info"), *frame_lines(members[0][1].frames, 2), Line()]
    return lines

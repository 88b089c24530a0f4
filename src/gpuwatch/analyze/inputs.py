"""Finds the files under the given paths, and reads each as what it turns out to be."""

import contextlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from gpuwatch.formats.files import DUMP_WORDS, Content, open_content
from gpuwatch.formats.logs.base import OpenLog
from gpuwatch.formats.snapshots.schema import Snapshot, decode
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Report
from gpuwatch.model.text import plain

MAX_FILES = 200_000
STDIN = "standard input"
# Files with these suffixes are skipped when they are found in a folder. They are source, documents
# or data, which may quote a crash but report none.
_NOT_A_LOG = re.compile(
    r"\.(?:pyi?|ipynb|c|cc|cpp|cuh?|h|hpp|rs|go|js|sh|sbatch|md|rst|html|xml|ya?ml|toml|cfg|ini"
    r"|[ct]sv|diff|patch|json)(?:\.gz)?$",
    re.I,
)
_RECORDS = re.compile(rb'\{[^\n]*"(?:log|MESSAGE|message|msg|event|textPayload)":[^\n]*\}\r?\n\{')
_MAY_HOLD_LOGS = re.compile(r"\.(?:log|out|err|zip|tar|tgz|zst|lz4|7z)(?:[.-][\w.-]*)?$", re.I)
# The most files that are read behind a symbolic link, as a link often leads to a data set.
_LINKED_FILES = 20_000
_NOT_SEARCHED = ("__pycache__", "site-packages", "node_modules")

Tell = Callable[[str, str], None]  # reports progress: it is given a stage, and how far that has got


class DumpFile(NamedTuple):
    path: str
    named: bool  # it was named on the command line, as opposed to found in a folder
    pickled: bool
    written_at: float | None
    data: bytes | None  # the content, if it came from a pipe, which can't be opened again


class Rejected(NamedTuple):
    path: str
    reason: str
    # Worth reporting: the user named the file, or it is of a kind that gpuwatch reads.
    matters: bool
    empty: bool = False
    denied: bool = False


@dataclass
class Inputs:
    dumps: list[DumpFile] = field(default_factory=list)
    logs: list[OpenLog] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    # Saved reports and incidents, each with the name of its file.
    reports: list[tuple[str, Report | Incident]] = field(default_factory=list)
    rejected: list[Rejected] = field(default_factory=list)


def read_inputs(paths: Sequence[str], tell: Tell) -> Inputs:
    inputs = Inputs()
    files = _files(paths, inputs.rejected)
    for number, (path, named) in enumerate(files, 1):
        name = STDIN if path == "-" else path
        try:
            with _opened(path) as file:
                status = os.fstat(file.fileno())
                regular = stat.S_ISREG(status.st_mode)
                place = f"file {number} of {len(files)}, " * (len(files) > 1)
                meter = _Meter(tell, f"{place}{name}", status.st_size if regular else None)
                content = open_content(file, meter)
                if content.kind in ("pickle", "json"):
                    reopens = regular and path != "-"
                    _dump(inputs, content, name, named, status.st_mtime if reopens else None)
                elif content.kind == "snapshot":
                    inputs.snapshots.append(decode(content.whole()))
                elif content.kind == "report":
                    inputs.reports.append((plain(name), _report(content.whole())))
                elif content.kind == "notebook" and named:
                    _log(inputs, _notebook(content), name)
                elif content.kind == "text" and (named or _may_be_a_log(path, content)):
                    _log(inputs, content.blocks, name)
                else:
                    inputs.rejected.append(_passed_over(name, content, named=named))
                inputs.rejected += (
                    Rejected(name, fault, True)
                    for fault in content.damage[:1]
                    if content.kind == "text"
                )
        except UserError as error:
            inputs.rejected.append(Rejected(name, str(error), True))
        except OSError as error:
            inputs.rejected.append(_unreadable(name, error))
    return inputs


def _may_be_a_log(path: str, content: Content) -> bool:
    return not _NOT_A_LOG.search(path) or _RECORDS.match(content.head) is not None


def _passed_over(name: str, content: Content, *, named: bool) -> Rejected:
    if content.kind == "empty":
        return Rejected(name, content.objection, False, empty=True)
    if content.kind != "binary":
        return Rejected(name, "it is no log", named)
    return Rejected(
        name, content.objection, named or content.is_core or bool(_MAY_HOLD_LOGS.search(name))
    )


def _report(raw: bytes) -> Report | Incident:
    """Decodes a saved Report, as --json prints it, or an Incident, as a hook is given it."""
    try:
        return msgspec.json.decode(raw, type=Incident if b'"key"' in raw[:40] else Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"it is a damaged report of gpuwatch: {error}") from None


def _notebook(content: Content) -> list[bytes]:
    from gpuwatch.formats.logs.records import notebook_output

    if (output := notebook_output(content.whole())) is None:
        raise UserError("it is a damaged notebook")
    return [output]


def _unreadable(path: str, error: OSError) -> Rejected:
    denied = isinstance(error, PermissionError)
    return Rejected(path, error.strerror or str(error), True, denied=denied)


def _dump(
    inputs: Inputs, content: Content, name: str, named: bool, written_at: float | None
) -> None:
    if not named and not DUMP_WORDS.search(content.head) and b"entries" not in content.head:
        inputs.rejected.append(Rejected(name, "it is a pickle, but not a recorder dump", False))
    else:
        data = content.whole() if written_at is None else None
        inputs.dumps.append(DumpFile(name, named, content.kind == "pickle", written_at, data))


def _log(inputs: Inputs, blocks: Iterable[bytes], name: str) -> None:
    # The log reader is slow to import, so it is left until a log is met.
    from gpuwatch.formats.logs.reader import read_log

    log = OpenLog(plain(name))
    try:
        read_log(log, blocks)
    finally:
        if log.lines:
            inputs.logs.append(log)
    if log.passed_over:
        inputs.rejected.append(Rejected(name, log.passed_over, True))


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if path != "-":
        return open(path, "rb")
    if sys.stdin is None:
        raise UserError("it is closed")
    return contextlib.nullcontext(sys.stdin.buffer)


class _Meter:
    def __init__(self, tell: Tell, name: str, total: int | None) -> None:
        self._tell, self._name, self._total, self._done = tell, name, total, 0

    def __call__(self, size: int) -> None:
        self._done += size
        whole = f" of {self._total / 1e6:.0f}" if self._total else ""
        self._tell("Reading", f"{self._name}: {self._done / 1e6:.0f}{whole} MB")


def _files(paths: Sequence[str], rejected: list[Rejected]) -> list[tuple[str, bool]]:
    """Every file under the paths, once each, with whether it was named on the command line."""
    found: dict[str, tuple[str, bool]] = {}
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            found[os.path.realpath(path)] = path, True
            continue
        for file in _walk(path, rejected, set()):
            found.setdefault(os.path.realpath(file), (file, False))
            if len(found) > MAX_FILES:
                raise UserError(f"{path} has over {MAX_FILES:,} files: name the job's own folder")
    return list(found.values())


def _walk(folder: str, rejected: list[Rejected], seen: set[str]) -> Iterator[str]:
    """Yields the regular files under a folder, and no FIFO or device, as opening those can block.

    `seen` holds the real paths of the folders that have been walked already.
    """
    pending, links = [folder], list[str]()
    while pending:
        if (real := os.path.realpath(current := pending.pop())) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(current) as listing:
                entries = sorted((e for e in listing if e.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            rejected.append(_unreadable(current, error))
            continue
        links += (e.path for e in entries if e.is_symlink() and e.name not in _NOT_SEARCHED)
        yield from (entry.path for entry in entries if os.path.isfile(entry.path))
        inner = (e for e in reversed(entries) if e.is_dir(follow_symlinks=False))
        pending += (entry.path for entry in inner if entry.name not in _NOT_SEARCHED)
    for link in links:
        if not os.path.exists(link):
            rejected.append(Rejected(link, "it is a link that leads nowhere", True))
        elif os.path.isdir(link) and not _leads_above(link, folder):
            files = list(itertools.islice(_walk(link, rejected, seen), _LINKED_FILES + 1))
            if len(files) > _LINKED_FILES:
                reason = f"it is a link to over {_LINKED_FILES:,} files: name it to have it read"
                rejected.append(Rejected(link, reason, True))
            else:
                yield from files


def _leads_above(link: str, folder: str) -> bool:
    return Path(folder).resolve().is_relative_to(Path(link).resolve())

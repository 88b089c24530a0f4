"""Sorts logs into jobs."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuwatch.diagnosis.files import LoggedJob
from gpuwatch.diagnosis.story.signs import ends_a_process, is_a_cause
from gpuwatch.formats.dumps.series import folder_name
from gpuwatch.formats.logs.base import OpenLog
from gpuwatch.formats.logs.owners import attribute
from gpuwatch.model.logs import Exit, GpuError, Log, Sign, Watchdog
from gpuwatch.model.messages import role_of

_RANK = re.compile(
    r"(?<![a-z])rank[-_. =]?(\d{1,7})(?!\d)[^/]*(?:/std(?:err|out)[^/]*)?$"
    r"|attempt_\d+/(\d{1,4})/std(?:err|out)\.log",  # torchrun --log-dir
    re.I,
)
_NUMBERED = re.compile(r"(?<!\d)(\d{1,6})(\D*)$")
_NOT_RANKS = re.compile(
    r"(?:node|host|run|job|attempt|try|part|shard|seed|epoch|day|exp\w*|fold|trial|config|split"
    r"|version|\.log|\d{4}|slurm(?:[-_]\d+)?)\W?_?$",
    re.I,
)
# A job's id in a file's name: Slurm's, with the index of an array's task; PBS's; or any long number
# that is neither a date nor a round figure.
_JOB_ID = re.compile(
    r"slurm[-_](\d+(?:_\d{1,5}(?!\d))?)|\.[oe](\d{3,}(?:[-.]\d+)?)$"
    r"|(?<![\d.])(?<!\d{8}[-_T])(?!20\d\d[01]\d[0-3]\d|\d+000(?!\d))(\d{5,}(?:_\d{1,5}(?![\d_]))?)"
)
_SUFFIXES = re.compile(
    r"(?:(?:^|[._-])(?:(?:std)?(?:out|err)|output|error|log|txt)|\.(?:gz|xz|bz2|\d))+$"
)
_NODE = re.compile(r"(node|host|pod|worker|master|machine)[-_]?\d+", re.I)


class _Key(NamedTuple):
    folder: str
    stem: str
    is_an_id: bool = False


def sort_logs(logs: Sequence[OpenLog]) -> list[LoggedJob]:
    for log, rank in zip(logs, _named_ranks([log.name for log in logs]), strict=True):
        attribute(log, rank)
    by_name: dict[_Key, list[OpenLog]] = defaultdict(list)
    for log in logs:
        by_name[_key_of(log)].append(log)
    jobs = (job for job in _joined(by_name) if any(log.lines for log in job))
    return [LoggedJob(job, _name(job)) for job in jobs]


def _named_ranks(paths: Sequence[str]) -> list[int | None]:
    """The ranks that the files' names give.

    A name must say "rank", or be one of a series that is numbered from 0 with no gap.
    """
    series: dict[tuple[str, str], set[int]] = defaultdict(set)
    matches = [_NUMBERED.search(path) for path in paths]
    for match in filter(None, matches):
        series[match.string[: match.start()], match[2]].add(int(match[1]))
    counted = {
        key
        for key, all in series.items()
        if 1 < len(all) == max(all) + 1 and not _NOT_RANKS.search(key[0])
    }

    def rank(path: str, match: re.Match[str] | None) -> int | None:
        if named := _RANK.search(path):
            return int(named[1] or named[2])
        return int(match[1]) if match and (path[: match.start()], match[2]) in counted else None

    return [rank(path, match) for path, match in zip(paths, matches, strict=True)]


def _key_of(log: Log) -> _Key:
    """A key that the files of one job share.

    Their names have the job's id, or differ only in a rank, a node or a suffix.
    """
    folder, name = os.path.split(log.name)
    if log.owner is not None and (ranked := _RANK.search(log.name) or _NUMBERED.search(log.name)):
        folder, name = os.path.split(f"{log.name[: ranked.start(1 if ranked[1] else 2)]}#")
    if found := _JOB_ID.search(name):
        return _Key(folder, found[found.lastindex or 0], is_an_id=True)
    return _Key(folder, _NODE.sub(r"\1", _SUFFIXES.sub("", name)))


def _joined(by_name: Mapping[_Key, list[OpenLog]]) -> list[list[OpenLog]]:
    """Joins groups of files with unlike names into one job, if they look like parts of one.

    That is done only if one group shows a failure but lacks its cause, which another may have.
    """
    groups = list(by_name.values())
    if len({key.stem for key in by_name if key.is_an_id}) > 1:
        return groups
    kernels = [group for group in groups if all(map(_is_the_kernels, group))]
    others = [group for group in groups if not any(group is each for each in kernels)]
    parts = [group for group in others if _is_a_part(group)]
    ranks = [rank for group in parts for rank in _speaking_ranks(group)]
    nodes = [first for group in parts for first in _first_ranks(group)]
    incomplete = any(_lacks_its_cause(group) for group in parts)
    if not incomplete or len(ranks) > len(set(ranks)) or len(nodes) > len(set(nodes)):
        parts = []
    jobs = [group for group in others if not any(group is each for each in parts)]
    jobs = [[log for group in parts for log in group]] * bool(parts) + jobs
    troubled = [job for job in jobs if any(log.signs for log in job)] or jobs
    if len(troubled) != 1:
        return jobs + kernels
    troubled[0] += (log for group in kernels for log in group)
    return jobs


def _is_the_kernels(log: Log) -> bool:
    return bool(log.signs) and all(s.form == "kernel" or isinstance(s, GpuError) for s in log.signs)


def _is_a_part(logs: Sequence[OpenLog]) -> bool:
    """Whether these logs look like one part of a distributed job that failed."""
    ranked = any(log.ranks_of or log.launched for log in logs)
    ranked |= any(sign.rank is not None for log in logs for sign in log.signs)
    failed = any(ends_a_process(sign) for log in logs for sign in log.signs)
    own_files = any(log.owner is not None for log in logs)
    return (
        own_files or (failed and ranked) or any(map(_follows, (s for x in logs for s in x.signs)))
    )


def _follows(sign: Sign) -> bool:
    return isinstance(sign, Watchdog) or role_of(sign.error, sign.message) in ("peer", "timeout")


def _lacks_its_cause(logs: Sequence[Log]) -> bool:
    """Whether the cause must be in another file.

    A launcher's log has only exits, and a node's may have only the errors that followed from a
    failure elsewhere.
    """
    return not any(is_a_cause(s) and not isinstance(s, Exit) for log in logs for s in log.signs)


def _speaking_ranks(logs: Sequence[Log]) -> set[int]:
    own = (sign.rank for log in logs for sign in log.signs if not isinstance(sign, Exit))
    return {rank for rank in (*own, *(log.owner for log in logs)) if rank is not None}


def _first_ranks(logs: Sequence[Log]) -> set[int]:
    """The first rank of each node whose launcher has written to these logs."""
    exits = (sign for log in logs for sign in log.of(Exit))
    return {s.rank - s.local_rank for s in exits if s.rank is not None and s.local_rank is not None}


def _name(logs: Sequence[Log]) -> str | None:
    """The name of the logs' folder, as the job's name, if ranks have files of their own.

    Returns None otherwise, or if a log gives the job's name itself.
    """
    if any(log.title for log in logs) or sum(log.owner is not None for log in logs) < 2:
        return None
    return folder_name(log.name for log in logs)

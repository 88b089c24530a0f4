"""Strips the prefixes that launchers, loggers and CI put on a line, and notes who wrote it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuwatch.model.logs import NOBODY, Speaker
from gpuwatch.model.messages import SIGNAL_TEXT, SIGNAL_TEXTS

_TIME = r"\d{1,2}:\d\d:\d\d(?:[.,]\d{1,9})?"
_DATE = rf"\d{{4}}[-/]\d\d[-/]\d\d[T ]{_TIME}(?:Z|[+-]\d\d:?\d\d)?"
_SOURCE = r"[^\s\]:]{1,300}:\d{1,6}"
_SYSLOG = (
    r"(?: (?P<host{0}>[\w.-]{{1,64}}) (?:kernel|[\w.@-]{{1,64}}\[(?P<service{0}>\d{{1,8}})\]):)?"
)
_FORMS = (
    r"\[rank(?P<rank>\d{1,7})\]:",
    r"\[(?:[\w.-]{1,80}@)?\d{1,9},(?P<mpi_rank>\d{1,7})\](?:<std\w{3,4}>:?)",
    r"\[[a-z_]{1,32}(?P<local_rank>\d{1,4})\]:",  # torchrun --tee
    r"(?P<task>\d{1,6}):(?= |$)",  # srun --label
    r"\[(?P<mpi_rank1>\d{1,7})\](?= |$)(?! +\S+ ?\[0x| +\d+ [a-z])",  # mpiexec -l
    r"(?P<host4>[a-z][\w.-]{0,62}\d[\w.-]{0,40}) (?P<mpi_rank2>\d{1,6}):(?= |$)",  # PALS
    rf"\[{_DATE}(?: [A-Z]{{2,8}}\d{{1,4}}){{1,5}}\]",  # SGLang, on a message's first line
    rf"(?P<level4>[IWEF]) {_SOURCE}\]",  # TensorFlow and XLA, after their date
    r"\((?:[^()=]{1,120} )?pid=(?P<pid>\d{1,8})?(?:, ip=(?P<host>[\w.:-]{1,64}))?\)",  # Ray, vLLM
    r"\(VllmWorker rank=(?P<rank1>\d{1,7}) pid=(?P<pid1>\d{1,8})\)",
    rf"\[(?P<level>[IWEF])(?:\d{{3,4}} {_TIME})? {_SOURCE}\]",  # c10
    rf"(?P<level1>[IWEF])\d{{4}} {_TIME} +\d{{1,20}} {_SOURCE}\]",  # glog
    rf"\[{_DATE} (?P<level2>[IWEFC]) \d{{1,8}} \d{{1,8}}\](?: \(\w+\))? {_SOURCE}:",  # Ray's C++
    rf"(?P<level3>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d {_TIME} \[?{_SOURCE}\]",  # vLLM
    rf"(?P<label>[^\t]{{1,120}})\t[^\t]{{1,200}}\t\ufeff?{_DATE}",  # gh run view --log
    rf"\ufeff?\[?{_DATE}\]?(?: std(?:out|err) [FP]| \d\d[OE]\+?(?= ))?:?{_SYSLOG.format(1)}",
    rf"\[[^\[\]]{{4,28}} {_TIME} \d{{4}}\]|\[ *\d{{1,9}}\.\d{{3,9}}\](?:\[ *[TC]\d+\])?",  # dmesg
    rf"\w{{3}} \w{{3}} +\d{{1,2}} {_TIME} \d{{4}}",  # mpirun --timestamp-output
    rf"[^\s\[]{{2,9}} +\d{{1,2}} {_TIME}{_SYSLOG.format(2)}",  # syslog and CircleCI, in any locale
    rf"\[{_TIME}\]|{_TIME}(?= |$)",  # Jenkins
    r"(?P<label1>[a-zA-Z][\w.-]{1,63}) {1,64}\|(?= |$)",  # docker compose
    r"\[pod/(?P<label2>[\w./-]{1,200})\]",
    r"(?P<host3>[a-z][a-z0-9.-]{0,62}\d|\d{1,3}(?:\.\d{1,3}){3}):(?= |$)",  # pdsh
    r"##\[error\]|kernel:",
)
_PREFIX = re.compile(rf" {{0,8}}(?:{'|'.join(_FORMS)})")
_MAX_PREFIXES = 8
# A date as ISO or vLLM writes it, or as glog and c10 do, and then the time.
_STAMP = re.compile(
    r"(?:(?:(\d{4})[-/])?(\d\d)[-/](\d\d)[T _]|(?<=[IWEF])(\d{3,4}) )?"
    r"(?<![\d:<])(?<!eta: )(?<!ETA: )(\d{1,2})(:\d\d:\d\d(?:[.,]\d{1,9})?)(?![<:\d])"
)
# A rank's prefix in the middle of a line. It lands there when another rank's message, or a progress
# bar, has left the line unfinished.
_GLUED = re.compile(r"(?<=.)(?=\[rank\d{1,7}\]:|\[\d{1,9},\d{1,7}\]<std|\[default\d{1,4}\]:)")
# A progress bar does not end its line, so a shell's word of a death, or a traceback, follows on it.
_AFTER_A_BAR = re.compile(
    rf"(?<=[\]\d%.])(?=(?:{SIGNAL_TEXT})(?: +\(core dumped\))?$|Traceback \(most recent)"
)
_LAST_WORDS = (*SIGNAL_TEXTS, "(core dumped)", "call last):")
_BAR = re.compile(r"%|it/s|s/it|\d/\d|ETA")
_MPI_TAG = re.compile(r"\[\d{1,9},\d{1,7}\]<std\w{3}>:")
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|#033|␛)\[[0-9;?]{0,32}[@-~]|\x1b\][^\x07]{0,300}\x07"
)


class Piece(NamedTuple):
    text: str
    indent: int
    speaker: Speaker
    level: str
    prefix: str  # all that was taken off, which may hold the time


def pieces(raw: str, stream: Speaker = NOBODY) -> Iterator[Piece]:
    """The messages on one line. `stream` is whose line it is, if that is known already."""
    if "[" in raw:
        raw = _REPEATED.sub("", _COLOUR.sub("", raw))
        # mpirun tags each write, and faulthandler writes one line in many parts, so the repeated
        # tags are removed.
        if "<std" in raw and (tag := _MPI_TAG.search(raw)):
            raw = raw[: tag.end()] + raw[tag.end() :].replace(tag[0], "")
    while True:
        piece, rest = _first(raw, stream)
        yield piece
        if not rest:
            return
        raw, stream = rest, piece.speaker.stream


def _first(raw: str, stream: Speaker) -> tuple[Piece, str]:
    found: dict[str, Any] = {}
    at = 0
    for _ in range(_MAX_PREFIXES):
        if (match := _PREFIX.match(raw, at)) is None:
            break
        at = match.end()
        if match.lastindex:
            for name, value in match.groupdict().items():
                if value is not None:
                    found.setdefault(name.rstrip("1234"), value)
    text, rest = raw[at:], ""
    if glued := _next_message_in(text):
        text, rest = text[: glued.start()], text[glued.start() :]
    level = found.pop("level", "")[:1]
    if found:
        numbers: dict[str, Any] = {
            k: v if k in ("host", "label") else int(v) for k, v in found.items()
        }
        stream = stream._replace(**numbers)
    bare = text.lstrip()
    indent = len(text) - len(bare)
    return Piece(bare.rstrip(), indent, stream, level, raw[:at]), rest


def _next_message_in(text: str) -> re.Match[str] | None:
    if "[" in text and (glued := _GLUED.search(text)):
        return glued
    return _AFTER_A_BAR.search(text) if text.endswith(_LAST_WORDS) and _BAR.search(text) else None


def clock_in(text: str) -> str:
    """The first time stamp, in a form that sorts as text. Empty if there is none."""
    if (match := _STAMP.search(text, 0, 200)) is None:
        return ""
    year, month, day, packed, hour, rest = match.groups()
    month, day = (packed[:-2], packed[-2:]) if packed else (month, day)
    return f"{year or '':0>4}-{month or '':0>2}-{day or '':0>2} {hour:0>2}{rest.replace(',', '.')}"

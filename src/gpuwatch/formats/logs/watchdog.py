"""NCCL's watchdog and heartbeat monitor, in each generation of their wording."""

import re

from gpuwatch.formats.logs.base import MAX_FRAMES, Line, OpenLog, Reader
from gpuwatch.model.logs import Raised, Speaker, Standstill, Watchdog
from gpuwatch.model.stacks import Frame

_MAX_RANKS = 1 << 15
_N = r"(-?\d{1,19})"
_TIMEOUT = re.compile(
    rf"(?:\[Rank (\d{{1,7}})\] )?Watchdog caught collective operation timeout: WorkNCCL\("
    rf"(?:SeqNum={_N}, )?OpType=(\w{{1,60}})(?:, NumelIn={_N}, NumelOut={_N})?"
    rf"(?:.{{0,200}}?Timeout\(ms\)={_N})?"
)
_GROUP = re.compile(
    r"\[PG (?:(?:ID )?(\d{1,9}) ?)?(?:(?:PG )?GUID (\w{1,64}))? ?"
    r"(?:\((\w{0,100})\))? ?Rank (\d{1,7})\]"
)
_FAILED_WORK = re.compile(rf"(?:at NCCL work|watchdog at work|at work sequence id): {_N}")
_COUNTS = re.compile(
    rf"ast enqueued (?:NCCL )?work: {_N}, "
    rf"(?:last started (?:NCCL )?work: {_N}(?: \(\w{{0,60}}\))?, )?"
    rf"last completed (?:NCCL )?work: {_N}"
)
_NCCL2 = re.compile(
    r"\[TC\]\[rank=(\d{1,7})\]\[name=([^\]]{0,100})\] (?:Operation timed out after (\d{1,12}) ms"
    r"|Aborting process on rank \d+ due to (timeout|error)(?: - (.*))?)"
)
_STUCK = re.compile(r"watchdog got stuck for (\d{1,9}) ?seconds|Heartbeat monitor timed out")
_CALLER = re.compile(r"#\d+ (\S{1,300}) from (.{1,1000}):(\d{1,9})$")


class Watchdogs(Reader):
    CUES = (
        *("operation timeout: WorkNCCL", "ast enqueued ", "Stack trace of the failed"),
        *("got stuck for ", "Heartbeat monitor timed out", "[TC][rank="),
    )
    PATIENCE = 30

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._latest: dict[tuple[Speaker, int | None], Watchdog] = {}  # by speaker and group rank
        self._last_of: dict[Speaker, Watchdog] = {}
        self._stack: dict[Speaker, Watchdog] = {}

    def read(self, line: Line) -> None:
        text = line.text
        if len(self._latest) > _MAX_RANKS:
            self._latest.clear()
            self._last_of.clear()
        if text.startswith("#") and (sign := self._stack.get(line.speaker.stream)):
            if (match := _CALLER.match(text)) and len(sign.frames) < MAX_FRAMES:
                if text.startswith("#0 ") and sign.frames:
                    return self.rest()
                sign.frames.append(Frame(match[1], match[2], int(match[3])))
                self.expect_more()
        elif "of the failed collective:" in text and line.speaker in self._last_of:
            self._stack[line.speaker.stream] = self._last_of[line.speaker]
            self.expect_more()
        elif "WorkNCCL(" in text and (match := _TIMEOUT.search(text)):
            self._timed_out(line, match)
        elif "enqueued" in text and (counts := _COUNTS.search(text)):
            self._counted(line, counts)
        elif match := _NCCL2.search(text):
            self._from_nccl2(line, match)
        elif match := _STUCK.search(text):
            said = _in_group(Watchdog(), text)
            rank = said.group_rank if said.default_group is not False else None
            self.log.add(Standstill(form="heartbeat", message=match[1] or "", rank=rank), line)
        return None

    def _timed_out(self, line: Line, match: re.Match[str]) -> None:
        number, seq, op, sent, received, timeout = match.groups()
        group_rank = _in_group(Watchdog(), line.text).group_rank if number is None else int(number)
        # The message is printed again when it is thrown, and once more by terminate, with no rank
        # in its prefix.
        sign = self._latest.get((line.speaker, group_rank))
        if sign is None and line.speaker.rank is None and "what():" in line.text:
            sign = self._latest.get((line.speaker.stream._replace(rank=-1), group_rank))
        if sign is None or sign.seq != int(seq or 0):
            sign = self._add(line, Watchdog(group_rank=group_rank, seq=int(seq or 0)))
        sign.op = op
        sign.sizes = (int(sent), int(received)) if sent else sign.sizes
        sign.timeout = int(timeout) / 1e3 if timeout else sign.timeout
        if sign.group is None:
            _in_group(sign, line.text)

    def _from_nccl2(self, line: Line, match: re.Match[str]) -> None:
        """Reads nccl2's report of a timeout or an error, which names no operation and no number."""
        number, group, waited, trigger, reason = match.groups()
        group_rank, is_default = int(number), group == "0"
        if trigger == "error":
            error = Raised(form="bare", error="DistBackendError", uncaught=True, end=line.number)
            error.message, error.rank = f"NCCL error: {reason}", group_rank if is_default else None
            self.log.add(error, line)
        elif waited or (line.speaker, group_rank) not in self._latest:
            sign = Watchdog(form="expired", group=group, default_group=is_default)
            sign.group_rank, sign.timeout = group_rank, int(waited) / 1e3 if waited else None
            self._add(line, sign)

    def _counted(self, line: Line, counts: re.Match[str]) -> None:
        said = _in_group(Watchdog(), line.text)
        failed = _FAILED_WORK.search(line.text)
        sign = self._latest.get((line.speaker, said.group_rank))
        if failed and sign and sign.seq == int(failed[1]):
            _in_group(sign, line.text)
        else:
            # These counters belong to no timeout that was seen. The work may have failed with an
            # error, or a timeout on another rank may have asked this one for a dump.
            if failed and "Timeout at" in line.text:
                said.seq = int(failed[1])
            said.form = "error" if failed and said.seq is None else "counters"
            sign = self._add(line, said) if said.seq is not None else self.log.add(said, line)
        sign.enqueued, sign.completed = int(counts[1]), int(counts[3])
        sign.started = sign.started if counts[2] is None else int(counts[2])

    def _add(self, line: Line, sign: Watchdog) -> Watchdog:
        self._last_of[line.speaker] = self.log.add(sign, line)
        for speaker in (line.speaker, line.speaker.stream._replace(rank=-1)):
            self._latest[speaker, sign.group_rank] = sign
        return sign

    def close(self) -> None:
        self._stack.clear()


def _in_group(sign: Watchdog, text: str) -> Watchdog:
    if match := _GROUP.search(text):
        sign.group, sign.group_rank = match[2] or match[1], int(match[4])
        sign.default_group = match[3] == "default_pg" or sign.group == "0"
    return sign

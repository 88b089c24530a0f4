"""How processes ended, in the words of torchrun, mp.spawn, mpirun, Slurm, shells and CI."""

import re
import signal

from gpuwatch.formats.logs.base import Line, OpenLog, Reader
from gpuwatch.model import messages
from gpuwatch.model.logs import Exit, Landmark, Raised, Speaker

_MAX_KNOWN = 1 << 15
_CODE = r"(-?\d{1,3})"
_CLOSING = re.compile(r"Sending process (\d{1,8}) closing signal")
_FAILED = re.compile(rf"failed \(exitcode: {_CODE}\) local_rank: (\d{{1,4}}) \(pid: (\d{{1,8}})\)")
_TITLE = re.compile(r"(?:\S*/)?(\S{1,200}) FAILED$")
_HOST = re.compile(r"host +: (\S{1,255})$")
_RANK = re.compile(r"rank +: (\d{1,7}) \(local_rank: (\d{1,4})\)")
_EXIT = re.compile(rf"exitcode +: {_CODE} \(pid: (\d{{1,8}})\)")
_SPAWN = re.compile(
    r"Exception: process (\d{1,7}) terminated with (?:signal (SIG\w+)|exit code (\d{1,3}))"
)
_MPIRUN = re.compile(
    r"noticed that process rank (\d{1,7}) with PID (\d{1,8}) on node (\S{1,255}) exited on"
    r"(?: signal (\d{1,2}))?"
)
_WRAPPED = re.compile(r"signal (\d{1,2}) \(")  # Open MPI 5 puts this on the next line
_SRUN = re.compile(
    rf"srun: error: (\S{{1,255}}): tasks? ([\d,-]{{1,400}}): "
    rf"(?:({messages.SIGNAL_TEXT})|Exited with exit code (\d{{1,3}})|(Out Of Memory))"
)
_SLURM_OOM = re.compile(
    r"error: (?:Detected \d+ oom[-_]kill event|.{0,40}[Ee]xceeded .{0,20}memory limit)"
)
_SLURM_END = re.compile(
    r"\*\*\* (?:JOB|STEP) \S+ (?:ON (\S+) )?CANCELLED AT \S+ (?:DUE TO ([A-Z ]+))?"
)
_SHELL = re.compile(
    rf"(?:.{{1,300}}: line \d+: +(\d{{1,8}}) ({messages.SIGNAL_TEXT})(?: |$)"
    rf"|(?:\[\d+\]\+? +(?:\d+ )?)?({messages.SIGNAL_TEXT})(?: +\(core dumped\)|$))"
)
_WRAPPER = re.compile(
    r"(?:Process completed with exit code|ERROR: script returned exit code|exits with return code ="
    r"|Exited with code exit status|ERROR: Job failed: (?:command terminated with )?exit code)"
    rf" {_CODE}\b"
)
# In the report that LSF, PBS or a Slurm site's epilogue adds to a job's output.
_REPORTED = re.compile(
    rf"Exited with exit code {_CODE}\.$|State: FAILED \(exit code {_CODE}\)"
    rf"|(?:Job )?Exit[ _](?:[Ss]tatus|Code) *[:=] *{_CODE}(?:$| \()"
)
_REPORTED_SIGNAL = re.compile(r"Exited with signal termination: (?:[A-Za-z ]+)?(\d{1,2})")
_WORLD = re.compile(
    r"\b(?:[Ww]orld[ _]size|WORLD_SIZE)['\"]?[ :=]{1,4}(\d{1,6})\b"
    r"|Gloo\] Rank \d+ is connected to (\d{1,6}) peer| n[Rr]anks (\d{1,6}) "
)
_SIGNAL_CUES = [
    f"{text}{end}"
    for text in messages.SIGNAL_TEXTS
    for end in ("\n", "  ", " python", " torchrun", "\x1b")
]


class Launchers(Reader):
    CUES = (
        *("closing signal", "death signal", "(exitcode: ", "ChildFailedError", "(local_rank: "),
        *("Root Cause (first", "terminated with ", "with PID ", "srun: error: ", "CANCELLED AT"),
        *("srun: Terminating", "error: Detected ", "xceeded job memory", "xceeded step memory"),
        *("(core dumped)", " exit code ", "code exit status", "exits with return", *_SIGNAL_CUES),
        *("Exit Status", "Exit status", "Exit_status", "Exit Code", "State: FAILED"),
        "Exited with signal",
    )
    PATIENCE = 40

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._by_pid: dict[tuple[Speaker, int], Exit] = {}
        self._closing: set[tuple[Speaker, int]] = set()
        self._entries: dict[Speaker, Exit] = {}  # the entry of torchrun's summary being read
        self._root: set[Speaker] = set()
        self._ending_at = 0  # the line at which Slurm began to end a step
        self._failed_at = 0  # the last line at which torchrun reported a process's end
        self._wrapped: Exit | None = None

    @property
    def _ending(self) -> bool:
        return self._ending_at > self.log.started_at

    def _launched(self, line: Line) -> None:
        self._failed_at = line.number
        self.log.mark(Landmark.LAUNCHED, line)

    def read(self, line: Line) -> None:
        if len(self._by_pid) + len(self._closing) > _MAX_KNOWN:
            self._by_pid.clear()
            self._closing.clear()
        if not self._torch(line) and not self._slurm(line):
            self._others(line)

    def _torch(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if match := _CLOSING.search(text):
            if (stream, int(match[1])) not in self._closing:
                self._launched(line)
            self._closing.add((stream, int(match[1])))
        elif match := _FAILED.search(text):
            sign = Exit(form="torchrun", code=int(match[1]), local_rank=int(match[2]), first=True)
            sign.pid = int(match[3])
            self._by_pid[stream, sign.pid] = self.log.add(sign, line)
            self._launched(line)
        elif "ChildFailedError" in text:
            self._root.discard(stream)
            self.expect_more()
        elif "death signal, shutting down" in text:
            self.log.mark(Landmark.SIGNALLED, line)
        elif text.startswith("Root Cause (first"):
            self._root.add(stream)
            self.expect_more()
        elif match := _SPAWN.search(text):
            code = -(messages.signal_named(match[2]) or 0) if match[2] else int(match[3])
            self.log.add(Exit(form="spawn", code=code, local_rank=int(match[1]), first=True), line)
        else:
            return self._summary(line)
        return True

    def _summary(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        entry = self._entries.get(stream)
        if match := _HOST.match(text):
            self._entries[stream] = Exit(form="torchrun", host=match[1])
        elif match := _RANK.match(text):
            host = entry.host if entry and entry.pid is None else None
            rank, local_rank = int(match[1]), int(match[2])
            self._entries[stream] = Exit(
                form="torchrun", host=host, rank=rank, local_rank=local_rank
            )
        elif entry is not None and (match := _EXIT.match(text)):
            entry.code, entry.pid = int(match[1]), int(match[2])
            entry.first = stream in self._root
            entry.ended_by_launcher = (stream, entry.pid) in self._closing
            if known := self._by_pid.pop((stream, entry.pid), None):
                known.rank, known.host = entry.rank, entry.host
            else:
                self.log.add(entry, line)
                if not entry.ended_by_launcher:
                    self._launched(line)
        elif self.busy and (match := _TITLE.match(text)):
            self.log.title = match[1]
        elif entry is not None and (text.startswith('File "') or "Error" in text):
            # With @record the entry holds the rank's traceback, which may just have ended.
            last = self.log.signs[-1] if self.log.signs else None
            if isinstance(last, Raised) and last.form == "recorded" and last.end == line.number:
                last.rank = entry.rank
        else:
            return False
        self.expect_more()
        return True

    def _slurm(self, line: Line) -> bool:
        text = line.text
        if match := _SRUN.search(text):
            name = "Killed" if match[5] else match[3]
            code = -messages.SIGNAL_TEXTS[name] if name else int(match[4])
            for task in _tasks(match[2]):
                sign = Exit(
                    form="srun", code=code, task=task, host=match[1], ended_by_launcher=self._ending
                )
                sign.out_of_memory = bool(match[5])
                self.log.add(sign, line)
        elif "srun: Terminating" in text:
            self._ending_at = line.number
        elif _SLURM_OOM.search(text):
            sign = Exit(form="slurm", code=-signal.SIGKILL, out_of_memory=True, message=text)
            self.log.add(sign, line)
        elif match := _SLURM_END.search(text):
            reason = (match[2] or "").strip().lower()
            if reason in ("time limit", "node failure"):
                self.log.add(Exit(form="slurm", code=-signal.SIGTERM, message=reason), line)
            # srun cancels the step by itself once a task has failed, so only a cancellation with no
            # failure before it is marked.
            if not self._ending and self._failed_at <= self.log.started_at:
                self.log.mark(Landmark.SIGNALLED if reason else Landmark.CANCELLED, line)
            self._ending_at = line.number
        else:
            return False
        return True

    def _others(self, line: Line) -> None:
        text = line.text
        if match := _MPIRUN.search(text):
            sign = Exit(form="mpirun", code=-int(match[4] or 0), rank=int(match[1]), first=True)
            sign.pid, sign.host = int(match[2]) or None, match[3]
            self._wrapped = self.log.add(sign, line)
            self.expect_more(2)
        elif self._wrapped and not self._wrapped.code and (match := _WRAPPED.match(text)):
            self._wrapped.code = -int(match[1])
        elif match := _SHELL.match(text):
            code, pid = -messages.SIGNAL_TEXTS[match[2] or match[3]], match[1] and int(match[1])
            if code != -signal.SIGTERM and (line.indent < 2 or pid):
                sign = Exit(
                    form="shell", code=code, pid=pid or None, ended_by_launcher=self._ending
                )
                self.log.add(sign, line)
        elif (match := _WRAPPER.search(text)) and (code := int(match[1])):
            self.log.add(Exit(form="wrapper", code=_with_signal(code)), line)
        elif (match := _REPORTED.match(text)) and (code := int(match[1] or match[2] or match[3])):
            # PBS's own failures to run a job are negative, and are no signals.
            self.log.add(Exit(form="scheduler", code=_with_signal(abs(code))), line)
        elif match := _REPORTED_SIGNAL.match(text):
            self.log.add(Exit(form="scheduler", code=-int(match[1])), line)

    def close(self) -> None:
        self._entries.clear()
        self._root.clear()
        self._wrapped = None


class WorldSize(Reader):
    CUES = ("orld size", "orld_size", "WORLD_SIZE", "[Gloo] Rank ", " nranks ", " nRanks ")

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._largest = 0, 0  # the line at which the run began, and the run's largest size so far

    def read(self, line: Line) -> None:
        for match in _WORLD.finditer(line.text):
            size = int(match[1] or match[3] or int(match[2]) + 1)
            if (self.log.started_at, size) > self._largest:
                self._largest = self.log.started_at, size
                self.log.mark(Landmark.SIZE, line, size)


def _with_signal(status: int) -> int:
    """Turns an exit status that stands for a signal into minus that signal.

    A shell adds 128 to the signal that ended its command, and PBS adds 256.
    """
    return -(status % 128) if status > 128 and 0 < status % 128 < 32 else status


def _tasks(text: str) -> list[int]:
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text):
        tasks += range(int(first), int(last or first) + 1)[: 1024 - len(tasks)]
    return tasks

"""A dying process's own reports: faulthandler, UCX, Open MPI, absl, MXNet, c10 and terminate."""

import re
import signal
from collections.abc import Hashable

from gpuwatch.formats.logs.base import MAX_FRAMES, MAX_MESSAGE, MAX_THREADS, Line, OpenLog, Reader
from gpuwatch.formats.logs.errors import continues
from gpuwatch.formats.logs.frames import native_frame
from gpuwatch.formats.logs.python import HEAD_LINES, python_frame
from gpuwatch.model import messages
from gpuwatch.model.logs import Fault, Standstill, Thread
from gpuwatch.model.stacks import Frame

_MAX_OPEN = 1 << 12
_FIRST_LINES = 3  # a report that starts within this many lines of the top may have lost its heading
# A test's name or a grep command may quote these words, so they count only at the end of a line.
_FATAL = re.compile(r"(?<![\[\"'`])Fatal Python error: ([^\"'`\]]{1,300})$")
_TIMER = re.compile(r"(?<!\w)Timeout \((\d{1,4}:\d\d:\d\d)(?:\.\d+)?\)!$|\+{5} Timeout \+{5}")
_THREAD = re.compile(
    r"(?:(Current thread|Thread) 0x[0-9a-f]+(?: \[(.{0,64})\])?|Stack) \(most recent call first\)"
)
_TIMER_THREAD = re.compile(r"~+ Stack of (.{1,100}) \(\d+\) ~+$")  # as pytest-timeout prints it
_PROCESS = re.compile(r"\[([\w.-]{1,255}): *(\d{1,8}) *(?::\w{1,8}(?:: *\d{1,8} *)?)?\] *")
_UCX = re.compile(r"Caught signal (\d{1,2}) \((.*)\)")
_UCX_FATAL = re.compile(r"\S+:\d+ +(Assertion `.*|Fatal: .*|Bug: .*)")
_ADDRESS = re.compile(r"at address:? (0x[0-9a-f]{1,16}|\(nil\))")
_MPI_SIGNAL = re.compile(r"Signal: .{1,40} \((\d{1,2})\)")
_ABSL = re.compile(
    r"\*\*\* (SIG[A-Z]{3,4}) (?:\(@(0x[0-9a-f]{1,16})\) )?received (?:at time|by PID)"
)
_MXNET = re.compile(rf"(?:Fatal Error: ({messages.SIGNAL_TEXT})|(Segmentation fault): 11)$")
_TERMINATE = re.compile(
    r"terminate called (?:after throwing an instance of '(.{1,300}?)'|without an active exception)"
)
_WATCHDOG = re.compile(r"watchdog thread terminated with exception: (.*)")
_DEFAULT_GROUP = re.compile(r"\(default_pg\) Rank (\d{1,7})\]|\[PG 0 Rank (\d{1,7})\]")
_HEAP = re.compile(
    r"\b(?:free|malloc|munmap_chunk)\(\): .+|double free or .+|corrupted (?:size|double).+"
)


class Faults(Reader):
    CUES = (
        *("Fatal Python error: ", "Timeout (", "+ Timeout +", "(most recent call first)"),
        *("Caught signal ", "Process received signal", "==== backtrace", "*** SIG"),
        *("Segmentation fault: 11", "Fatal Error: ", "terminate called "),
        *("thread terminated with exception", "  Assertion `", "Check failed: ", ": F "),
    )
    PATIENCE = 60
    READS_HEAD = True

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._open: dict[Hashable, Fault] = {}

    def read(self, line: Line) -> None:
        text, stream = line.text, line.speaker.stream
        process = _PROCESS.search(text, 0, 400) if "]" in text else None
        if process and self._of_process(line, process, text[process.end() :]):
            return
        if (fault := self._open.get(stream)) and self._continue(line, fault):
            self.expect_more()
        elif fault := _beginning(line):
            self._start(line, stream, fault)
        elif line.number <= HEAD_LINES and not self.log.signs:
            self._without_beginning(line)

    def _start(self, line: Line, key: Hashable, fault: Fault) -> Fault:
        if len(self._open) >= _MAX_OPEN:
            self.close()
        self._open[key] = self.log.add(fault, line)
        self.expect_more()
        return fault

    def _of_process(self, line: Line, process: re.Match[str], text: str) -> bool:
        """Reads a line of a UCX or Open MPI report, and returns whether the line was one.

        Both name the host and the pid. Open MPI does so on every line, and the lines of different
        processes interleave, so its reports are looked up by host and pid.
        """
        host, pid = process[1], int(process[2])
        if match := _UCX.match(text):
            number = int(match[1])
            fault = Fault(form="ucx", signal=number, harmless=number in (1, 2, 15))
            # When a handler raises the signal again, UCX prints the sender's pid as the address.
            fault.address = None if "tkill" in match[2] else _address(match[2])
        elif match := _UCX_FATAL.match(text):
            fault = Fault(form="ucx", signal=signal.SIGABRT, message=match[1])
        elif text.startswith("*** Process received signal"):
            self._start(line, (host, pid), Fault(form="mpi", host=host, pid=pid))
            return True
        elif known := self._open.get((host, pid)):
            self._continue_mpi(text, known)
            return True
        else:
            return False
        fault.host, fault.pid = host, pid
        self._start(line, line.speaker.stream, fault)
        return True

    def _continue_mpi(self, text: str, fault: Fault) -> None:
        self.expect_more()
        if match := _MPI_SIGNAL.match(text):
            fault.signal = int(match[1])
        elif text.startswith("Signal code:"):
            fault.error = "raised" if "(-6)" in text else ""
        elif text.startswith("Failing at address"):
            fault.address, fault.error = None if fault.error else _address(text), ""
        elif (frame := native_frame(text)) and len(fault.frames) < MAX_FRAMES:
            fault.frames.append(frame)

    def _continue(self, line: Line, fault: Fault) -> bool:
        text = line.text
        if fault.form in ("faulthandler", "timer"):
            if (thread := _thread(text)) is not None:
                if len(fault.threads) >= MAX_THREADS:
                    # Make room by dropping an early thread, as the main thread is printed last.
                    del fault.threads[fault.threads[0].current]
                if thread.current and fault.doubtful:
                    fault.threads = [each._replace(current=False) for each in fault.threads]
                    fault.doubtful = fault.line > _FIRST_LINES
                fault.threads.append(thread)
                return True
            backwards = fault.error == "pytest-timeout"
            if fault.threads and (backwards or ", in " not in text) and (frame := _python(text)):
                frames = fault.threads[-1].frames
                if len(frames) < MAX_FRAMES:
                    frames.insert(0 if backwards else len(frames), frame)
                return True
            if text.startswith("Extension modules"):
                fault.doubtful = False
                del self._open[line.speaker.stream]
                return True
            if not text.startswith("Binary file"):
                return False
        elif fault.form == "terminate" and "what():" in text and not fault.message:
            _describe(fault, text.partition("what():")[2].strip())
            return True
        elif fault.form in ("terminate", "watchdog") and continues(fault.message, text):
            fault.message = f"{fault.message} {text}"[:MAX_MESSAGE]
            return True
        if "0x" not in text or (frame := native_frame(text)) is None:
            return False
        if text.startswith(("frame #0:", "0 ")) and fault.frames:
            # A second stack begins here, so the report is complete. That happens when the watchdog
            # rethrows its error, and when processes with no prefix print over each other.
            del self._open[line.speaker.stream]
        elif len(fault.frames) < MAX_FRAMES:
            fault.frames.append(frame)
        return True

    def _without_beginning(self, line: Line) -> None:
        """Reads one of the first lines of a log that begins in the middle of a crash report."""
        text, stream = line.text, line.speaker.stream
        at_once = line.number <= _FIRST_LINES
        if (thread := _thread(text)) and (at_once or text.startswith("Current")):
            fault = Fault(form="faulthandler", threads=[thread])
            self._start(line, stream, fault).doubtful = not (at_once and thread.current)
        elif text.startswith("==== backtrace"):
            self._start(line, stream, Fault(form="ucx"))
        elif at_once and "/libucs." in text and (frame := native_frame(text)):
            self._start(line, stream, Fault(form="ucx", frames=[frame]))
        elif text.startswith("what():"):
            fault = Fault(form="terminate", signal=signal.SIGABRT)
            _describe(self._start(line, stream, fault), text.partition("what():")[2].strip())
        elif at_once and ", in " not in text and (frame := _python(text)):
            threads = [Thread(True, None, [frame])]
            self._start(line, stream, Fault(form="faulthandler", threads=threads, doubtful=True))

    def close(self) -> None:
        self._open.clear()


def _beginning(line: Line) -> Fault | None:
    text = line.text
    if "Fatal Python" in text and (match := _FATAL.search(text)):
        name = next((name for name in messages.SIGNAL_TEXTS if match[1].startswith(name)), None)
        if name is None:
            return Fault(form="faulthandler", signal=signal.SIGABRT, message=match[1])
        heap = _HEAP.search(line.before.decode(errors="replace")) if name == "Aborted" else None
        said = heap[0] if heap else ""
        return Fault(form="faulthandler", signal=messages.SIGNAL_TEXTS[name], message=said)
    if "Timeout " in text and (match := _TIMER.search(text)):
        return Standstill(
            form="timer", message=match[1] or "", error="" if match[1] else "pytest-timeout"
        )
    if "*** SIG" in text and (match := _ABSL.search(text)):
        address = int(match[2], 16) if match[2] and match[1] != "SIGABRT" else None
        number = messages.signal_named(match[1])
        return Fault(form="absl", signal=number, address=address, harmless=match[1] == "SIGTERM")
    if match := _MXNET.match(text):
        return Fault(form="mxnet", signal=messages.SIGNAL_TEXTS[match[1] or match[2]])
    if "terminate called" in text and (match := _TERMINATE.search(text)):
        if text[: match.start()].endswith(("[", '"', "'", "`")):
            return None
        return Fault(form="terminate", signal=signal.SIGABRT, error=match[1] or "")
    if "thread terminated" in text and (match := _WATCHDOG.search(text)):
        fault = Fault(form="watchdog", signal=signal.SIGABRT)
        _describe(fault, text)
        fault.message = match[1]
        return fault
    if line.level == "F" and text:  # glog and the loggers derived from it abort after any such line
        return Fault(form="check", signal=signal.SIGABRT, message=text)
    return None


def _describe(fault: Fault, what: str) -> None:
    if group := _DEFAULT_GROUP.search(what):
        fault.rank = int(group[1] or group[2])
    inner = _WATCHDOG.search(what)
    fault.message = (inner[1] if inner else what)[:MAX_MESSAGE]


def _thread(text: str) -> Thread | None:
    if "call first" in text and (match := _THREAD.search(text)):
        return Thread(match[1] != "Thread", match[2], [])
    if match := _TIMER_THREAD.match(text):
        return Thread(match[1] == "MainThread", match[1], [])
    return None


def _python(text: str) -> Frame | None:
    return python_frame(text) if 'File "' in text else None


def _address(text: str) -> int | None:
    match = _ADDRESS.search(text)
    return None if match is None else 0 if match[1] == "(nil)" else int(match[1], 16)

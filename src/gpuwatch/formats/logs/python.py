"""Python's tracebacks, and the lines around them that say whether the job went on."""

import functools
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatch.formats.logs.base import MAX_FRAMES, MAX_MESSAGE, Line, OpenLog, Reader
from gpuwatch.formats.logs.errors import continues, says_more, unmixed
from gpuwatch.model import messages
from gpuwatch.model.logs import Raised, Speaker
from gpuwatch.model.stacks import Frame

HEAD_LINES = 120  # how many of a log's first lines may belong to a report whose start was cut off
# Distances in lines: how soon after a traceback a word of a retry must come, how long later lines
# may still add to a traceback, and how much buffered output may interrupt one.
_NEXT, _AFTERMATH, _BUFFERED = 4, 40, 5000
_MAX_OPEN = 1 << 14
_HEADER = re.compile(r"(Original |Exception Group )?(?<!C\+\+ )Traceback \(most recent call last\)")
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:,? in (\S{1,300}))?')
_RICH_FRAME = re.compile(r"│ (\S{1,1000}\.py):(\d{1,9}) in (\S{1,300})")
_ERROR = re.compile(r"([A-Za-z_][\w.<>]{0,200}(?:\(\w{1,80}\))?)(?:: ?(.*))?$")
_GLUED_ERROR = re.compile(r"^[^A-Z:]{1,200}?([A-Z][A-Za-z]{2,40}Error): (.*)")
# Python writes an exception's name, its colon and its message apart, so ranks can split them.
_MIXED_ERROR = re.compile(
    r"(?:^|(?<=[)\]^~]))((?:[a-z_]\w*\.)*[A-Z][A-Za-z]{0,60}?(?:Error|Exception))\1*(?=:|$| {4})"
)
_SURELY_ERROR = re.compile(
    r"(?:Error|Exception|Interrupt|Exit|Group|StopIteration|\.error|\.timeout)(?:\(\w+\))?$"
)
_PERHAPS_ERROR = re.compile(
    rf"(?!(?:Epoch|Step|Loss|Note|Info|Train|Time|Warning|{messages.SIGNAL_TEXT})$)"
    r"(?:.*\.)?_?[A-Z]+[a-z]"
)
# A frame of an IPython traceback. A listing of the code follows each frame, and older releases give
# the line number only in that listing.
_CELL_FRAME = re.compile(
    r"(?:File )?(Cell In ?\[\d+\]|Input In \[\d+\]|<ipython-input-\S+>|\S+\.pyx?)"
    r"(?:, line (\d{1,9})|:(\d{1,9}))?(?:,? in (<[^>]+>|[\w.<>]{1,300}).*)?$"
)
_CELL_LINE = re.compile(r"-*> +(\d{1,9})")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = re.compile(rb"Exception ignored|--- Logging error|Error in atexit|Traceback of forward")
_EXCUSED = re.compile(
    r"retrying|will retry|falling back|continuing|skipping|ignoring|non-?fatal|recovered", re.I
)
_WARNED = re.compile(r"\bWARN(?:ING)?\b|\bINFO\b|\bDEBUG\b")
_ANNOUNCED = re.compile(
    r"\b(?:ERROR|CRITICAL|FATAL|[Cc]aught)\b" r"|(?:rror|xception|ailed)\b(?! in thread).*:\s*$"
)
# An error whose message goes on with the traceback of the error that it wraps, as JAX's do.
_WRAPS = re.compile(r"Error: .+: (?=Traceback \(most recent call last\):$)")
_HYDRA = "Error executing job with overrides"  # Hydra then prints the traceback, and exits
_IMPORTED = re.compile(r"-packages/(?!.*(?:main|cli|launch|run|train|server)\w*\.py$)")
_OUTERMOST = ("<module>", "_run_module_as_main")


@dataclass
class _Block:
    line: Line
    raised: Raised
    frames: list[Frame] = field(default_factory=list)  # outermost first
    # An unknown prefix on each of its lines, learnt from its header.
    margin: re.Pattern[str] | None = None
    indent: int = 0  # the indentation of its frames
    inside: bool = True  # its last line was indented
    interrupted: int = 0  # lines of other output within it
    twins: int = 0  # other tracebacks, with no prefix, that are mixed up with it
    has_an_error: bool = False  # one of the mixed tracebacks has reached its error line
    earlier: Raised | None = None  # the exception before this one in a chain of exceptions
    # The frames in which a worker's error was raised again.
    outer: list[Frame] = field(default_factory=list)
    after: int | None = None  # lines seen since it ended
    warned: bool = False  # the line before it was logged as a warning or at a lower level
    chained: bool = False
    sources: set[str] = field(default_factory=set)  # the lines of code that it quotes, if mixed
    cell: str | None = None  # the error that heads IPython's traceback, and ends it


@functools.lru_cache(4096)
def python_frame(text: str) -> Frame | None:
    if match := _FRAME.search(text) or _RICH_FRAME.match(text):
        return Frame(match[3] or "<module>", match[1], int(match[2]))
    return None


class Tracebacks(Reader):
    CUES = (
        *("(most recent call last)", "terminated with the following error", "Error: CUDA"),
        *("Error: HIP", "MemoryError: ", "Error: DataLoader", "Error: [", "SyntaxError: "),
        *("IndentationError: ", _HYDRA, ", in <module>"),
    )
    READS_HEAD = True

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._open: dict[Speaker, _Block] = {}
        self._spawned: int | None = None
        self._may_be_cut = True
        self._fatal_until = 0  # a traceback that begins by this line is known to end its process
        self._wordless: Raised | None = None  # a mixed traceback whose message may still follow

    def read(self, line: Line) -> None:
        text, block = line.text, self._open.get(line.speaker)
        if (wordless := self._wordless) and line.number - wordless.end <= _NEXT:
            is_its_message = not wordless.message and text.lstrip("^~").startswith(": ")
            wordless.message += text.strip(": ^~")[:MAX_MESSAGE] * is_its_message
        if text.startswith(_HYDRA):
            self._fatal_until = line.number + 2
        if "Traceback (most" in text and (header := _HEADER.search(text)):
            if block and block.after is None and (wrapping := _WRAPS.search(text)):
                self._continue(line._replace(text=text[: wrapping.end()]), block)
                line = line._replace(text=f"Original {header[0]}:")
                header = _HEADER.search(line.text) or header
            elif block and block.after is None and _MIXED_ERROR.match(text):
                block.raised.mixed = True  # another traceback's header is on this one's error line
                self._continue(line, block)
                line, header = line._replace(text=header[0]), _HEADER.search(header[0]) or header
            self._begin(line, header, block)
        elif "-- Process " in text and (match := _SPAWNED.search(text)):
            self._spawned = int(match[1])
        elif block is not None and block.after is None:
            self._continue(line, block)
        elif block is not None and self._aftermath(line, block):
            pass
        elif self._begins_inside(line):
            self._start(line, _Block(line, Raised(form="cut", line=line.number)))
            self._continue(line, self._open[line.speaker])
        elif "Error: " in text:
            self._bare(line)

    def _begins_inside(self, line: Line) -> bool:
        """Whether the line begins a traceback that has lost its header.

        The log may be cut, or the header may have gone to a progress bar's line and been erased.
        """
        function = ", in " if line.number <= HEAD_LINES else ", in <module>"
        return self._may_be_cut and line.text.startswith('File "') and function in line.text

    def _start(self, line: Line, block: _Block) -> None:
        if len(self._open) >= _MAX_OPEN:
            self.close()
        self._open[line.speaker] = block
        self.expect_more()

    def _begin(self, line: Line, header: re.Match[str], previous: _Block | None) -> None:
        before = line.text[: header.start()]
        ranked = line.speaker.rank is not None
        unfinished = previous and previous.after is None and not previous.has_an_error
        if previous and unfinished and previous.raised.form != "cut" and not ranked:
            previous.twins += line.text.count("Traceback (most")
            previous.raised.mixed = True
            return
        self._may_be_cut = self._may_be_cut and ranked
        raised = Raised(form="python", line=line.number, rank=self._spawned)
        logged = bool(line.level or _WARNED.search(before) or "ERROR" in before)
        raised.uncaught = self._spawned is not None or (ranked and not logged)
        if before.startswith("traceback :"):  # torchrun's summary, with @record
            raised.form, raised.uncaught = "recorded", True
        raised.harmless = bool(_IGNORED.search(line.before)) or "Warning" in before
        context = line.before.decode(errors="replace") + before
        raised.excused = line.level in ("W", "I", "D") or bool(_EXCUSED.search(context))
        raised.uncaught |= line.number <= self._fatal_until
        raised.logged = logged or bool(_ANNOUNCED.search(context))
        block = _Block(line, raised, margin=_margin(before))
        if not line.text.endswith(":") and (cell := _ERROR.match(before.strip())):
            block.cell, block.margin, raised.uncaught = cell[1], None, True
        block.warned = bool(_WARNED.search(context))
        block.twins = line.text.count("Traceback (most") - 1
        raised.mixed = block.twins > 0 or bool(previous and previous.after is None and not ranked)
        if previous and previous.after is not None:
            # Of the exceptions in a group, the first is reported in place of the group.
            grouped = before.strip() == "|" and not previous.chained
            if header[1] == "Original " or (grouped and previous.raised.error.endswith("Group")):
                block.outer = previous.raised.frames
            elif grouped:
                raised.harmless = True
            if previous.chained or block.outer:
                block.earlier = earlier = previous.raised
                raised.rank = earlier.rank
                raised.form = "python" if earlier.form == "cut" else earlier.form
                raised.uncaught, raised.harmless = earlier.uncaught, earlier.harmless
                raised.excused = earlier.excused
        self._spawned = None
        self._start(line, block)

    def _continue(self, line: Line, block: _Block) -> None:
        text, indent = line.text, line.indent
        if block.margin and (margin := block.margin.match(text)):
            rest = text[margin.end() :]
            text, indent = rest.lstrip(), len(rest) - len(rest.lstrip())
        if block.cell is not None:
            self._continue_cell(line, block)
            return
        if (
            text.startswith(('File "', "│ "))
            or (block.interrupted and '  File "' in text and not _MIXED_ERROR.match(text))
        ) and (frame := python_frame(text)):
            if len(block.frames) >= MAX_FRAMES:
                del block.frames[MAX_FRAMES // 2]
            if not (block.raised.mixed and frame in block.frames):
                block.frames.append(frame)
            block.indent, block.inside = indent if text[0] in "F│" else 2, True
            self.expect_more()
            return
        block.raised.mixed |= '  File "' in text and _MIXED_ERROR.match(text) is not None
        if block.raised.mixed and (mixed := _MIXED_ERROR.search(text)):
            self._end(line, block, mixed[1], unmixed(text[mixed.end() :], mixed[1], block.sources))
            return
        deeper = indent > block.indent or text.startswith(("│", "╰"))
        match = _ERROR.match(text) if not deeper and (block.frames or ": " in text) else None
        if not match and block.interrupted and block.frames:
            match = _GLUED_ERROR.search(text)
        if match and (
            _SURELY_ERROR.search(match[1])
            or (block.inside and indent < block.indent and _PERHAPS_ERROR.match(match[1]))
        ):
            self._end(line, block, match[1], match[2] or "")
        elif text:
            block.inside = deeper
            if deeper and block.raised.mixed and len(block.sources) < MAX_FRAMES and len(text) > 5:
                block.sources.add(text)
            # A pipe can empty all of a buffered stdout between two lines of a traceback.
            block.interrupted += not deeper
            if block.interrupted < _BUFFERED:
                self.expect_more()
            abandoned = block.has_an_error and block.interrupted > _AFTERMATH
            if abandoned or (block.raised.form == "cut" and not deeper and not block.twins):
                del self._open[line.speaker]

    def _continue_cell(self, line: Line, block: _Block) -> None:
        text = line.text
        self.expect_more()
        if (error := _ERROR.match(text)) and error[1] == block.cell:
            self._end(line, block, error[1], error[2] or "")
        elif len(block.frames) < MAX_FRAMES and (frame := _CELL_FRAME.match(text)):
            function = frame[4] if frame[4] and "<cell" not in frame[4] else "<module>"
            number = frame[2] or frame[3]
            block.frames.append(Frame(function, frame[1], int(number) if number else None))
        elif block.frames and (marked := _CELL_LINE.match(text)):
            block.frames[-1] = replace(block.frames[-1], line=int(marked[1]))

    def _end(self, line: Line, block: _Block, error: str, message: str) -> None:
        raised, earlier = block.raised, block.earlier
        raised.error, raised.message, raised.end = error, message, line.number
        raised.frames = [*reversed(block.frames), *block.outer][: 2 * MAX_FRAMES]
        outermost = raised.frames[-1].function if raised.frames and raised.form != "cut" else None
        # A library that catches an error while it is imported prints from its own top level.
        imported = outermost == "<module>" and _IMPORTED.search(raised.frames[-1].file or "")
        raised.rooted = outermost in (None, *_OUTERMOST) and not imported
        raised.excused |= block.warned and not raised.rooted
        if earlier is not None and not block.outer and says_more(earlier, raised):
            if not earlier.rooted:  # its frames stop where it was caught, so add the later ones
                earlier.frames = [*earlier.frames, *raised.frames][: 2 * MAX_FRAMES]
            earlier.rooted, earlier.end = raised.rooted, raised.end
            block.raised = earlier
        else:
            self.log.add(raised, block.line)
            self._wordless = raised if raised.mixed and not message else None
            if earlier is not None:
                earlier.harmless = True
                raised.first_of_chain = earlier.first_of_chain or (None if block.outer else earlier)
        if block.twins:
            block.twins, block.has_an_error, block.interrupted = block.twins - 1, True, 0
            block.raised, block.earlier = Raised(form="python", line=raised.line, mixed=True), None
        else:
            block.after = 0
            self.expect_more(_AFTERMATH)

    def _aftermath(self, line: Line, block: _Block) -> bool:
        """Whether the line was taken as part of the traceback."""
        raised, text = block.raised, line.text
        if block.margin and (margin := block.margin.match(text)):
            text = text[margin.end() :].lstrip()
        block.after = (block.after or 0) + 1
        if text.startswith(_CHAIN):
            block.chained = True
            self.expect_more()
            return True
        if (block.after <= 4 or text.startswith("/job:")) and continues(raised.message, text):
            raised.message = f"{raised.message} {text}"[:MAX_MESSAGE]
            return True
        if raised.mixed and (late := _MIXED_ERROR.search(text)):
            # This is the error line of another of the interleaved tracebacks, which began before
            # this one ended.
            block.raised = Raised(form="python", line=raised.line, mixed=True)
            self._end(line, block, late[1], unmixed(text[late.end() :], late[1], block.sources))
            return True
        if raised.message.endswith("TorchScript interpreter."):
            # TorchScript's own listings follow, and then the error that it met.
            self.expect_more()
            block.after = 0
            if (inner := _ERROR.match(text)) and _SURELY_ERROR.search(inner[1]) and inner[2]:
                raised.message, raised.end = inner[2], line.number
            return True
        if "RayTaskError" in raised.error and (frame := python_frame(text)):
            # The task's own traceback follows, with no header, as part of the message.
            own = Raised(form="python", line=raised.line, uncaught=raised.uncaught)
            raised.harmless, own.excused = True, raised.excused
            self._start(
                line, _Block(line, own, [frame], block.margin, line.indent, outer=raised.frames)
            )
            return True
        raised.retried |= block.after <= _NEXT and _EXCUSED.search(text) is not None
        if block.after >= _AFTERMATH:
            del self._open[line.speaker]
            if not self._open:
                self.rest()
        return False

    def _bare(self, line: Line) -> None:
        """Reads an error line whose traceback was cut off, or was never printed."""
        if (match := _ERROR.match(line.text)) is None or not _SURELY_ERROR.search(match[1]):
            return
        error, message = match[1], match[2] or ""
        if (mixed := _MIXED_ERROR.match(error)) and mixed[1] != error:
            error, message = mixed[1], unmixed(message, mixed[1])
        frame = python_frame(line.before.decode(errors="replace"))
        if (
            line.number <= 3
            or error in ("SyntaxError", "IndentationError")
            or messages.GPU_TROUBLE.search(message)
            or messages.WORKER_KILLED.search(message)
            or messages.role_of(error, message) in ("timeout", "mismatch", "peer")
        ):
            raised = Raised(form="bare", error=error, message=message, end=line.number)
            raised.frames = [frame] if frame else []
            raised.excused = line.level in ("W", "I", "D") or bool(_EXCUSED.search(message))
            raised.uncaught = line.speaker.rank is not None and line.number <= HEAD_LINES
            raised.uncaught &= not raised.excused
            self._start(line, _Block(line, self.log.add(raised, line), after=0))

    def close(self) -> None:
        self._open.clear()

    def finish(self) -> None:
        """Adds the tracebacks that were still unfinished when the log ended."""
        for block in self._open.values():
            unfinished = block.after is None and block.raised.form != "cut" and not block.earlier
            if unfinished and block.frames and not self._has_twin(block):
                block.raised.frames = block.frames[::-1]
                block.raised.rooted = block.frames[0].function in _OUTERMOST
                block.raised.end = self.log.lines
                self.log.add(block.raised, block.line)

    def _has_twin(self, block: _Block) -> bool:
        return any(sign.line == block.raised.line for sign in self.log.signs[-8:])


def _margin(before: str) -> re.Pattern[str] | None:
    if before.strip() in ("+", "|"):
        return re.compile(r"\|")  # the margin of an exception group's traceback
    # A few characters before a header may be unittest's progress letters, which are not a margin.
    if not 3 < len(before.strip()) < 200:
        return None
    return re.compile(r"\d++".join(map(re.escape, re.split(r"\d+", before.rstrip()))))

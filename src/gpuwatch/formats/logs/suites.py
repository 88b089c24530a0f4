"""Failed tests, as pytest and unittest report them."""

import re

from gpuwatch.formats.logs.base import MAX_FRAMES, MAX_MESSAGE, Line, OpenLog, Reader
from gpuwatch.model.logs import FailedTest, Raised, Standstill
from gpuwatch.model.stacks import Frame

_MAX_TESTS = 4096
_NODE = r"([^\s:]{1,400}\.py(?:::[^\s\[]{1,400}(?:\[.{0,400}?\])?)?)"
_LISTED = re.compile(
    rf"(?:\[gw\d+\] \[ *\d+%\] )?(?:FAILED|ERROR) (?:\[[\d.]+s\] )?{_NODE}(?: - (.*))?$"
)
_VERBOSE = re.compile(
    r"(?=\S+::)" rf"{_NODE}(?: <- \S+)? (?:FAILED|ERROR)(?: \[[\d.]+s\])?(?: +\[[ \d%/]+\])?$"
)
_BANNER = re.compile(r"={3,} (.{1,200}?) ={3,}$")
_TOTALS = re.compile(r"(?:\d+ [a-z ]{4,20}, ){0,8}\d+ [a-z ]{4,20} in [\d.]+ ?s")
_SECTION = re.compile(r"_+ (?:ERROR (?:at \w+ of|collecting) )?([^\s_].{0,500}?) _+$")
_PLACE = re.compile(r"(\S{1,500}\.py):(\d{1,9}):(?: in (\S+)| [\w.]+)?$")
_DEFINITION = re.compile(r"(?:> +)?(?:async )?def (\w{1,200})\(")
_EXPLAINED = re.compile(r"([A-Za-z_][\w.]{0,200}): ?(.*)")
_UNITTEST = re.compile(
    r"(?:FAIL|ERROR)(?: \[[\d.]+s\])?: (\w{1,200}) \(([\w.]{1,400})\)(?: [\[(].*)?$"
)
_UNITTEST_END = re.compile(r"Ran \d+ tests? in ")


class Tests(Reader):
    CUES = (
        *(
            "FAILED",
            "FAIL: ",
            "s]: test",
            "s]: setUp",
            "ERROR: test",
            "ERROR: setUp",
            "ERROR: tearDown",
            "= FAILURES =",
        ),
        *("= ERRORS =", "= PASSES =", "= XFAILURES =", "= test session starts", "= short test"),
        *("s ===", ") ===", "m ==="),  # the totals, which may be coloured
    )
    PATIENCE = 20000  # a failure's captured output can be long

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._titled: dict[str, FailedTest] = {}
        self._current: FailedTest | None = None
        self._function: str | None = None
        self._reporting = self._captured = self._explained = False
        self._session: int | None = None  # the line at which the current pytest session began

    def read(self, line: Line) -> None:
        text = line.text
        banner = _BANNER.match(text) if text.startswith("===") else None
        if _TOTALS.match(banner[1] if banner else text):
            self._totals(text)
        elif banner:
            self._banner(line, banner[1])
        elif match := _LISTED.match(text) or _VERBOSE.match(text):
            self._listed(line, match)
        elif match := _UNITTEST.match(text):
            name = match[2] if match[2].endswith(f".{match[1]}") else f"{match[2]}.{match[1]}"
            self._test(line, name).name = self.log.test = name
            self.expect_more(400)
        elif _UNITTEST_END.match(text):
            self.rest()
        elif self._reporting and text.startswith("_") and (match := _SECTION.match(text)):
            self._current, self.log.test = self._test(line, match[1]), match[1]
            self._function, self._captured, self._explained = None, False, False
            self.expect_more()
        elif self._current is not None and not self._captured:
            self._detail(text, self._current)

    def _test(self, line: Line, title: str) -> FailedTest:
        if title not in self._titled:
            if len(self._titled) >= _MAX_TESTS:
                self._titled.clear()
            self._titled[title] = self.log.add(FailedTest(test=title), line)
        return self._titled[title]

    def _banner(self, line: Line, title: str) -> None:
        self.rest()
        if title == "test session starts":
            self._session = line.number
            self._titled.clear()
        elif title in ("FAILURES", "ERRORS", "PASSES", "XFAILURES"):
            self._reporting = title in ("FAILURES", "ERRORS")
            self.log.passing = not self._reporting
            self.expect_more()
        elif title == "short test summary info":
            self.expect_more(_MAX_TESTS)

    def _listed(self, line: Line, match: re.Match[str]) -> None:
        name, reason = match[1], match[2] if match.re is _LISTED else None
        title, bracket, parameters = (name.partition("::")[2] or name).partition("[")
        title = title.replace("::", ".") + bracket + parameters
        test = self._test(line, title)
        if test.name not in ("", name):  # the same title in another file
            test = self._test(line, name)
        test.name = name
        if reason and not test.error:
            _explain(test, reason)

    def _detail(self, text: str, test: FailedTest) -> None:
        if text.startswith("---") and " Captured " in text:
            self._captured = True
        elif text.startswith(("During handling of the above", "The above exception was")):
            test.frames, self._explained = [], False
        elif match := _DEFINITION.match(text):
            self._function = self._function or match[1]
        elif text.startswith("E  ") and not self._explained:
            _explain(test, text[1:].strip())
            self._explained = True
        elif (match := _PLACE.match(text)) and len(test.frames) < MAX_FRAMES:
            test.frames.insert(0, Frame(match[3] or self._function or "?", match[1], int(match[2])))
            self._function = None

    def _totals(self, text: str) -> None:
        """Ends a session at its line of totals. If no test failed, its errors are made harmless.

        Tests that pass may print tracebacks, or be slow enough for a timer to print their stacks.
        """
        self.rest()
        if self._session is not None and "failed" not in text and "error" not in text:
            for sign in reversed(self.log.signs):
                if sign.line < self._session:
                    break
                sign.harmless |= isinstance(sign, Raised | Standstill | FailedTest)
        self._session = None

    def close(self) -> None:
        self._current = self.log.test = None
        self._reporting = self.log.passing = False


def _explain(test: FailedTest, text: str) -> None:
    if match := _EXPLAINED.match(text):
        test.error, test.message = match[1], match[2][:MAX_MESSAGE]
    elif text.isidentifier() and text != "assert":
        test.error, test.message = text, ""
    else:
        test.error, test.message = "AssertionError", text[:MAX_MESSAGE]

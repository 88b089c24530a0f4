"""How a logged run ended without a failure, and how far it had come."""

import re
from collections.abc import Sequence

from gpuwatch.diagnosis.story.outcome import Outcome, reached
from gpuwatch.model.logs import Landmark, Log

OUTCOMES = {
    Outcome.FINISHED: "it finished",
    Outcome.AT_ITS_LAST_STEP: "its step counter reached its total",
    Outcome.GOING: "it has no error, and no end yet",
    Outcome.CANCELLED: "it was cancelled",
    Outcome.SHUT_DOWN: "it was shut down in good order",
    Outcome.BLANK: "it shows no failure, but neither work nor an end",
    Outcome.WEB_PAGE: "it is a web page, not a job's log",
    Outcome.DUMP: "it is a printed or cut recorder dump; only torch's whole file can be read",
}
_COUNTER = re.compile(
    r"""\b(epoch|(?:global_)?step|iter(?:ation)?|batch|episode|fold|round)['"]?[ :=#\[(]{0,6}"""
    r"(\d+(?:\.\d+)?)(?: ?(?:/|of) *(\d+))?",
    re.I,
)


def progress_of(logs: Sequence[Log]) -> str | None:
    """How far the run got, such as "epoch 3 of 8, step 150, 02:11:02"."""
    if (mark := reached(logs)) is None:
        return None
    counters = {name.lower(): rest for name, *rest in reversed(_COUNTER.findall(mark.text))}
    parts = [
        f"{name} {number}" + f" of {total}" * bool(total)
        for name, (number, total) in reversed(counters.items())
    ][:2]
    if mark.number is not None and (not parts or mark.what is Landmark.BAR):
        parts = [f"{mark.number} of {mark.total}" if mark.total else f"step {mark.number}"]
    time = mark.clock.partition(".")[0].removeprefix("0000-").removeprefix("00-00 ")
    return ", ".join(filter(None, [*parts, time]))

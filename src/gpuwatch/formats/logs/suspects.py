"""Lines that look like trouble, though no reader knows their form."""

import re

from gpuwatch.formats.logs.base import Line
from gpuwatch.model.logs import Suspect

# Each pattern below contains one of these words, and searching a line for them first is quicker.
_ANY = re.compile(
    "err|exception|fail|fatal|panic|critical|abort|kill|terminat|exit|return|core d|timed out|died"
    "|crash|unable|cannot|could not|denied|refused|no such|not found|memory|fault|warn|stuck|stall"
    "|deadlock|hanging|traceback|non-zero|detected|leaked"
)
_ERROR = re.compile(
    r"(?:^|[\s:\]])((?:[A-Za-z_]\w*\.)*[A-Z]\w*(?:Error|Exception)(?:\(\w+\))?): +(\S.*)"
)
_LEVEL = re.compile(
    r"(?:^|[\s\[|:=(<\"-])(?:(FATAL|CRITICAL|PANIC|ERROR)|WARN(?:ING)?|INFO|DEBUG|warn)"
    r"(?:$|[\s\]|:)>\"])"
)
_GRAVE = re.compile(
    r"(?:^|\W)(?:[Ff]atal(?: error)?|[Ee]rror|ERR|panic)(?: \w+)?[:!]|core dumped"
    r"|(?i:exit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)|return ?code)\W{1,3}[1-9]"
    r"|(?i:killed|terminated) (?:by|with|due to)|[Aa]ssertion .*failed|\bFAILED\b|\bAbort(ing|ed)\b"
    r"|CrashLoopBackOff|BAD TERMINATION|command not found|\*\*\* .*(?:rror|detected)|Test .*failure"
    r"|non-zero (?:exit|status)|(?i:\bMPI_Abort|out of memory|segmentation fault)|Permission denied"
    r"|Traceback \(most recent call last"
)
_WORRYING = re.compile(
    r"(?i:\b(?:failed|failure|timed out|died|crashed|unable to|cannot|could not|denied|refused)\b)"
    r"|No such file|\b[Ee]rror\b"
)
# Programs only warn of these, as they can't know that the wait will never end.
_OMINOUS = re.compile(
    r"NCCL WARN" r"|(?i:\b(?:is stuck|be stuck|stalled|deadlock(?:ed)?|hanging|timed out after)\b)"
)
_HARMLESS = re.compile(
    r"(?i:retry|retries|falling back|fall ?back|will use|using .{1,40} instead|ignor(?:ed|ing)"
    r"|skipping|continuing|non-?fatal"
    r"|\b(?:0|no|without) (?:errors?|fail)|(?:errors?|fail\w+)\W{1,3}0\b"
    r"|deprecat|error[ _](?:rate|bar|bound)|(?:squared|absolute|relative|test|val\w*)[ _]error)"
    r"|Warning\b|Unable to register cu|PASSED|XFAIL|SKIPPED|\bok$|pip's dependency|ld\.so: object"
    r"|^\+|Failed to open lib|Could not (?:find real path|load dynamic|find Tensor)|is unstuck"
    r"|[Ss]low_?[Oo]peration|took a while|Very slow compile|oneDNN|Abort COMPLETE"
    r"|The operation took|is taking (?:a while|> )|Trying algorithm|error resolved|is not a failure"
    r"|(?i:error)\W{1,3}\d+\.\d|^wandb: (?!.*(?:errored|api_key|crashed))"
)
# A program that ends in good order leaves neither of these.
_ABRUPT = re.compile(r"^Terminated$|resource_tracker: There appear to be \d+ leaked")


def is_calm(text: str) -> bool:
    """Whether a line says that it is at most a warning, or that the problem was dealt with."""
    said = _LEVEL.search(text, 0, 160)
    return bool(_HARMLESS.search(text) or (said and not said[1]))


def suspect_in(line: Line) -> Suspect | None:
    text = line.text
    if line.indent >= 4 or not (line.level in ("E", "F", "C") or _ANY.search(text.lower())):
        return None
    if _ABRUPT.search(text):
        return Suspect(form="shell", gravity=2, text=text)
    if text.startswith(("File ", "frame #", "#", "│")) or _HARMLESS.search(text):
        return None
    said = _LEVEL.search(text, 0, 160)
    grave = line.level in ("E", "F", "C") or (not line.level and said is not None and bool(said[1]))
    calm = not grave and bool(line.level or said)
    if not calm and (error := _ERROR.search(text)):
        return Suspect(gravity=3, error=error[1], message=error[2], text=text)
    if grave or (not calm and _GRAVE.search(text)):
        return Suspect(gravity=2, text=text)
    if _OMINOUS.search(text) or (not calm and _WORRYING.search(text)):
        return Suspect(gravity=1, text=text)
    return None

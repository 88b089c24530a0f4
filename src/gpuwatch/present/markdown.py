"""An incident, or a set of stacks, as Markdown for a bug report."""

import re
from collections.abc import Iterable, Sequence

from gpuwatch import __version__
from gpuwatch.model.incidents import Incident
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.model.text import one_line, who
from gpuwatch.present.incidents import facts, rank_lines, stderr_tail
from gpuwatch.present.lines import Line, columns
from gpuwatch.present.machine import gpu_lines
from gpuwatch.present.stacks import stack_lines

# The characters to escape. An underscore inside a word is never markup, so it is left alone. "#"
# and "@" are escaped because they would link to an issue or mention a person.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#@$]|(?<![^\W_])_|_(?![^\W_])")


def _prose(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _section(title: str, lines: Iterable[Line]) -> list[str]:
    if not (text := "\n".join(line.text for line in lines).rstrip()):
        return []
    # The fence is longer than any run of backticks inside it, so that a job's text can't close the
    # block.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"## {title}", f"{fence}text\n{text}\n{fence}"]


def _document(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join((f"# {_prose(title)}", *blocks, f"Reported by gpuwatch {__version__}.\n"))


def incident_markdown(incident: Incident) -> str:
    places = [
        f"- **Where:** {_prose(f'{who([(culprit.rank, culprit.pid)])} at {culprit.frame}')}"
        for culprit in incident.culprits[:8]
        if culprit.frame
    ]
    blocks = [
        "\n".join((*places, f"- **Advice:** {_prose(incident.advice)}")),
        *_section("Ranks", rank_lines(incident.ranks, incident.culprits)),
        *_section("Evidence", map(Line, columns(list(facts(incident).items())))),
        *_section("GPUs", gpu_lines(incident.gpus)),
        *_section("Stacks", stack_lines(incident.stacks, incident.culprits)),
        *_section("stderr", map(Line, stderr_tail(incident))),
    ]
    return _document(f"{incident.severity.upper()}: {incident.summary}", blocks)


def stacks_markdown(title: str, stacks: Sequence[ProcessStack], first: int) -> str:
    return _document(title, _section("Stacks", stack_lines(stacks, {first})))

"""Finds where a job was rerun, in a log that has no line to mark the new start.

The evidence is two failures that can't both belong to one run.
"""

import itertools
from collections.abc import Iterator

from gpuwatch.diagnosis.story import signs
from gpuwatch.model.logs import Exit, Log, Raised, Sign
from gpuwatch.model.messages import role_of


def starts_of_reruns(log: Log) -> set[int]:
    """The lines at which a later run must have begun."""
    return {*_after_a_launcher(log), *_of_one_script(log)}


def _after_a_launcher(log: Log) -> Iterator[int]:
    """Yields the first line of each rerun that a repeated report by torchrun shows.

    A node's torchrun reports its first failure once and then ends, so a second report belongs to a
    new run.
    """
    ended_at: dict[int, int] = {}  # the last line of each node's report, by the node's first rank
    speaking: int | None = None
    for sign in sorted(filter(signs.ends_a_process, log.signs), key=lambda each: each.line):
        if (node := _node_of(sign)) is not None:
            if node in ended_at:
                yield ended_at[node] + 1
                ended_at.clear()
            speaking = node
        elif not (signs.is_a_launchers_word(sign) or sign.form == "recorded"):
            speaking = None
        if speaking is not None:
            ended_at[speaking] = sign.last_line


def _node_of(sign: Sign) -> int | None:
    first = isinstance(sign, Exit) and sign.form == "torchrun" and sign.first and sign.host
    known = first and sign.rank is not None and sign.local_rank is not None
    return (sign.rank or 0) - (sign.local_rank or 0) if known else None


def _of_one_script(log: Log) -> Iterator[int]:
    """Yields the first line of each rerun that two different fatal tracebacks show.

    One process dies only once, and all ranks of one run have the same source code.
    """
    fatal = [
        each
        for each in log.of(Raised)
        if each.error and not each.logged and each.test is None
        if (each.rooted and each.frames) or _is_syntax_error(each)
        if role_of(each.error, each.message) == "own"
        if all(frame.file != "<string>" for frame in each.frames[-1:])
    ]
    named = any(s.rank is not None or s.pid or s.form in ("torchrun", "srun") for s in log.signs)
    alone = not named and not any(each.mixed for each in fatal) and (log.world_size or 1) == 1
    for one, other in itertools.pairwise(fatal):
        if _is_syntax_error(one) or _is_syntax_error(other):
            again = _is_syntax_error(one) != _is_syntax_error(other)
        else:
            again = one.frames[-1].file == other.frames[-1].file
            again &= (one.error, one.frames[0]) != (other.error, other.frames[0])
            again &= alone or _was_edited(one, other)
        if again and other.line > one.end:
            yield one.end + 1


def _is_syntax_error(raised: Raised) -> bool:
    """Whether it is a syntax error in the script itself, for which Python prints no traceback."""
    return raised.form == "bare" and raised.error in ("SyntaxError", "IndentationError")


def _was_edited(one: Raised, other: Raised) -> bool:
    # The script's outermost call is on another line than before, so the script was edited in
    # between.
    callees = [frame.function for each in (one, other) for frame in each.frames[-2:-1]]
    return callees == ["main", "main"] and one.frames[-1].line != other.frames[-1].line

"""Repairs tracebacks that are interleaved, as ranks wrote them at once with no rank prefix."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gpuwatch.model.logs import Raised


def untangled(tracebacks: Sequence[Raised]) -> Sequence[Raised]:
    """Repairs tracebacks that ranks wrote over each other.

    All copies of one kind of error get the commonest message, and the fullest stack.
    """
    if not any(each.mixed for each in tracebacks):
        return tracebacks
    nameless = [each for each in tracebacks if each.speaker.rank is None and each.error]
    names = sorted({_short_name(each) for each in nameless}, key=len)

    def kind_of(raised: Raised) -> str:
        """The error's name. Ranks that print at once can leave other text in front of it."""
        return next(name for name in names if _short_name(raised).endswith(name))

    alike: dict[str, list[Raised]] = defaultdict(list)
    for raised in nameless:
        alike[kind_of(raised)].append(raised)
    cleaned: dict[int, Raised] = {}
    for copies in alike.values():
        if any(each.mixed for each in copies):
            clean = _cleanest(copies)
            cleaned |= {id(each): replace(each, **clean) for each in copies}
    return [cleaned.get(id(each), each) for each in tracebacks if each.error or not cleaned]


def _short_name(raised: Raised) -> str:
    name = raised.error.rpartition(".")[2]
    return name if name not in ("Error", "Exception") else f" {name}"


def _cleanest(copies: Sequence[Raised]) -> dict[str, Any]:
    messages = Counter(filter(None, (each.message.strip("^~ ") for each in copies)))
    best = max(copies, key=lambda each: (each.rooted, len(each.frames)))
    return {
        "error": min((each.error for each in copies), key=len),
        "message": max(messages, key=lambda text: (messages[text], -len(text)), default=""),
        "frames": best.frames,
    }

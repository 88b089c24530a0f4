"""The table of known failures, which is data in known_failures.toml."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from gpuwatch.model.kinds import Kind
from gpuwatch.model.text import signal_name

# A placeholder in a template. {name} gives the fact's value, and {name?text} gives the text with
# the value in place of %. Both give nothing if the fact is missing.
_FIELD = re.compile(r"\{(\w+)(?:\?([^{}]*))?\}")


class Known(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    cues: tuple[str, ...]
    advice: str
    pattern: str = ""
    kind: Kind | None = None
    severity: Literal["warning"] | None = None
    role: Literal["cause", "hint", "consequence", "wait"] = "cause"
    alone: Literal["never", "last", "always"] = "never"
    warning: bool = False
    fallback: bool = False
    explains: str | None = None
    innocent: bool = False
    undone: str | None = None
    more: str = ""
    fact: str = "{line}"
    meanings: dict[str, dict[str, str]] = {}

    def facts_in(self, text: str) -> dict[str, str] | None:
        if not any(cue in text for cue in self.cues) or not (
            match := re.search(self.pattern, text)
        ):
            return None
        facts = {name: value for name, value in match.groupdict().items() if value}
        means = {f"{k}_means": v.get(facts.get(k, ""), "?") for k, v in self.meanings.items()}
        if (code := int(facts.get("code", 0))) != 0:
            means["ending"] = signal_name(-code) if code < 0 else f"exit code {code}"
        return facts | means | {"line": match[0].strip() or text}


def filled(template: str, facts: Mapping[str, str]) -> str:
    def value(field: re.Match[str]) -> str:
        return (field[2] or "%").replace("%", facts[field[1]]) if field[1] in facts else ""

    return _FIELD.sub(value, template)


@functools.cache
def table() -> tuple[Known, ...]:
    raw = Path(__file__).with_name("known_failures.toml").read_bytes()
    return msgspec.toml.decode(raw, type=dict[str, tuple[Known, ...]])["failure"]


@functools.cache
def _by_cue() -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for place, entry in enumerate(table()):
        for cue in entry.cues:
            found.setdefault(cue, []).append(place)
    return found


@functools.lru_cache(1024)
def recognise(text: str) -> tuple[Known, dict[str, str]] | None:
    places = {place for cue, own in _by_cue().items() if cue in text for place in own}
    for entry in (table()[place] for place in sorted(places)):
        if (facts := entry.facts_in(text)) is not None:
            return entry, facts
    return None

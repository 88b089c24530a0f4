"""Bars, sparklines and charts of shares between 0 and 1. None is unknown, and is not drawn as 0."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.tui.draw.text import Row, Span, faint

_LEVELS = " ▁▂▃▄▅▆▇█"


def bar(share: float | None, width: int, tone: str) -> list[Span]:
    if share is None:
        return [Span("?".center(width), "unknown")]
    filled = min(width, max(round(share * width), share > 0.005))
    return [Span("■" * filled, tone), Span("·" * (width - filled), "rule")]


class Part(NamedTuple):
    """One segment of a stacked bar. Each has its own mark, for terminals with no colour."""

    name: str
    mark: str
    tone: str


def stacked_bar(parts: Sequence[Part], amounts: Sequence[float], width: int) -> list[Span]:
    total = sum(amounts) or 1
    ends = [round(width * end / total) for end in itertools.accumulate(amounts, initial=0)]
    widths = (end - start for start, end in itertools.pairwise(ends))
    return [Span(part.mark * n, part.tone) for part, n in zip(parts, widths, strict=True)]


def legend(parts: Sequence[Part], values: Sequence[str]) -> list[Span]:
    named = ((part, value) for part, value in zip(parts, values, strict=True) if value)
    return [
        span
        for part, value in named
        for span in (Span(part.mark, part.tone), faint(f" {part.name} "), Span(f"{value}  "))
    ]


def _latest(series: Sequence[float | None], width: int) -> list[float | None]:
    latest = list(itertools.islice(reversed(series), width))[::-1]
    return [None] * (width - len(latest)) + latest


def sparkline(series: Sequence[float | None], width: int, tone: str, top: float = 1.0) -> Span:
    """A one-line chart of the last `width` values, scaled so that `top` is the highest.

    No mark fills its whole cell, so that sparklines on adjacent lines do not merge.
    """
    marks = (
        " " if value is None else _LEVELS[1 + max(0, min(6, round(6 * value / top)))]
        for value in _latest(series, width)
    )
    return Span("".join(marks), f"{tone}-past")


def chart(
    series: Sequence[float | None], width: int, height: int, tone: str, top: float | None = None
) -> list[Row]:
    """A chart of the latest values, which are shares or, given `top`, numbers up to `top`."""
    eighths = [
        0 if v is None else max(1, round(v / (top or 1) * height * 8))
        for v in _latest(series, width - 5)
    ]
    tone = f"{tone}-past"
    labels = {height - 1: f"{top:>4.0f}┤" if top else "100%┤", 0: "   0┤"}
    return [
        Row(
            [
                faint(labels.get(level, "    │")),
                Span("".join(_LEVELS[max(0, min(8, n - 8 * level))] for n in eighths), tone),
            ]
        )
        for level in reversed(range(height))
    ]


def amount(number: int | None) -> str:
    """A number of bytes, written briefly for a narrow column, such as "1.5G"."""
    if number is None:
        return "?"
    return f"{number / 2**30:.1f}G" if number >= 2**30 else f"{number / 2**20:.0f}M"


def reading(value: float | None, unit: str) -> str:
    return "?" if value is None else f"{value:.0f}{unit}"

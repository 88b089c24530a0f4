"""Where a job's time goes: a bar of its phases, and its hottest lines."""

from gpuwatch.model.frames import Phase
from gpuwatch.model.samples import TimeProfile
from gpuwatch.tui.draw.gauges import Part, legend, stacked_bar
from gpuwatch.tui.draw.text import Row, Span, fit, heading

_PARTS = {
    Phase.COMPUTE: Part("compute", "█", "busy"),
    Phase.DATA: Part("data", "▓", "high"),
    Phase.COMMUNICATION: Part("communication", "▒", "memory"),
    Phase.CHECKPOINT: Part("checkpoint", "■", "info"),
    Phase.COMPILE: Part("compile", "▚", "bad"),
    Phase.OTHER: Part("other", "░", "faint"),
}
_FRAMING = 3  # the rows above the hottest lines: the heading, the bar and its legend


def profile_rows(profile: TimeProfile | None, width: int, height: int) -> list[Row]:
    if profile is None or height < _FRAMING:
        return []
    parts, shares = list(_PARTS.values()), [profile.shares[phase] for phase in _PARTS]
    figures = [f"{share:.0%}" if share >= 0.005 else "" for share in shares]
    rows = [
        heading("Where its time goes", width),
        Row(stacked_bar(parts, shares, width)),
        Row(fit(legend(parts, figures), width)),
    ]
    lines = [(line, str(line.phase), _PARTS[line.phase].tone) for line in profile.lines]
    lines += ((line, "its workers", "faint") for line in profile.worker_lines)
    lines.sort(key=lambda each: -each[0].share)
    for line, name, tone in lines[: height - _FRAMING]:
        spans = [Span(f"{line.share:>4.0%}  "), Span(f"{name:<15}", tone), Span(str(line.frame))]
        rows.append(Row(fit(spans, width)))
    return rows

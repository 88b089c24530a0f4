"""The status line and the tabs."""

from collections import Counter
from collections.abc import Sequence

from gpuwatch.model.text import count
from gpuwatch.tui.draw.text import Row, Span, badge, faint, fit, joined, length
from gpuwatch.tui.scene import Scene

_MOST_OF_IT = 0.5


def status_row(scene: Scene | None, origin: str, problem: str | None, width: int) -> Row:
    """The status line. `problem` says why the report is out of date, or why there is none."""
    if scene is None:
        left = [badge("WAITING", "unknown"), Span(f" {problem or 'for the first reading'}")]
        return Row(fit(left, width))
    report = scene.report
    when = f"{report.time.astimezone():%H:%M:%S}"
    if problem is not None:
        text = f" as of {when}; trying again: {problem}"
        return Row(fit([badge("STALE", "warning"), Span(text, "warning")], width))
    severities = Counter(each.severity if each.counts else "acked" for each in scene.open)
    counts = (
        Span(report.host, "strong"),
        *(
            Span(f"{number} {severity}", severity.replace("acked", "faint"))
            for severity, number in severities.items()
        ),
        Span(count(len(report.jobs), "job")),
        Span(count(len(report.gpus), "GPU") if report.gpus else ""),
    )
    left = [badge(report.status.upper(), report.status), Span(" "), *joined(counts)]
    losses = [(each.lost_share or 0, each.job_name) for each in scene.open if each.counts]
    share, name = max(losses, key=lambda each: each[0], default=(0, None))
    if report.status == "ok" and share >= _MOST_OF_IT:
        loss = Span(f"{name} loses {share:.0%} of its time", "info")
        left = [badge("SLOW", "info"), Span(" "), *joined((loss, *counts))]
    right = [faint(f" ({origin}) {when} ")]
    return Row([*fit(left, width - length(right)), *right])


def tab_row(names: Sequence[str], current: str, width: int) -> Row:
    spans = []
    for number, name in enumerate(names, 1):
        action, title = f"tab('{name}')", name.capitalize()
        if name == current:
            spans.append(Span(f"[{number} {title}]", "chosen", action))
        else:
            spans += [Span(f" {number}", "key", action), Span(f" {title} ", "faint", action)]
        spans.append(Span(" "))
    return Row([*fit(spans, width - 9), faint("gpuwatch")])

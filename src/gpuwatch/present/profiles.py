"""Where a job's time goes, as text."""

from gpuwatch.model.frames import Phase
from gpuwatch.model.samples import HotLine, TimeProfile
from gpuwatch.present.lines import Line, columns

_SHOWN = 0.005


def phases_of(profile: TimeProfile) -> list[tuple[Phase, float]]:
    """The phases with their shares of the time, largest first, leaving out negligible ones."""
    shares = sorted(profile.shares.items(), key=lambda each: -each[1])
    return [(phase, share) for phase, share in shares if share >= _SHOWN]


def share_text(profile: TimeProfile) -> str:
    return ", ".join(f"{phase} {share:.0%}" for phase, share in phases_of(profile))


def profile_lines(profile: TimeProfile) -> list[Line]:
    """Each phase with its share, beside its costliest lines."""

    def rows(name: str, share: str, lines: list[HotLine]) -> list[tuple[str, ...]]:
        cells = [f"{line.share:>3.0%}  {line.frame}" for line in lines] or [""]
        return [(name * (not n), share * (not n), cell) for n, cell in enumerate(cells)]

    table = [
        row
        for phase, share in phases_of(profile)
        for row in rows(phase, f"{share:>4.0%}", [x for x in profile.lines if x.phase is phase])
    ]
    table += rows("its workers", "", list(profile.worker_lines)) if profile.worker_lines else ()
    heading = ("phase", "time", "costliest lines")
    return [Line(text, indent=2, cut=True) for text in columns([heading, *table])]

"""Sampled stacks in the format of speedscope.app."""

from collections.abc import Sequence

import msgspec

from gpuwatch import __version__
from gpuwatch.model.samples import Recording, Sample
from gpuwatch.model.stacks import Frame
from gpuwatch.model.text import who


def encode(name: str, recordings: Sequence[Recording]) -> bytes:
    """One profile for each rank's lead thread, and one for each worker or other thread."""
    numbers: dict[Frame, int] = {}

    def profile(title: str, samples: Sequence[Sample], seconds: float) -> dict[str, object]:
        return {
            "type": "sampled",
            "name": title,
            "unit": "seconds",
            "startValue": 0,
            "endValue": seconds,
            "samples": [
                [numbers.setdefault(frame, len(numbers)) for frame in reversed(each.stack.frames)]
                for each in samples
            ],
            "weights": [seconds / len(samples)] * len(samples),
        }

    profiles: list[dict[str, object]] = []
    for each in recordings:
        lead = who([(each.rank, each.pid)])
        threads = {lead: each.samples} | {f"{lead}, {n}": own for n, own in each.helpers.items()}
        profiles += (profile(title, own, each.seconds) for title, own in threads.items())
    frames = [{"name": f.function or "?", "file": f.file, "line": f.line or 0} for f in numbers]
    return msgspec.json.encode(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "name": name,
            "exporter": f"gpuwatch {__version__}",
            "shared": {"frames": frames},
            "profiles": profiles,
        }
    )

"""The last minutes of the readings that are charted, with one value from each Report."""

import math
from array import array
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.incidents import Finding, Trend
from gpuwatch.model.report import Report

Key = tuple[str, int | str | None]  # a quantity, and the GPU or job on which it was measured
_KEPT = 600
# An incident's trends have at most _POINTS points each, need at least _LEAST readings, and cover at
# most _GPUS GPUs.
_POINTS, _LEAST, _GPUS = 40, 5, 4


class Series(Struct, frozen=True):
    key: Key
    values: Sequence[float | None]


def memory_share(gpu: Gpu) -> float | None:
    used, total = gpu.memory_used_bytes, gpu.memory_total_bytes
    return used / total if used is not None and total else None


def busy_share(gpu: Gpu) -> float | None:
    return None if gpu.utilization_percent is None else gpu.utilization_percent / 100


def _readings(report: Report) -> dict[Key, float | None]:
    found: dict[Key, float | None] = {}
    for quantity, share in (("memory", memory_share), ("busy", busy_share)):
        shares: dict[Key, float | None] = {(quantity, g.index): share(g) for g in report.gpus}
        known = [value for value in shares.values() if value is not None]
        found.update({**shares, (quantity, None): sum(known) / len(known) if known else None})
    found.update({("heat", gpu.index): gpu.temperature_celsius for gpu in report.gpus})
    found.update({("rate", job.id): job.collectives_per_second for job in report.jobs})
    for job in report.jobs:
        if held := [each.allocated_bytes for row in job.ranks for each in row.memory]:
            found["allocated", job.id] = max(held) / 2**30
    return found


class History:
    """The recent values of each charted reading, with NaN where a reading was not made.

    One thread adds to it, and any thread may read it.
    """

    def __init__(self, earlier: Sequence[Series] = ()) -> None:
        self._series = {
            each.key: array("f", (math.nan if v is None else v for v in each.values))
            for each in earlier
        }
        self._times = array("d")

    def add(self, report: Report) -> None:
        self._series = {
            key: _appended(self._series.get(key) or array("f"), value)
            for key, value in _readings(report).items()
        }
        _appended(self._times, report.time.timestamp())

    def values(self, quantity: str, subject: int | str | None = None) -> list[float | None]:
        return [None if math.isnan(v) else v for v in self._series.get((quantity, subject), ())]

    def of(self, report: Report) -> list[Series]:
        """The series for the GPUs and jobs in `report`, which may show only one user's jobs."""
        return [Series(key, self.values(*key)) for key in _readings(report)]

    def before(self, finding: Finding) -> tuple[Trend, ...]:
        wanted: list[tuple[str, str, float, Key]] = [
            ("collectives", "/s", 1, ("rate", finding.job)),
            ("torch's tensors", " GiB", 1, ("allocated", finding.job)),
        ]
        for gpu in finding.gpus[:_GPUS]:
            wanted += [
                (f"GPU {gpu.index} utilisation", "%", 100, ("busy", gpu.index)),
                (f"GPU {gpu.index} memory", "%", 100, ("memory", gpu.index)),
                (f"GPU {gpu.index} temperature", " C", 1, ("heat", gpu.index)),
            ]
        found = []
        for name, unit, scale, key in wanted:
            values = self.values(*key)
            if len(values) - values.count(None) >= _LEAST:
                seconds = self._times[-1] - self._times[-min(len(values), len(self._times))]
                found.append(Trend(name, unit, round(seconds), tuple(_thinned(values, scale))))
        return tuple(found)


def _appended(series: "array[float]", value: float | None) -> "array[float]":
    series.append(math.nan if value is None else value)
    del series[:-_KEPT]
    return series


def _thinned(values: Sequence[float | None], scale: float) -> Iterator[float | None]:
    parts = min(_POINTS, len(values))
    for number in range(parts):
        part = values[len(values) * number // parts : len(values) * (number + 1) // parts]
        known = [value for value in part if value is not None]
        yield round(scale * sum(known) / len(known), 1) if known else None

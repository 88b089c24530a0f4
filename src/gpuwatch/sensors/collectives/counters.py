"""NCCL's own counters as a source of collectives, for callers that bypass torch's recorder."""

from msgspec.structs import replace

from gpuwatch.sensors import nccl
from gpuwatch.sensors.collectives.source import CollectiveSource, Sample

_QUIET_SAMPLES = 2


class CounterSource(CollectiveSource):
    def read(self, sample: Sample) -> None:
        """Reads NCCL's counters if the rank is quiet, as they only help to explain a standstill."""
        if not sample.moving and len(sample.before.activity) >= _QUIET_SAMPLES:
            sample.state = replace(sample.state, communicators=nccl.communicators(self.target))

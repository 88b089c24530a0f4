"""Says what the job sensors can't see, and the remedy."""

from collections.abc import Collection, Sequence

from gpuwatch.model.report import Source
from gpuwatch.model.text import by_pid
from gpuwatch.sensors.allocator import LIBRARY
from gpuwatch.sensors.jobs.rank import RankSensor

PERMISSION_REMEDY = (
    "Run gpuwatch with sudo, or install the gpuwatch service, "
    "or start the job with `gpuwatch run -- CMD`."
)


def access(denied: Collection[int], stuck: Collection[int]) -> Source:
    if denied:
        detail = f"no permission to read the job with {by_pid(denied)}"
        return Source("jobs", "denied", detail, PERMISSION_REMEDY)
    if stuck:
        detail = f"reading {by_pid(stuck)} blocks in the kernel"
        return Source("jobs", "timeout", detail, "Look for a stuck driver or file system in dmesg.")
    return Source("jobs", "ok")


def allocators(ranks: Sequence[RankSensor]) -> list[Source]:
    """Whether torch's GPU allocator can be read, as a source. Empty if no job uses it."""
    own = [r for r in ranks if LIBRARY in r.target.libraries and (r.state.on_gpu or r.state.memory)]
    if backend := next(filter(None, (rank.target.allocator.backend for rank in own)), None):
        detail = f"a job's GPU memory is managed by {backend}, which can't be read"
        return [Source("allocator", "absent", detail, "Its leaks are judged by NVML's figures.")]
    if any(not rank.state.memory for rank in own):
        detail = "a process has no tensor on a GPU yet, or torch's statistics were not recognised"
        return [Source("allocator", "absent", detail)]
    return [Source("allocator", "ok")] if own else []

"""Memory that grows with every step: on the host, in torch's tensors, or elsewhere on a GPU."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.diagnosis.machine.loading import Loading
from gpuwatch.diagnosis.machine.trend import Growth, Trend
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineState, MachineVerdict, ProcessUse, Trouble
from gpuwatch.model.memory import Container, Rise, TorchMemory, gpu_under

LEAK_WINDOW = 12  # the usual window for finding a leak, as a multiple of `sustained`
# Growth is remembered for 3 * `sustained`, as a job frees its tensors before it exits.
_REMEMBERED = 3
_IMMINENT = 300.0  # seconds left at which a leak is critical
_EXPLAINED = 0.2  # the share of the growth that a container's items must account for
# Growth counts as coming from steps if this many bytes are freed for each byte that is kept. The
# lower figure applies when a growing container has been found.
_TURNOVER, _TURNOVER_IF_NAMED = 10, 0.5


class _Series(NamedTuple):
    use: ProcessUse
    gpu: Gpu | None  # None for the host's memory
    value: int
    room: int
    torch: TorchMemory | None = None
    outside_torch: bool = False


class _Leak(NamedTuple):
    series: _Series
    growth: Growth
    container: Container | None


class LeakDiagnosis:
    def __init__(self, sustained: float) -> None:
        self.sustained = sustained  # a change does not alter the window of a trend already begun
        self._trends: dict[Hashable, Trend] = {}
        # For each growing series, the container that explains its growth.
        self._containers: dict[Hashable, Container | None] = {}
        self._loading = Loading()
        self._rose_at: dict[int, float] = {}  # by pid
        self._rises: dict[int, tuple[float, Rise]] = {}  # by pid, with when it was last seen

    @property
    def rising(self) -> set[int]:
        return set(self._rose_at)

    @property
    def rises(self) -> dict[int, Rise]:
        return {pid: rise for pid, (_, rise) in self._rises.items()}

    def diagnose(self, state: MachineState, now: float) -> list[MachineVerdict]:
        self._loading.update(state, now, self.sustained)
        recent = now - _REMEMBERED * self.sustained
        self._rose_at = {pid: at for pid, at in self._rose_at.items() if at > recent}
        self._rises = {pid: seen for pid, seen in self._rises.items() if seen[0] > recent}
        known, self._trends, found = self._trends, {}, defaultdict(list)
        named, self._containers = self._containers, {}
        for series in _all_series(state):
            use, gpu, torch = series.use, series.gpu, series.torch
            place = torch.device if torch else gpu and gpu.identity
            key = use.pid, use.start, place, series.outside_torch
            trend = self._trends[key] = known.get(key) or Trend(LEAK_WINDOW * self.sustained, now)
            loading = self._loading.explains(use.pid, on_host=gpu is None)
            freed = torch.freed_bytes if torch else 0
            if growth := trend.update(now, series.value, series.room, freed=freed, loading=loading):
                # A job that handles its out-of-memory error may empty the container first, so the
                # container that was found earlier is kept.
                container = _holder(series, growth, state.growing.get(use.pid, ()))
                container = self._containers[key] = container or named.get(key)
                self._note(leak := _Leak(series, growth, container), now)
                if _is_sure(leak):
                    # The ranks of a job run the same code, and so have the same leak.
                    found[use.job or f"{use.pid}-{use.start}", gpu is None].append(leak)
        return [
            _verdict(f"leak:{state.boot}:{owner}:{on_host}", leaks, state)
            for (owner, on_host), leaks in found.items()
        ]

    def _note(self, leak: _Leak, now: float) -> None:
        (series, growth, container), pid = leak, leak.series.use.pid
        if series.use.job is not None:
            self._rose_at[pid] = now
        if series.torch is not None and _comes_with_steps(leak):
            self._rises[pid] = now, Rise(growth.grown, growth.lasted, container)


def _all_series(state: MachineState) -> Iterator[_Series]:
    uses = {use.pid: use for use in state.processes}
    reserved: dict[tuple[int, str], int] = {}
    for use in state.processes:
        if use.private_bytes is not None and use.room_bytes is not None:
            yield _Series(use, None, use.private_bytes, use.room_bytes)
        for torch in state.allocators.get(use.pid, ()):
            gpu = gpu_under(torch, use.pid, state.gpus) or Gpu(torch.device)
            if (room := _room_for_tensors(torch, gpu)) is not None:
                reserved[use.pid, gpu.identity] = torch.reserved_bytes
                yield _Series(use, gpu, torch.lowest_bytes, room, torch)
    for gpu in state.gpus:
        for process in gpu.processes or ():
            if process.memory_bytes is not None and gpu.memory_total_bytes:
                use = uses.get(process.pid) or ProcessUse(process.pid, 0, "a process elsewhere")
                room = gpu.memory_total_bytes - (gpu.memory_used_bytes or process.memory_bytes)
                torchs = reserved.get((process.pid, gpu.identity))
                value = process.memory_bytes - (torchs or 0)
                yield _Series(use, gpu, value, max(0, room), outside_torch=torchs is not None)


def _room_for_tensors(torch: TorchMemory, gpu: Gpu) -> int | None:
    """The bytes left for tensors: free GPU memory, plus torch's cache beyond a step's peak."""
    free = [torch.total_bytes - torch.reserved_bytes] if torch.total_bytes else []
    if gpu.memory_total_bytes and gpu.memory_used_bytes is not None and not gpu.holds_page_cache:
        free.append(gpu.memory_total_bytes - gpu.memory_used_bytes)
    spare = max(0, torch.reserved_bytes - torch.peak_allocated_bytes)
    return max(0, min(free)) + spare if free else None


def _holder(series: _Series, growth: Growth, growing: Sequence[Container]) -> Container | None:
    """The container that explains the growth, if any.

    A container of small tensors can explain it too, if they keep their autograd graphs.
    """

    def rate(each: Container) -> float:
        return each.items_per_second * (each.gpu_bytes if series.gpu else each.host_bytes)

    large = [each for each in growing if rate(each) >= _EXPLAINED * growth.rate]
    graphs = [each for each in growing if each.keeps_graph and rate(each)]
    return None if series.outside_torch else max(large or graphs, key=rate, default=None)


def _comes_with_steps(leak: _Leak) -> bool:
    """Whether the growth comes from the job's steps, and not from loading a model or data.

    Steps free most of what they allocate, whereas loading frees next to nothing.
    """
    series, growth, container = leak
    if container is None:
        return growth.turnover > _TURNOVER
    # A growing container is enough where turnover can't be judged: only torch's allocator counts
    # what is freed, and an autograd graph keeps all of a step's activations.
    return series.torch is None or container.keeps_graph or growth.turnover > _TURNOVER_IF_NAMED


def _is_sure(leak: _Leak) -> bool:
    series, growth, container = leak
    if not growth.steady or (growth.brief and not _comes_with_steps(leak)):
        return False
    if container is not None and container.items_left is not None:
        return container.items_left / container.items_per_second > growth.seconds_left
    # Doubtful growth may be a cache that is filling. It counts as a leak once it has taken half of
    # the memory that was free, which a cache rarely does.
    doubtful = growth.brief or (container is not None and container.trimmed)
    return not doubtful or growth.grown >= series.room


def _verdict(key: str, leaks: Sequence[_Leak], state: MachineState) -> MachineVerdict:
    worst = min(leaks, key=lambda leak: leak.growth.seconds_left)
    # Processes on one host or GPU share its memory, so it runs out at their combined rate.
    rate = sum(leak.growth.rate for leak in leaks if leak.series.gpu == worst.series.gpu)
    left = worst.growth.seconds_left * worst.growth.rate / rate
    return MachineVerdict(
        *(Trouble.LEAK, Kind.MEMORY_LEAK, key, "critical" if left < _IMMINENT else "warning"),
        gpu=worst.series.gpu,
        gpus=tuple(gpu for gpu in state.gpus if any(leak.series.gpu is gpu for leak in leaks)),
        processes=[worst.series.use, *(leak.series.use for leak in leaks)],
        bytes_per_second=rate,
        seconds_left=left,
        container=worst.container or next(filter(None, (leak.container for leak in leaks)), None),
        outside_torch=worst.series.outside_torch,
        window=2 * worst.growth.window,
    )

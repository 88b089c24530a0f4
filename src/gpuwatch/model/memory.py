"""What is inside a process's memory: torch's allocator, and the containers that grow."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.secrets import Masked
from gpuwatch.model.stacks import Frame


class TorchMemory(Struct, frozen=True):
    """What torch's caching allocator says of one device."""

    device: int  # as the process numbers its GPUs
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    retries: int = 0  # how often it had to empty its cache to serve a request
    failures: int = 0  # out-of-memory errors, caught or not
    gpu: int | None = None  # the GPU's index, as the machine numbers its GPUs
    uuid: str | None = None
    total_bytes: int | None = None
    lowest_bytes: int = 0  # the least that was allocated since the reading before
    freed_bytes: int = 0  # over the process's life
    growing: bool = False  # its peak has risen of late


def gpu_under(memory: TorchMemory, pid: int, gpus: Sequence[Gpu]) -> Gpu | None:
    """The GPU that this allocator is for.

    Older torch keeps no UUID. In that case it is the GPU on which the memory that the process holds
    is closest to what the allocator has reserved.
    """
    if named := next((gpu for gpu in gpus if memory.uuid and gpu.uuid == memory.uuid), None):
        return named
    held = [(p.memory_bytes or 0, gpu) for gpu in gpus for p in gpu.processes or () if p.pid == pid]
    return min(held, key=lambda each: abs(each[0] - memory.reserved_bytes))[1] if held else None


class Container(Masked, frozen=True):
    """A list, dict, set or deque that has grown at each look."""

    name: str  # as the user's code reaches it, such as meter.history
    frame: Frame  # the line that adds to it, or else the line from whose frame it can be reached
    items_per_second: float
    items_per_step: int | None
    item: str  # what it gains, such as "tensor"
    gpu_bytes: int  # the GPU memory that its newest item holds
    host_bytes: int
    keeps_graph: bool = False  # its newest item is a tensor that keeps its autograd history
    items_left: int | None = None  # until it is full, if it has a limit
    trimmed: bool = False  # the user's code also removes items, or uses it as a cache
    holds_slices: bool = False  # its newest item is a small view of a large tensor


class Holder(NamedTuple):
    """A process with memory on a GPU."""

    pid: int
    gpu: int
    held_bytes: int
    name: str | None = None
    user: str | None = None
    taken_ago: float | None = None  # None if it held this much before the watch began
    age: float | None = None


class Rise(NamedTuple):
    """How much the GPU memory that a process keeps between its steps has grown."""

    grown_bytes: float
    seconds: float
    container: Container | None = None


class MemoryPast(Struct, frozen=True):
    """What the watch saw shortly before a job failed."""

    holders: tuple[Holder, ...] = ()
    rises: dict[int, Rise] = {}  # by pid

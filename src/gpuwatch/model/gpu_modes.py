"""What a GPU's readings say that it is doing: it works, it spins in a kernel, or it rests."""

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.jobs import GpuMode

# In percent: a fully busy GPU, memory traffic that counts as none, and the least use that is work.
_FULL, _NO_TRAFFIC, _SOME_WORK = 95, 1, 5
# A GPU whose kernel only spins usually draws less than _IDLE_POWER of its power limit. For a card
# with a limit below _SMALL_CARD watts, the share is _SMALL_CARDS_POWER.
_IDLE_POWER, _SMALL_CARD, _SMALL_CARDS_POWER = 0.4, 100, 0.6
_FULL_POWER = 0.9  # this share of the limit proves work, even with no memory traffic


def draws_much(gpu: Gpu | None) -> bool:
    """Whether the GPU draws more power than most do while a kernel only spins.

    That is no proof of work, as some hung ones draw as much.
    """
    if gpu is None or gpu.power_watts is None or not (limit := gpu.power_limit_watts):
        return False
    return gpu.power_watts > limit * (_SMALL_CARDS_POWER if limit < _SMALL_CARD else _IDLE_POWER)


def mode_of(gpu: Gpu | None) -> GpuMode | None:
    """Whether the GPU works, spins or is idle.

    None if the reading is unclear, or can't be put down to one process.
    """
    if gpu is None or len(gpu.computing) != 1 or gpu.mig_instances:
        return None
    busy, traffic = gpu.utilization_percent, gpu.memory_utilization_percent
    if busy is None or busy < _SOME_WORK:
        return None if busy is None else "rests"
    if traffic is None or gpu.power_watts is None or not gpu.power_limit_watts:
        return None
    flat_out = gpu.power_watts >= _FULL_POWER * gpu.power_limit_watts
    if traffic > _NO_TRAFFIC or flat_out or (busy < _FULL and draws_much(gpu)):
        # A desktop's graphics show in these readings too, so a light load proves work only if no
        # other process is on the GPU.
        return "works" if len(gpu.processes or ()) == 1 or busy >= 50 else None
    return "spins" if busy >= _FULL else None

"""Why a GPU ran out of memory, and the one thing to do about it."""

from typing import assert_never

from gpuwatch.diagnosis.deaths.gpu_memory import Shortage, out_of_memory
from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.text import by_pid

_SHOWN = 4  # processes


def shortage_in(message: str) -> Words | None:
    """None if the message lacks the figures."""
    if (oom := out_of_memory(message)) is None:
        return None
    runtime = "HIP" if "HIP out" in message else "CUDA"
    asked = f"{runtime} out of memory: it asked for {_size(oom.asked)}"
    free = f"{asked} with {_size(oom.free)} of {_size(oom.total)} free"
    match oom.shortage:
        case Shortage.TOO_LARGE:
            return Words(
                f"{asked} in one request, more than the whole GPU has ({_size(oom.total)})",
                "Freeing memory can't help. Check the shapes at that line, for an unintended "
                "broadcast or a very long sequence.",
            )
        case Shortage.NEIGHBOUR:
            pids = list(oom.neighbours)[:_SHOWN]
            whom = by_pid(pids) if 0 < len(pids) == len(oom.neighbours) else "other processes"
            return Words(
                f"{free}, while {whom} held {_size(oom.elsewhere)}",
                "The GPU is shared. Choose a free one, or end what `nvidia-smi` shows on it. If "
                "those are this job's own ranks, call torch.cuda.set_device(local_rank) first.",
            )
        case Shortage.FRAGMENTED:
            return Words(
                f"{free}, though {_size(oom.cached)} is reserved and unused",
                "The memory is fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            )
        case Shortage.CAPPED:
            return Words(
                f"{free}, but it is allowed only {_size(oom.allowed or 0)}",
                "Raise its share in torch.cuda.set_per_process_memory_fraction.",
            )
        case Shortage.NEEDS_MORE:
            return Words(
                f"{free}, and its own tensors take {_size(oom.allocated)}",
                "The job needs more than this GPU has. Lower the batch size or the sequence "
                "length, checkpoint activations, or shard the model.",
            )
        case _:
            assert_never(oom.shortage)


def _size(number: float) -> str:
    """To two places, so that the figures can be found in torch's message."""
    return f"{number / 2**30:.2f} GiB" if number >= 2**30 else f"{number / 2**20:.2f} MiB"

"""Why a GPU ran out of memory, and the one thing to do about it."""

from typing import assert_never

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.gpu_memory import OutOfMemory, Shortage, out_of_memory
from gpuwatch.diagnosis.story.outcome import reached
from gpuwatch.diagnosis.wording.leaks import gains, remedy_for
from gpuwatch.diagnosis.wording.phrases import Words, numbered
from gpuwatch.model.kinds import Kind
from gpuwatch.model.messages import kind_of
from gpuwatch.model.text import count, duration, size

_MANY_STEPS = 50  # a job that has come so far before it runs out of memory may have a leak


def shortage_in(message: str, pid: int | None, aftermath: Aftermath) -> Words | None:
    """Explains a GPU out-of-memory message. None if the message lacks the figures."""
    if (oom := out_of_memory(message, pid, aftermath)) is None:
        return None
    text, advice = _words(oom, "HIP" if "HIP out" in message else "CUDA")
    if not aftermath.watched:
        advice = _allowing_for_a_leak(advice, oom, aftermath)
    return Words(text, _how_many_ran_out(aftermath) + advice)


def _allowing_for_a_leak(advice: str, oom: OutOfMemory, aftermath: Aftermath) -> str:
    """Adds that the cause may be a leak, which a log can't show, if the figures would fit one."""
    mark = reached(aftermath.logs)
    ran_for_long = mark is not None and (mark.number or 0) >= _MANY_STEPS
    mostly_tensors = oom.shortage is Shortage.FRAGMENTED and oom.allocated > 2 * oom.total / 3
    if ran_for_long and (oom.shortage is Shortage.NEEDS_MORE or mostly_tensors):
        return (
            f"{advice} But many steps did fit, so first look for a leak or an unusually large "
            "batch. `gpuwatch run` shows a leak."
        )
    if oom.shortage is Shortage.NEEDS_MORE or mostly_tensors:
        return f"{advice} If it had run for long, it may leak instead, which `gpuwatch run` shows."
    return advice


def _how_many_ran_out(aftermath: Aftermath) -> str:
    short = (
        f for f in aftermath.failures if kind_of(f.error, f.message, Kind.CRASH) is Kind.GPU_OOM
    )
    ranks = {failure.rank for failure in short if failure.rank is not None}
    known = aftermath.world_size or len(aftermath.covered | ranks)
    if not ranks or known < 2:
        return ""
    if len(ranks) >= known:
        return f"All {known} ranks ran out. "
    return f"Only {numbered(ranks)}{f' of {known}' * bool(aftermath.world_size)} ran out. "


def _words(oom: OutOfMemory, runtime: str) -> Words:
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
            return Words(
                f"{free}, while {_neighbours(oom)}",
                "The GPU is shared. Choose a free one with CUDA_VISIBLE_DEVICES, or have the "
                "other process ended.",
            )
        case Shortage.OWN_RANKS:
            others = count(len(oom.neighbours), "other rank")
            return Words(
                f"{free}, while {others} of this job held {_size(oom.elsewhere)} of GPU {oom.gpu}",
                "The ranks all opened one GPU. Call torch.cuda.set_device(local_rank) before any "
                "other use of CUDA, and give torch.load a map_location.",
            )
        case Shortage.LEAK:
            assert oom.rise is not None
            grown, seconds, container = oom.rise
            text = f"{free}, after it leaked {size(grown)} in {duration(seconds)}"
            return Words(
                f"{text}: {gains(container)}" if container else text, remedy_for(container)
            )
        case Shortage.OUTSIDE_TORCH:
            return Words(
                f"{free}, and it holds {_size(oom.outside)} outside torch",
                "Another library in the process has taken it. TensorFlow and JAX take most of a "
                "GPU as they start, unless they are told to grow on demand.",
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


def _neighbours(oom: OutOfMemory) -> str:
    if not oom.neighbours:
        return f"other processes held {_size(oom.elsewhere)}"
    first, *rest = oom.neighbours
    whose = f"{first.user}'s {first.name or 'process'}" if first.user else ""
    text = f"pid {first.pid}{f' ({whose})' * bool(whose)} held {_size(first.held_bytes)}"
    if first.taken_ago is not None:
        text += f", which it took {duration(first.taken_ago)} ago"
    elif first.age is not None:
        text += f", and has run for {duration(first.age)}"
    more = _size(sum(each.held_bytes for each in rest))
    return f"{text}; {len(rest)} more held {more}" if rest else text


def _size(number: float) -> str:
    """Formats a size to two decimal places, so that it matches the figure in torch's message."""
    return f"{number / 2**30:.2f} GiB" if number >= 2**30 else f"{number / 2**20:.2f} MiB"

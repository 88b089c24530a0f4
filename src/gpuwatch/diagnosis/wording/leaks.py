"""A leak, what holds it, and what to do about it."""

import os

from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.machine import MachineVerdict
from gpuwatch.model.memory import Container
from gpuwatch.model.text import count, duration, size, who

_OUTSIDE_TORCH = (
    "It is not in torch's tensors. Look for process groups, CUDA graphs or another library's "
    "buffers that are made again and again."
)


def leak_words(verdict: MachineVerdict) -> Words:
    uses, container = verdict.processes, verdict.container
    place = f"memory on GPU {verdict.gpu.index}" if verdict.gpu else "host memory"
    text = (
        f"{uses[0].name} ({who((use.rank, use.pid) for use in uses)}) leaks "
        f"{size(60 * verdict.bytes_per_second)} a minute of {place}, "
        f"which runs out in {duration(verdict.seconds_left)}"
    )
    advice = _OUTSIDE_TORCH if verdict.outside_torch else remedy_for(container)
    return Words(f"{text}: {gains(container)}" if container else text, advice)


def gains(container: Container) -> str:
    number, period = container.items_per_step, "step"
    if number is None:
        rate = container.items_per_second
        number, period = (round(rate), "second") if rate >= 1 else (round(60 * rate), "minute")
    items = count(number, container.item) if number > 1 else f"one {container.item}"
    place = f"{os.path.basename(container.frame.file or '')}:{container.frame.line}"
    return f"`{container.name}` in {place} gains {items} a {period}"


def remedy_for(container: Container | None) -> str:
    if container is None:
        return (
            "Look for a list or cache that grows each step, or a loss that is summed without "
            ".item()."
        )
    if container.holds_slices:
        return (
            "Each of them is a slice, which keeps the whole of its tensor alive. Store "
            f"{'.detach()' * container.keeps_graph}.clone() of it instead."
        )
    if container.keeps_graph:
        return (
            "Each of them keeps its autograd graph alive. Store its .item() or .detach() instead."
        )
    if container.items_left is not None:
        return "It will run out of memory before it is full. Lower its limit."
    if container.gpu_bytes:
        return "Store a number (.item()) or a copy on the CPU, or keep only the last few."
    return "Keep only the last few, or write them to a file."

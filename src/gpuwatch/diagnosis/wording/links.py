"""Describes a link's faults, and lists the hardware that was checked and found sound."""

from collections.abc import Iterable, Sequence
from typing import assert_never

from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.gpu_faults import RESET_ALL
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.links import Flaw, LinkFault, Port
from gpuwatch.model.machine import MachineVerdict
from gpuwatch.model.text import count, duration, spans

_CABLE = "Check its cable, its transceivers and the switch's port."
_SEATING = "Have the card, its riser and its slot reseated or replaced."


def link_words(verdict: MachineVerdict) -> Words:
    indexes = spans(gpu.index for gpu in verdict.gpus)
    subject = f"GPU{'s' * (len(verdict.gpus) > 1)} {indexes}"
    if port := verdict.port:
        subject = f"{'RoCE' if port.roce else 'InfiniBand'} port {port.name}"
    parts = [_words(fault, verdict) for fault in verdict.link_faults]
    return Words(f"{subject} {', and '.join(part.text for part in parts)}", parts[0].advice)


def _words(fault: LinkFault, verdict: MachineVerdict) -> Words:
    port, amount, usual = verdict.port, f"{fault.amount:g}", f"{fault.usual:g}"
    match fault.flaw:
        case Flaw.PORT_DOWN:
            assert port is not None
            manager = "It has a link, so check the subnet manager." * port.has_link
            unused = f'If it is meant to be down, add "{port.name}" to gpus.ignore_links.'
            return Words(f"has gone down ({port.state})", f"{manager or _CABLE} {unused}")
        case Flaw.PORT_FLAPS:
            return Words(f"has gone down {amount} times within an hour", _CABLE)
        case Flaw.PORT_BOUNCED:
            return Words("went down, and came back", f"If it recurs: {_CABLE.lower()}")
        case Flaw.PORT_SLOWER:
            return Words(f"runs at {amount} Gb/s, and ran at {usual}", _CABLE)
        case Flaw.NVLINK_DOWN:
            return Words(f"has lost NVLink {spans(fault.nvlinks)}", RESET_ALL)
        case Flaw.UNREGISTERED:
            states = sorted({gpu.links.fabric or "" for gpu in verdict.gpus if gpu.links})
            return Words(
                f"can't use the NVSwitch fabric (registration: {', '.join(states)})",
                "CUDA fails with error 802 until it is done. See `systemctl status "
                "nvidia-fabricmanager`: it must run, in the same version as the driver.",
            )
        case Flaw.NARROWED:
            return Words(f"has {amount} of its {usual} PCIe lanes", _SEATING)
        case Flaw.ERRORS:
            assert fault.limit is not None
            errors = count(round(fault.amount), fault.limit.noun)
            advice = _SEATING if fault.limit.on_pcie else _CABLE if port else RESET_ALL
            return Words(f"has had {errors} within {duration(fault.limit.seconds)}", advice)
        case _:
            assert_never(fault.flaw)


def what_was_checked(gpus: Sequence[Gpu], ports: Iterable[Port], *, kernel_log: bool) -> str:
    """Lists the hardware that was and was not checked, for a hang that nothing explains."""
    read = [gpu for gpu in gpus if gpu.error is None]
    links = [gpu.links for gpu in read if gpu.links]
    nvlinks, up = sum(len(each.nvlinks_up) for each in links), sum(port.up for port in ports)
    parts = {
        count(len(read), "GPU"): bool(read),
        "their PCIe links": any(each.width for each in links),
        count(nvlinks, "NVLink"): bool(nvlinks),
        "the NVSwitch fabric": any(each.fabric for each in links),
        count(up, "InfiniBand or RoCE port"): bool(up),
        "the kernel log": kernel_log,
    }
    checked = ", ".join(name for name, done in parts.items() if done)
    unread = ["the kernel log"] * (not kernel_log) + ["some GPUs"] * (len(read) < len(gpus))
    unseen = ", ".join([*unread, "Ethernet", "the network's switches"])
    return (
        f"Checked, with nothing to explain it: {checked}. " * bool(checked)
        + f"Not checked: {unseen}."
    )

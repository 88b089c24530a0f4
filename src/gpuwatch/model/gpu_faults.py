"""What each sign of a GPU's fault means, whose fault it is, and the repair.

The Xids follow NVIDIA's catalogue.
"""

import re
from typing import NamedTuple

from gpuwatch.model.gpus import Gpu, GpuEvent
from gpuwatch.model.incidents import Scope, Severity
from gpuwatch.model.text import count

# An open NVML session makes a reset fail, so `gpuwatch release` first closes gpuwatch's session.
RESET_COMMAND = "gpuwatch release -- nvidia-smi --gpu-reset"
THIS_GPU = "{gpu}"  # a placeholder in advice, for the nvidia-smi option that picks the GPU
_AS_ROOT = f"run `{RESET_COMMAND}{THIS_GPU}` as root"
RESET = f"Stop its jobs and {_AS_ROOT}, or reboot. If it recurs, have it replaced."
_WHEN_FREE = f"When it is next free, {_AS_ROOT}."
REBOOT = "Reboot the machine. If it recurs, check the GPU's power, cooling and seating."
_DEBUG = (
    "This is nearly always the job's own bug. Run it under compute-sanitizer to find the kernel."
)
RESET_ALL = (
    f"Stop all jobs and run `{RESET_COMMAND}` as root, or reboot. "
    "If it recurs, have the link checked."
)


class Meaning(NamedTuple):
    text: str
    advice: str
    scope: Scope = "node"
    severity: Severity = "critical"


def _application(text: str) -> Meaning:
    return Meaning(text, _DEBUG, "job", "warning")


_MEANINGS = {
    8: _application("a kernel stopped making progress"),
    11: _application("a corrupt command stream"),
    13: _application("an exception in a kernel, such as an index out of range"),
    25: _application("an illegal command stream"),
    31: _application("an illegal memory access"),
    32: _application("a corrupt command stream"),
    43: _application("the job was stopped after a fault of its own"),
    45: Meaning("the job's work was cancelled", "Normal after a kill or Ctrl-C.", "job", "info"),
    46: Meaning("it stopped processing", RESET),
    48: Meaning("an uncorrectable (double-bit) ECC error", RESET),
    54: Meaning("its auxiliary power is not connected", "Check its power cables."),
    62: Meaning("its microcontroller halted", RESET),
    63: Meaning("a bad memory row will be remapped", _WHEN_FREE, severity="warning"),
    64: Meaning("a bad memory row could not be remapped", RESET),
    68: _application("an exception in the video decoder"),
    69: _application("a graphics class error"),
    74: Meaning("an NVLink error", RESET_ALL),
    79: Meaning("it has fallen off the bus", REBOOT),
    80: _application("corrupt data was sent to the GPU"),
    92: Meaning("many correctable ECC errors", "Watch its ECC counts.", severity="warning"),
    94: Meaning(
        "an ECC error, contained to one job",
        f"Restart that job. {_WHEN_FREE}",
        severity="warning",
    ),
    95: Meaning("an ECC error that could not be contained", RESET),
    109: Meaning("a context switch timed out", RESET),
    110: Meaning("a security fault", RESET),
    119: Meaning("its system processor (GSP) did not answer", RESET),
    120: Meaning("an error in its system processor (GSP)", RESET),
    136: Meaning("link training failed", RESET_ALL),
    140: Meaning("an ECC error that was not recovered", RESET),
    143: Meaning("it failed to initialise", RESET),
    155: Meaning("an NVLink went down", RESET_ALL),
    156: Meaning("part of it was retired", RESET),
    158: Meaning("a fatal timeout", RESET),
}
_NVLINK5 = range(144, 151)
_RECOVERY = 154
# For these Xids the driver's event gives only the number. The details are in the kernel's log.
TOLD_BY_THEIR_LINES = (*_NVLINK5, _RECOVERY)
_NVLINK5_LINE = re.compile(r"\b(Fatal|Nonfatal)\b(?:.*?\(0x([0-9a-f]{8}))?")
_HARMLESS_NETIR = (0x26, 0x28)  # subcodes of Xid 149, in bits 20 to 25 of its first word
_NEW_ACTION = re.compile(r" to 0x([0-9a-f]+) \(")
_RECOVERY_ACTIONS = {
    1: Meaning("needs a reset", RESET),
    2: Meaning("needs a reboot of the machine", REBOOT),
    3: Meaning(
        "needs its peer-to-peer traffic drained",
        "Stop the jobs that use it together with other GPUs. The driver then says what is next.",
        severity="warning",
    ),
    4: Meaning("needs to be drained and reset", f"Start no new job on it. {_WHEN_FREE}"),
    5: Meaning("needs its IMEX domain recovered", "Restart nvidia-imex on the domain's nodes."),
    6: Meaning("needs a reset of its bus", REBOOT),
    7: Meaning("needs a reboot of the machine", REBOOT),
}
_ALWAYS_FATAL_SXIDS = (12020, 22003, 22011, *range(23001, 23018))
_SXID_LINE = re.compile(r", Fatal, (.{1,80})")
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 82, 83, 84, 86, 88, 89, *range(96, 106), 139)
_NEED_NO_ACTION = (
    14,
    37,
    38,
    44,
    66,
    67,
    93,
    106,
    107,
    108,
    121,
    137,
    141,
    152,
    153,
    157,
    160,
    161,
)
_MEANINGS |= {
    **dict.fromkeys(_COPY_ENGINES, _application("an exception in a copy engine")),
    **dict.fromkeys(_MEDIA_ENGINES, _application("an exception in a video or image engine")),
    **dict.fromkeys(
        _NEED_NO_ACTION,
        Meaning("a notice that needs no action", "If it recurs, ask NVIDIA.", severity="info"),
    ),
    **dict.fromkeys((171, 172), _MEANINGS[48]),
}


_RESETS = {
    "begun": "the driver began to reset it",
    "succeeded": "the driver reset it",
    "failed": "the driver failed to reset it",
}
_UNUSABLE = {
    "lost": Meaning("is lost", REBOOT),
    "needs a reset": Meaning("needs a reset", RESET),
    "does not answer": Meaning("answers every call with an unknown error", REBOOT),
    "lacks power": Meaning("lacks power", "Check its power cables."),
    "has an interrupt problem": Meaning("has an interrupt problem", REBOOT),
}
MISSING = Meaning("is missing", REBOOT)


def meaning_of(event: GpuEvent) -> Meaning | None:
    """What a GPU's event means, or None if it reports no fault."""
    xid, line = event.xid, event.line
    if xid is None:
        return _amdgpu(event)
    if event.of_switch:
        return _switch(xid, line or "")
    if xid == _RECOVERY:
        return _recovery(line or "")
    if xid in _NVLINK5:
        return _nvlink5(xid, line or "")
    unknown = Meaning(
        "an error that gpuwatch does not know",
        "Look it up in NVIDIA's Xid catalogue.",
        severity="warning",
    )
    return _MEANINGS.get(xid, unknown)


def _switch(sxid: int, line: str) -> Meaning | None:
    fatal = _SXID_LINE.search(line)
    text = f"a fatal error ({fatal[1].strip()})" if fatal else "a fatal error"
    if sxid in _ALWAYS_FATAL_SXIDS:
        return Meaning(text, "Reboot the machine. If it recurs, have the baseboard checked.")
    return Meaning(text, RESET_ALL) if fatal else None


def _recovery(line: str) -> Meaning | None:
    number = int(match[1], 16) if (match := _NEW_ACTION.search(line)) else None
    if number in _RECOVERY_ACTIONS:
        return _RECOVERY_ACTIONS[number]._replace(text=f"it {_RECOVERY_ACTIONS[number].text}")
    advice = "`nvidia-smi -q` shows it as the GPU Recovery Action."
    unnamed = Meaning("its recovery action has changed", advice, severity="warning")
    return None if number == 0 else unnamed


def _nvlink5(xid: int, line: str) -> Meaning:
    """The meaning of an NVLink 5 Xid.

    A non-fatal error is said to need no action, because an Xid 154 follows if it does need a
    repair.
    """
    if (match := _NVLINK5_LINE.search(line)) is None:
        return Meaning("an NVLink error", "See in dmesg whether it was fatal.", severity="warning")
    excused = xid == 149 and int(match[2] or "0", 16) >> 20 & 0x3F in _HARMLESS_NETIR
    if match[1] == "Fatal" and not excused:
        return Meaning("a fatal NVLink error", RESET_ALL)
    return Meaning(
        "an NVLink error that needs no action", "If it recurs, ask NVIDIA.", "node", "info"
    )


def _amdgpu(event: GpuEvent) -> Meaning:
    parts = [f"ring {event.ring} timed out"] if event.ring else []
    if event.reset not in _RESETS:
        advice = "A kernel of that process ran too long or hung. The GPU itself was not reset."
        return Meaning(", ".join(parts), advice, "job", "warning")
    parts += [_RESETS[event.reset], *["its VRAM was lost"] * event.memory_lost]
    restart = (
        "Restart the jobs on it, as its memory may be lost. "
        "If it recurs, check dmesg for RAS errors."
    )
    return Meaning(", ".join(parts), REBOOT if event.reset == "failed" else restart)


def condition_of(gpu: Gpu) -> Meaning | None:
    """The lasting fault that the GPU's reading shows, if any.

    Its text is worded to follow the GPU's name, as in "GPU 0 is lost".
    """
    if gpu.error in _UNUSABLE:
        return _UNUSABLE[gpu.error]
    if gpu.remapped_rows and gpu.remapped_rows.failed:
        return Meaning("has bad memory that can't be remapped", "Drain it and have it replaced.")
    if gpu.ecc_uncorrected:
        return Meaning(f"has had {count(gpu.ecc_uncorrected, 'uncorrectable ECC error')}", RESET)
    if gpu.recovery_action in _RECOVERY_ACTIONS:
        return _RECOVERY_ACTIONS[gpu.recovery_action]
    if gpu.remapped_rows and gpu.remapped_rows.pending:
        return Meaning("has a bad memory row to remap", _WHEN_FREE, severity="warning")
    return None

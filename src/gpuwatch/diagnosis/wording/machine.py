"""Turns a verdict on the machine into a finding."""

from typing import assert_never

from msgspec.structs import replace

from gpuwatch.diagnosis.wording.leaks import leak_words
from gpuwatch.diagnosis.wording.links import link_words
from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.gpu_faults import REBOOT, RESET_COMMAND, THIS_GPU
from gpuwatch.model.incidents import Culprit, Finding
from gpuwatch.model.kinds import Kind
from gpuwatch.model.links import Flaw
from gpuwatch.model.machine import MachineVerdict, Trouble
from gpuwatch.model.report import Source
from gpuwatch.model.text import count, duration, size, spans, who

# The most log lines that are kept for one GPU, and the most events that are named.
_LINES, _EVENTS = 8, 4
_STUCK_DRIVER = "Jobs on these GPUs may be stuck too. See dmesg; a reboot is the usual repair."


def machine_finding(verdict: MachineVerdict, host: str | None, driver: Source | None) -> Finding:
    """The finding for a verdict on the machine.

    `driver` is the state of the source of GPU readings. It is None for a verdict from a log, and
    `host` may then be None too.
    """
    uses, events = verdict.processes, [each.event for each in verdict.events]
    happened, leaks = verdict.trouble is Trouble.GPU_EVENT, verdict.trouble is Trouble.LEAK
    flaws = verdict.link_faults
    address = verdict.gpu.pci_address if verdict.gpu else events[0].pci_address if events else None
    ranks = {use.pid: use.rank for use in uses}
    pids = (
        _authors(verdict)
        if happened
        else ranks
        if leaks or verdict.trouble in (Trouble.ORPHANED, Trouble.IDLE)
        else ()
    )
    line = verdict.container.frame if verdict.container else None
    summary, advice = _words(verdict, host, driver)
    if verdict.bygone:
        summary += ", before this watch began"
        advice = f"It reads as healthy now. If it has not been repaired since: {advice}"
    elif verdict.awaits_repair:
        advice += " If it is repaired in another way, or was taken out, acknowledge this incident."
    evidence = "driver" if verdict.trouble is Trouble.GPU_CONDITION else None
    return Finding(
        key=verdict.key,
        kind=verdict.kind,
        severity=verdict.severity,
        scope=verdict.scope,
        event=happened or any(fault.flaw is Flaw.PORT_BOUNCED for fault in flaws),
        occurred=events[0].at if events and driver else None,
        summary=summary,
        advice=advice.replace(THIS_GPU, f" -i {address}" if address else ""),
        evidence=("kernel log" if events[0].line else "driver event") if happened else evidence,
        job=uses[0].job if uses else None,
        user=uses[0].user if uses else None,
        culprits=tuple(Culprit(ranks.get(pid), pid, host, line) for pid in pids),
        growth_bytes_per_second=round(verdict.bytes_per_second) if leaks else None,
        runs_out_in_seconds=round(verdict.seconds_left) if leaks else None,
        kernel_log="\n".join(event.line for event in events[:_LINES] if event.line) or None,
        gpus=verdict.gpus,
        awaits_repair=verdict.awaits_repair,
        window=verdict.window,
        baseline=verdict.baseline,
        adapter=verdict.port.device if verdict.port else None,
        only_slows=verdict.trouble is Trouble.SLOWED_BY_HARDWARE
        or (bool(flaws) and not any(fault.stops_traffic for fault in flaws)),
    )


def caused_by(finding: Finding, cause: Finding, identifier: str, *, sure: bool = True) -> Finding:
    """Returns the finding with `cause` added as its likely cause.

    `sure` says that the job is known to have used the faulty device.
    """
    used = "uses that port" if cause.adapter else "ran on that GPU"
    if cause.kind is Kind.LINK_FAULT and not cause.adapter:
        used = "ran on that host"
    lead = "Likely cause" if sure else f"Likely cause, if it {used}"
    advice = f"{lead}: {cause.summary}. {cause.advice} Otherwise: {finding.advice}"
    return replace(finding, likely_cause=identifier, advice=advice)


def _authors(verdict: MachineVerdict) -> list[int]:
    """The pids of the processes that caused the Xid.

    Hardware Xids are left out, as the process that their line names can be a bystander.
    """
    own = (event for event, _ in verdict.events if verdict.scope == "job" or event.ring)
    return list(dict.fromkeys(event.pid for event in own if event.pid))[:_LINES]


def _events(verdict: MachineVerdict, place: str) -> Words:
    first, lead = verdict.events[0]
    address = " ".join(filter(None, (first.pci_address, first.uuid and f"({first.uuid})")))
    texts: dict[int | None, str] = {}
    for event, meaning in verdict.events:
        if meaning.severity != "info" or event is first:
            number = f"{'S' * event.of_switch}Xid {event.xid}, " * bool(event.xid)
            texts.setdefault(event.xid, number + meaning.text)
    name, pids = verdict.gpu.index if verdict.gpu else address or "?", _authors(verdict)
    whose = f" (pid {', '.join(map(str, pids))})" if pids else ""
    device, told = "NVSwitch" if first.of_switch else "GPU", list(texts.values())[:_EVENTS]
    return Words(f"{device} {name}{place}: {'; '.join(told)}{whose}", lead.advice)


def _words(verdict: MachineVerdict, host: str | None, driver: Source | None) -> Words:
    gpu = f"GPU {verdict.gpu.index}" if verdict.gpu else "host"
    amount, total, uses = size(verdict.amount), size(verdict.total), verdict.processes
    detail, remedy = (driver.detail, driver.remedy) if driver else (None, None)
    match verdict.trouble:
        case Trouble.GPU_EVENT:
            return _events(verdict, f" on {host}" if host and driver is None else "")
        case Trouble.GPU_CONDITION:
            text, advice, *_ = verdict.condition or ("", "")
            after = "".join(
                f" after Xid {event.xid} ({what.text})" for event, what in verdict.events
            )
            return Words(f"{gpu} {text}{after}", advice)
        case Trouble.DRIVER_HANGS:
            return Words(f"The GPU driver hangs: {detail}", _STUCK_DRIVER)
        case Trouble.DRIVER_BROKEN:
            return Words(f"The GPU driver is broken: {detail}", remedy or _STUCK_DRIVER)
        case Trouble.TOO_FEW_GPUS:
            return Words(
                f"The machine has {count(len(verdict.gpus), 'GPU')}, "
                f"and should have {verdict.amount}",
                f"Compare with lspci, and see dmesg. {REBOOT}",
            )
        case Trouble.OVERHEATED:
            degrees = verdict.gpu and verdict.gpu.temperature_celsius
            return Words(
                f"{gpu} is slowed down by heat" + ("" if degrees is None else f" ({degrees} C)"),
                "Check its fans, its airflow and the inlet temperature.",
            )
        case Trouble.SLOWED_BY_HARDWARE:
            braked = verdict.gpu and "power-brake" in (verdict.gpu.throttle_reasons or ())
            clock = verdict.gpu and verdict.gpu.sm_clock_mhz
            return Words(
                f"{gpu} is slowed down by {'the power brake' if braked else 'its hardware'}"
                + (f" ({clock} MHz)" if clock else ""),
                "Check the machine's power supplies and cables, and its BMC's event log.",
            )
        case Trouble.LINK:
            return link_words(verdict)
        case Trouble.LEAK:
            return leak_words(verdict)
        case Trouble.MEMORY_NEARLY_GONE:
            return Words(
                f"{gpu} has {amount} of {total} left, and its use is growing",
                "An out-of-memory error is near. Lower the batch size, or move a process off it.",
            )
        case Trouble.MEMORY_UNACCOUNTED:
            return Words(
                f"{gpu} holds {amount} that no process accounts for",
                "As root, find the holder with `gpuwatch release -- fuser -v /dev/nvidia*`. "
                f"If there is none, run `{RESET_COMMAND}{THIS_GPU}`.",
            )
        case Trouble.ORPHANED:
            pids, held = sorted(use.pid for use in uses), f"{amount} of " * bool(verdict.amount)
            return Words(
                f"{uses[0].name} ({who((None, pid) for pid in pids)}) holds {held}GPU memory, "
                "and its launcher has gone",
                f"Nothing will clean it up. If the job is over: kill {' '.join(map(str, pids))}",
            )
        case Trouble.IDLE:
            whose = f"{uses[0].user}'s " * bool(uses[0].user)
            held = f"GPU{'s' * (len(verdict.gpus) > 1)} {spans(g.index for g in verdict.gpus)}"
            return Words(
                f"{whose}{uses[0].name} ({who((None, use.pid) for use in uses)}) holds {amount} of "
                f"{held}, and has run nothing there for {duration(verdict.lasted)}",
                "If it is a forgotten notebook or job, ending it frees the GPU.",
            )
        case Trouble.SHM_FULL:
            return Words(
                f"/dev/shm, as {uses[0].name} sees it, has {amount} of {total} in use",
                "DataLoader workers die of SIGBUS when it fills. Enlarge it (--shm-size), use "
                "fewer workers, or remove stale files.",
            )
        case _:
            assert_never(verdict.trouble)

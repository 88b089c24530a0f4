"""The kernel's log: segfaults, OOM kills, NVIDIA's Xids and SXids, and amdgpu's resets."""

import copy
import math
import re
import signal
from collections.abc import Iterable

from gpuwatch.formats.logs.base import Line, OpenLog, Reader
from gpuwatch.model.gpus import Reset
from gpuwatch.model.logs import NOBODY, Exit, Fault, GpuError, Sign
from gpuwatch.model.stacks import Frame

_HEX = r"([0-9a-f]{1,16})"
_PCI = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]*\): (\d{{1,4}})\b(?:, pid='?(\d{{1,9}}))?", re.I
)
_SXID = re.compile(rf"SXid \((?:PCI:)?{_PCI}[^)]*\): (\d{{1,5}})\b", re.I)
_SEGFAULT = re.compile(
    rf"\[(\d{{1,8}})\]:? (?:segfault at {_HEX} ip |(general protection|trap [a-z0-9 ]{{1,20}}?)"
    rf"(?: fault)? ip:){_HEX}"
)
_MAPPING = re.compile(rf" in (\S{{1,255}}?)\[(?:{_HEX},)?{_HEX}\+[0-9a-f]+\]")
_TRAPS = {"trap divide error": signal.SIGFPE, "trap invalid opcode": signal.SIGILL}
_OOM = re.compile(r"Killed process (\d{1,8}) \((.{1,32}?)\)(?:, UID \d+,)? total-vm:\d+kB")
_OOM_CONTEXT = re.compile(r"oom-kill:constraint=.*?(?:oom_memcg=([^,]{1,400}),|global_oom)")
_UUID = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}\S*: (GPU-[0-9a-f-]{{36}})", re.I)
_OFF_THE_BUS = re.compile(rf"NVRM: GPU (?:at )?{_PCI}\S*:? (?:GPU )?has fallen off the bus", re.I)
_AMD = re.compile(rf"amdgpu {_PCI}\.\d:", re.I)
_RING = re.compile(r"ring (\S{1,40}) timeout, (?:signaled seq|but soft recovered)")
_AMD_PROCESS = re.compile(r"Process (?:information: process )?.{0,32}? pid (\d{1,8})")
_RESET = re.compile(r"GPU reset(?: (begin)|(?:\(\d+\))? (succeeded!|failed))|(Ring \S+ reset succ)")
_MAX_GPUS = 4096
_ONE_FAULT = 60.0  # after this many quiet seconds, amdgpu's lines belong to a new fault


class Kernel(Reader):
    CUES = (
        *("segfault at ", "traps: ", "Killed process ", "oom-kill:", "NVRM: Xid (", "NVRM: GPU "),
        *(" timeout, signaled", " timeout, but soft", "GPU reset", ": SXid ("),
    )
    PATIENCE = 100

    def __init__(self, log: OpenLog) -> None:
        super().__init__(log)
        self._uuids: dict[str, str] = {}
        self._cgroup = ""
        self.amd_fault: GpuError | None = None

    def read(self, line: Line) -> None:
        text = line.text
        if "NVRM: " in text:
            self._nvidia(line)
        elif "SXid" in text and (match := _SXID.search(text)):
            sign = GpuError(form="xid", address=_address(match[1]), xid=int(match[2]), message=text)
            sign.of_switch = True
            self.log.add(sign, line)
        elif match := _SEGFAULT.search(text):
            self.log.add(_segfault(match, text), line)
        elif match := _OOM_CONTEXT.search(text):
            self._cgroup = match[1] or ""
        elif match := _OOM.search(text):
            kill = Exit(form="kernel", code=-signal.SIGKILL, pid=int(match[1]), out_of_memory=True)
            kill.cgroup = self._cgroup or ("" if "cgroup out of memory" in text else None)
            kill.message, self._cgroup = text, ""
            self.log.add(kill, line)
        elif "amdgpu" in text or "[drm" in text:
            self._amdgpu(line)

    def _nvidia(self, line: Line) -> None:
        if match := _UUID.search(line.text):
            if len(self._uuids) < _MAX_GPUS:
                self._uuids[_address(match[1])] = match[2]
            return
        if match := _XID.search(line.text):
            sign = GpuError(address=_address(match[1]), xid=int(match[2]))
            sign.pid = int(match[3] or 0) or None
        elif match := _OFF_THE_BUS.search(line.text):
            sign = GpuError(address=_address(match[1]), xid=79)
        else:
            return
        sign.form, sign.uuid, sign.message = "xid", self._uuids.get(sign.address), line.text
        self.log.add(sign, line)

    def _amdgpu(self, line: Line) -> None:
        """Adds a line of amdgpu's to the current fault, or starts a new fault with it.

        One fault takes many lines, and in older kernels the first of them do not name the GPU.
        """
        text, sign = line.text, self.amd_fault
        address = _address(match[1]) if (match := _AMD.search(text)) else ""
        ring, reset = _RING.search(text), _RESET.search(text)
        if sign is not None and address and sign.address not in ("", address):
            sign = None
        if sign is None and (ring or (reset and not reset[3])):
            sign = self.amd_fault = self.log.add(GpuError(form="amdgpu", message=text), line)
        if sign is None:
            return
        sign.address = sign.address or address
        if ring:
            sign.ring = sign.ring or ring[1]
        elif reset:
            ended: Reset = "failed" if reset[2] == "failed" else "succeeded"
            sign.reset = "ring" if reset[3] else "begun" if reset[1] else ended
        elif match := _AMD_PROCESS.search(text):
            sign.pid = sign.pid or int(match[1]) or None
        sign.memory_lost |= "VRAM is lost" in text
        if ring or reset:
            self.expect_more()

    def close(self) -> None:
        self.amd_fault = None


class KernelStream:
    """Runs the `Kernel` reader on live lines, as the kernel writes them."""

    def __init__(self) -> None:
        self._reader = Kernel(OpenLog("kernel"))
        self._fault_at = -math.inf

    def signs(self, lines: Iterable[tuple[float, str]]) -> list[tuple[float, Sign]]:
        """The signs in these lines, each with its time.

        An amdgpu fault is returned again whenever later lines add to it.
        """
        reader, found = self._reader, []
        for at, text in lines:
            if reader.busy and at - self._fault_at > _ONE_FAULT:
                reader.rest()
            if reader.busy or _CUE.search(text):
                before = reader.amd_fault and copy.copy(reader.amd_fault)
                reader.take(Line(text, 0, NOBODY, "", "", 0, b""))
                signs, reader.log.signs = reader.log.signs, []
                if (fault := reader.amd_fault) is not None and fault != before:
                    self._fault_at = at
                    # Older kernels name the GPU only some lines later.
                    signs = [copy.copy(fault)] if fault.address else []
                found += [(at, sign) for sign in signs]
        return found


_CUE = re.compile("|".join(map(re.escape, Kernel.CUES)))


def _address(text: str) -> str:
    return f"{text[-10:].lower()}.0"


def _segfault(match: re.Match[str], text: str) -> Fault:
    fault = Fault(form="kernel", pid=int(match[1]), message=text)
    fault.signal = _TRAPS.get(
        match[3], signal.SIGTRAP if match[3] == "trap int3" else signal.SIGSEGV
    )
    fault.address = int(match[2], 16) if match[2] else None
    if mapping := _MAPPING.search(text, match.end()):
        # Older kernels give only the start of the mapping, which need not be that of the file.
        offset = int(mapping[2], 16) if mapping[2] else int(match[4], 16) - int(mapping[3], 16)
        fault.frames = [Frame(library=mapping[1], offset=offset if offset >= 0 else None)]
    return fault

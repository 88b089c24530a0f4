"""The child process that calls NVML, since any such call can block for ever or crash.

Each line on standard input gives the period of the slow readings, and is answered with one reading
as a JSON line. An empty line before the first answer says that NVML has started. This module
imports little, because `gpuwatch --once` waits for it to start.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from gpuwatch.sensors.gpus.nvml_calls import UNREADABLE, Calls
from gpuwatch.sensors.gpus.slow_readings import SlowReadings

_COMPUTE_MODES = {0: "default", 1: "exclusive-thread", 2: "prohibited", 3: "exclusive-process"}
_THROTTLES = {
    0x2: "application-clocks",
    0x4: "power-cap",
    0x8: "hardware-slowdown",
    0x10: "sync-boost",
    0x20: "software-thermal",
    0x40: "hardware-thermal",
    0x80: "power-brake",
    0x100: "display-clock",
}
_ERRORS = UNREADABLE | {
    nvml.NVML_ERROR_NO_PERMISSION: "denied",
    nvml.NVML_ERROR_UNKNOWN: "does not answer",
}
_XID_EVENT = 0x8
_MAX_EVENTS = 64
_FIRST_SLOW_READINGS = 0.25  # seconds that the first answer waits for the slow readings
_GRACE_MODELS = ("GH200", "GB200", "GB300")


class Probe:
    def __init__(self) -> None:
        nvml.nvmlInit()
        self._calls = Calls()
        self._ask = self._calls.ask
        self._identities: dict[int, dict[str, Any]] = {}
        self._slow: dict[int, SlowReadings] = {}
        self._uuids: dict[int | None, str | None] = {}
        self._driver = self._ask("nvmlSystemGetDriverVersion")
        self._events = self._ask("nvmlEventSetCreate")
        self._library = _loaded_library()
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                # Getting a handle may be what wakes a GPU, so it is done as part of starting.
                nvml.nvmlDeviceGetHandleByIndex(index)

    def read(self, period: float) -> dict[str, Any]:
        gpus = [self._gpu(index, period) for index in range(nvml.nvmlDeviceGetCount())]
        deadline = time.monotonic() + _FIRST_SLOW_READINGS
        for gpu in gpus:
            if "error" not in gpu:
                slow = self._slow[gpu["index"]]
                slow.first.wait(max(0.0, deadline - time.monotonic()))
                slow.first.set()
                slow.period = period
                gpu |= slow.latest()
                shares = gpu.pop("shares", None)
                for process in gpu["processes"] or () if shares is not None else ():
                    process["utilization_percent"] = shares.get(process["pid"], 0)
        replaced = self._library is not None and _inode(self._library[0]) != self._library[1]
        return {"driver": self._driver, "gpus": gpus, "xids": self._xids(), "replaced": replaced}

    def _gpu(self, index: int, period: float) -> dict[str, Any]:
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            self._calls.balance = 0
            measured = self._measure(handle)
            if self._calls.balance < 0 and "memory_total_bytes" not in measured:
                raise nvml.NVMLError(nvml.NVML_ERROR_UNKNOWN)
            if index not in self._identities:
                identity = self._identities[index] = self._identify(handle)
                self._uuids[_address(handle)] = identity["uuid"]
                self._slow[index] = SlowReadings(handle, identity["pci_address"], period)
            return {"index": index, **self._identities[index], **measured}
        except nvml.NVMLError as error:
            return {"index": index, "error": _ERRORS.get(error.value, str(error))}

    def _identify(self, handle: Any) -> dict[str, Any]:
        if self._events is not None:
            self._ask("nvmlDeviceRegisterEvents", handle, _XID_EVENT, self._events)
        pci = self._ask("nvmlDeviceGetPciInfo", handle)
        name, node = (self._ask(f"nvmlDeviceGet{what}", handle) for what in ("Name", "NumaNodeId"))
        return {
            "uuid": self._ask("nvmlDeviceGetUUID", handle),
            "name": name,
            "holds_page_cache": (node is not None and node >= 0)
            or any(model in (name or "") for model in _GRACE_MODELS),
            "pci_address": pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        }

    def _memory(self, handle: Any) -> dict[str, Any]:
        # Version 2 is tried first, as version 1 counts the driver's reserved memory as used.
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle, version=nvml.nvmlMemory_v2)
        memory = memory or self._ask("nvmlDeviceGetMemoryInfo", handle)
        if not memory or not memory.total:  # unified memory, as on GB10
            return {}
        return {"memory_used_bytes": memory.used, "memory_total_bytes": memory.total}

    def _measure(self, handle: Any) -> dict[str, Any]:
        def ask(name: str, *arguments: Any, then: Callable[[Any], Any] = lambda v: v) -> Any:
            value = self._ask(f"nvmlDeviceGet{name}", handle, *arguments)
            return None if value is None else then(value)

        reasons = ask("CurrentClocksEventReasons")
        reasons = ask("CurrentClocksThrottleReasons") if reasons is None else reasons
        temperature = ask("TemperatureV", nvml.NVML_TEMPERATURE_GPU)
        if temperature is None:  # the older call is the fallback, as CUDA 14 removes it
            temperature = ask("Temperature", nvml.NVML_TEMPERATURE_GPU)
        rows = ("correctable", "uncorrectable", "pending", "failed")
        rates = ask("UtilizationRates")
        return {
            **self._memory(handle),
            "utilization_percent": rates and rates.gpu,
            "memory_utilization_percent": rates and rates.memory,
            "temperature_celsius": temperature,
            "power_watts": ask("PowerUsage", then=lambda milliwatts: milliwatts / 1000),
            "power_limit_watts": ask(
                "EnforcedPowerLimit", then=lambda milliwatts: milliwatts / 1000
            ),
            "sm_clock_mhz": ask("ClockInfo", nvml.NVML_CLOCK_SM),
            "memory_clock_mhz": ask("ClockInfo", nvml.NVML_CLOCK_MEM),
            "throttle_reasons": None
            if reasons is None
            else [n for b, n in _THROTTLES.items() if reasons & b],
            "ecc_corrected": ask("TotalEccErrors", 0, nvml.NVML_VOLATILE_ECC),
            "ecc_uncorrected": ask("TotalEccErrors", 1, nvml.NVML_VOLATILE_ECC),
            "remapped_rows": ask(
                "RemappedRows",
                then=lambda r: dict(zip(rows, (*r[:2], *map(bool, r[2:])), strict=True)),
            ),
            "compute_mode": ask("ComputeMode", then=_COMPUTE_MODES.get),
            "mig_instances": self._mig(handle)
            if ask("MigMode", then=lambda modes: modes[0])
            else [],
            "processes": self._processes(handle),
        }

    def _mig(self, handle: Any) -> list[dict[str, Any]]:
        slots = range(self._ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
        found = (self._ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
        return [
            {
                "uuid": self._ask("nvmlDeviceGetUUID", instance),
                "name": self._ask("nvmlDeviceGetName", instance),
                **self._memory(instance),
            }
            for instance in found
            if instance is not None
        ]

    def _processes(self, handle: Any) -> list[dict[str, Any]] | None:
        memory: dict[int, int | None] = {}
        computing = set()
        for kind in ("Compute", "Graphics", "MPSCompute"):
            listed = self._ask(f"nvmlDeviceGet{kind}RunningProcesses_v3", handle)
            if listed is None:  # drivers before R510
                listed = self._ask(f"nvmlDeviceGet{kind}RunningProcesses_v2", handle)
            if listed is None and kind == "Compute":
                return None
            for process in listed or ():
                memory[process.pid] = memory.get(process.pid) or process.usedGpuMemory
                if kind != "Graphics":
                    computing.add(process.pid)
        return [
            {"pid": pid, "memory_bytes": used, "graphics": pid not in computing}
            for pid, used in memory.items()
        ]

    def _xids(self) -> list[dict[str, Any]]:
        found = []
        for _ in range(_MAX_EVENTS if self._events is not None else 0):
            try:
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
            except nvml.NVMLError:
                break
            found.append({"xid": event.eventData, "uuid": self._owner(event.device)})
        return found

    def _owner(self, device: Any) -> str | None:
        """The UUID of an event's GPU, looked up by its handle, as a lost GPU can't be asked."""
        return self._uuids.get(_address(device))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _loaded_library() -> tuple[str, int | None] | None:
    """The path and inode of the loaded NVML library, by which a driver upgrade is noticed."""
    with open("/proc/self/maps") as maps:
        paths = (line[line.index("/") : -1] for line in maps if "/libnvidia-ml.so" in line)
        return next(((path, _inode(path)) for path in paths), None)


def main() -> None:
    # PR_SET_PDEATHSIG: die with the parent, even while blocked in an NVML call.
    ctypes.CDLL(None).prctl(1, signal.SIGKILL, 0, 0, 0)
    probe = None
    for period in sys.stdin.buffer:
        try:
            if probe is None:
                probe = Probe()
                os.write(1, b"\n")
            reading = probe.read(float(period))
        except nvml.NVMLError as error:
            reading = {"error": error.value, "message": str(error)}
        os.write(1, json.dumps(reading).encode() + b"\n")


if __name__ == "__main__":
    main()

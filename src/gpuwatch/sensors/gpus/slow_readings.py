"""The probe's readings that take long or change slowly: links, traffic and use by each process.

Reading PCIe throughput alone blocks for 20 ms a call, so each GPU has a thread for these readings,
and no tick waits for that thread.
"""

import contextlib
import ctypes
import os
import threading
import time
from typing import Any

import pynvml as nvml

from gpuwatch.sensors.gpus.nvml_calls import Calls
from gpuwatch.system import pci

_MAX_NVLINKS, _ALL_LINKS = 36, 0xFFFFFFFF
_LINK_STATE, _RECOVERY_ACTION, _NVLINK_TX_KIB, _NVLINK_RX_KIB = 165, 230, 138, 139
_FAILED_RECOVERIES = 214  # a field that is kept for each link, from NVLink 5 on
# For each counter: the field that sums it over all links, and its number in the older call,
# nvmlDeviceGetNvLinkErrorCounter.
_NVLINK_ERRORS = {"nvlink_replay": (52, 0), "nvlink_recovery": (59, 1), "nvlink_crc": (38, 2)}
_FABRIC_STATES = {1: "not started", 2: "in progress", 3: "registered"}
# The ids of these metrics in GPM, NVML's GPU performance monitoring.
_ACTIVITIES = {"sm_activity_percent": 2, "tensor_activity_percent": 5}
_OUT_OF_DATE = 3  # periods after which a reading is no longer reported


class SlowReadings:
    def __init__(self, handle: Any, address: str | None, period: float) -> None:
        self._handle, self._address, self.period = handle, address, period
        self._calls = Calls()
        self._latest: tuple[float, dict[str, Any]] = 0.0, {}
        self._moved: tuple[float, list[int | None]] | None = None
        self._gpm: list[Any] | None = None  # two samples, the newer last; empty without GPM
        self.first = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def latest(self) -> dict[str, Any]:
        at, values = self._latest
        return dict(values) if time.monotonic() - at < _OUT_OF_DATE * self.period + 1 else {}

    def _run(self) -> None:
        pause = min(1.0, self.period)  # the first pause is short, as a rate needs two readings
        while True:
            with contextlib.suppress(nvml.NVMLError):  # the probe's main reading reports the error
                values = self._read()
                self._latest = time.monotonic(), values
            self.first.set()
            time.sleep(pause)
            pause = self.period

    def _get(self, name: str, *arguments: Any) -> Any:
        return self._calls.ask(f"nvmlDeviceGet{name}", self._handle, *arguments)

    def _read(self) -> dict[str, Any]:
        up, down = self._nvlinks()
        device = self._address and f"/sys/bus/pci/devices/{self._address}"
        speed = self._get("CurrPcieLinkGeneration")
        links = {
            "nvlinks_up": up,
            "nvlinks_down": down,
            "fabric": self._fabric(),
            "width": self._get("CurrPcieLinkWidth"),
            "full_width": self._get("MaxPcieLinkWidth"),
            "slot_width": pci.full_width(os.path.join(device, "..")) if device else None,
            "at_full_speed": bool(speed) and speed == self._get("MaxPcieLinkGeneration"),
            "errors": self._nvlink_errors(up) | (pci.error_counts(device) if device else {}),
        }
        # The probe's first answer waits for this reading, so the first reading leaves out PCIe
        # throughput, which takes 40 ms.
        sent, received = (
            self._get("PcieThroughput", way) if self.first.is_set() else None for way in (0, 1)
        )
        return {
            "links": links,
            "recovery_action": self._calls.fields(self._handle, [_RECOVERY_ACTION])[0],
            "pcie_tx_bytes_per_second": sent and sent * 1024,
            "pcie_rx_bytes_per_second": received and received * 1024,
            **(self._nvlink_traffic() if up else {}),
            "shares": self._shares(),
            **self._activity(),
        }

    def _nvlinks(self) -> tuple[list[int], list[int]]:
        active: dict[int, bool] = {}
        for link in range(_MAX_NVLINKS):
            if (state := self._get("NvLinkState", link)) is not None:
                active[link] = bool(state)
            elif self._calls.error != nvml.NVML_ERROR_NOT_SUPPORTED:
                break
        inactive = [link for link, up in active.items() if not up]
        # NvLinkState can't tell a link that is down from one that is asleep to save power, but the
        # link-state field can.
        scopes = [(_LINK_STATE, link) for link in inactive]
        states = self._calls.fields(self._handle, scopes) if scopes else []
        down = [link for link, state in zip(inactive, states, strict=True) if not state]
        return sorted(active.keys() - down), down

    def _nvlink_errors(self, links: list[int]) -> dict[str, int]:
        if not links:
            return {}
        totals = self._calls.fields(self._handle, [field for field, _ in _NVLINK_ERRORS.values()])
        found = {}
        for (name, (_, counter)), total in zip(_NVLINK_ERRORS.items(), totals, strict=True):
            each = [total]
            if total is None:
                each = [self._get("NvLinkErrorCounter", link, counter) for link in links]
            if None in each and name == "nvlink_recovery":
                each = self._calls.fields(self._handle, [(_FAILED_RECOVERIES, n) for n in links])
            if None not in each:
                found[name] = sum(filter(None, each))
        return found

    def _nvlink_traffic(self) -> dict[str, int]:
        fields = [(_NVLINK_TX_KIB, _ALL_LINKS), (_NVLINK_RX_KIB, _ALL_LINKS)]
        before, self._moved = (
            self._moved,
            (time.monotonic(), self._calls.fields(self._handle, fields)),
        )
        if before is None:
            return {}
        seconds = self._moved[0] - before[0]
        return {
            f"nvlink_{way}_bytes_per_second": round((new - old) * 1024 / seconds)
            for way, old, new in zip(("tx", "rx"), before[1], self._moved[1], strict=True)
            if old is not None and new is not None and new >= old
        }

    def _fabric(self) -> str | None:
        if not hasattr(nvml, "c_nvmlGpuFabricInfo_t"):
            return None
        info = nvml.c_nvmlGpuFabricInfo_t()
        self._get("GpuFabricInfo", ctypes.byref(info))
        state = None if self._calls.error else _FABRIC_STATES.get(info.state)
        # A vGPU or MIG guest has no part in the fabric, and is told that as "not supported".
        failed = info.status not in (nvml.NVML_SUCCESS, nvml.NVML_ERROR_NOT_SUPPORTED)
        return "failed" if state == "registered" and failed else state

    def _activity(self) -> dict[str, int]:
        """How busy the SMs and their tensor cores were since the last call, from Hopper on."""
        ask, first = self._calls.ask, self._gpm is None
        if self._gpm is None:
            support = ask("nvmlGpmQueryDeviceSupport", self._handle)
            has_gpm = support is not None and support.isSupportedDevice
            self._gpm = [ask("nvmlGpmSampleAlloc") for _ in range(2 if has_gpm else 0)]
        self._gpm.reverse()
        if not self._gpm or ask("nvmlGpmSampleGet", self._handle, self._gpm[1]) is None or first:
            return {}
        request = nvml.c_nvmlGpmMetricsGet_t(nvml.NVML_GPM_METRICS_GET_VERSION, 2, *self._gpm)
        for metric, number in zip(request.metrics, _ACTIVITIES.values(), strict=False):
            metric.metricId = number
        if ask("nvmlGpmMetricsGet", request) is None:
            return {}
        answers = zip(_ACTIVITIES, request.metrics, strict=False)
        return {n: round(m.value) for n, m in answers if not m.nvmlReturn and 0 <= m.value <= 100}

    def _shares(self) -> dict[int, int] | None:
        """Each process's percentage of SM utilisation, by pid, or None if the driver can't say.

        A process that is not listed has used nothing.
        """
        samples = self._get("ProcessUtilization", int((time.time() - self.period) * 1e6))
        if samples is None:
            return {} if self._calls.error == nvml.NVML_ERROR_NOT_FOUND else None
        ordered = sorted(samples, key=lambda sample: sample.timeStamp)
        return {sample.pid: sample.smUtil for sample in ordered if sample.smUtil <= 100}

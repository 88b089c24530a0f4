"""GPU readings. None means unknown, never zero."""

from typing import Literal

from msgspec import Struct

from gpuwatch.model.links import GpuLinks
from gpuwatch.model.secrets import Masked

NO_READING = "no reading"  # the error of a GPU whose driver was not asked, or gave no answer
Reset = Literal["ring", "begun", "succeeded", "failed"]


class GpuProcess(Masked, frozen=True):
    pid: int
    memory_bytes: int | None = None
    user: str | None = None
    command: str | None = None
    cpu_percent: float | None = None
    rss_bytes: int | None = None
    job: str | None = None
    rank: int | None = None
    container: str | None = None
    slurm_job: str | None = None
    utilization_percent: int | None = None
    graphics: bool = False  # it draws, as a desktop does, and has no compute context
    pod: str | None = None


class RemappedRows(Struct, frozen=True):
    correctable: int
    uncorrectable: int
    pending: bool
    failed: bool


class MigInstance(Struct, frozen=True):
    uuid: str | None = None
    name: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


class Gpu(Struct, frozen=True):
    index: int
    uuid: str | None = None
    name: str | None = None
    vendor: str = "nvidia"
    pci_address: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    throttle_reasons: tuple[str, ...] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: RemappedRows | None = None
    compute_mode: str | None = None
    mig_instances: tuple[MigInstance, ...] = ()
    processes: tuple[GpuProcess, ...] | None = None
    error: str | None = None  # why it can't be read: "lost", "denied", or NVML's words
    memory_utilization_percent: int | None = None
    pcie_rx_bytes_per_second: int | None = None
    pcie_tx_bytes_per_second: int | None = None
    nvlink_rx_bytes_per_second: int | None = None
    nvlink_tx_bytes_per_second: int | None = None
    links: GpuLinks | None = None
    # The repair that the driver asks for, numbered as in Xid 154.
    recovery_action: int | None = None
    holds_page_cache: bool = False  # its memory is a NUMA node of the host, as on GH200
    sm_activity_percent: int | None = None
    tensor_activity_percent: int | None = None

    @property
    def computing(self) -> tuple[GpuProcess, ...]:
        return tuple(process for process in self.processes or () if not process.graphics)

    @property
    def identity(self) -> str:
        """A key for the GPU: its PCI address, or else its UUID or its index.

        The address is preferred because the kernel's log names a GPU by nothing else.
        """
        return self.pci_address or self.uuid or f"#{self.index}"


class GpuEvent(Struct, frozen=True):
    """An Xid from the NVIDIA driver or, with no Xid, a ring timeout or a reset of amdgpu's."""

    xid: int | None
    uuid: str | None = None
    pci_address: str | None = None
    pid: int | None = None
    line: str | None = None  # the line of the kernel's log that reports it
    at: float = 0.0  # seconds since boot
    ring: str | None = None  # the name of the amdgpu ring that timed out
    reset: Reset | None = None
    memory_lost: bool = False
    of_switch: bool = False  # an SXid, at the address of an NVSwitch

    def is_of(self, gpu: Gpu) -> bool:
        return gpu.identity == self.pci_address or (self.uuid is not None and gpu.uuid == self.uuid)

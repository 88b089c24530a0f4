"""Prometheus metrics. What is unknown has no sample, rather than a zero."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuwatch import __version__
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.incidents import STANDING_STILL
from gpuwatch.model.progress import Measures
from gpuwatch.model.report import EXIT_CODES, Job
from gpuwatch.model.runs import Outcome

HELP = {
    "build_info": "The version of gpuwatch.",
    "status": "0 ok, 1 warning, 2 critical, 3 unknown.",
    "last_sample_timestamp_seconds": "When these values were read.",
    "source_success": "Whether a source could be read. One that is absent counts as read.",
    "source_duration_seconds": "How long a source's last reading took.",
    "incidents_open": "Open incidents.",
    "stress_trials_total": "Trials of scheduled workloads.",
    "gpu_info": "A GPU's model.",
    "gpu_up": "Whether the GPU can be read.",
    "gpu_memory_used_bytes": "GPU memory in use.",
    "gpu_memory_capacity_bytes": "GPU memory in all.",
    "gpu_utilization_ratio": "The share of time in which a kernel ran.",
    "gpu_temperature_celsius": "GPU temperature.",
    "gpu_power_watts": "Power drawn.",
    "gpu_power_limit_watts": "The power limit.",
    "gpu_sm_clock_hertz": "The SM clock.",
    "gpu_throttled": "1 for each reason for which the GPU is slowed down.",
    "gpu_ecc_errors_total": "ECC errors since the driver was loaded.",
    "gpu_processes": "Processes on the GPU.",
    "gpu_memory_utilization_ratio": "The share of time in which GPU memory was read or written.",
    "gpu_sm_activity_ratio": "The share of the SMs that were busy.",
    "gpu_tensor_activity_ratio": "The share of time in which the tensor cores were busy.",
    "gpu_process_utilization_ratio": "The part of the GPU's utilisation that a job has.",
    "gpu_link_bytes_per_second": "Traffic to or from the GPU, over PCIe or NVLink.",
    "port_up": "Whether an InfiniBand or RoCE port is active.",
    "port_traffic_bytes_total": "What it has sent and received.",
    "host_cpu_ratio": "The share of the host's CPU time in use.",
    "host_memory_used_bytes": "Host memory that is not available.",
    "host_memory_capacity_bytes": "Host memory in all.",
    "job_info": "A job's user.",
    "job_state": "1 for the state that the job is in on this host.",
    "job_world_size": "A job's ranks on all hosts.",
    "job_progress_age_seconds": "Time since a rank on this host enqueued a collective.",
    "job_step_seconds": "The time of one step.",
    "job_lost_ratio": "The share of its time that a job loses to a straggler.",
    "job_time_ratio": "The share of its time in a phase, when it was last sampled.",
    "rank_late_seconds": "How much later than the others on its host a rank comes, in each step.",
    "rank_state": "1 for the state that the rank is in.",
    "rank_collectives_enqueued_total": "The number of the rank's last collective in a group.",
    "rank_collectives_completed_total": "The number up to which they have all finished.",
    "rank_memory_allocated_bytes": "GPU memory in the rank's tensors.",
    "rank_memory_reserved_bytes": "GPU memory that torch holds, in tensors or in its cache.",
    "rank_memory_peak_allocated_bytes": "The most that has been in tensors at once.",
    "rank_memory_retries_total": "How often torch had to empty its cache to serve a request.",
    "rank_memory_failures_total": "Out-of-memory errors, caught or not.",
    "rank_wait_seconds": "How long the rank has waited in a group that it belongs to.",
}
Sample = tuple[str, dict[str, str], float | None]


def render(measures: Measures) -> bytes:
    return generate_latest(_Fixed(measures))


class _Fixed(Collector):
    def __init__(self, measures: Measures) -> None:
        self._measures = measures

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in _samples(self._measures):
            if value is not None:
                if name not in families:
                    kind = "counter" if name.endswith("_total") else "gauge"
                    family = f"gpuwatch_{name.removesuffix('_total')}"
                    families[name] = Metric(family, HELP[name], kind)
                families[name].add_sample(f"gpuwatch_{name}", labels, value)
        return families.values()


def _samples(measures: Measures) -> Iterator[Sample]:
    report = measures.report
    yield "build_info", {"version": __version__}, 1
    yield "status", {}, EXIT_CODES[report.status]
    yield "last_sample_timestamp_seconds", {}, report.time.timestamp()
    blind = {source.name for source in report.sources if source.blind}
    for name in dict.fromkeys(source.name for source in report.sources):  # a name may repeat
        yield "source_success", {"source": name}, name not in blind
        yield "source_duration_seconds", {"source": name}, measures.source_seconds.get(name)
    opened = Counter((i.kind, i.severity, i.scope) for i in report.incidents if i.counts)
    for (kind, severity, scope), number in opened.items():
        yield "incidents_open", {"kind": kind, "severity": severity, "scope": scope}, number
    for workload, outcomes in measures.trials.items():
        for outcome in get_args(Outcome):
            labels = {"workload": workload, "outcome": outcome}
            yield "stress_trials_total", labels, outcomes.get(outcome, 0)
    for gpu in report.gpus:
        yield from _gpu(gpu)
    for port in report.ports:
        yield "port_up", {"port": port.name}, port.up
        yield "port_traffic_bytes_total", {"port": port.name}, port.moved_bytes
    yield "host_cpu_ratio", {}, _times(report.host_cpu_percent, 0.01)
    yield "host_memory_used_bytes", {}, report.host_memory_used_bytes
    yield "host_memory_capacity_bytes", {}, report.host_memory_total_bytes
    yield from _jobs(measures)


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else round(value * factor, 6)


def _pod(pod: str | None) -> dict[str, str]:
    return {"pod": pod} if pod else {}


def _gpu(gpu: Gpu) -> Iterator[Sample]:
    labels = {"gpu": str(gpu.index), "uuid": gpu.uuid or ""}
    yield "gpu_info", labels | {"model": gpu.name or "", "vendor": gpu.vendor}, 1
    yield "gpu_up", labels, gpu.error is None
    yield "gpu_memory_used_bytes", labels, gpu.memory_used_bytes
    yield "gpu_memory_capacity_bytes", labels, gpu.memory_total_bytes
    yield "gpu_utilization_ratio", labels, _times(gpu.utilization_percent, 0.01)
    yield "gpu_temperature_celsius", labels, gpu.temperature_celsius
    yield "gpu_power_watts", labels, gpu.power_watts
    yield "gpu_power_limit_watts", labels, gpu.power_limit_watts
    yield "gpu_sm_clock_hertz", labels, _times(gpu.sm_clock_mhz, 1e6)
    for reason in gpu.throttle_reasons or ():
        yield "gpu_throttled", labels | {"reason": reason}, 1
    yield "gpu_ecc_errors_total", labels | {"type": "corrected"}, gpu.ecc_corrected
    yield "gpu_ecc_errors_total", labels | {"type": "uncorrected"}, gpu.ecc_uncorrected
    yield "gpu_processes", labels, None if gpu.processes is None else len(gpu.processes)
    yield "gpu_memory_utilization_ratio", labels, _times(gpu.memory_utilization_percent, 0.01)
    yield "gpu_sm_activity_ratio", labels, _times(gpu.sm_activity_percent, 0.01)
    yield "gpu_tensor_activity_ratio", labels, _times(gpu.tensor_activity_percent, 0.01)
    # Utilisation is summed by user, job and pod. A pid label would make a series for each process
    # that ever ran.
    shares: Counter[tuple[str, str, str | None]] = Counter()
    for process in gpu.processes or ():
        if process.utilization_percent is not None:
            shares[process.user or "", process.job or "", process.pod] += (
                process.utilization_percent
            )
    for (user, job, pod), percent in shares.items():
        yield (
            "gpu_process_utilization_ratio",
            labels | {"user": user, "job_id": job} | _pod(pod),
            percent / 100,
        )
    for link, direction, rate in (
        ("pcie", "rx", gpu.pcie_rx_bytes_per_second),
        ("pcie", "tx", gpu.pcie_tx_bytes_per_second),
        ("nvlink", "rx", gpu.nvlink_rx_bytes_per_second),
        ("nvlink", "tx", gpu.nvlink_tx_bytes_per_second),
    ):
        yield "gpu_link_bytes_per_second", labels | {"link": link, "direction": direction}, rate


def _jobs(measures: Measures) -> Iterator[Sample]:
    for job in measures.report.jobs:
        if (progress := measures.jobs.get(job.id)) is None:
            continue
        labels = {"job_id": job.id, "cluster_job": progress.cluster_job}
        yield "job_info", labels | {"user": job.user or ""}, 1
        yield "job_state", labels | {"state": job.state}, 1
        yield "job_world_size", labels, job.world_size
        yield "job_progress_age_seconds", labels, job.seconds_since_progress
        yield "job_step_seconds", labels, job.step_seconds
        yield "job_lost_ratio", labels, job.pace.lost_share
        for phase, share in (job.time_shares or {}).items():
            yield "job_time_ratio", labels | {"phase": phase}, share
        yield from _memory(job, labels | {"host": measures.report.host})
        late = {rank.rank: rank.late_seconds for rank in job.pace.ranks}
        pods = {row.rank: row.pod for row in job.ranks}
        states = {r.rank: "idle" if r.state in STANDING_STILL else r.state for r in job.ranks}
        for rank in progress.ranks:
            own = labels | {"host": measures.report.host, "rank": str(rank.rank)}
            own |= _pod(pods.get(rank.rank))
            if rank.rank in states:
                yield "rank_state", own | {"state": states[rank.rank]}, 1
            yield "rank_late_seconds", own, late.get(rank.rank)
            for group, seconds in rank.waited.items():
                yield "rank_wait_seconds", own | {"group": group}, seconds
            for done in rank.progress:
                queue = own | {"group": done.group, "backend": done.backend}
                yield "rank_collectives_enqueued_total", queue, done.enqueued
                yield "rank_collectives_completed_total", queue, done.completed


def _memory(job: Job, labels: dict[str, str]) -> Iterator[Sample]:
    """The samples of torch's GPU memory for each of the job's ranks.

    Processes without a rank number have the same labels as each other, so their values are summed.
    """
    sums: Counter[tuple[str, str, str, str | None]] = Counter()
    for row in job.ranks:
        for memory in row.memory:
            place = tuple("" if n is None else str(n) for n in (row.rank, memory.gpu))
            for name in ("allocated_bytes", "reserved_bytes", "peak_allocated_bytes"):
                sums[name, place[0], place[1], row.pod] += getattr(memory, name)
            for name in ("retries", "failures"):
                sums[f"{name}_total", place[0], place[1], row.pod] += getattr(memory, name)
    for (name, rank, gpu, pod), value in sums.items():
        yield f"rank_memory_{name}", labels | {"rank": rank, "gpu": gpu} | _pod(pod), value

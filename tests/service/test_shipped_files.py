"""What configs/ ships for Slurm, Prometheus and Grafana."""

import json
import re
import shutil
import subprocess

import pytest
from support.processes import BIN, TESTS, finding

from gpuwatch.config import Config
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.progress import Measures
from gpuwatch.model.report import Report, Source, wall_time
from gpuwatch.service.metrics import HELP, render

CONFIGS = TESTS.parent / "configs"
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus"
)
JOB, RANK = 'instance="a", cluster_job="j"', 'group="0", backend="nccl", host="a", rank'
GPU = '{instance="a", gpu="0"}'
SERIES = {
    'status{instance="a"}': "2x20",
    f'job_state{{{JOB}, state="hung"}}': "1x20",
    'incidents_open{instance="a", severity="critical", scope="job", kind="hang"}': "1x20",
    f'rank_wait_seconds{{{JOB}, rank="0"}}': "40x20",
    f'rank_collectives_enqueued_total{{{JOB}, {RANK}="0"}}': "5+30x20",
    f'rank_collectives_enqueued_total{{{JOB}, {RANK}="1"}}': "2+30x20",
    f"gpu_memory_used_bytes{GPU}": "20x20",
    f"gpu_memory_capacity_bytes{GPU}": "80x20",
    f"gpu_utilization_ratio{GPU}": "0.5x20",
    f"gpu_power_watts{GPU}": "300x20",
    f"gpu_temperature_celsius{GPU}": "60x20",
    'stress_trials_total{instance="a", workload="w", outcome="passed"}': "0x10 4x9",
    'source_duration_seconds{instance="a", source="gpus"}': "0.25x20",
    'incidents_open{instance="a", severity="warning", scope="node", kind="link_fault"}': "1x20",
    'gpu_link_bytes_per_second{instance="a", link="pcie"}': "7x20",
    'port_traffic_bytes_total{instance="a", port="mlx5_0:1"}': "0+150x20",
}
PANELS = {
    "Nodes that are not ok": 1,
    "Hung jobs": 1,
    "Open incidents": 2,
    "Longest wait of each job": 40,
    "Collectives a second": 2,
    "Ranks that are behind in a hung job": 3,
    "GPU memory": 0.25,
    "GPU utilisation": 0.5,
    "GPU power": 300,
    "GPU temperature": 60,
    "Stress trials in the last day": 4,
    "Time to read each source": 0.25,
    "Faulty links": 1,
    "PCIe and NVLink traffic": 7,
    "Port traffic": 10,
}


def promtool(path):
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
def test_alert_rules():
    promtool(CONFIGS / "prometheus" / "alerts_test.yml")


@needs_promtool
def test_dashboard_queries(tmp_path):
    checks = []
    for panel in json.loads((CONFIGS / "grafana" / "dashboard.json").read_text())["panels"]:
        query = panel["targets"][0]["expr"]
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        expected = [{"labels": "{}", "value": PANELS[panel["title"]]}]
        checks.append({"expr": f"sum({query})", "eval_time": "5m", "exp_samples": expected})
    series = [{"series": f"gpuwatch_{name}", "values": values} for name, values in SERIES.items()]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    promtool(tmp_path / "test.yml")


@pytest.mark.parametrize("name", ["prometheus/alerts.yml", "grafana/dashboard.json"])
def test_queries_use_metrics_that_exist(name):
    used = set(re.findall(r"gpuwatch_(\w+)", (CONFIGS / name).read_text()))
    assert used and used <= HELP.keys()


@pytest.mark.parametrize(
    ("trouble", "drains"),
    [
        ("none", False),
        ("a lost GPU", True),
        ("a user's crash", False),
        ("a warning", False),
        ("a bad config", False),
        ("no gpuwatch", False),
    ],
)
def test_slurms_scripts_drain_for_the_nodes_own_critical_faults_only(box, driver, trouble, drains):
    """Slurm's commands are recorded here; `make integration` runs the real ones."""
    for name in ("scontrol", "sinfo", "logger"):
        (box.scratch / name).write_text(f'#!/bin/sh\necho "$@" > {name}.said')
        (box.scratch / name).chmod(0o755)
    if trouble == "a lost GPU":
        driver.set(1, fail=15)
    elif trouble == "a bad config":
        box.config.write_text("nonsense")
    elif trouble in ("a user's crash", "a warning"):
        node = {"scope": "node", "severity": "warning"} if trouble == "a warning" else {}
        tracker = IncidentTracker(box.directory / "state", Config(), lambda _: None)
        tracker.record(finding(event=True, **node), 0)
        tracker.close(resolve=False)
        assert box.daemon("--no-stress").report()["status"] != "ok"
    path = f"{box.scratch}" if trouble == "no gpuwatch" else f"{box.scratch}:{BIN}"
    env = {"PATH": path, "SLURMD_NODENAME": "gpu7"}
    assert box.start([CONFIGS / "slurm" / "prolog.sh"], env).wait() == drains
    assert box.start([CONFIGS / "slurm" / "health-check.sh"], env).wait() == 0
    expected = "update NodeName=gpu7 State=DRAIN Reason=gpuwatch: GPU 1 is lost"
    assert (box.marked("scontrol.said") or "").startswith(expected) == drains
    assert bool(box.marked("scontrol.said")) == drains


@pytest.mark.parametrize("name", ["health-check.sh", "prolog.sh"])
def test_slurms_scripts_outwait_a_driver_that_blocks_and_end_before_slurm_kills_them(box, name):
    recorder = (
        '#!/bin/sh\necho "$GPUWATCH_GPUS_START_TIMEOUT $2" > limits; echo CRITICAL x; exit 124'
    )
    stand_ins = {"timeout": recorder, "logger": "#!/bin/sh\n", "sinfo": "#!/bin/sh\n"}
    for program, text in (stand_ins | {"scontrol": "#!/bin/sh\nexit 1"}).items():
        (box.scratch / program).write_text(text)
        (box.scratch / program).chmod(0o755)
    assert box.start([CONFIGS / "slurm" / name], {"PATH": str(box.scratch)}).wait() == 1
    verdict_at, cut_off_at = map(float, box.marked("limits").split())
    assert verdict_at + 5 < cut_off_at < 58


def test_sources_that_share_a_name_are_one_series():
    sources = Source("jobs", "ok"), Source("jobs", "failed"), Source("gpus", "ok")
    report = Report(status="unknown", host="a", time=wall_time(), sources=sources)
    lines = render(Measures(report, {}, {"jobs": 0.5}, {})).decode().splitlines()
    assert [line for line in lines if line.startswith("gpuwatch_source_")] == [
        'gpuwatch_source_success{source="jobs"} 0.0',
        'gpuwatch_source_success{source="gpus"} 1.0',
        'gpuwatch_source_duration_seconds{source="jobs"} 0.5',
    ]

"""The image, the DaemonSet, the probe and `gpuwatch kubernetes`, on a real Kubernetes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest
from real.catalogue import VLLM
from real.launch import SETTINGS
from support.driver import Driver
from support.image import IMAGE, REPOSITORY
from support.kubernetes import ADDRESS, NODE, Cluster
from support.processes import SCENARIOS, Sandbox, culprit_line, wait_for

pytestmark = pytest.mark.timeout(900)
FAST = {"GPUWATCH_WATCH_STALL_AFTER": "3"}


@pytest.fixture(scope="module")
def cluster():
    # Its mounts end with the namespace, and until then they keep the folder from being removed.
    folder = tempfile.mkdtemp(dir=os.environ["GPUWATCH_IMAGES"])
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    started = Cluster(Sandbox(folder), Path(os.environ["GPUWATCH_IMAGES"]))
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    started.kubectl("create", "--filename=-", given=runtime | {"metadata": {"name": "nvidia"}})
    return started


@pytest.fixture
def kube(cluster, box):
    box.env["KUBECONFIG"] = cluster.box.env["KUBECONFIG"]
    yield cluster
    cluster.kubectl("delete", "pods", "--all")


@pytest.fixture
def daemonset(kube, box, driver_library):
    """As it is shipped, but for the image, a stand-in driver, and the API server's address."""
    driver = Driver(box, driver_library)
    env = FAST | {name: box.env[name] for name in ("STAND_IN_NVML", "LD_LIBRARY_PATH")}
    env |= {"KUBERNETES_SERVICE_HOST": ADDRESS, "KUBERNETES_SERVICE_PORT": "6443"}  # no kube-proxy
    folders = {"box": str(box.directory), "driver": str(driver_library)}
    container = {
        "name": "gpuwatch",
        "image": IMAGE,
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    spec = {"template": {"spec": {"containers": [container], "volumes": volumes}}}
    patch = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "gpuwatch"}}
    overlay = {"resources": ["shipped"], "patches": [{"patch": json.dumps(patch | {"spec": spec})}]}
    shutil.copytree(REPOSITORY / "configs/kubernetes", box.directory / "overlay/shipped")
    (box.directory / "overlay/kustomization.yaml").write_text(json.dumps(overlay))
    kube.kubectl("label", "--overwrite", "node", NODE, "nvidia.com/gpu.present=true")
    kube.kubectl("apply", "-k", box.directory / "overlay")
    wait_for(lambda: condition(kube) == "False" and report_of(kube), "the DaemonSet")
    yield driver
    print(kube.kubectl("logs", "-n", "gpuwatch", "daemonset/gpuwatch"))
    kube.kubectl("delete", "-n", "gpuwatch", "daemonset", "gpuwatch", "--cascade=foreground")
    subprocess.run("rm -rf /var/lib/gpuwatch/*", shell=True, check=True)


def report_of(kube, *command):
    words = command or ("--once", "--no-stress")
    done = subprocess.run(
        [
            "kubectl",
            "exec",
            "-n",
            "gpuwatch",
            "daemonset/gpuwatch",
            "--",
            "gpuwatch",
            *words,
            "--json",
        ],
        env=kube.box.env,
        capture_output=True,
    )
    return json.loads(done.stdout) if done.stdout else None


def alarms(report):
    return [each for each in report["incidents"] if each["severity"] != "info"]


def condition(kube):
    conditions = kube.get("node", NODE)["status"]["conditions"]
    return next((each["status"] for each in conditions if each["type"] == "GPUFault"), None)


def start_job(kube, box, command, env=(), **container):
    """Two pods of one rank each, which spell the rendezvous differently."""
    address = "localhost"
    for rank in range(2):
        own = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": 29500}
        own |= {"GLOO_SOCKET_IFNAME": "eth0", "MARK_DIR": box.directory, "OMP_NUM_THREADS": 1}
        mounts, labels = (REPOSITORY, box.directory), {"job": "train"}
        started = [sys.executable, *command]
        address = kube.start_pod(
            f"train-{rank}", started, own | dict(env), mounts, labels, **container
        )


def start_hang(kube, box, **options):
    start_job(kube, box, [SCENARIOS, "async_missing"], **options)
    wait_for(lambda: box.marked("fault"), "the hang", 180)


def assert_names_the_stall(incidents):
    assert [len(each["culprits"]) for each in incidents] == [1], [i["summary"] for i in incidents]
    (incident,) = incidents
    (culprit,) = incident["culprits"]
    assert (incident["kind"], culprit["pod"], culprit["rank"]) == (
        "stalled_rank",
        "default/train-1",
        1,
    )
    assert culprit["frame"]["line"] == culprit_line("async_missing")
    assert "(pod default/train-1)" in incident["summary"]


def verdict(box, **options):
    report = box.report("kubernetes", "-l", "job=train", "--stall-after", "3", **options)[1]
    print(report)
    return report


def test_the_daemonset_names_the_pod_the_rank_and_the_line(kube, box, daemonset):
    start_hang(kube, box, env={"PATH": "/bin"})  # so that gpuwatch is not to be had in the pods
    assert_names_the_stall(wait_for(lambda: alarms(report_of(kube)), "the incident"))
    (job,) = report_of(kube)["jobs"]
    assert [(row["host"], row["pod"]) for row in job["ranks"]] == [
        (NODE, f"default/train-{rank}") for rank in range(2)
    ]
    assert_names_the_stall(alarms(verdict(box)))
    print(box.gpuwatch("kubernetes", "-l", "job=train", "--stall-after", "3").stdout)
    (agent,) = kube.get("pods", "-n", "gpuwatch")["items"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b'pod="default/train-1"' in direct.open(f"http://{agent['status']['podIP']}:9835").read()
    with pytest.raises(OSError, match="refused"):
        direct.open(f"http://{ADDRESS}:9835")


def test_without_the_daemonset_the_pods_answer_and_rights_are_respected(kube, box):
    start_hang(kube, box)
    assert_names_the_stall(alarms(verdict(box)))
    kube.kubectl("create", "role", "reader", "--verb=get,list", "--resource=pods")
    kube.kubectl("create", "rolebinding", "reader", "--role=reader", "--user=ada")
    done = box.gpuwatch("kubernetes", "-l", "job=train", env={"KUBECONFIG": kube.kubeconfig("ada")})
    assert (done.returncode, "You may not exec into these pods" in done.stderr) == (3, True)
    assert "no pod matches job=other" in box.gpuwatch("kubernetes", "-l", "job=other").stderr


def test_with_gpuwatch_nowhere_it_says_what_to_run(kube, box):
    kube.start_pod("train-0", ["/bin/sleep", "999"], {"PATH": "/bin"}, (), {"job": "train"})
    kube.kubectl("wait", "--for=condition=Ready", "pod/train-0")
    done = box.gpuwatch("kubernetes", "-l", "job=train")
    assert (done.returncode, "kubectl apply -k" in done.stderr) == (3, True), done.stderr


FAILS = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
while True:
    dist.all_reduce(torch.ones(4))
    time.sleep(0.1)
    if dist.get_rank() == 1 and os.path.exists(os.environ["MARK_DIR"] + "/now"):
        {}
"""


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("held = [b'x' * 2**20 + bytes(n) for n in range(4000)]", "host_oom", "OOMKilled"),
        ("raise ValueError('bad label')", "exception", "ValueError: bad label"),
        ("pass", "killed", "was evicted"),
    ],
    ids=["out_of_memory", "exception", "evicted"],
)
def test_how_a_pod_ended(kube, box, daemonset, fault, kind, words):
    (box.directory / "train.py").write_text(FAILS.format(fault))
    start_job(kube, box, [box.directory / "train.py"], resources={"limits": {"memory": "900Mi"}})
    wait_for(lambda: [len(j["ranks"]) for j in report_of(kube)["jobs"]] == [2], "the job", 180)
    wait_for(lambda: report_of(kube)["jobs"][0]["collectives_per_second"], "its first steps", 180)
    (box.directory / "now").touch()
    if kind == "killed":
        kube.kubectl("patch", "pod", "train-1", "-p", '{"metadata":{"finalizers":["test/keep"]}}')
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "train-1"}}
        path = "/api/v1/namespaces/default/pods/train-1/eviction"
        kube.kubectl("create", f"--raw={path}", "--filename=-", given=eviction)
    try:
        for incidents in (
            wait_for(lambda: alarms(report_of(kube)), "the incident"),
            alarms(verdict(box)),
        ):
            assert [each["kind"] for each in incidents] == [kind], [i["summary"] for i in incidents]
            assert words in incidents[0]["summary"]
            assert incidents[0]["culprits"][0]["pod"] == "default/train-1"
    finally:
        kube.kubectl("patch", "pod", "train-1", "-p", '{"metadata":{"finalizers":null}}')


def test_a_nodes_fault_release_and_a_driver_upgrade(kube, box, daemonset):
    on_the_node = {"GPUWATCH_SOCKET": "/run/gpuwatch/gpuwatch.sock"}
    probes = box.gpuwatch("release", "--", "pgrep", "-fc", "sensors.gpus.prob[e]", env=on_the_node)
    assert probes.stdout == "0\n"
    daemonset.set(1, fail=15)
    wait_for(lambda: condition(kube) == "True", "the node condition")
    label = "nvidia.com/gpu.deploy.client"
    kube.kubectl("label", "node", NODE, f"{label}=paused-for-driver-upgrade")
    wait_for(lambda: not kube.get("pods", "-n", "gpuwatch")["items"], "the pod to leave")
    kube.kubectl("label", "--overwrite", "node", NODE, f"{label}=true")
    daemonset.set(1, fail=0)
    wait_for(lambda: condition(kube) == "False", "its return")


def test_the_probe_restarts_only_a_server_that_is_stuck(kube, box):
    environment = Path(os.environ["REAL_DIR"], "vllm")
    if not (environment / "ready").exists():
        pytest.skip("needs vLLM: run `make test-real` once")
    models = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    server = VLLM.replace("vllm", f"{environment}/bin/vllm", 1).replace("127.0.0.1", "0.0.0.0")
    env = SETTINGS | FAST | {"HF_HOME": models, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    probe = {"exec": {"command": ["sh", str(REPOSITORY / "configs/kubernetes/liveness.sh")]}}
    probe |= {"periodSeconds": 5, "timeoutSeconds": 30, "failureThreshold": 1}
    command = ["sh", "-c", f"gpuwatch daemon --no-stress & exec {server}"]
    mounts = (REPOSITORY, models, *({environment.resolve()} - {environment}))
    address = kube.start_pod("server", command, env, mounts, {}, livenessProbe=probe)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers(timeout=30):
        body = json.dumps({"prompt": "A GPU is", "max_tokens": 8}).encode()
        url, headers = f"http://{address}:8000/v1/completions", {"Content-Type": "application/json"}
        try:
            return direct.open(urllib.request.Request(url, body, headers), timeout=timeout).read()
        except OSError:
            return None

    def restarts():
        return kube.get("pod", "server")["status"]["containerStatuses"][0]["restartCount"]

    wait_for(lambda: answers() or restarts(), "the server", 500, pause=1)
    assert restarts() == 0, kube.kubectl("logs", "--previous", "server")
    for serving in (False, True):  # each for several times as long as a stall takes to be found
        end = time.monotonic() + 25
        wait_for(lambda s=serving, end=end: (not s or answers()) and time.monotonic() > end)
    assert restarts() == 0, kube.kubectl("logs", "--previous", "server")
    # This pid namespace holds only the cluster.
    os.kill(int(subprocess.check_output(["pgrep", "-x", "VLLM::EngineCor"])), signal.SIGSTOP)
    assert not answers(timeout=2)
    wait_for(restarts, "the restart")

"""A real Kubernetes with one node, in namespaces of its own."""

import json
import os
import subprocess
from pathlib import Path

from support.image import IMAGE
from support.processes import wait_for

NODE, ADDRESS = "gpu-node", "10.71.0.1"
TOKENS = {"admin": "admin,0,system:masters", "ada": "ada,1"}
# The kubelet writes these if they differ, so it gets copies, and the machine keeps its own.
_SETTINGS = {"kernel/panic": 10, "kernel/panic_on_oops": 1, "vm/overcommit_memory": 1}
_NETWORK = f"""
    ip link set lo up
    ip link add uplink type bridge && ip address add {ADDRESS}/24 dev uplink
    ip link set uplink up && ip route add default dev uplink
    hostname {NODE}
    for folder in /run /var/log /var/lib/cni /var/lib/gpuwatch; do
        mkdir -p $folder && mount -t tmpfs none $folder
    done
    mount --make-rshared /
    mount -o bind,ro /proc/sys/kernel /proc/sys/kernel
    mount -o bind,ro /proc/sys/vm /proc/sys/vm
"""
_CONTAINERD = """version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{snapshotter}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "featureGates": {"KubeletInUserNamespace": True},
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
}
_PODS_NETWORK = {"type": "host-local", "subnet": "10.72.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}


class Cluster:
    def __init__(self, box, images):
        assert os.getpid() < 100, "run it through tests/integration/run"
        self.box, self.folder = box, box.directory
        subprocess.run(["sh", "-ec", _NETWORK], check=True)
        for name, value in _SETTINGS.items():
            copy = self._write(name.replace("/", "-"), str(value))
            subprocess.run(["mount", "--bind", copy, f"/proc/sys/{name}"], check=True)
        box.env["KUBECONFIG"] = self.kubeconfig("admin")
        self._start_control_plane()
        self._start_node(images)
        wait_for(lambda: self.tries("get", "serviceaccount", "default"), "the controllers")
        wait_for(lambda: " Ready" in (self.tries("get", "nodes") or ""), "the node")

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def _start(self, *command):
        with open(self.folder / f"{command[0]}.log", "w") as log:
            self.box.start(command, stdout=log, stderr=log)

    def kubeconfig(self, user):
        server = {"server": f"https://{ADDRESS}:6443", "insecure-skip-tls-verify": True}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}}],
        }
        return self._write(f"{user}.kubeconfig", {"apiVersion": "v1", "kind": "Config"} | config)

    def _start_control_plane(self):
        key = self._write("key", subprocess.check_output(["openssl", "genrsa"], text=True))
        tokens = self._write("tokens", "".join(f"{t},{who}\n" for t, who in TOKENS.items()))
        self._start("etcd", "--unsafe-no-fsync")
        self._start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certs"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC", "--allow-privileged"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.73.0.0/24"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_for(lambda: self.tries("get", "--raw=/readyz"), "the API server", 120)
        shared = f"--kubeconfig={self.box.env['KUBECONFIG']}", "--leader-elect=false"
        self._start("kube-scheduler", *shared)
        self._start(
            *("kube-controller-manager", *shared, "--root-ca-file=certs/apiserver.crt"),
            f"--service-account-private-key-file={key}",
        )

    def _start_node(self, images):
        snapshotter = (
            "overlayfs" if "overlay" in Path("/proc/filesystems").read_text() else "native"
        )
        plugins = [{"type": "ptp", "ipam": _PODS_NETWORK}]
        self._write(
            "cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}
        )
        config = _CONTAINERD.format(folder=self.folder, snapshotter=snapshotter)
        self._start("containerd", "--config", self._write("containerd.toml", config))
        wait_for(Path("/run/containerd/containerd.sock").exists, "containerd")
        for image in images.glob("*.tar"):
            command = [
                "ctr",
                "-n=k8s.io",
                "images",
                "import",
                f"--snapshotter={snapshotter}",
                image,
            ]
            subprocess.run(command, check=True)
        self._start(
            *("kubelet", f"--config={self._write('kubelet.json', _KUBELET)}", "--cert-dir=node"),
            *(f"--kubeconfig={self.box.env['KUBECONFIG']}", f"--root-dir={self.folder}/kubelet"),
            f"--node-ip={ADDRESS}",
        )

    def _kubectl(self, arguments, given):
        return subprocess.run(
            ["kubectl", *map(str, arguments)],
            env=self.box.env,
            input=given and json.dumps(given),
            capture_output=True,
            text=True,
        )

    def kubectl(self, *arguments, given=None):
        done = self._kubectl(arguments, given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def tries(self, *arguments):
        done = self._kubectl(arguments, None)
        return None if done.returncode else done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def start_pod(self, name, command, env, mounts, labels, **container):
        """`mounts` are folders of this machine, which the pod has at the same paths."""
        own = {
            "name": "main",
            "image": IMAGE,
            "command": list(map(str, command)),
            "env": [{"name": key, "value": str(value)} for key, value in env.items()],
            "volumeMounts": [{"name": f"m{n}", "mountPath": str(p)} for n, p in enumerate(mounts)],
        }
        spec = {
            "containers": [own | container],
            "volumes": [
                {"name": f"m{n}", "hostPath": {"path": str(p)}} for n, p in enumerate(mounts)
            ],
            "restartPolicy": "Always" if "livenessProbe" in container else "Never",
            "terminationGracePeriodSeconds": 1,
            "dnsPolicy": "None",  # torch looks its peers up, and no server would answer
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
        }
        # vLLM needs more than the 64 MiB of /dev/shm that a pod gets by default.
        own["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
        spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "--filename=-", given=pod | {"spec": spec})
        return wait_for(lambda: self.get("pod", name)["status"].get("podIP"), f"pod {name}")

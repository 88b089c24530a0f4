"""What the DaemonSet knows of its node, and its few calls to the API server."""

import json
import os
from pathlib import Path
from typing import Any

NODE_VARIABLE = "GPUWATCH_NODE_NAME"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 3.0  # seconds


def host_name() -> str:
    """In a pod, the kernel's name for the host is the pod's own."""
    return os.environ.get(NODE_VARIABLE) or os.uname().nodename


def is_a_node_agent() -> bool:
    return bool(os.environ.get(NODE_VARIABLE) and os.environ.get("KUBERNETES_SERVICE_HOST"))


def call(path: str, patch: object = None) -> Any:
    """A GET, or with `patch` a strategic merge. Raises OSError or ValueError."""
    import ssl
    import urllib.request

    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT")
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port or 443}/api/v1/{path}",
        None if patch is None else json.dumps(patch).encode(),
        {"Content-Type": "application/strategic-merge-patch+json"},
        method="GET" if patch is None else "PATCH",
    )
    # The kubelet replaces the token every hour.
    request.add_unredirected_header("Authorization", f"Bearer {(_ACCOUNT / 'token').read_text()}")
    secure = urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
    with opener.open(request, timeout=_TIMEOUT) as reply:
        return json.load(reply)

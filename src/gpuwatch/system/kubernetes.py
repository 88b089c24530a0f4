"""What the DaemonSet knows of its node, and its few calls to the API server."""

import json
import os
from pathlib import Path
from typing import Any

NODE_VARIABLE = "GPUWATCH_NODE_NAME"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 3.0  # seconds


def host_name() -> str:
    """The name of this machine.

    The node's name is preferred, because inside a pod the kernel gives the pod's name instead.
    """
    return os.environ.get(NODE_VARIABLE) or os.uname().nodename


def is_a_node_agent() -> bool:
    return bool(os.environ.get(NODE_VARIABLE) and os.environ.get("KUBERNETES_SERVICE_HOST"))


def call(path: str, patch: object = None) -> Any:
    """Calls the API server and returns its JSON reply. Raises OSError or ValueError.

    The request is a GET, or a strategic merge PATCH if `patch` is given.
    """
    import ssl
    import urllib.request

    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT")
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port or 443}/api/v1/{path}",
        None if patch is None else json.dumps(patch).encode(),
        {"Content-Type": "application/strategic-merge-patch+json"},
        method="GET" if patch is None else "PATCH",
    )
    # The token is read for each call, because the kubelet replaces it every hour.
    request.add_unredirected_header("Authorization", f"Bearer {(_ACCOUNT / 'token').read_text()}")
    secure = urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
    with opener.open(request, timeout=_TIMEOUT) as reply:
        return json.load(reply)

"""Spares the test jobs and their launchers most of their CPU time. It leaves gpuwatch alone.

The collector walks all of torch many times while it is imported, and once more at exit. And half
of that import is of torch's compiler and other parts that few of these jobs use.
"""

import atexit
import gc
import glob
import os
import re
import sys
import types

_PROGRAMS = os.path.dirname(os.path.dirname(__file__))
# The jobs that use DDP, FSDP, torch.compile or a DataLoader's workers.
_NEED_ALL_OF_TORCH = (
    r"ddp_uneven|skips_a_block|_compile|_worker|forked_under|too_big|paced\.py|timed"
)
_LEFT_OUT = (
    *(
        "_higher_order_ops",
        "_higher_order_ops.invoke_subgraph",
        "_meta_registrations",
        "_native",
        "distributed._meta_registrations",
    ),
    *(
        "distributions",
        "export",
        "func",
        "fx",
        "fx.experimental",
        "fx.operator_schemas",
        "fx.traceback",
        "fx.experimental.sym_node",
        "hub",
        "masked",
        "nested",
        "quantization",
    ),
)


class _Missing:
    def __init__(self, *_, **__):
        raise RuntimeError("this job needs all of torch: list it in sitecustomize.py")


class _LeftOut(types.ModuleType):
    """torch can import any name from it, and a job that uses one fails."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing


_script = next((word for word in sys.orig_argv[1:] if word != "-u"), "")
if (
    _script.startswith(_PROGRAMS)
    or _script.endswith("/torchrun")
    or "multiprocessing" in "".join(sys.orig_argv[1:3])
):
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # Which parts can be left out is known only for the release that constraints.txt pins.
    _is_pinned = glob.glob(f"{sys.prefix}/lib/*/site-packages/torch-2.13.0+cpu.dist-info")
    if _is_pinned and not re.search(_NEED_ALL_OF_TORCH, " ".join(sys.orig_argv)):
        for _name in _LEFT_OUT:
            sys.modules[f"torch.{_name}"] = _LeftOut(f"torch.{_name}")
    if (
        _is_pinned and "ucxx" not in _script
    ):  # ucxx brings it along, and torch would import it for nothing
        sys.modules["cuda.bindings"] = None

"""torch set-up that the workloads share. ROCm builds answer to the same torch.cuda names."""

from typing import Any

import torch

from .trial import Plan, Request, Trial


def torch_plan(request: Request) -> Plan:
    """The Plan that every torch workload starts from, with the versions of torch and CUDA or HIP.

    This must not initialise CUDA, as CUDA does not work in children that are forked after that.
    """
    plan = Plan(versions={"torch": torch.__version__})
    for name in ("cuda", "hip"):
        if version := getattr(torch.version, name, None):
            plan.versions[name] = version
    if request.gpus and len(plan.versions) == 1:
        plan.skip = f"torch {torch.__version__} has no GPU support: install a CUDA or ROCm build"
    return plan


def claim(trial: Trial, index: int) -> Any:
    """The device to compute on, with the memory cap applied."""
    torch.set_num_threads(1)
    if not trial.gpus:
        return torch.device("cpu")
    device = torch.device("cuda", index % trial.gpus)
    torch.cuda.set_device(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, trial.memory_cap / total), device)
    return device

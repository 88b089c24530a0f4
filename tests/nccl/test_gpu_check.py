"""`make gpu-check` itself, over the stand-ins for CUDA, NVML and nvidia-smi."""

import os
import subprocess
import sys

import pytest
from support.processes import PROGRAMS, TESTS

pytestmark = pytest.mark.newest_torch


@pytest.fixture
def gpu_check(box, bed, driver):
    program = box.directory / "nvidia-smi"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {PROGRAMS / "nvidia_smi.py"} "$@"\n')
    program.chmod(0o755)

    def run(*only, **env):
        env |= bed.env | {"PATH": f"{box.directory}:{os.environ['PATH']}", "PYTHONPATH": str(TESTS)}
        command = [sys.executable, "-m", "gpu_check", bed.python, "--only", *only]
        process = box.start(command, env, stderr=subprocess.PIPE, text=True)
        said = process.communicate()[1]
        page = box.directory / "gpu-check.md"
        return process.returncode, page.read_text() if page.exists() else said

    return run


def test_it_writes_down_each_kind_of_check(gpu_check):
    status, page = gpu_check(
        "nvidia-smi", "hung GPU", "small send", "wrong_size", "ucx", "allocator"
    )
    assert status == 0, page
    assert "5 passed, 0 failed, 0 differs, 1 skipped" in page
    assert "| hung GPU | passed | 0% busy, 0% memory, 72 W |" in page
    assert "| wrong_size | passed | rank 2 passed a different size to all_reduce |" in page
    assert "| ucx-allgather | skipped |" in page


def test_a_reading_that_disagrees_fails(gpu_check):
    status, page = gpu_check("nvidia-smi", SMI_LIES="temperature.gpu")
    assert (status, "FAILED | GPU 0: temperature_celsius" in page) == (1, True), page


def test_gpus_that_are_in_use_are_left_alone(gpu_check, driver):
    for gpu in (0, 1):
        driver.set(gpu, processes={os.getpid(): 1 << 30})
    status, said = gpu_check("nvidia-smi")
    assert (status, "every GPU here is in use" in said) == (1, True), said


def test_with_no_gpu_it_says_so(gpu_check, driver):
    driver.set(count=0)
    status, said = gpu_check("nvidia-smi")
    assert (status, "needs an NVIDIA GPU" in said) == (1, True), said

"""The workloads' GPU forms, over the stand-ins for CUDA and NVML."""

import shlex

import pytest


@pytest.fixture
def stress(box, bed, driver):
    settings = shlex.join(f"{name}={value}" for name, value in bed.env.items())
    python = box.directory / "python"
    python.write_text(f'#!/bin/sh\nexec env {settings} {bed.python} "$@"\n')
    python.chmod(0o755)
    box.config.write_text(f'stress.python = "{python}"')

    def run(name, gpus, *flags):
        driver.set(count=gpus)
        (run,) = box.report("stress", name, "--trials=2", "--stall-after=3", *flags)[1]["runs"]
        assert run["device"] == "cuda:" + ",".join(map(str, range(gpus)))
        return run

    return run


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("event-wait", 1), ("event-wait", 2), ("collectives", 3), ("profiler-stop", 1)],
)
def test_the_safe_form_passes(stress, name, gpus):
    run = stress(name, gpus)
    assert run["outcomes"]["passed"] == 2, run


@pytest.mark.parametrize("gpus", [1, 2])
def test_without_the_wait_the_consumer_reads_stale_data(stress, gpus):
    run = stress("event-wait", gpus, "--provoke")
    assert run["outcomes"]["wrong"] == 2 and "stale data" in run["failures"][0]["summary"], run


def test_a_rank_that_falls_out_of_step_on_nccl_is_named(stress):
    run = stress("collectives", 3, "--provoke")
    assert (run["outcomes"]["hung"], run["counters"]) == (2, {"culprit_named": 2}), run

"""Each way to lose time, from made-up samples, beside a twin that is not worth changing."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import states

from gpuwatch.diagnosis.pace.counted import CountedPace, step_time
from gpuwatch.diagnosis.usage.phases import Timeline, time_profile
from gpuwatch.diagnosis.usage.waste import underuse
from gpuwatch.diagnosis.wording.underuse import underuse_finding
from gpuwatch.model.samples import (
    BACKWARD_PASSES,
    Call,
    Cores,
    Counted,
    Recording,
    Sample,
    Stack,
    Thread,
)
from gpuwatch.model.stacks import Frame


def sample(*calls, thread=Thread.RUNS, call=None, collecting=False):
    """Outermost first. A bare name is the user's function, and the rest are libraries'."""
    frames = [Frame("<module>", "/home/ada/train.py", 90)]
    for each in calls:
        file, _, function = each.rpartition(":")
        path = f"/env/lib/python3.11/site-packages/{file}" if file else "/home/ada/train.py"
        frames.append(Frame(function, path, 7))
    return Sample(Stack(tuple(reversed(frames)), call), thread, collecting)


NEXT, WORKER = (
    "torch/utils/data/dataloader.py:__next__",
    "torch/utils/data/_utils/worker.py:_worker_loop",
)
FORWARD = sample("torch/nn/modules/module.py:_call_impl", "forward")
WAITS = sample(NEXT, "torch/utils/data/dataloader.py:_try_get_data", thread=Thread.SLEEPS)
DECODES = {"worker 1": [sample(WORKER, "__getitem__", "decode_clip")] * 50}
READS = {"worker 1": [sample(WORKER, "__getitem__", thread=Thread.DISK_WAIT)] * 50}
SAVES = sample("torch/serialization.py:save")
COMPILES = sample("torch/_dynamo/convert_frame.py:_compile")
LOSSES = {
    "no workers": (
        sample(NEXT, "__getitem__", "augment"),
        {},
        "no workers. It spends 50% of its time in augment",
    ),
    "free cores": (
        WAITS,
        {"helpers": DECODES, "cores": Cores(free=14)},
        "14 cores are free: raise",
    ),
    "no free core": (WAITS, {"helpers": DECODES}, "make decode_clip faster"),
    "idle workers": (
        WAITS,
        {"helpers": {"worker 1": [sample(WORKER, "queues.py:get")]}},
        "mostly idle",
    ),
    "storage": (WAITS, {"helpers": READS}, "slow storage"),
    "new workers": (
        sample("torch/utils/data/dataloader.py:_get_iterator"),
        {},
        "persistent_workers",
    ),
    "no loader": (sample("load_batch"), {}, "Read batches ahead"),
    "checkpoints": (SAVES, {}, "Save less often"),
    "evaluation": (
        sample("evaluate", "torch/nn/modules/module.py:_call_impl"),
        {},
        "Evaluate less",
    ),
    "recompilation": (COMPILES, {}, "TORCH_LOGS=recompiles"),
    "collector": (sample(collecting=True), {}, "gc.freeze()"),
    "host code": (sample("bleu"), {}, "in bleu (train.py:7)"),
}


def advice(samples, busy=None, **fields):
    recording = Recording(7, None, True, 10.0, samples, workers=2 * ("helpers" in fields), **fields)
    if (found := underuse([Timeline(recording)], busy)) is None:
        return None
    finding = underuse_finding(found, states.job([states.rank(0, [])]), {0})
    return f"{finding.summary}. {finding.advice}"


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_named_only_if_it_is_worth_changing(name):
    lost, fields, words = LOSSES[name]
    assert words in advice(([FORWARD] * 10 + [lost] * 10) * 10, **fields)
    assert advice(([FORWARD] * 19 + [lost]) * 10, **fields) is None


def test_a_late_host_costs_nothing_while_its_gpu_is_busy():
    samples = [FORWARD, WAITS] * 100
    assert advice(samples, 0.95, helpers=DECODES) is None
    assert "keeps GPU 0 waiting for data 30%" in advice(samples, 0.7, helpers=DECODES)


@pytest.mark.parametrize("once", [SAVES, COMPILES, sample("load_weights")])
def test_what_happens_once_is_no_loss(once):
    assert advice([once] * 150 + [FORWARD] * 50) is None


def test_too_little_cpu():
    steps = [FORWARD] * 200
    assert "may use 2 of the 64" in advice(steps, cores=Cores(0.5, 3.0, 64, 2.0))
    assert advice(steps, cores=Cores(0.01, 0.02, 64, 2.0)) is None
    assert "has 64 busy threads" in advice(steps, cores=Cores(0.4, 0, 8, busy_threads=64))
    assert advice(steps, cores=Cores(0.4, 0, 8, busy_threads=8)) is None


@pytest.mark.parametrize(
    ("only", "phase"),
    [
        (sample("log_loss", call=Call.GPU), "compute"),
        (sample("evaluate", "torch/nn/modules/module.py:_call_impl"), "compute"),
        (sample("save_checkpoint", "torch/distributed/distributed_c10d.py:barrier"), "checkpoint"),
        (sample("torch/distributed/distributed_c10d.py:all_reduce"), "communication"),
        (sample("torch/utils/checkpoint.py:checkpoint", "torch/nn/functional.py:gelu"), "compute"),
        (sample(NEXT, "torch/nn/modules/module.py:_call_impl"), "data"),
    ],
)
def test_the_phase_of_a_stack(only, phase):
    assert time_profile([Timeline(Recording(7, 0, True, 1.0, [only]))]).shares[phase] == 1


@given(st.lists(st.sampled_from([FORWARD, *(each[0] for each in LOSSES.values())]), min_size=1))
def test_the_shares_add_up_to_one(samples):
    shares = time_profile([Timeline(Recording(7, 0, True, 1.0, samples))]).shares
    assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) >= 0


@given(step=st.floats(0.01, 2), accumulated=st.sampled_from([1, 4]), seed=st.integers())
def test_steps_are_counted_past_epochs_and_inner_loops(step, accumulated, seed):
    source = random.Random(seed)
    readings = [
        Counted(
            at,
            {
                "train.i": int(at / step) % 50,
                "train.global_step": int(at / step),
                "decode.i": source.randrange(9),
                BACKWARD_PASSES: int(accumulated * at / step),
            },
        )
        for at in range(60)
    ]
    assert step_time(readings) == pytest.approx(step, rel=0.05)


def test_steps_that_slow_down_say_what_they_were():
    counted, steps = CountedPace(), 0
    for at in range(200):
        steps += 10 if at < 100 else 4
        counted.update(Counted(at, {BACKWARD_PASSES: steps}), 10)
        assert at > 100 or counted.pace.usual_step_seconds is None
    assert (counted.pace.step_seconds, counted.pace.usual_step_seconds) == (0.25, 0.1)

"""Idle, busy or wedged, from stacks as vLLM and SGLang have them and from a GPU's readings."""

import pytest
from msgspec.structs import replace
from support.states import START, diagnose, entry, job, rank, samples, verdict

from gpuwatch.diagnosis.hangs import requests
from gpuwatch.diagnosis.hangs.sampled import HangHistory
from gpuwatch.diagnosis.rows import rows
from gpuwatch.engine.devices import RankDevices
from gpuwatch.model.gpu_modes import mode_of
from gpuwatch.model.gpus import Gpu, GpuProcess
from gpuwatch.model.jobs import Call, Communicator, RankState
from gpuwatch.model.machine import MachineState, ProcessUse
from gpuwatch.model.obstacles import Blocker, Ended, Obstacle, Party
from gpuwatch.model.report import Source
from gpuwatch.model.stacks import Frame, ThreadStack

LIBRARY = "/venv/lib/python3.12/site-packages/"


def at(*places):
    """Innermost first, each as "file function"."""
    frames = (Frame(place.split()[1], LIBRARY + place.split()[0], 1) for place in places)
    return (ThreadStack(1, frames=tuple(frames)),)


READING = "zmq/sugar/poll.py poll", "vllm/distributed/shm_broadcast.py dequeue"
WORKER = "vllm/v1/executor/multiproc_executor.py worker_busy_loop"
ENGINE = "vllm/v1/engine/core.py run_busy_loop"
SCHEDULER = "sglang/srt/managers/scheduler.py event_loop_overlap"
FORWARD = "vllm/v1/worker/gpu_model_runner.py execute_model"


@pytest.mark.parametrize(
    ("places", "idle"),
    [
        ((*READING, WORKER), True),
        ((*READING, "vllm/distributed/shm_broadcast.py broadcast_object", FORWARD, WORKER), False),
        (("queue.py get", "vllm/v1/engine/core.py _process_input_queue", ENGINE), True),
        ((*READING, "vllm/v1/executor/multiproc_executor.py get_response", ENGINE), False),
        (("sglang/srt/managers/scheduler.py on_idle", SCHEDULER), True),
        (("sglang/srt/managers/scheduler.py run_batch", SCHEDULER), False),
    ],
)
def test_where_known_servers_rest(places, idle):
    assert requests.is_idle(job([rank(0, threads=at(*places))])) == idle


@pytest.mark.parametrize(
    ("op", "frames", "expected"),
    [
        ("broadcast", (Frame("serve", "/job/s.py", 3),), None),
        ("all_reduce", (Frame("serve", "/job/s.py", 3),), ("stalled_rank", [0])),
        ("broadcast", (Frame("backward", "/job/t.py", 3),), ("stalled_rank", [0])),
    ],
    ids=["a server", "in the middle of a request", "a trainer"],
)
def test_a_leader_at_its_queue(op, frames, expected):
    first = entry(0, 1, frames=frames)
    leader = rank(0, [first], threads=at("queue.py get"))
    follower = rank(1, [first, entry(1, 2, op, done=False, frames=frames)])
    assert verdict(diagnose(job([leader, follower]))) == expected


def led_by(seconds=15, **leader):
    """Rank 1 waits in a broadcast for rank 0."""
    first = entry(0, 1)
    follower = rank(1, [first, entry(1, 2, "broadcast", done=False)], seconds)
    return job([rank(0, [first], seconds, **leader), follower])


TASK = Party(100, "train.py", frame=Frame("download", "/job/train.py", 7), task="download")
LISTENS = Obstacle(Blocker.SOCKET, "0.0.0.0:80", stage="listening", for_requests=True)


@pytest.mark.parametrize(
    ("beyond", "expected"),
    [(Obstacle(Blocker.SOCKET, "10.0.0.1:443"), ("stalled_rank", [0])), (LISTENS, None)],
)
def test_an_event_loop_waits_for_requests_only_if_it_listens(beyond, expected):
    found = diagnose(led_by(obstacles=(Obstacle(Blocker.TASK, None, TASK), beyond)))
    assert verdict(found) == expected
    assert found is None or found.culprits[0].frame == TASK.frame


@pytest.mark.parametrize("died", [False, True])
def test_a_leaders_queue_is_no_rest_once_its_feeder_has_died(died):
    ended = Ended("thread read", "OSError: gone") if died else None
    link = Obstacle(Blocker.SIGNAL, "Queue.get", nobody_left=True, ended=ended)
    found = diagnose(led_by(threads=at("queue.py get"), obstacles=(link,)))
    assert (found and found.severity) == ("critical" if died else None)


def test_a_place_that_it_has_come_back_from_delays_and_lowers_a_hang_but_never_hides_it():
    history, reading = HangHistory(), {"obstacles": (Obstacle(Blocker.PIPE),)}
    assert diagnose(led_by(20, **reading), 20, history=history).severity == "warning"
    diagnose(job([rank(n, [entry(1, 2)], 1) for n in range(2)]), 21, history=history)
    found = [diagnose(led_by(t, **reading), t, history=history) for t in (20, 40, 70)]
    assert [each and each.severity for each in found] == [None, "info", "warning"]


FRONT_END = "asyncio/runners.py run", "vllm/entrypoints/cli/serve.py cmd"
RESTING = {
    "worker": (*READING, WORKER),
    "engine": ("queue.py get", "vllm/v1/engine/core.py _process_input_queue", ENGINE),
    "front end": FRONT_END,
}
AWAITS_REPLY = *READING, "vllm/v1/executor/multiproc_executor.py get_response", ENGINE
HANDLER = Frame("handle", "/job/plugin.py", 3)


def vllm(victim=None, *, engine=RESTING["engine"], **fault):
    parts = {}
    for pid, (role, places) in enumerate((RESTING | {"engine": engine}).items(), 100):
        part = RankState(None, pid, "host", "sleeping", threads=at(*places), activity=samples(15))
        if role == victim and not fault:
            on_top = (ThreadStack(1, frames=(HANDLER, *part.frames)),)
            part = replace(part, threads=on_top, obstacles=(Obstacle(Blocker.SLEEP, timed=True),))
        parts[role] = replace(part, role=role, **fault if role == victim else {})
    worker = replace(parts.pop("worker"), rank=0, role=None, groups={"0": (0,)})
    return job([worker], parents=tuple(parts.values()))


@pytest.mark.parametrize("fault", [{}, {"state": "stopped"}], ids=["blocked", "stopped"])
@pytest.mark.parametrize(("victim", "pid"), [("worker", 100), ("engine", 101), ("front end", 102)])
def test_any_part_of_a_server_is_named(victim, pid, fault):
    engine = AWAITS_REPLY if victim == "worker" else RESTING["engine"]
    found = diagnose(vllm(victim, engine=engine, **fault))
    assert (found.severity, [culprit.pid for culprit in found.culprits]) == ("warning", [pid])
    assert [row.note for row in found.ranks] == [None, "engine", "front end"]


def test_a_server_is_idle_only_if_no_part_has_a_request():
    assert requests.is_idle(vllm()) and diagnose(vllm()) is None
    at_work = vllm(
        "worker", engine=AWAITS_REPLY, threads=at(FORWARD, WORKER), activity=samples(15, cpu=1)
    )
    assert not requests.is_idle(at_work) and diagnose(at_work) is None


KERNEL = "selectors.py select", "base_events.py _run_once", "ipykernel/kernelapp.py start"
QUEUE = Obstacle(Blocker.SIGNAL, "Queue.get")
PARKED = Obstacle(Blocker.SIGNAL, "Event.wait", nobody_left=True)
SOCKET = Obstacle(Blocker.SOCKET, "10.0.0.1:6379")


@pytest.mark.parametrize(
    ("process", "severities"),
    [
        ({"threads": at(*KERNEL)}, [None, None]),
        (
            {"threads": at("queue.py get", KERNEL[-1]), "obstacles": (QUEUE,)},
            ["warning", "critical"],
        ),
        ({"threads": at("a.py launch", KERNEL[-1]), "obstacles": (LISTENS,)}, [None, None]),
        ({"threads": at("a.py fetch", KERNEL[-1]), "obstacles": (SOCKET,)}, ["info", "warning"]),
        ({"obstacles": (PARKED,)}, [None, None]),
        ({"obstacles": (PARKED,), "has_optimizer": True}, ["warning", "critical"]),
        ({"obstacles": (SOCKET,)}, [None, None]),
        ({"obstacles": (SOCKET,), "has_optimizer": True}, ["info", "warning"]),
        ({"obstacles": (Obstacle(Blocker.FILE_LOCK, "/c/lock"),)}, ["info", "warning"]),
    ],
)
def test_a_single_process_on_a_gpu(process, severities):
    found = [diagnose(job([rank(0, (), t, **process)], bare=True), t) for t in (15, 70)]
    assert [each and each.severity for each in found] == severities


@pytest.mark.parametrize(
    ("busy", "traffic", "watts", "users", "mode"),
    [
        (100, 0, 120, 1, "spins"),
        (100, 35, 300, 1, "works"),
        (100, 0, 650, 1, "works"),
        (100, 0, 450, 1, "spins"),
        (0, 0, 70, 1, "rests"),
        (100, None, 120, 1, None),
        (100, 0, 120, 2, None),
    ],
)
def test_what_a_gpu_is_doing(busy, traffic, watts, users, mode):
    gpu = Gpu(0, utilization_percent=busy, memory_utilization_percent=traffic, power_watts=watts)
    assert mode_of(replace(gpu, power_limit_watts=700, processes=(GpuProcess(1),) * users)) == mode


def on_gpu(number, mode, launches=None, **more):
    counted = () if launches is None else (Communicator(7, number, 2, {"all_reduce": launches}),)
    worked = START + 15 if mode == "works" else None
    fields = {"gpu_mode": mode, "gpu_mode_since": START, "gpu_worked_at": worked, "recorder": "off"}
    return rank(number, communicators=counted, **fields | more)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([on_gpu(0, "spins")], ("hang", [0])),
        ([on_gpu(0, "spins", activity=samples(15, moving=True))], None),
        ([on_gpu(0, "spins", gpu_mode_since=START + 12)], None),
        ([on_gpu(0, "works")], None),
        ([on_gpu(0, "rests")], None),
        ([on_gpu(0, "spins"), on_gpu(1, "spins")], ("hang", [])),
        ([on_gpu(0, "spins", 9), on_gpu(1, "spins", 8)], ("stalled_rank", [1])),
        ([on_gpu(0, "spins", 9), on_gpu(1, "works", 8)], None),
        ([on_gpu(0, "spins", 9), on_gpu(1, "rests", 8, activity=samples(15, cpu=1))], None),
        ([on_gpu(0, "rests", 9), on_gpu(1, "rests", 8)], None),
    ],
)
def test_processes_that_were_found_on_gpus(ranks, expected):
    assert verdict(diagnose(job(ranks, bare=True))) == expected


@pytest.mark.parametrize(("cpu", "expected"), [(0, ("stalled_rank", [1])), (1, None)])
def test_a_jax_program_waits_only_if_it_does_not_compute(cpu, expected):
    inside = rank(
        0, call=Call("collective", "wait", may_compute=True), activity=samples(15, cpu=cpu)
    )
    assert verdict(diagnose(job([inside, rank(1, line=30)]))) == expected


def test_a_busy_gpu_is_progress_where_graphs_leave_no_entry():
    waiting = {"awaits_gpu": True, "on_gpu": True, "frozen_since": START, "activity": samples(70)}
    for worked, expected in ((None, ("hang", [])), (START + 70, None)):
        ranks = [rank(n, gpu_worked_at=worked, **waiting) for n in (0, 1)]
        assert verdict(diagnose(job(ranks), 70)) == expected


@pytest.mark.parametrize(("seconds", "severity"), [(15, "info"), (70, "warning")])
def test_a_gpu_that_spins_at_a_high_power_could_be_computing_for_a_while(seconds, severity):
    hot = on_gpu(0, "spins", gpu=Gpu(0, power_watts=45, power_limit_watts=70))
    found = diagnose(job([replace(hot, activity=samples(seconds))], bare=True), seconds)
    assert found.severity == severity


@pytest.mark.parametrize(("unlisted", "mode"), [(0, "spins"), (4 << 30, None)])
def test_in_a_container_only_memory_shows_that_another_pod_shares_the_gpu(unlisted, mode):
    spinning = Gpu(0, utilization_percent=100, memory_utilization_percent=0, power_watts=100)
    own = {"processes": (GpuProcess(100, 1 << 30),), "memory_used_bytes": (1 << 30) + unlisted}
    machine = MachineState(
        *("host", "boot", Source("gpus", "ok"), (replace(spinning, power_limit_watts=700, **own),)),
        processes=(ProcessUse(100, 1, "server.py"),),
        sees_all_processes=False,
    )
    (seen,) = RankDevices().annotate([job([rank(0)], bare=True)], machine, START)
    assert mode_of(seen.ranks[0].gpu) == mode


def test_only_a_process_that_waits_for_requests_is_called_idle():
    resting, stuck = at(*READING, WORKER), at("queue.py get", FORWARD, WORKER)
    for threads, state in ((resting, "idle"), (stuck, "blocked")):
        own = rank(0, threads=threads, obstacles=(Obstacle(Blocker.SIGNAL, "Queue.get"),))
        assert [row.state for row in rows(job([own]), own.activity[-1].at)] == [state]


@pytest.mark.parametrize(("op", "offered"), [("broadcast", True), ("all_reduce", False)])
def test_muting_is_offered_only_for_a_leader_that_may_wait_for_requests(op, offered):
    first = entry(0, 1, frames=(Frame("serve", "/job/s.py", 3),))
    waiting = replace(first, id=1, seq=2, op=op, done=False)
    others = [rank(number, [first, waiting]) for number in (1, 2)]
    found = diagnose(job([rank(0, [first]), *others]))
    assert ("mute_sites" in found.advice) == offered


def test_an_engine_that_polls_for_a_reply_does_not_hide_its_stuck_worker():
    polling = at(*READING, "vllm/v1/executor/multiproc_executor.py get_response", ENGINE)
    engine = rank(9, threads=polling, role="engine")
    moving = tuple(replace(each, place=n) for n, each in enumerate(engine.activity))
    engine = replace(engine, rank=None, activity=moving)
    worker = rank(0, threads=at("queue.py get", FORWARD, WORKER))
    assert verdict(diagnose(job([worker], parents=(engine,)))) == ("stalled_rank", [0])
    working = replace(worker, activity=tuple(replace(a, cpu=a.at) for a in worker.activity))
    assert diagnose(job([working], parents=(engine,))) is None

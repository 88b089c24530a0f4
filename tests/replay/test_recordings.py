"""What real programs gave the diagnosis under seeded faults, replayed. See docs/testing.md."""

import functools
import math

import pytest
from msgspec.structs import replace
from real.catalogue import STALL_AFTER, plan_of
from real.recording import load, replay
from real.scoring import Truth, is_alarm, is_known_miss, score
from support.analysis import DATA
from support.snapshots import snapshot_of

from gpuwatch.diagnosis.hangs.sampled import HangHistory, diagnose_hang
from gpuwatch.formats.snapshots.packing import NOW, Unpacker
from gpuwatch.model.hangs import HangSettings

PATHS = {path.name.removesuffix(".json.xz"): path for path in (DATA / "recordings").glob("*.xz")}
NAMES = sorted(PATHS)
HEALTHY = [name for name in NAMES if name.endswith("-healthy")]


@functools.cache
def recorded(name):
    return load(PATHS[name])


def alarms(name, ticks, shift=0.0):
    """For each strike, the last account of the first incident that it raised."""
    found = [(now - shift, each) for now, each in replay(ticks, STALL_AFTER) if is_alarm(each)]
    spans = [strike["span"] for strike in recorded(name)[0]["strikes"]] or [(0, math.inf)]
    own = [[each for now, each in found if start <= now <= end] for start, end in spans]
    return [next((f for f in reversed(some) if f.key == some[0].key), None) for some in own]


def verdicts(name, ticks, shift=0.0):
    found = alarms(name, ticks, shift)
    return [each and (each.kind, {culprit.pid for culprit in each.culprits}) for each in found]


def strikes():
    for name in NAMES:
        for number, strike in enumerate(recorded(name)[0]["strikes"]):
            fault, plan = strike["truth"]["fault"], plan_of(int(name.rpartition("-")[2]))
            known = is_known_miss(plan.program, plan.watcher, strike["victim"], fault)
            marks = [pytest.mark.xfail(reason="a known miss", strict=True)] * known
            if fault != "slow":  # a recording has no profile
                yield pytest.param(name, number, marks=marks, id=f"{name}: {fault}")


@pytest.mark.parametrize(("name", "number"), list(strikes()))
def test_a_fault_gets_its_process_line_and_cause(name, number):
    head, ticks = recorded(name)
    found = alarms(name, ticks)[number]
    assert not score(found, Truth(**head["strikes"][number]["truth"])).miss, found and found.summary


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_quiet(name):
    assert recorded(name)[1] and verdicts(name, recorded(name)[1]) == [None]


def renumbered(kind, fields):
    """The two ranks swap their numbers, and the host gets another name."""

    def other(number):
        return {0: 1, 1: 0}.get(number, number)

    if kind in ("RankState", "Death") and fields.get("rank") is not None:
        fields["rank"] = other(fields["rank"])
    if kind == "JobState" and fields["world_size"] == 2:
        fields["ranks"] = fields["ranks"][::-1]
    return fields | ({"host": "node7"} if kind == "RankState" else {})


@pytest.mark.parametrize("name", [n for n in NAMES if not n.startswith(("trainer-1", "vllm-1"))])
def test_the_ranks_numbers_and_the_hosts_name_do_not_matter(name):
    # What a job logs names its ranks too, so from its first death on nothing is compared.
    def while_all_live(ticks):
        return [(now, jobs) for now, jobs in ticks if not any(job.logs for job in jobs)]

    plain, changed = recorded(name)[1], load(PATHS[name], renumbered)[1]
    assert verdicts(name, while_all_live(changed)) == verdicts(name, while_all_live(plain))


@pytest.mark.parametrize("name", NAMES)
def test_the_clock_does_not_matter(name):
    shift = 2.0**20

    def later(kind, fields):
        for key, value in fields.items():
            if key == "completed_at":
                fields[key] = {group: at + shift for group, at in value.items()}
            elif value is not None and (key == "at" or key.endswith(("_at", "_since"))):
                fields[key] = value + shift if isinstance(value, float) else value
        return fields

    ticks = [(now + shift, jobs) for now, jobs in load(PATHS[name], later)[1]]
    assert verdicts(name, ticks, shift) == verdicts(name, recorded(name)[1])


@pytest.mark.parametrize("name", NAMES)
def test_an_unrelated_job_does_not_matter(name):
    plain, healthy = recorded(name)[1], recorded("fsdp2-healthy")[1]
    bystander = next(job for _, jobs in healthy for job in jobs if job.ranks and not job.solo)
    bystander = replace(bystander, id="bystander", root=None)
    found = replay([(now, [bystander, *jobs]) for now, jobs in plain], STALL_AFTER)
    assert [each for each in found if each[1].job != "bystander"] == replay(plain, STALL_AFTER)


def through_a_snapshot(job, now):
    unpacker = Unpacker(stored := snapshot_of("host", job.processes, job.world_size, now))
    processes = tuple(map(unpacker.rank, stored.jobs[0].ranks))
    return replace(job, ranks=processes[: len(job.ranks)], parents=processes[len(job.ranks) :])


@pytest.mark.parametrize("name", NAMES)
def test_a_snapshot_keeps_what_the_verdict_rests_on(name):
    def gist(verdict):
        ranks = verdict and verdict.reasons[0].ranks
        return verdict and (verdict.kind, verdict.severity, {rank.pid for rank in ranks})

    for now, jobs in recorded(name)[1]:
        for job in (job for job in jobs if not job.solo and not job.all_deaths):
            live, stored = (
                diagnose_hang(*each, HangSettings(STALL_AFTER), HangHistory())
                for each in ((job, now), (through_a_snapshot(job, now), NOW))
            )
            # A snapshot's times are rounded, which matters at the very threshold.
            if not any(each and abs(each.waited - STALL_AFTER) < 0.002 for each in (live, stored)):
                assert gist(stored) == gist(live)


LESS = {
    "no recorder": {"collectives": (), "completed_at": {}, "recorder": "off"},
    "no obstacles": {"obstacles": (), "thrown": None},
    "no stacks": {"threads": (), "call": None},
}


@pytest.mark.parametrize(
    "name", [n for n in NAMES if n.startswith(("fsdp2", "lightning", "trainer-2"))]
)
def test_more_healthy_ranks_do_not_matter(name):
    """The rank that is not struck gets a twin, which makes the same calls."""
    head, ticks = recorded(name)
    for number, strike in enumerate(head["strikes"][:2]):

        def with_a_twin(job, owner=strike["truth"]["owner"]):
            if job.world_size != 2 or len(job.ranks) != 2 or job.all_deaths:
                return job
            twin = replace(
                next(r for r in job.ranks if r.pid != owner), rank=2, pid=9999, children=()
            )
            ranks = (
                replace(r, groups=dict.fromkeys(r.groups, (0, 1, 2))) for r in (*job.ranks, twin)
            )
            return replace(job, world_size=3, ranks=tuple(ranks))

        grown = [(now, list(map(with_a_twin, jobs))) for now, jobs in ticks]
        assert verdicts(name, grown)[number] == verdicts(name, ticks)[number]


@pytest.mark.parametrize("less", LESS)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in HEALTHY])
def test_less_evidence_never_gives_another_culprit(name, less):
    head, ticks = load(PATHS[name], lambda kind, f: f | LESS[less] if kind == "RankState" else f)
    for strike, before, found in zip(
        head["strikes"], alarms(name, recorded(name)[1]), alarms(name, ticks), strict=True
    ):
        truth = Truth(**strike["truth"])
        assert score(before, truth).wrong or not score(found, truth).wrong, found.summary
        if less == "no recorder":  # the stacks still show the wait, so the job is never called OK
            assert (found is None) <= (before is None), before.summary

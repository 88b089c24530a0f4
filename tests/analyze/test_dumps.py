"""gpuwatch analyze on recorder dumps: torch's own, written ones, and hostile ones."""

import gzip
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import dumps
from support.analysis import DATA, answers, nvidias_dumps, problems, report_of
from support.dumps import EPOCH, Recorder, write
from support.processes import PROGRAMS
from support.schedules import play, schedules

WORLD = {"0": range(3)}


@pytest.mark.parametrize("form", ["pickle", "json", ""])
@pytest.mark.parametrize(
    ("name", "kind", "ranks"),
    [
        ("async_missing", "stalled_rank", [1]),
        ("ddp_uneven", "collective_mismatch", [1]),
        ("mismatch_dtype_silent", "collective_mismatch", [1]),
        ("mismatch_op_rank0", "collective_mismatch", [0]),
        ("skip_collective", "collective_mismatch", [1]),
        ("skip_last", "stalled_rank", [1]),
        ("stuck_gil", "stalled_rank", [2]),
        ("stuck_user_code", "stalled_rank", [2]),
        ("subgroup_order", "deadlock", [0, 1]),
    ],
)
def test_known_gloo_dumps(name, kind, ranks, form):
    assert answers(report_of(DATA / "dumps" / name / form)) == [(kind, ranks)]


def test_a_deadlock_in_gloos_transfers_leaves_no_entry_and_is_not_called_healthy():
    report = report_of(DATA / "dumps/p2p_deadlock")
    assert (report["status"], report["incidents"]) == ("unknown", [])
    assert "ranks 0-1 may be deadlocked in send or recv" in problems(report)


@pytest.mark.parametrize("lost", [None, 3, 9, 12])
@pytest.mark.parametrize("name", ["lock_gil_1st", "gpu_error_2nd"])
def test_real_nccl_hangs_of_sixteen_ranks(name, lost):
    files = (nvidias_dumps() / name).iterdir()
    ((_, ranks),) = answers(report_of(*(file for file in files if file.name != f"_dump_{lost}")))
    assert sorted(ranks) == [9, 14]


def recorded(state, groups):
    for rank in state.ranks:
        backend = rank.collectives[0].backend if rank.collectives else "nccl"
        recorder = Recorder(rank.rank, groups, backend)
        for entry in rank.collectives:
            recorder.call(entry.group, entry.op, entry.elements, done=entry.done)
        yield recorder


def judged(recorders, **options):
    with tempfile.TemporaryDirectory() as folder:
        return answers(report_of(write(folder, recorders, **options)))


FORMS = st.fixed_dictionaries(
    {"form": st.sampled_from(["pickle", "json"]), "active_only": st.booleans()}
)


@settings(max_examples=40)
@given(schedules(), FORMS, st.data())
def test_ranks_that_stop_are_named(schedule, options, data):
    groups, programs, backend, ahead = schedule
    programs = [program * 2 for program in programs]  # gloo shows a group's members by their calls
    culprit = data.draw(st.integers(0, len(programs) - 1))
    length = len(programs[culprit])
    del programs[culprit][data.draw(st.integers(length // 2, length - 1)) :]
    state = play(groups, programs, backend, ahead)
    assert judged(recorded(state, groups), **options) == [("stalled_rank", [culprit])]


@settings(max_examples=25)
@given(st.sampled_from(["gloo", "nccl"]), st.booleans(), st.data())
def test_a_healthy_job_dumped_at_different_moments_blames_nobody(backend, active_only, data):
    groups = {"0": range(4), "1": (0, 1), "2": (2, 3), "3": (0, 2), "4": (1, 3)}
    steps = data.draw(st.lists(st.integers(1, 20), min_size=4, max_size=4, unique=True))
    recorders = [Recorder(rank, groups, backend) for rank in range(4)]
    for recorder, step in zip(recorders, steps, strict=True):
        calls = list(recorder.groups) * (4 * step)
        made = len(calls) - data.draw(st.integers(0, 2))
        finished = made - data.draw(st.integers(0, 1 if backend == "gloo" else 4))
        for number, group in enumerate(calls[:made]):
            recorder.call(group, done=number < finished)
    assert judged(recorders, active_only=active_only) == []


def stalled(backend="nccl", size=3, culprit=2):
    recorders = [Recorder(rank, {"0": range(size)}, backend) for rank in range(size)]
    for recorder in recorders:
        recorder.call("0")
        if recorder.rank != culprit:
            recorder.call("0", done=False)
    return recorders


def written_at(folder, seconds):
    for path in Path(folder).iterdir():
        os.utime(path, (EPOCH + seconds, EPOCH + seconds))
    return folder


@pytest.mark.parametrize(("age", "expected"), [(0.1, []), (5, [("stalled_rank", [2])])])
def test_a_wait_that_had_just_begun_proves_nothing(tmp_path, age, expected):
    assert answers(report_of(written_at(write(tmp_path, stalled()), age))) == expected


def test_gloo_retires_a_call_that_timed_out(tmp_path):
    recorders = stalled("gloo")
    for recorder in recorders:
        recorder.entries[-1]["retired"] = True
    folder = write(tmp_path, recorders)
    assert answers(report_of(written_at(folder, 601))) == [("collective_timeout", [2])]
    assert answers(report_of(written_at(folder, 1))) == []


def test_ranks_that_may_be_sending_to_each_other_are_not_blamed(tmp_path):
    recorders = [Recorder(rank, WORLD, "gloo") for rank in range(3)]
    for recorder in recorders:
        recorder.call("0")
        recorder.entries[-1]["op_id"] += 10  # as gloo's sends and receives leave it
    recorders[2].call("0", done=False)
    report = report_of(written_at(write(tmp_path, recorders), 60))
    assert (report["status"], answers(report)) == ("unknown", [])


def test_ranks_that_work_on_in_their_own_group_are_not_blamed(tmp_path):
    recorders = [Recorder(rank, WORLD | {"1": (0, 1)}) for rank in range(3)]
    recorders[2].call("0", done=False)
    for second in range(9):
        for recorder in recorders[:2]:
            recorder.call("1", at=second)
    assert report_of(written_at(write(tmp_path, recorders), 8.1))["status"] == "ok"


@pytest.mark.parametrize("active_only", [False, True])
def test_waits_are_followed_across_parallel_groups(tmp_path, active_only):
    folder = write(tmp_path, dumps.parallel_job(32, 40, 21), active_only=active_only)
    assert answers(report_of(folder)) == [("stalled_rank", [21])]


@pytest.mark.parametrize("active_only", [False, True])
@pytest.mark.parametrize(("last", "expected"), [(True, []), (False, [("stalled_rank", [2])])])
def test_a_pipeline_of_batched_transfers(tmp_path, active_only, last, expected):
    recorders = [Recorder(rank, WORLD) for rank in range(3)]
    transfers = ([("recv", 1)], [("send", 0), ("recv", 2)], [("send", 1)])
    for recorder, own in zip(recorders, transfers, strict=True):
        for _ in range(3):
            recorder.batch("0", own)
    if not last:
        recorders[0].batch("0", [("recv", 1)], done=False)
        recorders[1].batch("0", [("recv", 2)], done=False)
    assert answers(report_of(write(tmp_path, recorders, active_only=active_only))) == expected


def test_a_mismatch_deep_in_the_ring_has_its_line(tmp_path):
    recorders = [Recorder(rank, WORLD) for rank in range(3)]
    for recorder in recorders:
        for step in range(300 + recorder.rank):
            odd = (recorder.rank, step) == (1, 120)
            recorder.call("0", dtype="Int" if odd else "Float", line=77 if odd else 10)
    (incident,) = report_of(write(tmp_path, recorders, capacity=200))["incidents"]
    (culprit,) = incident["culprits"]
    assert (incident["kind"], culprit["rank"], culprit["frame"]["line"]) == (
        "collective_mismatch",
        1,
        77,
    )


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize("keep", [None, 0, 1, 0.5])
@pytest.mark.parametrize("rank", [0, 2])
def test_one_bad_file_does_not_stop_the_rest(tmp_path, form, keep, rank):
    path = write(tmp_path, stalled(), form=form) / f"trace_{rank}"
    data = path.read_bytes()
    path.unlink()
    if keep is not None:
        path.write_bytes(data[: int(keep * len(data)) if keep < 1 else keep])
    report = report_of(tmp_path)
    assert answers(report) == [("stalled_rank", [2])]
    assert (path.name in problems(report)) == (keep is not None)


def test_one_hosts_dumps_blame_none_of_the_many_others(tmp_path):
    assert answers(report_of(write(tmp_path, stalled(size=16, culprit=9)[:4]))) == [("hang", [])]


@pytest.mark.parametrize(
    "name", ["{}", "nccl_trace_rank_{}.pkl.gz", "host{0}/fr.{0}", "job-77/rank_{}/trace.pickle"]
)
def test_any_name_that_ends_in_a_rank_among_other_files(tmp_path, name):
    for recorder in stalled():
        path, data = tmp_path / name.format(recorder.rank), pickle.dumps(recorder.dump())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    (tmp_path / "weights_1.pkl").write_bytes(pickle.dumps({"layer": Path()}))
    (tmp_path / "core.4711").write_bytes(bytes(range(256)))
    (tmp_path / "notes.md").write_text("Fatal Python error: Aborted\n")
    os.mkfifo(tmp_path / "pipe")
    report = report_of(tmp_path)
    assert (answers(report), problems(report)) == ([("stalled_rank", [2])], "")


def test_two_jobs_in_one_folder(tmp_path):
    write(tmp_path / "monday", stalled(culprit=0))
    write(tmp_path / "tuesday", stalled(culprit=1))
    assert answers(report_of(tmp_path)) == [("stalled_rank", [0]), ("stalled_rank", [1])]


@pytest.mark.parametrize(
    ("version", "read"), [("2.0", True), ("2.14", True), ("1.5", False), ("3.0", False)]
)
def test_format_versions(tmp_path, version, read):
    early = ("process_group", "collective_seq_id", "profiling_name", "time_created_ns", "state")
    for recorder in stalled():
        dump = recorder.dump()
        entries = [{key: entry[key] for key in early} for entry in dump["entries"]]
        dump = {"version": version, "pg_config": dump["pg_config"], "entries": entries}
        (tmp_path / f"t{recorder.rank}").write_bytes(pickle.dumps(dump))
    report = report_of(tmp_path)
    assert answers(report) == [("stalled_rank", [2])] * read
    assert read or f"format is {version}" in problems(report)


def test_a_log_and_the_dumps_of_one_job_make_one_incident(tmp_path):
    shutil.copy(PROGRAMS.parent / "data/logs/nccl_everyone_waits.log", tmp_path)
    lines = (tmp_path / "nccl_everyone_waits.log").read_text().splitlines(keepends=True)
    (tmp_path / "nccl_everyone_waits.log").write_text("".join(lines[1:3]))
    report = report_of(write(tmp_path, stalled()))
    assert answers(report) == [("collective_timeout", [2])]
    assert report["incidents"][0]["first_failed_rank"] == 1


@pytest.mark.parametrize(("failed", "expected"), [(2, []), (1, [("stalled_rank", [2])])])
def test_dumps_do_not_call_a_rank_stalled_that_a_known_cause_ended(tmp_path, failed, expected):
    lines = (
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 9, in <module>',
        "torch.distributed.DistBackendError: NCCL error: Last error: NET/IB: "
        "Got completion from peer 10.0.0.2<4> with status=12",
    )
    (tmp_path / "job.log").write_text("".join(f"[rank{failed}]: {line}\n" for line in lines))
    assert answers(report_of(write(tmp_path, stalled()))) == [("network_error", []), *expected]


def test_a_pickle_can_call_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        path = tmp_path / f"trace_{protocol}"
        path.write_bytes(pickle.dumps({"version": "2.10", "entries": [Payload()]}, protocol))
        report = report_of(path)
        assert (report["status"], "would run posix.mkdir" in problems(report)) == ("unknown", True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x80\x02}r\xff\xff\xff\x7f.", "memory"),
        (b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", "nesting"),
        (b"\x80\x02})" + b"2\x86" * 200 + b"Ns.", "time"),
        (b'{"pg_config": {}, "x": ' + b"[" * 1_000_000, "nested"),
    ],
    ids=["a huge memo", "a deep key", "a key that doubles", "deep JSON"],
)
def test_a_bomb_costs_only_its_own_rank(tmp_path, data, reason):
    (write(tmp_path, stalled()) / "trace_0").write_bytes(data)
    report = report_of(*tmp_path.iterdir())
    assert (answers(report), reason in problems(report)) == ([("stalled_rank", [2])], True)

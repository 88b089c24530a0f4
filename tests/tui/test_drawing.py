"""The pictures, and the safety of text, without a running UI."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import reports, states
from support.reports import row

from gpuwatch.cli.output import as_json
from gpuwatch.diagnosis.overview import overview
from gpuwatch.model.gpus import Gpu, GpuProcess
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.history import History
from gpuwatch.model.incidents import Culprit
from gpuwatch.model.memory import TorchMemory
from gpuwatch.model.report import Report, wall_time
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack
from gpuwatch.present.incidents import brief, detail
from gpuwatch.present.markdown import incident_markdown
from gpuwatch.present.stacks import grouped
from gpuwatch.tui.draw.jobs import job_table, rank_table
from gpuwatch.tui.draw.memory import memory_rows
from gpuwatch.tui.draw.stacks import Folds, StackView
from gpuwatch.tui.draw.strip import collective_strip
from gpuwatch.tui.draw.text import Span, fit, length, wrapped
from gpuwatch.tui.draw.waits import wait_picture
from gpuwatch.tui.scene import Scene


def text_of(rows):
    return "\n".join("".join(span.text for span in row.spans).rstrip() for row in rows)


def picture(rows, width=200, **fields):
    job = replace(reports.stall()[0], **{"ranks": tuple(rows), "world_size": len(rows)} | fields)
    drawn = wait_picture(job, None, (), width)
    assert max(length(line.spans) for line in drawn) <= width
    return text_of(drawn)


def diagnosed(*calls):
    """A job whose ranks have made these calls, as diagnosis and a report leave it."""
    state = states.job([states.rank(n, entries) for n, entries in enumerate(calls)])
    finding = states.diagnose(state)
    culprits = {culprit.pid for culprit in finding.culprits} if finding else ()
    job = overview(state, finding, states.START + 15, HangSettings())
    return job, text_of(collective_strip(job, culprits, 100, 0)).split("\n")


def test_a_cycle_is_drawn_as_one():
    lines = picture(
        [
            row(0, "waiting", "recv from 1", waits_for=(1,)),
            row(1, "waiting", "recv from 0", waits_for=(0,)),
            row(2, "waiting", "all_reduce", 6, waits_for=(0, 1)),
        ]
    ).split("\n")
    assert [word for word in lines[0].split() if word[0].isdigit()] == ["0", "1"]
    assert "in recv from 1 │ ◀─each waits─▶ │ in recv from 0" in lines[1]
    assert [word for word in lines[3].split() if word[0].isdigit()] == ["2", "0-1"]
    ring = picture([row(n, "waiting", "recv", waits_for=((n + 1) % 3,)) for n in range(3)])
    assert ring.count("rank 0") == 2 and "a cycle" in ring


def test_a_long_pipeline_goes_on_below_and_ends_at_its_head():
    stages = [row(n, "waiting", f"recv from {n - 1}", waits_for=(n - 1,)) for n in range(1, 9)]
    text = picture([row(0, "idle"), *stages], 78)
    assert text.count("waits for") == 8
    assert text.index("rank 8") < text.index("rank 4") < text.index("rank 0")


def test_waits_are_shown_before_a_verdict_and_beyond_the_host():
    waiting = row(0, "waiting", "all_reduce", 6)
    text = picture(
        [replace(waiting, waits_for=(1,)), row(1, "working", "all_reduce", 5, done=True)]
    )
    assert "─waits for─▶ │ working after all_reduce #5" in text
    assert "a rank on another host" in picture([waiting], world_size=2)


def test_a_silent_mismatch_stays_in_the_strip_after_the_job_has_gone_on():
    def calls(odd):
        dtypes = {40: ("int32",)} if odd else {}
        return [states.entry(n, n, dtypes=dtypes.get(n, ("float32",))) for n in range(1, 200)]

    job, (ruler, odd, others, _) = diagnosed(calls(False), calls(True), calls(False))
    assert len(job.recent) == 2
    assert "they part at #40" in ruler
    assert odd.startswith("> rank 1") and odd.index("!A!") + 1 == ruler.index("▼")
    assert "ranks 0, 2" in others and "!" not in others


def test_the_strip_ends_where_nccl_ranks_are_held_not_where_they_have_enqueued():
    def calls(last):
        return [states.entry(n, n, backend="nccl", done=n < 31) for n in range(1, last + 1)]

    job, (ruler, late, ahead, _) = diagnosed(calls(150), calls(30))
    assert "they part at #31" in ruler
    assert late.count("·") == ahead.count("[A]") == 4
    assert max(len(trail.calls) for trail in job.recent) == 24


def test_sizes_that_may_differ_do_not_part_the_ranks():
    _, lines = diagnosed(*([states.entry(1, 1, "all_to_all", size=n)] for n in (2, 3)))
    assert "ranks 0-1" in lines[1] and "they part" not in lines[0]


@pytest.mark.parametrize("pid", [None, 7])
def test_ranks_that_share_a_pid_or_lack_one_are_not_all_blamed(pid):
    hang = reports.stall()[1]
    ranks = tuple(replace(rank, pid=pid) for rank in hang.ranks)
    hang = replace(hang, ranks=ranks, culprits=(Culprit(2, pid, None),))
    marked = [line.text.split()[1:3] for line in brief(hang) if line.text.startswith("  >")]
    assert marked == [["rank", "2"]]


@given(st.text(st.characters() | st.sampled_from("\x1b\t\n宽 ")), st.integers(8, 60))
def test_any_text_takes_exactly_its_room(text, width):
    assert length(fit([Span("a"), Span(text)], width)) == width
    assert all(length(line.spans) <= width for line in wrapped(text, width))


def test_the_culprits_worker_comes_before_idle_helpers_and_other_ranks():
    feeder = reports.stack(1, reports.IN_QUEUE[:4])
    worker = replace(reports.stack(1, [reports.LOAD]), pid=9, child=True)
    stacks = [reports.stack(0, [reports.STEP]), feeder, worker, reports.stack(1, [reports.MAIN])]
    order = [members[0][0] for members in grouped(stacks, [Culprit(1, feeder.pid, None)])]
    assert order[:4] == [stacks[3], worker, stacks[0], feeder]


def test_no_output_passes_on_an_escape():
    text = "\x1b]0;title\x07\x9b2J\x7f\u202e\u2028\r"
    crash = replace(reports.crash(stderr=text + "x"), summary=text, advice=text, user=text)
    encoded = as_json(reports.report(incidents=[crash]))
    assert json.loads(encoded)["incidents"][0]["summary"] == text
    printed = [line.text for line in detail(crash)]
    for output in (*printed, encoded.decode(), incident_markdown(crash)):
        assert output.replace("\n", "").isprintable()


def test_a_jobs_text_is_not_markdown():
    crash = replace(reports.crash(stderr="```\n# title"), summary="[a](b) <img> @ada __init__ a_b")
    text = incident_markdown(crash)
    assert text.startswith(r"# CRITICAL: \[a\](b) \<img\> \@ada \_\_init\_\_ a_b")
    assert "````text\n```\n# title\n````" in text


def test_a_gpus_memory_is_split_into_its_parts():
    held = TorchMemory(0, 20 << 30, 30 << 30, 25 << 30, failures=2, gpu=0)
    job = reports.job("j", "train.py", [replace(reports.rank_state(0, 9), memory=(held,))])
    processes = (GpuProcess(job.ranks[0].pid, 32 << 30), GpuProcess(7, 8 << 30))
    gpu = Gpu(0, memory_used_bytes=40 << 30, memory_total_bytes=80 << 30, processes=processes)
    scene = Scene(reports.report([job], gpus=(gpu,)), History())
    _, title, bar, figures, _ = text_of(memory_rows(scene, job, 98, 12)).split("\n")
    assert [bar.count(mark) for mark in "█▒▓■·"] == [20, 10, 2, 8, 40]
    assert "cached 10.0G" in figures and "ran out 2 times" in title


def test_stacks_open_on_the_thread_that_matters():
    library = "/venv/lib/python3.12/site-packages/"
    waits = Frame("wait", "/usr/lib/python3.12/threading.py", 1)
    monitor = ThreadStack(8, frames=(waits, Frame("run", f"{library}tqdm/_monitor.py", 60)))
    uploader = ThreadStack(9, frames=(waits, Frame("send", f"{library}tracker/upload.py", 5)))
    main = ThreadStack(7, frames=(waits, Frame("step", "/job/train.py", 12)))
    view = StackView(Folds(), lambda *_: None, wall_time(), 80)
    text = text_of(view.rows([ProcessStack(None, 7, (monitor, uploader, main))], [7]))
    headings = [line for line in text.splitlines() if "pid 7" in line]
    assert [line.partition("  ")[0] for line in headings] == [
        "▾ > pid 7, thread 7",
        "▾ pid 7, thread 9",
        "▸ pid 7, thread 8",
    ]


def test_figures_are_whole_at_80_columns():
    job = reports.stall()[0]
    rows = [replace(each, op="reduce_scatter", seq=612345) for each in job.ranks]
    job = replace(job, step_seconds=0.305, pace=replace(job.pace, usual_step_seconds=0.105))
    scene = Scene(Report(status="ok", host="h", time=wall_time(), jobs=(job,)), History())
    assert "305 ms (was 105 ms)" in text_of(job_table(scene, [job], 78).rows())
    assert "after reduce_scatter #612345" in text_of(rank_table(scene, job, rows, (), 78).rows())

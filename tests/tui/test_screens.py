"""The pages and their keys, driven by Pilot over given reports."""

import stat

import pytest
from msgspec.structs import replace
from support import reports, ui
from support.ui import LARGE, SMALL, piloted, showing

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.stacks import Frame


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    ui.use_sample_sources(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "TEXTUAL_THEME", "COLORFGBG"):
        monkeypatch.delenv(name, raising=False)


@piloted
async def test_the_first_screen_says_what_where_and_what_to_do(tmp_path):
    report = replace(reports.hung(), sources=(reports.DENIED,))
    async with showing(report, tmp_path) as viewer:
        await viewer.sees(
            *("CRITICAL", "rank 0 called a different collective", "train.py:6 in save"),
            *("Look for a", "no permission to read the job", "with sudo"),
            *("52.0G", "7 ···", "✗ hung", "74 s ago", "42.0", "2 workloads passed", "q Quit"),
        )
        assert viewer.app.page.main.max_scroll_y == 0
        await viewer.pilot.resize_terminal(*LARGE)
        await viewer.sees("dist.barrier()", "Utilisation", "hung: train.py r0", "Earlier")


@piloted
async def test_what_is_unknown_is_neither_healthy_nor_zero(tmp_path):
    cards = (Gpu(0, processes=None), Gpu(1, error="lost"))
    report = reports.report(devices=2, gpus=cards, sources=[reports.DENIED])
    async with showing(report, tmp_path) as viewer:
        await viewer.sees("UNKNOWN", "not everything can be seen", "! lost", "?/?", without=["0%"])
        await viewer.sees("No job that you can see")


@piloted
async def test_the_overview_leads_to_what_is_under_the_cursor(tmp_path):
    async with showing(reports.hung(), tmp_path, LARGE) as viewer:
        await viewer.press("s")
        await viewer.sees("Stacks  8 threads")
        await viewer.press("j")
        await viewer.sees("Who waits for whom", "[✗ train.py]")
        await viewer.press("escape", "escape", "down", "down", "enter")
        await viewer.sees("1 of 6 listed", "gpu:1")
        await viewer.press("1")
        for text, lands_on in [
            ("● running", "[● finetune.py]"),
            ("engine-shutdown", "Convolutions over threads"),
            (" 5000002 ", "pid 5000002  6 listed"),
            ("sweep_1.py", "RESOLVED"),
        ]:
            await viewer.click(text)
            await viewer.click(text)
            await viewer.sees(lands_on)
            await viewer.click("Overview")


@piloted
async def test_a_job_shows_its_culprit_its_waits_and_where_its_ranks_part(tmp_path):
    report = reports.large()
    report = replace(report, jobs=(reports.healthy_job(), *report.jobs))
    async with showing(report, tmp_path) as viewer:
        await viewer.press("2")
        await viewer.sees("ranks 0-36, 38-63", "─waits for─▶", "> rank 37", "they part at #1502")
        culprit = viewer.cursor.replace("▌", "").split()
        assert " ".join(culprit).startswith("> 37 blocked after all_reduce #1501 1 8.4G data.py:4")
        await viewer.press("end")
        await viewer.until(lambda: " 63 waiting" in viewer.cursor.replace("  ", " "))
        await viewer.press("right")
        await viewer.sees("[● finetune.py]", "the job is moving", without=["they part"])
        await viewer.press("enter")
        await viewer.is_told("no open incident")
        await viewer.press("left", "enter")
        await viewer.sees("batch = self.queue.get()")
        await viewer.press("escape")
        await viewer.click("● finetune.py")
        await viewer.sees("the job is moving")


@piloted
async def test_incidents_are_filtered_searched_and_read_from_the_store(tmp_path):
    old = reports.crash("0ddba11a", ago=10**6, resolved_at=reports.NOW)
    stored = [old, *map(reports.past, range(40))]
    async with showing(reports.hung(), tmp_path, stored=stored) as viewer:
        await viewer.press("3")
        await viewer.sees("42 incidents")
        assert "CRITICAL" in viewer.cursor
        await viewer.press("f")
        await viewer.sees("[open]", "1 of 42")
        await viewer.click(" node ")
        await viewer.sees("[node]", "10 of 42")
        await viewer.press("f", "slash", *"segv q")
        await viewer.sees("No incident matches")
        await viewer.press("backspace", "enter", "enter")
        await viewer.sees("RESOLVED", "[faulted]", "fused::forward")
        await viewer.press("escape")
        await viewer.sees("1 of 42")
        await viewer.press("escape")
        await viewer.sees(" 42 incidents", without=["of 42"])


@piloted
async def test_the_stack_viewer_groups_folds_and_shows_source(tmp_path):
    async with showing(reports.hung(), tmp_path, (100, 60)) as viewer:
        await viewer.press("enter")
        await viewer.sees("> 6 │         dist.barrier()", "ranks 1-3, 3 threads", "py  barrier")
        assert "> rank 0, thread" in viewer.cursor
        assert "pthread_cond_wait" not in viewer.text
        await viewer.press("down", "enter")
        await viewer.sees("C   pthread_cond_wait  libc.so.6")
        await viewer.press("enter", "down", "down", "down", "space")
        await viewer.sees(without=["pthread_cond_wait", "dist.barrier()"])
        await viewer.press("home", "enter")
        await viewer.sees("▸ > rank 0", without=["py  save"])
        await viewer.press("u")
        await viewer.sees("Py_RunMain", "py  save", without=["library frames"])
        await viewer.press("e")
        await viewer.sees("▌Evidence", "flight recorder")


@piloted
async def test_the_evidence_leads_to_the_likely_cause(tmp_path):
    report = reports.report([], [reports.crash(likely_cause="0b7e55aa")])
    cause = reports.incident("0b7e55aa", "gpu_fault", "GPU 5 fell off the bus", scope="node")
    async with showing(report, tmp_path, LARGE, [cause]) as viewer:
        await viewer.press("enter", "e", "down", "enter")
        await viewer.sees("fell off the bus", "none were taken")
        await viewer.press("j")
        await viewer.is_told("no job that is still here")


@piloted
async def test_stacks_that_come_later_are_shown_from_their_top(tmp_path):
    stuck, hang = reports.mismatch()
    async with showing(reports.report([stuck], [replace(hang, stacks=())]), tmp_path) as viewer:
        await viewer.press("enter")
        await viewer.sees("none were taken")
        await viewer.gets(reports.report([stuck], [hang]))
        await viewer.sees("▌▾ > rank 0", "What ")
        resolved = replace(hang, stacks=(), resolved_at=reports.NOW)
        await viewer.gets(reports.report([], [resolved]))
        await viewer.sees("RESOLVED", "▌▾ > rank 0")


@piloted
async def test_a_crash_is_copied_saved_and_acknowledged(tmp_path):
    async with showing(reports.crashed(), tmp_path) as viewer:
        await viewer.press("enter", "c", "w")
        assert "> rank 1, thread 5000001 (python) [faulted]" in viewer.cursor
        await viewer.is_told("Saved")
        await viewer.press("w")
        await viewer.is_told("gpuwatch-c7a3d410-2.md")
        saved = tmp_path / "gpuwatch-c7a3d410.md"
        assert saved.read_text() == viewer.app.clipboard
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600
        for part in ("# CRITICAL: train.py", "fused::forward", "0x7f3a00000010", "loss 2.41"):
            assert part in viewer.app.clipboard
        await viewer.press("a")
        await viewer.sees("ACKNOWLEDGED", "[faulted]")
        assert viewer.app.feed.find("c7a3d410").acknowledged_at


@piloted
async def test_acknowledging_from_the_lists(tmp_path):
    stuck, hang = reports.mismatch()
    report = reports.report([stuck], [hang, reports.crash(ago=5)])
    async with showing(report, tmp_path) as viewer:
        await viewer.press("a")
        await viewer.is_told("alerts again if it changes")
        await viewer.press("3", "down", "a")
        await viewer.until(lambda: "acked" in viewer.cursor)


@piloted
async def test_a_failure_leads_to_its_stack(tmp_path):
    async with showing(reports.crashed(), tmp_path) as viewer:
        await viewer.press("4", "enter")
        await viewer.is_told("no failure")
        await viewer.press("down", "down", "n", "d", "d", "d", "b")
        await viewer.sees("3 in 20: 15%", "trials: 100", "device: cuda:0", "buggy form: on")
        await viewer.click("buggy form")
        await viewer.sees("buggy form: off")
        await viewer.press("enter")
        await viewer.sees("[faulted]")


@piloted
async def test_the_daemons_own_round_is_not_ours_to_stop(tmp_path):
    running = replace(reports.runs()[0], running=True)
    async with showing(reports.report(runs=(running,)), tmp_path) as viewer:
        await viewer.press("4", "x")
        await viewer.is_told("daemon's own round")


@piloted
async def test_processes_are_sorted_and_filtered(tmp_path):
    def pids():
        rows = [line.strip(" ▌>").split() for line in viewer.lines if " ada " in line]
        return [int(row[0]) - reports.FIRST_PID for row in rows]

    async with showing(reports.hung(), tmp_path) as viewer:
        await viewer.press("5")
        await viewer.until(lambda: pids() == [3, 2, 1, 0, 501, 500])
        await viewer.press("O")
        await viewer.until(lambda: pids() == [500, 501, 0, 1, 2, 3])
        await viewer.click("pid")
        await viewer.until(lambda: pids() == [0, 1, 2, 3, 500, 501])
        await viewer.press("o", "o")
        await viewer.sees("GPU▲")
        await viewer.press("slash", *"fine", "down")
        await viewer.until(lambda: pids() == [500, 501])
        await viewer.press("k")
        await viewer.is_told("is on node-17")
        await viewer.press("enter")
        await viewer.sees("[● finetune.py]")


@piloted
async def test_updates_keep_the_cursor_and_the_scroll_position(tmp_path):
    report = reports.large()
    async with showing(report, tmp_path, stored=map(reports.past, range(60))) as viewer:
        await viewer.press("3")
        await viewer.sees("62 incidents")
        await viewer.press("pagedown", "pagedown", "down")
        await viewer.settled()
        before = viewer.lines[4:-1]
        assert "sweep_37.py" in viewer.cursor
        news = reports.incident("new", "orphan", "a new one", severity="warning", ago=1)
        await viewer.gets(replace(report, incidents=(*report.incidents, news)))
        await viewer.sees("63 incidents")
        assert [line[:-1] for line in viewer.lines[4:-1]] == [line[:-1] for line in before]
        await viewer.press("enter", "escape")
        await viewer.sees("63 incidents", before[0][:-1], before[-1][:-1])
        await viewer.press("5", "end", "pageup", "end")
        chosen = viewer.app.page.main.selected
        await viewer.gets(replace(report, gpus=report.gpus[:1]))
        await viewer.until(lambda: str(chosen) in viewer.cursor)


@piloted
async def test_a_new_critical_alert_shows_a_toast_and_rings_once(tmp_path, monkeypatch):
    rings = []
    async with showing(reports.crashed(), tmp_path, notifications=True) as viewer:
        monkeypatch.setattr(viewer.app, "bell", lambda: rings.append(True))
        await viewer.press("4")
        for severity in ("warning", "warning"):
            stuck, hang = reports.stall(severity=severity)
            await viewer.gets(reports.report([stuck], [reports.crash(), hang]))
        assert not rings and not viewer.toasts
        for _ in range(2):
            await viewer.gets(reports.report([stuck], [replace(hang, severity="critical")]))
        await viewer.sees("is stuck: rank 2")
        assert len(rings) == len(viewer.toasts) == 1


@piloted
async def test_data_is_marked_stale_until_a_new_report_comes(tmp_path):
    async with showing(reports.healthy(), tmp_path) as viewer:
        feed = viewer.app.feed
        feed.report = None
        await viewer.sees(
            "STALE", "the daemon is gone", "finetune.py", without=["Nothing is wrong"]
        )
        await viewer.gets(reports.hung())
        await viewer.sees("CRITICAL", without=["STALE"])
        feed.patience = 0  # it answers, but with the same report
        await viewer.press("2")
        await viewer.sees("STALE", "no new reading")


@piloted
async def test_help_the_palette_the_footer_and_the_themes(tmp_path):
    async with showing(reports.empty(), tmp_path) as viewer:
        await viewer.press("2", "enter", "s", "k", "3", "enter", "a", "5", "s", "k", "enter")
        await viewer.sees("No process is on a GPU")
        await viewer.press("question_mark")
        await viewer.sees("O  Reverse the order", "Everywhere")
        await viewer.click("esc Back")
        await viewer.sees("No process is on a GPU")
        await viewer.press("t")
        assert not viewer.app.current_theme.dark
        await viewer.press("ctrl+p", *"reverse")
        await viewer.sees("Key O", without=["Go to"])
        await viewer.press("enter")
        await viewer.sees("GPU mem▲")
        await viewer.press("q")
        assert viewer.app.return_code == 0


@pytest.mark.parametrize("size", [SMALL, (20, 6)])
@piloted
async def test_markup_and_escapes_stay_text_on_every_page(tmp_path, size):
    text = "[b]x[/nope]\x1b[2J\x9b\n\u202e宽"
    shown = r"[b]x[/nope]\x1b[2J\x9b\n\u202e宽"
    frame = Frame(text, f"/job/{text}", 1)
    stuck = replace(reports.mismatch()[0], name=text, command=text, user=text)
    crash = reports.crash(job=stuck.id, stderr=text, stacks=(reports.stack(1, [frame]),))
    crash = replace(crash, summary=text, advice=text)
    runs = (replace(reports.runs()[0], skipped=text),)
    async with showing(reports.empty(), tmp_path, size, notifications=True) as viewer:
        await viewer.gets(reports.report([stuck], [crash], devices=2, runs=runs))
        assert viewer.toasts == [shown]
        viewer.app.clear_notifications()
        for key in ("1", "enter", "c", "2", "3", "4", "5"):
            await viewer.press(key)
            if size == SMALL:
                await viewer.sees(shown)
            assert all(line.isprintable() for line in viewer.text.replace("\xa0", "").split("\n"))
        assert "\x1b" not in viewer.app.clipboard

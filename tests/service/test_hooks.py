"""Webhooks and commands, against a real server on loopback."""

import http.server
import json
import sys
import threading

import pytest
from support.processes import finding, wait_for

from gpuwatch import config
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.service import delivery
from gpuwatch.service.hooks import Hooks
from gpuwatch.service.outbox import Call, Outbox

HOSTILE = "$(touch pwned); `touch pwned` <!channel> \x1b[2J"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    posts, statuses = [], []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}/s3cret", posts, statuses
        listening.shutdown()


@pytest.fixture
def announce():
    hooks = Hooks(config.HooksConfig(), "node1")

    def announce(*findings, **settings):
        hooks.configure(config.HooksConfig(**settings))
        tracker = IncidentTracker(None, config.Config(), hooks.announce)
        for each in findings:
            tracker.record(each, 0)
        hooks.finish(60)
        return [source.state for source in hooks.sources()]

    yield announce
    hooks.configure(config.HooksConfig())  # or a hook that fails would be called for ever


def test_the_daemon_tells_both_hooks_of_each_change(server, box, driver):
    url, posts, _ = server
    box.config.write_text(f'[hooks]\nwebhook = "{url}"\ncommand = "sh -c \'cat >> told\'"')
    daemon = box.daemon("--no-stress", env={"no_proxy": "127.0.0.1"})
    driver.set(count=1)
    incident = daemon.alarm()
    driver.set(count=2)
    wait_for(lambda: len(posts) == 2 and (box.marked("told") or "").count("\n") == 2, "both")
    assert [post["text"].split()[0] for post in posts] == ["CRITICAL", "RESOLVED"]
    assert incident["summary"] in posts[0]["text"]
    told = [json.loads(line) for line in box.marked("told").splitlines()]
    assert [(i["id"], bool(i["resolved_at"])) for i in told] == [
        (incident["id"], False),
        (incident["id"], True),
    ]


def test_job_text_stays_text(announce, server, tmp_path, monkeypatch):
    url, posts, _ = server
    monkeypatch.chdir(tmp_path)
    assert announce(finding(summary=HOSTILE), webhook=url, command=("tee", "got")) == ["ok", "ok"]
    assert json.loads((tmp_path / "got").read_text())["summary"] == HOSTILE
    assert "&lt;!channel&gt;" in posts[0]["text"] and "\x1b" not in posts[0]["text"]
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize("status", [503, 404, 302])
def test_a_call_is_made_until_it_goes_through(announce, server, caplog, monkeypatch, status):
    monkeypatch.setattr(delivery, "_FIRST_BACKOFF", 0.01)
    url, posts, statuses = server
    statuses += [status] * 5
    assert announce(finding(), webhook=url, retries=1) == ["failed"]
    wait_for(lambda: len(posts) == 6, "the call that works")
    assert f"HTTP status {status}" in caplog.text and "s3cret" not in caplog.text


def test_a_call_that_is_always_refused_holds_up_no_other_incident(announce, tmp_path):
    script = f"grep -v poison >> {tmp_path}/told"
    findings = finding(key="a", summary="poison"), finding(key="b", summary="fine")
    announce(*findings, command=("sh", "-c", script), retries=0)
    wait_for(lambda: "fine" in (tmp_path / "told").read_text(), "the second call")


def test_a_full_queue_keeps_each_incidents_last_state(monkeypatch):
    monkeypatch.setattr(delivery, "MAX_WAITING", 3)
    queue = delivery.Delivery("command", Outbox(None, "command"))
    for incident, state in ("a1", "b1", "b2", "b3", "c1"):
        queue.add(Call(incident, state, b""))
    assert [call.incident + call.state for call in queue.waiting] == ["a1", "b3", "c1"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [((sys.executable, "-c", "while 1: pass"), "did not finish"), (("/none",), "can't run /none")],
)
def test_a_command_that_fails_is_reported(announce, caplog, command, reason):
    assert announce(finding(), command=command, timeout=0.3, retries=0) == ["failed"]
    assert reason in caplog.text


def test_minor_incidents_are_not_told(announce, server):
    url, posts, _ = server
    levels = "info", "warning", "critical"
    announce(*(finding(key=s, severity=s) for s in levels), webhook=url, severity="critical")
    assert [post["incident"]["severity"] for post in posts] == ["critical"]

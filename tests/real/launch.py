"""One launch of one program under gpuwatch. It runs in namespaces of its own, as their only job.

    python -m real.launch FOLDER SEED|PROGRAM

A seed strikes its program. A program's name is a healthy run, under every watcher at once.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from support.driver import GIB, Driver, build_driver
from support.processes import GPUWATCH, Sandbox, wait_for

from gpuwatch.analyze.report import analyze
from gpuwatch.config import Config
from gpuwatch.incidents.store import Store
from real.catalogue import FAULTS, HERE, PROGRAMS, STALL_AFTER, plan_of
from real.scoring import Truth, is_alarm, score, score_log

STRIKE, RELEASE = signal.SIGRTMIN + 5, signal.SIGRTMIN + 6
PATIENCE = 7 * STALL_AFTER + 4  # seconds. Even a wait that could be work is a warning by then.
START = 600  # seconds, on a machine that is starting several programs
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "JAX_PLATFORMS": "cpu",
    "P": str(HERE / "programs"),
    "PYTHONPATH": f"{HERE / 'startup'}:{HERE / 'programs'}",
}
TITLES = {"engine": "VLLM::EngineCore", "worker": "VLLM::Worker", "loader": "pt_data_worker"}


class Launch:
    def __init__(self, folder, name, watchers, **settings):
        self.program, self.box, self.folder = PROGRAMS[name], Sandbox(folder), Path(folder)
        box, python = self.box, Path(os.environ["REAL_DIR"], self.program.environment, "bin")
        (self.folder / "steps").mkdir()
        box.env = {k: v for k, v in box.env.items() if not k.lower().endswith("_proxy")}
        box.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._driver = self.program.on_gpu and Driver(box, build_driver(self.folder / "driver"))
        self._stores = [Store(self.folder / watcher) for watcher in watchers]
        self._counted = 0, 0.0  # steps, and when they were last seen to rise
        own = SETTINGS | settings | {"BED": str(folder), "PATH": f"{python}:{box.env['PATH']}"}
        command = ["sh", "-c", f"exec {self.program.command}"]
        self.watchers = []
        with open(self.folder / "job.log", "w") as log:
            if "daemon" in watchers:
                self.watchers += [self._watch("daemon", ["--no-stress"], {}, log=None)]
            if "run" in watchers:
                words = subprocess.check_output(
                    ["sh", "-c", f"printf '%s\\0' {self.program.command}"], env=SETTINGS, text=True
                )
                self.root = self._watch("run", ["--", *words.split("\0")[:-1]], own, log)
                self.watchers += [self.root]
            else:
                self.root = box.start(command, own, stdout=log, stderr=log)
        client = self.program.client
        self.client = client and box.start(["sh", "-c", f"exec {client}"], own)

    def _watch(self, name, arguments, env, log):
        recorder = [sys.executable, HERE / "recording.py"] * ("RECORD" in os.environ)
        command = [*recorder, GPUWATCH, name, f"--stall-after={STALL_AFTER}", *arguments]
        env = env | {"GPUWATCH_STATE_DIR": str(self.folder / name)}
        with open(self.folder / "daemon.log", "a") as own:
            return self.box.start(command, env, stdout=log or own, stderr=log or own)

    def steps(self):
        """Of the slowest process. The stand-in GPU is busy for as long as they rise."""
        files = list((self.folder / "steps").iterdir())
        enough = len(files) >= (1 if self.client else self.program.ranks)
        steps, now = min(file.stat().st_size for file in files) if enough else 0, time.monotonic()
        self._counted = (steps, now) if steps > self._counted[0] else self._counted
        if self._driver and steps:
            busy = now - self._counted[1] < 0.5
            alive = {int(file.name): GIB for file in files if psutil.pid_exists(int(file.name))}
            self._driver.set(
                0, processes=alive, utilization=60 * busy, memory_utilization=30 * busy
            )
        return steps

    def runs_on(self, seconds):
        """Whether it makes a few more steps in that time."""
        before, deadline = self.steps(), time.monotonic() + seconds
        while time.monotonic() < deadline and self.root.poll() is None:
            if self.steps() > before + 4:
                return True
            time.sleep(0.1)
        return False

    def pass_time(self, seconds):
        deadline = time.monotonic() + seconds
        wait_for(lambda: self.steps() < 0 or time.monotonic() > deadline, timeout=seconds + 60)

    def incidents(self):
        return [incident for store in self._stores for incident in store.recent(100)]

    def victim(self, strike):
        """Its pid, and that of the process that answers for it."""
        ranks = sorted(int(file.name) for file in (self.folder / "steps").iterdir())
        if strike.victim == "rank":
            return (ranks[int(strike.which * len(ranks))],) * 2
        title = TITLES.get(strike.victim, TITLES["engine"])
        found = [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith(title[:15])]
        if strike.victim == "loader":  # a rank's first is for training, and its others for tests
            found = list({each.ppid(): each for each in reversed(found)}.values())[::-1]
        chosen = found[int(strike.which * len(found))]
        if strike.victim == "front end":
            return (chosen.ppid(),) * 2
        return chosen.pid, chosen.ppid() if strike.victim == "loader" else chosen.pid

    def strike(self, strike):
        fault, (pid, owner) = FAULTS[strike.fault], self.victim(strike)
        known = {incident.id for incident in self.incidents() if incident.resolved_at}
        (struck := self.folder / "struck").unlink(missing_ok=True)
        if fault.function:
            (self.folder / "order").write_text(f"{fault.function} {self.program.place}")
            os.kill(pid, STRIKE)
            wait_for(struck.exists, "the process to take the signal", 30)
        else:
            os.kill(pid, signal.SIGKILL if fault.fatal else signal.SIGSTOP)
        began, steps = time.monotonic(), self.steps()

        def alarm():
            fresh = (i for i in self.incidents() if i.id not in known)
            alarms = (incident for incident in fresh if is_alarm(incident, strike.fault))
            return min(alarms, key=lambda incident: incident.opened_at, default=None)

        def has_gone_on():
            return strike.fault != "slow" and self.steps() > steps + 30

        def is_decided():
            ended = self.root in self.watchers and self.root.poll() is not None
            limit = PATIENCE * (2 if strike.fault == "slow" else 1)  # it takes a profile too
            return has_gone_on() or alarm() or ended or time.monotonic() > began + limit

        wait_for(is_decided, timeout=3 * PATIENCE, pause=0.1)
        took, harmless = time.monotonic() - began, has_gone_on()
        self.pass_time(1.5)  # for its stacks, and a better account
        truth, found = Truth(strike.fault, pid, owner, harmless), alarm()
        return {
            "victim": strike.victim,
            "truth": truth._asdict(),
            "score": score(found, truth)._asdict(),
            "seconds": round(took, 1) if found else None,
            "span": [began, time.monotonic()],
            "said": found and f"{found.summary}. {found.advice}",
        }

    def release(self, truth):
        (self.folder / "order").unlink(missing_ok=True)
        if truth["fault"] == "spin":
            with open(self.folder / "word", "r+b") as word:
                os.pwrite(word.fileno(), os.pread(word.fileno(), 4, 4), 0)
        elif truth["fault"] != "slow":
            with contextlib.suppress(ProcessLookupError):
                os.kill(truth["pid"], signal.SIGCONT if truth["fault"] == "stop" else RELEASE)

    def is_calm(self):
        self.steps()
        return all(i.resolved_at or not is_alarm(i) for i in self.incidents())

    def close(self):
        for watcher in self.watchers:
            watcher.terminate()
        for watcher in self.watchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                watcher.wait(10)
        self.box.close()
        for log in ("daemon.log", "job.log"):
            failed = re.search("a tick failed|can't diagnose", self.box.marked(log) or "")
            assert not failed, f"gpuwatch itself failed, as {log} shows"


def struck(folder, seed):
    plan, results = plan_of(seed), []
    with contextlib.closing(Launch(folder, plan.program, [plan.watcher])) as launch:
        assert launch.runs_on(START), "the program did not start"
        false_alarms = [incident.summary for incident in launch.incidents() if is_alarm(incident)]
        for strike in plan.strikes:
            wait_for(launch.is_calm, "the last alarm to end", 30)
            launch.pass_time(strike.delay)
            results.append(launch.strike(strike))
            if strike is plan.strikes[-1]:
                break
            launch.release(results[-1]["truth"])
            if not launch.runs_on(20):
                break  # the program did not survive being released
        log = shutil.copy(launch.folder / "job.log", f"{folder}/at-the-end.log")
    truth = results[-1]["truth"]
    if FAULTS[truth["fault"]].fatal and not truth["harmless"]:
        results[-1]["log"] = score_log(analyze([log], Config()), truth["fault"])
    return {"false_alarms": false_alarms, "strikes": results}


def healthy(folder, name):
    settings = {"STEPS": "80", "LONG": str(PATIENCE)}
    with contextlib.closing(Launch(folder, name, PROGRAMS[name].watchers, **settings)) as launch:
        last = launch.client or launch.root
        wait_for(lambda: launch.steps() < 0 or last.poll() is not None, "its end", START, 0.1)
        if launch.client:
            launch.root.terminate()
        status, steps = launch.root.wait(120), launch.steps()
        assert status == 0 and steps >= 16, f"it ended with status {status} after {steps} steps"
        launch.pass_time(2 * STALL_AFTER)
        alarms = [incident.summary for incident in launch.incidents() if is_alarm(incident)]
    return {"false_alarms": alarms, "strikes": []}


if __name__ == "__main__":
    _, folder, what = sys.argv
    result = struck(folder, int(what)) if what.isdecimal() else healthy(folder, what)
    Path(folder, "result.json").write_text(json.dumps(result))

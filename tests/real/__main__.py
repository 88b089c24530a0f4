"""Runs healthy programs and seeded faults, and prints how gpuwatch did."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from real import recording
from real.catalogue import FAULTS, PROGRAMS, plan_of
from real.scoring import Score, is_known_miss

ISOLATE = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The shell stays as pid 1, to reap orphans.
SET_UP = 'ip link set lo up; hostname localhost; mount -t tmpfs none /dev/shm; "$@"; exit'


def launch(what, options):
    """Its result, or None if the program or the test bed failed."""
    folder = Path(tempfile.mkdtemp(prefix="bed"))
    command = [*ISOLATE, "bash", "-c", SET_UP, "-", sys.executable, "-m", "real.launch"]
    env = os.environ | ({"RECORD": str(folder / "ticks")} if options.record else {})
    done = subprocess.run([*command, folder, str(what)], env=env, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        print(f"{what}: could not be run: {reason}. See {folder}", file=sys.stderr)
        return None
    result = json.loads((folder / "result.json").read_text())
    result["program"] = plan_of(what).program if isinstance(what, int) else what
    if options.record:
        name = f"{result['program']}-{what if isinstance(what, int) else 'healthy'}"
        recording.keep(folder, result, options.record / f"{name}.json.xz")
    if options.verbose:
        print(what, json.dumps(result, indent=1), file=sys.stderr)
    shutil.rmtree(folder)
    return result


def seeds_for(options):
    if options.seeds is not None:
        return options.seeds
    wanted = (s for s in itertools.count(options.first) if plan_of(s).program in options.programs)
    seeds, faults = [], 0
    while faults < options.faults:
        seeds.append(next(wanted))
        faults += len(plan_of(seeds[-1]).strikes)
    return seeds


def print_table(strikes):
    def cell(own):
        return f"{sum(not s['score'].miss for s in own)}/{len(own)}" if own else "-"

    rows = [["", *PROGRAMS, "all", "median s"]]
    for fault in (*FAULTS, "all"):
        own = [s for s in strikes if fault in (s["truth"]["fault"], "all")]
        times = [s["seconds"] for s in own if s["seconds"] is not None]
        cells = [cell([s for s in own if s["program"] == program]) for program in PROGRAMS]
        rows.append([fault, *cells, cell(own), f"{statistics.median(times):.1f}" if times else "-"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))
    parts = {"process": "right process", "line": "and line", "cause": "cause"}
    for part, words in (parts | {"wrong": "wrong culprit", "silent": "no alarm"}).items():
        number = sum(getattr(strike["score"], part) for strike in strikes)
        print(f"{words}: {number} of {len(strikes)} ({number / len(strikes):.0%})")
    for words, number in Counter(s["log"] for s in strikes if "log" in s).most_common():
        print(f"from the log of a fatal fault, {words}: {number}")


def report(results):
    """Returns how many things went wrong that are not known to."""
    strikes, failures = [], []
    for what, result in results.items():
        for number, strike in enumerate(result["strikes"], 1):
            strike |= {"score": Score(**strike["score"]), "program": result["program"]}
            strikes.append(strike)
            if miss := strike["score"].miss:
                plan = plan_of(what)
                fault = f"{strike['victim']}, {strike['truth']['fault']}"
                kind = f"{plan.program}, {plan.watcher}, {fault}"
                failures.append((kind, f"seed {what}, strike {number}: {miss}"))
        where = f"seed {what}" if isinstance(what, int) else "healthy run"
        failures += [
            (f"{result['program']}, false alarm", f"{where}: {summary}")
            for summary in result["false_alarms"]
        ]
    if strikes:
        print_table(strikes)
    quiet = [not result["false_alarms"] for what, result in results.items() if what in PROGRAMS]
    print(f"healthy runs that stayed quiet: {sum(quiet)} of {len(quiet)}")
    for kind, text in sorted(failures):
        print(f"{'expected' if is_known_miss(kind) else 'FAILED'}  {kind}: {text}")
    return sum(not is_known_miss(kind) for kind, _ in failures)


def main():
    parser = argparse.ArgumentParser("python -m real", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many, at least")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="*", help="only these")
    parser.add_argument("--programs", nargs="*", default=list(PROGRAMS), choices=PROGRAMS)
    parser.add_argument("--healthy", nargs="*", choices=PROGRAMS, help="default: each program")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() + 1, help="launches at a time")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="keep the evidence there")
    parser.add_argument("--verbose", action="store_true", help="print each verdict")
    options = parser.parse_args()
    if subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        print("skipped: each program needs namespaces of its own, and making those takes root")
        return 0
    healthy = options.programs if options.healthy is None else options.healthy
    launches = [*healthy, *seeds_for(options)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(
            zip(launches, pool.map(launch, launches, itertools.repeat(options)), strict=True)
        )
    ran = {what: result for what, result in results.items() if result is not None}
    if broken := [what for what in results if what not in ran]:
        print(f"FAILED  could not be run: {', '.join(map(str, broken))}")
    return int(report(ran) + len(broken) > 0)


if __name__ == "__main__":
    sys.exit(main())

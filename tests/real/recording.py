"""Records the evidence that the diagnosis is given, tick by tick, and replays it with no job.

    RECORD=FILE python recording.py GPUWATCH ARGUMENTS...

A recording is JSON. Each distinct object is in a table once, as [type, contents], and is referred
to as [index]. Fields are kept by name, so that a recording outlives changes to the model.
"""

import enum
import functools
import importlib
import json
import lzma
import os
import re
import sys
from pathlib import Path

import msgspec

from gpuwatch.diagnosis.jobs import JobDiagnosis
from gpuwatch.model.hangs import HangSettings

_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


class _Table:
    def __init__(self, file):
        self._file, self._indexes = file, {}
        self._seen = {}  # by identity, as most of a tick's objects were in the last one too

    def refer(self, value):
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._seen:
            row = json.dumps(self._row(value), separators=(",", ":"))
            if row not in self._indexes:
                self._indexes[row] = len(self._indexes)
                print(row, file=self._file)
            self._seen[id(value)] = value, [self._indexes[row]]
        return self._seen[id(value)][1]

    def _row(self, value):
        kind = type(value)
        name = f"{kind.__module__}:{kind.__name__}"
        if isinstance(value, enum.Enum):
            return name, value.name
        if isinstance(value, dict):
            return "dict", [[self.refer(key), self.refer(each)] for key, each in value.items()]
        if kind in _CONTAINERS.values():
            return kind.__name__, list(map(self.refer, value))
        if isinstance(value, msgspec.Struct):
            names, defaults = kind.__struct_fields__, kind.__struct_defaults__
            usual = dict(zip(reversed(names), reversed(defaults), strict=False))
        else:
            names, usual = kind._fields, kind._field_defaults
        # Stragglers are judged from a profile too, which is no part of this evidence.
        fields = {each: getattr(value, each) for each in names if each != "arrivals"}
        return name, {
            k: self.refer(v) for k, v in fields.items() if k not in usual or usual[k] != v
        }


def _record_into(file):
    table, begin, diagnose = _Table(file), JobDiagnosis.begin, JobDiagnosis.diagnose
    tick = {}

    def write():
        if tick:
            (now, _), jobs = next(iter(tick.values())), [job for _, job in tick.values()]
            print(json.dumps({"now": now, "jobs": list(map(table.refer, jobs))}), file=file)
            file.flush()
        tick.clear()

    def begin_recorded(self, jobs):
        write()
        return begin(self, jobs)

    def diagnose_recorded(self, job, now):
        tick[job.id] = now, job  # a stuck job is looked into, and then given again
        return diagnose(self, job, now)

    JobDiagnosis.begin, JobDiagnosis.diagnose = begin_recorded, diagnose_recorded
    return write


def keep(folder, result, path):
    """Packs what a launch in `folder` recorded, without this machine's paths."""
    text = json.dumps({"strikes": result["strikes"], "alarms": result["false_alarms"]}) + "\n"
    text += max(folder.glob("ticks*"), key=lambda file: file.name).read_text()
    places = {
        os.environ["REAL_DIR"]: "/opt",
        str(Path(__file__).parent): "/job",
        str(Path(__file__).parents[2]): "/src",
        str(folder): "/scratch",
        sys.base_prefix: "/usr",
        str(Path.home()): "/home/me",
    }
    text = re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(text.encode(), preset=9))


@functools.cache
def _lines_of(path):
    return list(map(json.loads, lzma.decompress(path.read_bytes()).split(b"\n")[:-1]))


def load(path, change=lambda kind, fields: fields):
    """What was done to the program, and each tick as its time and its jobs.

    `change` may alter the fields of each object of the model, given its type's name.
    """
    head, *lines = _lines_of(path)
    table, ticks = [], []

    def get(value):
        return table[value[0]] if type(value) is list else value

    for line in lines:
        if type(line) is dict:
            ticks.append((line["now"], list(map(get, line["jobs"]))))
        elif (name := line[0]) == "dict":
            table.append({get(key): get(value) for key, value in line[1]})
        elif name in _CONTAINERS:
            table.append(_CONTAINERS[name](map(get, line[1])))
        else:
            module, _, name = name.partition(":")
            kind = getattr(sys.modules.get(module) or importlib.import_module(module), name)
            if type(line[1]) is str:
                table.append(kind[line[1]])
            else:
                known = getattr(kind, "__struct_fields__", None) or kind._fields
                fields = {k: get(v) for k, v in line[1].items() if k in known}
                table.append(kind(**change(name, fields)))
    return head, ticks


def replay(ticks, stall_after):
    """Each finding, with the time of its tick."""
    diagnosis, found = JobDiagnosis(HangSettings(stall_after)), []
    for now, jobs in ticks:
        for job in diagnosis.begin(jobs):
            findings = diagnosis.diagnose(diagnosis.with_habits(job, now), now)
            found += [(now, finding) for finding in findings]
    return found


if __name__ == "__main__":
    from gpuwatch.cli.main import main
    from gpuwatch.engine.loop import Engine

    del sys.argv[0]
    with open(f"{os.environ['RECORD']}.{sys.argv[1]}", "w") as output:
        write_last, close = _record_into(output), Engine.close

        def close_recorded(*arguments, **options):
            write_last()  # here, as `main` never returns
            close(*arguments, **options)

        Engine.close = close_recorded
        main()

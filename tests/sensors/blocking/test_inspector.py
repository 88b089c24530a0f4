"""A look at what blocks a rank comes a little after the sample that it is added to."""

import sys

from msgspec.structs import replace
from support.processes import PROGRAMS, wait_for
from support.states import job

from gpuwatch.model.jobs import Activity, RankState
from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.blocking.inspector import Inspector
from gpuwatch.sensors.target import Target, as_stack


def test_a_wait_at_a_later_line_is_not_put_down_to_the_sampled_one(box):
    pid = box.start([sys.executable, PROGRAMS / "blocked.py", "listening"]).pid

    def kinds_at(frames=None):
        threads = [as_stack(each) for each in Target(pid, torch=False).python_threads()[:1]]
        threads = [replace(each, frames=frames or each.frames) for each in threads]
        rank = RankState(0, pid, "host", threads=tuple(threads), activity=(Activity(0.0),))
        return [
            link.kind for link in Inspector().annotate(job([rank]), [pid], str).ranks[0].obstacles
        ]

    wait_for(lambda: kinds_at() == ["socket"], "its wait")
    assert kinds_at((Frame("download", str(PROGRAMS / "blocked.py"), 1),)) == []

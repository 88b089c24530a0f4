"""When a snapshot has watched its ranks for long enough."""

from msgspec.structs import replace
from support.snapshots import rank_state, snapshot_of

from gpuwatch.engine.snapshots import has_gaps
from gpuwatch.model.jobs import Activity


def test_a_slow_tick_leaves_too_few_samples_to_judge_by():
    def with_samples(*ages):
        rank = rank_state(0, (0,), 100.0, reached=5, quiet=60, waiting=False)
        rank = replace(rank, activity=tuple(Activity(100.0 - age) for age in ages))
        return snapshot_of("node", [rank], 1, 100.0)

    assert has_gaps(with_samples(14, 13, 12, 0))
    assert not has_gaps(with_samples(*range(14, -1, -1)))
    assert not has_gaps(with_samples(1, 0)) and not has_gaps(with_samples())  # it has just moved

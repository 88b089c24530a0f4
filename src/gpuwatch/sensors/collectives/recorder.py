"""PyTorch's Flight Recorder as a source of collectives."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from gpuwatch.model.jobs import RankState
from gpuwatch.model.report import Source
from gpuwatch.model.text import by_pid
from gpuwatch.sensors.collectives.source import CollectiveSource, Sample
from gpuwatch.system.memory import UnreadableError

_GROUPS_AGE = 5.0  # seconds for which a moving rank's groups are used without being read again


class RecorderSource(CollectiveSource):
    def read(self, sample: Sample) -> None:
        target, recorders, known = self.target, self.target.recorders, sample.before.groups
        recorders.read(sample.budget)
        histories, others = recorders.readable, sample.state.collectives
        if sample.wants_stacks or len(sample.before.activity) > 1:
            for history in histories:
                with contextlib.suppress(UnreadableError):
                    history.complete()
        sample.state = replace(sample.state, collectives=others + recorders.collectives)
        used = {name for history in histories for name in history.groups}
        familiar = (
            len(sample.before.activity) < 2
            and not sample.wants_stacks
            and known.keys() >= used > set()
        )
        groups = {g.name: g.ranks for g in target.groups(max_age=_GROUPS_AGE if familiar else 0)}
        if target.groups_read_at >= sample.at and (ended := known.keys() - groups.keys()):
            for history, group in itertools.product(histories, ended):
                history.abandon(group)
            sample.state = replace(sample.state, collectives=others + recorders.collectives)
        rates = [history.rate for history in histories if history.rate is not None]
        transfers, recorder = [history.transfers for history in histories], recorders.state
        # Arrival times are taken from NCCL if the job uses it, as gloo then carries only the job's
        # bookkeeping.
        logs = [history.arrivals for history in histories if history.arrivals.runs]
        busiest = max(logs, key=lambda log: (log.on_gpu, log.runs[-1].times[-1]), default=None)
        timed = (history.reader.gpu_seconds for history in histories)
        sample.state = replace(
            sample.state,
            arrivals=busiest.runs if busiest else (),
            gpu_seconds=next((seconds for seconds in timed if seconds is not None), None),
            recorder=("on" if groups else "off") if recorder == "unused" else recorder,
            groups=known | groups,
            completed_at={k: v for history in histories for k, v in history.completed_at.items()},
            rate=sum(rates) if rates else None,
            transfers=None if None in transfers else dict(ChainMap(*filter(None, transfers))),
            sees_completions=all(history.reader.retires for history in histories),
        )

    @classmethod
    def health(cls, readers: Sequence[tuple[Self, RankState]]) -> Source | None:
        if broken := [reader.target for reader, state in readers if state.recorder == "unreadable"]:
            reason = next(
                iter(broken[0].recorders.problems.values()), "it changed while being read"
            )
            detail = f"recorder unreadable in {by_pid(target.pid for target in broken)}: {reason}"
            remedy = (
                "Hangs are judged from stacks. The official torch 2.8 to 2.16 wheels can be read."
            )
            return Source("recorder", "failed", detail, remedy)
        if off := [state.pid for _, state in readers if state.recorder == "off" and state.groups]:
            detail = f"the recorder is off in {by_pid(off)}, so hangs are judged from stacks"
            remedy = "Set TORCH_FR_BUFFER_SIZE=2000, or start the job with `gpuwatch run -- CMD`."
            return Source("recorder", "absent", detail, remedy)
        inferred = {
            f"the recorder's layout in {recorders.build} was inferred from {source}"
            for recorders in (reader.target.recorders for reader, _ in readers)
            if recorders.choice and (source := recorders.choice.inferred_from)
        }
        return Source("recorder", "ok", "; ".join(sorted(inferred)) or None)

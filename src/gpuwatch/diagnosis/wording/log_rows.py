"""A job's ranks side by side, as far as its logs mention them."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.timeouts import expired_calls
from gpuwatch.model.deaths import DeathVerdict
from gpuwatch.model.incidents import RankRow
from gpuwatch.model.stacks import user_frame
from gpuwatch.model.text import exit_text

_MAX_ROWS = 1 << 15
_STATES = {"timeout": "timed out", "startup": "timed out", "peer": "lost a peer"}


def log_rows(aftermath: Aftermath, verdict: DeathVerdict) -> tuple[RankRow, ...]:
    rows = {rank: RankRow(rank, None, None, "silent") for rank in aftermath.covered}
    for sign in aftermath.exits:
        if sign.rank is not None:
            rows[sign.rank] = RankRow(sign.rank, sign.pid, sign.host, exit_text(sign.code))

    def restate(row: RankRow, *, keep_frame: bool = True) -> None:
        known = rows.get(row.rank or 0, row)
        frame = row.frame or (known.frame if keep_frame else None)
        pid, host = known.pid or row.pid, known.host or row.host
        rows[row.rank or 0] = replace(row, pid=pid, host=host, frame=frame)

    frames = {fate.failure: fate.frame for fate in verdict.culprits}
    for f in (*reversed(aftermath.failures), *frames):
        if f.rank is not None and f.role != "relay":
            ending = "crashed" if f.code is None else exit_text(f.code)
            own = f"raised {f.error.rpartition('.')[2]}".strip() if f.raised else ending
            state, frame = _STATES.get(f.role, own), frames.get(f) or f.site
            restate(RankRow(f.rank, f.pid, f.host, state, frame=frame), keep_frame=False)
    if verdict.hang is not None:
        for row in _waiting(aftermath, sorted(n for n in verdict.hang.blamed if n is not None)):
            restate(row)
    listed = tuple(rows[rank] for rank in sorted(rows)[:_MAX_ROWS])
    return listed if len(listed) > 1 or verdict.hang else ()


def _waiting(aftermath: Aftermath, absent: Sequence[int]) -> list[RankRow]:
    """Rows for the ranks in a timeout. Where a rank has several, the last is the most telling."""
    rows = [RankRow(rank, None, None, "silent") for rank in absent]
    for sign in aftermath.watchdogs:
        if sign.rank is not None and sign.form == "counters":
            done = sign.enqueued == sign.completed
            state = "not waiting" if done else "waiting"
            rows.append(
                RankRow(sign.rank, None, None, state, "collective", sign.enqueued, done=done)
            )
    for work in reversed(expired_calls(aftermath)):
        if work.rank is not None:
            size = f"{work.sizes[0]} elements" if work.sizes else None
            awaited = () if work.rank in absent else tuple(absent)
            call = work.op, work.seq, work.group, size, user_frame(work.frames)
            rows.append(RankRow(work.rank, work.pid, work.host, "timed out", *call, awaited))
    return rows

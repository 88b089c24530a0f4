"""Works out which rank each sign is about. Few messages say so themselves."""

from collections import defaultdict

from gpuwatch.formats.logs.base import OpenLog
from gpuwatch.model.logs import Exit, GpuError, Sign, Speaker, Watchdog


def attribute(log: OpenLog, named_for: int | None = None) -> None:
    """Fills in the rank, pid and host of each of the log's signs, where they can be worked out.

    `named_for` is the rank that the file's name suggests.
    """
    heard = set[int]().union(*log.ranks_of.values())
    exits = log.of(Exit)
    launched = any(sign.form in ("torchrun", "spawn") for sign in exits) or log.launched > 0
    if named_for is not None and len(heard) < 2 and not launched:
        log.owner = min(heard, default=named_for)
    # An srun task is a rank, unless it is a launcher of several.
    tasks_are_ranks = not launched and all(
        ranks == {stream.task} for stream, ranks in log.ranks_of.items() if stream.task is not None
    )
    first_ranks = _first_ranks(log, exits, heard)
    for sign in log.signs:
        speaker = sign.speaker
        sign.host = sign.host or speaker.host
        if isinstance(sign, Exit) and sign.form not in ("shell", "wrapper"):
            if sign.rank is None and sign.task is not None:
                labelled = not heard or any(stream.task is not None for stream in log.ranks_of)
                plausible = labelled or max(heard) <= max(e.task or 0 for e in exits) + 1
                sign.rank = sign.task if tasks_are_ranks and plausible else None
            elif sign.rank is None:
                sign.rank = _global(sign.local_rank, speaker, first_ranks)
        elif not isinstance(sign, GpuError) and sign.form != "kernel":
            alone = not launched and not heard
            sign.pid = sign.pid or speaker.pid or (speaker.service if alone else None)
            candidates = (
                speaker.rank,
                sign.group_rank if isinstance(sign, Watchdog) and sign.default_group else None,
                _only(log.ranks_of.get(speaker.stream))
                if _is_one_process(speaker, tasks_are_ranks)
                else None,
                sign.rank,
                speaker.mpi_rank if not launched else None,
                _global(speaker.local_rank, speaker, first_ranks),
                log.owner,
                speaker.task if tasks_are_ranks else None,
                _group_rank(sign, heard),
            )
            sign.rank = next((rank for rank in candidates if rank is not None), None)


def _only(ranks: set[int] | None) -> int | None:
    return min(ranks) if ranks and len(ranks) == 1 else None


def _is_one_process(speaker: Speaker, tasks_are_ranks: bool) -> bool:
    if speaker.task is not None and tasks_are_ranks:
        return True
    return speaker.local_rank is not None or speaker.pid is not None


def _node(speaker: Speaker) -> Speaker:
    return Speaker(
        mpi_rank=speaker.mpi_rank, task=speaker.task, host=speaker.host, label=speaker.label
    )


def _first_ranks(
    log: OpenLog, exits: list[Exit], heard: set[int]
) -> dict[Speaker | None, set[int]]:
    """The global rank of each node's local rank 0, as far as the log shows it."""
    found: dict[Speaker | None, set[int]] = defaultdict(set)
    for sign in exits:
        if sign.rank is not None and sign.local_rank is not None:
            found[_node(sign.speaker)].add(sign.rank - sign.local_rank)
    for stream, ranks in log.ranks_of.items():
        if stream.local_rank is not None:
            found[_node(stream)].update(rank - stream.local_rank for rank in ranks)
    here = max(log.launched, len(heard), 2)
    nodes = {_node(sign.speaker) for sign in log.signs}
    if not found and len(nodes) == 1 and min(heard, default=0) < here:
        found[None] = {0}
    return found


def _global(
    local_rank: int | None, speaker: Speaker, first_ranks: dict[Speaker | None, set[int]]
) -> int | None:
    first = _only(first_ranks.get(_node(speaker)) or first_ranks.get(None))
    return None if local_rank is None or first is None else first + local_rank


def _group_rank(sign: Sign, heard: set[int]) -> int | None:
    """The watchdog's rank within its group, if the log has no better number for the rank.

    Before torch 2.2 the watchdog gave no other number.
    """
    if isinstance(sign, Watchdog) and sign.group is None and not heard:
        return sign.group_rank
    return None

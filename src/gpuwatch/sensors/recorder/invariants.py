"""Checks that every real entry passes, and that an entry read through a wrong layout fails.

They are made only for an inferred layout, where two swapped fields would otherwise go unnoticed.
"""

import math
import time
from collections.abc import Sequence

from gpuwatch.model.collectives import Collective
from gpuwatch.sensors.recorder.layouts import Layout
from gpuwatch.system.memory import Block

_YEAR = 365 * 86400
_MAX_GROUPS = 1 << 20  # this is also lower than any heap address, so it tells ids from pointers


def hold(entry: Collective, raw: Block, at: Layout) -> bool:
    """Whether one entry is plausible. `entry.at` must still be wall-clock time."""
    transfers, operations = raw.word(at["p2p_seq"]), raw.word(at["op_seq"])
    is_transfer = entry.op in ("send", "recv")
    inputs, outputs = (sum(map(math.prod, side)) for side in (entry.inputs, entry.outputs))
    return (
        abs(entry.at - time.time()) < 10 * _YEAR
        and 0.1 <= (entry.timeout or 0) < 10 * _YEAR
        and raw.word(at["group_id"]) < _MAX_GROUPS <= raw.word(at["traceback"])
        # These are descriptions of groups, which torch stores next to the group's name.
        and entry.group not in ("default_pg", "undefined")
        # Each counter counts from 1, and the count of all operations may count from 0.
        and 0 < (transfers if is_transfer else entry.seq + entry.p2p) <= operations + 1
        and max(entry.seq, transfers) <= operations + 1
        and (entry.op == "coalesced" or bool(raw.data[at["is_p2p"]]) == is_transfer)
        # Retiring an entry lets go of its events.
        and not (raw.data[at["retired"]] and raw.word(at["end_event"]))
        and (entry.op != "all_gather" or inputs <= outputs)
        and (entry.op != "recv" or bool(entry.outputs))
    )


def hold_across(entries: Sequence[Collective]) -> bool:
    """Whether the entries' timeouts are plausible when taken together.

    A job has only a few timeouts. A counter misread as the timeout would differ in every entry.
    """
    return len({entry.timeout for entry in entries}) <= max(16, len(entries) // 4)

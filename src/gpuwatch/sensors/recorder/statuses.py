"""The counters that the older NCCL backend's watchdog keeps for each group."""

import struct
from typing import NamedTuple

from gpuwatch.sensors.recorder.layouts import Layout
from gpuwatch.system.memory import Block, Memory, UnreadableError

_MAX_GROUPS = 4096
# The offset of the root node's pointer in a libstdc++ std::map. A node has its two children at
# offset 16, and then its key and value.
_ROOT = 16


class Status(NamedTuple):
    started: int  # the highest sequence number that the GPU has reached, if timing is on
    drained: bool  # the last work that the watchdog was given has completed


def read_status(memory: Memory, recorder: int, group_id: int, at: Layout) -> Status:
    node = memory.word(recorder + at["statuses"] + _ROOT)
    for _ in range(_MAX_GROUPS.bit_length() * 2):
        left, right, key, address = memory.words(node + 16, 4)
        if key == group_id:
            block = Block(memory, address, memory.read(address, at["completed_name"] + 32))
            enqueued, started, completed = (
                struct.unpack_from("<q", block.data, at[name])[0]
                for name in ("enqueued", "started", "completed")
            )
            # Transfers and collectives are numbered separately, so the names must match too.
            same_work = block.string(at["enqueued_name"]) == block.string(at["completed_name"])
            return Status(started, enqueued == completed and same_work)
        node = left if group_id < key else right
    raise UnreadableError("the recorder has no status for a group")

"""What a Flight Recorder entry's fields mean, whether they come from memory or from a dump.

The older NCCL backend records a batch as pieces, which never finish, and then one "coalesced" entry
that has the batch's state. Later backends record only the transfers, and finish each.
"""

from collections.abc import Callable
from typing import Any

from gpuwatch.model.collectives import Collective, Site


def collective_of(
    name: tuple[str, str, int | None],
    site: Site | None,
    *,
    is_p2p: bool,
    done: bool,
    piece: bool,
    follows_transfer: Callable[[], bool],
    started: bool | None,
    **fields: Any,
) -> Collective:
    """Makes a Collective from the fields of a recorder's entry.

    `name` is the backend, the operation and the peer. `fields` are passed on as they are.
    """
    backend, op, peer = name
    # The entry that closes a batch of transfers is not marked as a transfer, and repeats a
    # collective's sequence number, so it is recognised by the transfer before it.
    closes_transfers = backend == "nccl" and op == "coalesced" and follows_transfer()
    is_transfer = is_p2p or peer is not None or closes_transfers
    frames, overlaps, batched = site or Site.unknown(is_transfer=is_transfer)
    return Collective(
        backend=backend,
        op=op,
        peer=peer,
        p2p=is_transfer,
        done=done or piece,
        piece=piece,
        frames=frames,
        overlaps=overlaps,
        batched=batched and is_transfer and backend != "nccl",
        started=None if is_transfer else started,
        **fields,
    )

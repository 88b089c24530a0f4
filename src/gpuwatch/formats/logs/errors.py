"""What belongs to an error's message, and which of two chained errors to report."""

import re
from collections.abc import Iterable

from gpuwatch.formats.logs.base import MAX_MESSAGE
from gpuwatch.model import messages
from gpuwatch.model.frames import duty_of
from gpuwatch.model.logs import Raised

_NEXT_TRACEBACK = re.compile(r'Traceback \(most recent|  File "| {4}')
_NCCL_DETAIL = ("nccl", "socket", "Net", "NET", "Last error")


def continues(message: str, text: str) -> bool:
    """Whether a line continues an error's message. Such lines often give the cause."""
    if not text or len(message) >= MAX_MESSAGE or text.startswith(("Traceback", 'File "', "===")):
        return False
    # JAX prints these.
    if text.startswith(("/job:", "# of tasks", "The first task", "Some timed out task")):
        return True
    if message.startswith("Allocation on device"):  # the cudaMallocAsync backend lists its figures
        return text.startswith(("Currently allocated", "Requested", "Device limit", "Free ("))
    if message.endswith("root error(s) found."):  # TensorFlow then lists them
        return text.startswith("(0) ")
    if message.endswith("Last error:"):
        return not text.startswith(("Exception raised", "terminate called"))
    return message.endswith(":") or ("NCCL" in message and text.startswith(_NCCL_DETAIL))


def unmixed(message: str, error: str, sources: Iterable[str] = ()) -> str:
    """One clean copy of an error message that several processes printed over each other."""
    text = _NEXT_TRACEBACK.split(message, 1)[0]
    text = text.replace(f"{error}: ", "").replace(error, "")
    for source in sorted(sources, key=len, reverse=True):
        text = text if text.strip(": ") in source else text.replace(source, "")
    text = text.strip(": ^~")
    period = (text + text).find(text, 1)
    return text[:period] if period > 3 else text


def says_more(earlier: Raised, later: Raised) -> bool:
    """Whether the earlier of two chained exceptions is the one to report.

    The later one is reported, unless it only followed from the earlier one, or is a pool's copy of
    its worker's.
    """
    in_a_pool = (duty := duty_of(earlier.frames)) is not None and duty.loop.name is not None
    if in_a_pool and (earlier.error, earlier.message) == (later.error, later.message):
        return True
    if messages.role_of(later.error, later.message) in ("peer", "relay", "timeout"):
        return messages.role_of(earlier.error, earlier.message) != "relay" and (
            earlier.error.rpartition(".")[2] != "Empty"
        )

    def telling(raised: Raised) -> bool:
        text = raised.message
        known = messages.role_of(raised.error, text) in ("timeout", "mismatch", "peer")
        return known or bool(
            messages.GPU_TROUBLE.search(text) or messages.WORKER_KILLED.search(text)
        )

    return telling(earlier) and (not telling(later) or "CUDA error" in later.message)

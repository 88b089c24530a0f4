"""The kinds of incident. Their values are public."""

from enum import StrEnum, auto


class Kind(StrEnum):
    COLLECTIVE_MISMATCH = auto()
    COLLECTIVE_TIMEOUT = auto()
    DEADLOCK = auto()
    STALLED_RANK = auto()
    SLOW_RANK = auto()
    STARTUP_HANG = auto()
    EXIT_HANG = auto()
    HANG = auto()
    STRAGGLER = auto()
    UNDERUSED = auto()

    CRASH = auto()
    EXCEPTION = auto()
    GPU_OOM = auto()
    CUDA_ERROR = auto()
    KILLED = auto()
    HOST_OOM = auto()
    NETWORK_ERROR = auto()
    WRONG_RESULT = auto()

    GPU_FAULT = auto()
    DRIVER_HANG = auto()
    LINK_FAULT = auto()
    OVERHEAT = auto()
    MEMORY_LEAK = auto()
    MEMORY_PRESSURE = auto()
    ORPHAN = auto()
    SHM_FULL = auto()
    IDLE_GPU = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Kind":
        """Accepts a kind that this release does not know.

        A later release may share the store, and its new kinds must not be taken for damaged data.
        """
        kind = str.__new__(cls, value)
        kind._name_ = kind._value_ = str(value)
        return kind

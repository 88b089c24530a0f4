"""The probe's calls into NVML. A value that the driver or the GPU can't give is None."""

from collections.abc import Sequence
from typing import Any

import pynvml as nvml

UNREADABLE = {
    nvml.NVML_ERROR_GPU_IS_LOST: "lost",
    nvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
    nvml.NVML_ERROR_GPU_NOT_FOUND: "lost",
    nvml.NVML_ERROR_INSUFFICIENT_POWER: "lacks power",
    nvml.NVML_ERROR_IRQ_ISSUE: "has an interrupt problem",
}
_VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Calls:
    """Makes NVML calls, and remembers how they went. Each thread needs its own instance."""

    def __init__(self) -> None:
        self._missing: set[tuple[object, ...]] = set()
        self.error = 0  # NVML's code for the last call
        # The number of calls that succeeded, minus the number that failed with an unknown error.
        self.balance = 0

    def ask(self, function: str, *arguments: Any, **options: Any) -> Any:
        """Calls an NVML function by name, and returns its answer, or None if it fails.

        An error that makes the whole GPU unreadable is raised instead.
        """
        self.error = nvml.NVML_ERROR_FUNCTION_NOT_FOUND
        if (key := (function, *options)) in self._missing:
            return None
        try:
            answer = getattr(nvml, function)(*arguments, **options)
        except AttributeError:  # an older pynvml
            self._missing.add(key)
        except nvml.NVMLError as error:
            if error.value in UNREADABLE:
                raise
            self.error = error.value
            self.balance -= error.value == nvml.NVML_ERROR_UNKNOWN
            if error.value == nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                self._missing.add(key)
        else:
            self.error, self.balance = 0, self.balance + 1
            return answer
        return None

    def fields(self, handle: Any, wanted: Sequence[int | tuple[int, int]]) -> list[int | None]:
        """The values of NVML fields, with None for each that can't be read.

        Each item of `wanted` is a field's id, or a pair of the id and a scope, such as a link.
        """
        values = self.ask("nvmlDeviceGetFieldValues", handle, wanted)
        if values is None:
            return [None] * len(wanted)
        return [
            None if each.nvmlReturn else int(getattr(each.value, _VALUE_TYPES[each.valueType]))
            for each in values
        ]

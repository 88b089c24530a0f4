"""The errors that a job has caught and lived through, as when it skips bad samples.

A log that ends on one more of them shows no work after it, and its job is healthy all the same.
"""

from gpuwatch.diagnosis.story.life import Life
from gpuwatch.model.logs import Raised, Sign
from gpuwatch.model.messages import GPU_TROUBLE, without_particulars

_FEW = 3  # so many errors may come between two steps, even if the job has had fewer so far


class Routine:
    def __init__(self, caught: list[Raised], life: Life) -> None:
        survived = [each for each in caught if each.frames and life.stepped_after(each.last_line)]
        self._places = {each.frames[-1] for each in survived}
        self._errors = {each.error for each in survived}
        self._messages = set(map(_wording, survived))
        # A job that does nothing but repeat its error may be retrying for ever.
        self._is_flooded = len(caught) - len(survived) > max(len(survived), _FEW)

    def resembles(self, sign: Sign) -> bool:
        """Whether the job has survived an error of this class, caught in the same place.

        The place is compared only if the sign has one. Ray leaves out the lines of a traceback that
        it has printed before, and the log may end before a traceback has reached its error.
        """
        same_place = not sign.frames or sign.frames[-1] in self._places
        same_class = sign.error in self._errors if sign.error else bool(sign.frames)
        return same_class and same_place and not GPU_TROUBLE.search(sign.message)

    def includes(self, sign: Sign) -> bool:
        """Whether the job has survived this very error, apart from the names and figures in it."""
        same_words = not sign.error or _wording(sign) in self._messages
        return self.resembles(sign) and same_words and not self._is_flooded


def _wording(sign: Sign) -> tuple[str, str]:
    return sign.error, without_particulars(sign.message.partition("\n")[0])

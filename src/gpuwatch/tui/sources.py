"""Source excerpts for the pages. Each is read once, in the background."""

from collections.abc import Callable

from gpuwatch.model.stacks import Frame
from gpuwatch.tui.backend.source import Excerpt, Place, read_excerpt
from gpuwatch.tui.backend.threads import in_background

_KEPT = 256


class Sources:
    def __init__(self, is_live: Callable[[int], bool], arrived: Callable[[], object]) -> None:
        self._is_live, self._arrived = is_live, arrived
        self._known: dict[Place, Excerpt | None] = {}

    @property
    def busy(self) -> bool:
        return None in list(self._known.values())

    def read(self, frame: Frame, pid: int | None) -> Excerpt | None:
        if frame.file is None or frame.line is None:
            return Excerpt(problem="its line is not known")
        place = Place(frame.file, frame.line, pid if pid and self._is_live(pid) else None)
        if place not in self._known:
            if len(self._known) > _KEPT:
                self.forget()
            self._known[place] = None
            in_background(lambda: self._fetch(place))
        return self._known.get(place)

    def _fetch(self, place: Place) -> None:
        self._known[place] = read_excerpt(place)
        self._arrived()

    def forget(self) -> None:
        """Empties the cache, except for reads that have not finished.

        Those stay so that a read that is stuck, as on a dead file server, is not started again.
        """
        for place, excerpt in list(self._known.items()):
            if excerpt is not None:
                del self._known[place]

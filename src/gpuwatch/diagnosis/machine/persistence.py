"""Turns noisy signs into steady ones, so that incidents don't flap."""

from collections.abc import Hashable, Iterable


class Persistence:
    """Filters out brief symptoms.

    A sign counts once it has lasted for `after` seconds, and until it has been gone for half as
    long.
    """

    def __init__(self, after: float) -> None:
        self.after = after
        self._spans: dict[Hashable, tuple[float, float]] = {}  # when each was first and last seen

    def update(self, signs: Iterable[Hashable], now: float) -> set[Hashable]:
        present = set(signs)
        self._spans |= {sign: (self._spans.get(sign, (now,))[0], now) for sign in present}
        steady = {sign for sign, (first, last) in self._spans.items() if last - first >= self.after}
        self._spans = {
            sign: span
            for sign, span in self._spans.items()
            if sign in present or (sign in steady and now - span[1] < self.after / 2)
        }
        return steady & self._spans.keys()

    @property
    def window(self) -> float:
        """The seconds within which a sign that is present will have been found to be steady."""
        return 1.5 * self.after

    @property
    def undecided(self) -> set[Hashable]:
        return {sign for sign, (first, last) in self._spans.items() if last - first < self.after}

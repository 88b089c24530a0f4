"""Turns tones into styles, and spans into a line on the screen."""

import itertools
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from gpuwatch.model.text import one_line
from gpuwatch.tui.draw.text import TONES, Spans


class Palette(Widget):
    """A hidden widget that looks up the style of each tone, such as "faint" or "critical".

    The whole app shares it, so each style is resolved once rather than once for each sheet.
    """

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"tone--{tone}" for tone in TONES}

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[str, Style], Style] = {}

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._known.clear()

    def tone(self, name: str, base: Style) -> Style:
        if (name, base) not in self._known:
            own = self.get_component_rich_style(f"tone--{name}", partial=True)
            # Only the full style has a translucent colour blended in.
            full = self.get_component_rich_style(f"tone--{name}")
            colours = Style.from_color(own.color and full.color, own.bgcolor and full.bgcolor)
            self._known[name, base] = base + own + colours
        return self._known[name, base]

    def strip(self, spans: Spans, base: Style, width: int) -> Strip:
        """Renders spans as one line of `width` cells.

        All text reaches the terminal through here, so this is where it is made safe to print.
        """
        segments = [
            Segment("".join(one_line(span.text) for span in run), self.tone(tone, base))
            for tone, run in itertools.groupby(spans, lambda span: span.tone)
        ]
        return Strip(segments).adjust_cell_length(width, base)

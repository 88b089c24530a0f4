"""The footer, which lists the keys.

Textual's own footer mounts a widget for each key, which delays every change of page.
"""

from typing import Any

from textual.app import App
from textual.binding import Binding

from gpuwatch.tui.draw.text import Row, Span, fit, length
from gpuwatch.tui.widgets.banner import Banner

_NAMES = {"enter": "enter", "escape": "esc"}


def key_name(binding: Binding, app: App[Any]) -> str:
    return _NAMES.get(binding.key.partition(",")[0]) or app.get_key_display(binding)


class KeyBar(Banner):
    def redraw(self) -> None:
        """Shows the page's keys on the left, as far as they fit, and the app's on the right."""
        screen, width = self.screen, self.app.size.width
        gap = "   " if width >= 110 else "  "
        shown: dict[str, tuple[bool, Binding]] = {}
        for node, binding, _, _ in screen.active_bindings.values():
            if binding.show:
                shown.setdefault(binding.action, (node is self.app, binding))
        sides: dict[bool, list[list[Span]]] = {False: [], True: []}
        for everywhere, binding in shown.values():
            action = f"simulate_key({binding.key!r})"
            key = Span(key_name(binding, self.app), "key", action)
            sides[everywhere].append(
                [key, Span(f" {binding.description}", action=action), Span(gap)]
            )
        everywhere_keys = sides[True]
        if length([span for side in sides.values() for entry in side for span in entry]) > width:
            everywhere_keys = everywhere_keys[-2:]  # help and quit
        right = [span for entry in everywhere_keys for span in entry][:-1]
        left = [Span(" ")]
        for entry in sides[False]:
            if length([*left, *entry, *right]) < width:
                left += entry
        self.show([Row([*fit(left, width - length(right) - 1), *right])])

"""Runs the action of a span that was clicked."""

from textual.widget import Widget


async def run_clicked(widget: Widget, action: str) -> None:
    """Runs `action` on the widget's nearest ancestor that defines it: a page, dialog or the app."""
    method = f"action_{action.partition('(')[0]}"
    owner = next(node for node in widget.ancestors if hasattr(node, method))
    await widget.app.run_action(action, owner)

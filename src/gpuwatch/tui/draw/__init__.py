"""Pure functions that turn the model into rows of styled text."""

"""What the UI reads and does. This code runs with the viewer's rights, off the UI thread."""

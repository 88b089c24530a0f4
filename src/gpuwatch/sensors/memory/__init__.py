"""Reads what a process keeps in its memory, without pausing the process."""

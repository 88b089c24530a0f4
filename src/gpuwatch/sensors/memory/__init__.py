"""Reads what a process keeps in its memory, with no pause."""

"""Samples stacks many times a second, without pausing the process."""

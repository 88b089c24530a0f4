"""Samples stacks many times a second, with no pause."""

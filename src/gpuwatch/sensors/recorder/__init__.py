"""Reads PyTorch's Flight Recorder out of a live process.

An official wheel has a measured layout. Any other build gets a known layout only on evidence:

1. If it ships FlightRecorder.hpp, the members declared there must be those of a known release.
2. Every entry must pass the checks in invariants.py, which swapped or shifted fields would fail.
3. With no header, exactly one layout must pass, on a ring that has a finished entry.
"""

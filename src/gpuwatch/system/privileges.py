"""Gives up the daemon's capabilities, for programs that must run without them."""

import ctypes
import os

_NO_NEW_PRIVILEGES, _CAPABILITY_VERSION = 38, 0x20080522


def drop() -> None:
    """Drops all capabilities for good, for the calling thread and all that it starts.

    Other threads keep theirs.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    # Without no_new_privs, root would get every capability back at its next exec.
    if libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.capset(header, nothing):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

"""Classifies a single sign in a log, without regard to the lines around it."""

import signal

from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import Exit, FailedTest, Fault, Noted, Raised, Sign, Standstill, Watchdog
from gpuwatch.model.messages import role_of
from gpuwatch.model.stacks import is_user_frame

_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")


def ends_a_process(sign: Sign) -> bool:
    if isinstance(sign, Raised):
        handled = sign.logged or sign.excused or sign.retried or is_a_probe(sign)
        return not sign.harmless and (sign.uncaught or (sign.rooted and not handled))
    if isinstance(sign, Noted):
        return not sign.harmless and sign.known.alone == "always"
    kinds = Exit | Fault | Watchdog | FailedTest
    return not sign.harmless and isinstance(sign, kinds) and not isinstance(sign, Standstill)


def ends_the_job(sign: Sign) -> bool:
    """Whether the sign is the scheduler ending or reporting on the job, so no output can follow."""
    if isinstance(sign, Noted):
        return ends_a_process(sign) and sign.known.kind in (Kind.KILLED, Kind.HOST_OOM)
    return isinstance(sign, Exit) and sign.form in ("slurm", "scheduler") and not sign.out_of_memory


def explains_itself(sign: Sign) -> bool:
    """Whether the sign shows a time or memory limit, which needs no earlier error to explain it."""
    if isinstance(sign, Exit):
        return sign.out_of_memory or sign.form == "slurm"
    return ends_the_job(sign)


def is_a_cause(sign: Sign) -> bool:
    """Whether the sign is a failure in itself, and not a consequence of another process's end."""
    if not ends_a_process(sign) or isinstance(sign, Watchdog):
        return False
    if isinstance(sign, Exit):
        sent = sign.ended_by_launcher or sign.code in (-signal.SIGTERM, -signal.SIGABRT)
        return explains_itself(sign) or (sign.code < 0 and not sent)
    if isinstance(sign, Noted):
        return sign.known.role == "cause"
    return role_of(sign.error, sign.message) == "own"


def ends_a_wait(sign: Sign) -> bool:
    """Whether the sign is a timeout, a time limit, or a report that a helper process has gone."""
    if isinstance(sign, Raised):
        role, by_launcher = role_of(sign.error, sign.message), sign.error.startswith("torch.")
        gave_up = sign.error.endswith(("Empty", "TimeoutError"))
        return gave_up or role == "timeout" or (role == "relay" and not by_launcher)
    return isinstance(sign, Watchdog) or (isinstance(sign, Exit) and sign.message == "time limit")


def is_a_launchers_word(sign: Sign) -> bool:
    relayed = isinstance(sign, Raised) and role_of(sign.error, sign.message) == "relay"
    return relayed or isinstance(sign, Exit)


def is_a_probe(raised: Raised) -> bool:
    """Whether the error comes from trying an import, or a line of Python, to see if it works."""
    one_liner = bool(raised.frames) and all(frame.file == "<string>" for frame in raised.frames)
    return not raised.uncaught and (one_liner or raised.error in _IMPORT_ERRORS)


def is_of_a_thread(raised: Raised) -> bool:
    return any(frame.function == "_bootstrap_inner" for frame in raised.frames)


def is_a_farewell(raised: Raised) -> bool:
    """Whether a library's thread lost its connection, as often happens while a job shuts down."""
    lost = raised.error in ("BrokenPipeError", "ConnectionResetError", "EOFError")
    return lost and is_of_a_thread(raised) and not any(map(is_user_frame, raised.frames))

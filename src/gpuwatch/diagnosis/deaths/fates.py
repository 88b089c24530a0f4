"""Classifies a failure: its ending, kind and frame, and a signature that its repeats share."""

import itertools
import os
import signal
from collections import defaultdict
from collections.abc import Sequence

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.model.deaths import DeathCause, DeathVerdict, Ending, Failure, Fate
from gpuwatch.model.jobs import CRASH_SIGNALS
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import FailedTest, Raised, Sign
from gpuwatch.model.messages import kind_of
from gpuwatch.model.stacks import Frame, meaningful, short_symbol, user_frame
from gpuwatch.model.text import signal_name

MAX_VERDICTS = 200


def fate_of(failure: Failure, aftermath: Aftermath) -> Fate:
    name = aftermath.job.name or "the job"
    rank = aftermath.rank_of(failure)
    last_call = rank.last_collective if rank else None
    site = failure.site or (user_frame(last_call.frames) if last_call else None)
    after = f" after {site}" if site else ""
    if failure.raised:
        kind = kind_of(failure.error, failure.message, Kind.EXCEPTION)
        return Fate(
            failure, Ending.RAISED, kind, f"{failure.error} at {failure.site}", failure.site
        )
    if failure.silent and failure.death is not None and failure.death.code is None:
        return Fate(failure, Ending.VANISHED, Kind.KILLED, f"end of {name}{after}", site)
    if (failure.code or 0) > 0:
        signature = f"exit {failure.code} of {name}{after}"
        return Fate(failure, Ending.EXITED, Kind.EXCEPTION, signature, site)
    # If the line that names the signal is cut off, the failure is still judged as a crash.
    number = -failure.code if failure.code else None
    cause = signal_name(number or signal.SIGSEGV)
    if number is not None and number not in CRASH_SIGNALS:
        stack = failure.stack
        frame = (user_frame(stack.threads[0].frames) if stack and stack.threads else None) or site
        if failure.oom_kill is not None:
            signature = f"OOM {cause} in {name}"
            return Fate(failure, Ending.OUT_OF_MEMORY, Kind.HOST_OOM, signature, frame, number)
        return Fate(failure, Ending.KILLED, Kind.KILLED, f"{cause} in {name}", frame, number)
    said = failure.message if number == signal.SIGABRT else ""
    kind = kind_of("", said, Kind.CRASH)
    if top := meaningful(faulted_frames(failure)):
        # If the top frame is Python's, it is only a library's call into native code, so the user's
        # frame is named instead.
        frame = user_frame(top) if top[0].is_python else top[0]
        return Fate(failure, Ending.CRASHED, kind, f"{cause} {_top(top)}", frame, number)
    signature = f"{cause} {said[:60]}" if said else f"{cause} in {name}{after}"
    return Fate(failure, Ending.CRASHED, kind, signature, site, number)


def faulted_frames(failure: Failure) -> tuple[Frame, ...]:
    threads = stack.threads if (stack := failure.stack) else ()
    return next((thread.frames for thread in threads if thread.faulted), ())


def label(frame: Frame) -> str:
    named = short_symbol(frame.function or "") or frame.function
    return named or os.path.basename(frame.library or "") or "?"


def _top(frames: Sequence[Frame]) -> str:
    """A crash's signature: its three innermost distinct frames, and the user's calling function."""
    labels = [each for each, _ in itertools.groupby(map(label, frames))][:3]
    if overflowed(frames):
        # After a stack overflow the top frames vary from crash to crash, so deeper ones are used.
        labels = sorted(set(map(label, frames[16:64])))[:3]
    elif (own := user_frame(frames)) and label(own) not in labels:
        labels.append(label(own))
    return " < ".join(labels)


def overflowed(frames: Sequence[Frame]) -> bool:
    native = [frame for frame in frames if frame.library]
    return len(native) > 100 and len(set(native[:100])) < 25


def own_failures(aftermath: Aftermath, failures: Sequence[Failure]) -> list[DeathVerdict]:
    """One verdict for each signature, in the order of `failures`."""
    alike: dict[str, list[Fate]] = defaultdict(list)
    described: dict[int | None, str] = {}
    for failure in sorted(failures, key=lambda failure: failure.stack is None and failure.silent):
        fate = fate_of(failure, aftermath)
        signature = fate.signature
        if not failure.silent or failure.stack is not None:
            described.setdefault(failure.code, signature)
        elif -(failure.code or 0) in CRASH_SIGNALS:
            # This crash's own report is lost or mixed up with another, so it takes the signature of
            # a reported crash with the same signal.
            signature = described.get(failure.code, signature)
            nameless = signature != fate.signature and alike[signature][0].failure.rank is None
            if nameless and failure.death is None:
                continue
        alike[signature].append(fate)
    position = {id(failure): number for number, failure in enumerate(failures)}
    ordered = sorted(alike.values(), key=lambda own: min(position[id(f.failure)] for f in own))
    return [_verdict(aftermath, fates) for fates in ordered[:MAX_VERDICTS]]


def _verdict(aftermath: Aftermath, fates: Sequence[Fate]) -> DeathVerdict:
    failures = [fate.failure for fate in fates]
    distinct: dict[object, Fate] = {}
    for fate in fates:
        if (rank := fate.failure.rank) is not None or fate.failure.pid is not None:
            distinct.setdefault(("pid", fate.failure.pid) if rank is None else rank, fate)
    return DeathVerdict(
        *(fates[0].kind, DeathCause.OWN_FAILURE, failures[0].sign, failures),
        fate=fates[0],
        culprits=list(distinct.values()) or fates[:1],
        first_failed_rank=aftermath.first_among(failures),
        test=failures[0].sign.test or _running_test(failures[0]),
    )


def _running_test(failure: Failure) -> str | None:
    threads = stack.threads if (stack := failure.stack) else ()
    frames = [frame for thread in threads for frame in thread.frames]
    if not any("/_pytest/" in (f.file or "") or "/unittest/" in (f.file or "") for f in frames):
        return None
    tests = [f for f in frames if f.is_python and (f.function or "").startswith("test")]
    return tests[-1].function if tests else None


def failed_tests(aftermath: Aftermath) -> list[DeathVerdict]:
    found = []
    for log in aftermath.logs:
        errors: dict[str | None, Sign] = {r.test: r for r in log.of(Raised) if r.error}
        for test in log.of(FailedTest):
            # pytest explains a failure itself, and unittest prints a traceback.
            detail = test if test.frames or test.test not in errors else errors[test.test]
            failure = Failure(test, None, None, None, None, "own", detail.error, detail.message)
            failure.python, name = detail.frames, test.name or test.test or ""
            kind = kind_of(detail.error, detail.message, Kind.EXCEPTION)
            fate = Fate(failure, Ending.RAISED, kind, name, failure.site)
            culprits = [fate] if fate.frame else []
            cause = DeathCause.FAILED_TEST
            found.append(DeathVerdict(kind, cause, test, [failure], fate, culprits, test=name))
    return found

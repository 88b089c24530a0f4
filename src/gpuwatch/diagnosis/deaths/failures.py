"""Merges the reports of each process's end, of which a log may have three or four."""

import signal
from collections import Counter, defaultdict
from collections.abc import Sequence

from gpuwatch.diagnosis.deaths.tangles import untangled
from gpuwatch.diagnosis.story.signs import is_of_a_thread
from gpuwatch.model import messages
from gpuwatch.model.deaths import Failure, Observed, request_behind
from gpuwatch.model.frames import duty_of, shows
from gpuwatch.model.logs import Exit, FailedTest, Fault, Log, Raised, Sign
from gpuwatch.model.stacks import Frame, below_handlers, is_user_frame

# A traceback that is this many lines or more before the log's end or an exit was only logged.
_NEAR_THE_END = 60
_SAME_REPORT = 1000  # the most lines between two handlers' reports of one crash
_RECENT = 64
_SENT = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


def _from(sign: Sign) -> Failure:
    return Failure(sign, sign.rank, sign.pid, sign.host)


def gather(logs: Sequence[Log], observed: Sequence[Observed] = ()) -> list[Failure]:
    """One failure for each process, in the order of files and lines. Deaths in no log come last."""
    exits = [*observed, *(sign for log in logs for sign in log.of(Exit))]
    faults = _merged([sign for log in logs for sign in log.of(Fault)])
    fatal = _fatal(logs, bool(faults), exits, watched=bool(observed))
    failures = [*faults, *(_as_the_worker_told_it(from_exception(each), logs) for each in fatal)]
    failures += _attach_exits(exits, failures)
    order = {log.name: number for number, log in enumerate(logs)}
    sure = (f for f in failures if f.code or not (isinstance(f.sign, Fault) and f.sign.doubtful))
    return sorted(sure, key=lambda f: (order.get(f.sign.file, len(logs)), f.sign.line))


def _merged(faults: Sequence[Fault]) -> list[Failure]:
    merged: list[Failure] = []
    by_pid: dict[int | None, Failure] = {}
    for fault in faults:
        candidates = (by_pid.get(fault.pid), *reversed(merged[-_RECENT:]))
        failure = next((f for f in candidates if f and _same_crash(f, fault)), None)
        if failure is None:
            merged.append(failure := _from(fault))
        failure.forms.add(fault.form)
        failure.rank = fault.rank if failure.rank is None else failure.rank
        failure.pid, failure.host = failure.pid or fault.pid, failure.host or fault.host
        failure.code = failure.code or (fault.signal and -fault.signal)
        failure.address = fault.address if failure.address is None else failure.address
        failure.threads = failure.threads or fault.threads
        if not failure.native or (failure.kernel_line and fault.frames and len(failure.native) < 2):
            failure.native = below_handlers(fault.frames)
        if fault.form == "kernel":
            failure.kernel_line = fault.message
        elif fault.message and not failure.message:
            failure.error, failure.message = fault.error, fault.message
            failure.role = messages.role_of(fault.error, fault.message)
        if failure.pid is not None:
            by_pid[failure.pid] = failure
    return merged


def _same_crash(failure: Failure, fault: Fault) -> bool:
    pairs = ((failure.rank, fault.rank), (failure.pid, fault.pid), (failure.host, fault.host))
    if any(None not in pair and pair[0] != pair[1] for pair in pairs[:2]):
        return False
    if failure.code and fault.signal and failure.code != -fault.signal:
        return False
    if fault.pid is not None and fault.pid == failure.pid:
        return (
            None in pairs[2]
            or failure.host == fault.host
            or "kernel" in {fault.form, *failure.forms}
        )
    first = failure.sign
    if fault.message and failure.message and fault.message[:200] != failure.message[:200]:
        return False
    return (
        (first.file, first.speaker.stream) == (fault.file, fault.speaker.stream)
        and fault.line - first.line < _SAME_REPORT
        and fault.form != "kernel"
        and (fault.form not in failure.forms or fault.form == "absl" == first.form)
    )


def _fatal(
    logs: Sequence[Log], crashed: bool, exits: Sequence[Exit], *, watched: bool
) -> list[Raised]:
    """The tracebacks that ended a process, out of those not already known to have been survived."""
    fatal: list[Raised] = []
    doubtful: list[Raised] = []
    for log in logs:
        ends = [log.lines, *(sign.line for sign in exits if sign.file == log.name)][:_RECENT]
        tests = log.of(FailedTest)
        logged = (each for each in log.of(Raised)[-_RECENT:] if each.logged)
        relays = [r.line for r in logged if messages.role_of(r.error, r.message) == "relay"]
        for raised in untangled(log.of(Raised)):
            on_gpu = messages.GPU_TROUBLE.search(raised.message) is not None
            last = any(0 <= end - raised.end < _NEAR_THE_END for end in ends)
            # Libraries' threads and finalisers often raise while a healthy job shuts down.
            matters = on_gpu or raised.logged or raised.form == "bare"
            matters |= any(map(is_user_frame, raised.frames))
            if shows("hands_over_tensors", raised.frames[-1:]):
                # A DataLoader worker prints this when its rank has gone, and does not die of it.
                continue
            # A server logs the error that ends it, and then each of its parts passes the news on.
            relayed = raised.logged and any(0 < line - raised.end < _SAME_REPORT for line in relays)
            if raised.uncaught or (relayed and not raised.doubtful and not tests):
                fatal.append(raised)
            elif raised.test or (tests and (not raised.rooted or raised.line > tests[0].line)):
                # A failed test explains this traceback, even if it is from the script that ran the
                # tests.
                continue
            elif raised.doubtful and is_of_a_thread(raised):
                # A hook for threads' exceptions may exit once it has printed one.
                doubtful += [raised] * (raised.end == log.lines)
            elif watched and not (last or raised.rooted):
                # A watched job's output ends where the job failed, so an earlier traceback was not
                # fatal.
                continue
            else:
                ended = not raised.doubtful and (raised.rooted or (last and matters))
                (fatal if ended else doubtful).append(raised)
    roles = {messages.role_of(raised.error, raised.message) for raised in fatal if raised.error}
    failed = roles & {"peer", "relay", "timeout"} or any(sign.code > 0 for sign in exits)
    signalled = any(sign.code < 0 and sign.code != -signal.SIGTERM for sign in exits)
    if failed and not crashed and not signalled and "own" not in roles:
        # Something failed and nothing else explains it, so a traceback that was only logged counts.
        silent = [raised for raised in doubtful if not raised.doubtful]
        fatal += silent[-_RECENT:] or ([] if "timeout" in roles else doubtful[-1:])
    return fatal


def from_exception(raised: Raised) -> Failure:
    failure = _from(raised)
    failure.error, failure.message, failure.python = raised.error, raised.message, raised.frames
    failure.role = messages.role_of(raised.error, raised.message)
    if killed := messages.WORKER_KILLED.search(raised.message):
        failure.pid, failure.code = int(killed[1]), -messages.SIGNAL_TEXTS[killed[2]]
        failure.forms.add("dataloader")
    elif exited := messages.WORKER_EXITED.search(raised.message):
        failure.pid, failure.code = int(exited[1]), int(exited[2])
        failure.forms.add("dataloader")
    elif messages.LOST_CONNECTION.match(raised.error) and shows(
        "hands_over_tensors", raised.frames
    ):
        failure.role = "relay"
    return failure


def _as_the_worker_told_it(failure: Failure, logs: Sequence[Log]) -> Failure:
    """Replaces a DataLoader's report of a worker's exit with the worker's traceback, if logged.

    Of a worker that raised outside its data set, a DataLoader gives only the exit status, or the
    broken connection over which a batch was being handed over.
    """
    cut_off = failure.role == "relay" and shows("hands_over_tensors", failure.python)
    if not cut_off and ("dataloader" not in failure.forms or failure.code != 1):
        return failure
    earlier = (r for log in logs for r in log.of(Raised) if _from(r).before(failure))
    own = [r for r in earlier if r.error and (duty := duty_of(r.frames)) and duty.loop.name]
    # A worker whose rank has gone raises in the hand-over too, and that is no cause.
    if not (own := [r for r in own if not shows("hands_over_tensors", r.frames)]):
        return failure
    told = from_exception(own[-1])
    told.rank, told.pid, told.confirmed = failure.rank, failure.pid, True
    return told


def shows_no_failure(sign: Exit) -> bool:
    """Whether the exit was clean, or forced by a launcher or a person, and so shows no failure."""
    if sign.out_of_memory or sign.form == "slurm":
        return not sign.out_of_memory
    terminated = sign.code == -signal.SIGTERM and not sign.first
    interrupted = request_behind(sign.code) not in (None, signal.SIGTERM)
    return (
        terminated
        or interrupted
        or (sign.ended_by_launcher and sign.code in _SENT)
        or not sign.code
    )


def _attach_exits(exits: Sequence[Exit], failures: Sequence[Failure]) -> list[Failure]:
    """Adds each exit's facts to the failure that its process reported.

    Returns new failures for the exits that match no report.
    """
    known: dict[tuple[str, int | None], list[Failure]] = defaultdict(list)
    nameless = [failure for failure in failures if failure.rank is None]
    alone: list[Failure] = []

    def remember(failure: Failure) -> None:
        known["code", failure.code].append(failure)
        for key in (("pid", failure.pid), ("rank", failure.rank)):
            if key[1] is not None:
                known[key].append(failure)

    for failure in failures:
        remember(failure)
    real = [sign for sign in exits if not shows_no_failure(sign)]
    counts = Counter(
        sign.form == "observed" for sign in real if sign.code > 0 and sign.rank is not None
    )
    errors = max(counts.values(), default=0)
    for sign in sorted(real, key=lambda sign: (sign.rank is None, sign.pid is None)):
        named = (*known["pid", sign.pid][-_RECENT:], *known["rank", sign.rank][-_RECENT:])
        fits = [failure for failure in named if _fits(failure, sign)]
        found = next((f for f in fits if not f.confirmed), None) or next(iter(fits), None)
        if (
            found is None
            and sign.rank is None
            and sign.form not in ("torchrun", "spawn", "observed")
        ):
            # Match by exit code alone. A shell, a CI runner or Slurm only repeats how the job
            # ended, and the pids in a kernel log may differ from those inside a container.
            same = [f for f in known["code", sign.code][:_RECENT] if f.sign.form != "kernel"]
            if sign.form != "kernel" and not same:
                same = known["code", sign.code][:1]
            for failure in same:
                _note_kill(failure, sign)
            if same:
                continue
        found = found or _claim(nameless, sign, errors)
        if found is None:
            alone.append(found := _from(sign))
        found.rank = sign.rank if found.rank is None else found.rank
        found.pid, found.host = found.pid or sign.pid, found.host or sign.host
        found.code = found.code or sign.code
        found.first, found.confirmed = found.first or sign.first, True
        if isinstance(sign, Observed):
            found.death, found.pid = sign.death, sign.pid if found.raised else found.pid
            found.kernel_line = sign.death.kernel_line
            if sign.death.fault_address is not None:
                found.address = sign.death.fault_address
        _note_kill(found, sign)
        remember(found)
    return alone


def _fits(failure: Failure, sign: Exit) -> bool:
    if isinstance(sign, Observed) and (failure.death is not None or sign.death.code is None):
        return failure.death is None
    if failure.raised:
        return sign.code > 0 and not (isinstance(sign, Observed) and sign.death.left_at)
    return failure.code in (None, sign.code) or ("dataloader" in failure.forms and sign.code > 0)


def _claim(nameless: list[Failure], sign: Exit, errors: int) -> Failure | None:
    """Finds the report in `nameless` that the exit belongs to, and removes it from that list.

    `nameless` holds the failures with no rank, and `errors` is how many ranks exited with an error
    status. Returns None if the match is in doubt.
    """
    candidates = [
        failure
        for failure in nameless[:_RECENT]
        if _fits(failure, sign)
        and (failure.role not in ("relay", "interrupt") or _is_the_command(sign))
        # Python exits with status 1 after a traceback, so a higher status is another process's.
        and not (sign.code > 1 and _is_a_victims_traceback(failure))
        and (failure.pid is None or sign.pid is None or "dataloader" in failure.forms)
        and (failure.sign.file != sign.file or failure.sign.line < sign.line)
    ]
    own = min(
        (f for f in candidates if f.role != "peer"), key=lambda f: f.role != "own", default=None
    )
    if own and isinstance(sign, Observed) and sign.first:
        # The first process that was seen to fail is taken to have printed the first report of a
        # cause.
        nameless.remove(own)
        return own
    looks = {(f.error, *f.native[:4], *f.python[:4], *_current(f)[:4]) for f in candidates}
    # With more failed ranks than tracebacks, there is no telling which rank printed which.
    if len(looks) != 1 or (sign.code > 0 and errors > len(candidates) and errors > 1):
        return None
    nameless.remove(candidates[0])
    return candidates[0]


def _is_a_victims_traceback(failure: Failure) -> bool:
    """Whether a traceback is about a lost peer, or breaks off before its error.

    It breaks off when a launcher ends the rank while that rank is still writing.
    """
    return failure.raised and (failure.role == "peer" or not failure.error)


def _is_the_command(sign: Exit) -> bool:
    """Whether the exit is that of the watched command itself.

    The command may be a launcher, whose error only passes on that of a process below it.
    """
    return sign.form == "observed" and sign.rank is None


def _current(failure: Failure) -> list[Frame]:
    return next((thread.frames for thread in failure.threads if thread.current), [])


def _note_kill(failure: Failure, sign: Exit) -> None:
    if sign.out_of_memory and (failure.oom_kill is None or sign.form == "kernel"):
        failure.oom_kill = sign
        failure.kernel_line = sign.message if sign.form == "kernel" else failure.kernel_line

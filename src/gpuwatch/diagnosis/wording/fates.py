"""How one process ended, and what to do about it."""

import re
import signal
from typing import assert_never

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.doubts import last_words
from gpuwatch.diagnosis.deaths.fates import faulted_frames, label, overflowed
from gpuwatch.diagnosis.story.signs import is_a_probe
from gpuwatch.diagnosis.wording import pods
from gpuwatch.diagnosis.wording.gpu_memory import shortage_in
from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.deaths import Ending, Failure, Fate
from gpuwatch.model.frames import shows
from gpuwatch.model.jobs import MappedFile
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import Exit, Raised
from gpuwatch.model.messages import gist
from gpuwatch.model.stacks import meaningful, user_frame
from gpuwatch.model.text import signal_name, size

_TRACE_IT = "Start it with `gpuwatch run -- CMD`, or set watch.attach, to get the stack."
_RERUN_IT = "The log has no stack. Rerun it under `gpuwatch run`, or with PYTHONFAULTHANDLER=1."
# Generic function names such as these are shared by many unrelated callers, so the user's calling
# line is given as well.
_TEMPLATE = re.compile(
    r"^(std|c10|pybind11|Eigen|at::(vec|internal))::|callback_fn|operator\(\)|lambda|_omp_fn|_loop"
)
_STAMPS = re.compile(r"^(?:\[[^\]]*\d[^\]]*\] *)+")
_ADVICE = {
    Kind.GPU_OOM: "Lower the batch size, or see with `nvidia-smi` whether the GPU is shared.",
    Kind.HOST_OOM: "Lower its host memory use (workers, prefetch, caches), or raise the limit.",
}


def advice_for(fate: Fate, aftermath: Aftermath, otherwise: str) -> str:
    if fate.kind is not Kind.CUDA_ERROR:
        return _ADVICE.get(fate.kind, otherwise)
    late = "A GPU reports a fault late, so this line is most likely an innocent later call."
    if "HIP" in fate.failure.message:
        return f"{late} Rerun with AMD_SERIALIZE_KERNEL=3 for the line."
    command = aftermath.job.command if aftermath.job.root is not None else ""
    return f"{late} To name the kernel: gpuwatch run --gpu-core-dump -- {command or 'COMMAND'}"


def error_line(failure: Failure) -> str:
    message = gist(failure.message)
    return f"{failure.error[:100]}: {message}" if message else failure.error[:200]


def _while_handling(failure: Failure) -> str:
    """A sentence on the first exception of a chain, which often has the reason."""
    first = failure.sign.first_of_chain if isinstance(failure.sign, Raised) else None
    if first is None or not first.message or first.message in failure.message:
        return ""
    site = user_frame(first.frames)
    place = f", from {site}" if site and site != failure.site else ""
    return f" It was raised while handling {first.error[:100]}: {gist(first.message, 200)}{place}."


def _where_the_stack_is(aftermath: Aftermath) -> str:
    return (
        "gpuwatch printed the rest in the job's output." if aftermath.job.under_run else _TRACE_IT
    )


def _was_logged(failure: Failure) -> bool:
    return isinstance(failure.sign, Raised) and failure.sign.logged and not failure.sign.uncaught


def _may_be_harmless(failure: Failure, aftermath: Aftermath) -> bool:
    """Whether a logged exception is of a kind that programs live through, and output follows it."""
    sign = failure.sign
    if not isinstance(sign, Raised) or not _was_logged(failure):
        return False
    went_on = any(log.name == sign.file and log.lines > sign.end for log in aftermath.logs)
    return sign.doubtful or (is_a_probe(sign) and went_on and aftermath.job.solo)


def words_for(fate: Fate, aftermath: Aftermath, *, several: bool) -> Words:
    """Words for how a process ended. The text is to follow that process's name."""
    failure, death = fate.failure, fate.failure.death
    match fate.ending:
        case _ if death is not None and death.evicted:
            return pods.evicted(death.evicted)
        case Ending.OUT_OF_MEMORY if (rank := aftermath.rank_of(failure)) and rank.pod:
            return pods.OOM_KILLED
        case Ending.RAISED if shortage := shortage_in(failure.message, failure.pid, aftermath):
            name = failure.error.rpartition(".")[2]
            return Words(f"raised {name}: {shortage.text}", shortage.advice)
        case Ending.RAISED if shows("hands_over_tensors", failure.python):
            return Words(
                f"lost a DataLoader worker as that handed over a batch ({error_line(failure)})",
                "The worker was killed or crashed. See dmesg for an OOM kill.",
            )
        case Ending.RAISED if _may_be_harmless(failure, aftermath):
            logged = (
                "The program caught and logged that exception, and exited with an error later, so "
                "it need not be the cause. See the end of its output."
            )
            return Words(f"failed after logging {error_line(failure)}", logged)
        case Ending.RAISED:
            fared = "was logged, and the job failed" if _was_logged(failure) else "was not caught"
            plain = f"The exception {fared}." + f" See {fate.frame}." * bool(fate.frame)
            advice = advice_for(fate, aftermath, plain) + _while_handling(failure)
            return Words(f"raised {error_line(failure)}", advice)
        case Ending.EXITED | Ending.VANISHED:
            advice = (
                "It printed no traceback. Look for a call of exit, or for its output elsewhere."
            )
            if death is not None and aftermath.job.stderr is None:
                hint = "" if death.traced else f" {_where_the_stack_is(aftermath)}"
                advice = f"See its output.{hint}"
            if death is not None and death.left_at is not None:
                advice = f"It left at {death.left_at} with no clean-up, as os._exit does."
            if fate.ending is Ending.VANISHED:
                return Words("exited and the kernel did not say how", advice)
            return Words(f"exited with status {failure.code}", advice)
        case Ending.OUT_OF_MEMORY:
            return Words(
                f"ran out of host memory{_limit(failure.oom_kill)} (OOM kill)",
                _ADVICE[Kind.HOST_OOM],
            )
        case Ending.KILLED:
            advice = (
                "Something outside it sent the signal: a person, a scheduler or a memory limiter."
            )
            if death is not None:
                advice += " gpuwatch saw no OOM kill by the kernel."
            elif fate.signal == signal.SIGKILL:
                advice += (
                    " Most often it is the kernel's OOM killer: analyze the output of dmesg with "
                    "this log."
                )
            verb = "were" if several else "was"
            return Words(f"{verb} killed by {signal_name(fate.signal or 0)}", advice)
        case Ending.CRASHED:
            text, advice = _crash(fate, aftermath)
            said = None if failure.message else last_words(failure, aftermath)
            if said is not None:
                text += f', after it logged "{gist(_STAMPS.sub("", said.text), 160)}"'
            return Words(text, advice)
        case Ending.STOOD_STILL:
            return Words("stood still", "See what it waits for in its stacks.")
        case _:
            assert_never(fate.ending)


def _limit(kill: Exit | None) -> str:
    if kill is not None and kill.form in ("slurm", "srun"):
        return ", at the limit of its Slurm job"
    if kill is None or kill.cgroup is None:
        return ""
    return f", at the limit of {f'cgroup {kill.cgroup}' if kill.cgroup else 'its cgroup'}"


def _crash(fate: Fate, aftermath: Aftermath) -> Words:
    failure, frames = fate.failure, faulted_frames(fate.failure)
    traced = failure.death is not None and failure.death.stack is not None
    text = "crashed" + (f" with {signal_name(fate.signal)}" if fate.signal else "")
    if fate.kind is not Kind.CRASH:
        said = shortage_in(failure.message, failure.pid, aftermath)
        said = said or Words(gist(failure.message), advice_for(fate, aftermath, ""))
        return Words(f"aborted on {said.text}", said.advice)
    if fate.signal == signal.SIGBUS:
        file = failure.death.fault_file if failure.death else None
        if (
            file.path.startswith("/dev/shm/") and not _was_cut(file)
            if file
            else "dataloader" in failure.forms
        ):
            return Words(text, _about_shm(failure, aftermath, sure=file is not None))
        if file is not None:
            place = f", at {own}" if (own := user_frame(frames)) else ""
            return Words(f"{text} in the mapped file {file.path}{place}", _about_file(file))
    if "dataloader" in failure.forms and not traced:
        advice = "The worker printed no stack. Rerun with num_workers=0, or under `gpuwatch run`."
        return Words(text, advice)
    if fate.frame and meaningful(frames) and label(fate.frame) != "?":
        text += f" in {label(fate.frame)}"
        if _TEMPLATE.search(label(fate.frame)) and (own := user_frame(frames)):
            text += f", called from {own}"
    elif failure.message and fate.signal == signal.SIGABRT:
        text += f": {gist(failure.message)}"
    functions = " ".join(frame.function or "" for frame in frames)
    if overflowed(frames):
        advice = "The thread ran out of stack. Look for unbounded recursion in the repeated frames."
        return Words(f"{text} (stack overflow)", advice)
    if "pthread_exit" in functions or "PyThread_exit_thread" in functions:
        advice = "A thread was still in native code when Python exited. Join all threads first."
    elif re.search(r"\bexit\b|__run_exit_handlers|__cxa_finalize", functions):
        advice = (
            "It crashed in a destructor after main returned. Shut the library down before exit."
        )
    elif failure.message and fate.signal == signal.SIGABRT:
        thrown = failure.forms & {"terminate", "watchdog"}
        lead = "A C++ exception was not caught" if thrown else "It aborted itself"
        advice = f"{lead}: {gist(failure.message, 300)}"
    elif failure.stack is None and failure.death is None:
        advice = _RERUN_IT
    elif failure.stack is None:
        advice = _gloo_hint(fate, aftermath) + _where_the_stack_is(aftermath)
    else:
        # Only the tracer can show that a thread runs no Python. A crash handler that prints native
        # frames leaves out Python's in any case.
        caller = ", on a thread that runs no Python" if traced else ""
        caller = f", called from {own}" if (own := user_frame(frames)) else caller
        then = "Check that call's arguments. If they are right, report" if own else "Report"
        advice = f"The fault is in native code{caller}. {then} it to the library's authors."
    return Words(text, advice)


def _was_cut(file: MappedFile) -> bool:
    return file.size is not None and file.offset >= file.size


def _about_file(file: MappedFile) -> str:
    access = f"It touched byte {file.offset:,} of the file"
    if _was_cut(file):
        return (
            f"{access}, which now has {file.size:,} bytes: it was truncated or rewritten while "
            "mapped. Write a new file and rename it instead."
        )
    return (
        f"{access}, which the file system could not supply. It was cut short or replaced, or its "
        "disk is full or failing."
    )


def shm_size(failure: Failure | None, aftermath: Aftermath) -> str:
    """A clause with the size of /dev/shm, to follow its name. Empty if no watch saw the size."""
    rank = (failure and aftermath.rank_of(failure)) or next(iter(aftermath.job.ranks), None)
    total = (failure and failure.death and failure.death.shm_bytes) or (rank and rank.shm_bytes)
    return f": it has {size(total)}" if total else ""


def _about_shm(failure: Failure, aftermath: Aftermath, *, sure: bool) -> str:
    lead = f"{'' if sure else 'Most often '}/dev/shm is full{shm_size(failure, aftermath)}"
    return f"{lead}. Enlarge it (docker run --shm-size), or use fewer workers or smaller batches."


def _gloo_hint(fate: Fate, aftermath: Aftermath) -> str:
    if (death := fate.failure.death) is None or fate.signal != signal.SIGABRT:
        return ""
    last = (rank.last_collective for rank in aftermath.job.ranks if rank.pid != death.pid)
    call = next((e for e in last if e and not e.on_gpu and abs(death.at - e.at) < 2), None)
    if call is None:
        return ""
    return (
        f"Its peers were in {call.op} #{call.seq} with {call.size or 'no data'}, and gloo aborts "
        "a rank that passes a smaller size or dtype than they do. "
    )

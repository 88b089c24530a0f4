"""What other programs' error messages mean, for the readers and the rules alike."""

import re
import signal
from typing import Literal

from gpuwatch.model.kinds import Kind
from gpuwatch.model.secrets import without_secrets

Role = Literal["own", "mismatch", "timeout", "startup", "peer", "relay", "interrupt"]

SIGNAL_TEXTS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Trace/breakpoint trap": signal.SIGTRAP,
    "Killed": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
}
SIGNAL_TEXT = "|".join(SIGNAL_TEXTS)
WORKER_KILLED = re.compile(
    r"DataLoader (?:worker|process) \(pid (\d{1,8})\) (?:exited )?"  # torch, and Paddle
    rf"is killed by signal: ({SIGNAL_TEXT})"
)
WORKER_EXITED = re.compile(r"DataLoader worker \(pid (\d{1,8})\) exited .*? exit code (\d{1,3})")
LOST_CONNECTION = re.compile(r"Connection\w+Error|BrokenPipeError|EOFError|FileNotFoundError")
GPU_TROUBLE = re.compile(
    r"(?:CUDA|HIP) (?:error: |out of memory)|CU(?:BLAS|DNN)_STATUS_|\[CUDA\]: "
)
# A batch script goes on after these, so they are harmless if its program then gets to work.
ENVIRONMENT_TROUBLE = re.compile(
    r"^Lmod has detected|modulefile|^Conda\w*Error|^EnvironmentNameNotFound|^CommandNotFoundError"
    r"|\b(?:module|conda|activate): (?:command not found|No such file)"
)

_TRANSPORT = re.compile(r"gloo|NCCL|nccl|TCPStore|c10d|Dist(?:Network|Backend|Store)Error")
_ROLES: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("interrupt", re.compile(r"^[\w.]*(?:KeyboardInterrupt|SignalException|BdbQuit)\b")),
    (
        "relay",
        re.compile(
            r"^[\w.]*(?:ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError"
            r"|BrokenProcessPool"
            r"|PapermillExecutionError|RayActorError|ActorDiedError|WorkerCrashedError|EngineDeadError|SystemExit)\b"
            r"|DataLoader worker \(pid\(s\) [\d, ]+\) exited unexpectedly|by signal: Terminated"
            r"|Engine core initialization failed|Horovod detected that one or more processes"
            r"|WorkerProc initialization failed|Engine process failed to start"
            r"|Worker failed with error .*please check the stack trace above"
            r"|^RuntimeError: (?:cancelled$|Pin memory thread exited)|Training failed due to worker"
        ),
    ),
    (
        "mismatch",
        re.compile(
            r"op\.preamble\.length <= op\.nbytes|op\.nread == op\.preamble\.nbytes"
            r"|Detected mismatch between collectives|Message truncated ?: received \d+ bytes"
        ),
    ),
    (
        "timeout",
        re.compile(
            r"Timed out waiting \d+ms for (?:recv|send)|caught collective operation timeout"
            r"|failed to pass monitoredBarrier|successfully reached monitoredBarrier"
            r"|Application timeout caused pair closure|watchdog got stuck for"
            r"|NCCL operation timed out|Work timed out during finalize"
        ),
    ),
    (
        "startup",
        re.compile(
            r"Timed out after \d+ seconds waiting for clients|The client socket has timed out"
            r"|Timed out initializing process group|RendezvousTimeoutError"
            r"|(?:wait timeout after \d+ms, keys|store->get\S* got error: Socket Timeout)"
        ),
    ),
)
_PEER = re.compile(
    r"(?:closed|reset) by (?:remote )?peer|Broken pipe|Connection refused|ncclRemoteError"
    r"|remote process exited|communicator was aborted|[Ff]ailed to recv, got 0 bytes|Socket closed"
    r"|gloo/transport/\S+\] (?:Read error|writev|Unexpected poll)"
)

_LOST_COORDINATOR = re.compile(
    r"^[\w.]*Rendezvous(?:Connection|Closed)Error|JAX distributed service detected fatal"
)

_KINDS = (
    (Kind.HOST_OOM, re.compile(r"node running low on memory|More than \S+ of the memory on node")),
    (Kind.GPU_OOM, re.compile(r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory")),
    (
        Kind.CUDA_ERROR,
        re.compile(
            r"AcceleratorError|(CUDA|HIP) error|CUBLAS_STATUS|CUDNN_STATUS"
            r"|cuDNN error|device-side assert"
            r"|Triton Error \[(CUDA|HIP)\]"
        ),
    ),
)


# The parts of error messages that say nothing about the cause.
_BOILERPLATE = re.compile(
    r"\[enforce fail at \S+\] \.? ?|\[(?:\.\.|/)\S+:\d+\] ?|\[PG [^\]]{1,100}\] ?| in: \S+:\d+(?=,)"
    r"| \(run with NCCL_DEBUG[^)]*\)|,? NCCL version [\d.]+|Last error:\s*$"
    r"| - please report this issue to the NCCL developers|nccl[A-Z]\w+: (?:e\.g\.|[^.])*\."
    r"|This is typically caused by.*|(?:CUDA|HIP) kernel errors might be.*|Search for `cudaError.*"
    r"|Exception raised from.*|Process group watchdog thread terminated with exception: "
)
_SENTENCE_END = re.compile(r"(?<=[^\s.]{2}[.!?]) +(?=[A-Z`'\"(])")
_REFERRAL = re.compile(
    r"https?://|^(?:Please|See|For (?:more|further|debugging)|Refer|Visit|Check out|Learn more)\b"
    r"|^(?:Set TORCH|Compile with|You can suppress|If .{0,60}(?:bug|persists|issue))"
)
# Names, quoted values and figures are what tell one error from the next.
_PARTICULAR = re.compile(r"\S*(?:\w_\w|::|\w\.\w|/|\d|['`\"]\w)\S*")


def gist(message: str, limit: int = 280) -> str:
    """An error message without its boilerplate, shortened to about `limit` characters.

    A long message keeps the sentences that have the most names, quoted values and figures.
    """
    text = " ".join(_BOILERPLATE.sub("", without_secrets(message)).split()) or message
    if len(text) <= limit:
        return text
    sentences = _SENTENCE_END.split(text)

    def worth(place: int) -> tuple[bool, float]:
        named = len(_PARTICULAR.findall(sentences[place]))
        referral = place > 0 and _REFERRAL.search(sentences[place]) is not None
        return not referral, min(named, 3) + 1.5 * (place == 0) - place / 10

    best, *others = sorted(range(len(sentences)), key=worth, reverse=True)
    kept, room = [best], limit - len(sentences[best])
    if room < 0:
        head, tail = sentences[best][: limit * 2 // 3], sentences[best][-(limit // 3) :]
        return f"{head.rpartition(' ')[0] or head} ... {tail.partition(' ')[2] or tail}"
    for place in others:
        if worth(place)[0] and (needed := len(sentences[place]) + len(" ... ")) <= room:
            kept, room = [*kept, place], room - needed
    return " ".join("... " * (n > 0 and n - 1 not in kept) + sentences[n] for n in sorted(kept))


def without_particulars(message: str) -> str:
    """A message without its names, quoted values and figures, which vary between its repeats."""
    return " ".join(_PARTICULAR.sub("", message[:300]).split())


def role_of(error: str, message: str) -> Role:
    """Whether an error is a process's own, or what another's failure did to it."""
    text = f"{error}: {message}"
    if role := next((role for role, words in _ROLES if words.search(text)), None):
        return role
    if _LOST_COORDINATOR.search(text):
        return "peer"
    return "peer" if _PEER.search(text) and _TRANSPORT.search(text) else "own"


def kind_of(error: str, message: str, default: Kind) -> Kind:
    text = f"{error}: {message}"
    return next((kind for kind, words in _KINDS if words.search(text)), default)


def signal_named(name: str) -> int | None:
    number = signal.Signals.__members__.get(name)
    return None if number is None else int(number)

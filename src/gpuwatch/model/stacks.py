"""Stacks, innermost frame first, and the choice of the frame worth showing."""

import functools
import os
import re
from collections.abc import Iterable, Sequence

from msgspec import UNSET, UnsetType

from gpuwatch.model.secrets import Masked

_STDLIB = re.compile(r"^<(frozen|shim)|/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_PACKAGE = re.compile(r"/(?:site|dist)-packages/([^/]+)")
# The functions and lines of code that multiprocessing generates: the script with which it starts
# each worker that it spawns, and the methods in which a Manager's queue waits.
_GENERATED = {("<module>", 1), ("get", 2), ("put", 2), ("join", 2)}
_RUNTIME_LIBRARY = re.compile(
    r"(libc|libpthread|libstdc\+\+|libc\+\+|libc\+\+abi|libgcc_s|libunwind|ld-linux|ld-musl)"
    r"[.-]|\[vdso"
)
# Functions of the C runtime, by which its frames are recognised when they name no library.
_RUNTIME_FUNCTION = re.compile(
    r"(__GI_|__libc_|__pthread_kill|__assert|__restore_rt|__sigaction|__funlockfile|_L_unlock)\w*"
    r"|__(mem|str)\w+|raise|gsignal|abort|killpg|pthread_kill|malloc_printerr|_int_\w+"
)
_DEATH_HELPER = re.compile(
    r"faulthandler_|ucs_(handle_error|error_signal|debug_handle|fatal_error)|__cxa_|__cxxabiv1::"
    r"|__gnu_cxx::__verbose|__clang_call_terminate|std::terminate|_Unwind_|__gxx_personality"
    r"|c10::detail::(torchCheckFail|torchInternalAssertFail|terminate_handler)|c10::Error::"
    r"|.*FailureSignalHandler|_Py_DumpStack|c10::cuda::c10_cuda_check|dmlc::(StackTrace|LogMessage)"
)
_PRINTER = re.compile(r"_Py_DumpStack|ucs_|opal_|segfault_logger|.*[Ss]ignalHandler|.*StackTrace")
_LIBC = re.compile(r"lib(?:c|pthread|system_platform)[.-]")
_TRAMPOLINES = (None, "__restore_rt", "__sigaction", "killpg", "_sigtramp")


class Frame(Masked, frozen=True):
    """A stack frame, Python or native.

    A Python frame has a `file`. A native frame has a `library`, which is "" if a log does not name
    it.
    """

    function: str | None = None
    file: str | None = None
    line: int | None = None
    library: str | None = None
    offset: int | None = None
    # The line's text, kept only for a notebook's cell, which has no file to look in.
    source: str | UnsetType = UNSET

    @property
    def is_python(self) -> bool:
        return self.file is not None and self.library is None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file or '?')}:{self.line or '?'}"

    def __str__(self) -> str:
        if self.file is not None:
            return (
                f"{self.place} `{self.source}`"
                if self.source
                else f"{self.place} in {self.function}"
            )
        if self.function and self.library == "":
            return short_symbol(self.function)
        library = os.path.basename(self.library or "unknown code")
        if self.function:
            return f"{short_symbol(self.function)} ({library})"
        return library if self.offset is None else f"{library}+{self.offset:#x}"


class ThreadStack(Masked, frozen=True):
    tid: int | None
    name: str | None = None
    faulted: bool = False
    holds_gil: bool = False
    frames: tuple[Frame, ...] = ()


class ProcessStack(Masked, frozen=True):
    rank: int | None
    pid: int | None
    threads: tuple[ThreadStack, ...] = ()
    host: str | None = None
    child: bool = False  # a worker of `rank`, not the rank itself
    note: str | None = None  # what is missing, and why


@functools.lru_cache(4096)
def short_symbol(symbol: str) -> str:
    """A C++ name without its return type, argument list and template arguments."""
    symbol = symbol.replace("(anonymous namespace)::", "")[:20000]
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)( const)?", "", symbol)) != symbol:
        symbol = shorter
    name, operator, rest = re.sub(r"::operator(?=$|::)", "::operator()", symbol).partition(
        "operator"
    )
    # What stands before the last space is a template's return type.
    return (name.strip().rpartition(" ")[2] + operator + rest).strip() or symbol


def is_stdlib(file: str) -> bool:
    return _STDLIB.search(file) is not None


@functools.lru_cache(4096)
def is_user_file(file: str) -> bool:
    return not is_stdlib(file) and _PACKAGE.search(file) is None


def is_user_frame(frame: Frame) -> bool:
    generated = frame.file == "<string>" and (frame.function, frame.line) in _GENERATED
    own = frame.library is None and frame.file is not None and is_user_file(frame.file)
    return own and not generated


def is_plumbing(frame: Frame) -> bool:
    """Whether a frame only passes a call on: it is in the standard library, torch or a wrapper."""
    file, function = frame.file or "", frame.function or ""
    wraps = re.fullmatch(r"_*(wrapp(er|ed)\w*|inner|decorat\w+|__call__|<\w+comp>)", function)
    return is_stdlib(file) or "/torch/" in file or wraps is not None


def user_frame(frames: Iterable[Frame]) -> Frame | None:
    """The line to look at in a hang: the innermost frame of the user's own code."""
    python = [(f, f.file) for f in frames if f.file is not None and f.library is None]
    # An installed application's only "own" frame is its console script, which says nothing.
    own = (f for f, file in python if is_user_frame(f) and "/bin/" not in file[-40:])
    installed = (f for f, file in python if not is_stdlib(file) and "/torch/" not in file)
    return next(own, None) or next(installed, None) or next((f for f, _ in python), None)


def meaningful(frames: Sequence[Frame]) -> list[Frame]:
    """A crashed thread's frames without libc, the C++ runtime and signal handlers."""
    return [
        frame
        for frame in frames
        if not _RUNTIME_LIBRARY.match(os.path.basename(frame.library or ""))
        and not (frame.library is not None and _DEATH_HELPER.match(frame.function or ""))
        and not (frame.library == "" and _RUNTIME_FUNCTION.fullmatch(frame.function or "abort"))
        and (frame.library is not None or frame.file)
    ]


def below_handlers(frames: Sequence[Frame]) -> list[Frame]:
    """A stack without the frames of the signal handlers that printed it.

    The handlers' frames end at libc's signal trampoline.
    """
    for at, frame in enumerate(frames[:8]):
        if _LIBC.match(os.path.basename(frame.library or "")) and frame.function in _TRAMPOLINES:
            # A handler that raises the signal again leaves a second trampoline.
            again = [i for i in range(at, min(at + 7, len(frames))) if frames[i] == frame]
            return list(frames[again[-1] + 1 :])
        if frame.function and not _PRINTER.match(frame.function):
            break
    return list(frames)

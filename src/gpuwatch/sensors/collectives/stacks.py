"""A rank's stacks as a source of collectives: whether it is inside a call, and with whom."""

import os
import re
import struct

from msgspec.structs import replace

from gpuwatch.model.collectives import C10D_FILE
from gpuwatch.model.frames import has_a_request
from gpuwatch.model.jobs import EXIT_HOOK, Call, RankState
from gpuwatch.model.stacks import is_stdlib, is_user_frame
from gpuwatch.sensors import jax
from gpuwatch.sensors.collectives.source import CollectiveSource, Sample
from gpuwatch.sensors.cpython.handlers import Requests
from gpuwatch.sensors.cpython.instances import is_true, members
from gpuwatch.sensors.cpython.interpreter import PyFrame, PyThread
from gpuwatch.sensors.cpython.places import Places, own_frames
from gpuwatch.sensors.target import Group, Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

_RENDEZVOUS = ("init_process_group", "new_group", "split_group", "_new_group_with_tag")
_CONNECTING = re.compile(r"_new_process_group_helper|_create_\w+_process_group|split_group")
_COLLECTIVE = re.compile(
    r"_?(all_reduce|all_gather|all_to_all|broadcast|reduce|gather|scatter|barrier)"
)
_BATCHES = ("batch_isend_irecv", "_coalescing_manager")
_OTHER_LIBRARIES = re.compile(
    r"/(device_communicators/(pynccl\w*|custom_all_reduce)\.py|cupyx/distributed/|horovod/|mpi4py/)"
)

_EVENT_LOOP = Call("collective", "ucxx", certain=False)


class StackSource(CollectiveSource):
    """Finds the communication call that a rank is in from its threads' stacks.

    It also picks the lead thread, which drives the job. Under Ray that is not the main thread.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._places, self._requests = Places(), Requests()
        self._coroutine: int | None = None  # the place at which a coroutine was last seen running
        self._yielded = False  # whether the event loop has since been seen outside that coroutine

    def read(self, sample: Sample) -> None:
        if sample.moving:
            return
        target, newest = self.target, sample.state.last_collective
        threads = self._requests.added_to(target.python_threads(), target.python)
        site = {(f.file, f.function) for f in newest.frames} if newest else set()

        def claim(pair: tuple[PyThread, Call | None]) -> tuple[bool, int, bool, bool, bool]:
            thread, call = pair
            stack = [each.frame for each in thread.frames]
            own = list(filter(is_user_frame, stack))
            shared = sum((f.file, f.function) in site for f in own)
            return (
                bool(call and call.certain),
                shared,
                bool(own),
                has_a_request(stack),
                thread.tid == target.pid,
            )

        calls = ((thread, _call_of(target, thread)) for thread in threads)
        lead, call = max(calls, key=claim, default=(None, None))
        if call is None and self._is_leaving(threads, sample.before):
            call = Call("teardown", "interpreter shutdown")
        elif call is None and _is_in_exit_hook(target, threads):
            call = EXIT_HOOK
        looping = lead is not None and any(f.code.name == "run_forever" for f in lead.frames)
        if lead is not None and looping and target.has_library("libucxx"):
            call = self._polling(lead, call)
        sample.threads = sorted(threads, key=lambda thread: thread is not lead)
        sample.state = replace(sample.state, call=call)

    def _is_leaving(self, threads: list[PyThread], before: RankState) -> bool:
        """Whether the main thread has left Python for good.

        It is then running finalisers or static destructors.
        """
        main = [thread for thread in threads if thread.tid == self.target.pid]
        seen_running = bool(before.groups or before.collectives)
        return seen_running and self.target.python is not None and not any(t.frames for t in main)

    def _polling(self, lead: PyThread, call: Call | None) -> Call | None:
        """Returns `call`, or a wait in the event loop if a coroutine is polling ucxx.

        A coroutine that polls is resumed all the time, so it is often caught running. It is
        recognised by being back at the same place after it has yielded.
        """
        if call is None:
            place = self._places.of(self.target.python, own_frames(lead.frames))
            if place == self._coroutine and self._yielded:
                return _EVENT_LOOP
            self._coroutine, self._yielded = place, False
        else:
            self._yielded = True
        return call


def _is_in_exit_hook(target: Target, threads: list[PyThread]) -> bool:
    """Whether the main thread is still running Python code after the script has ended."""
    main = next((thread.frames for thread in threads if thread.tid == target.pid), None)
    if not main or main[-1].code.name in ("<module>", "_run_module_as_main") or not target.python:
        return False
    try:
        ending = target.python.module_global("threading", "_SHUTTING_DOWN")
        return is_true(target.python.objects, ending)
    except UnreadableError:
        return False


def _call_of(target: Target, thread: PyThread) -> Call | None:
    try:
        return _from_python(target, thread) or _from_native(target, thread)
    except (UnreadableError, OSError):
        return None


def _from_python(target: Target, thread: PyThread) -> Call | None:
    if not thread.frames:
        return None
    innermost = thread.frames[0]
    c10d = [frame for frame in thread.frames if frame.code.file.endswith(C10D_FILE)]
    for frame in reversed(c10d):
        if frame.code.name in _RENDEZVOUS:
            connecting = _CONNECTING.fullmatch(innermost.code.name) is not None
            makes = _new_group(target, c10d)
            return Call("rendezvous", frame.code.name, connecting=connecting, makes=makes)
        if frame.code.name == "destroy_process_group":
            return Call("teardown", frame.code.name)
    if c10d and c10d[0] is innermost and (call := _communication(target, c10d)):
        return call
    if target.has_library(*jax.LIBRARIES) and (call := jax.call_of(target, thread)):
        return call
    if _OTHER_LIBRARIES.search(innermost.code.file):
        return Call("collective", innermost.code.name)
    codes = (frame.code for frame in reversed(thread.frames if thread.tid == target.pid else ()))
    exiting = (c for c in codes if c.name in ("_shutdown", "_exit_function") and is_stdlib(c.file))
    if code := next(exiting, None):
        return Call("teardown", f"{os.path.basename(code.file)[:-3]}.{code.name}")
    if target.has_library("libucxx") and _in_event_loop(thread):
        return _EVENT_LOOP
    return None


def _new_group(target: Target, c10d: list[PyFrame]) -> tuple[str, tuple[int, ...]] | None:
    """The name and ranks of the group that is being created, if any.

    They are read from the frame's variables, as torch lists a group only once all of its ranks have
    joined.
    """
    frame = next((each for each in c10d if each.code.name == "_new_group_with_tag"), None)
    if frame is None or (python := target.python) is None:
        return None
    own, objects = python.locals(frame), python.objects
    if not own.get("group_name") or not own.get("ranks"):
        return None
    ranks = map(objects.small_int, members(objects, own["ranks"]))
    return objects.text(own["group_name"]), tuple(rank for rank in ranks if rank is not None)


def _communication(target: Target, c10d: list[PyFrame]) -> Call | None:
    """The collective or transfer that a thread is in, if any.

    `c10d` are the thread's frames in torch.distributed. The first must be its innermost frame.
    """
    frame, name = c10d[0], c10d[0].code.name
    if name in ("send", "recv"):
        return Call("p2p", name, _peer(target, frame))
    if batch := next((f for f in reversed(c10d) if f.code.name in _BATCHES), None):
        return Call("collective", batch.code.name, recorded=True, group=_group_name(target, batch))
    if name in ("isend", "irecv"):  # these block only while NCCL connects the two ranks
        return Call("p2p", name[1:], _peer(target, frame), recorded=True)
    if _COLLECTIVE.match(name):
        return Call("collective", name, recorded=True, group=_group_name(target, frame))
    return Call("collective", name) if name == "monitored_barrier" else None


def _in_event_loop(thread: PyThread) -> bool:
    """Whether the thread is inside asyncio or ucxx, with none of the job's own code running."""
    for frame in thread.frames:
        if frame.code.name == "run_forever":
            return True
        if not is_stdlib(frame.code.file) and "/ucxx/" not in frame.code.file:
            return False
    return False


def _peer(target: Target, frame: PyFrame) -> int | None:
    assert target.python is not None
    python = target.python
    name = "src" if frame.code.name.endswith("recv") else "dst"
    if (peer := python.objects.small_int(python.local(frame, name))) is not None:
        return peer
    index = python.objects.small_int(python.local(frame, f"group_{name}"))
    if index is None or (group := _group(target, frame)) is None:
        return None
    return group.ranks[index] if index < len(group.ranks) else None


def _group(target: Target, frame: PyFrame) -> Group | None:
    assert target.python is not None
    groups, given = target.groups(), target.python.local(frame, "group")
    return next(
        (group for group in groups if group.address == given), groups[0] if groups else None
    )


def _group_name(target: Target, frame: PyFrame) -> str | None:
    return group.name if (group := _group(target, frame)) else None


def _from_native(target: Target, thread: PyThread) -> Call | None:
    """The native wait, such as `work.wait()`, that the thread is blocked in, if any.

    Such a call has no Python frame, but its return address is near the top of the native stack.
    """
    if not target.waits or thread.tid is None or not thread.frames:
        return None
    if is_stdlib(thread.frames[0].code.file):
        return None
    blocked = procfs.syscall(target.pid, thread.tid)
    if blocked is None or blocked.name not in ("futex", "nanosleep", "clock_nanosleep"):
        return None
    top = target.memory.read(blocked.stack_pointer, 640)
    for (word,) in struct.iter_unpack("<Q", top):
        for span, name in target.waits.items():
            if word in span:
                return Call("collective" if name == "wait" else "p2p", name)
    return None

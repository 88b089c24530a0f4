"""Waits on a descriptor or a path: locks, pipes, sockets, terminals and file systems."""

import contextlib
import itertools
import os
import re
import stat
import struct
from collections.abc import Iterator

from msgspec.structs import replace

from gpuwatch.model.frames import shows
from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.subjects import Process, Step, Thread
from gpuwatch.sensors.cpython.instances import type_name
from gpuwatch.system import descriptors, sockets, userfiles
from gpuwatch.system.descriptors import Descriptor
from gpuwatch.system.memory import UnreadableError
from gpuwatch.system.procfs import Syscall

_READS = ("read", "readv", "pread", "preadv", "recvfrom", "recvmsg", "accept", "accept4")
_WRITES = ("write", "writev", "pwrite", "pwritev", "sendto", "sendmsg", "sendfile", "connect")
_POLLS = ("poll", "ppoll", "select", "pselect", "epoll_wait", "epoll_pwait")
_ASKS = ("fstat", "getdents")
_FLUSHES = ("fsync", "fdatasync", "ftruncate", "fallocate")
_BY_PATH = ("open", "stat", "lstat", "access", "mkdir", "rename", "unlink", "statfs")
_BY_PATH_AT = ("openat", "fstatat", "statx", "faccessat", "mkdirat", "renameat", "unlinkat")
_WAITING_LOCKS = (7, 38)  # fcntl's F_SETLKW and F_OFD_SETLKW
_POLL_OUT, _CURRENT_FOLDER = 4, -100
_SOON = 5.0  # seconds. A socket with a longer timeout than this is treated as having none.
_MOST_WATCHED, _MOST_THREADS, _OUTERMOST = 8, 64, 6
_MOST_CONNECTIONS = 64
_SOCKET_FD = 16  # the offset of the descriptor in a Python socket object


def wait_on_file(thread: Thread, call: Syscall) -> Step | None:
    process, first = thread.process, _as_int(call.arguments[0])
    if call.name == "flock" or (call.name == "fcntl" and call.arguments[1] in _WAITING_LOCKS):
        locked = descriptors.descriptor(process.pid, first)
        holder = lock_holder(process, locked.link, os.stat(locked.path).st_ino)
        return Step(Obstacle(Blocker.FILE_LOCK, locked.link), holder)
    if call.name in (*_READS, *_WRITES, *_ASKS, *_FLUSHES):
        opened = descriptors.descriptor(process.pid, first)
        return _on_descriptor(process, opened, writing=call.name in (*_WRITES, *_FLUSHES))
    if call.name in (*_BY_PATH, *_BY_PATH_AT):
        return _on_path(process, call)
    return _among_several(process, call)


def connections_awaited(thread: Thread) -> list[sockets.Socket]:
    """The connections that a thread is blocked on, unless it also listens for clients."""
    process, call = thread.process, thread.syscall()
    if call is None or call.name not in (*_READS, *_WRITES, *_POLLS):
        return []
    watched = _watched(process, call) if call.name in _POLLS else [(call.arguments[0], False)]
    links = set()
    for fd, _ in itertools.islice(watched, _MOST_CONNECTIONS):
        with contextlib.suppress(OSError):  # it has just been closed
            links.add(descriptors.descriptor(process.pid, _as_int(fd)).link)
    if not any(link.startswith("socket:") for link in links):
        return []
    found = [each for each in process.sockets if f"socket:[{each.inode}]" in links]
    return [] if any(each.state == sockets.LISTENING for each in found) else found


def _as_int(word: int) -> int:
    return int.from_bytes(word.to_bytes(8, "little")[:4], "little", signed=True)


def lock_holder(process: Process, path: str, inode: int) -> Thread | None:
    """The main thread of the process that holds the file's lock.

    The pid in /proc/locks is not enough, as a lock lives on in that process's children, and inode
    numbers repeat across mounts.
    """
    if not (takers := [lock.pid for lock in descriptors.locks() if lock.inode == inode]):
        return None
    pids = dict.fromkeys([*takers, *process.host.nearest_first(process.pid), process.pid])
    named = (each for each in descriptors.openers(path, pids) if "\nlock:" in each.info())
    # The pid in /proc/locks is the fallback, as a container has the file under another path, and
    # another user's descriptors may be hidden.
    return process.host.first_of(each.pid for each in named) or process.host.first_of(takers)


def _on_descriptor(
    process: Process, opened: Descriptor, *, writing: bool, timed: bool = False
) -> Step | None:
    link = opened.link
    if link.startswith("socket:"):
        return _on_socket(process, int(link[8:-1]), writing=writing, timed=timed)
    if link.startswith(("/dev/pts/", "/dev/tty", "/dev/console")):
        return Step(Obstacle(Blocker.TERMINAL, link, writing=writing))
    mount = descriptors.mount_of(process.pid, link) if link.startswith("/") else None
    remote = mount is not None and mount.is_remote
    if link.startswith("pipe:") or (not remote and stat.S_ISFIFO(os.stat(opened.path).st_mode)):
        return _on_pipe(process, opened, writing=writing, timed=timed)
    if mount is None:
        return None
    return Step(Obstacle(Blocker.FILE, link, writing=writing, mount=str(mount)))


def _on_pipe(process: Process, opened: Descriptor, *, writing: bool, timed: bool) -> Step:
    pids = [*process.host.nearest_first(process.pid), process.pid]
    ends = descriptors.openers(opened.link, pids)
    holder = process.host.first_of(e.pid for e in ends if e.is_open_for(writing=not writing))
    streams = ("standard input", "standard output", "standard error")
    name = streams[opened.fd] if opened.fd < len(streams) else opened.link
    is_fed = opened.fd == 0 and not writing
    return Step(
        Obstacle(Blocker.PIPE, name, writing=writing, timed=timed, for_requests=is_fed), holder
    )


def _on_socket(process: Process, inode: int, *, writing: bool, timed: bool) -> Step:
    table = process.sockets
    if (own := next((each for each in table if each.inode == inode), None)) is None:
        return Step(Obstacle(Blocker.SOCKET, writing=writing, timed=timed))
    ports = {each.local.port for each in table if each.state == sockets.LISTENING}
    # The socket is listening, or is a client's connection that the process is reading from.
    if not own.remote.port or (own.local.port in ports and not writing):
        link = Obstacle(Blocker.SOCKET, str(own.local), stage="listening", timed=timed)
        return Step(replace(link, for_requests=True))
    other = next((s for s in table if (s.local, s.remote) == (own.remote, own.local)), None)
    unread = own.unsent + (other.unread if other else 0)
    stage = "connecting" if own.state == sockets.CONNECTING else None
    if other is not None and not other.inode:
        listeners = (s for s in table if s.state == sockets.LISTENING)
        other = next((s for s in listeners if s.local.port == own.remote.port), None)
        stage = "unaccepted"
    holder = None
    if other is not None:
        # A server's children inherit its socket, so the oldest process is the one to name.
        end = next(descriptors.openers(f"socket:[{other.inode}]", process.host.stats), None)
        holder = process.host.first_of([end.pid]) if end else None
        holder = _handler_of(holder, end.fd) if holder and end and not stage else holder
    found = Obstacle(Blocker.SOCKET, str(own.remote), writing=writing, stage=stage, timed=timed)
    return Step(replace(found, unread=unread), holder)


def _handler_of(server: Thread, fd: int) -> Thread:
    """The thread of a server that has the connection `fd` in a variable, or else its main one."""
    if (python := server.process.interpreter) is None:
        return server
    for thread in server.others()[:_MOST_THREADS]:
        with contextlib.suppress(UnreadableError):
            # A handler is given its connection as it starts, so the outermost frames have it.
            for at in (
                v for f in thread.py_frames[-_OUTERMOST:] for v in python.locals(f).values()
            ):
                is_a_socket = at and type_name(python.objects, at) in ("socket", "SSLSocket")
                if is_a_socket and _as_int(python.objects.memory.word(at + _SOCKET_FD)) == fd:
                    return thread
    return server


def _on_path(process: Process, call: Syscall) -> Step | None:
    assert process.target is not None
    relative = call.name in _BY_PATH_AT
    raw = process.target.memory.read_some(call.arguments[relative], 4096)
    path = os.fsdecode(raw.partition(b"\0")[0])
    if relative and (folder := _as_int(call.arguments[0])) != _CURRENT_FOLDER:
        path = os.path.join(descriptors.descriptor(process.pid, folder).link, path)
    path = userfiles.absolute(process.pid, path)
    if (mount := descriptors.mount_of(process.pid, path)) is None:
        return None
    with contextlib.suppress(OSError):
        if not mount.is_remote and stat.S_ISFIFO(userfiles.status(process.pid, path).st_mode):
            return Step(Obstacle(Blocker.PIPE, path, stage="connecting"))
    return Step(Obstacle(Blocker.FILE, path, mount=str(mount)))


def _among_several(process: Process, call: Syscall) -> Step | None:
    """The wait of a thread that watches several descriptors, in poll, select or epoll.

    If one of them is a listening socket, the thread is taken to be waiting for clients.
    """
    if call.name not in _POLLS:
        return None
    watched, timeout = list(_watched(process, call)), _timeout(process, call)
    steps = []
    # The lowest descriptors are examined, as a server opens its listening socket before any
    # connection.
    for fd, writing in sorted(watched)[:_MOST_WATCHED]:
        opened = descriptors.descriptor(process.pid, fd)
        timed = timeout is not None and (timeout < _SOON or not opened.link.startswith("socket:"))
        step = _on_descriptor(process, opened, writing=writing, timed=timed)
        # A socket with no name counts only if it is alone, as event loops use one to wake
        # themselves.
        if step and (step.obstacle.target or len(watched) == 1):
            steps.append(step)
    return max(steps, key=_how_telling, default=None)


def _how_telling(step: Step) -> tuple[bool, bool, bool]:
    """Orders the descriptors that a thread watches by how much each says of its wait.

    A pipe may only be there to wake an event loop, and a connection whose server is reading from it
    is only being kept open for the next request.
    """
    link, server = step.obstacle, step.holder
    is_spare = server is not None and shows("reads_a_socket", server.frames[:1])
    return link.stage == "listening", link.kind is Blocker.SOCKET, not is_spare


def _watched(process: Process, call: Syscall) -> Iterator[tuple[int, bool]]:
    """Each descriptor that the call watches, and whether it waits to write to that descriptor."""
    first, second, third, *_ = call.arguments
    if call.name in ("poll", "ppoll"):
        for fd, events in struct.iter_unpack("<ih2x", process.read(first, 8 * min(second, 64))):
            if fd >= 0:
                yield fd, bool(events & _POLL_OUT)
    elif call.name in ("select", "pselect"):
        count = min(_as_int(first), 1024)
        for address, writing in ((second, False), (third, True)):
            raw = process.read(address, (count + 7) // 8) if address else b""
            bits = int.from_bytes(raw, "little")
            yield from ((fd, writing) for fd in range(count) if bits >> fd & 1)
    else:
        listing = descriptors.descriptor(process.pid, _as_int(first)).info()
        for number, mask in re.findall(r"tfd: +(\d+) events: +(\w+)", listing):
            yield int(number), bool(int(mask, 16) & _POLL_OUT)


def _timeout(process: Process, call: Syscall) -> float | None:
    if call.name in ("poll", "epoll_wait", "epoll_pwait"):
        milliseconds = _as_int(call.arguments[2 if call.name == "poll" else 3])
        return None if milliseconds < 0 else milliseconds / 1000
    address = call.arguments[2 if call.name == "ppoll" else 4]
    return int.from_bytes(process.read(address, 8), "little") if address else None

"""Why a process stands still: its exception, and the chain of what it waits for."""

import os
from collections.abc import Iterator, Sequence

from gpuwatch.diagnosis.wording.phrases import Words, names
from gpuwatch.model.incidents import BlockedOn, ChainRow
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.known import filled
from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle, Party, Thrown
from gpuwatch.model.stacks import is_stdlib
from gpuwatch.model.text import duration

_QUEUE_FEEDER = "QueueFeederThread"  # the thread that writes to the pipe of a multiprocessing Queue
_PLURALS = {"is": "are", "has": "have", "goes": "go", "does": "do"}
_VERBS = (*_PLURALS, "waits", "awaits", "holds", "polls", "spins", "sits", "sleeps", "needs")


def blocked_on(rank: RankState, job: JobState) -> BlockedOn | None:
    if rank.death is not None or (first := rank.obstacle) is None:
        return None
    holder = None if first.presumed or not first.holder else _party(first.holder, rank, job)
    return BlockedOn(first.kind.value, first.target, first.ended.name if first.ended else holder)


def _waiters(rank: RankState) -> list[int]:
    """For each link of the rank's chain, the pid of the process that waits."""
    return [rank.pid, *(link.holder.pid if link.holder else 0 for link in rank.obstacles)]


def _clauses(rank: RankState, job: JobState) -> list[str]:
    links = zip(rank.obstacles, _waiters(rank), strict=False)
    return [_clause(link, pid, rank, job) for link, pid in links]


def chain_rows(rank: RankState, job: JobState) -> Iterator[ChainRow]:
    """A row for each holder, up to the first that is only a guess, and for whatever has died."""
    guessed = False
    for link, clause in zip(rank.obstacles, [*_clauses(rank, job)[1:], ""], strict=False):
        guessed |= link.presumed
        if (holder := link.holder) and not link.closes_cycle and not guessed:
            yield ChainRow(_party(holder, rank, job, placed=False), clause, holder.frame)
        if link.ended and link.ended.frame:
            yield ChainRow(link.ended.name, f"ended: {link.ended.cause}", link.ended.frame)


def why(rank: RankState, job: JobState, advice: str = "") -> Words:
    """What the rank is doing, as words to follow its name.

    `advice` is used if the rank's chain of obstacles suggests no remedy.
    """
    links, thrown, clauses = rank.obstacles, rank.thrown, _clauses(rank, job)
    leads_on = len(links) > 1 and links[0].kind in (Blocker.WORKER, Blocker.TASK)
    if leads_on:
        clauses[0] += f", which {clauses[1]}"
    told = [
        f"It may be waiting for {_party(link.holder, rank, job)}, which {following}."
        if link.presumed
        else _sentence(_party(link.holder, rank, job, placed=False), following)
        for link, following in list(zip(links, clauses[1:], strict=False))[leads_on:]
        if link.holder is not None
    ]
    remedy = next(filter(None, (_remedy(link, rank, job) for link in reversed(links))), "")
    if thrown is not None and (thrown.uncaught or thrown.in_cleanup):
        stuck = "can't exit" if thrown.uncaught else "is stuck in the clean-up"
        inside = [f"is in {rank.call.op}"] if rank.call else []
        waits = [f"{_at(rank)} {clause}." for clause in clauses[:1] or inside]
        advice = " ".join([the_cause(thrown), *waits, *told, remedy])
        return Words(f"raised {thrown} and {stuck}", advice.strip())
    told += [f"It is handling {thrown}, raised at {thrown.frame}."] if thrown else []
    text = clauses[0] if clauses else "does no work"
    if (holder := rank.gil_holder) and not (links and links[0].kind is Blocker.GIL):
        text = f"holds the GIL and {text}"
        remedy = remedy or (
            f"Thread {holder.tid} is blocked holding the GIL, so no other Python thread can run. "
            "Release the GIL around that call, or give it a timeout."
        )
    elif not links and (rank.state == "disk-sleep" or not rank.readable):
        text, remedy = (
            "is blocked in the kernel (D state)",
            "Check its storage or device, and dmesg.",
        )
    return Words(text, " ".join([*told, remedy or advice]).strip())


def _at(rank: RankState) -> str:
    line = rank.line()
    return f"At {line} it" if line and not is_stdlib(line.file or "") else "It"


def the_cause(thrown: Thrown) -> str:
    if thrown.is_interrupt:
        return f"It was interrupted at {thrown.frame}. If it was stuck before, it was stuck there."
    hidden = "" if thrown.uncaught else ", and has not been printed"
    return f"The exception is the cause. It was raised at {thrown.frame}{hidden}."


def alike(ranks: Sequence[RankState]) -> list[RankState]:
    """The first rank, and those that are held up in the same way."""
    return [rank for rank in ranks if _gist(rank) == _gist(ranks[0])]


def said_of(ranks: Sequence[RankState], predicate: str) -> str:
    if len(same := alike(ranks)) == 1:
        return f"{names(same)} {predicate}"
    words = predicate.split(" ")
    for at in (0, *(i + 1 for i, word in enumerate(words[:-1]) if word == "and")):
        if words[at] in _VERBS:
            words[at] = _PLURALS.get(words[at], words[at].removesuffix("s"))
    return f"{names(same)} {' '.join(words)}"


def _gist(rank: RankState) -> object:
    first, thrown = rank.obstacle, rank.thrown
    shared = first and (first.kind, _shown(first.target), first.holder and first.holder.frame)
    return shared, thrown and (thrown.uncaught or thrown.in_cleanup) and str(thrown)


def _shown(target: str | None) -> str | None:
    """The target, unless it is an address or a pipe's number, which mean nothing to a reader."""
    return None if target is None or target.startswith(("0x", "pipe:")) else target


def _sentence(subject: str, predicate: str) -> str:
    return f"{subject[0].upper()}{subject[1:]} {predicate}."


def _party(party: Party, rank: RankState, job: JobState, *, placed: bool = True) -> str:
    own = next((r for r in job.ranks if (r.pid, r.host) == (party.pid, rank.host)), None)
    if party.task is not None:
        name = f"task {party.task}"
    elif party.tid is not None:
        name = f"thread {party.tid}" + (f" ({party.thread})" if party.thread else "")
        name = "the main thread" if party.tid == party.pid else name
    elif own is not None and not job.solo:
        return names([own])
    else:
        state = ", stopped" if party.stopped else ", at work" * party.working
        name = f"pid {party.pid} ({party.program}{state})"
    placed = placed and party.frame is not None and not is_stdlib(party.frame.file or "")
    return f"{name} at {party.frame}" if placed else name


def _clause(link: Obstacle, waiter: int, rank: RankState, job: JobState) -> str:
    party, target = None if link.presumed else link.holder, _shown(link.target)
    holder = _party(party, rank, job) if party else None
    match link.kind:
        case Blocker.PIPE:
            itself = party is not None and party.pid == waiter
            text = _on_pipe(link, "another thread of the same process" if itself else holder)
        case Blocker.SOCKET:
            itself = party is not None and party.pid == waiter
            text = _on_socket(link, "the same process" if itself else holder)
        case Blocker.FILE:
            verb = "write" if link.writing else "read"
            text = f"waits to {verb} {target}, on the mount {link.mount}"
        case Blocker.TERMINAL:
            text = (
                f"waits {'to write to' if link.writing else 'for input at'} its terminal, {target}"
            )
        case Blocker.MUTEX if link.holder_gone:
            gone = "did not survive the fork" if link.forked else "has ended"
            text = f"waits for a mutex whose owner {gone}"
        case Blocker.LOCK if link.holder_gone:
            text = "waits for a lock that no thread of this forked process can release"
        case Blocker.LOCK if party and _is_its_own(link, rank.obstacles):
            text = f"waits for a lock that the same thread already holds, at {party.frame}"
        case Blocker.WORKER if link.nobody_left and not link.ended:
            text = f"waits for a task in its own {target}, where no worker is free to run it"
        case Blocker.TASK if target is None or target.startswith("_"):
            text = f"is at an await in {holder}"
        case Blocker.SPIN if link.stirs:
            text = "has been in one native call, with no I/O and no new memory"
        case kind:
            facts = {"target": target, "holder": holder}
            text = filled(
                _CLAUSES[kind][holder is None and len(_CLAUSES[kind]) > 1],
                {k: v for k, v in facts.items() if v},
            )
    if link.ended is not None:
        return f"{text}, but its {link.ended.name} has died: {link.ended.cause}"
    return text


# The clause for each kind of obstacle. Where there are two, the second is for when the holder is
# not known. {name?text} is left out if that fact is not known, and % stands for its value.
_CLAUSES = {
    Blocker.FILE_LOCK: ("waits for the lock on {target}{holder?, held by %}",),
    Blocker.DATABASE: ("waits for the database {target}{holder?, locked by %}",),
    Blocker.LOCK_FILE: (
        "polls the lock file {target}, held by {holder}",
        "polls the lock file {target}, which nobody on this host holds",
    ),
    Blocker.MISSING_FILE: ("polls for {target}, which does not exist",),
    Blocker.STORE_KEY: ("waits for a key in the store{target?, %}",),
    Blocker.DEBUGGER: ("sits at a debugger's prompt",),
    Blocker.CHILD: ("waits for its child, {holder}", "waits for a child"),
    Blocker.WORKER: ("waits for its {target?% }worker, {holder}", "waits for its {target}"),
    Blocker.TASK: ("awaits {target} in {holder}",),
    Blocker.THREAD: ("waits for {holder} to end", "waits for a thread to end"),
    Blocker.MUTEX: ("waits for a mutex{holder?, held by %}",),
    Blocker.GIL: ("needs the GIL",),
    Blocker.LOCK: ("waits for a lock{target? (%)}{holder?, held by %}",),
    Blocker.SIGNAL: ("waits in {target}",),
    Blocker.OTHER: ("waits in {target}",),
    Blocker.SPIN: ("spins in native code",),
    Blocker.SLEEP: ("sleeps",),
}


def _on_pipe(link: Obstacle, holder: str | None) -> str:
    name = _shown(link.target)
    if link.stage == "connecting":
        return f"waits for the other end of the pipe {name} to be opened"
    pipe = f"{'full ' * link.writing}pipe" + (f" ({name})" if name else "")
    other = holder or "no process in view"
    if link.writing:
        return f"waits to write to a {pipe}, which {other} should drain"
    return f"waits to read a {pipe}, which {other} should write to"


def _on_socket(link: Obstacle, holder: str | None) -> str:
    if link.own_alarm:
        return "waits in its event loop with no connection open"
    peer = link.target or "a local socket"
    if link.stage == "listening":
        return f"waits for a client on {peer}"
    if link.stage == "connecting":
        return f"waits to connect to {peer}"
    waits = f"waits to send to {peer}" if link.writing else f"waits for an answer from {peer}"
    if holder and link.stage == "unaccepted":
        return f"{waits}, where {holder} listens but has not accepted the connection"
    return f"{waits}, served by {holder}" if holder else waits


def _is_its_own(link: Obstacle, links: Sequence[Obstacle]) -> bool:
    """Whether the link's holder is the very thread that waits."""
    if not link.closes_cycle or link.holder is None:
        return False
    waiter = next((each.holder for each in links[: links.index(link)][-1:]), None)
    return waiter is None or (waiter.tid or waiter.pid) == (link.holder.tid or link.holder.pid)


def _remedy(link: Obstacle, rank: RankState, job: JobState) -> str:
    """What to do about this link of the chain. It is empty if an earlier link should say that."""
    links = rank.obstacles
    waiter = _waiters(rank)[links.index(link)]
    in_family = all(x.kind in WITHIN_PROGRAM or x.presumed for x in links[: links.index(link)])
    if link.holder and link.holder.stopped:
        return f"Resume it with `kill -CONT {link.holder.pid}`."
    if link.holder and link.holder.working and link.kind not in WITHIN_PROGRAM:
        return "Nothing to do if that work ends in time."
    if not in_family:
        return ""  # the user can do nothing about what holds up another program
    if link.ended is not None:
        place = f"See {link.ended.frame}. " * (link.ended.frame is not None)
        if link.kind is Blocker.WORKER and link.in_vain:
            return f"{place}A Pool hides that error and waits for ever. ProcessPoolExecutor raises."
        return place + _AFTER_A_DEATH.get(link.kind, _HAND_OVER)
    if link.kind is Blocker.WORKER and (link.nobody_left or link.closes_cycle):
        return "A task must not wait for its own pool. Make that call directly, or in another pool."
    if link.kind is Blocker.LOCK_FILE:
        return _about_lock_file(link)
    if link.holder_gone and link.forked:
        return (
            "A lock that another thread holds during a fork stays locked in the child. Start "
            'workers before threads, or with multiprocessing_context="spawn".'
        )
    if link.kind is Blocker.LOCK and _is_its_own(link, links):
        return (
            "A thread can't take a Lock twice, so use an RLock. A signal handler or a finaliser "
            "must not take a lock that it may have interrupted."
        )
    flushes = any(each.holder and each.holder.thread == _QUEUE_FEEDER for each in links)
    if link.kind is Blocker.PIPE and link.writing and flushes:
        return (
            "A process can't exit until all that it has put on a multiprocessing Queue has been "
            "taken. Get its items before you join it."
        )
    if link.closes_cycle or [each.kind for each in links[:2]] == [Blocker.LOCK] * 2:
        return _IN_A_CYCLE.get(link.kind) or _REMEDIES.get(link.kind, "")
    if link.kind is Blocker.FILE_LOCK and link.holder and link.holder.pid == waiter:
        return "This process holds that lock itself. Each open of the file is locked separately."
    if link.kind is Blocker.SIGNAL and link.nobody_left:
        return (
            "No thread or process is left that could end this wait. Look for one that finished "
            "without saying so, or for an item that could not be sent."
        )
    if link.kind is Blocker.SOCKET and not link.target and not link.own_alarm:
        return "Check the process that should answer, such as a multiprocessing Manager."
    if link.kind is Blocker.TERMINAL and link.writing:
        return "Its output is held up. Press Ctrl-Q there, or check the connection to it."
    kind = Blocker.TASK if link.own_alarm else link.kind
    return _REMEDIES.get(Blocker.STORE_KEY if _asks_store(link, job) else kind, "")


def _asks_store(link: Obstacle, job: JobState) -> bool:
    """Whether the socket leads to the job's store.

    Only ports are compared, as the job may give the store's host by name.
    """
    if link.kind is not Blocker.SOCKET or link.stage or link.writing:
        return False
    ports = [address.rpartition(":")[2] for address in (link.target, job.origin.address) if address]
    return len(ports) == 2 and ports[0] == ports[1]


def _about_lock_file(link: Obstacle) -> str:
    age = f"{os.path.basename(link.target or '')!r} is {duration(link.age or 0)} old"
    if link.holder is not None:
        return f"The file {age}. It goes when its holder has finished."
    if link.holder_gone:
        return f"The file {age} and no build has it open: a build was killed. Delete it."
    older = ", older than this job" * link.predates
    return f"The file {age}{older}. If no process on another host holds it, delete it."


_SAME_ORDER = "Threads that take the same locks must take them in the same order."
_IN_A_CYCLE = {
    Blocker.LOCK: _SAME_ORDER,
    Blocker.MUTEX: _SAME_ORDER,
    Blocker.FILE_LOCK: "The lock's holder waits in turn. It must release the lock before it waits.",
    Blocker.PIPE: "Each waits for the other. Read all of a child's output, as communicate() does.",
}
_HAND_OVER = "Catch that error and pass it on to the code that waits, or give the wait a timeout."
_AFTER_A_DEATH = {
    Blocker.WORKER: (
        "Look for a crash, an exit or an out-of-memory kill. Unlike a Pool, ProcessPoolExecutor "
        "raises an error when it loses a process."
    ),
    Blocker.LOCK: "Whatever is ended while it holds a lock leaves it locked. Let it finish first.",
}
_REMEDIES = {
    Blocker.FILE_LOCK: "Let the holder finish, or end it. Deleting the file releases nothing.",
    Blocker.MISSING_FILE: "Check whatever should make that file, and that it uses the same path.",
    Blocker.FILE: "That file system does not answer. Check its server or device, and dmesg.",
    Blocker.PIPE: "Check what should be at the pipe's other end.",
    Blocker.SOCKET: "Check the server at that address, and give the request a timeout.",
    Blocker.TERMINAL: "Answer the prompt, or take it out: under a launcher nobody may see it.",
    Blocker.DEBUGGER: "Remove the breakpoint before that line, or set PYTHONBREAKPOINT=0.",
    Blocker.CHILD: "End that child, or give the call a timeout.",
    Blocker.WORKER: (
        "Find out why the worker does not finish. A `timeout` on the wait for it would turn the "
        "hang into an error."
    ),
    Blocker.TASK: "Its tasks await only timers, threads or each other. Give that await a timeout.",
    Blocker.STORE_KEY: "The job's store answers once the key is set. Find who should set it.",
    Blocker.DATABASE: "Commit each transaction before waiting for another process.",
    Blocker.GIL: "The call that keeps the GIL must release it before it waits.",
    Blocker.THREAD: "Tell that thread to stop first, or make it a daemon thread.",
    Blocker.MUTEX: "A mutex must be unlocked on every path, and not be held across a wait.",
    Blocker.SPIN: "`gpuwatch stacks` shows the native frames in which it spins.",
}

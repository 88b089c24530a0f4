"""gpuwatch daemon."""

import faulthandler
import gc
import grp
import logging
import signal
import time
from collections.abc import Callable

from gpuwatch import config
from gpuwatch.engine.loop import Engine
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Report, Source
from gpuwatch.model.text import count
from gpuwatch.present.incidents import standing
from gpuwatch.present.lines import Line
from gpuwatch.service import server, systemd
from gpuwatch.service.hooks import Hooks
from gpuwatch.service.limits import Listener
from gpuwatch.service.node_condition import NodeCondition
from gpuwatch.service.watch import Watch
from gpuwatch.system import kubernetes

log = logging.getLogger("gpuwatch")
_LEVELS = {"critical": logging.CRITICAL, "warning": logging.WARNING, "info": logging.INFO}


def serve(load: Callable[[], config.Config]) -> int:
    """Runs the daemon until it is stopped. `load` reads the config, and again at each SIGHUP."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    systemd.set_up_logging()
    faulthandler.enable()  # the watchdog's SIGABRT then shows where the loop was stuck
    _Daemon(load).run()
    return 0


class _Daemon:
    def __init__(self, load: Callable[[], config.Config]) -> None:
        self._load, settings = load, load()
        self._notifier = systemd.Notifier()
        self._path, state = config.socket_paths()[0], config.state_directory()
        group = _group_id(settings.service.group)
        server.claim_state(state)
        listening = server.listen(self._path)
        self._engine = Engine(settings, state, history=True, announce=self._announce)
        self._hooks = Hooks(settings.hooks, self._engine.view.report.host, state / "outbox")
        self._watch = Watch(self._engine, unprivileged=True)
        if watchdog := self._notifier.watchdog:
            self._watch.longest_pause = min(self._watch.longest_pause, watchdog / 4)
        self._server = server.Server(listening, self._watch, state)
        self._server.group = group
        self._exporter = self._export(settings.service.metrics)
        self._ready = self._reload_wanted = self._caught_up = False
        self._bad_config: tuple[Source, ...] = ()
        self._sources: dict[str, Source] = {}
        self._condition = NodeCondition()

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._watch.stop())
        signal.signal(signal.SIGHUP, self._want_reload)
        try:
            self._watch.run(self._ticked)
        finally:
            self._notifier.send("STOPPING=1")
            self._path.unlink(missing_ok=True)
            self._hooks.finish(5.0)

    def _want_reload(self, *_: object) -> None:
        self._reload_wanted = True
        self._engine.wake()

    def _export(self, address: str) -> Listener | None:
        if not address:
            return None
        from gpuwatch.service.exporter import export

        return export(address, self._watch.measures)

    def _ticked(self, report: Report) -> None:
        if self._ready and self._reload_wanted:
            self._reload()
        if not self._caught_up:
            self._caught_up = self._engine.with_current_incidents(
                self._hooks.taken_as_open, self._hooks.catch_up
            )
        self._log_sources(report)
        if kubernetes.is_a_node_agent():
            self._condition.update(report)
        self._watch.sources = (*self._hooks.sources(), *self._bad_config, *self._condition.sources)
        # This comes last, so that the log has any problems by the time the daemon says it is ready.
        if not self._ready:
            self._ready = True
            gc.freeze()  # objects from start-up live for ever, so the collector can skip them
            gc.set_threshold(5000)
            for listener in filter(None, (self._server.listener, self._exporter)):
                listener.start()
            log.info("watching; reports are on %s", self._path)
            self._notifier.send("READY=1")
        opened = [incident for incident in report.incidents if incident.resolved_at is None]
        totals = (report.gpus, "GPU"), (report.jobs, "job"), (opened, "open incident")
        # Every user can read this line, so it has only counts.
        status = ", ".join(count(len(items), noun) for items, noun in totals)
        self._notifier.send("WATCHDOG=1", f"STATUS={report.status}: {status}")

    def _reload(self) -> None:
        self._reload_wanted = False
        self._notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            settings = self._load()
            group = _group_id(settings.service.group)
            self._move_exporter(self._engine.config.service.metrics, settings.service.metrics)
        except UserError as error:
            remedy = "The old settings stay in force. Fix it, and reload again."
            self._bad_config = (Source("config", "failed", str(error), remedy),)
        else:
            self._server.group, self._bad_config, self._caught_up = group, (), False
            self._hooks.configure(settings.hooks)
            self._watch.configure(settings)
            log.info("reloaded the config")
        self._notifier.send("READY=1")

    def _move_exporter(self, old: str, new: str) -> None:
        if new == old:
            return
        if self._exporter is not None:
            self._exporter.close()  # first, as the new address may need its port
        self._exporter = None
        try:
            self._exporter = self._export(new)
        except UserError:
            self._exporter = self._export(old)
            raise
        finally:
            if self._exporter is not None:
                self._exporter.start()

    def _log_sources(self, report: Report) -> None:
        for source in report.sources:
            before = self._sources.get(source.name, Source(source.name, "ok"))
            # Most sources' details list pids, which come and go, so a new detail is logged only for
            # the config and the store.
            said = source.name in ("config", "store") and source.detail != before.detail
            if source.state != before.state or said:
                words = (f"{source.name}: {source.detail or source.state}.", source.remedy or "")
                level = logging.WARNING if source.blind else logging.INFO
                log.log(level, "%s", Line(" ".join(words).strip()).text)
        self._sources = {source.name: source for source in report.sources}

    def _announce(self, incident: Incident) -> None:
        over, state = not incident.counts, standing(incident)
        places = (f" at {each.frame}" for each in incident.culprits[:1] if each.frame)
        frame = next((place for place in places if place not in incident.summary), "")
        owner = f" user={incident.user}" if incident.user else ""
        text = f"{state.upper()} {incident.summary}{frame} kind={incident.kind}{owner}"
        level = logging.INFO if over else _LEVELS[incident.severity]
        log.log(level, "%s id=%s", Line(text).text, incident.id)
        self._hooks.announce(incident)


def _group_id(name: str) -> int | None:
    try:
        return (int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid) if name else None
    except (KeyError, ValueError):
        raise UserError(f"service.group: there is no group {name!r}") from None

"""Settings, and the paths of gpuwatch's own files.

A flag overrides the environment, which overrides the user's file, then the system's file, and then
the defaults.
"""

import contextlib
import difflib
import math
import os
import re
import shlex
import time
import tomllib
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import platformdirs
from msgspec import Struct

from gpuwatch.formats import text
from gpuwatch.model.errors import UserError
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.machine import MachineSettings

VERSION = 1
SYSTEM_FILE = Path("/etc/gpuwatch/config.toml")
SYSTEM_STATE = Path("/var/lib/gpuwatch")
SYSTEM_SOCKET = Path("/run/gpuwatch/gpuwatch.sock")
_MAX_BYTES = 1 << 20
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "afs"),
    "fuse.",
)


def seconds(value: object) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)?\s*", str(value), re.ASCII)
    units = {"ms": 0.001, "m": 60, "h": 3600, "d": 86400}
    result = float(match[1]) * units.get(match[2], 1) if match else math.nan
    if not 0 < result < 1e9:
        raise ValueError("expected a time above zero, such as 10, 90s, 5m or 2h")
    return result


def moment(value: object) -> float:
    """A time ago, such as "12h", or a date, as seconds since the epoch."""
    with contextlib.suppress(ValueError):
        return time.time() - seconds(value)
    try:
        return datetime.fromisoformat(str(value)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            "expected a time such as 90m, 12h or 7d, or a date such as 2026-05-01T22:00"
        ) from None


def _size(value: object) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(i?)B?)?\s*", str(value), re.I | re.ASCII)
    power = " KMGT".index((match[2] or " ").upper()) if match else 0
    result = float(match[1]) * (1024 if match[3] else 1000) ** power if match else 0
    if not 2**20 <= result < 2**60:
        raise ValueError("expected a size of 1MiB or more, such as 512MiB or 1GiB")
    return int(result)


def _whole(least: int, most: int | None = None) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"\d{1,9}", str(value), re.ASCII) or int(str(value)) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        if most is not None and int(str(value)) > most:
            raise ValueError(f"expected {most} at most")
        return int(str(value))

    return parse


def _share(value: object) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", str(value), re.ASCII)
    result = float(match[1]) / (100 if match[2] else 1) if match else math.nan
    if not 0 <= result <= 1:
        raise ValueError('expected a share from 0 to 1, such as 0.2 or "20%"')
    return result


def _switch(value: object) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "1")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string")
    return value


def _texts(value: object) -> tuple[str, ...]:
    if isinstance(value, str):  # as the environment gives it
        value = [item.strip() for item in value.split(",") if item.strip()]
    if not isinstance(value, list) or any(type(v) not in (str, int) or v == "" for v in value):
        raise ValueError('expected a list of strings that are not empty, such as ["a", "b"]')
    return tuple(map(str, value))


def _sites(value: object) -> tuple[str, ...]:
    if not all(re.fullmatch(r".+:.+", site) for site in _texts(value)):
        raise ValueError('expected FILE:LINE or FILE:FUNCTION, such as "serve.py:17"')
    return _texts(value)


def _commands(value: object) -> dict[str, tuple[str, ...]]:
    expected = 'expected a table of name = "command" or name = ["word", ...]'
    if not isinstance(value, dict):
        raise ValueError(expected)
    commands = {name: _command(command) for name, command in value.items()}
    if not all(commands.values()):
        raise ValueError(expected)
    return commands


def _command(value: object) -> tuple[str, ...]:
    return tuple(shlex.split(value)) if isinstance(value, str) else _texts(value)


def _severity(value: object) -> str:
    if value not in ("info", "warning", "critical"):
        raise ValueError('expected "info", "warning" or "critical"')
    return str(value)


def _url(value: object) -> str:
    if not re.fullmatch(r"(https?://[!-.0-~][!-~]*)?", _text(value)):
        raise ValueError("expected a URL that starts with https:// or http://")
    return str(value)


def split_address(value: object) -> tuple[str, int]:
    """Splits PORT or HOST:PORT into a host and a port. The host defaults to loopback."""
    match = re.fullmatch(r"(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})", str(value), re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("expected PORT or HOST:PORT, such as 9835 or 0.0.0.0:9835")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def address(value: object) -> str:
    if value != "":
        split_address(value)
    return str(value)


Seconds = Annotated[float, seconds]
Switch = Annotated[bool, _switch]
Texts = Annotated[tuple[str, ...], _texts]


class WatchConfig(Struct, frozen=True):
    interval: Seconds = 1.0
    stall_after: Seconds = 10.0
    hold: Seconds = 600.0
    mute_commands: Texts = ()
    mute_sites: Annotated[tuple[str, ...], _sites] = ()
    trace: Switch = True
    attach: Switch = False
    read_stderr: Switch = True
    straggler_warning: Annotated[float, _share] = 1.0

    @property
    def for_hangs(self) -> HangSettings:
        return HangSettings(self.stall_after, self.mute_commands, self.mute_sites)


class GpusConfig(Struct, frozen=True):
    expect: Annotated[int, _whole(0)] = 0
    timeout: Seconds = 5.0
    start_timeout: Seconds = 90.0
    ignore_links: Texts = ()


class StressConfig(Struct, frozen=True):
    enabled: Switch = True
    every: Seconds = 1800.0
    budget: Seconds = 60.0
    workloads: Texts = (
        "collectives",
        "engine-shutdown",
        "profiler-stop",
        "event-wait",
        "ucx-allgather",
    )
    trials: Annotated[int, _whole(1)] = 2
    timeout: Seconds = 300.0
    python: Annotated[str, _text] = ""
    gpu_memory: Annotated[int, _size] = 1 << 30
    exclusive_gpus: Texts = ()
    commands: Annotated[dict[str, tuple[str, ...]], _commands] = {}


class StoreConfig(Struct, frozen=True):
    max_age: Seconds = 90 * 86400.0
    max_size: Annotated[int, _size] = 256 << 20


class ServiceConfig(Struct, frozen=True):
    group: Annotated[str, _text] = ""
    metrics: Annotated[str, address] = ""


class HooksConfig(Struct, frozen=True):
    webhook: Annotated[str, _url] = ""
    command: Annotated[tuple[str, ...], _command] = ()
    severity: Annotated[str, _severity] = "warning"
    timeout: Seconds = 10.0
    retries: Annotated[int, _whole(0, 10)] = 3


class Config(Struct, frozen=True):
    watch: WatchConfig = WatchConfig()
    gpus: GpusConfig = GpusConfig()
    stress: StressConfig = StressConfig()
    store: StoreConfig = StoreConfig()
    service: ServiceConfig = ServiceConfig()
    hooks: HooksConfig = HooksConfig()

    @property
    def for_machine(self) -> MachineSettings:
        watch, gpus = self.watch, self.gpus
        rules = watch.stall_after, gpus.expect, watch.hold, gpus.ignore_links
        return MachineSettings(*rules, gpus.timeout, gpus.start_timeout, tuple(release_paths()))


_SECTIONS: dict[str, type[Struct]] = get_type_hints(Config)
_PARSERS: dict[str, Callable[[object], Any]] = {
    f"{section}.{key}": hint.__metadata__[0]
    for section, struct in _SECTIONS.items()
    for key, hint in get_type_hints(struct, include_extras=True).items()
    if key in struct.__struct_fields__
}


def load(flags: Mapping[str, object] | None = None) -> Config:
    """Reads the settings from the config files, the environment and `flags`.

    `flags` maps dotted keys to values that are already parsed. A value of None leaves its key
    alone.
    """
    values: dict[str, Any] = {}
    origins: dict[str, object] = {}
    named = os.environ.get("GPUWATCH_CONFIG")
    own = Path(named) if named else _own(platformdirs.user_config_path) / "config.toml"
    for path in (SYSTEM_FILE, own):
        if os.path.lexists(path) or (named and path is not SYSTEM_FILE):
            values |= (found := read_file(path))
            origins |= dict.fromkeys(found, path)
    for key in _PARSERS:
        variable = "GPUWATCH_" + key.replace(".", "_").upper()
        if os.environ.get(variable):
            values[key] = _parse(key, os.environ[variable], variable)
            origins[key] = variable
    values |= {key: value for key, value in (flags or {}).items() if value is not None}
    settings = build(values)
    known = [*StressConfig().workloads, *settings.stress.commands]
    for name in settings.stress.workloads:
        if name not in known:
            (near,) = difflib.get_close_matches(name, known, 1, 0)
            where = f"{origins['stress.workloads']}: stress.workloads"
            raise UserError(f"{where}: there is no workload {name!r}; the nearest is {near!r}")
    return settings


def build(values: Mapping[str, Any]) -> Config:
    sections: dict[str, Any] = {
        name: struct(
            **{k.partition(".")[2]: v for k, v in values.items() if k.startswith(f"{name}.")}
        )
        for name, struct in _SECTIONS.items()
    }
    return Config(**sections)


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise UserError(f"{path}: a config file may not be over 1 MiB")
        document = tomllib.loads("".join(text.decode(raw, [raw], "strict")))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}") from None
    if (version := document.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise UserError(f"{path}: version = {version!r}, but this gpuwatch reads version {VERSION}")
    values = {}
    for section, table in document.items():
        if section not in _SECTIONS:
            raise _unknown(
                path, section, [*_SECTIONS, "version"] if isinstance(table, dict) else _PARSERS
            )
        if not isinstance(table, dict):
            raise UserError(f"{path}: {section} must be a section, written [{section}]")
        for name, value in table.items():
            if (key := f"{section}.{name}") not in _PARSERS:
                raise _unknown(path, key, _PARSERS)
            values[key] = _parse(key, value, f"{path}: {key}")
    return values


def _parse(key: str, value: object, origin: str) -> Any:
    try:
        return _PARSERS[key](value)
    except ValueError as error:
        # A hook's value may hold a secret, so it is not shown.
        shown = "" if key.startswith("hooks.") else f" = {str(value)[:80]!r}"
        raise UserError(f"{origin}{shown}: {error}") from None


def _unknown(path: Path, key: str, valid: Any) -> UserError:
    def likeness(name: str) -> tuple[float, float]:
        # In suggesting a key, its last part weighs most, as it may be right but in the wrong
        # section.
        pairs = (key.rpartition(".")[2], name.rpartition(".")[2]), (key, name)
        last, whole = (difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
        return last, whole

    return UserError(f"{path}: unknown key {key!r}; the nearest is {max(valid, key=likeness)!r}")


def _own(folder: Callable[[str], Path]) -> Path:
    try:
        return folder("gpuwatch")
    except RuntimeError:  # a user with no home, as in many containers
        return Path("/nonexistent/gpuwatch")


def state_directory() -> Path:
    if named := os.environ.get("GPUWATCH_STATE_DIR"):
        return Path(named)
    if os.geteuid() == 0:
        return SYSTEM_STATE
    own = _own(platformdirs.user_state_path)
    # SQLite's locking does not work across hosts, so in a shared home each host has its own store.
    return own / os.uname().nodename if _is_shared(own) else own


def _is_shared(path: Path) -> bool:
    real, kind = Path(os.path.realpath(path)), ""
    with contextlib.suppress(OSError):
        mounts = (line.split() for line in _MOUNTS.read_bytes().splitlines())
        above = {Path(os.fsdecode(m[1])): m[2].decode() for m in mounts}
        kind = next((above[folder] for folder in (real, *real.parents) if folder in above), "")
    return kind.startswith(_NETWORK_FILE_SYSTEMS)


def socket_paths() -> list[Path]:
    """The paths at which a daemon may be listening. This user's own daemon uses the first."""
    if named := os.environ.get("GPUWATCH_SOCKET"):
        return [Path(named)]
    if os.environ.get("GPUWATCH_STATE_DIR"):
        return [state_directory() / "gpuwatch.sock"]
    if os.geteuid() == 0:
        return [SYSTEM_SOCKET]
    # The runtime directory is preferred because it is local to the host, whereas a home directory
    # may be shared by a whole cluster.
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    own = (
        Path(runtime, "gpuwatch.sock")
        if runtime
        else state_directory() / f"{os.uname().nodename}.sock"
    )
    return [own, SYSTEM_SOCKET]


def release_paths() -> list[Path]:
    """The paths at which `gpuwatch release` may have left its request.

    A request by this user goes to the first.
    """
    sockets = dict.fromkeys((*socket_paths(), SYSTEM_SOCKET))
    return [Path(f"{socket}.release") for socket in sockets]

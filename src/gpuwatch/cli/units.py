"""gpuwatch units."""

import contextlib
import grp
import os
import re
import sys
import time
from pathlib import Path

import platformdirs

import gpuwatch
from gpuwatch.cli import output
from gpuwatch.model.errors import UserError
from gpuwatch.present.lines import Line
from gpuwatch.system.helpers import helper_command

_SYSTEM_UNITS = Path("/etc/systemd/system")
_PACKAGE = Path(gpuwatch.__file__).parent
_PLACEHOLDER = re.compile(r"(?m)(?<=^ExecStart=)\S+/bin/gpuwatch\b")
_HIDDEN = ("/tmp", "/var/tmp")  # the system unit's PrivateTmp hides these


def write_units(directory: Path | None, *, for_user: bool) -> int:
    packaged = _PACKAGE / "service" / "systemd-units"
    templates = packaged if packaged.is_dir() else _PACKAGE.parent.parent / "systemd"
    if for_user:
        templates /= "user"
    own = platformdirs.user_config_path("systemd") / "user" if for_user else _SYSTEM_UNITS
    directory = directory or own
    lines = []
    for template in sorted(templates.glob("gpuwatch*")):
        text = _PLACEHOLDER.sub(lambda _: _command(), template.read_text())
        text = text.replace(
            "SupplementaryGroups=video render", f"SupplementaryGroups={_gpu_groups()}"
        )
        lines += _write(directory / template.name, text)
    systemctl = "systemctl --user" if for_user else "sudo systemctl"
    lines.append(Line(f"Start it: {systemctl} daemon-reload && {systemctl} enable --now gpuwatch"))
    output.show(lines)
    if not for_user and (warning := _warning()):
        output.say(warning)
    return 0


def _command() -> str:
    script = Path(sys.argv[0]).absolute()
    words = [str(script)] if script.name == "gpuwatch" else helper_command("gpuwatch")
    if re.search(r"""["'\\\x00-\x1f]""", words[0]):
        raise UserError(f"systemd can't run a program at {words[0]!r}; install gpuwatch elsewhere")
    return " ".join(f'"{w}"' if " " in w else w for w in words).replace("%", "%%")


def _gpu_groups() -> str:
    """The GPU groups that exist here. A unit that names a missing group does not start."""
    found = []
    for name in ("video", "render"):
        with contextlib.suppress(KeyError):
            found.append(grp.getgrnam(name).gr_name)
    return " ".join(found)


def _write(path: Path, text: str) -> list[Line]:
    lines = [Line(f"Wrote {path}")]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(path) and (not path.is_file() or path.read_bytes() != text.encode()):
            kept = path.rename(f"{path}.{time.strftime('%Y%m%d-%H%M%S')}.old")
            lines.append(Line(f"The one that was there is now {kept.name}", indent=2))
        path.write_text(text)
        path.chmod(0o644)
    except OSError as error:
        remedy = "Use sudo, or --user, or name a folder with -o."
        raise UserError(f"can't write {path}: {error.strerror}. {remedy}") from None
    return lines


def _warning() -> str | None:
    places = {Path(sys.prefix).resolve(), Path(sys.executable).resolve(), _PACKAGE.resolve()}
    paths = sorted({path for place in places for path in (place, *place.parents)})
    remedy = "Install gpuwatch as root, such as in /opt/gpuwatch, with the system's Python."
    for path in paths:
        status = path.stat()
        if str(path) in _HIDDEN:
            return f"the service can't see {path}, where gpuwatch is installed. {remedy}"
        if status.st_uid or status.st_mode & 0o002:
            return (
                f"gpuwatch is installed under '{path}', which a user other than root can change. "
                f"That user could read every job through the service. {remedy}"
            )
        if not status.st_mode & 0o001:
            return f"only root can enter {path}, so the service will run no workloads. {remedy}"
    return None

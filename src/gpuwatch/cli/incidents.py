"""gpuwatch incidents."""

from gpuwatch.cli import output
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Selection
from gpuwatch.model.report import Report, status_of, wall_time, worst_first
from gpuwatch.present.incidents import detail, headline, standing
from gpuwatch.present.lines import Line, columns
from gpuwatch.service import archive
from gpuwatch.system.kubernetes import host_name

_LISTED = 1000


def show_incidents(
    identifier: str | None, wanted: Selection, *, as_json: bool, acknowledge: bool
) -> int:
    if acknowledge and not identifier:
        raise UserError("--ack needs the id of an incident")
    if identifier:
        found = worst_first([(archive.acknowledge if acknowledge else archive.find)(identifier)])
    else:
        found = worst_first(archive.recent(_LISTED, wanted, whole=as_json))
    if as_json:
        host = host_name()
        output.show_json(
            Report(status=status_of(found, ()), host=host, time=wall_time(), incidents=found)
        )
    elif identifier:
        output.show([headline(found[0])] if acknowledge else detail(found[0]))
    else:
        rows = [
            (
                incident.id,
                f"{incident.opened_at.astimezone():%Y-%m-%d %H:%M}",
                standing(incident),
                incident.kind,
                f"x{incident.count}" if incident.count > 1 else "",
                incident.summary,
            )
            for incident in found
        ]
        texts = zip(columns(rows), found, strict=True)
        lines = [Line(text, i.severity if i.counts else "normal") for text, i in texts]
        output.show(lines or [Line("No incidents.")])
    return 0

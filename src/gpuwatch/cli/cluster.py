"""gpuwatch slurm and gpuwatch kubernetes."""

import contextlib
import math
import sys
from pathlib import Path

from gpuwatch.cli import output
from gpuwatch.cli.snapshot import prepare, save
from gpuwatch.clusters.cluster import LAUNCH, Cluster
from gpuwatch.clusters.gathering import Gathering
from gpuwatch.clusters.verdict import members_of, report_on
from gpuwatch.config import Config
from gpuwatch.diagnosis.hangs.policy import longest_watch
from gpuwatch.model.errors import UserError
from gpuwatch.model.report import EXIT_CODES
from gpuwatch.model.text import count
from gpuwatch.present import machine
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line


def diagnose_job(
    settings: Config, cluster: Cluster, directory: Path | None, *, as_json: bool
) -> int:
    stall_after = settings.watch.stall_after
    limit = LAUNCH + longest_watch(stall_after) + stall_after + 15
    layout = cluster.look([f"--stall-after={stall_after:f}"], limit)
    if directory is not None:
        prepare(directory)
    members, progress = members_of(layout), output.Progress()
    if members:
        progress.update("", f"taking snapshots of {count(len(members), cluster.noun)}")
    with contextlib.closing(Gathering(cluster.environment)) as gathering:
        gathering.start(layout.senders)
        with contextlib.suppress(KeyboardInterrupt):  # on Ctrl-C, use the snapshots received so far
            gathering.wait(limit)
    progress.clear()
    snapshots, heard = gathering.latest(math.inf)
    silent = {
        name: gathering.complaints.get(name) or "it did not answer" for name in members - heard
    }
    if silent and not snapshots and not layout.failures:
        complaint = silent[min(silent)]
        raise UserError(
            f"no {cluster.noun} of {cluster.title} sent a snapshot: {complaint}. "
            f"{cluster.remedy(complaint)}"
        )
    for snapshot in snapshots:
        if directory is not None:
            save(directory, snapshot)
    report = report_on(cluster, layout, snapshots, silent, settings)
    if as_json:
        output.show_json(report)
    else:
        for incident in report.incidents:
            output.show([*brief(incident, frames=True), Line()])
        size = count(len(members) + len(layout.absent), cluster.noun)
        last = Line(f"{report.status.upper()}  {cluster.title}: {size}", report.status)
        output.show([*machine.job_lines(report.jobs), *machine.source_lines(report.sources), last])
    return EXIT_CODES[report.status]


def watch_job(settings: Config, cluster: Cluster) -> int:
    from gpuwatch.clusters.live import LiveJob
    from gpuwatch.tui.app import show
    from gpuwatch.tui.backend.cluster import ClusterFeed

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("--watch needs a terminal")
    with contextlib.closing(ClusterFeed(settings, LiveJob(cluster, settings))) as feed:
        return show(feed)

"""Commands and their options."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuwatch import __version__, config
from gpuwatch.cli.parameters import Parsed, WithCommand
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Selection
from gpuwatch.model.kinds import Kind
from gpuwatch.model.text import plain

if TYPE_CHECKING:
    from gpuwatch.clusters.cluster import Cluster

COULD_NOT_CHECK = 3


_time = Parsed("time", config.seconds)
_folder = click.Path(file_okay=False, path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print the Report as JSON.")
_no_stress = click.option("--no-stress", is_flag=True, help="Watch only; run no workloads.")
_no_trace = click.option(
    "--no-trace", is_flag=True, help="Use no ptrace; crashes get Python frames only."
)
_stall_after = click.option(
    "--stall-after",
    type=_time,
    help="How long a rank may be idle while others wait. [default: 10s]",
)
_keep_snapshots = click.option(
    "-o", "--output", type=_folder, help="Also keep the snapshots in this folder."
)
_watch = click.option("--watch", is_flag=True, help="Follow it live, in the UI.")
_pid_type = click.IntRange(1, 2**31 - 1)


def _settings(
    stall_after: float | None = None,
    no_stress: bool = False,
    no_trace: bool = False,
    metrics: str | None = None,
) -> config.Config:
    return config.load(
        {
            "watch.stall_after": stall_after,
            "stress.enabled": False if no_stress else None,
            "watch.trace": False if no_trace else None,
            "service.metrics": metrics,
        }
    )


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--once", is_flag=True, help="Check once and exit: 0 ok, 1 warning, 2 critical, 3 unknown."
)
@_json
@_no_stress
@_stall_after
@click.option("--pid", type=_pid_type, help="With --once: check only this process or its job.")
@click.option(
    "--scope", type=click.Choice(["node", "job"]), help="With --once: count only these faults."
)
@click.option(
    "--textfile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="With --once: also write Prometheus metrics to this file.",
)
@click.version_option(__version__, prog_name="gpuwatch")
@click.pass_context
def cli(
    ctx: click.Context,
    once: bool,
    as_json: bool,
    no_stress: bool,
    stall_after: float | None,
    pid: int | None,
    scope: str | None,
    textfile: Path | None,
) -> int | None:
    """Name the rank and the line of a hung or crashed GPU job. With no command, open the UI."""
    if ctx.invoked_subcommand is not None:
        if any(ctx.params.values()):
            raise click.UsageError(f"options for `{ctx.invoked_subcommand}` go after it")
        return None
    if not once and (as_json or pid or scope or textfile):
        raise click.UsageError("--json, --pid, --scope and --textfile go with --once")
    settings = _settings(stall_after, no_stress)
    if once:
        from gpuwatch.cli.once import check_once

        return check_once(settings, as_json=as_json, pid=pid, scope=scope, textfile=textfile)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("the UI needs a terminal; use `gpuwatch --once` for a headless check")
    from gpuwatch.tui.app import run_ui

    return run_ui(settings)


@cli.command()
@_no_stress
@_stall_after
@click.option(
    "--metrics",
    type=Parsed("[host:]port", config.address),
    help="Serve Prometheus metrics here; on loopback unless a host is given.",
)
def daemon(no_stress: bool, stall_after: float | None, metrics: str | None) -> int:
    """Watch, and stress on a schedule, in the foreground."""
    from gpuwatch.cli.daemon import serve

    return serve(lambda: _settings(stall_after, no_stress, metrics=metrics))


@cli.command()
@click.option("--user", "for_user", is_flag=True, help="Write the unit for `systemctl --user`.")
@click.option("-o", "--output", type=_folder, help="Write here. [default: systemd's own folder]")
def units(for_user: bool, output: Path | None) -> int:
    """Write the systemd units for this installation."""
    from gpuwatch.cli.units import write_units

    return write_units(output, for_user=for_user)


@cli.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--report", type=click.Path(path_type=Path), help="Write the Report to this file at the end."
)
@click.option(
    "--on-hang",
    type=click.Choice(["report", "kill"]),
    help="With kill: take stacks, end the job and exit 124, at once if the hang is proved and "
    "otherwise when it turns critical. [default: report]",
)
@click.option(
    "--kill-after", type=_time, help="Kill a hang that is not proved once it has lasted this long."
)
@click.option(
    "--gpu-core-dump",
    is_flag=True,
    help="On a CUDA fault, have the driver name the kernel, write a small core dump and abort.",
)
@_no_trace
@_stall_after
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    report: Path | None,
    on_hang: str | None,
    kill_after: float | None,
    gpu_core_dump: bool,
    no_trace: bool,
    stall_after: float | None,
    command: tuple[str, ...],
) -> int:
    """Run one job under watch, with crash capture."""
    from gpuwatch.cli.run import KillRule, run_command

    if kill_after is not None and on_hang == "report":
        raise click.UsageError("--kill-after goes with --on-hang kill")
    kills = on_hang == "kill" or kill_after is not None
    rule = KillRule(kill_after, at_warning=stall_after is not None) if kills else None
    settings = _settings(stall_after, no_trace=no_trace)
    return run_command(settings, command, report, rule, gpu_core_dump=gpu_core_dump)


@cli.command()
@click.argument("pid", type=_pid_type)
@click.option("--for", "seconds", type=_time, default="10s", help="For how long. [default: 10s]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the samples to this file, for speedscope.",
)
@_json
def profile(pid: int, seconds: float, output: Path | None, as_json: bool) -> int:
    """Say where a running job's time goes, and what to change."""
    from gpuwatch.cli.profile import show_profile

    return show_profile(_settings(), pid, seconds, output, as_json=as_json)


@cli.command(cls=WithCommand)
@click.argument("names", nargs=-1, metavar="[NAME]... [-- CMD...]")
@click.option("--list", "list_only", is_flag=True, help="List the workloads.")
@click.option("--trials", type=click.IntRange(1), help="Trials of each workload. [default: 20]")
@click.option("--for", "seconds", type=_time, help="Start trials of each workload for this long.")
@click.option("--timeout", type=_time, help="The limit for one trial. [default: 5m]")
@click.option("--device", help="cpu, cuda, or cuda:0,1. [default: idle GPUs, else cpu]")
@click.option("--provoke", is_flag=True, help="Run each workload's buggy form.")
@click.option("--seed", type=click.IntRange(0, 2**62), help="The first trial's seed.")
@click.option("--jobs", "parallel", type=click.IntRange(1, 256), help="Trials at a time.")
@click.option("--fail-fast", is_flag=True, help="Stop at the first failure.")
@click.option("--junit", type=click.Path(path_type=Path), help="Write JUnit XML to this file.")
@_no_trace
@_stall_after
@_json
def stress(no_trace: bool, stall_after: float | None, **arguments: Any) -> int:
    """Repeat workloads, or any command, and measure how often they fail."""
    from gpuwatch.cli.stress import Arguments, run_stress

    return run_stress(_settings(stall_after, no_trace=no_trace), Arguments(**arguments))


@cli.command()
@click.argument("identifier", metavar="[ID]", required=False)
@click.option("--ack", is_flag=True, help="Stop this incident counting towards the status.")
@click.option(
    "--since",
    type=Parsed("time", config.moment),
    help="Only those still open or changed since: 12h, or 2026-05-01T22:00.",
)
@click.option(
    "--kind",
    type=click.Choice(sorted(kind.value for kind in Kind)),
    metavar="KIND",
    help="Only this kind.",
)
@click.option("--user", help="Only this user's.")
@click.option(
    "--severity", type=click.Choice(["info", "warning", "critical"]), help="Only this or worse."
)
@_json
def incidents(identifier: str | None, ack: bool, as_json: bool, **filters: Any) -> int:
    """List stored incidents, or show one in full."""
    from gpuwatch.cli.incidents import show_incidents

    if identifier and any(filters.values()):
        raise click.UsageError("the filters go with the list, and not with an ID")
    return show_incidents(identifier, Selection(**filters), as_json=as_json, acknowledge=ack)


@cli.command()
@click.argument("pid", type=_pid_type)
@_json
def stacks(pid: int, as_json: bool) -> int:
    """Print the stacks of that process's whole job, now."""
    from gpuwatch.cli.stacks import show_stacks

    return show_stacks(_settings(), pid, as_json=as_json)


@cli.command()
@click.option("-o", "--output", type=_folder, help="The folder to write to.  [required]")
@click.option("--for-slurm-job", hidden=True)
@click.option("--for-pods", hidden=True)
@click.option("--in-pods", hidden=True)
@click.option("--every", type=_time, hidden=True)
@_stall_after
def snapshot(
    output: Path | None, stall_after: float | None, every: float | None, **sent: str | None
) -> int:
    """Write this host's evidence into a folder, for `gpuwatch analyze`."""
    from gpuwatch.cli import sender
    from gpuwatch.cli.snapshot import write_snapshot

    if job := sent["for_slurm_job"]:
        return sender.send(_settings(stall_after), sender.of_slurm_job(job), every)
    if pods := sent["for_pods"]:
        return sender.send(_settings(stall_after), sender.of_pods(pods.split(",")), every)
    if pod := sent["in_pods"]:
        return sender.send(_settings(stall_after), sender.inside_pod(pod), every)
    if output is None:
        raise click.UsageError("name a folder with -o")
    return write_snapshot(_settings(stall_after), output)


def _on_all_hosts(
    settings: config.Config, cluster: "Cluster", output: Path | None, watch: bool, as_json: bool
) -> int:
    from gpuwatch.cli.cluster import diagnose_job, watch_job

    if watch and (as_json or output):
        raise click.UsageError("--watch opens the UI, and goes with neither --json nor -o")
    if watch:
        return watch_job(settings, cluster)
    return diagnose_job(settings, cluster, output, as_json=as_json)


@cli.command()
@click.argument("job")
@_keep_snapshots
@_watch
@_stall_after
@_json
def slurm(job: str, stall_after: float | None, **options: Any) -> int:
    """Diagnose a running Slurm job, from snapshots of all its nodes."""
    from gpuwatch.clusters.slurm import Slurm

    return _on_all_hosts(_settings(stall_after), Slurm(job), **options)


@cli.command()
@click.option("-n", "--namespace", help="The pods' namespace. [default: kubectl's]")
@click.option("-l", "--selector", required=True, help="The pods' labels, such as job-name=train.")
@_keep_snapshots
@_watch
@_stall_after
@_json
def kubernetes(
    namespace: str | None, selector: str, stall_after: float | None, **options: Any
) -> int:
    """Diagnose the job in those pods, through kubectl."""
    from gpuwatch.clusters.kubernetes import Kubernetes

    settings = _settings(stall_after)
    return _on_all_hosts(settings, Kubernetes(namespace, selector, settings.watch.hold), **options)


@cli.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_json
def analyze(paths: tuple[str, ...], as_json: bool) -> int:
    """Diagnose snapshots, recorder dumps and logs. A PATH of - is standard input."""
    from gpuwatch.cli.analyze import run_analyze

    return run_analyze(_settings(), paths, as_json=as_json)


@cli.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def release(command: tuple[str, ...]) -> int:
    """Run a GPU reset or a driver upgrade while gpuwatch keeps the driver closed."""
    from gpuwatch.cli.release import run_released

    return run_released(command)


@cli.command()
def demo() -> int:
    """Start real faulty jobs on the CPU, and watch them being diagnosed."""
    from gpuwatch.cli.demo import run_demo

    return run_demo(_settings())


def _exit_code(invoke: Callable[[], Any]) -> int:
    try:
        return int(invoke() or 0)
    except click.ClickException as error:
        error.show()
    except UserError as error:
        click.echo(f"gpuwatch: {plain(str(error))}", err=True)
    except click.Abort:
        return 130
    except Exception:
        import traceback

        traceback.print_exc()  # Python's own exit status, 1, would read as "warning"
    return COULD_NOT_CHECK


def _open_closed_streams() -> None:
    """Opens /dev/null for any standard stream that is closed.

    Otherwise the next file to be opened would take its number, and be written to as that stream.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        setattr(
            sys, ("stdin", "stdout", "stderr")[fd], os.fdopen(fd, "w" if fd else "r", closefd=False)
        )
    os.close(fd)


def main() -> None:
    gc.set_threshold(50_000)  # start-up makes no garbage, so collecting during it only wastes time
    _open_closed_streams()
    code = _exit_code(lambda: cli.main(prog_name="gpuwatch", standalone_mode=False))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    os._exit(code)  # a thread whose read is stuck in the kernel must not hold up the exit

"""``steptop run``"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from steptop.config import ConfigError, load_settings
from steptop.launch import LaunchError, cluster, headless, job, signals, start
from steptop.launch.link import print_notice
from steptop.launch.outputs import outputs
from steptop.protocol.commands import PROFILE_AT_VARIABLE
from steptop_tui.cli.errors import Failure
from steptop_tui.cli.options import DisplayOptions, display_options
from steptop_tui.cli.verbose import verbose_option

MODULE, COMMAND = "-m", "--"


class RunCommand(click.Command):
    """All that follows the script, ``-m`` or ``--`` is the job's, even what looks like ours."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, click.Option)]
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        index = 0
        while index < len(args) and args[index].startswith("-"):
            if args[index] in (MODULE, COMMAND):  # behind a "--", click hands the mark on to us
                args = [*args[:index], "--", *args[index:]]
                break
            index += 2 if args[index] in with_value else 1
        return super().parse_args(ctx, args)


@click.command("run", cls=RunCommand)
@click.argument(
    "target", metavar="(SCRIPT.py | -m MODULE | -- COMMAND) [ARGS]", nargs=-1, type=click.Path()
)
@click.option(
    "--headless",
    "without_screen",
    is_flag=True,
    help="No screen: alerts and a summary on standard error. The default without a terminal.",
)
@click.option(
    "--record",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Record here, and not in the data directory.",
)
@click.option("--name", metavar="NAME", help="What to call the run; the script's name by default.")
@click.option("--ignore", multiple=True, metavar="RULE", help="Leave out this rule's findings.")
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    metavar="RULE=VALUE",
    help="When a rule fires, as in hang=60 or input-bound=40%.",
)
@click.option("--bell/--no-bell", default=None, help="Ring the bell for a critical finding.")
@click.option(
    "--profile-at",
    type=click.IntRange(5),
    metavar="STEP",
    help="Capture five steps with torch.profiler, from this training batch on.",
)
@click.option(
    "--on-alert",
    metavar="COMMAND",
    help="Run this for each alert and at the end, with a line of JSON on its input.",
)
@click.option(
    "--stop-on", multiple=True, metavar="RULES", help="End the job on these, as in hang,not-finite."
)
@click.option(
    "--metrics",
    multiple=True,
    metavar="KIND:PATH",
    help="Also write the figures to tensorboard:DIR or prometheus:FILE.",
)
@verbose_option
@display_options
def command(
    target: tuple[str, ...],
    without_screen: bool,
    record: Path | None,
    name: str | None,
    ignore: tuple[str, ...],
    thresholds: tuple[str, ...],
    bell: bool | None,
    profile_at: int | None,
    on_alert: str | None,
    stop_on: tuple[str, ...],
    metrics: tuple[str, ...],
    options: DisplayOptions,
) -> None:
    """Run a training script, unchanged, and watch it.

    Leaving the screen never stops the job; `steptop attach` brings it back. The exit code is the
    job's, or 75 if you left while it was still running.

    \b
    Examples:
      steptop run train.py --epochs 3
      steptop run --headless --record before.steptop -m mypackage.train
      steptop run --threshold hang=120 -- torchrun --nproc-per-node 4 train.py
    """
    try:
        chosen = _job(target)
        placement = cluster.here()
        # The tasks of one job may share a terminal, which has room for one screen at most.
        screen = not without_screen and _has_terminal() and placement.share_key is None
        settings = load_settings(ignore=ignore, thresholds=thresholds, bell=bell)
        request = start.RunRequest(
            name=chosen.name if name is None else name,
            command=chosen.argv,
            record=record,
            settings=settings,
            placement=placement,
            capture_output=screen,
            outputs=outputs(settings, on_alert, stop_on, metrics),
        )
        if profile_at:
            os.environ[PROFILE_AT_VARIABLE] = str(profile_at)
        early: list[str] = []  # the screen would hide them
        link = start.try_to_open_run(request, early.append)
        if screen and link:
            from steptop_tui.cli.run_screen import run_with_screen

            returncode = run_with_screen(chosen, link, options, early)
        else:
            for text in early:
                print_notice(text)
            returncode = headless.run(chosen, link, placement)
    except (LaunchError, ConfigError) as error:
        raise Failure(str(error)) from None
    if link and link.done and link.done.stopped:
        returncode = returncode or 1  # the job may have taken SIGTERM for a normal end
    signals.exit_like(returncode)


def _job(target: tuple[str, ...]) -> job.JobCommand:
    if not target or target in ((MODULE,), (COMMAND,)):
        raise LaunchError("name what to run: SCRIPT.py, -m MODULE or -- COMMAND")
    if target[0] == MODULE:
        return job.module_job(target[1], target[2:])
    if target[0] == COMMAND:
        return job.command_job(target[1:])
    return job.script_job(target[0], target[1:])


def _has_terminal() -> bool:
    """A job in the background (`&`) would be stopped as soon as the screen touched the terminal."""
    try:
        in_front = os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        in_front = os.isatty(1)  # a terminal that does not control us cannot stop us
    return in_front and os.isatty(0) and os.isatty(2) and os.environ.get("TERM") != "dumb"

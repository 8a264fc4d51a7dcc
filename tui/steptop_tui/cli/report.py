"""``steptop report``"""

from __future__ import annotations

import json
import shlex

import click

from steptop.reports.report import report
from steptop.reports.text import markdown, summary
from steptop_tui.cli.completion import complete_run
from steptop_tui.cli.errors import Failure
from steptop_tui.cli.loading import load_hosts
from steptop_tui.cli.remote_options import reach_options
from steptop_tui.drawing.report_page import page


@click.command("report")
@click.argument("runs", metavar="FILE...", nargs=-1, shell_complete=complete_run)
@click.option("--json", "as_json", is_flag=True, help="Everything, for programs.")
@click.option("--markdown", "as_markdown", is_flag=True, help="To paste into a bug report.")
@click.option("--html", "as_html", is_flag=True, help="One page with charts, to send to someone.")
@reach_options
def command(
    runs: tuple[str, ...],
    as_json: bool,
    as_markdown: bool,
    as_html: bool,
    ssh: tuple[str, ...],
    via: tuple[str, ...],
) -> None:
    """Print where a run's time went, and its findings.

    FILE is a recording, a torch.profiler trace, or the name or id of a run, which may still be
    going on. Several are taken for the hosts or ranks of one job.

    \b
    Examples:
      steptop report train
      steptop report before.steptop --json
      steptop report train --html > train.html
      steptop report train --ssh gpu-box --markdown
    """
    if as_json + as_markdown + as_html > 1:
        raise Failure("choose one of --json, --markdown and --html")
    if not (runs or ssh or via):
        raise Failure("name a recording or a run; `steptop list` shows them")
    if as_html and runs[1:] and runs[-1].endswith(".html"):
        raise Failure(f"the page goes to standard output: write `> {shlex.quote(runs[-1])}`")
    hosts = load_hosts(runs, ssh, via)
    if as_json:
        click.echo(json.dumps(report(hosts), indent=2, allow_nan=False))
    elif as_html:
        click.echo(page(hosts))
    else:
        click.echo(markdown(hosts) if as_markdown else summary(hosts))

"""``steptop relay``, which --ssh and --via start on the other host."""

from __future__ import annotations

import os

import click

from steptop_tui.cli.errors import Failure
from steptop_tui.sources.remote.relay import serve


@click.command("relay", hidden=True)
def command() -> None:
    """Answer a viewer on standard input and output. --ssh and --via start this for you.

    \b
    Examples:
      steptop relay
    """
    if os.isatty(1):
        raise Failure("the relay's output is not for a terminal; in --via, use -i without -t")
    serve(0, 1)

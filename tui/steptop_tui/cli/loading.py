"""Opens a run once, for the commands that print something and exit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from msgspec.structs import replace

from steptop.analysis.state import JobState
from steptop_tui.cli.errors import Failure
from steptop_tui.sources import open_source
from steptop_tui.sources.base import SourceError


def load_hosts(
    runs: Sequence[str], ssh: Sequence[str] = (), via: Sequence[str] = ()
) -> list[JobState]:
    """The latest state of each host. What the source has to say joins the first one's notices."""
    try:
        with closing(open_source(runs, ssh=ssh, via=via)) as source:
            reading = source.latest()
    except SourceError as error:
        raise Failure(str(error)) from error
    first, *others = reading.hosts
    return [replace(first, notices=[*first.notices, *reading.notices]), *others]

"""Opens a run once, for the commands that print something and exit."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing

from msgspec.structs import replace

from steptop.analysis.state import JobState
from steptop_tui import sources
from steptop_tui.cli.errors import Failure
from steptop_tui.sources.base import SourceError

CONNECT_TIMEOUT_S = 60


def load_hosts(
    runs: Sequence[str], ssh: Sequence[str] = (), via: str | None = None
) -> list[JobState]:
    """The latest state of each host. What the source has to say joins the first one's notices."""
    deadline = time.monotonic() + CONNECT_TIMEOUT_S
    try:
        with closing(sources.open_source(runs, ssh=ssh, via=via)) as source:
            while (reading := source.latest()).link == "connecting":
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
    except SourceError as error:
        raise Failure(str(error)) from error
    if not reading.hosts:
        raise Failure(reading.notices[0] if reading.notices else "the run does not answer")
    first, *others = reading.hosts
    return [replace(first, notices=[*first.notices, *reading.notices]), *others]

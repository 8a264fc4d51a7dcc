"""Opens a run of this host."""

from __future__ import annotations

from pathlib import Path

from steptop.analysis.replay import RecordingError
from steptop.wire.addresses import LiveRun
from steptop_tui.sources.base import SourceError
from steptop_tui.sources.host import Host
from steptop_tui.sources.recorded import RecordedHost


def open_host(found: LiveRun | Path) -> Host:
    if isinstance(found, LiveRun):
        from steptop_tui.sources.live import LiveHost  # a report on a file needs no ZeroMQ

        return LiveHost(found)
    try:
        return RecordedHost(found)
    except RecordingError as error:
        raise SourceError(str(error)) from None

from __future__ import annotations

from collections.abc import Sequence

from steptop.wire.addresses import LiveRun
from steptop_tui.sources import catalog
from steptop_tui.sources.base import Source
from steptop_tui.sources.job import JobSource
from steptop_tui.sources.local import open_host


def open_live(run: LiveRun) -> Source:
    return JobSource([open_host(run)])


def open_source(runs: Sequence[str], *, ssh: Sequence[str] = (), via: Sequence[str] = ()) -> Source:
    wanted: Sequence[str | None] = runs or [None]
    return JobSource([open_host(catalog.find(one)) for one in wanted])

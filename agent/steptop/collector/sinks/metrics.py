"""Serves ``steptop.metrics()``: a file for each process that has asked, by making it."""

from __future__ import annotations

import json
import os

from steptop.collector.sinks import Sink, SinkContext
from steptop.model.job import Job
from steptop.reports.gauges import flat
from steptop.system import paths

EVERY_S = 1.0


class MetricsFiles(Sink):
    """It costs nothing until a process has asked."""

    def __init__(self, context: SinkContext) -> None:
        self._folder = paths.metrics_dir(context.folder)
        self._seen: set[str] = set()

    @property
    def every_s(self) -> float | None:  # type: ignore[override]
        try:
            sizes = [path.stat().st_size for path in self._folder.glob("[0-9]*")]
        except OSError:  # the folder was removed
            return None
        return (EVERY_S if all(sizes) else 0) if sizes else None

    def on_state(self, job: Job) -> None:
        ranks = {str(rank.info.pid): (host, rank) for host, rank in job.ranks}
        for path in self._folder.glob("[0-9]*"):
            if path.name not in self._seen:  # this tick may have begun before the process flushed
                self._seen.add(path.name)
                continue
            partial = path.with_name("partial")
            partial.write_text(json.dumps(flat(*ranks[path.name]) if path.name in ranks else {}))
            os.replace(partial, path)


create = MetricsFiles

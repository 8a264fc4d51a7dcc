"""A run in other tools' formats. Each writer streams the ticks, and is told the final state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TextIO

from steptop.analysis.export.perfetto import write_perfetto
from steptop.analysis.export.table import write_csv
from steptop.analysis.state import JobState
from steptop.wire.entries import Tick

WRITERS: dict[str, Callable[[JobState, Iterable[Tick], TextIO], None]] = {
    "perfetto": write_perfetto,
    "csv": write_csv,
}

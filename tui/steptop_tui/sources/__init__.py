"""Where a screen or a report gets its run from: a collector, a recording, or another host."""

from steptop_tui.sources.catalog import find_recording
from steptop_tui.sources.opening import open_live, open_source

__all__ = ["find_recording", "open_live", "open_source"]

"""Gives the run's own numbers to the sites, loops and passes of all its processes."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from steptop.timeline.drafts import Loop
from steptop.wire.entries import Entry, LoopInfo, Site

MAX_SITES = 50_000
MAX_LOOPS = 64  # of a rank; later ones join the last


class Catalog:
    def __init__(self, emit: Callable[[Entry], None]) -> None:
        self._emit = emit
        self._sites: dict[tuple[str, int], int] = {}
        self._loops: dict[int, dict[tuple[object, ...], Loop]] = {}
        self._loop_ids, self._pass_ids = itertools.count(1), itertools.count(1)

    def site(self, site: Site) -> int:
        key = (site.path, site.line)
        if key not in self._sites:
            if len(self._sites) >= MAX_SITES:
                return 0
            self._sites[key] = len(self._sites) + 1
            self._emit(replace(site, id=self._sites[key]))
        return self._sites[key]

    def loop(self, rank: int, site: int, dataset: str | None, variant: int) -> Loop:
        """A restarted rank comes back to the loops that it had."""
        loops, key = self._loops.setdefault(rank, {}), (site, dataset, variant)
        if key not in loops:
            if len(loops) >= MAX_LOOPS:
                return next(reversed(loops.values()))
            loops[key] = Loop(next(self._loop_ids))
            self._emit(LoopInfo(rank, loops[key].id, site, dataset))
        return loops[key]

    def new_pass(self) -> int:
        return next(self._pass_ids)

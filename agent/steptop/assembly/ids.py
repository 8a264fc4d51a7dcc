"""Gives the run's own numbers to the sites, loops and passes of all its processes."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from steptop.assembly.loops import OpenLoop, OpenPass
from steptop.protocol.entries import Entry, LoopInfo, Notice, PassBegan, Site

MAX_SITES = 50_000
MAX_LOOPS = 512  # of a rank; later ones are counted together


class IdRegistry:
    """The sites, loops and passes that have been given a number in this run."""

    def __init__(self, emit: Callable[[Entry], None]) -> None:
        self._emit = emit
        self._sites: dict[tuple[str, int, int], int] = {}
        self._loops: dict[int, dict[tuple[object, ...], OpenLoop]] = {}
        self._told: set[str] = set()
        self._loop_ids, self._pass_ids = itertools.count(1), itertools.count(1)

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._emit(Notice(text))

    def site(self, site: Site) -> int:
        key = (site.path, site.line, site.caller)
        if key not in self._sites:
            if len(self._sites) >= MAX_SITES:
                return 0
            self._sites[key] = len(self._sites) + 1
            self._emit(replace(site, id=self._sites[key]))
        return self._sites[key]

    def loop(self, rank: int, site: int, dataset: str | None, variant: object) -> OpenLoop:
        """A restarted rank comes back to the loops that it had."""
        loops = self._loops.setdefault(rank, {})
        key: tuple[object, ...] = (site, dataset, variant)
        if key not in loops and len(loops) >= MAX_LOOPS:
            key, site, dataset = (), 0, None
        if key not in loops:
            info = LoopInfo(rank, next(self._loop_ids), site, dataset, others=not key)
            loops[key] = OpenLoop(info)
            self._emit(info)
            if info.others:
                self.tell(f"Loops after the first {MAX_LOOPS} are counted as one: others.")
        return loops[key]

    def twin(self, loop: OpenLoop) -> OpenLoop:
        if loop.twin is None:
            info = loop.info
            loop.twin = self.loop(info.rank, info.site, info.dataset, ("twin", info.id))
            loop.twin.twin = loop.twin.twin or loop
        return loop.twin

    def mark_inferred(self, loop: OpenLoop) -> None:
        if not loop.info.inferred:
            loop.info = replace(loop.info, inferred=True)
            self._emit(loop.info)

    def mark_sizes_assumed(self, loop: OpenLoop) -> None:
        if not loop.info.sizes_assumed:
            loop.info = replace(loop.info, sizes_assumed=True)
            self._emit(loop.info)

    def begin_pass(self, loop: OpenLoop, began: PassBegan) -> OpenPass:
        """Gives ``began`` its ids. One that has an id is a pass that moves to this loop."""
        began = replace(began, id=began.id or next(self._pass_ids), loop=loop.info.id)
        loop.passes += began.loader is not None
        self._emit(began)
        return OpenPass(began, loop, began.length)

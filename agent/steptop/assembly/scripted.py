"""The loops whose steps the script ends itself, with ``steptop.step()``."""

from __future__ import annotations

from collections.abc import Mapping

from steptop.assembly.ids import IdRegistry
from steptop.assembly.loops import OpenPass
from steptop.assembly.segments import Segment
from steptop.assembly.tally import Tally
from steptop.protocol import marks


class ScriptedLoops:
    def __init__(self, ids: IdRegistry, tally: Tally) -> None:
        self.site: int | None = None  # of the call, once there has been one
        self.latest: OpenPass | None = None  # the pass that it was last called in
        self._ids, self._tally = ids, tally
        self._read: OpenPass | None = None  # the pass being read, while looking ahead

    def find(self, segments: list[Segment], passes: Mapping[int, OpenPass]) -> None:
        """Looks ahead, since the call comes only at the end of its step."""
        for segment in segments:
            code = segment.word & marks.CODE
            if code == marks.FETCH:
                self._read = passes.get(segment.word >> marks.BITS)
            elif code in (marks.EXHAUSTED, marks.DROPPED):
                self._read = None
            elif code == marks.STEP and self._read:
                self._read.loop.explicit = True
            elif code == marks.STEP and self.latest is None:
                self.latest = self.without_loader(segments[0].start_us)

    def without_loader(self, at_us: int) -> OpenPass:
        loop = self._ids.loop(self._tally.rank, self.site or 0, None, "step")
        loop.explicit = True
        return self._tally.pass_without_loader(loop, at_us)

    @property
    def open(self) -> OpenPass | None:
        return self.latest if self.latest and not self.latest.ended else None

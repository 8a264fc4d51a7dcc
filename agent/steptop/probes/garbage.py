"""The garbage collector's pauses."""

from __future__ import annotations

import gc
import sys
from collections import deque
from time import perf_counter_ns
from types import CodeType

from steptop.probes.patches import Patches
from steptop.runtime.calls import callees
from steptop.runtime.recorder import guarded, recorder
from steptop.wire.entries import Collections
from steptop.wire.messages import Message

OLDEST_GENERATION = 2
Place = tuple[CodeType, int, int]


class Pauses:
    """The callback can interrupt any code, so it only notes; the sender reads the source."""

    def __init__(self) -> None:
        self._began_ns = self._count = self._total_ns = 0
        self._sent = (0, 0)
        self._full: deque[tuple[int, Place, Place]] = deque(maxlen=1000)

    def install(self, patches: Patches) -> None:
        gc.callbacks.append(self._notice)
        patches.on_removal(self._remove)

    def _remove(self) -> None:
        if self._notice in gc.callbacks:
            gc.callbacks.remove(self._notice)

    def fill(self, message: Message) -> None:
        totals = (self._count, self._total_ns)
        pauses = {0: [totals[0] - self._sent[0], totals[1] - self._sent[1]]}
        self._sent = totals
        while self._full:
            pause_ns, caller, (code, _, line) = self._full.popleft()
            explicit = any(name == "collect" for name, _ in callees(*caller))
            site = recorder.sites.at(code.co_filename, line, code.co_name) if explicit else 0
            pause = pauses.setdefault(site, [0, 0])
            pause[:] = pause[0] + 1, pause[1] + pause_ns
        for site, (count, pause_ns) in pauses.items():
            if count:
                recorder.notes.append(Collections(0, count, pause_ns // 1000, site, bool(site)))

    def _notice(self, moment: str, info: dict[str, int]) -> None:
        if moment == "start":
            self._began_ns = perf_counter_ns()
        elif self._began_ns and recorder.owner:
            pause_ns = perf_counter_ns() - self._began_ns
            if info["generation"] < OLDEST_GENERATION or not self._locate(pause_ns):
                self._count += 1
                self._total_ns += pause_ns

    @guarded
    def _locate(self, pause_ns: int) -> bool:
        caller = sys._getframe(2).f_back
        users = recorder.sites.users_frame(caller)
        if caller is None or users is None:
            return False
        first, second = ((f.f_code, max(f.f_lasti, 0), f.f_lineno or 0) for f in (caller, users))
        self._full.append((pause_ns, first, second))
        return True

"""The error that may end the process. It is told once, and only when it is known to matter."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from steptop.protocol.entries import Failed, RankInfo
from steptop.tracer import identity, postmortem
from steptop.tracer.core import MAX_ERROR, tolerating


class PendingFailure:
    def __init__(self, folder: Path, info: RankInfo, send: Callable[[Failed], None]) -> None:
        self.is_told = False
        self._folder, self._info, self._send = folder, info, send
        self._failed: Failed | None = None

    def see(self, error: BaseException, is_fatal: bool) -> None:
        """One that is not fatal is held back."""
        with tolerating(Exception):
            self._failed = postmortem.describe(error, self._folder)
            self._failed.kind = "exception" if is_fatal else "suspect"
            self._failed.rank = self._info.rank if identity.describe(self._info) else None
        if is_fatal:
            self.tell()

    def tell(self) -> None:
        if self._failed and not self.is_told:
            self.is_told = True
            self._send(self._failed)

    def last_words(self) -> str | None:
        failed = self._failed
        if failed is None or failed.kind != "exception":
            return None
        return ": ".join([failed.error, *failed.message.splitlines()[:1]])[:MAX_ERROR]

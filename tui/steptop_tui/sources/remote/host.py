"""One host's part of a job, as its relay tells it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures

from msgspec.structs import replace

from steptop.analysis.replay.track import Track
from steptop.wire.codec import Malformed
from steptop.wire.viewing import NOTHING, Update, WantStacks
from steptop_tui.sources.base import SourceError
from steptop_tui.sources.catalog import Run
from steptop_tui.sources.host import Status
from steptop_tui.sources.remote import protocol
from steptop_tui.sources.remote.connection import Connection, Tell
from steptop_tui.sources.remote.follower import Follower
from steptop_tui.sources.remote.route import LinkError, Route

_SILENT_S = 3.0
_SEEK_WAIT_S = 2.0


def list_remote_runs(route: Route, tell: Tell) -> list[Run]:
    with contextlib.closing(Connection(route, threading.Event(), tell)) as connection:
        reply = connection.ask(protocol.ListRuns())
    return reply.runs if isinstance(reply, protocol.Runs) else []


class RemoteHost:
    def __init__(
        self, route: Route, wanted: protocol.Open, choose: Callable[[list[Run]], Run], tell: Tell
    ) -> None:
        """Logs in, which may prompt on the terminal."""
        self.label = route.label
        self.head, self._past = Track(), Track()
        self._status, self._status_at = Status(), time.monotonic()
        self._seeking: tuple[protocol.Seek, futures.Future[Update | None]] | None = None
        self._past_is_whole = True  # a step's state holds only a part of its tick
        stop = threading.Event()
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(contextlib.closing(Connection(route, stop, tell)))
            reply = connection.ask(wanted)
            if isinstance(reply, protocol.Runs):
                reply = connection.ask(protocol.Open(choose(reply.runs).id.encode()))
            if not isinstance(reply, protocol.Opened):
                raise LinkError(f"{self.label} did not open the run")
            undo.pop_all()
        self._follower = Follower(route, connection, reply.run, stop)

    def poll(self) -> Status:
        follower = self._follower
        while follower.news:
            news = follower.news.popleft()
            self._absorb(self.head, news.update)
            self.head.state.truncated = news.status.truncated
            self._status, self._status_at = news.status, news.asked
        status = replace(
            self._status,
            age_s=self._status.age_s + time.monotonic() - self._status_at,
            notices=(*self._status.notices, *follower.connection.notices),
        )
        if not (trouble := self._trouble()):
            return status
        link = "ended" if status.link == "ended" else "disconnected"
        return replace(status, link=link, notices=(trouble, *status.notices))

    def at(self, at_us: int) -> Track | None:
        return self._seek(protocol.Seek(at_us))

    def at_step(self, step: int) -> Track | None:
        return self._seek(protocol.Seek(step=step))

    def request_stacks(self) -> None:
        if not self._trouble():
            self._follower.ask(WantStacks())

    def close(self) -> None:
        self._follower.close()

    def _trouble(self) -> str | None:
        if error := self._follower.trouble:
            outlook = "Attach again." if error.lasting else "Reconnecting."
            return f"Disconnected: {str(error).rstrip('.')}. {outlook}"
        if self._follower.connection.silent_s > _SILENT_S:
            return f"Disconnected: {self.label} does not answer."
        return None

    def _seek(self, wanted: protocol.Seek) -> Track | None:
        """An answer that is slow to come is picked up by a later call."""
        deadline = time.monotonic() + _SEEK_WAIT_S
        while not self._trouble():
            if self._seeking is None:
                builds_on = self._past_is_whole and wanted.step is None
                request = replace(wanted, after=self._past.after if builds_on else NOTHING)
                self._seeking = wanted, self._follower.ask(request)
            sought, answer = self._seeking
            if not futures.wait([answer], max(0, deadline - time.monotonic())).done:
                break
            self._seeking = None
            if update := answer.result():
                self._absorb(self._past, update)
                self._past_is_whole = sought.step is None
            if sought == wanted:
                return self._past if update else None
        return None

    def _absorb(self, track: Track, update: Update) -> None:
        try:
            track.absorb(update)
        except Malformed as error:
            raise SourceError(f"{self.label} sent what cannot be read ({error})") from None

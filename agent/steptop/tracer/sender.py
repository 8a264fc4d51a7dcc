"""The agent's one thread: it samples the stack, and ships the buffers four times a second.

Its work is kept short, because the training thread can wait 5 ms each time it wants the GIL back.
"""

from __future__ import annotations

import os
from _thread import LockType, allocate_lock
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns

from steptop.debug_log import log
from steptop.protocol.codec.packing import encode
from steptop.protocol.messages import MAX_MARKS, Goodbye, Message, Note
from steptop.system import threads
from steptop.tracer import commands
from steptop.tracer.connection import AgentSocket
from steptop.tracer.core import MAX_NOTES, guarded, tolerating, tracer
from steptop.tracer.safe_point import SafePoint
from steptop.tracer.sampler import Sampler

SEND_EVERY_NS = 250_000_000
FORGET_EVERY_NS = 2_000_000_000
STALL_NS = 1_500_000_000
STACK_EVERY_NS = 2_000_000_000
NOTES_IN_A_MESSAGE = 2000
KEPT_VALUES = 100_000  # while the collector takes nothing
LINGER_S = 0.5
FLUSH_TIMEOUT_S = 2.0


class Sender:
    def __init__(
        self,
        folder: Path,
        collector_pid: int,
        sampler: Sampler,
        fillers: Sequence[Callable[[Message], None]],
        safe_point: SafePoint,
    ) -> None:
        """``fillers`` add what the probes know to each message, on the sender's thread."""
        self._folder, self._collector_pid, self._fillers = folder, collector_pid, fillers
        self._sampler, self._safe_point = sampler, safe_point
        self._connection = AgentSocket(folder)
        self._flushes: deque[tuple[LockType, bool]] = deque()  # who waits, and whether it is last
        self._bell = allocate_lock()
        self._bell.acquire()
        self._lost, self._collector_gone = 0, False
        self.goodbye: Goodbye | None = None  # not a note, which could overtake the last marks
        self._moved_ns = self._stack_ns = self._forgot_ns = self._sent_ns = perf_counter_ns()
        self._thread = threads.Thread(self._run)
        self.start = self._thread.start

    @property
    def will_send(self) -> bool:
        return self._thread.is_alive() and not self._collector_gone

    def flush(self, last: bool = False) -> None:
        if self._thread.is_alive() and not self._thread.is_current():
            done = allocate_lock()
            done.acquire()
            self._flushes.append((done, last))
            with suppress(RuntimeError):  # it has been rung already
                self._bell.release()
            if last:  # a thread that wakes while the interpreter exits can abort it
                self._thread.join(FLUSH_TIMEOUT_S)
            else:
                done.acquire(timeout=FLUSH_TIMEOUT_S)

    def disown(self) -> None:
        """In a forked child."""
        self._connection.close()

    def _run(self) -> None:
        try:
            self._loop()
        except Exception as error:
            self._collector_gone = True
            tracer.fail(error)
        finally:
            self._connection.close()

    def _loop(self) -> None:
        due_ns = 0
        while True:
            if tracer.on:
                guarded(self._sampler.wait)(self._bell)
            else:
                threads.wait(threads.call(self._bell.acquire, True, SEND_EVERY_NS / 1e9))
            while self._flushes:
                done, last = self._flushes.popleft()
                self._send(flushed=True)
                self._connection.drain(0 if self._collector_gone else LINGER_S)
                done.release()
                if last:
                    return
            if self._collector_gone:
                continue
            if perf_counter_ns() >= due_ns and (tracer.on or tracer.notes or self.goodbye):
                due_ns = perf_counter_ns() + SEND_EVERY_NS
                self._check_collector()
                self._send(flushed=False)
            else:
                self._connection.push()

    def _check_collector(self) -> None:
        """Whoever started the run tells the user if it has gone."""
        try:
            os.kill(self._collector_pid, 0)
        except OSError:
            log.exception("stopped watching, since the collector has gone")
            tracer.switch_off()
            self._collector_gone = True

    def _send(self, flushed: bool) -> None:
        for command in self._connection.commands():
            commands.carry_out(command, self._safe_point)
        now_ns, marks, notes = perf_counter_ns(), tracer.marks, tracer.notes
        if now_ns - self._forgot_ns > FORGET_EVERY_NS:
            self._forgot_ns = now_ns
            tracer.forget_words()
        self._sampler.pace.follow(len(marks) // 2, max(now_ns - self._sent_ns, 1) / 1e9)
        self._sent_ns = now_ns
        self._add_stack(now_ns)
        more = True
        while more:
            goodbye = self.goodbye  # first, so that all from before it is taken too
            samples = guarded(self._sampler.samples)() or []
            if self._connection.is_full:
                self._lost += len(marks) // 2
                marks.clear()
                del tracer.values[: -3 * KEPT_VALUES]
                return
            message = Message(os.getpid(), now_ns, marks[:MAX_MARKS], samples)
            del marks[: len(message.marks)]
            self._lost += len(notes) == MAX_NOTES  # the oldest have been pushed out
            for fill in self._fillers:
                fill(message)
            # Taken after the marks, which refer to them.
            message.notes = [notes.popleft() for _ in range(min(len(notes), NOTES_IN_A_MESSAGE))]
            more = len(message.marks) == MAX_MARKS or len(message.notes) == NOTES_IN_A_MESSAGE
            if goodbye and not more:
                message.notes.append(goodbye)
                self.goodbye = None
            message.lost, message.flushed, self._lost = self._lost, flushed and not more, 0
            self._connection.send(encode(message))

    def _add_stack(self, now_ns: int) -> None:
        if tracer.marks:
            self._moved_ns = tracer.marks[-2]
        if now_ns - self._moved_ns > STALL_NS and now_ns - self._stack_ns > STACK_EVERY_NS:
            self._stack_ns = now_ns
            commands.note_stack()


def send_once(folder: Path, notes: list[Note]) -> bool:
    """On the calling thread, for a process that has no sender."""
    sent = False
    with tolerating(Exception), threads.no_collections():
        connection = AgentSocket(folder)
        connection.send(encode(Message(os.getpid(), perf_counter_ns(), notes=notes)))
        sent = connection.drain(LINGER_S)
        connection.close()
    return sent

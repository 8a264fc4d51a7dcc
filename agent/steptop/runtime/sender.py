"""The agent's one thread: it samples the stack, and ships the buffers four times a second.

Its work is kept short, because the training thread can wait 5 ms each time it wants the GIL back.
"""

from __future__ import annotations

import os
import queue
import random
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns

import msgspec
import zmq

from steptop.runtime import sampler
from steptop.runtime.recorder import guarded, recorder
from steptop.wire import addresses
from steptop.wire.entries import Stack
from steptop.wire.messages import MAX_MARKS, STACKS_REQUEST, Message, Note

SAMPLE_EVERY_S = 0.02
SEND_EVERY_NS = 250_000_000
FORGET_EVERY_NS = 2_000_000_000
STALL_NS = 1_500_000_000
STACK_EVERY_NS = 2_000_000_000
QUEUED_MESSAGES = 120  # half a minute of a collector that does not read
NOTES_IN_A_MESSAGE = 2000
LINGER_MS = 300
FLUSH_TIMEOUT_S = 2.0


class Sender:
    def __init__(
        self, folder: Path, collector_pid: int, fillers: Sequence[Callable[[Message], None]]
    ) -> None:
        """``fillers`` add what the probes know to each message, on the sender's thread."""
        self._folder, self._collector_pid, self._fillers = folder, collector_pid, fillers
        self._requests: queue.SimpleQueue[tuple[threading.Event, bool]] = queue.SimpleQueue()
        self._random = random.Random()  # the script's own generator is not ours to draw from
        self._encoder = msgspec.msgpack.Encoder()
        self._samples: list[tuple[int, int, int]] = []
        self._unsent: list[Note] = []
        self._lost, self._broken = 0, False
        self._moved_ns = self._stack_ns = self._forgot_ns = perf_counter_ns()
        self._stacks_request = self._latest_request()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = self._context.socket(zmq.PUSH)
        self._socket.setsockopt(zmq.LINGER, LINGER_MS)
        self._socket.setsockopt(zmq.SNDHWM, QUEUED_MESSAGES)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self._socket.setsockopt(zmq.RECONNECT_IVL_MAX, 100)
        self._socket.connect(addresses.agent_address(folder))
        self._thread = threading.Thread(target=self._run, name="steptop sender", daemon=True)
        self._thread.start()

    @property
    def will_send(self) -> bool:
        return self._thread.is_alive() and not self._broken

    def flush(self, last: bool = False) -> None:
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            done = threading.Event()
            self._requests.put((done, last))
            if last:  # a daemon thread that holds a frame can abort the interpreter's exit
                self._thread.join(FLUSH_TIMEOUT_S)
            else:
                done.wait(FLUSH_TIMEOUT_S)

    def _run(self) -> None:
        # A signal that lands here would not wake the script's main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._loop()
        except Exception as error:
            self._broken = True
            recorder.fail(error)
        finally:
            self._socket.close()
            self._context.term()

    def _loop(self) -> None:
        due_ns, watching = 0, True
        while True:
            try:  # at uneven times, so that it cannot fall in step with the loop
                wait_s = SAMPLE_EVERY_S * (0.5 + self._random.random()) if watching else None
                done, last = self._requests.get(timeout=wait_s)
            except queue.Empty:
                self._sample()
                if perf_counter_ns() >= due_ns:
                    due_ns = perf_counter_ns() + SEND_EVERY_NS
                    watching = recorder.on and self._collector_is_there()
                    self._send(flushed=False)
            else:
                self._send(flushed=True)
                done.set()
                if last:
                    return

    @guarded
    def _sample(self) -> None:
        if recorder.on and (taken := sampler.sample(recorder.owner, recorder.sites)):
            self._samples.append(taken)

    def _collector_is_there(self) -> bool:
        """Whoever started the run tells the user if it is not."""
        try:
            os.kill(self._collector_pid, 0)
        except OSError:
            recorder.switch_off()
            self._broken = True
            return False
        return True

    def _send(self, flushed: bool) -> None:
        now_ns, marks = perf_counter_ns(), recorder.marks
        if now_ns - self._forgot_ns > FORGET_EVERY_NS:
            self._forgot_ns = now_ns
            recorder.words.clear()
        self._add_stack(now_ns)
        more = True
        while more:
            message = Message(os.getpid(), now_ns, marks[:MAX_MARKS], self._samples)
            del marks[: len(message.marks)]
            self._samples = []
            for fill in self._fillers:
                fill(message)
            notes = self._unsent  # taken after the marks, which refer to them
            while recorder.notes and len(notes) < NOTES_IN_A_MESSAGE:
                notes.append(recorder.notes.popleft())
            more = len(message.marks) == MAX_MARKS or len(notes) == NOTES_IN_A_MESSAGE
            message.notes, message.lost, message.flushed = notes, self._lost, flushed and not more
            try:
                self._socket.send(self._encoder.encode(message), zmq.DONTWAIT)
            except zmq.Again:
                self._lost += (len(message.marks) + len(marks)) // 2
                marks.clear()
                return
            self._unsent, self._lost = [], 0

    def _add_stack(self, now_ns: int) -> None:
        if recorder.marks:
            self._moved_ns = recorder.marks[-2]
        stalled = now_ns - self._moved_ns > STALL_NS and now_ns - self._stack_ns > STACK_EVERY_NS
        request = self._latest_request()
        if recorder.owner and (stalled or request != self._stacks_request):
            self._stack_ns, self._stacks_request = now_ns, request
            sites = sampler.stack(recorder.owner, recorder.sites)
            recorder.notes.append(Stack(0, now_ns // 1000, sites))

    def _latest_request(self) -> int:
        with suppress(OSError):
            return os.stat(self._folder / STACKS_REQUEST).st_mtime_ns
        return 0

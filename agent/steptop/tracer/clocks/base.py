"""What the clocks of asynchronous devices have in common."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from steptop.protocol import marks
from steptop.tracer.clocks.overflow import Overflow

if TYPE_CHECKING:
    from steptop.protocol.entries import Timing

OnValue = Callable[[str, int, float], None]  # a logged value's name, time and value
OnValues = Callable[[list[float]], None]

MAX_LOGGED = 4096  # tensors that wait to be read
MAX_WORDS = 1024
LONGEST_WINDOW = 24  # boundaries
FIRST_WINDOWS = 3

# Nothing was launched since the boundary before, so the device need not be asked.
NEEDS_NO_READING = frozenset(
    {marks.EXHAUSTED}
    | {marks.word(marks.END, code) for code in (marks.START, marks.TEARDOWN, marks.IDLE)}
)


class Clock(Protocol):
    """Called on the training thread only, except for ``readings`` and ``unread_ns``."""

    timing: Timing
    readings: deque[tuple[int, int]]
    overflow: Overflow[Any]
    fetches_launch: bool  # a loader has given a batch that lies on the device

    @property
    def unread_ns(self) -> int | None: ...

    def mark(self, word: int) -> None: ...

    def log(self, name: str, at_ns: int, tensor: Any) -> None: ...

    def fetch(self, vector: Any, deliver: OnValues) -> None:
        """Hands over its numbers, in turn, once they can be had without a wait of their own."""

    def catch_up(self, deadline_s: float) -> None:
        """Reads what can be read by then, without a wait that could last for ever."""


def needs_reading(word: int, fetches_launch: bool) -> bool:
    return fetches_launch if word & marks.CODE == marks.FETCHED else word not in NEEDS_NO_READING


class Windows:
    """Chooses the boundaries to time, where timing all would cost too much.

    A window runs from a model call to the next call of the same model, which is one step. Each call
    gets a few windows after its first, which is warm-up. Later ones open when ``due`` says so.
    An optimizer's first windows end at the next call of any kind: it may step only now and then.
    """

    def __init__(self, due: Callable[[], bool], closed: Callable[[], None] = lambda: None) -> None:
        self._due, self._closed = due, closed
        self._timed: dict[int, int] = {}
        self._opener = 0
        self._left = 0
        self._brief = False

    def covers(self, word: int) -> bool:
        inside = self._opener != 0
        self._left -= 1
        is_call = word & marks.CODE in marks.MODEL_CODES
        if inside and (word == self._opener or self._left < 0 or (self._brief and is_call)):
            self._opener = 0
            self._closed()
        if is_call:
            timed = self._timed.get(word)
            new = timed is not None and timed < FIRST_WINDOWS
            if not self._opener and (new or self._due()):
                self._opener, self._left = word, LONGEST_WINDOW
                self._brief = new and word & (marks.CODE | 1 << marks.BITS) == marks.OPTIMIZER
            if timed is not None:
                self._timed[word] = timed + (self._opener != 0)
            elif len(self._timed) < MAX_WORDS:
                self._timed[word] = 0
        return inside or self._opener != 0

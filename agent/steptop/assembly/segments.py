"""Cuts a rank's time at its marks, and gives each piece to the innermost phase."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from steptop.protocol import marks, phases
from steptop.protocol.marks import BITS, CODE

DEEPEST = 32

_PHASES = {
    marks.START: phases.STARTUP,
    marks.FETCH: phases.DATA,
    marks.TEARDOWN: phases.TEARDOWN,
    marks.FORWARD: phases.FORWARD,
    marks.BACKWARD: phases.BACKWARD,
    marks.OPTIMIZER: phases.OPTIMIZER,
    marks.COMPILED: phases.COMPILED,
    marks.COMPILE: phases.COMPILE,
    marks.CHECKPOINT: phases.CHECKPOINT,
    marks.IDLE: phases.IDLE,
}
# The agent stamps none of these inside another, so one that is still open has lost its end.
_EXCLUSIVE = frozenset({marks.START, marks.FETCH, marks.FORWARD, marks.BACKWARD, marks.CHECKPOINT})
_WITH_PASS = frozenset({marks.START, marks.FETCH, marks.TEARDOWN})
_OWN_POSITION = frozenset({marks.FORWARD, marks.COMPILED, marks.USER})


class OpenPhase(Struct, frozen=True, gc=False):
    code: int
    phase: str
    ref: int = 0  # as Span.ref
    position: int = 0  # the same at this point of every step
    is_gap: bool = False  # the script's own code, which only samples can name
    has_closure: bool = False


class Segment(Struct, gc=False):
    """The time up to a mark. ``word`` is that mark's, or 0 if it means nothing to a step."""

    within: OpenPhase
    position: tuple[int, int]
    start_us: int
    end_us: int
    word: int
    mark_ns: int
    waited_us: int | None  # in the agent's own synchronization, after end_us


GAP = OpenPhase(0, phases.OTHER, is_gap=True)
_LOST = OpenPhase(0, phases.UNKNOWN)
_BEFORE_CLOSURE = OpenPhase(marks.OPTIMIZER, phases.OTHER, 0, marks.OPTIMIZER, True, True)
_OPTIMIZER = OpenPhase(marks.OPTIMIZER, phases.OPTIMIZER, 0, marks.OPTIMIZER)
_AFTER_CLOSURE = replace(_OPTIMIZER, has_closure=True)
_BACKWARD = OpenPhase(marks.BACKWARD, phases.BACKWARD, 0, marks.BACKWARD)


class Segmenter:
    """Cuts a rank's time at its marks, and keeps track of the open phases."""

    def __init__(self, origin_ns: int, began_us: int, site_of: Callable[[int], int]) -> None:
        self.names: dict[int, str] = {}  # of the user's phases
        self.passes: dict[int, int] = {}  # the agent's ids, and the run's
        self.starting: set[int] = set()  # passes whose workers have yet to give a batch
        self.at_us = began_us  # the latest boundary
        self.moved_us = began_us  # the latest that was the script's doing
        self._origin_ns, self._site_of = origin_ns, site_of
        self._stack: list[OpenPhase] = [GAP]
        self._previous = 0
        self._probe_us: int | None = None
        self._lost = False

    @property
    def present(self) -> OpenPhase:
        return self._stack[-1]

    def lose(self) -> None:
        """Marks are missing before the next one."""
        self._lost, self._probe_us = True, None
        del self._stack[1:]

    def feed(self, stamps: list[int]) -> list[Segment]:
        segments: list[Segment] = []
        stack, add, origin_ns = self._stack, segments.append, self._origin_ns
        pairs = iter(stamps)
        for mark_ns, word in zip(pairs, pairs, strict=False):
            code, start_us = word & CODE, self.at_us
            if code >= marks.HANDED:
                add(Segment(GAP, (0, 0), start_us, start_us, word, mark_ns, None))
                continue
            at_us = (mark_ns - origin_ns) // 1000
            end_us = at_us = at_us if at_us > start_us else start_us
            if code == marks.PROBE:
                self._probe_us = at_us
                continue
            within, waited_us = stack[-1], None
            if self._probe_us is not None:
                end_us, self._probe_us = min(self._probe_us, at_us), None
                waited_us = at_us - end_us
            if self._lost:
                within, self._lost = _LOST, False
            own = word if code in _OWN_POSITION else code
            position = (self._previous, own) if within.is_gap else (within.position, self._previous)
            if code <= marks.IDLE:
                word = self._begin(code, word, own)
            elif code <= marks.EXHAUSTED:
                word = self._end(word >> BITS if code == marks.END else marks.FETCH, word)
            elif code == marks.EXCHANGE:
                word = self._exchange(word >> BITS)
            elif code == marks.WAIT:
                self._previous = hash((self._previous, code))
            add(Segment(within, position, start_us, end_us, word, mark_ns, waited_us))
            self.at_us = at_us
            if code != marks.FLUSH:
                self.moved_us = at_us
        return segments

    def _begin(self, code: int, word: int, position: int) -> int:
        stack, argument = self._stack, word >> BITS
        self._previous = position
        if len(stack) > 1:
            if code == marks.OPTIMIZER and stack[-1].code == code:  # one optimizer inside another
                if len(stack) < DEEPEST:
                    stack.append(stack[-1])
                return 0
            self._drop_stale(code)
        if code == marks.BACKWARD:
            stack.append(_BACKWARD)
        elif code == marks.OPTIMIZER:
            stack.append(_BEFORE_CLOSURE if argument & 1 else _OPTIMIZER)
        elif code == marks.USER:
            stack.append(OpenPhase(code, self.names.get(argument, phases.OTHER), 0, position, True))
        elif code in _WITH_PASS:
            ref = self.passes.get(argument, 0)
            first = code == marks.FETCH and ref in self.starting
            stack.append(OpenPhase(code, phases.STARTUP if first else _PHASES[code], ref, position))
            self.starting.discard(ref if first else 0)
        elif code in _PHASES:
            ref = self._site_of(argument) if code == marks.CHECKPOINT else 0
            stack.append(OpenPhase(code, _PHASES[code], ref, position))
        return word

    def _exchange(self, site: int) -> int:
        """It is still the backward pass, and ends as that does."""
        if self._stack[-1].code == marks.BACKWARD:
            self._stack[-1] = replace(
                _BACKWARD, phase=phases.COMMUNICATION, ref=self._site_of(site)
            )
        self._previous = marks.EXCHANGE
        return 0

    def _drop_stale(self, code: int) -> None:
        """A step that raises skips its hook, and an interrupt can come between any two marks."""
        stack = self._stack
        if code == marks.IDLE or len(stack) >= DEEPEST:
            del stack[1:]
        while code in _EXCLUSIVE and len(stack) > 1:
            top = stack[-1]
            has_closure = top.has_closure and code not in _WITH_PASS
            if top.code not in _EXCLUSIVE and (top.code != marks.OPTIMIZER or has_closure):
                return
            stack.pop()

    def _end(self, code: int, word: int) -> int:
        stack = self._stack
        place = len(stack) - 1
        while place and stack[place].code != code:
            place -= 1
        if not place:
            return 0
        self._previous = stack[place].position
        del stack[place:]
        if code == marks.BACKWARD and stack[-1].code == marks.OPTIMIZER:
            # Up to here a closure ran the script's code; the rest is the optimizer's.
            stack[1:] = [_AFTER_CLOSURE if o.code == marks.OPTIMIZER else o for o in stack[1:]]
        return word

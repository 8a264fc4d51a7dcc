"""Decides where steps end. A step is one batch consumed, whenever that batch was fetched."""

from __future__ import annotations

from collections.abc import Callable

from steptop.timeline.drafts import Draft, Pass
from steptop.timeline.releases import MOST_HELD, Releases
from steptop.timeline.repeats import Repeats, is_learning
from steptop.wire import marks, phases
from steptop.wire.entries import Entry, PassEnded, Span
from steptop.wire.marks import BITS, CODE

LONGEST_DRAFT = 4096  # spans
LOOK_AHEAD = 2  # batches that a prefetching loader has read at its first step


class Stepper:
    def __init__(
        self, rank: int, start_us: int, emit: Callable[[Entry], None], own: Callable[[int], Pass]
    ) -> None:
        """``own`` gives the pass of a loop without a DataLoader, from the word that it repeats."""
        self.releases = Releases(rank, start_us, emit)
        self.passes: dict[int, Pass] = {}  # by the agent's id
        self.explicit = False  # the script ends the steps that have no DataLoader
        self.draft = Draft()
        self.foreign: list[Pass] = []
        self._rank, self._emit, self._own = rank, emit, own
        self._repeats = Repeats(self.releases, own)
        self._fetching: Pass | None = None
        self._latest: list[Pass] = []  # those of the step before
        self._now_us = start_us

    def add(self, spans: list[Span], basis: int, word: int, at_us: int) -> None:
        """The spans up to a mark, and then that mark."""
        draft, code, argument = self.draft, word & CODE, word >> BITS
        draft.spans += spans
        draft.basis = max(draft.basis, basis)
        self._now_us = at_us
        if code == marks.END:
            if argument in marks.MODEL_CODES:
                draft.work_end = len(draft.spans)
                if draft.work_end > LONGEST_DRAFT:
                    self._release_part()
        elif code in marks.MODEL_CODES:
            self._model(code, word)
        elif code == marks.FETCHED:
            self._fetched(argument)
        elif code == marks.EXHAUSTED and self._fetching:
            self._end_pass(self._fetching, exhausted=True)
        elif code == marks.STEP:
            self._explicit_step(argument)
        elif code in (marks.FLUSH, marks.IDLE):
            self.close()
        elif code == marks.HANDED:
            self._handed(argument)
        elif one := self.passes.get(argument):
            self._loader(code, one)

    def age(self, now_us: int) -> None:
        """Lets go of what need wait no longer."""
        self.releases.age(now_us)
        draft = self.draft
        if len(draft.spans) > LONGEST_DRAFT:
            self._release_part()
        elif draft.has_model and not draft.passes and not self.explicit:
            self.draft = self._repeats.give_up_on_backward(draft, closing=False)
        elif not (draft.has_model or draft.passes or self.releases.held or self._is_explicit()):
            self.close()

    def close(self, keep_tail: bool = False) -> None:
        """Ends the draft. What follows its work is the step's only if the pass goes on."""
        draft = self.draft
        if draft.has_model and not draft.passes and not self.explicit:
            draft = self._repeats.give_up_on_backward(draft, closing=True)
        explicit, one = self._is_explicit(), draft.passes[0] if draft.passes else draft.own
        tail = Draft() if keep_tail or one is None else draft.cut(draft.work_end)
        if one is None or explicit:
            self.releases.between(draft, one)
        elif draft.has_model:
            self.releases.step(draft, one)
            self._latest = draft.passes
        else:
            self.releases.hold(draft, self._now_us)
        if not keep_tail:
            self.releases.between(tail)
        self.draft = Draft()

    def _is_explicit(self) -> bool:
        passes = self.draft.passes or [one for one in self._latest if not one.ended]
        return passes[0].loop.explicit if passes else self.explicit

    def _loader(self, code: int, one: Pass) -> None:
        draft = self.draft
        if code == marks.FETCH:
            self._fetching, one.foreign = one, False
            if one in draft.passes:
                if not one.loop.explicit:
                    self.close(keep_tail=True)
            elif not (self._is_mid_step() or (self.releases.held and not draft.has_model)):
                self.close()
        elif code == marks.START:
            is_peek = any(p.by_hand and p.batches == 1 and not p.loop.steps for p in draft.passes)
            if not self._is_mid_step() or (is_peek and not draft.has_model):
                self.close()
        elif code in (marks.TEARDOWN, marks.DROPPED):
            if draft.has_model and draft.passes[:1] == [one] and not one.ended:
                # After a `break`, the loop's body ran up to here.
                self.close(keep_tail=one.batches != one.length and not one.by_hand)
            if code == marks.DROPPED:
                self._end_pass(one, exhausted=False)
        elif code in (marks.RAN_OUT, marks.LET_GO):
            self._end_pass(one, exhausted=code == marks.RAN_OUT)

    def _is_mid_step(self) -> bool:
        """Whether another loader would be read for the step in hand, and not after it."""
        draft = self.draft
        if not draft.passes:
            return False
        one = draft.passes[0]
        if not draft.has_model:
            return not all(other.ended for other in draft.passes)
        expects_backward = one.loop.trains or not one.loop.steps
        return draft.learning and expects_backward and not one.ended

    def _fetched(self, leading: int) -> None:
        draft, one = self.draft, self._fetching
        if one is None:
            return
        one.add_batch(leading)
        if one not in draft.passes:
            draft.passes.append(one)
        draft.work_end = len(draft.spans)
        if draft.has_model or one.loop.explicit:
            draft.samples += one.waiting.popleft()

    def _handed(self, argument: int) -> None:
        if one := self.passes.get(argument >> marks.SIZE_BITS):
            one.add_batch(argument & (1 << marks.SIZE_BITS) - 1)
            one.foreign = True
            if one not in self.foreign:
                self.foreign = [*(p for p in self.foreign if p.waiting or not p.ended), one]

    def _end_pass(self, one: Pass, exhausted: bool) -> None:
        if one.ended:
            return
        one.ended, one.exhausted = True, exhausted or one.batches == one.length
        if not one.exhausted and one not in self.draft.passes and not self.releases.held:
            one.waiting.clear()
        self._emit(PassEnded(self._rank, one.id, self._now_us, one.exhausted))

    def _model(self, code: int, word: int) -> None:
        draft = self.draft
        has_weights = code == marks.FORWARD and word >> BITS & marks.WEIGHTS
        is_root = has_weights or code == marks.COMPILED
        is_root = is_root or (code == marks.BACKWARD and draft.root in (0, word))
        if draft.has_model and draft.passes and is_root and self._takes_next_batch(word):
            rest = draft.cut(draft.work_end)
            self.close(keep_tail=True)
            self.draft, rest.was_split = rest, True
        if not self.draft.has_model:
            self._consume()
        draft = self.draft
        if is_root:
            draft.root = draft.root or word
            if not draft.passes and not self.explicit:
                draft = self.draft = self._repeats.call(draft, word)
        if code == marks.BACKWARD:
            draft.backwards += 1
            draft.learning = False
        elif code == marks.OPTIMIZER:
            draft.optimizer_at.append(len(draft.spans))
        elif has_weights and is_learning(word):
            draft.learning = True

    def _consume(self) -> None:
        """The first model call of a step takes the oldest batch of each of its loaders."""
        if self.releases.held:
            self.draft = self.releases.take_held(self.draft)
        draft = self.draft
        if not draft.passes:
            draft.passes = [one for one in self._latest if one.waiting or self._goes_on(one)]
        if not draft.passes and (source := self._prefetched()):
            if not draft.was_split:
                self.close()
                draft = self.draft
            draft.passes = [source]
        draft.has_model = True
        for one in draft.passes:
            one.depth = one.depth or min(one.batches, MOST_HELD)
            while len(one.waiting) > one.depth and not one.foreign:  # the script skipped these
                one.waiting.popleft()
            draft.samples += one.waiting.popleft() if one.waiting else 0

    def _goes_on(self, one: Pass) -> bool:
        return one.loop.explicit and not one.ended

    def _prefetched(self) -> Pass | None:
        return next((one for one in self.foreign if one.foreign and one.waiting), None)

    def _takes_next_batch(self, word: int) -> bool:
        """Whether a model call with no fetch before it begins a step."""
        draft = self.draft
        one = draft.passes[0]
        if one.loop.explicit or (draft.learning and (one.loop.trains or not one.exhausted)):
            return False
        if one.foreign:
            source = self._prefetched()
            return source is not None and (word == draft.root or source.loop is not one.loop)
        if word != draft.root:
            return False
        if not one.waiting:  # one batch or a list of all, taken to be trained on for ever
            is_peek = one.by_hand and one.batches == 1 and not one.loop.steps
            is_cached = one.exhausted and one.depth == one.batches > LOOK_AHEAD
            return bool((is_peek and draft.optimizer_at) or (is_cached and draft.backwards))
        accumulates = bool(draft.backwards) and not draft.optimizer_at
        return len(one.waiting) > 1 or one.exhausted or draft.was_split or accumulates

    def _explicit_step(self, argument: int) -> None:
        if self.releases.held:
            self.draft = self.releases.take_held(self.draft)
        draft = self.draft
        passes = draft.passes or [one for one in self._latest if self._goes_on(one)]
        one = passes[0] if passes else self._own(marks.STEP)
        if not passes and not one.loop.steps:  # what came before its first call is not the loop's
            first = next((n for n, span in enumerate(draft.spans) if span.phase != phases.OTHER), 0)
            head, draft = draft, draft.cut(first)
            self.releases.between(head)
            draft.has_model, draft.backwards = head.has_model, head.backwards
        for other in passes:
            draft.samples += sum(other.waiting)
            other.waiting.clear()
        draft.samples = argument - 1 if argument else draft.samples
        self.releases.step(draft, one)
        self.draft, self._latest = Draft(), passes

    def _release_part(self) -> None:
        """A step of very many calls goes in parts, so that memory stays bounded."""
        if not self.draft.passes:
            self.draft = self._repeats.give_up_on_backward(self.draft, closing=True)
        draft = self.draft
        if len(draft.spans) > LONGEST_DRAFT:
            part = Draft(draft.spans, draft.basis, optimizer_at=draft.optimizer_at)
            self.releases.between(part, draft.passes[0] if draft.passes else draft.own)
            draft.spans, draft.optimizer_at, draft.work_end = [], [], 0
            draft.calls = {word: [(0, 0, calls[-1][2])] for word, calls in draft.calls.items()}
            self._repeats.forget()

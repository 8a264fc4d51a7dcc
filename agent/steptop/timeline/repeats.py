"""Finds the steps of a loop that has no DataLoader: they repeat a model call."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from steptop.timeline.drafts import Draft, Pass
from steptop.timeline.releases import Releases
from steptop.wire import marks

# A model that did not begin the step begins a loop of its own after this many calls.
NEW_LOOP_CALLS = 4
# So many calls with gradients and no backward are inference, and not one long forward pass.
UNUSED_GRADIENTS_US = 2_000_000
UNUSED_GRADIENTS_CALLS = 8


def is_learning(word: int) -> bool:
    return word & marks.CODE == marks.FORWARD and bool(word >> marks.BITS & marks.LEARNING)


class Repeats:
    def __init__(self, releases: Releases, pass_of: Callable[[int], Pass]) -> None:
        self._releases, self._pass_of = releases, pass_of
        self._never_backward: set[int] = set()
        self._root_calls: list[tuple[int, int, int]] = []

    def call(self, draft: Draft, word: int) -> Draft:
        """Returns the draft in which the call lies."""
        here = (draft.work_end, len(draft.spans), draft.backwards)
        if draft.backwards:
            self._never_backward.discard(draft.root)
        calls = draft.calls.setdefault(word, [])
        if word == draft.root:
            if not calls:
                self.forget()
            self._root_calls.append(here)
        complete = not (draft.learning or is_learning(word)) or word in self._never_backward
        if not calls or complete or draft.backwards > calls[-1][2]:
            calls.append(here)
        if len(calls) < (2 if word == draft.root else NEW_LOOP_CALLS):
            return draft
        return self._cut(draft, word, calls)

    def forget(self) -> None:
        self._root_calls = []

    def give_up_on_backward(self, draft: Draft, closing: bool) -> Draft:
        calls = self._root_calls
        if (
            draft.backwards
            or draft.root not in draft.calls
            or (draft.own and draft.own.loop.trains)
        ):
            return draft
        if len(calls) < UNUSED_GRADIENTS_CALLS:
            return draft
        if not closing and sum(s.host_us for s in draft.spans[calls[0][1] :]) < UNUSED_GRADIENTS_US:
            return draft
        self._never_backward.add(draft.root)
        return self._cut(draft, draft.root, calls)

    def _cut(self, draft: Draft, word: int, calls: list[tuple[int, int, int]]) -> Draft:
        """A step begins where the work of the one before ends, since it must get its batch."""
        one, backwards = self._pass_of(word), draft.backwards
        ends = [0, *(work_end for work_end, _, _ in calls[1:])]
        if draft.own is not one:
            ends[0] = calls[0][1]
            head, draft = draft, draft.cut(ends[0])
            if head.own:
                tail = head.cut(calls[0][0])
                head.backwards = calls[0][2]
                self._releases.step(head, head.own)
                head = tail
            self._releases.between(head)
        for (start, end), (before, after) in zip(pairwise(ends), pairwise(calls), strict=True):
            head, draft = draft, draft.cut(end - start)
            head.has_model, head.backwards = True, after[2] - before[2]
            self._releases.step(head, one)
        draft.own, draft.root, draft.has_model = one, word, True
        draft.backwards = backwards - calls[-1][2]
        self._root_calls = [(0, calls[-1][1] - ends[-1], 0)]
        draft.calls = {word: list(self._root_calls)}
        return draft

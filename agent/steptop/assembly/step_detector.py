"""Decides where steps end, from the marks alone.

A step is one batch consumed, whenever that batch was fetched. All the model's work until the next
fetch is that step's, unless there is evidence that a round of it (see ``rounds``) had another
batch. A round with no batch at all is a step by itself, and its loop is marked as inferred.
"""

from __future__ import annotations

from steptop.assembly.ids import IdRegistry
from steptop.assembly.loops import OpenPass
from steptop.assembly.rounds import (
    BACKWARD,
    LOOK_AHEAD_US,
    MANY,
    MAX_MODELS,
    Round,
    Rounds,
    related,
)
from steptop.assembly.scripted import ScriptedLoops
from steptop.assembly.segments import Segment
from steptop.assembly.tally import PendingStep, Tally
from steptop.protocol import marks
from steptop.protocol.marks import BITS, CODE

LONGEST = 20_000  # pieces that may wait for a decision; a longer step goes in parts
MAX_SOURCES = 16


class StepDetector:
    """Takes a rank's pieces in order, and says where to cut them into stretches."""

    def __init__(self, ids: IdRegistry, tally: Tally) -> None:
        self.passes: dict[int, OpenPass] = {}  # by the agent's id
        self.prefetched: OpenPass | None = None  # the latest pass that another thread reads
        self._ids, self._tally = ids, tally
        self._rounds = Rounds()
        self._step = PendingStep(0)
        self._held: list[PendingStep] = []  # batches with no model call yet, or only loaded
        self._sources: list[OpenPass] = []  # those that may have batches waiting, oldest first
        self._sites: dict[int, int] = {}  # by the word of a call
        self._fetching: OpenPass | None = None
        self._scripted = ScriptedLoops(ids, tally)
        self._position = self._work_end = self._first_phase = 0
        self._now_us = self._held_us = self._worked_us = 0
        self._trainings = 0  # rounds since the latest fetch

    def follow(self, key: int, new: OpenPass, by_hand: bool) -> None:
        self.passes[key], new.by_hand = new, by_hand

    def forget(self, key: int) -> None:
        del self.passes[key]

    def learn_length(self, key: int, length: int | None) -> None:
        known = self.passes[key]
        known.length = length or known.length

    def locate(self, word: int, site: int) -> None:
        if word == marks.STEP and self._scripted.site is None:
            self._scripted.site = site
        elif len(self._sites) < MAX_MODELS:
            self._sites.setdefault(word, site)

    def begun(self) -> tuple[int, int]:
        """The steps begun, and those of them that have reached backward."""
        step, calls = self._step, self._rounds.calls
        in_hand, backward = step.has_model, any(call.kind is BACKWARD for call in calls)
        another = bool(calls) and (not in_hand or (step.has_rounds and not step.fetched))
        trained = bool(step.trainings) + backward if another else bool(step.trainings or backward)
        steps = self._tally.steps + len(self._held) + in_hand + another
        return steps, self._tally.train_steps + trained

    def feed(self, segments: list[Segment]) -> None:
        if self._scripted.site is not None:
            self._scripted.find(segments, self.passes)
        for segment in segments:
            self._position += 1
            self._now_us = segment.end_us
            code, argument = segment.word & CODE, segment.word >> BITS
            if 0 < code <= marks.IDLE and self._first_phase <= self._tally.position:
                self._first_phase = self._position
            if code == marks.END:
                if argument in marks.MODEL_CODES:
                    self._rounds.end(argument, segment.end_us, self._position)
                    self._work_end = self._position
                if self._position - self._tally.position > LONGEST:
                    self.age(segment.end_us)
            elif code in marks.MODEL_CODES:
                self._call(segment.word)
            elif code == marks.FETCHED and self._fetching:
                self._fetched(self._fetching, argument)
            elif code == marks.EXHAUSTED and self._fetching:
                self._end_pass(self._fetching, exhausted=True)
            elif code == marks.STEP:
                self._scripted_step(argument)
            elif code in (marks.FLUSH, marks.IDLE):
                self.flush()
            elif code == marks.HANDED:
                if source := self.passes.get(argument >> marks.SIZE_BITS):
                    self._handed(source, argument & (1 << marks.SIZE_BITS) - 1)
            elif source := self.passes.get(argument):
                self._loader(code, source)

    def age(self, now_us: int) -> None:
        """Lets go of what need wait no longer."""
        self._assign(self._rounds.take(now_us))
        is_late = now_us - self._held_us > LOOK_AHEAD_US
        if self._held and is_late and not self._held[0].passes[0].loop.has_model:
            self._release_held()
        if self._position - self._tally.position > LONGEST:
            self._settle()
            self._release_held()
            self._tally.cut(self._step.start)
            self._tally.cut(self._position, next(iter(self._step.passes), None))
        elif not self._held and self._step.passes:
            self._tally.cut(self._step.start)
        elif not (self._held or self._rounds.calls or self._tally.keeps_gap or self._scripted.open):
            self._tally.cut(self._position)

    # Batches: a fetch ends the step before it.

    def _loader(self, code: int, source: OpenPass) -> None:
        if code == marks.FETCH:
            self._fetching, source.threaded = source, False
            source.asked += 1
            if source in self._step.passes or not self._is_mid_step():
                self._settle()
                if source in self._step.passes:
                    if not source.loop.explicit:
                        self._close(self._position)
                elif not self._held or self._step.passes:
                    self._close()
                if source.batches and not source.may_rebatch:
                    source.loop.rounds = max(source.loop.rounds, self._trainings)
                self._trainings = 0
        elif code == marks.START:
            step = self._step
            is_peek = any(p.by_hand and p.batches == 1 and not p.loop.steps for p in step.passes)
            if not self._is_mid_step() or (is_peek and not step.has_model):
                self.flush()
        elif code in (marks.TEARDOWN, marks.DROPPED):
            if self._step.passes[:1] == [source] and not source.ended:
                self._leave(source)
            if code == marks.DROPPED:
                self._end_pass(source, exhausted=False)
        elif code in (marks.RAN_OUT, marks.LET_GO):
            self._end_pass(source, exhausted=code == marks.RAN_OUT)

    def _leave(self, source: OpenPass) -> None:
        """The script lets go of the pass of the step in hand, usually by ``break``."""
        self._settle()
        if self._step.has_model:
            body_ran_on = source.batches != source.length and not source.by_hand
            self._close(self._position if body_ran_on else None)
        elif source.steps and source.loop.has_model:  # the model never got this batch
            self._step = PendingStep(self._position)

    def _is_mid_step(self) -> bool:
        """Whether another loader would be read for the step in hand, and not after it."""
        step = self._step
        if not step.has_model:
            return any(not source.ended for source in step.passes)
        own = step.passes[0]
        expects_backward = own.loop.trains or not own.loop.steps
        return bool(self._rounds.awaiting) and expects_backward and not own.ended

    def _fetched(self, source: OpenPass, size: int) -> None:
        step = self._step
        self._add_batch(source, size)
        if source not in step.passes:
            step.passes.append(source)
        step.end = self._work_end = self._position
        if step.has_model and not source.loop.explicit:
            step.samples += source.take_batch()

    def _handed(self, source: OpenPass, size: int) -> None:
        is_new_loop = not self.prefetched or self.prefetched.loop is not source.loop
        if is_new_loop and not (source.batches or self._rounds.awaiting):
            self._settle()  # the calls so far had none of its batches
        self._add_batch(source, size)
        source.threaded, self.prefetched = True, source

    def _add_batch(self, source: OpenPass, size: int) -> None:
        source.add_batch(size)
        if source not in self._sources:
            self._sources = [*(old for old in self._sources[-MAX_SOURCES:] if old.waiting), source]

    def _end_pass(self, source: OpenPass, exhausted: bool) -> None:
        if source.ended:
            return
        source.ended, source.exhausted = True, exhausted or source.batches == source.length
        is_in_use = source in self._step.passes or self._held
        if not (source.exhausted or is_in_use or (source.threaded and self._rounds.calls)):
            source.waiting.clear()
        self._tally.end_pass(source, self._now_us)

    def _call(self, word: int) -> None:
        """The first model call after a fetch takes the oldest batch of each loader."""
        step = self._step
        if step.has_model and word in self._rounds.trained:
            if step.passes[0].steps and step.passes[0].loop.learns is False:
                self.flush()  # evaluation is over, though its iterator lives on
        elif not step.has_model and (self._held or step.passes):
            is_list = self._held and self._held[0].passes[0].exhausted
            before = self._tally.last_loop
            if is_list and before and not before.has_model and before.steps > 1:
                self._release_held()  # one of several lists: nothing says which the model gets
            self._join_held()
            if self._step.passes:
                self._take_batches(self._step)
        self._rounds.begin(word, self._now_us, self._position)

    def _join_held(self) -> None:
        if self._held:
            steps, self._held = [*self._held, self._step], []
            self._step.start = steps[0].start
            self._step.passes = list(dict.fromkeys(p for step in steps for p in step.passes))

    def _take_batches(self, step: PendingStep) -> None:
        step.has_model = True
        for source in step.passes:
            if source.loop.explicit:  # steptop.step() takes all
                continue
            source.depth = source.depth or source.batches
            while len(source.waiting) > source.depth and not source.threaded:
                skipped = source.take_batch()  # or joined to the next: nothing tells which
                step.samples += skipped if source.may_rebatch else 0
                self._ids.mark_inferred(source.loop)
            step.samples += source.take_batch()

    # Rounds: each goes on with the step in hand, or begins one.

    def _settle(self) -> None:
        if self._rounds.calls:
            self._assign(self._rounds.take())

    def _assign(self, rounds: list[Round]) -> None:
        for work in rounds:
            if self._step.has_model and self._is_interlude(work):
                self._step.passes[0].waiting.appendleft(self._step.samples)
                self._step = PendingStep(work.calls[0].start)
            elif self._step.has_model and self._begins_step(work):
                self._close(self._step.end)
            step = self._step
            if step.has_model or self._open(work):
                own = step.passes[0]
                again = work.updates and step.updates and related(step.models, work.models)
                if again and not own.loop.explicit:
                    self._ids.mark_inferred(own.loop)  # the batch may have been cut up
                step.add(work)
                self._trainings += work.trains
                if not (own.has_batches or own.loop.explicit):
                    self._close(step.end)  # with no batches, each round is a step
            self._worked_us = work.calls[-1].at_us

    def _is_interlude(self, work: Round) -> bool:
        """Whether it is inference between a training batch's fetch and its use, if any."""
        step, own, last = self._step, self._step.passes[0], self._tally.last.get(True)
        if work.repeats < MANY or step.learns or step.infers or own.loop.explicit:
            return False
        is_usual = last is None or last.infers  # a rollout, as the step before had
        return own.loop.trains and not is_usual and bool(own.steps or work.leads_up)

    def _begins_step(self, work: Round) -> bool:
        step, own = self._step, self._step.passes[0]
        if own.loop.explicit or not step.has_rounds:
            return False
        if own.threaded and self._source(work):
            return True
        # The last waiting batch of a pass that goes on may have been fetched ahead.
        has_next = len(own.waiting) > 1 or (own.waiting and (own.exhausted or not step.fetched))
        if work.trains:
            accumulates = own.waiting and not step.updates
            return bool(step.trainings and (has_next or accumulates or self._is_used_up(step)))
        if step.trainings:
            return work.repeats >= MANY
        if own.loop.trains or work.leads_up:  # a rollout or a teacher, before the update
            return False
        return bool(has_next or own.replays or own.may_be_kept(for_training=False))

    def _is_used_up(self, step: PendingStep) -> bool:
        """Whether more training would be on another batch, though none was fetched."""
        own = step.passes[0]
        if own.may_rebatch:
            return True
        is_fetching = own.asked > own.batches and not own.ended
        is_left = own.replays or own.ended or (own.by_hand and not is_fetching)
        return bool(is_left) and step.trainings >= own.loop.rounds

    def _source(self, work: Round) -> OpenPass | None:
        """The pass with a batch waiting that suits this round."""
        for source in self._sources:
            suits = source.loop.learns in (None, work.learns) or not source.steps
            if source.waiting and suits and not (work.leads_up and source.loop.learns is not False):
                return source
        return None

    def _open(self, work: Round) -> bool:
        """Begins a step with a round that follows no fetch. Stray calls begin none."""
        step, last = self._step, self._tally.last.get(work.learns)
        if last and not related(last.models, work.models):
            last = None
        if own := self._scripted.open:
            step.passes, step.has_model = [own], True
            step.start = step.start if own.loop.steps else self._first_phase
            return True
        if source := self._source(work):
            together = last.passes if last and source in last.passes else [source]
            step.passes = [other for other in together if other.waiting]
        elif not (work.trains or work.repeats):
            return False
        else:
            step.passes = [self._without_batch(work, last)]
        # The time before it is its own, to get its batch, unless the loop begins here.
        loop, first = step.passes[0].loop, work.calls[0]
        is_soon = loop.steps and first.at_us - self._worked_us < LOOK_AHEAD_US
        if not (loop is self._tally.last_loop or is_soon):
            step.start = first.start
        step.fetched = False
        self._take_batches(step)
        return True

    def _without_batch(self, work: Round, last: PendingStep | None) -> OpenPass:
        """The pass of such a round: that of the last step on its models, where it can be."""
        own = last.passes[0] if last else None
        if last and own and work.trains and last.trainings:
            if own.has_batches and not (own.ended or self._is_used_up(last)):
                self._step.counted, self._step.trainings = True, last.trainings
                return own
            if own.may_rebatch or not own.has_batches:
                self._ids.mark_inferred(own.loop)
                return own
        if own and (own.replays or own.may_be_kept(for_training=work.trains)):
            replay = self._tally.pass_without_loader(own.loop, work.calls[0].at_us)
            replay.replays = own.replays or own
            self._ids.mark_inferred(own.loop)
            return replay
        site = self._sites.get(work.word, 0)
        loop = self._ids.loop(self._tally.rank, site, None, work.trains)
        self._ids.mark_inferred(loop)
        return self._tally.pass_without_loader(loop, work.calls[0].at_us)

    # steptop.step(): the script decides.

    def _scripted_step(self, argument: int) -> None:
        self._settle()
        self._join_held()
        step = self._step
        if not step.passes:
            step.passes = [self._scripted.open or self._scripted.without_loader(self._now_us)]
            if not step.passes[0].loop.steps and self._first_phase > self._tally.position:
                step.start = self._first_phase  # what came before is not the loop's
            elif not step.passes[0].loop.steps:
                step.start = self._position
        for source in step.passes:
            step.samples += sum(source.waiting)
            source.waiting.clear()
        step.samples = argument - 1 if argument else step.samples
        step.end = self._position
        self._tally.count(step, self._now_us)
        self._step, self._scripted.latest = PendingStep(self._position), step.passes[0]

    # Endings.

    def flush(self) -> None:
        """Ends whatever is in hand."""
        self._settle()
        self._close()
        self._release_held()
        self._tally.cut(self._position)

    def _close(self, end: int | None = None) -> None:
        """Ends the step in hand: at ``end``, or else with its work, as its pass does not go on."""
        step = self._step
        self._step = PendingStep(self._position if end is None else end)
        if not step.passes:
            return
        step.end, own = max(self._work_end, step.start) if end is None else end, step.passes[0]
        if own.loop.explicit or step.counted:
            self._tally.cut(step.start)
            is_loops = own.has_batches or step.updates
            self._tally.cut(step.end, own if is_loops else None, step.updates)
        elif step.has_model:
            self._tally.count(step, self._now_us)
        else:
            self._held_us = self._held_us if self._held else self._now_us
            self._held.append(step)
            if own.loop.steps and not own.loop.has_model:
                self._release_held()

    def _release_held(self) -> None:
        held, self._held = self._held, []
        for step in held:
            if not step.passes[0].loop.has_model:
                step.samples = sum(source.take_batch() for source in step.passes)
                self._tally.count(step, self._now_us)
            for source in step.passes if step.passes[0].loop.has_model else ():
                if source.ended:  # left over when a zip() ended
                    source.waiting.clear()

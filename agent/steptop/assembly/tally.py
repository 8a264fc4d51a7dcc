"""Books the steps that the detector has ended to their loops and passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from steptop.assembly.ids import IdRegistry
from steptop.assembly.lineages import Lineages
from steptop.assembly.loops import OpenLoop, OpenPass
from steptop.assembly.rounds import MAX_MODELS, ModelCall, Round
from steptop.assembly.stretches import Cut
from steptop.protocol.entries import PassBegan, PassEnded


@dataclass(eq=False, slots=True)
class PendingStep:
    """A step in hand. ``start`` and ``end`` are positions: the number of pieces up to a mark."""

    start: int
    passes: list[OpenPass] = field(default_factory=list)  # the first is its own
    end: int = 0  # of its work so far
    samples: int = 0
    has_model: bool = False
    has_rounds: bool = False
    infers: bool = False  # it has rounds of inference
    trainings: int = 0  # its rounds that train
    updates: int = 0
    learns: bool | None = None  # None where nothing shows it, as in compiled code
    models: set[int] = field(default_factory=set)
    fetched: bool = True  # it began at a fetch, and not at a round
    counted: bool = False  # only the rest of a step that inference interrupted
    learners: set[int] = field(default_factory=set)  # those of its models that had gradients
    first: ModelCall | None = None

    def add(self, work: Round) -> None:
        self.has_rounds, self.end = True, work.calls[-1].end
        self.infers |= bool(work.repeats)
        self.trainings += work.trains
        self.updates += work.updates
        if work.learns or work.models:
            self.learns = self.learns or work.learns
        if len(self.models) < MAX_MODELS:
            self.models |= work.models
            self.learners |= work.learners
        self.first = self.first or work.calls[0]


class Tally:
    """A rank's steps so far. It emits a cut for each, and for the time between them."""

    def __init__(self, rank: int, ids: IdRegistry, emit: Callable[[Cut | PassEnded], None]) -> None:
        self.rank, self._ids, self._emit = rank, ids, emit
        self.position = self.steps = self.train_steps = 0
        self.in_setup = True
        self.last: dict[bool, PendingStep] = {}  # with a model, by whether it learns
        self.last_loop: OpenLoop | None = None
        self.keeps_gap = False  # the time after the last step may be the next one's
        self._without_loader: dict[OpenLoop, OpenPass] = {}
        self._lineages = Lineages(ids)

    def cut(self, end: int, own: OpenPass | None = None, updates: int = 0) -> None:
        """Time that is no step: outside loops, or with ``own`` a part of one of its steps."""
        if end > self.position or updates:
            self.position, self.keeps_gap = max(end, self.position), False
            if own:
                self._emit(Cut(self.position, own.loop.info.id, own.id, optimizer_steps=updates))
            else:
                self._emit(Cut(self.position, setup=self.in_setup))

    def count(self, step: PendingStep, now_us: int) -> None:
        self._by_model(step)
        source, own = step.passes[0], self._by_grad_mode(step, now_us)
        loop = own.loop
        while step.trainings and source.may_rebatch and source.waiting:
            step.samples += source.take_batch()
            self._ids.mark_inferred(loop)
        if loop.steps and step.has_model and not (loop.has_model or loop.explicit):
            self._ids.mark_inferred(loop)  # the batches counted so far may have been read ahead
        if source.assumes_sizes and not loop.explicit:
            self._ids.mark_sizes_assumed(loop)
        self.cut(step.start)
        source.steps += 1
        loop.steps += 1
        loop.has_model |= step.has_model
        loop.trains |= bool(step.trainings)
        self.steps += 1
        self.train_steps += loop.trains
        # A first look at one batch, before the model is built, does not end the setup.
        self.in_setup &= loop.steps < 2 and not loop.trains
        if step.has_model:
            self.last[bool(step.learns)] = step
        self.last_loop, self.keeps_gap = loop, not step.fetched
        self.position = max(step.end, self.position)
        samples, borrowed = step.samples or None, 0 if own is source else source.id
        cut = Cut(self.position, loop.info.id, own.id, True, samples, step.updates, False, borrowed)
        cut.batch = source.batches - len(source.waiting)
        self._emit(cut)

    def pass_without_loader(self, loop: OpenLoop, at_us: int) -> OpenPass:
        if loop not in self._without_loader:
            began = PassBegan(self.rank, 0, 0, at_us)
            self._without_loader[loop] = self._ids.begin_pass(loop, began)
        return self._without_loader[loop]

    def end_pass(self, ended: OpenPass, at_us: int) -> None:
        self._emit(PassEnded(self.rank, ended.id, at_us, ended.exhausted))

    def finish(self, at_us: int) -> None:
        for own in self._without_loader.values():
            self.end_pass(own, at_us)

    def _by_model(self, step: PendingStep) -> None:
        """Moves a step to its model's loop. A loader's pass goes with its first step."""
        own, first = step.passes[0], step.first
        if first is None or own.replays or own.loop.info.others:
            return
        models, may_move = step.learners or step.models, not (own.has_batches and own.steps)
        loop = self._lineages.loop_for(own.loop, models, bool(step.trainings), may_move)
        if loop is own.loop:
            return
        if own.has_batches:
            self._move(own, loop)
            return
        if not loop.explicit:
            self._ids.mark_inferred(loop)
        if not loop.steps:  # the time before it went into making the model
            step.start = max(step.start, first.start)
        step.passes[0] = self.pass_without_loader(loop, first.at_us)

    def _move(self, own: OpenPass, loop: OpenLoop) -> None:
        own.loop.passes -= 1
        self._ids.begin_pass(loop, replace(own.began, length=own.length))
        own.loop = loop

    def _by_grad_mode(self, step: PendingStep, now_us: int) -> OpenPass:
        """The pass to book a step to. Training and evaluation on one loader are two loops."""
        own = step.passes[0]
        loop = own.loop
        if step.learns is None or own.began.loader is None or loop.explicit or loop.info.others:
            return own
        if loop.learns in (None, step.learns):
            loop.learns = step.learns
            return own
        twin = self._ids.twin(loop)
        twin.learns = step.learns
        if own.steps and not step.learns:  # evaluation borrows a batch from the training pass
            return self.pass_without_loader(twin, now_us)
        self._move(own, twin)
        return own

"""Says what a rank is doing right now, which may be well ahead of its finished steps."""

from __future__ import annotations

from steptop.timeline.drafts import Draft
from steptop.timeline.gaps import Sample
from steptop.timeline.notes import Notes
from steptop.timeline.pieces import Cutter
from steptop.timeline.workers import Crew
from steptop.wire import marks, messages, phases
from steptop.wire.entries import Pulse


def take_pulse(
    notes: Notes, crew: Crew, at_us: int, sample: Sample, queue: messages.Queue | None
) -> Pulse:
    cutter, releases = notes.cutter, notes.stepper.releases
    present, (sampled_us, site, call) = cutter.present, sample
    begun, learnt = _steps_in_hand(notes.stepper.draft, cutter)
    pulse = Pulse(notes.info.rank, at_us, present.phase, cutter.moved_us, site)
    pulse.steps = releases.steps + len(releases.held) + begun
    pulse.train_steps = releases.train_steps + learnt
    pulse.debugger = call == messages.PAUSED and sampled_us >= cutter.moved_us
    if present.phase == phases.OTHER and releases.in_setup and not pulse.steps:
        pulse.phase = phases.SETUP
    if present.phase in phases.LOADER and not present.is_gap:
        pulse.pass_id = present.ref
    if queue and (read := cutter.passes.get(queue.pass_id)):
        pulse.capacity = queue.capacity
        pulse.ready = crew.ready(queue, read, at_us)
        if present.code == marks.FETCH and present.ref == read:
            pulse.awaited = queue.awaited
    return pulse


def _steps_in_hand(draft: Draft, cutter: Cutter) -> tuple[int, int]:
    """Steps begun whose costs are not yet known, and those of them that reached backward."""
    begun, learnt = (
        int(draft.has_model and bool(draft.passes or draft.own)),
        int(draft.backwards > 0),
    )
    fresh, counted = not draft.has_model, draft.backwards > 0
    for piece in cutter.pieces:
        code = piece.word & marks.CODE
        if code == marks.FETCHED or (draft.own and piece.word == draft.root):
            fresh, counted = True, False
        if code in marks.MODEL_CODES and fresh:
            begun, fresh = begun + 1, False
        if code == marks.BACKWARD and not counted:
            learnt, counted = learnt + 1, True
    return begun, learnt

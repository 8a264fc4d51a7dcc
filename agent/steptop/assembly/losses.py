"""Makes one loss of the backward calls of each update, and notices when it stops being finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from steptop.protocol import values
from steptop.protocol.entries import Learning

POINT_US = 100_000  # quicker updates are averaged over this long
# Without any optimizer after so many calls or so long, each backward call stands by itself.
MOST_CALLS, LONGEST_US = 512, 60_000_000
TAKES_OVER = 10  # updates in a row, after which a new optimizer is not taking turns with the old
MAX_OPTIMIZERS = 4
SKIPS = 10  # updates in a row with a scaled loss that is not finite; a few are a scaler's way
RECOVERED = 20  # finite losses in a row


class UpdateValues(Struct, gc=False):
    """What went into one step of an optimizer."""

    at_us: int
    values: dict[str, float]
    summed: int


@dataclass
class Curve:
    """The updates of one optimizer that are not yet part of a point."""

    suffix: str | None  # of its names; None while it is not known whether it takes turns
    updates: list[UpdateValues] = field(default_factory=list)
    sent_us: int = -POINT_US


class LossCurves:
    """Takes a rank's values in order, and emits the points of its charts."""

    def __init__(self, rank: int, emit: Callable[[Learning], None]) -> None:
        self._rank, self._emit = rank, emit
        self._curves: dict[int, Curve] = {}  # by optimizer
        self._calls: list[tuple[int, float]] = []
        self._norm: float | None = None
        self._divisor = 1.0
        self._closure_calls: int | None = None
        self._optimizer: int | None = None  # the latest

    def add_loss(self, at_us: int, loss: float) -> None:
        if self._closure_calls is not None:
            if self._closure_calls:  # a search, and no accumulation
                self._close(self._calls[-1][0] if self._calls else at_us, {})
            self._closure_calls = 1
        self._calls.append((at_us, loss))
        is_long = self._optimizer is None and at_us - self._calls[0][0] > LONGEST_US
        if is_long or self._optimizer == 0 or len(self._calls) > MOST_CALLS:
            self._optimizer = 0
            self._release_calls()

    def add(self, at_us: int, kind: int, value: float) -> None:
        code = kind & values.CODE
        if code == values.UPDATE:
            self._optimizer = kind
            self._close(at_us, {} if math.isnan(value) else {"lr": value})
        elif code == values.SCALER_UPDATE and self._calls:  # so the scaler has skipped the step
            self._close(at_us, {})
        elif code == values.NORM:
            self._norm = math.hypot(self._norm or 0, value)
        elif code == values.DIVISOR:
            self._divisor = value
        elif code == values.CLOSURE:
            self._optimizer, self._closure_calls = kind & ~values.CODE | values.UPDATE, 0

    def flush(self, now_us: int | None = None) -> None:
        """Emits the points that are due, or without a time all that there is."""
        if now_us is None and self._optimizer is None:
            self._release_calls()
        for curve in list(self._curves.values()):
            if now_us is None and curve.suffix is None:
                self._take_over(curve)
            if now_us is None or now_us - curve.sent_us >= POINT_US:
                self._send(curve)

    def _release_calls(self) -> None:
        calls, self._calls = self._calls, []
        for at_us, loss in calls:
            self._book(0, UpdateValues(at_us, {"loss": loss}, 1))

    def _close(self, at_us: int, found: dict[str, float]) -> None:
        calls, norm, divisor = self._calls, self._norm, self._divisor
        self._calls, self._norm, self._divisor, self._closure_calls = [], None, 1.0, None
        if calls:
            loss = sum([loss for _, loss in calls])
            found = {"loss": loss * divisor / len(calls) if divisor > 1 else loss, **found}
            if norm is not None:
                found["grad_norm"] = norm
            self._book(
                self._optimizer or 0, UpdateValues(at_us, found, len(calls) if divisor == 1 else 1)
            )

    def _book(self, optimizer: int, update: UpdateValues) -> None:
        curves = self._curves
        if optimizer not in curves:
            curves[optimizer] = Curve(None if curves.keys() - {0} else "")
        curve = curves[optimizer]
        curve.updates.append(update)
        if curve.suffix is None:
            if len(curve.updates) >= TAKES_OVER:
                self._take_over(curve)
            return
        if len(curves) > 1:
            self._name_others()
        if update.at_us - curve.sent_us >= POINT_US:
            self._send(curve)

    def _name_others(self) -> None:
        """An earlier optimizer has stepped again, so those that came since take turns with it."""
        for key, other in list(self._curves.items()):
            if other.suffix is None:
                taken = len({each.suffix for each in self._curves.values()} - {None})
                other.suffix = f" {taken + 1}"
                if taken >= MAX_OPTIMIZERS:
                    del self._curves[key]

    def _take_over(self, new: Curve) -> None:
        """A new model, or a new stage of training."""
        for key, old in list(self._curves.items()):
            if old.suffix is not None:
                self._send(old)
                del self._curves[key]
        updates, new.updates, new.suffix = new.updates, [], ""
        for update in updates:
            new.updates.append(update)
            if update.at_us - new.sent_us >= POINT_US:
                self._send(new)

    def _send(self, curve: Curve) -> None:
        if curve.suffix is None or not curve.updates:
            return
        updates, curve.updates = curve.updates, []
        last, means, bad = updates[-1], {}, {}
        for name in last.values:
            known = [update.values[name] for update in updates if name in update.values]
            means[name + curve.suffix] = known[-1] if name == "lr" else sum(known) / len(known)
            if (count := len(known) - sum(map(math.isfinite, known))) > 1:
                bad[name + curve.suffix] = count - 1
        curve.sent_us = last.at_us
        self._emit(Learning(self._rank, last.at_us, means, last.summed, bad))


class Streak:
    """Says when a loss that is not finite is an alarm, and when it has come back."""

    def __init__(self) -> None:
        self.alarmed = False
        self.bad = 0  # losses since the last finite update
        self._good = self._skips = 0
        self._is_bad_update = False

    def add(self, loss: float, scaled: bool) -> bool:
        """Whether ``alarmed`` has changed."""
        if not math.isfinite(loss):
            self.bad, self._good, self._is_bad_update = self.bad + 1, 0, True
            if not self.alarmed and (not scaled or self._skips >= SKIPS):
                self.alarmed = True
                return True
        elif self.alarmed:
            self._good += 1
            if self._good >= RECOVERED:
                self.alarmed, self.bad, self._skips = False, 0, 0
                return True
        return False

    def end_scaled_update(self) -> None:
        self._skips = self._skips + 1 if self._is_bad_update else 0
        self.bad, self._is_bad_update = self.bad if self._skips else 0, False

"""The kinds of value that the agent takes from a training step. Each has a time and a number."""

from typing import Final

BITS: Final = 4
CODE: Final = (1 << BITS) - 1

# An optimizer is known by its id(), whose lowest BITS are zero. So UPDATE needs no arithmetic.
UPDATE: Final = 0  # | which optimizer; its learning rate, or NaN
LOSS: Final = 1  # what backward was called on
SCALED_LOSS: Final = 2  # what a GradScaler made that from
DIVISOR: Final = 3  # what a framework has divided the loss by; 0 if an update's add up to its loss
NORM: Final = 4  # of the gradients, before clipping
SCALED_NORM: Final = 5  # the same under a GradScaler, where it may overflow
CLOSURE: Final = 6  # | which optimizer; it begins a step that may take many losses
SCALER_UPDATE: Final = 7  # the end of a step, which the scaler may have skipped
NUMBER: Final = 8  # the script's own, of the step under way
LOGGED_LOSS: Final = 9  # from steptop.log()

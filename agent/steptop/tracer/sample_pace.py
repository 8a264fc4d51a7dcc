"""How often the stack is sampled.

A sample holds up a thread that is busy in Python, and adds little once the same step has been seen
many times. So samples become rarer while a job goes on at its usual speed.
"""

from __future__ import annotations

from steptop.protocol.messages import SAMPLE_EVERY_US

EVERY_S = SAMPLE_EVERY_US / 1e6
MOST_THINNED = 5
# Each of these adds EVERY_S to the wait.
MARKS = 2500  # about 250 steps
CLOSE_SAMPLES = 150
SLOWED = 0.6  # of the usual speed
USUAL_S = 5.0  # over which that is taken


class SamplePace:
    def __init__(self) -> None:
        self.every_s = EVERY_S
        self._seen = self._usual_rate = 0.0

    def follow(self, marks: int, seconds: float) -> None:
        """The job made so many marks in that time. One that has slowed is sampled in full again."""
        self._seen, rate = self._seen + marks / MARKS, marks / seconds
        thinned = min(max(self._seen, 1), MOST_THINNED) if rate > SLOWED * self._usual_rate else 1
        self.every_s = EVERY_S * thinned
        self._usual_rate += (rate - self._usual_rate) * min(seconds / USUAL_S, 1)

    def take_close_one(self) -> float:
        """The wait for a sample that takes the GIL twice, and so costs double."""
        self._seen += 1 / CLOSE_SAMPLES
        return 2 * self.every_s

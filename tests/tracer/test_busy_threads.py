import random

import pytest

from steptop.tracer.busy_threads import GilLoss

WALL_NS = 25_000_000


def lost_share(waits, own, other):
    """Samples wait at that rate, and two threads run for about those shares of the time."""
    chance, loss, lost_ns = random.Random(0), GilLoss(), 0
    for _ in range(400):
        swing = chance.uniform(-1, 1) * min(own, 1 - own, other, 0.25)
        own_ns, other_ns = int((own + swing) * WALL_NS), int((other - swing) * WALL_NS)
        lost_ns += loss.since_last(chance.random() < waits, WALL_NS, own_ns, [other_ns])
    return lost_ns / (400 * WALL_NS)


def test_a_holder_that_takes_turns_with_training_is_charged_all_of_its_time():
    assert lost_share(waits=0.8, own=0.38, other=0.62) == pytest.approx(0.62, abs=0.06)


@pytest.mark.parametrize("own", [0.1, 0.3, 0.5, 0.95])
def test_a_thread_that_works_without_the_gil_stays_below_a_finding(own):
    # The training thread runs pure Python, which holds up samples, and otherwise reads files.
    assert lost_share(waits=own, own=own, other=0.9) < 0.25

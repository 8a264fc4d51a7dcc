"""No garbage collection runs on our threads, whatever the script does meanwhile."""

import gc
import sys
import threading
import time
from _thread import allocate_lock

import pytest

from steptop.system import threads


@pytest.fixture
def on_ours():
    """The collections that have run on a thread that `threading` did not start."""
    seen, before, interval = [], gc.get_threshold(), sys.getswitchinterval()
    others = set(sys._current_frames())  # such as the test runner's own

    def callback(moment, info):
        if threads.is_foreign(threading.get_ident()) and threading.get_ident() not in others:
            seen.append(moment)

    gc.callbacks.append(callback)
    yield seen
    gc.callbacks.remove(callback)
    gc.set_threshold(*before)
    sys.setswitchinterval(interval)


class Busy:
    """One of our threads, which is in the middle of its work for as long as the block lasts."""

    def __enter__(self):
        self._go, working = allocate_lock(), threading.Event()
        self._go.acquire()

        def work():
            working.set()
            self._go.acquire()
            self.made = [[] for _ in range(100)]

        self._thread = threads.Thread(work)
        self._thread.start()
        working.wait()

    def __exit__(self, *error):
        self._go.release()
        self._thread.join(10)


def test_a_threshold_that_is_set_while_we_work_waits_until_we_are_done(on_ours):
    real, before = (gc.get_threshold, gc.set_threshold), gc.get_threshold()
    with Busy():
        assert gc.get_threshold() == before
        gc.set_threshold(1, 7)
        assert gc.get_threshold() == (1, 7, before[2])
    assert on_ours == []
    assert (gc.get_threshold, gc.set_threshold) == real
    assert gc.get_threshold() == (1, 7, before[2])


@pytest.mark.parametrize("thresholds", [(), (1, 2, 3, 4), ("1",), (1.5,), (2**40,), (1, None)])
def test_a_bad_threshold_is_refused_as_ever(on_ours, thresholds):
    before = gc.get_threshold()
    with pytest.raises((TypeError, OverflowError)) as bare:
        gc.set_threshold(*thresholds)
    gc.set_threshold(*before)
    with Busy(), pytest.raises(bare.type):
        gc.set_threshold(*thresholds)
    assert gc.get_threshold() == before


def test_a_threshold_is_kept_that_goes_past_our_stand_in(on_ours):
    set_threshold = gc.set_threshold
    with Busy():
        set_threshold(12345)
    assert gc.get_threshold()[0] == 12345


def test_threads_that_take_turns_at_any_moment(on_ours):
    def work():
        for _ in range(3000):
            threads.wait(threads.call(time.sleep, 0))

    gc.set_threshold(1)
    sys.setswitchinterval(1e-6)
    ours = [threads.Thread(work), threads.Thread(work)]
    for thread in ours:
        thread.start()
    last = 1
    while any(thread.is_alive() for thread in ours):
        assert gc.get_threshold()[0] == last
        gc.set_threshold(last := 3 - last)
        with threads.no_collections():
            pass
    for thread in ours:
        thread.join(10)
    assert on_ours == [] and gc.get_threshold()[0] == last

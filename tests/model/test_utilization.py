"""The estimate against the truth, on scripted steps whose idle time is known."""

import pytest

from steptop.model import driver_windows, metrics
from steptop.model.utilization import latest_utilization, rank_utilization, utilization
from steptop.protocol import entries as e
from support.scripted import Host


def gpu(driver=None, device="cuda:0", **reading):
    """`driver` is its figure, or gives that for the time in seconds."""
    host = Host(device=device, timing="events")
    figure = driver if callable(driver) else lambda now: driver
    if driver is not None:
        host.each_second = lambda now: [e.DriverReading(0, "NVML", figure(now), **reading)]
    host.rank.begin()
    return host


def starved(host, steps=60):
    """Of 175 ms, 100 are work: 33 in a forward pass that ends with an empty queue."""
    span = host.rank.span
    for _ in range(steps):
        host.rank.step(
            span("data", 60, host=91), span("forward", 48), span("backward", 67, 0, 36, busy=31)
        )
    return host


def launching(host, steps=60):
    for _ in range(steps):
        host.rank.step(forward=60, backward=90, optimizer=10)
    return host


def used(host):
    return rank_utilization(host.job.ranks[0])


def test_an_empty_queue_gives_no_estimate_and_no_finding():
    host = starved(gpu())
    assert used(host).estimate is None and used(host).low < 100 / 175 < used(host).high
    assert host.rules == ["input-bound"]


def test_the_driver_says_how_much_of_the_unclear_time_was_work():
    found = used(starved(gpu(100 / 175)))
    assert (found.estimate, found.source) == (pytest.approx(100 / 175, abs=0.005), "driver")
    assert found.idle == pytest.approx({"data": 60 / 175, "launch": 15 / 175}, abs=0.005)


def test_copies_are_added_to_the_drivers_figure_which_counts_only_kernels():
    host = gpu(0.45)
    span = host.rank.span
    for _ in range(60):
        host.rank.step(span("transfer", 20, 0, 0, call=e.QUEUED, busy=20), span("forward", 80))
    assert used(host).estimate == pytest.approx(0.65, abs=0.005)


@pytest.mark.parametrize("host_ms", [1, 5, 10, 15, 19, 25, 60])
def test_an_estimate_from_timing_holds_whether_the_host_part_was_busy_or_idle(host_ms):
    host = gpu()
    for _ in range(20):
        forward = host.rank.span("forward", 100, host=host_ms, busy=100 - host_ms)
        host.rank.step(forward, host.rank.span("other", 0, 6, 100 - host_ms, e.READBACK))
    estimate = used(host).estimate
    assert (estimate is None) == (host_ms > 20)
    assert estimate is None or 0.9 - 1e-9 <= estimate <= 1.1 - host_ms / 100 + 1e-9


def test_a_hidden_wait_in_one_phase_is_not_launch_bound():
    for driver in (None, 0.98):
        host = gpu(driver)
        for _ in range(100):
            backward = host.rank.span("backward", 40, host=1, busy=39)
            host.rank.step(backward, host.rank.span("other", 0, 0, 39), forward=35)
        assert host.rules == []


@pytest.mark.parametrize("doing", [e.RUNS_CODE, e.IN_HOOK])
def test_a_line_in_the_model_is_charged_no_more_than_the_device_was_idle(doing):
    def slow_code(driver):
        host = launching(gpu(driver))
        line = e.SampledLine("forward", host.line(7, "y = y[mask]"), 0, doing, 1000)
        host.send(e.SampledLines(0, 1, [line]))
        return [found for found in host.findings if found.rule == "slow-code"]

    assert slow_code(0.96) == []
    (found,) = slow_code(0.75)
    assert found.lost_s == pytest.approx(0.25 * 59 * 0.16, rel=0.03)
    assert "waits for the device" not in (found.catch or "")
    assert "waits for the device" in slow_code(None)[0].catch


def test_launch_bound_claims_only_what_was_idle():
    found = launching(gpu(0.4)).only("launch-bound")
    assert found.lost_s == pytest.approx(0.6 * 59 * 0.16, rel=0.01)
    assert launching(gpu(0.97)).rules == []
    assert launching(gpu()).only("launch-bound").lost_s is None


def test_blocking_launches_are_named():
    for driver, rules in ((None, []), (0.5, ["launch-bound"])):
        host = gpu(driver)
        host.send(e.RankInfo(0, 1000, device="cuda:0", timing="events", launches_block=True))
        assert launching(host).rules == rules
    assert "CUDA_LAUNCH_BLOCKING" in host.findings[0].advice


def test_a_read_back_is_not_charged_with_work_that_follows_it():
    def run(driver):
        host = gpu(driver)
        host.line(6, "loss.item()")
        span = host.rank.span
        for _ in range(100):
            backward = span("backward", 60, host=4, busy=56)
            host.rank.step(span("forward", 40), backward, span("other", 0, 6, 56, e.READBACK))
        return host

    assert "sync-stall" not in run(None).rules + run(0.97).rules
    assert 2 < run(0.75).only("sync-stall").lost_s <= 0.25 * 10


@pytest.mark.parametrize(
    ("reading", "estimate"),
    [
        ({"other_processes": 1}, None),
        ({"other_processes": 1, "own_utilization": 0.55}, 0.55),
        ({}, None),  # more than the timing allows, and nobody knows whose
        ({"other_processes": 0}, 0.95),  # then it is the job's, on another stream
    ],
)
def test_a_neighbours_work_is_not_the_jobs(reading, estimate):
    found = used(starved(gpu(0.95, **reading)))
    assert found.estimate == (estimate and pytest.approx(estimate, abs=0.005))
    assert found.high >= (estimate or 0)


def test_a_driver_that_the_timing_refutes_is_ignored():
    assert used(starved(gpu(0.0))).estimate is None


def test_time_outside_the_loop_does_not_dilute_it():
    host = launching(gpu(lambda now: 0.0 if 8.5 < now < 20.5 else 0.4), 50)
    for _ in range(12):
        host.rank.book([host.rank.span("other", 1000)])
    assert used(launching(host, 50)).estimate == pytest.approx(0.4, abs=0.02)


def test_loops_that_alternate_within_a_reading_share_it():
    host = gpu(0.5 * 0.3 + 0.5 * 1.0)
    for _ in range(100):
        host.rank.begin(loop=1).step(forward=20, backward=30)
        host.rank.begin(loop=2).step(host.rank.span("forward", 50, busy=50))
    train, evaluation = (utilization(loop.busy) for loop in host.job.ranks[0].loops.values())
    assert (train.estimate, evaluation.estimate) == pytest.approx((0.3, 1.0), abs=0.03)


def test_a_profile_gives_the_work_of_a_step_and_not_its_own_slowed_share():
    host = starved(gpu(), 30)
    host.send(e.Profile(0, steps=3, wall_us=3 * 400_000, busy_us=3 * 100_000))
    found, rank = used(starved(host)), host.job.ranks[0]
    assert (found.estimate, found.source) == (pytest.approx(100 / 175), "profile")
    assert metrics.ceiling(rank, rank.loops[1]).speedup == pytest.approx(1.75)


@pytest.mark.parametrize(("depths_ms", "estimate"), [((10, 12), 1.0), ((10, 1), None)])
def test_a_launch_queue_that_stays_full_is_a_busy_device(depths_ms, estimate):
    host, (first, second) = gpu(), depths_ms
    span = host.rank.span
    for _ in range(20):
        host.rank.step(
            span("forward", 60, host=60 - first, busy=first),
            span("backward", 120, host=120 + first - second, busy=second),
            span("other", 0, 6, second, e.READBACK),
        )
    assert used(host).estimate == estimate


@pytest.mark.parametrize(
    ("driver", "phase", "after_5_s", "at_last"),
    [
        (0.0, "backward", 0.5, 0.0),
        (1.0, "backward", 1.0, 1.0),
        (None, "data", 0.5, 0.0),
        (None, "backward", None, None),
    ],
)
def test_the_figure_stays_live_during_a_stall(driver, phase, after_5_s, at_last):
    host = gpu(None if driver is None else lambda now: 1.0 if now <= 20 else driver)
    for _ in range(200):
        host.rank.step(host.rank.span("backward", 100, busy=100))
    rank = host.job.ranks[0]

    def latest():
        return latest_utilization(host.job, rank, rank.loops[1], 10_000_000, 16).estimate

    assert latest() == pytest.approx(1.0)
    host.rank.enter(phase).wait(5)
    assert latest() == (after_5_s and pytest.approx(after_5_s, abs=0.03))
    host.wait(100)
    assert latest() == pytest.approx(at_last, abs=0.001)
    assert len(rank.driver_windows) <= driver_windows.MAX_WINDOWS

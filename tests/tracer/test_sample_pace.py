"""When samples become rarer, and when not."""

from steptop.tracer.sample_pace import EVERY_S, MOST_THINNED, SamplePace


def after(seconds, steps_per_s, pace=None):
    pace = pace or SamplePace()
    for _ in range(round(4 * seconds)):
        pace.follow(round(10 * steps_per_s / 4), 0.25)
    return pace


def test_the_first_steps_are_sampled_in_full():
    assert after(20, steps_per_s=10).every_s == EVERY_S


def test_a_step_that_has_been_seen_often_is_sampled_less():
    assert after(1, steps_per_s=2000).every_s == MOST_THINNED * EVERY_S


def test_a_job_that_slows_is_sampled_in_full_until_that_speed_is_usual():
    pace = after(30, steps_per_s=100)
    assert after(2, 30, pace).every_s == EVERY_S
    assert after(30, 30, pace).every_s == MOST_THINNED * EVERY_S


def test_a_stall_is_sampled_in_full_for_as_long_as_it_lasts():
    assert after(600, 0, after(30, steps_per_s=100)).every_s == EVERY_S


def test_samples_that_cost_double_become_rarer_sooner():
    pace = SamplePace()
    assert {pace.take_close_one() for _ in range(450)} == {2 * EVERY_S}
    assert after(1, 4, pace).every_s > 2 * EVERY_S

import itertools

import pytest

from steptop_tui.app.view_model import RefreshRate


def period_after(costs_s, refresh=4, mode="LIVE"):
    pace = RefreshRate(refresh, itertools.accumulate([0, *costs_s]).__next__)
    return [pace.period_s(mode) for _ in costs_s][-1]


def test_cheap_frames_come_at_the_refresh_rate():
    assert period_after([0.002] * 5) == 0.25
    assert period_after([0.002] * 5, refresh=0.5) == 2


def test_costly_frames_come_less_often_but_every_second():
    assert period_after([0.012] * 5) == pytest.approx(0.5)
    assert period_after([0.2] * 5) == 1


def test_work_in_only_some_frames_is_counted():
    assert period_after([0.006, 0.006, 0.015] * 4) == pytest.approx(0.375)


def test_one_costly_frame_changes_nothing():
    assert period_after([0.002, 0.002, 0.002, 0.5]) == 0.25


def test_a_replay_keeps_its_rate_and_a_paused_view_rests():
    assert period_after([0.2] * 5, mode="REPLAY") == 0.25
    assert period_after([0.002] * 5, mode="PAUSED") == 1

"""The script's own step number, the first NaN and the post-mortem, on the screen."""

import re
from contextlib import closing

import pytest

from steptop.protocol import entries as e
from steptop_tui.sources import open_source
from steptop_tui.sources.player import Player
from steptop_tui.views.epochs import EpochsView
from steptop_tui.views.tabs import TABS
from support.exact_runs import TRAINING_MS, ExactRun, steptop
from support.screens import in_event_loop, showing

TRACEBACK = 'Traceback (most recent call last):\n  File "/w/data.py", line 9\nOSError: [b]cut'


@pytest.fixture
def recording(tmp_path):
    """Resumed at update 500, with three batches to an update and evaluations between."""
    run = ExactRun().epoch([{"forward": 5}] * 2, loop=2)
    run.add(e.LoopInfo(0, 1, 1))
    for nth in range(120):
        number = 501 + nth // 3
        if nth == 60:
            run.add(e.NotFinite(0, run.now_us, step=number, loop=1))
        run.add(e.StepNumber(0, number)).stretch(TRAINING_MS, loop=1, step=True, samples=8)
        run.add(e.Count(0, run.now_us, "Trainer", number - 1, 900, numbers=True))
        if nth == 80:
            run.add(e.Alert(run.now_us, "not-finite", "critical", step=521))
        if nth % 30 == 29:
            run.epoch([{"forward": 5}] * 17, loop=2)
    run.add(e.Failed(run.now_us, "exception", "OSError", "[b]cut", "/w/data.py:9", TRACEBACK, 0, 7))
    run.save(tmp_path / "run.steptop", "failed", 1)
    return str(tmp_path / "run.steptop")


@pytest.fixture
def player(recording):
    with closing(open_source([recording])) as source:
        player = Player(source)
        player.read()
        yield player


def number(player):
    return player.read().hosts[0].ranks[0].step


def test_going_to_a_step_takes_the_scripts_number(player):
    assert player.read().numbers == (501, 540)
    for wanted, reached in {510: 510, 511: 511, 539: 539, 3: 501, 9999: 540}.items():
        player.to_number(wanted)
        assert number(player) == reached
    player.to_number(511)
    player.step_by(-1)
    assert number(player) == 510


def test_the_next_finding_is_the_very_step_of_the_first_nan(player):
    player.to_start()
    for _ in range(2):  # and then there is no further one
        player.to_alert(1)
        assert number(player) == 521


@pytest.mark.parametrize("size", [(76, 22), (80, 24), (120, 40)])
@in_event_loop
async def test_the_failure_stands_above_every_view_and_opens(recording, size):
    async with showing(open_source([recording]), size) as screen:
        assert "step 540/900" in screen.text
        for key in "1234567vf":
            rows = (await screen.press("escape", key)).splitlines()
            assert rows[2].startswith(" FAILED  OSError: [b]cut") and "q quit" in rows[-1]
        text = await screen.press("e")
        assert "At /w/data.py:9, loading sample 7, around step 540." in text
        assert 'File "/w/data.py", line 9' in text


@pytest.mark.parametrize("assumed", [False, True])
@in_event_loop
async def test_each_rate_of_assumed_samples_is_marked(tmp_path, assumed):
    run = ExactRun().epoch([{"forward": 5, "backward": 5}] * 20)
    run.add(e.LoopInfo(0, 1, 1, sizes_assumed=assumed)).save(path := tmp_path / "run.steptop")
    rate = "~800" if assumed else "800"
    assert f" {rate} samples/s overall" in steptop("report", path).stdout
    async with showing(open_source([str(path)]), size=(160, 50)) as screen:
        overview = await screen.press("1")
        assert "Whole run" in overview and set(re.findall(r"(\S+) samples/s", overview)) == {rate}
        assert f" {rate} " in await screen.press(str(TABS.index(EpochsView) + 1))


def test_the_report_says_batches_where_the_scripts_steps_are_updates(recording):
    words = " ".join(steptop("report", recording).stdout.split())
    assert "120 batches" in words and "3 to a step A batch takes" in words


@in_event_loop
async def test_the_epochs_pauses_count_an_evaluation_inside_an_epoch(tmp_path):
    ExactRun().interrupted_epoch(40, 10, 200).save(path := tmp_path / "run.steptop")
    async with showing(open_source([str(path)])) as screen:
        shown = await screen.press(str(TABS.index(EpochsView) + 1))
        assert re.search(r"evaluation .* 800 ms", shown) and "800 ms of it inside epochs" in shown

"""Keys and clicks, in the running app."""

import contextlib
import re

import pytest
from textual import events

from steptop.protocol import entries as e
from steptop_tui.app.application import WatchApp, skip_setup
from steptop_tui.app.controls import Controls
from steptop_tui.app.display import DisplayOptions
from steptop_tui.app.keys import KEYS
from steptop_tui.app.picker import PickApp
from steptop_tui.app.view_model import ViewModel
from steptop_tui.sources import open_source
from steptop_tui.sources.base import SourceError
from steptop_tui.sources.discovery import FoundRun
from steptop_tui.sources.player import Player
from steptop_tui.views import do
from support.exact_runs import TRAINING_MS, ExactRun
from support.screens import AsIfLive, in_event_loop, in_state, showing
from support.story import LIVE_US, STALLED_US


def header(text):
    return text.split("\n")[0]


def scrubber_step(text):
    return int(re.search(r"step +(\d+)", text.split("\n")[-2])[1])


def ruler(text):
    return next(line for line in text.split("\n") if "←─" in line)


@in_event_loop
async def test_the_real_rules_reach_the_screen(recorded):
    async with showing(in_state(recorded(), "live")) as screen:
        assert "lost at the end of an epoch" in screen.text
        details = await screen.press("enter")
        assert "teardown-stall" in details
        assert "/project/train.py:41" in details


@in_event_loop
async def test_pausing_freezes_the_view_while_the_job_goes_on(recorded):
    source = AsIfLive(recorded(), LIVE_US)
    async with showing(source) as screen:
        assert re.search(r"PAUSED +00:50", await screen.press("space"))
        source.now_us += 3_000_000
        assert re.search(r"PAUSED +00:50", await screen.refresh())
        assert re.search(r"LIVE +00:53", await screen.press("space"))


@in_event_loop
async def test_a_live_view_winds_back_and_returns(recorded):
    async with showing(in_state(recorded(), "live")) as screen:
        assert re.search(r"REPLAY +00:46", await screen.press("left", "left"))
        assert "Waiting for the first step" in await screen.press("home")
        assert re.search(r"LIVE +00:50", await screen.press("end"))
        assert re.search(r"LIVE +00:50", await screen.press("home", ">"))  # Terminal.app keeps End


@in_event_loop
async def test_replay_goes_by_step_finding_and_click(recorded):
    async with showing(in_state(recorded(), "over"), replay=True) as screen:
        assert "2x" in await screen.press("+")
        assert scrubber_step(await screen.press("g", "1", "x", "2", "0", "enter")) == 120
        assert scrubber_step(await screen.press("]")) == 121
        assert scrubber_step(await screen.press("[", "[")) == 119
        assert "00:38" in header(await screen.press("n"))
        assert "No finding begins before" in await screen.press("N")
        assert re.search(r"01:0[567]", header(await screen.click("!─")))


@in_event_loop
async def test_a_bar_opens_its_lines(recorded):
    async with showing(in_state(recorded(), "live")) as screen:
        lines = await screen.press("up", "up", "up", "enter")
        assert "In other, each step" in lines
        assert "writer.add_images('batch', images)" in lines
        await screen.press("escape")
        await screen.click("transfer")
        assert "In transfer, each step" in await screen.refresh()
        assert "pause after" in await screen.click("Epochs")


@in_event_loop
async def test_the_timeline_zooms_pans_and_finds_the_slowest_step(recorded):
    async with showing(in_state(recorded(), "live")) as screen:
        assert " 400 ms " in ruler(await screen.press("4"))
        assert "transfer waited" in screen.text
        assert " 800 ms " in ruler(await screen.press("s"))
        before = ruler(await screen.press("w"))
        assert ruler(await screen.press("a")) != before
        assert "PAUSED" in header(screen.text)
        assert ruler(await screen.press("d")) == before
        slowest = await screen.press("enter")  # long gone from the latest steps
        assert "Step 58 " in slowest
        assert re.search(r"the device sat idle \d+ ms during data", slowest)


@in_event_loop
async def test_the_slowest_of_very_quick_steps_is_found(recorded):
    async with showing(in_state(recorded(step_us=400, length=800, fails=False), "over")) as screen:
        number = re.search(r"▸step (\d+)", await screen.press("4"))[1]
        assert f"Step {number} " in await screen.press("enter")


@in_event_loop
async def test_ranks_sort_and_open(recorded):
    async with showing(in_state(recorded(ranks=4, device="cpu", length=30), "over")) as screen:
        assert "by data" in await screen.press("7", "s", "s")
        assert "rank 2" in header(await screen.press("enter"))
        assert "rank 3" in header(await screen.press("r"))


@in_event_loop
async def test_output_filters(recorded):
    async with showing(in_state(recorded(), "live")) as screen:
        filtered = await screen.press("6", "/", *"SAVED", "enter")
        assert "saved epoch 2" in filtered
        assert "loading" not in filtered
        assert "loading" in await screen.press("escape")


@in_event_loop
async def test_a_key_asks_for_stacks(recorded):
    source = in_state(recorded(), "live")
    async with showing(source) as screen:
        assert "No stacks so far" in await screen.press("t")
        assert source.stack_requests == 1


@in_event_loop
async def test_a_probe_that_is_off_is_told(recorded):
    info = e.RankInfo(0, 4000, probes_off={"teardown": "torch has no _shutdown_workers"})
    async with showing(in_state(recorded(extra=(info,)), "live")) as screen:
        assert "The teardown probe is off" in screen.text
        assert "╭ Note " in await screen.click("Note:")


@in_event_loop
async def test_an_untimed_device_shows_no_cost(recorded):
    spans = [e.Span("forward", 5000, 5000)]
    steps = [e.Stretch(0, 2_000_000, spans, 1, 1, True, basis=e.HOST_ONLY)] * 3
    async with showing(AsIfLive(recorded(extra=tuple(steps)), 2_250_000)) as screen:
        assert "host time only" in screen.text
        assert re.search(r"forward .* - +100% +5.0 ms", screen.text)


@in_event_loop
async def test_one_table_gives_help_and_palette(recorded):
    async with showing(in_state(recorded(), "live"), (120, 56)) as screen:
        controls = screen.app.controls
        offered = [key for key in controls.offered() if key.action.verb is not do.SHOW]
        shown = await screen.press("?")
        assert all(key.words in shown for key in offered)
        assert "Zoom in" not in shown
        assert "By phase" in await screen.press("escape", "2", ":", *"logged", "enter")
        assert "supply" in await screen.press("1", ":", *"work", "enter")
        for key in KEYS:
            assert any(key.action.verb in part.handlers for part in (controls, *controls.views))


@in_event_loop
async def test_ctrl_c_offers_to_interrupt(recorded):
    calls = []
    async with showing(in_state(recorded(), "live"), interrupt=lambda: calls.append(1)) as screen:
        assert "Interrupt the job?" in await screen.press("ctrl+c")
        assert "Interrupt the job?" not in await screen.press("escape")
        assert not calls
        await screen.press("ctrl+c", "i")
        assert calls == [1]
        assert screen.app.controls.interrupted


@pytest.mark.parametrize("key", ["q", "ctrl+c"])
@in_event_loop
async def test_leaving_a_job_that_is_not_ours(recorded, key):
    async with showing(in_state(recorded(), "live")) as screen:
        await screen.pilot.press(key)
    assert screen.app.controls.leaving
    assert not screen.app.controls.interrupted


@in_event_loop
async def test_the_bell_rings_once_for_a_new_critical_finding(recorded):
    source, rings = AsIfLive(recorded(), 30_000_000), []
    async with showing(source) as screen:
        screen.app.bell = lambda: rings.append(source.now_us)
        for source.now_us in (LIVE_US, STALLED_US, STALLED_US + 1_000_000):
            await screen.refresh()
    assert rings == [STALLED_US]


@in_event_loop
async def test_no_color_paints_no_colour(recorded, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with showing(in_state(recorded(), "live")) as screen:
        styles = [s.style for y in range(24) for s in screen.app.canvas.render_line(y)]
        colours = [colour for style in styles for colour in (style.color, style.bgcolor) if colour]
        assert colours
        assert all(colour.is_default for colour in colours)


@in_event_loop
async def test_a_source_that_fails_closes_the_screen():
    class Refusing:
        def latest(self):
            raise SourceError("a frame is too large")

    app = WatchApp(Player(Refusing()), DisplayOptions())
    await app.run_async(headless=True)
    assert str(app.failure) == "a frame is too large"


@pytest.mark.parametrize(("keys", "chosen"), [("down enter", "old"), ("1", "[b]new"), ("q", None)])
@in_event_loop
async def test_the_picker(keys, chosen):
    runs = [
        FoundRun("0000000a", "old", "running", 1.0, "a"),
        FoundRun("0000000b", "[b]new", "running", 2, "a"),
    ]
    app = PickApp(runs, DisplayOptions())
    async with app.run_test() as pilot:
        await pilot.pause()
        assert "[b]new" in app.table.render_line(1).text
        await pilot.press(*keys.split())
    assert (app.chosen and app.chosen.name) == chosen


@pytest.mark.parametrize(
    ("key_ago_s", "later_key", "leaves_after_s"),
    [(None, None, 0), (3600, None, 0), (5, None, 10), (5, "2", None)],
)
def test_the_screen_of_our_own_job_waits_only_for_somebody(
    recorded, key_ago_s, later_key, leaves_after_s
):
    with contextlib.closing(in_state(recorded(), "live")) as source:
        player = Player(source, clock=lambda: 0.0)
        controls, model = Controls(player, interrupt=lambda: None), ViewModel(player)

        def leaves(now_s):
            controls.take(model.frame(controls.view, controls.choice), now_s)
            return controls.leaving

        assert not leaves(-(key_ago_s or 1))
        if key_ago_s:
            controls.press("2")
        source.link = "ended"
        leaves(0)
        if later_key:
            controls.press(later_key)
        assert next((now_s for now_s in range(100) if leaves(now_s)), None) == leaves_after_s


@pytest.mark.parametrize(("steps", "at_us"), [(9, 533_000), (0, 0)])
def test_a_replay_plays_from_the_first_step_if_there_is_one(tmp_path, steps, at_us):
    path = ExactRun().epoch([TRAINING_MS] * steps).save(tmp_path / "run.steptop")
    with contextlib.closing(open_source([str(path)])) as source:
        player = Player(source, replay=True, clock=lambda: 0.0)
        skip_setup(player, source)
        assert (player.read().at_us, player.mode) == (at_us, "REPLAY")


@in_event_loop
async def test_a_run_that_was_not_watched_to_its_end_says_so(recorded):
    path = recorded(extra=[e.Notice("a fault of its own", stepped_aside=True)])
    async with showing(in_state(path, "over")) as screen:
        assert "Not watched to the end: a fault of its own" in screen.text


@in_event_loop
async def test_a_prompt_opens_the_input_line_where_the_page_has_its_label(recorded):
    source = in_state(recorded(), "live")
    async with showing(source) as screen:
        source.prompt = "hidden"
        await screen.refresh()
        await screen.pilot.press("q", "7", "enter")
        await screen.settle()
        line, rows = screen.app.answer_line, screen.text.split("\n")
        assert len(rows) == 24 and rows[line.region.y] == " Input >" and line.region.x == 9
        assert line.password and source.typed == ["q7\n"]
        line.value = "é" * 3000
        await screen.pilot.press("enter")
        assert "takes lines of up to" in screen.text and line.value and len(source.typed) == 1
        await screen.pilot.press("escape")
        assert not line.display and "i answers" in await screen.refresh()


@in_event_loop
async def test_a_dialog_takes_keys_typed_ahead_cursor_keys_and_a_paste(recorded):
    async with showing(in_state(recorded(), "live"), ascii=True) as screen:
        for key in "6/q[b]":
            screen.app.post_message(events.Key(key, key))
        await screen.pilot.pause()
        await screen.pilot.press("left", "left", "left")
        screen.app.post_message(events.Paste("x y"))
        await screen.pilot.pause()
        assert "qx y[b]" in screen.text and screen.text.isascii()
        assert 'Output with "qx y[b]"' in await screen.press("enter")

"""The Overview answers its five questions once each, and leads to the rest."""

import math
import re

import pytest

from steptop.protocol import entries as e
from steptop_tui.drawing.theme import Theme
from steptop_tui.figures.charts import Chart, Trends, logged_charts
from steptop_tui.figures.timeline import StepMark
from steptop_tui.sources import open_source
from steptop_tui.views.charts import chart_box, history_box
from steptop_tui.views.lanes import Window, step_marks
from support.exact_runs import TRAINING_MS, ExactRun, steptop
from support.screens import AsIfLive, in_event_loop, in_state, showing
from support.traces import SimulatedTrace


def lines(block):
    return ["".join(span.text for span in row) for row in block]


def learning(step_ms=TRAINING_MS, batches_a_step=1):
    run = ExactRun().epoch([step_ms] * 2)
    for nth in range(2, 120):
        number = 1 + nth // batches_a_step
        run.add(e.StepNumber(0, number)).stretch(step_ms, loop=1, step=True, samples=8)
        run.add(e.Count(0, run.now_us, "Trainer", number - 1, 900, numbers=True))
        run.add(e.Logged(0, run.now_us, {"lr": 0.1, "loss": 2.0 if nth < 60 else 0.5}))
    return run


def live(run, tmp_path):
    now_us = run.now_us
    return AsIfLive(run.stretch({"other": 2000}).save(tmp_path / "run.steptop"), now_us)


@in_event_loop
async def test_the_smallest_screen_has_each_answer_once(tmp_path):
    async with showing(live(learning({**TRAINING_MS, "data": 99}), tmp_path)) as screen:
        text = screen.text
    for answer in (" left", "loss", " to 0.500", "waits for data", "with workers"):
        assert text.count(answer) == 1, text
    assert re.search(r"data .* 99.0 ms", text)
    assert not any(noise in text for noise in ("host", "Ranks", "None", "Step time"))


@in_event_loop
async def test_a_healthy_job_is_promised_nothing(tmp_path):
    run = learning({"data": 4, "forward": 20, "backward": 30})
    async with showing(live(run, tmp_path)) as screen:
        assert "No findings so far" in screen.text and "the model sets the pace" in screen.text
        assert await screen.press("7") == await screen.press("1")  # there are no ranks to show


@in_event_loop
async def test_batches_are_not_called_steps_where_the_script_counts_updates(tmp_path):
    async with showing(live(learning(batches_a_step=4), tmp_path)) as screen:
        assert "╭ Batch " in screen.text and "batches, 4 to a step" in screen.text


@pytest.mark.parametrize("size", [(80, 30), (160, 45)])
@in_event_loop
async def test_each_box_is_one_enter_down_and_esc_back(recorded, size):
    async with showing(in_state(recorded(), "live"), size) as screen:
        opened = set()
        for _ in range(3):
            before = await screen.press("up")
            await screen.press("enter")
            opened.add(screen.app.controls.view.title)
            assert await screen.press("escape") == before
        assert opened == {"Workers", "System", "Charts"}


@pytest.mark.usefixtures("fixed_findings")
@in_event_loop
async def test_a_hang_is_told_once(recorded):
    async with showing(in_state(recorded(), "stalled")) as screen:
        assert screen.text.count("for worker 2") == 1
        assert "for worker 2" in (await screen.press("5")).splitlines()[-2]


@pytest.mark.parametrize("count", [10, 30, 300])
def test_a_clipped_outlier_is_marked_at_any_density(count):
    for spike, marked in ((15.0, False), (5000.0, True)):
        values = [10.0 + n % 3 for n in range(count)]
        values[7] = spike
        history = Trends(tuple((("data", 1000 * ms),) for ms in values), 1, count)
        chart = Chart("loss", "number", tuple(values), "step", 1, count)
        for block, peak in (
            (history_box(history, 60, 8, Theme()), "▲ 5.0 s"),
            (chart_box(chart, 60, 8), "▲ 5000"),
        ):
            assert ("▲" in lines(block)[1]) == (peak in lines(block)[-1]) == marked


def test_the_loss_lies_along_the_steps_however_unevenly_it_is_read(tmp_path):
    run = ExactRun().epoch([TRAINING_MS] * 2)
    for step in range(3, 101):
        run.stretch({"forward": 10 if step < 50 else 500}, loop=1, step=True)
        if step >= 50 or step % 10 == 3:
            run.add(e.Logged(0, run.now_us, {"loss": math.nan if step == 75 else 1.0}))
    (chart,) = logged_charts(run.state.ranks[0])
    plot = lines(chart_box(chart, 110, 6))[1].split("│")[2].removesuffix(" ")
    along = plot.index("×") / (len(plot) - 1)
    assert chart.first + along * (chart.last - chart.first) == pytest.approx(75, abs=2)


@in_event_loop
async def test_a_trace_shows_no_readings_that_it_lacks(tmp_path):
    SimulatedTrace().run().save(tmp_path / "trace.json")
    async with showing(open_source([str(tmp_path / "trace.json")]), (160, 45)) as screen:
        text = await screen.press("5")
        assert "by torch.profiler" in text and "pid" not in text and "threads" not in text


@in_event_loop
async def test_a_spike_that_a_mean_hides_is_told_at_its_true_height(tmp_path):
    run = ExactRun()
    for step in range(400):
        logged = e.Logged(0, run.now_us, {"loss": 1000.0 if step == 77 else 1.0})
        run.stretch(TRAINING_MS, logged, step=True, loop=1)
    path = run.save(tmp_path / "run.steptop")
    assert "the highest was 1000" in steptop("report", path, "--html").stdout
    async with showing(open_source([str(path)])) as screen:
        assert "▲ 1000" in await screen.refresh()


def test_a_steps_number_is_never_cut_short_in_the_timeline():
    step = StepMark(90, 100, "train", 250, None)
    for columns, shown in ((20, "│─"), (40, "│250")):
        assert lines([step_marks([step], Window(0, 100, columns), step)])[0].strip() == shown


def test_an_evaluations_steps_say_so_in_the_timeline():
    steps = [StepMark(0, 50, "train 2", 700, None), StepMark(50, 100, "eval", 61, None)]
    assert lines([step_marks(steps, Window(0, 100, 20), None)])[0].strip() == "│700      │eval 61"


def test_the_chosen_step_does_not_cut_the_number_before_it():
    steps = [StepMark(0, 15, "train", 250, None), StepMark(15, 40, "train", 251, None)]
    assert lines([step_marks(steps, Window(0, 100, 20), steps[1])])[0].strip() == "│251─"

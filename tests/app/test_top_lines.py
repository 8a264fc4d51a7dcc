"""`c` lists the lines that take time, wherever in a step they lie."""

from steptop.protocol import entries as e
from steptop_tui.sources import open_source
from support.exact_runs import ExactRun
from support.screens import in_event_loop, showing


@in_event_loop
async def test_the_loaders_and_the_models_lines_share_their_phases_time(tmp_path):
    run = ExactRun().epoch([{"data": 100, "forward": 40, "backward": 60}] * 20)
    times = [
        e.DataTime("line", "", 90, 0, False, False, 1_500_000, hits=75),
        e.DataTime("line", "", 91, 0, False, False, 500_000, hits=25),
    ]
    run.add(
        *(
            e.Site(90 + n, "/w/job.py", n, "f", text)
            for n, text in enumerate(("a()", "b()", "c()"))
        ),
        e.DataTimes(0, 1, 20, 1, False, times),
        e.SampledLines(0, 1, [e.SampledLine("forward", 92, 0, e.RUNS_CODE, 800)]),
    )
    async with showing(open_source([str(run.save(tmp_path / "run.steptop"))])) as screen:
        rows = [row.split() for row in (await screen.press("c")).splitlines() if "job.py" in row]
    assert [(row[1], *row[-3:-1]) for row in rows[:3]] == [
        ("~75.0", "a()", "data"),
        ("~40.0", "c()", "forward"),
        ("~25.0", "b()", "data"),
    ]

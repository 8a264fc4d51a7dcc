import json
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from steptop import units
from steptop.model.job import Job
from steptop.protocol import entries as e
from steptop.reports.report import report
from steptop.reports.text import markdown, summary
from steptop.system.paths import data_dir
from steptop_tui.figures import run as run_snapshot
from steptop_tui.figures.scope import Choice, choose
from support.exact_runs import TRAINING_MS, ExactRun, steptop

HOSTILE = "\x1b[31m[b]<img src=x>|*a*\x1b]0;title\x07\n# `x`"


def reported(*paths):
    return json.loads(steptop("report", *paths, "--json").stdout, parse_constant=pytest.fail)


def test_json_has_the_promised_keys_and_its_costs_add_up(tmp_path):
    run = ExactRun().epoch([TRAINING_MS] * 10, workers=2, teardown_ms=70)
    run.add(e.Fetched(0, 1, 1, 5, 40_000, 0, 0), e.Logged(0, 1, {"loss": float("nan")}))
    whole = reported(run.save(tmp_path / "run.steptop", "failed", 3))
    assert (whole["status"], whole["exit_code"]) == ("failed", 3)
    (rank,) = whole["ranks"]
    assert (rank["device"], rank["wall_s"], rank["utilization"]) == ("cpu", 0.9, None)
    assert sum(times["cost_s"] for times in rank["phases"].values()) == pytest.approx(0.9)
    assert rank["logged"]["loss"] == {
        "last": None,
        "min": 1,
        "max": 10,
        "not_finite": 1,
        "source": "steptop.log",
    }
    (loop,) = rank["loops"]
    counts = {"kind": "train", "steps": 10, "samples": 80, "optimizer_steps": 10}
    assert loop.items() >= counts.items()
    one = {"steps": 10, "num_workers": 2, "batch_size": 8, "teardown_s": 0.07, "wall_s": 0.4}
    assert loop["passes"][0].items() >= one.items()
    assert loop["workers"][0].items() >= {"id": 1, "batches": 5, "busy_s": 0.04}.items()


def test_several_recordings_are_the_hosts_of_one_job(tmp_path):
    runs = [ExactRun(rank=rank, world_size=2).epoch([TRAINING_MS] * 9) for rank in (1, 0)]
    paths = (
        runs[0].save(tmp_path / "b.steptop"),
        runs[1].save(tmp_path / "a.steptop", "killed", 137),
    )
    whole = reported(*paths)
    assert [rank["rank"] for rank in whole["ranks"]] == [0, 1]
    assert (whole["status"], whole["exit_code"]) == ("killed", 137)
    assert "Ranks" in steptop("report", *paths).stdout


def test_the_summary_ends_with_the_finding_and_fits_80_columns():
    run = ExactRun().epoch([{**TRAINING_MS, "data": 99}] * 100)
    text = summary(Job([run.state]))
    assert text.index("Train loop at train.py:41") < text.index("input-bound (")
    assert "If the model never waited, this loop would be about 4.1x as fast." in text
    assert max(map(len, text.splitlines())) <= 80


def test_estimates_are_marked_and_host_time_is_not_called_cost():
    def text(basis):
        return summary(Job([ExactRun(device="mps:0").epoch([TRAINING_MS] * 9, basis=basis).state]))

    assert "~20.0 ms" in text(e.ESTIMATED)
    assert "~20.0 ms" not in text(e.MEASURED)
    assert "not timed in 9 of 9 steps" in text(e.HOST_ONLY)
    assert "cost" not in text(e.HOST_ONLY).partition("Not judged")[0]


def test_every_moment_of_a_run_can_be_reported():
    run = ExactRun(device="cuda:0")
    moments = [
        lambda: run.add(e.Heartbeat(0, 0, "startup", 0), e.SystemReading(), e.DeviceMemory(0)),
        lambda: run.epoch([]).add(e.DriverReading(0, "NVML")),
        lambda: run.epoch([{"data": 0}]),
        lambda: run.epoch([TRAINING_MS]).add(e.RankInfo(1, 7)),
    ]
    for happen in moments:
        happen()
        assert summary(Job([run.state])).startswith("steptop: train, running for")
        assert json.dumps(report(Job([run.state])), allow_nan=False) and markdown(Job([run.state]))


def test_users_text_stays_text():
    run = ExactRun(HOSTILE).epoch([{**TRAINING_MS, HOSTILE: 5}] * 9)
    shown = "[b]<img src=x>|*a* # `x`"
    assert summary(Job([run.state])).count(shown) >= 2
    assert "\x1b" not in summary(Job([run.state]))
    html = MarkdownIt().enable("table").render(markdown(Job([run.state])))
    assert '<td style="text-align:left">[b]&lt;img src=x&gt;|*a* # `x`</td>' in html
    assert "<img" not in html


def test_bad_input_gets_one_line(tmp_path):
    (tmp_path / "empty.steptop").touch()
    (tmp_path / "notes.txt").write_text("not a recording, but long enough to be one")
    names = ("empty.steptop", "notes.txt", "gone.steptop", ".")
    for arguments in [*([tmp_path / name] for name in names), [], ["x", "--json", "--markdown"]]:
        result = steptop("report", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert result.stderr.startswith("steptop: ") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (None, "-"),
        (float("nan"), "-"),
        (4e-5, "40 us"),
        (0.0049, "4.9 ms"),
        (0.9999, "1.0 s"),
        (119.9, "2 min 00 s"),
        (7499, "2 h 05 min"),
    ],
)
def test_durations(seconds, text):
    assert units.duration(seconds) == text


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(1.084, "about 1.08x"), (4.14, "about 4.1x"), (12.4, "about 12x"), (458.5, "over 20x")],
)
def test_a_prediction_has_no_false_precision(ratio, text):
    assert units.factor(ratio) == text


def test_a_failed_jobs_error_is_the_summarys_last_line():
    run = ExactRun().epoch([{**TRAINING_MS, "data": 99}] * 100)
    run.add(e.RankEnded(0, run.now_us, error="KeyError: 'x'"), e.Ended("failed", 1))
    assert summary(Job([run.state])).splitlines()[-1].strip() == "KeyError: 'x'"
    assert markdown(Job([run.state])).index("KeyError") < markdown(Job([run.state])).index(
        "input-bound"
    )


def test_a_file_that_its_live_run_has_yet_to_write_stands_for_that_run(tmp_path, monkeypatch):
    (unwritten := tmp_path / "new.steptop").touch()
    # The id leads to a finished run here, which spares the test a race with a real collector.
    written = ExactRun("young").save(tmp_path / "young.steptop")
    live = SimpleNamespace(id=str(written), recording=unwritten)
    monkeypatch.setattr("steptop_tui.cli.loading.live_runs", lambda: [live])
    assert steptop("report", unwritten).stdout.startswith("steptop: young")


def on_screen(*runs):
    hosts = Job(run.state for run in runs)
    return run_snapshot.summary(hosts, [], choose(hosts, [], Choice()))


def words(run):
    return " ".join(summary(Job([run.state])).split())


@pytest.mark.parametrize("count", [0, 9])
def test_a_run_whose_agent_stepped_aside_says_so_first(count):
    run = ExactRun().epoch([TRAINING_MS] * count)
    run.add(e.Notice("earlier"), e.Notice("it broke", stepped_aside=True), e.Ended("finished", 0))
    if not count:
        run.state.ranks.clear()
    assert report(Job([run.state]))["stepped_aside"] == "it broke"
    assert (on_screen(run).stepped_aside, on_screen(run).notices[0]) == ("it broke", "it broke")
    for text in (summary(Job([run.state])), markdown(Job([run.state]))):
        title, why, *_ = filter(None, text.splitlines())
        assert "NOT WATCHED TO THE END" in title and "it broke" in why
        assert "has been seen" not in text and "No findings" not in text


@pytest.mark.parametrize(("other", "status"), [("finished", "ended"), ("failed", "failed")])
def test_an_unknown_ending_claims_no_success_and_hides_no_failure(other, status):
    runs = ExactRun().add(e.Ended("ended")), ExactRun(rank=1).add(e.Ended(other))
    assert report(Job([run.state for run in runs]))["status"] == on_screen(*runs).status == status
    assert "ended after 500 ms (exit code unknown)" in words(runs[0])


def test_wall_time_is_the_clocks_and_what_the_costs_miss_is_shown():
    inflated = ExactRun(device="mps:0").epoch([{**TRAINING_MS, "forward": (10, 30)}] * 10)
    (rank,) = report(Job([inflated.state]))["ranks"]
    assert (rank["wall_s"], rank["unaccounted_s"]) == (0.83, -0.2)
    assert "The costs exceed the clock's time by 200 ms" in words(inflated)

    gapped = ExactRun().epoch([TRAINING_MS] * 5)
    gapped.now_us += 400_000
    gapped.epoch([TRAINING_MS] * 5).now_us += 2_000_000
    gapped.add(e.Ended("finished", 0))
    assert report(Job([gapped.state]))["ranks"][0]["unaccounted_s"] == 0.4
    assert "330 ms training (10%), 2.4 s other (74%). 400 ms of that are unaccounted" in words(
        gapped
    )


def test_there_is_no_ceiling_with_several_ranks():
    def ceiling(world_size):
        run = ExactRun(world_size=world_size).epoch([{**TRAINING_MS, "data": 99}] * 9)
        return report(Job([run.state]))["ranks"][0]["loops"][0]["ceiling"]

    assert ceiling(1)["speedup"] > 4 and ceiling(2) is None


def test_inferred_steps_and_the_loop_of_all_others_are_marked():
    run = ExactRun().epoch([TRAINING_MS] * 9).add(e.LoopInfo(0, 1, 1, inferred=True, others=True))
    (loop,) = report(Job([run.state]))["ranks"][0]["loops"]
    assert loop["steps_inferred"] and loop["others"]
    assert "Others on cpu: ~9 steps" in words(run)
    assert (on_screen(run).standing.loop, on_screen(run).standing.inferred) == ("others", True)
    assert "Train loop at train.py:41 on cpu: 9 steps" in words(run.add(e.LoopInfo(0, 1, 1)))


def test_a_loop_without_a_loader_claims_no_count_of_epochs():
    assert "9 steps in 1 epoch" in words(ExactRun().interrupted_epoch(9, 99, 0))
    assert "9 steps A step takes" in words(ExactRun().interrupted_epoch(9, 99, 0, dataset=None))


def test_no_findings_is_said_only_where_the_rules_could_judge():
    assert words(ExactRun().epoch([TRAINING_MS] * 99)).endswith("No findings")
    short = words(ExactRun().epoch([TRAINING_MS] * 3))
    assert "Not judged" in short and "No findings" not in short


def test_a_mistyped_name_and_a_page_without_a_redirection_get_a_hint():
    (folder := data_dir()).mkdir()
    ExactRun("before").epoch([TRAINING_MS] * 3).save(folder / "before.steptop")
    assert "did you mean 'before'?" in steptop("report", "befor").stderr
    assert "write `> out.html`" in steptop("report", "before", "--html", "out.html").stderr

import re
from html.parser import HTMLParser

import pytest

from steptop.model.job import Job
from steptop.protocol import entries as e
from steptop.reports.text import summary
from steptop_tui.drawing.report_page import page
from support.exact_runs import TRAINING_MS, ExactRun, steptop

HOSTILE = "\"'></title></svg></style><script>x</script><img src=x onerror=y>\x1b[31m é"
INERT = {
    *("html", "head", "meta", "title", "style", "body", "h1", "h2", "h3", "p", "pre", "span", "i"),
    *("table", "tr", "th", "td", "figure", "figcaption", "svg", "path", "rect", "polyline", "text"),
}
STARVED_MS = {**TRAINING_MS, "data": 99}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attrs for tag, attrs in self.elements if tag == wanted]


def test_the_page_has_the_findings_then_the_charts_then_the_figures(tmp_path):
    path = ExactRun().epoch([STARVED_MS] * 50).save(tmp_path / "run.steptop")
    shown = Parsed(steptop("report", path, "--html").stdout)
    order = ["finished in", "input-bound (", "loss", "Step time by phase", "Train loop", "ran with"]
    places = [shown.text.index(words) for words in order]
    assert places == sorted(places)
    heights = [float(rect["height"]) for rect in shown.all("rect")[:4]]
    assert [height / sum(heights) for height in heights] == pytest.approx(
        [ms / 131 for ms in STARVED_MS.values()], abs=0.002
    )
    (line,) = shown.all("polyline")
    ys = [float(point.split(",")[1]) for point in line["points"].split()]
    assert ys == sorted(ys, reverse=True) and ys[0] > ys[-1]  # the logged value rises


def test_users_text_stays_text_and_nothing_is_fetched():
    run = ExactRun(HOSTILE, arguments=HOSTILE).epoch([{**STARVED_MS, HOSTILE: 30}] * 50)
    run.add(*(e.Logged(0, at_us, {HOSTILE: 1.0}) for at_us in (1, run.now_us)))
    run.add(e.Notice(HOSTILE), e.RankEnded(0, run.now_us, f"ValueError: {HOSTILE}"))
    html = page(Job([run.add(e.Ended("failed", 1)).state]))
    shown = Parsed(html)
    assert {tag for tag, _ in shown.elements} <= INERT
    names = {name for _, attrs in shown.elements for name in attrs}
    assert not {name for name in names if re.match("on|src|href|xlink", name)}
    assert "url(" not in html and "@import" not in html
    assert html.isascii() and "\x1b" not in html
    assert "<img src=x onerror=y> é" in shown.text.partition("Why it failed")[2]


@pytest.mark.parametrize("losses", [[1.0, 1.0], [1e308, -1e308], [float("nan")] * 2, [2.0]])
def test_odd_losses_stay_on_the_chart(losses):
    run = ExactRun()
    for loss in losses:
        run.stretch({"other": 1000}, e.Logged(0, run.now_us, {"loss": loss}))
    shown = Parsed(page(Job([run.state])))
    for line in shown.all("polyline"):
        assert all(0 <= float(n) <= 760 for n in re.split("[ ,]", line["points"]))
    assert ("× NaN or infinite, 2 times" in shown.text) == (losses[0] != losses[0])


def test_an_outlier_is_cut_off_and_marked_and_estimates_are_too():
    steps = [*[TRAINING_MS] * 10, {**TRAINING_MS, "data": 1968}, *[TRAINING_MS] * 10]
    text = Parsed(page(Job([ExactRun(device="mps:0").epoch(steps, basis=e.ESTIMATED).state]))).text
    assert "▲ cut off: up to 2.0 s" in text and "~99.0 ms" in text


def test_the_end_of_a_run_is_brief_and_leads_with_the_worst():
    job = Job(
        [
            ExactRun()
            .epoch([STARVED_MS] * 50, teardown_ms=200)
            .epoch([{"forward": 5}] * 9, loop=2)
            .state
        ]
    )
    brief, full = summary(job, brief=True), summary(job)
    assert "The model waits for data" in brief.partition("\n\n")[0]
    assert brief.partition("\nFindings")[2] == full.partition("\nFindings")[2] != ""
    assert (brief.count("  phase "), full.count("  phase ")) == (1, 2)
    assert "Eval loop" in brief and len(brief.splitlines()) < len(full.splitlines())


def test_export_says_what_to_do_about_a_run_elsewhere():
    result = steptop("export", "train", "--ssh", "gpu-box", "-o", "steps.csv")
    assert result.exit_code == 2 and "needs the recording here" in result.stderr

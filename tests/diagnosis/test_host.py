import pytest

from steptop.protocol import entries as e
from support.faults import between_epochs, with_line
from support.scripted import Host


def test_a_slow_line():
    found = with_line(30).only("slow-code")
    assert (found.where, found.evidence["code"]) == ("train.py:9", "log(x)")
    assert found.predicted_speedup == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(("function", "findings"), [("upload", 1), ("<module>", 2)])
def test_the_slow_lines_of_one_helper_are_one_finding(function, findings):
    host = Host()
    rank = host.rank.begin(num_workers=2)
    host.send(*(e.Site(line, "train.py", line, function, "work()") for line in (8, 9)))
    rank.train(200, rank.span("other", 14, 8), rank.span("other", 16, 9))
    assert host.rules == ["slow-code"] * findings
    if findings == 1:
        found = host.only("slow-code")
        assert (found.where, found.evidence["code"]) == ("train.py:9", "upload(...)")
        assert found.predicted_speedup == pytest.approx(2, rel=0.01)


def with_helper(costs, last_line="return x"):
    host = Host()
    rank = host.rank.begin(num_workers=2)
    numbers = range(10, 10 + len(costs))
    host.send(*(e.Site(line, "train.py", line, "plot", "work()") for line in numbers))
    host.send(e.Site(40, "train.py", 40, "plot", last_line))
    spans = (rank.span("other", cost, line) for line, cost in zip(numbers, costs, strict=True))
    rank.train(200, *spans)
    return host


@pytest.mark.parametrize("costs", [[24, 6], [5] * 6])
def test_the_gain_from_a_helper_counts_its_lesser_lines(costs):
    found = with_helper(costs).only("slow-code")
    assert found.evidence["code"] == "plot(...)"
    assert found.predicted_speedup == pytest.approx(2, rel=0.01)


def test_one_line_that_is_nearly_all_of_a_helper_is_named_alone():
    assert with_helper([29, 1]).only("slow-code").evidence["code"] == "work()"


@pytest.mark.parametrize(("costs", "last"), [([2] * 5, "return x"), ([5] * 6, "loss.backward()")])
def test_small_lines_of_a_modest_helper_or_of_the_training_step_are_healthy(costs, last):
    assert with_helper(costs, last).rules == []


def test_the_gain_from_a_line_stops_at_the_workers_pace():
    found = with_line(30, fetch=100).only("slow-code")
    assert found.predicted_speedup == pytest.approx(60 / 50, rel=0.01)
    assert found.next_bottleneck == "data"


def test_lines_that_are_not_slow_code():
    assert with_line(5, steps=400).rules == []
    assert with_line(30, phase="augment").rules == []
    assert with_line(0.3, steps=5000, forward=0.3, backward=0.3).rules == []


@pytest.mark.parametrize(("ms", "words"), [(15, "7.5 ms of the mean step"), (40, "300 times")])
def test_calls_are_counted_only_where_samples_would_meet_them_all(ms, words):
    host = with_line(ms, steps=1)
    for _ in range(300):
        host.rank.train(1).train(1, host.rank.span("other", ms, 9))
    assert words in host.only("slow-code").cause


def test_a_line_that_was_slow_once_is_not_slow_code():
    host = with_line(1)
    host.rank.train(1, host.rank.span("other", 5000, 9))
    assert host.rules == []


def test_a_slow_line_between_passes():
    assert between_epochs("other", 1000).only("slow-code").evidence["between_passes"]
    assert between_epochs("other", 5000, epochs=1).rules == []


def test_slow_checkpoints():
    found = between_epochs("checkpoint", 1800, epochs=10).only("checkpoint-stall")
    assert (found.where, found.lost_s) == ("train.py:20", 18)
    assert found.predicted_speedup == pytest.approx(36 / (18 + 3.6), rel=0.01)


def test_quick_checkpoints_and_one_long_one_are_fine():
    assert between_epochs("checkpoint", 400, epochs=10).rules == []
    assert between_epochs("checkpoint", 60_000, epochs=1).rules == []


def test_an_explicit_collection_is_not_slow_code_as_well():
    host = with_line(30, code="gc.collect()")
    host.send(e.GcPauses(0, 200, 5_900_000, site=9, explicit=True))
    assert host.only("gc-pauses").where == "train.py:9"


def test_one_long_collection_is_no_pattern():
    host = with_line(0, steps=400)
    host.send(e.GcPauses(0, 13, 100_000), long := e.GcPauses(0, 1, 3_000_000))
    assert host.rules == []
    host.send(long)
    assert host.rules == ["gc-pauses"]


def test_a_line_that_only_sets_off_collections_is_not_slow_code():
    host = with_line(150, steps=60)
    host.send(e.GcPauses(0, 1000, 8_000_000))
    assert host.rules == ["gc-pauses"]


@pytest.mark.parametrize(("pause_us", "rules"), [(2_000_000, ["gc-pauses"]), (1_700_000, [])])
def test_automatic_collections(pause_us, rules):
    host = with_line(0, steps=400)
    host.send(e.GcPauses(0, 10, pause_us))
    assert host.rules == rules
    assert all("gc.freeze" in found.advice for found in host.findings)


@pytest.mark.parametrize(
    ("count", "at_us", "rules"), [(8, 5e6, ["recompiles"]), (4, 5e6, []), (8, 0, [])]
)
def test_recompiles_are_many_and_go_on_after_the_first_step(count, at_us, rules):
    host = with_line(0)
    host.send(*[e.Compilation(0, int(at_us), 500_000, "helper", 9)] * count)
    assert host.rules == rules
    assert all(found.lost_s == 3.5 for found in host.findings)


def test_anomaly_mode():
    host = with_line(0)
    assert host.rules == []
    host.send(e.Condition(0, "anomaly-mode", 9))
    assert host.only("anomaly-mode").where == "train.py:9"


def changing(make_step, steps=180, **system):
    host = Host()
    host.system |= system
    host.rank.begin(), host.line(9, "sum(history)")
    for step in range(steps):
        spans, costs = make_step(host.rank.span, step)
        host.rank.train(1, *spans, **costs)
    return host


def test_a_line_that_grows_is_a_slowdown_even_on_a_busy_machine():
    host = changing(lambda span, step: ([span("other", step / 2, 9)], {}), run_queue=1.0)
    found = host.only("slowdown")
    assert (found.where, found.evidence["phase"]) == ("train.py:9", "other")


def test_a_phase_that_grows():
    host = changing(lambda span, step: ([], {"backward": 20 + step / 4}))
    found = host.only("slowdown")
    assert found.evidence["phase"] == "backward" and "machine" not in found.advice


def test_phases_that_slow_together_may_be_the_machines_doing():
    host = changing(lambda span, step: ([], dict.fromkeys(("forward", "backward"), 20 + step / 4)))
    assert "may be the machine" in host.only("slowdown").advice


def test_a_sudden_slowdown_counts_once_it_has_lasted():
    def halved_after(steps):
        return lambda span, step: ([], {"forward": 100 + 200 * (step > steps)})

    assert changing(halved_after(100)).rules == []
    assert changing(halved_after(1500), steps=3000).rules == ["slowdown"]


def test_what_is_no_slowdown():
    def all_phases(span, step):
        return [], {"forward": 10 + step / 10, "backward": 20 + step / 5}

    assert changing(all_phases, run_queue=1.0).rules == []
    assert changing(lambda span, step: ([], {"backward": 20 + step / 20})).rules == []
    assert (
        changing(lambda span, step: ([], {"backward": 20 + step, "samples": 8 + step})).rules == []
    )

import json
import random

import pytest

from steptop.analysis.compare import compare
from support.exact_runs import TRAINING_MS, ExactRun, steptop


def steps(count=60, scale=1.0, jitter=0.0, seed=0, **times_ms):
    chance = random.Random(seed)
    factors = [scale * chance.lognormvariate(0, jitter) for _ in range(count)]
    return [{k: ms * f for k, ms in {**TRAINING_MS, **times_ms}.items()} for f in factors]


def compared(before, after):
    return compare([before.state], [after.state])


@pytest.fixture
def save(tmp_path):
    def save(name, steps, status="finished", **loader):
        run = ExactRun(name).epoch(steps, **loader)
        return run.save(tmp_path / f"{name}.steptop", status)

    return save


def test_the_phase_that_changed_and_the_setting_and_finding_behind_it(save):
    runs = save("a", steps(200, data=34)), save("b", steps(200), workers=4)
    result = json.loads(steptop("compare", *runs, "--json").stdout)
    assert (result["verdict"], result["speedup"]) == ("faster", pytest.approx(2))
    assert result["loops"][0]["phases"]["data"] == pytest.approx(
        {"before_s": 0.034, "after_s": 0.001}
    )
    assert result["settings"] == {"num_workers": {"before": 0, "after": 4}}
    assert [found["rule"] for found in result["findings"]["gone"]] == ["input-bound"]
    assert result["findings"]["new"] == []
    text = steptop("compare", *runs).stdout
    assert text.endswith("2.00x as fast: -50.0% time a step, beyond noise (-51% to -49%).\n")


def test_a_larger_batch_is_compared_by_the_sample():
    result = compared(ExactRun().epoch(steps()), ExactRun().epoch(steps(scale=1.5), 16))
    assert (result["loops"][0]["per"], result["slowdown"]) == ("sample", pytest.approx(-0.25))


def test_more_ranks_make_more_samples_a_step():
    ranks = [ExactRun(rank=rank, world_size=4).epoch(steps()).state for rank in (0, 1)]
    assert compare([ExactRun().epoch(steps()).state], ranks)["speedup"] == pytest.approx(4)


def test_warming_up_is_left_out_but_teardown_and_checkpoints_count():
    plain = ExactRun().epoch(steps()).epoch(steps())
    cold = ExactRun().epoch([{**TRAINING_MS, "forward": 9000}, *steps(59)]).epoch(steps())
    assert compared(plain, cold)["slowdown"] == pytest.approx(0)
    stalled = ExactRun().epoch(steps(), teardown_ms=1980)
    stalled.stretch({"checkpoint": 1980}).epoch(steps())
    result = compared(plain, stalled)
    assert (result["verdict"], result["slowdown"]) == ("slower", pytest.approx(1))


def test_noise_is_seldom_called_a_change_and_a_change_is_seldom_called_noise():
    def verdict(seed, scale):
        before = ExactRun().epoch(steps(jitter=0.25, seed=seed))
        after = ExactRun().epoch(steps(jitter=0.25, seed=seed + 100, scale=scale))
        return compared(before, after)["verdict"]

    assert [verdict(seed, 1.0) for seed in range(20)].count("within noise") >= 18
    assert [verdict(seed, 1.3) for seed in range(20)].count("slower") >= 18


def test_one_long_stall_does_not_pass_for_noise():
    stalled = steps()
    stalled[30]["data"] = 2000
    assert compared(ExactRun().epoch(steps()), ExactRun().epoch(stalled))["verdict"] == "slower"


def test_loops_that_are_left_out_are_mentioned():
    def run():
        return ExactRun().epoch(steps(9)).epoch(steps(), loop=2)

    assert "Of 2 train loops, only the longest is compared." in compared(run(), run())["notes"]


def test_the_gate(save):
    base, slower = save("base", steps()), save("slower", steps(scale=1.1))
    failed = steptop("compare", base, slower, "--fail-if-slower", "5%")
    assert failed.exit_code == 1
    assert failed.stderr == "steptop: the gate fails: 10.0% slower, and 5% is allowed\n"
    assert steptop("compare", base, slower, "--fail-if-slower", 15).exit_code == 0
    assert steptop("compare", slower, base, "--fail-if-slower", 0).exit_code == 0
    assert steptop("compare", base, slower).exit_code == 0


def test_the_gate_holds_even_where_there_are_too_few_steps_to_judge_noise(save):
    result = steptop("compare", save("a", steps(3)), save("b", steps(3, 2)), "--fail-if-slower", 5)
    assert result.exit_code == 1
    assert "too few steps" in result.stdout


def test_errors_exit_with_2_and_one_line(save):
    base = save("base", steps())
    for arguments, why in [
        ([save("crashed", steps(), "failed"), "--fail-if-slower", 5], "is failed"),
        ([save("empty", [])], "empty has no loop"),
        ([save("eval", [{"forward": 5}] * 9)], "only train loops, and the second only eval"),
        ([base, "--fail-if-slower", "nan"], "a percentage"),
        (["nowhere"], "no file or run"),
    ]:
        result = steptop("compare", base, *arguments)
        assert result.exit_code == 2
        assert why in result.stderr and result.stderr.count("\n") == 1

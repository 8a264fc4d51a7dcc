"""The rules for the inside of the model, and its tables, on scripted jobs."""

import pytest

from steptop.diagnosis.rules.line_cures import cure_for, cure_for_function
from steptop.model.job import Job
from steptop.model.modules import module_costs
from steptop.protocol import entries as e
from steptop.reports.text import markdown, summary
from steptop_tui.figures.scope import Choice, choose
from steptop_tui.views.details import modules as tables
from support.scripted import Host

FORWARD, LINE = 5, 7


def trained(*entries, looks=2, **costs):
    """200 steps, each with 10 ms of forward and 20 ms of backward."""
    host = Host()
    host.rank.begin().train(200, **costs)
    host.send(e.Site(FORWARD, "train.py", FORWARD, "forward", "def forward(self, x):"))
    host.send(e.Site(LINE, "train.py", LINE, "forward", "y[i] = f(x[i])"))
    for _ in range(looks):
        host.send(*entries)
    return host


def tree(share=0.9, optimized=1000, unbatched=None, **settings):
    """The second of two layers has that share of both phases."""
    big, small = round(1000 * share), round(1000 * (1 - share))
    modules = [
        e.ModuleTime("Net", "", "Net", 1000, 1000, calls=1),
        e.ModuleTime("Net", "stem", "Linear", *[small] * 4, 1),
        e.ModuleTime("Net", "head", "Head", *[big] * 4, 1, FORWARD, weights=900, **settings),
    ]
    return e.ModuleTimes(0, 1, 1000, 1000, modules, False, optimized, unbatched)


def sampled(doing, share=0.9, phase="forward"):
    lines = [(LINE, FORWARD, doing, round(1000 * share)), (0, 0, 0, round(1000 * (1 - share)))]
    return e.SampledLines(0, 1, [e.SampledLine(phase, *line) for line in lines])


@pytest.mark.parametrize(
    ("doing", "share", "rules"),
    [
        (e.RUNS_CODE, 0.9, ["slow-code"]),
        (e.SLEEPS, 0.9, ["slow-code"]),
        (e.RUNS_CODE, 0.3, []),
        (e.COMPUTES, 0.9, []),
        (e.CALLS_LAYER, 0.9, []),
    ],
)
def test_a_line_in_the_model_is_slow_code_unless_it_is_a_layers_arithmetic(doing, share, rules):
    assert trained(tree(), sampled(doing, share)).rules == rules


def test_a_forward_method_that_is_called_directly_is_not_charged_to_the_modules_in_it():
    host = Host()
    direct = host.rank.span("forward", 90)
    direct.call = e.IN_FORWARD
    host.rank.begin().train(200, direct)
    host.send(tree())
    rank = host.job.ranks[0]
    assert module_costs(rank, rank.loops[1])[0].forward_us == pytest.approx(10_000)


def test_a_slow_hook_in_backward():
    found = trained(sampled(e.SLEEPS, 0.5, "backward")).only("slow-code")
    assert (found.where, found.lost_s) == ("train.py:7", pytest.approx(1.99))
    assert "in backward" in found.headline and "sleeps or waits for 10.0 ms a step" in found.cause


def test_tiny_operations_need_many_short_runs_and_count_their_backward():
    def job(runs, **costs):
        return trained(tree(), sampled(e.COMPUTES), e.LineRuns(0, 1, {LINE: runs}), **costs)

    found = job(300).only("tiny-operations")
    assert (found.where, found.lost_s) == ("train.py:7", pytest.approx(199 * 0.027))
    assert job(12).rules == job(300, forward=100).rules == []


@pytest.mark.parametrize("outside_ms", [10, 40])
def test_a_helper_that_is_slow_in_the_model_is_still_found_outside_it(outside_ms):
    host = Host()
    host.rank.begin().train(200, host.rank.span("other", outside_ms, LINE), forward=20, backward=5)
    host.send(e.Site(LINE, "train.py", LINE, "helper", "y[i] = f(x[i])"))
    host.send(sampled(e.RUNS_CODE))
    assert sorted(each.evidence["phase"] for each in host.findings) == ["forward", "other"]
    host.send(e.LineRuns(0, 1, {LINE: 1000}))
    found = {each.rule: each for each in host.findings}
    assert sorted(host.rules) == ["slow-code", "tiny-operations"]
    assert found["slow-code"].lost_s == pytest.approx(199 * outside_ms / 1000)


def test_precision_names_the_module_if_it_takes_enough():
    found = trained(tree(slow_dtype="float64"), sampled(e.COMPUTES)).only("precision")
    assert "Net.head (Head) computes in float64" in found.cause and found.where == "train.py:7"
    assert trained(tree(0.1, slow_dtype="float64")).rules == []


def test_waste_counts_once_two_looks_agree_and_ends_with_its_cause():
    host = trained(tree(waste=e.UNUSED))
    assert "requires_grad_(False)" in host.only("wasted-work").advice
    host.send(tree())
    assert host.rules == trained(tree(waste=e.UNUSED), looks=1).rules == []


def test_a_dense_table_is_charged_its_part_of_the_optimizer():
    found = trained(tree(0.1, waste=e.DENSE), optimizer=20).only("wasted-work")
    assert found.lost_s == pytest.approx(199 * (0.002 + 0.018))
    assert trained(tree(0.1, optimized=90_000, waste=e.DENSE), optimizer=20).rules == []


def test_an_unbatched_optimizer_matters_only_if_it_is_slow():
    look = tree(unbatched=e.Unbatched("Adam", 400, "setting"))
    assert "foreach=True" in trained(look, optimizer=20).only("wasted-work").advice
    assert trained(look, optimizer=2).rules == []


def test_a_librarys_hooks_count_together_over_both_phases():
    hooks = sampled(e.IN_HOOK, 0.3), sampled(e.IN_HOOK, 0.15, "backward")
    found = trained(*hooks).only("slow-code")
    assert "library's hooks" in found.headline and found.lost_s == pytest.approx(199 * 0.006)
    assert trained(hooks[0]).rules == trained(hooks[1]).rules == []


def test_slices_are_charged_their_part_of_backward_and_point_at_a_line_that_indexes():
    def job(time_us, kind="Head"):
        look = tree()
        look.modules[-1].type, look.slices = kind, [e.Slices("Net.head", 600, time_us)]
        return trained(look, sampled(e.COMPUTES))

    found = job(800).only("wasted-work")
    assert (found.where, found.lost_s) == ("train.py:7", pytest.approx(199 * 0.016))
    assert "600 slices" in found.cause and "unbind()" in found.advice
    assert "padded batch" in job(800, "LSTM").only("wasted-work").advice
    assert job(200).rules == []


def test_a_walk_over_the_weights_has_a_cure_if_it_does_arithmetic():
    walk = "for key, value in average.state_dict().items():"
    assert "_foreach_" in cure_for_function([walk, "value.mul_(decay)"]).advice
    assert cure_for_function([walk, "log(key, value)"]) is cure_for_function(["n += 1"]) is None


def test_a_busy_thread_replaces_its_symptoms():
    host = trained(sampled(e.RUNS_CODE), e.GilHeld(0, 1, "logger", FORWARD, 1_500_000))
    assert host.only("busy-thread").where == "train.py:5"
    assert trained(e.GilHeld(0, 1, "logger", FORWARD, 100_000)).rules == []


def test_a_librarys_line_is_named_beside_the_users():
    host = Host()
    host.rank.begin()
    host.send(e.Site(9, "/lib/trainer.py", 6, "fit", "env.step(action)", False, caller=1))
    host.rank.train(200, host.rank.span("other", 20, 9))
    found = host.only("slow-code")
    assert found.where == "train.py:1" and "trainer.py:6" in found.message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if not torch.isfinite(p.grad).all():", "at once"),
        ("self.seen = torch.cat([self.seen, x])", "Append to a list"),
        ("x = torch.cat([a, b])", None),
        ("env.step(action)", None),
    ],
)
def test_a_known_cure(code, words):
    assert words in cure_for(code).advice if words else cure_for(code) is None


def test_reports_and_tables_lead_from_the_phase_to_a_line():
    job = Job([trained(tree(), sampled(e.COMPUTES)).job])
    for text in (summary(job), markdown(job)):
        assert text.index("Net.head") < text.index("Net.stem") < text.index("= f(x")
    scope = choose(job, [], Choice())
    assert [item.key for item in tables.tree(scope, ("forward",)).items] == [
        "Net",
        "Net.head",
        "Net.stem",
    ]
    head, stem = tables.tree(scope, ("backward", "Net")).items
    assert (head.values[:4], stem.key) == (("head", 0.9, 9000, 18000), "Net.stem")
    path = ("forward", "Net", "Net.head")
    assert tables.tree(scope, path) is None
    (line,) = tables.of_module(scope, path).items
    assert line.values[:4] == (9000, 0.9, "train.py:7", "y[i] = f(x[i])")

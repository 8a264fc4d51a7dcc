"""A cause leads its symptoms, once, and what is said live is steady."""

import gc
import time
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from steptop.collector.alerts import Alerts
from steptop.diagnosis.steadiness import SteadyAdvice
from steptop.protocol import entries as e
from support.faults import starved
from support.scripted import Host
from support.watching import watching


def uneven(delay=300, workers=2, threads=1, system=None, index=None, **slow):
    """One batch in ten is late, each time with another sample."""
    host = Host(threads=threads)
    host.system |= system or {}
    host.rank.begin(num_workers=workers)
    for number in range(30):
        host.rank.train(9, fetch=5, data=0 if workers else 5)
        host.rank.train(1, data=delay, fetch=delay, index=index or number, **slow)
    return host


CROWDED = {"threads": 16, "system": {"cores": 2.0, "cpu": 2.0, "run_queue": 9}}
BUSY = {"system": {"cores": 2.0, "cpu": 0.3, "run_queue": 0.4}}


def test_batches_that_wait_for_a_core_are_no_slow_samples():
    assert uneven().rules == ["slow-sample"]
    assert uneven(**CROWDED).rules == ["oversubscribed", "input-bound"]
    assert "slow-sample" not in uneven(**BUSY).rules


@pytest.mark.parametrize("proof", [{"index": 137}, {"delay": 2500}, {"cpu": 0.5}])
def test_a_sample_that_is_slow_by_itself_is_found_without_cores_too(proof):
    assert uneven(**CROWDED, **proof).rules == ["oversubscribed", "slow-sample"]
    assert uneven(**BUSY, **proof).rules == ["slow-sample"]


def test_the_small_delays_of_a_busy_machine_do_not_hide_one_very_slow_sample():
    host = uneven(delay=40, **BUSY)
    host.rank.train(1, data=5000, fetch=5000, index=137)
    assert host.only("slow-sample").evidence["index"] == 137


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collection_inside_a_fetch(workers):
    host = uneven(workers=workers, gc=290)
    if not workers:
        host.send(e.GcPauses(0, 30, 30 * 290_000))
    assert ("worker" in host.only("gc-pauses").advice) == bool(workers)
    assert uneven(workers=workers, gc=20).rules == ["slow-sample"]


def test_collections_count_in_batches_that_were_too_many_to_list():
    host = Host()
    host.rank.begin(num_workers=1)
    for _ in range(30):
        host.rank.train(9, fetch=5)
        host.rank.train(1, data=300)
        host.send(e.Fetched(0, host.rank.pass_id, 0, 1, 300_000, 300_000, 0, [], 290_000))
    assert host.rules == ["gc-pauses"]


class Collecting(list):
    def __getitem__(self, index):
        if index % 8 == 7:
            until = time.monotonic() + 0.4
            while time.monotonic() < until:
                gc.collect()
        return torch.ones(4)


@pytest.mark.parametrize("workers", [0, 1])
def test_real_collections_inside_a_fetch(tmp_path, workers):
    model = torch.nn.Linear(4, 4)
    with watching(tmp_path) as job:
        for x in DataLoader(Collecting(range(32)), num_workers=workers):
            model(x).sum().backward()
            time.sleep(0.015)  # in all, well below a finding of its own
    rules = {finding["rule"] for finding in job.report["findings"]}
    assert rules - {"oversubscribed"} == {"gc-pauses"}
    assert "Remove this gc.collect()" in str(job.report["findings"])


def test_a_busy_machine_does_not_silence_a_long_wait():
    host = Host()
    host.system |= {"cpu": 0.15, "run_queue": 0.9}
    host.rank.begin(num_workers=2).train(200, data=60, fetch=1)
    assert "other programs hold the cores" in host.only("input-bound").advice


def test_evaluation_that_waits_for_data_is_one_finding():
    host = Host()
    for _ in range(5):
        host.rank.begin().train(60).end().begin(loop=2)
        for _ in range(20):
            host.rank.step(data=90, forward=10)
        host.rank.end()
    assert host.only("input-bound").where == "train.py:2"


@pytest.mark.parametrize(
    "forward",
    [
        lambda step: 100 + step / 25 + 200 * (step > 520),  # a drift, and then a jump
        lambda step: 500 + 1500 * (480 < step < 560),  # over two minutes, but past
    ],
)
def test_a_blip_is_no_slowdown(forward):
    host = Host()
    host.rank.begin()
    for step in range(600):
        host.rank.train(1, forward=forward(step))
    assert host.rules == []


def alerted(waits_ms):
    """The alerts of a loop with these waits for data, each with its second."""
    host, alerts, raised, seen = Host(), Alerts(), [], set()
    host.rank.begin()
    for wait_ms in waits_ms:
        host.rank.train(1, data=wait_ms)
        raised += [(found.rule, host.now_us / 1e6) for found in alerts.check(host.job)]
        seen |= set(host.rules) if host.rank.steps % 20 == 0 else set()
    raised += [(found.rule, "end") for found in alerts.check(host.job, now=True)]
    return raised, seen, host.rules


def test_a_warm_up_raises_no_alert():
    assert alerted([100] * 30 + [4] * 900) == ([], {"input-bound"}, [])


def test_a_lasting_share_alerts_once_and_soon():
    ((rule, second),), _, final = alerted([30] * 400)
    assert [rule] == final and 5 < second < 9


def test_a_short_run_alerts_at_its_end():
    assert alerted([100] * 25)[0] == [("input-bound", "end")]


def test_advice_changes_only_once_the_new_one_has_lasted():
    few, many = (starved(fetch=fetch).only("input-bound") for fetch in (200, 240))
    assert few.advice != many.advice
    steady = SteadyAdvice()

    def shown(finding, second):
        return steady.of([finding], second * 10**6)[0]

    for second in range(21):
        found = shown(many if second % 2 else few, second)
        assert (found.advice, found.condition) == (few.advice, few.condition)
        assert found.evidence["settings"] == few.evidence["settings"]
    assert shown(many, 29).headline == many.headline != few.headline
    assert shown(many, 30) == many
    critical = replace(few, severity="critical")
    assert shown(critical, 31) == critical

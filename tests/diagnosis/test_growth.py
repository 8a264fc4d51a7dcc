import random

import pytest

from steptop.protocol import entries as e
from support.faults import MB, running
from support.scripted import GB


def test_a_leak_and_the_time_left():
    found = running(35, {"private": lambda s: GB + 100 * MB * s}).only("memory-growth")
    assert (found.severity, found.evidence["in"]) == ("critical", "job")
    assert found.evidence["time_left_s"] == pytest.approx(80, rel=0.01)


def test_leaks_in_workers_and_on_the_device():
    host = running(8, worker={"private": lambda s: 50 * MB * s})
    assert host.only("memory-growth").evidence["in"] == "workers"
    host = running(8, each_second=lambda s: [e.DeviceMemory(0, int(s * GB), None, 16 * GB)])
    assert host.only("memory-growth").evidence["time_left_s"] == pytest.approx(8, abs=1)


def test_a_slow_leak_under_noise_is_found_over_the_run():
    noise = random.Random(1)
    host = running(1500, {"private": lambda s: GB + 0.2 * MB * s + noise.randrange(100 * MB)})
    assert host.only("memory-growth").severity == "warning"


@pytest.mark.parametrize(
    ("seconds", "process"),
    [
        (4, {"private": lambda s: 100 * MB * s}),
        (20, {"private": lambda s: 100 * MB * min(s, 8)}),
        (20, {"private": lambda s: GB * (1 + (s > 10))}),
        (20, {"private": lambda s: MB * s}),
        (60, {"private": lambda s: 100 * MB * (s % 4)}),
        (20, {"rss": lambda s: GB * s, "private": GB}),
    ],
    ids=["brief", "levels off", "one jump", "tiny", "sawtooth", "mapped file"],
)
def test_what_is_no_leak(seconds, process):
    assert running(seconds, process).rules == []


def test_an_allocator_that_warms_up_is_no_leak():
    # A healthy MLP's first seconds, in MB. All of the rise was blocks that glibc kept free.
    levels = [448, 457, 473, 481, 507, 532, 541, 576, 585, 610, 610]
    host = running(1, {"private": lambda s: levels[min(int(1.5 * s), 10)] * MB})
    for _ in range(60):
        assert host.rank.train(2, forward=480).host.rules == []


@pytest.mark.parametrize(
    ("seconds", "per_s", "is_told"), [(25, 20 * MB, False), (35, 20 * MB, True), (8, GB, True)]
)
def test_a_rise_without_a_holder_must_last_or_double_the_memory(seconds, per_s, is_told):
    host = running(seconds, {"private": lambda s: 2 * GB + per_s * s})
    assert host.rules == ["memory-growth"] * is_told


def test_noise_alone_is_never_a_leak():
    noise = random.Random(2)
    host = running(10, {"private": lambda s: GB + noise.randrange(300 * MB)})
    for _ in range(400):
        assert host.rank.train(2, forward=480).host.rules == []


def test_kept_batches_are_one_finding():
    files = {"open_files": lambda s: int(20 + 30 * s), "open_files_limit": 1024}
    host = running(8, files, system={"shm_used": lambda s: 100 * MB * s, "shm_limit": 8 * GB})
    found = host.only("open-files")
    assert found.evidence["time_left_s"] == pytest.approx((1024 - 260) / 30, abs=1)
    assert ".clone()" in found.advice


def test_a_few_more_open_files_are_fine():
    assert running(20, {"open_files": lambda s: int(20 + s)}).rules == []


@pytest.mark.parametrize(
    ("used", "limit", "rules"),
    [
        (lambda s: 3 * MB * s, 64 * MB, ["shared-memory"]),
        (60 * MB, 64 * MB, ["shared-memory"]),
        (50 * MB, 64 * MB, []),
        (lambda s: 10 * MB * s, 500 * GB, []),
    ],
)
def test_shared_memory_that_is_full_or_soon_will_be(used, limit, rules):
    assert running(12, system={"shm_used": used, "shm_limit": limit}).rules == rules


def holding(host, **fields):
    holder = {"name": "kept", "kind": "list", "items": 100, "nbytes": 500 * MB, **fields}
    host.send(e.Holder(0, host.now_us, site=host.line(9), over_us=1_000_000, **holder))
    return host


def leaking(seconds=8):
    return running(seconds, {"private": lambda s: GB + 100 * MB * s})


def test_the_holder_is_named_only_where_and_while_the_memory_rises():
    found = holding(leaking()).only("memory-growth")
    assert (found.evidence["holder"], found.where) == ("kept", "train.py:9")
    assert holding(leaking(35), worker=0).only("memory-growth").evidence["holder"] is None
    host = holding(leaking())
    host.process["private"] = 2 * GB
    assert host.rank.train(40, forward=480).host.rules == []  # it has levelled off
    host.process["private"] = lambda s: 100 * MB * s
    assert host.rank.train(80, forward=480).host.findings[0].evidence["holder"] is None


def test_a_short_rise_counts_once_it_has_a_holder_and_lasted_to_the_end():
    host, unnamed = holding(leaking(5.5)), leaking(5.5)
    for each in (host, unnamed):
        each.job.info.settings = e.Settings(thresholds={"memory-growth": 20})
        assert each.rules == []
        each.send(e.Ended("finished", 0))
    assert (host.rules, unnamed.rules) == (["memory-growth"], [])


@pytest.mark.parametrize(("items", "rules"), [(200, ["memory-growth"]), (8, [])])
def test_kept_graphs_are_told_at_once_unless_they_are_few(items, rules):
    assert holding(running(2), graph=True, grown=20 * MB, items=items).rules == rules


@pytest.mark.parametrize(("capacity", "severity"), [(300, "info"), (30_000, "critical")])
def test_a_buffer_that_will_fit_is_no_leak(capacity, severity):
    assert holding(leaking(), capacity=capacity).only("memory-growth").severity == severity


def test_pinned_memory_is_called_by_its_name():
    sizes = {"private": lambda s: GB + 100 * MB * s, "pinned": lambda s: 90 * MB * s}
    found = running(8, sizes).only("memory-growth")
    assert found.message.startswith("Pinned memory grows") and "pin_memory" in found.advice


def test_the_time_left_on_a_device_goes_by_the_peak():
    def reading(s):
        return [e.DeviceMemory(0, int(s * 100 * MB), None, 24 * GB, int(22 * GB + s * 100 * MB))]

    found = running(8, each_second=reading).only("memory-growth")
    assert found.evidence["time_left_s"] == pytest.approx(12, abs=1)


@pytest.mark.parametrize(("device", "places"), [("mps:0", 1), ("cuda:0", 2)])
def test_a_leak_on_mps_is_not_the_processs_as_well(device, places):
    host = running(
        8,
        {"private": lambda s: int(GB * s)},
        each_second=lambda s: [e.DeviceMemory(0, int(s * GB), None, 16 * GB)],
    )
    host.send(e.RankInfo(0, host.job.ranks[0].info.pid, device=device, timing="sampled"))
    found = [one.evidence["in"] for one in host.findings if one.rule == "memory-growth"]
    assert "device" in found and len(found) == places

import re
import sys

import pytest

from steptop.diagnosis.rules import diagnose, not_judged
from steptop_tui.figures.ranks import ranks
from steptop_tui.figures.scope import Choice, choose
from steptop_tui.sources import open_source
from support.cluster import Cluster
from support.screens import in_event_loop, showing
from support.simulated import record


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    nodes = Cluster(folder, 8, 8).train(2).deadlock(12).nodes
    for number, node in enumerate(nodes):
        record(folder / f"{number}.steptop", node.ticks, keep=False)
    return sorted(map(str, folder.glob("*.steptop")))


@in_event_loop
async def test_64_ranks_and_where_they_stand_fit_the_smallest_screen(recordings):
    async with showing(open_source(recordings)) as screen:
        assert "communication" in screen.text
        await screen.click("communication")
        text = await screen.refresh()
        assert all(words in text for words in ("all_reduce", "train.py:44", "25.0 MB"))
        text = await screen.press("escape", "7")
    stuck, waiting = (line for line in text.splitlines() if " in data " in line or "(DDP" in line)
    assert " 5 " in stuck and "train.py:41" in stuck
    assert "0-4, 6-63" in waiting and "all_reduce (DDP, 25.0 MB)" in waiting
    assert all(re.search(rf"\b{rank}[ !<…]", text) for rank in range(64))


def lines_run(folder, count):
    """By one collector and by a viewer, in training and in a deadlock."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    def counted(work):
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return work()
        finally:
            sys.settrace(before)

    def tick_and_view():
        node.collect([], node.state.now_us * 1000)
        findings = diagnose(cluster.job)
        return findings, not_judged(cluster.job), ranks(choose(cluster.job, findings, Choice()))

    cluster = Cluster(folder, 1, count).train(5)
    (node,) = cluster.nodes
    assert counted(tick_and_view)[0][0].rule == "straggler-rank"
    cluster.deadlock(11)
    assert [found.rule for found in counted(tick_and_view)[0]][:2] == ["hang", "rank-desync"]
    return lines


@pytest.mark.slow
def test_the_work_grows_no_faster_than_the_ranks(tmp_path):
    few, some, many = (lines_run(tmp_path, count) for count in (8, 16, 64))
    assert (many - some) / 48 < 1.02 * (some - few) / 8

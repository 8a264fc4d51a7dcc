"""A sweep in `compare` and `list`, and runs without a loader."""

import json

import pytest

from steptop.protocol import entries as e
from steptop.reports import arguments
from steptop.system.paths import data_dir
from support.exact_runs import ExactRun, steptop

FLAG = "--per-device-train-batch-size-for-this-run"


@pytest.fixture
def sweep(tmp_path):
    def run(name, size, forward_ms, steps=30, **ending):
        made = ExactRun(name, arguments=f"--epochs 3 {FLAG} {size}")
        made.epoch([{"forward": forward_ms, "backward": 10}] * steps, batch_size=size)
        return made.save(tmp_path / f"{name}.steptop", **ending)

    crashed = run("crashed", 64, 10, steps=1, status="failed", exit_code=1)
    return [run("base", 8, 10), run("slow", 4, 10, steps=20), crashed, run("fast", 32, 30)]


def test_runs_are_ranked_by_samples_with_what_differs_and_what_they_logged(sweep):
    lines = [line.split() for line in steptop("compare", *sweep).stdout.splitlines()]
    assert lines[1] == ["run", "id", FLAG, "time", "samples/s", "speed", "loss"]
    assert [(line[0], line[2], *line[-3:]) for line in lines[2:6]] == [
        ("fast", "32", "800", "2.00x", "30"),
        ("base", "8", "400", "baseline", "30"),
        ("slow", "4", "200", "0.50x", "20"),
        ("crashed", "64", "-", "-", "1"),
    ]
    runs = json.loads(steptop("compare", *sweep, "--json").stdout)["runs"]
    assert "no loop" in runs[-1]["error"] and runs[0]["arguments"] == {FLAG: "32"}


@pytest.mark.parametrize(("chosen", "code"), [((0, 1, 2, 3), 1), ((0, 2, 3), 2), ((1, 0, 3), 0)])
def test_the_gate_holds_every_run_against_the_first(sweep, chosen, code):
    assert steptop("compare", *(sweep[n] for n in chosen), "--fail-if-slower", 5).exit_code == code


def test_two_runs_show_the_whole_flag_and_the_loss(sweep):
    lines = [line.split() for line in steptop("compare", *sweep[:2]).stdout.splitlines()]
    assert [FLAG, "8", "4"] in lines and ["loss", "30", "20"] in lines


def without_loader(path, micro_batches, updates=20):
    run = ExactRun(path.stem).add(e.LoopInfo(0, 1, 1, None), e.PassBegan(0, 1, 1, 0))
    for number in range(1, updates * micro_batches + 1):
        times_ms = {"forward": 5 + 16 / micro_batches, "backward": 5}
        done = int(number % micro_batches == 0)
        run.stretch(times_ms, step=True, loop=1, pass_id=1, optimizer_steps=done)
    return run.save(path)


def test_without_a_loader_an_update_is_the_same_work(tmp_path):
    whole, cut = (
        without_loader(tmp_path / "a.steptop", 1),
        without_loader(tmp_path / "b.steptop", 8),
    )
    done = steptop("compare", whole, cut, "--fail-if-slower", 10)
    assert done.exit_code == 1 and "+269.2% time an update" in done.stdout  # 26 ms, then 8 x 12
    assert steptop("compare", cut, whole, "--fail-if-slower", 10).exit_code == 0
    more = without_loader(tmp_path / "c.steptop", 1, updates=160)  # of smaller batches, perhaps
    done = steptop("compare", whole, more, "--fail-if-slower", 10)
    assert done.exit_code == 2 and "20 and 160" in done.stderr


def test_arguments_in_each_style():
    first = "torchrun --nproc 2 a/train.py data --lr=0.1 --shift -1 --amp opt.beta=0.9 --sizes 1 2"
    second = "torchrun --nproc 2 b/train.py more --lr 0.1 --shift -2 opt.beta=0.8 --sizes 1 3"
    found = arguments.differing([first.split(), second.split()])
    assert [*map(arguments.as_words, found)] == [
        "data --shift -1 --amp opt.beta=0.9 --sizes 1 2",
        "more --shift -2 opt.beta=0.8 --sizes 1 3",
    ]


def test_list_tells_runs_of_one_name_apart_and_finds_them():
    data_dir().mkdir()
    for number, rate in enumerate(("0.1", "0.02")):
        run = ExactRun("train.py", rank=number, arguments=f"--epochs 3 --lr {rate}")
        run.save(data_dir() / f"{number}.steptop")
    listed = steptop("list").stdout
    assert "--lr 0.1" in listed and "--lr 0.02" in listed and "--epochs" not in listed
    (found,) = json.loads(steptop("list", "TRAIN", "0.02", "--json").stdout)
    assert found["command"][-1] == "0.02"
    assert "No run has those words" in steptop("list", "resnet").stdout


def test_a_ranking_names_the_spoilt_run_and_marks_assumed_samples(sweep, tmp_path):
    run = ExactRun("odd").epoch([{"forward": 10, "backward": 10}] * 30)
    run.add(e.Logged(0, 1, {"loss": float("nan")}), e.LoopInfo(0, 1, 1, sizes_assumed=True))
    shown = steptop("compare", *sweep[:2], run.save(tmp_path / "odd.steptop")).stdout
    assert "loss ends as NaN or infinity in this run" in shown
    assert [line.split()[0] for line in shown.splitlines() if "~400" in line] == ["odd"]

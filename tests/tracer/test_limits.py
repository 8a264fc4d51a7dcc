"""The agent's limits lie above what real jobs bring, and it tells when one is met."""

import math
import os
import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import steptop
from steptop.tracer import annotations, logged
from steptop.tracer.overhead import OverheadMeter
from steptop.tracer.probes import passes
from steptop.tracer.sender import Sender
from steptop.version import refusal
from support.watching import watching

MODEL = torch.nn.Linear(1, 1)


def steps(count=3):
    for x in DataLoader(torch.ones(count, 1)):
        MODEL(x).backward()
        yield


def test_a_thousand_logged_names_and_awkward_ones(tmp_path):
    names = [f"layer{number}" for number in range(1000)]
    names += ["x" * 300 + "a", "x" * 300 + "b", os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")]
    with watching(tmp_path) as job:
        for _ in steps(20):
            steptop.log(**dict.fromkeys(names, 1.0), loss=math.nan)
    assert len(job.rank["logged"]) == 1005 and job.rank["logged"]["loss"]["not_finite"] == 20
    assert job.report["notices"] == [] and job.loop("train")["steps"] == 20


def test_too_many_values_keep_their_extremes_and_nan(monkeypatch):
    monkeypatch.setattr(logged, "MAX_BYTES", 0)
    values = logged.LoggedValues()
    for at_ns, value in enumerate([3, -1, 8, 2]):
        values.add("plain", at_ns, value)
    for at_ns, value in enumerate([math.nan, 3, -1, 8]):
        values.add("nan", at_ns, value)
    kept = [f"{name} {value}" for entry in values.take() for name, value in entry.values.items()]
    assert sorted(kept) == ["nan -1", "nan nan", "plain -1", "plain 8"]
    assert values.overflow.dropped == 4


def test_too_many_phases_and_datasets_are_told(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "MAX_NAMES", 2)
    monkeypatch.setattr(passes, "DATASETS_AT_ONE_PLACE", 2)
    datasets = [TensorDataset(torch.ones(2, 1)) for _ in range(4)]
    with watching(tmp_path) as job:
        for number, dataset in enumerate(datasets):
            for (x,) in DataLoader(dataset):
                with steptop.phase(f"part {number}"):
                    MODEL(x).backward()
    assert [loop["steps"] for loop in job.loops("train")] == [2, 2, 4]
    assert [name for name in job.rank["phases"] if "part" in name] == ["part 0", "part 1"]
    assert "2 names" in str(job.report["notices"]) and "2 datasets" in str(job.report["notices"])


class Own:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index


class Stream(IterableDataset):
    __len__ = Own.__len__

    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize(
    ("dataset", "options", "asked", "length"),
    [
        (Own(), {}, False, 4),
        (Own(), {"shuffle": True, "drop_last": True}, False, 3),
        (Own(), {"shuffle": True, "num_workers": 1}, False, 4),
        (Stream(), {}, True, 4),
        (Stream(), {}, False, None),
    ],
)
def test_a_loaders_length_is_overheard(tmp_path, dataset, options, asked, length):
    from steptop.tracer.probes import lengths

    with watching(tmp_path):
        loader = DataLoader(dataset, 2, **options)
        assert not asked or len(loader) == length
        iterator = iter(loader)
        next(iterator)
        assert lengths.of(iterator) == length


def test_a_torch_below_the_floor_is_refused_in_one_line():
    assert "torch 2.2.2+cu121" in refusal("2.2.2+cu121") and refusal("1.13.1")
    assert refusal("2.10.0a0+git1234") is None and refusal("3.0.0") is None


def test_a_job_that_ends_in_the_middle_of_a_send_loses_no_step(tmp_path, monkeypatch):
    is_sending, go_on = threading.Event(), threading.Event()

    def fill(meter, message):
        if message.marks and not is_sending.is_set():
            is_sending.set()
            go_on.wait(30)

    def flush(sender, last=False, original=Sender.flush):
        go_on.set()
        original(sender, last)

    monkeypatch.setattr(OverheadMeter, "fill", fill)
    monkeypatch.setattr(Sender, "flush", flush)
    with watching(tmp_path) as job:
        for _ in steps(5):
            assert is_sending.wait(30)
    assert job.loop("train")["steps"] == 5

"""steptop.tune on real loaders and workers. Datasets sleep, so that load barely moves a result."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import steptop
from steptop.tuner import watchdog
from steptop.tuner.results import ASSUMED_BATCHES
from support.watching import shape, watching


class Slow(Dataset):
    def __init__(self, length=24, wait_s=0.0, in_worker=None):
        self.length, self.wait_s, self.in_worker = length, wait_s, in_worker

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        if self.in_worker and get_worker_info():
            self.in_worker(get_worker_info())
        return torch.full((4,), float(index))


class Stream(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        info = get_worker_info() if self.split else None
        for index in range(info.id, 12, info.num_workers) if info else range(12):
            time.sleep(0.03)
            yield torch.tensor(index)


@pytest.fixture(autouse=True)
def no_worker_stays():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def rows(result, workers):
    return [row for row in result["trials"] if row["num_workers"] == workers]


def test_a_slow_loader_gets_workers_for_the_pace_of_its_step(capsys):
    seen, took_s = [], []

    def step(batch):
        began = time.perf_counter()
        seen.append(batch.shape)
        time.sleep(0.05)
        took_s.append(time.perf_counter() - began)

    result = steptop.tune(DataLoader(Slow(2000, 0.07), 2), step)
    assert set(seen) == {(2, 4)} and len(seen) <= 20
    assert 0.05 <= result["demand"]["step_s"] < max(took_s) + 0.14 / 2  # without the fetch
    assert result["own"]["samples_per_s"] < 2 / 0.19
    assert result["best"]["num_workers"] >= 2
    assert result["speedup"] == result["best"]["samples_per_s"] / result["own"]["samples_per_s"] > 1
    assert {row["batch_size"] for row in result["trials"]} == {2}
    assert result["best"]["memory_bytes"] > 0
    assert f"num_workers={result['best']['num_workers']}" in capsys.readouterr().out


def test_the_loader_and_the_random_state_are_left_as_they_were():
    class Noisy(Dataset):
        def __init__(self):
            self.rng, self.cache, self.calls = numpy.random.default_rng(0), {}, 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.calls += 1
            noise = self.cache.setdefault(index, self.rng.random())
            others = random.random(), numpy.random.rand(), torch.rand(()).item()
            return torch.tensor([index, self.calls, noise, *others])

    def epoch(tuned):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        loader = DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
        attributes = dict(vars(loader))
        if tuned:
            steptop.tune(loader, lambda batch: torch.rand(3), workers=[0, 1], batch_sizes=[4])
        assert vars(loader) == attributes
        return torch.cat(list(loader))

    assert torch.equal(epoch(tuned=True), epoch(tuned=False))


def test_a_persistent_loader_in_use_keeps_its_workers_and_its_place():
    loader = DataLoader(Slow(8), 2, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    steptop.tune(loader, workers=[2])
    assert [batch[0, 0].item() for batch in batches] == [2, 4, 6]
    batches._shutdown_workers()


def test_trials_that_crash_die_or_hang_are_rows():
    def misbehave(info):
        if info.num_workers == 1:
            raise KeyError("no such label")
        if info.num_workers == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if info.num_workers == 3:
            time.sleep(600)

    loader = DataLoader(Slow(8, in_worker=misbehave), 2)
    result = steptop.tune(loader, workers=[1, 2, 3, 4], timeout=4)
    errors = [rows(result, workers)[0]["error"] for workers in range(5)]
    assert errors[0] is None and errors[4] is None
    assert errors[1] == "crashed: KeyError: 'no such label'"
    assert errors[2].startswith("crashed: RuntimeError: DataLoader worker")
    assert errors[3] == "hung: no first batch in 4.0 s"
    assert rows(result, 3)[0]["samples_per_s"] is None
    assert any("which worker it is in" in note for note in result["notes"])


def test_a_trial_is_stopped_before_it_takes_the_last_memory(monkeypatch):
    def free_bytes():
        return 1000 if len(multiprocessing.active_children()) > others + 1 else 10**10

    others = len(multiprocessing.active_children())
    monkeypatch.setattr(watchdog, "free_bytes", free_bytes)
    result = steptop.tune(DataLoader(Slow(8, 0.1)), workers=[2])
    assert rows(result, 2)[0]["error"].startswith("out of memory")
    assert result["best"]["num_workers"] == 0


def test_ctrl_c_keeps_the_rows_so_far(capsys):
    tuner = os.getpid()

    def interrupt(info):
        time.sleep(1)  # within torch's own start of a pass, an interrupt can leave a lock held
        os.kill(tuner, signal.SIGINT)
        time.sleep(600)

    result = steptop.tune(DataLoader(Slow(in_worker=interrupt), 2), workers=[1, 2])
    assert [row["num_workers"] for row in result["trials"]] == [0]
    assert not result["complete"] and "cut short" in capsys.readouterr().out


def test_workers_that_would_repeat_a_stream_are_never_chosen():
    result = steptop.tune(DataLoader(Stream(split=False), 2), workers=[4])
    assert all(row["changes_data"] for row in rows(result, 4))
    assert result["best"]["num_workers"] == 0
    assert any("each worker repeats" in note for note in result["notes"])


def test_a_stream_that_only_seeds_its_workers_is_not_taken_to_split_itself():
    class Shuffled(IterableDataset):
        def __iter__(self):
            seed = info.id if (info := get_worker_info()) else 0
            return iter(random.Random(seed).sample(range(12), 12))

    result = steptop.tune(DataLoader(Shuffled(), 2, worker_init_fn=random.seed), workers=[2])
    assert {row["changes_data"] for row in rows(result, 2)} == {True}


def test_a_trials_error_holds_no_secret():
    def fail(_):
        raise ConnectionError("postgresql://me:madeUp@db")

    result = steptop.tune(DataLoader(Slow(in_worker=fail), 2), workers=[1])
    assert rows(result, 1)[0]["error"].endswith("postgresql://me:***@db")


def test_a_stream_that_splits_itself_may_have_workers():
    result = steptop.tune(DataLoader(Stream(split=True), 2), workers=[2])
    row = rows(result, 2)[0]
    assert not row["changes_data"]
    assert row["samples_per_s"] * row["epoch_s"] == pytest.approx(12)


def test_a_worker_without_a_share_does_not_end_an_endless_stream():
    class OneShard(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            while not (info and info.id):
                time.sleep(0.05)
                yield 0

    (row, *_) = rows(steptop.tune(DataLoader(OneShard()), workers=[2]), 2)
    assert row["samples_per_s"] * row["epoch_s"] == pytest.approx(ASSUMED_BATCHES)


def test_a_batch_size_that_the_step_cannot_take_is_a_row(capsys):
    def step(batch):
        if len(batch) == 12:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        time.sleep(0.05)

    result = steptop.tune(DataLoader(Slow(), 2), step, workers=[0], batch_sizes=[8, 12])
    assert [row["batch_size"] for row in result["trials"]] == [2, 8, 12]
    assert result["trials"][2]["error"].startswith("out of memory")
    assert result["arguments"] == {"batch_size": 8}
    assert "changes what the model learns" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"batch_size": None}, 24 * 4),
        ({"batch_sampler": [[0, 1], [2, 3], [4, 5]]}, 6),
        ({"batch_size": 5, "drop_last": True}, 20),
        ({"batch_size": 5, "sampler": range(7), "collate_fn": len}, 7),
    ],
)
def test_other_ways_of_batching(options, samples):
    for row in steptop.tune(DataLoader(Slow(), **options), workers=[1])["trials"]:
        assert row["samples_per_s"] * row["epoch_s"] == pytest.approx(samples)


def test_it_works_off_the_main_thread():
    results = []
    thread = threading.Thread(
        target=lambda: results.append(steptop.tune(DataLoader(Slow()), workers=[1]))
    )
    thread.start()
    thread.join()
    assert all(row["samples_per_s"] for row in results[0]["trials"])


@pytest.mark.parametrize(
    ("loader", "options", "cause"),
    [
        ([1, 2], {}, "needs a DataLoader"),
        (DataLoader(Slow()), {"step": 3}, "function"),
        (DataLoader(Slow()), {"workers": [-1]}, "workers must"),
        (DataLoader(Slow()), {"workers": 4}, "workers must"),
        (DataLoader(Slow()), {"batch_sizes": [0]}, "batch_sizes must"),
        (DataLoader(Slow()), {"epochs": 0}, "epochs must"),
        (DataLoader(Slow(0)), {}, "empty"),
        (DataLoader(Slow(), None), {"batch_sizes": [2]}, "cannot be varied"),
        (DataLoader(Slow(), sampler=itertools.count()), {}, "use up"),
    ],
)
def test_bad_input_names_its_cause(loader, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        steptop.tune(loader, **options)


def test_trials_are_no_loops_of_a_watched_run(tmp_path):
    loader = DataLoader(torch.ones(6, 2))
    with watching(tmp_path) as job:
        steptop.tune(loader, workers=[0, 1])
        list(loader)
    assert shape(job) == [("load", 6, 0)]


@pytest.mark.timeout(method="thread")
def test_the_callers_timer_goes_on_during_a_trial_and_its_error_is_the_callers():
    def ring(*_):
        raise TimeoutError

    class Stuck(Slow):
        def __getitem__(self, index):
            assert signal.getsignal(signal.SIGALRM) is ring and signal.alarm(1) > 0
            time.sleep(60)

    before = signal.signal(signal.SIGALRM, ring)
    signal.alarm(600)
    try:
        with pytest.raises(TimeoutError):
            steptop.tune(DataLoader(Stuck()), workers=[0])
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    assert signal.getsignal(watchdog.TICK_SIGNAL) == signal.SIG_DFL


@pytest.mark.timeout(method="thread")
def test_a_timer_that_rings_while_the_watchdog_reads_a_file_is_not_lost():
    def ring(*_):
        raise TimeoutError  # an OSError

    def read():
        with contextlib.suppress(OSError):
            signal.raise_signal(signal.SIGALRM)

    before = signal.signal(signal.SIGALRM, ring)
    try:
        with pytest.raises(TimeoutError), watchdog.Watchdog(60, read).watching():
            time.sleep(10)
        assert signal.getsignal(signal.SIGALRM) is ring
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_notebooks_dataset_is_named_where_spawned_workers_could_not_import_it():
    cell = """if True:
        import steptop, torch
        torch.multiprocessing.set_start_method("spawn")
        class Photos(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return torch.ones(2)
        some = torch.utils.data.Subset(Photos(), range(8))
        steptop.tune(torch.utils.data.DataLoader(some), workers=[0, 1])
    """
    done = subprocess.run([sys.executable, "-c", cell], capture_output=True, text=True, check=True)
    words = " ".join(done.stdout.split())
    assert "Photos is not defined in a module" in words and "No workers were tried" in words
    assert "Traceback" not in done.stderr and "crashed" not in words

"""The job computes what it would have, whatever becomes of the agent."""

import ctypes
import gc
import io
import multiprocessing.process
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, dataloader

import steptop
from steptop.tracer import sampler, session, stacks
from steptop.tracer.core import tracer
from steptop.tracer.probes import batches, forward, passes
from support.jobs import cost, run_job
from support.watching import shape, watching

WORKERS = """
    import random, time, numpy, torch
    class Jitter:
        def __call__(self, x):
            time.sleep(0.05)  # long enough to be sampled
            return x + random.random() + numpy.random.rand()
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Jitter()(torch.rand(2)) for _ in range(4))
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            assert type(torch.utils.data.get_worker_info().dataset) is Noise
            return Jitter()(torch.rand(1))
    def outcome(method):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(
            Noise(), 2, shuffle=True, num_workers=1, multiprocessing_context=method
        )
        return [batch.tolist() for batch in loader], torch.rand(1).item()
    if __name__ == "__main__":
        watched = [outcome(method) for method in ("fork", "spawn", "forkserver")]
        def stream():
            torch.manual_seed(0)
            return [x.tolist() for x in torch.utils.data.DataLoader(Stream(), 2, num_workers=2)]
        digested = stream()
        from steptop.tracer import session
        session.stop()
        assert watched == [outcome("fork")] * 3 and digested == stream()
"""


def train(steps=6):
    torch.manual_seed(0)
    random.seed(0)
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(0.5), nn.Linear(4, 1)).to("cpu")
    model(torch.ones(1, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for x in DataLoader(torch.randn(2 * steps, 4), 2, shuffle=True):
        model(x).sum().backward()
        optimizer.step()
    saved = io.BytesIO()
    torch.save(model, saved)
    return saved.getvalue(), torch.get_rng_state().tolist(), random.getstate()


def patchable():
    owners = (
        gc, nn.Module, torch, torch.serialization, torch.autograd, warnings, DataLoader,
        dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter,
        multiprocessing.process.BaseProcess, torch._dynamo.convert_frame,
        torch._dynamo.eval_frame.OptimizeContext, torch.autograd.set_detect_anomaly,
        torch.autograd.graph, dataloader, torch.utils.data.sampler,
    )  # fmt: skip
    functions = [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
    hooks = (
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
    )
    return functions, hooks, list(gc.callbacks), list(sys.meta_path)


def test_the_same_bits_and_stop_removes_every_patch(tmp_path):
    unwatched, before, threads = train(), patchable(), len(sys._current_frames())
    with watching(tmp_path):
        assert patchable() != before
        assert train() == unwatched
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert patchable() == before
    assert len(sys._current_frames()) == threads


def test_workers_under_each_start_method(tmp_path):
    job = run_job(tmp_path, WORKERS)
    assert job.exit_code == 0, job.stderr
    loop = job.loops("load")[0]
    assert len(job.report["ranks"]) == 1 and len(loop["passes"]) == 3
    assert [worker["batches"] for worker in loop["workers"]] == [12]
    assert "Jitter" in [part["name"] for part in loop["data_parts"]]


def test_the_marks_do_nothing_when_nothing_watches():
    with steptop.phase("unseen"):
        steptop.log(anything=object())
    steptop.step()
    assert steptop.phase("unseen")(max)(1, 2) == 2


def test_tracing_scripting_and_the_profiler_still_work(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(1, 4)
    with watching(tmp_path), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        copies = [
            torch.jit.script(model),
            torch.jit.trace(model, x),
            torch.fx.symbolic_trace(model),
        ]
        with torch.profiler.profile() as profile:
            assert all(torch.equal(copy(x), model(x)) for copy in copies)
    assert "aten::addmm" in {event.key for event in profile.key_averages()}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a re-raise keeps the frame")
def test_a_traceback_has_no_frame_of_ours(tmp_path):
    def frames():
        with pytest.raises(RuntimeError) as caught:
            nn.Sequential(nn.Linear(3, 3))(torch.ones(2))
        return [(one.filename, one.lineno) for one in traceback.extract_tb(caught.tb)]

    unwatched = frames()
    with watching(tmp_path):
        assert frames() == unwatched


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (forward, "_parameters"),
        (passes, "_settings"),
        (batches, "size_in_bytes"),
        (sampler, "classify"),
    ],
)
def test_a_fault_of_ours_is_told_once_and_training_goes_on(
    tmp_path, monkeypatch, capfd, owner, name
):
    def fail(*args):
        raise ZeroDivisionError("planted")

    unwatched = train(400)
    with watching(tmp_path) as job:
        train()
        monkeypatch.setattr(owner, name, fail)
        assert train(400) == unwatched
    assert capfd.readouterr().err.count("steptop: stopped watching") == 1
    assert job.report["status"] == "finished" and job.report["stepped_aside"]


def test_the_exception_of_a_signal_handler_is_the_scripts(tmp_path, monkeypatch):
    def handler(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR2, handler)
    monkeypatch.setattr(passes, "_settings", lambda loader: signal.raise_signal(signal.SIGUSR2))
    try:
        with watching(tmp_path), pytest.raises(TimeoutError):
            train()
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_an_exception_that_another_thread_sets_is_the_scripts(tmp_path, monkeypatch):
    class Timeout(Exception):
        pass

    ring = ctypes.pythonapi.PyThreadState_SetAsyncExc
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Timeout)
    with watching(tmp_path) as job:
        with monkeypatch.context() as patch, pytest.raises(Timeout):
            patch.setattr(passes, "_is_users", lambda function: False)
            patch.setattr(passes.trials, "present", partial(ring, *arguments))
            train()
        train()
    assert job.report["stepped_aside"] is None


def test_an_interrupt_as_a_pass_begins_does_not_hide_later_ones(tmp_path, monkeypatch):
    def interrupted(word):
        raise KeyboardInterrupt

    loader = DataLoader(range(3))
    with watching(tmp_path) as job:
        list(loader)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tracer, "mark", interrupted)
            iter(loader)
        list(loader)
    assert sum(loop["steps"] for loop in job.rank["loops"]) == 6


def test_no_python_of_ours_runs_as_objects_are_freed_where_it_would_swallow_a_signal(tmp_path):
    files = []
    with watching(tmp_path):
        model, loader = torch.nn.Linear(2, 2), DataLoader(torch.ones(6, 2), 2)
        optimizer, iterator = torch.optim.SGD(model.parameters(), 0.1), iter(loader)
        model(next(iterator)).sum().backward()
        optimizer.step()
        freed = [weakref.ref(each) for each in (model, loader, iterator)]
        gc.collect()  # what other tests have left
        sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
        del model, loader, optimizer, iterator
        sys.setprofile(None)
    assert [reference() for reference in freed] == [None] * 3
    assert [file for file in files if "/steptop/" in file or "weakref" in file] == []


def test_a_missing_private_name_switches_off_that_probe_alone(tmp_path, monkeypatch):
    monkeypatch.delattr(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers")
    assert "_shutdown_workers" in session.missing_probes()["teardown"]
    with watching(tmp_path) as job:
        train()
    assert "teardown" in job.rank["probes_off"] and "loader" not in job.rank["probes_off"]
    assert shape(job) == [("train", 6, 6)] and cost(job.loop("train"), "data") > 0


def test_a_signal_during_a_garbage_collection_is_not_lost(tmp_path):
    class Cycle:
        pass

    def handler(number, frame):
        raise TimeoutError

    # A finalizer in C, which leaves the signal for the first Python code after the collection.
    send = ctypes.PyDLL(None)["raise"]
    Cycle.__del__ = staticmethod(partial(send, int(signal.SIGUSR2)))
    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with watching(tmp_path):
            train()
            with pytest.raises(TimeoutError):
                garbage = Cycle()
                garbage.cycle = garbage
                del garbage
                gc.collect(1)
                time.sleep(1)
    finally:
        signal.signal(signal.SIGUSR2, before)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_trainer_that_holds_its_iterator_is_freed(tmp_path, workers):
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}

    class Trainer:
        def __init__(self):
            self.batches = iter(DataLoader(range(9), collate_fn=self.collate, **options))

        def collate(self, samples):
            return samples

    with watching(tmp_path) as job:
        trainer = Trainer()
        next(trainer.batches)
        trainer = weakref.ref(trainer)
        gc.collect()
        assert trainer() is None
    assert (cost(job.rank, "teardown") > 0) == bool(workers)


def test_a_look_at_the_stack_keeps_no_tensor_alive():
    def step():
        tensor = torch.ones(1)
        return weakref.ref(tensor), stacks.read(threading.get_ident())

    tensor, positions = step()
    assert tensor() is None and step.__code__ in [code for code, _, _ in positions]

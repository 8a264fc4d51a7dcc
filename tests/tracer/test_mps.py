"""What a Mac does differently, with a stand-in for MPS."""

import sys
import sysconfig
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import steptop
from steptop.protocol.entries import RankInfo
from steptop.tracer import mps as guard
from steptop.tracer import stacks
from support.accelerators import Mps
from support.watching import watching

FALLBACK = "The operator 'aten::unique' is not currently supported on the MPS backend and will"


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M9", raising=False)
    return Mps(monkeypatch)


def train(mps, steps, each_step=lambda step: None):
    model = mps.model(0.005, 0.01)
    for step in DataLoader(range(steps), batch_size=None):
        loss = model(step)
        loss.backward()
        steptop.log(loss=mps.tensor(loss.detach()))
        each_step(step)
        mps.drain()


def test_homebrews_standard_library_is_not_the_users_code(tmp_path, monkeypatch, mps):
    paths, link = sysconfig.get_paths(), tmp_path / "opt"
    link.symlink_to(Path(threading.__file__).parent)
    linked = {**paths, "stdlib": str(link), "platstdlib": str(link)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda: linked)
    with ThreadPoolExecutor(1) as idle, watching(tmp_path) as job:
        idle.submit(int).result()
        train(mps, 6)
    assert (job.rank["timing"], job.rank["device_name"]) == ("sampled", "Apple M9")


def test_timing_goes_on_once_a_thread_has_ended(tmp_path, mps):
    done = threading.Event()
    other = threading.Thread(target=lambda: done.wait())

    def each_step(step):
        mps.shared = step < 5
        if step == 0:
            other.start()
        elif step == 5:
            done.set()
            other.join()
            time.sleep(0.15)

    with watching(tmp_path) as job:
        train(mps, 20, each_step)
    assert (mps.forbidden, job.rank["timing"], job.rank["probes_off"]) == ([], "sampled", {})
    assert mps.synchronized and job.rank["logged"]["loss"]["last"] == 1


def test_a_thread_that_stays_is_named_and_the_timed_steps_are_kept(monkeypatch):
    info, now_ns = RankInfo(0, 1, timing="sampled"), [0]
    threads = guard.ThreadGuard(info, lambda: now_ns[0])
    monkeypatch.setattr(guard, "rival_thread", lambda: None)
    assert not threads.is_shared()
    monkeypatch.setattr(guard, "rival_thread", lambda: threading.Thread(name="uploader"))
    assert threads.is_shared() and not info.probes_off
    now_ns[0] = guard.TELL_AFTER_NS
    assert threads.is_shared() and "uploader" in info.probes_off["device"]
    assert info.timing == "sampled"


def test_a_librarys_thread_that_runs_a_model_is_in_the_way(tmp_path, mps):
    done, module = threading.Event(), torch.nn.Module()
    module.forward, mps.shared = done.wait, True
    threading.Thread(target=module).start()
    with watching(tmp_path):
        train(mps, 5)
    done.set()
    assert mps.forbidden == []


def test_without_the_gil_no_other_threads_frames_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    read = []
    monkeypatch.setattr(stacks, "_position", read.append)
    with watching(tmp_path) as job:
        time.sleep(0.3)  # set-up has a sampler of its own
        for _ in DataLoader(range(3)):
            time.sleep(0.1)
    assert read == [] and job.rank["loops"][0]["steps"] == 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(stacks.read, threading.get_ident()).result() == []
        assert guard.rival_thread()


@pytest.mark.parametrize(("action", "shown"), [("ignore", 0), ("default", 1), ("error", 0)])
def test_a_fallback_is_found_whatever_the_script_does_with_warnings(tmp_path, mps, action, shown):
    raised = []

    def fall_back(step):
        try:
            if step == 0:
                warnings.warn(FALLBACK, stacklevel=1)
        except UserWarning as error:
            raised.append(error)

    with warnings.catch_warnings(record=True) as seen:
        with watching(tmp_path) as job:
            warnings.filterwarnings(action, module=__name__)
            before = list(warnings.filters)
            train(mps, 3, fall_back)
        assert warnings.filters == before
    assert "aten::unique" in job.finding("mps-fallback")["message"]
    assert sum(FALLBACK in str(one.message) for one in seen) == shown
    assert len(raised) == (action == "error")


def test_now_waits_only_where_that_is_safe_and_of_use(monkeypatch, mps):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
    steptop.now()
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1000)
    with pytest.warns(RuntimeWarning, match="this thread"), ThreadPoolExecutor(1) as pool:
        pool.submit(steptop.now).result()
    with monkeypatch.context() as forked:
        forked.setattr(torch.mps, "_is_in_bad_fork", lambda: True)
        steptop.now()
    assert mps.synchronized == 0
    steptop.now()
    assert (mps.synchronized, mps.forbidden) == (1, [])

"""The CUDA and MPS paths, against stand-ins that note every forbidden call."""

import threading
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import steptop
from steptop.tracer import session
from steptop.tracer.clocks import events, sampled
from support import looks
from support.accelerators import Cuda, Mps
from support.jobs import cost
from support.watching import watching


def train(hardware, steps, model=None, workers=0, each_step=lambda step: None):
    model, batch = model or hardware.model(0.02, 0.04), hardware.tensor(torch.ones(1))
    for step in DataLoader(range(steps), batch_size=None, num_workers=workers):
        batch.to(hardware.device)
        loss = model(batch)
        loss.backward()
        steptop.log(loss=hardware.tensor(loss.detach()))
        each_step(step)


@pytest.mark.parametrize(
    "make", [Cuda, lambda patch: Cuda(patch, "cuda:1"), Mps], ids=["cuda", "second GPU", "mps"]
)
def test_a_copy_that_waits_is_not_blamed(tmp_path, monkeypatch, make):
    hardware = make(monkeypatch)
    with watching(tmp_path) as job:
        train(hardware, 25)
    loop = job.loop("train")
    assert hardware.forbidden == []
    assert job.rank["device"] == str(hardware.device) and loop["steps"] == 25
    # Samples find the copy, and on a busy machine the first few waits pass before one comes.
    assert cost(loop, "transfer", "host_s") >= 0.85 * hardware.copies_waited_s > 0
    # A busy machine leaves the device idle, which is rightly a cost of the phase that was running.
    # Where steps are sampled, one late look can hide forward's third of the work until the next.
    share = 0.6 if job.rank["timing"] == "sampled" else 0.2
    assert cost(loop, "transfer") < share * hardware.copies_waited_s + hardware.idle_s
    assert cost(loop, "backward") == pytest.approx(25 * 0.04, abs=0.2 + hardware.idle_s)
    assert job.rank["device_memory"] and "loss" in str(job.rank["logged"])


def test_a_step_that_waits_at_each_module_is_no_sample_of_the_others(tmp_path, monkeypatch):
    def each_step(step):
        if step == 0:
            looks.in_every_step("modules")
        elif step == 5:
            session._session.safe_point.close()

    looks.switch_off(monkeypatch)
    mps = Mps(monkeypatch)
    with watching(tmp_path) as job:
        train(mps, 25, each_step=each_step)
    for phase, work_s in (("forward", 0.02), ("backward", 0.04)):
        assert cost(job.loop("train"), phase) == pytest.approx(25 * work_s, abs=0.15 + mps.idle_s)


def test_a_plain_step_records_at_most_ten_events_from_a_small_pool(tmp_path, monkeypatch):
    looks.switch_off(monkeypatch)  # they have a pool of their own
    cuda, criterion = Cuda(monkeypatch), torch.nn.Identity()
    model, optimizer = cuda.model(0.01, 0.01), torch.optim.SGD([torch.ones(1)], 0.1)
    with watching(tmp_path):
        for x in DataLoader(range(30), batch_size=None):
            cuda.drain()
            criterion(model(x)).backward()
            optimizer.step()
    assert 30 <= cuda.records <= 10 * 30
    assert cuda.events <= 16


def test_short_steps_are_timed_only_now_and_then(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    model = cuda.model(0.0, 0.0)
    with watching(tmp_path) as job:
        for x in DataLoader(range(3000), batch_size=None):
            model(x).backward()
    assert job.loop("train")["steps"] == 3000
    assert 0 < cuda.records < 2 * 3000


def test_nothing_happens_during_graph_capture(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    with watching(tmp_path) as job:
        train(cuda, 9, each_step=lambda step: setattr(cuda, "capturing", step in (3, 4)))
    assert cuda.forbidden == [] and job.loop("train")["steps"] == 9


def test_forked_workers_leave_the_events_alone(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    with watching(tmp_path) as job:
        model = cuda.model(0.02, 0.04)
        for _ in range(2):
            train(cuda, 4, model, workers=1)
    assert cuda.forbidden == [] and job.loop("train")["steps"] == 8


def test_a_gpu_that_the_script_has_not_touched_is_left_alone(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    cuda.initialized = False
    with watching(tmp_path) as job:
        train(cuda, 3)
    assert (cuda.forbidden, cuda.events, job.rank["device"]) == ([], 0, "cpu")


def test_a_wedged_queue_neither_hangs_the_exit_nor_grows_the_pool(tmp_path, monkeypatch):
    looks.switch_off(monkeypatch)  # they have a pool of their own
    monkeypatch.setattr(events, "POOL", 8)
    cuda = Cuda(monkeypatch)
    model = cuda.model(3600, 0)
    with watching(tmp_path) as job:
        for x in DataLoader(range(40), batch_size=None):
            model(x).backward()
    assert cuda.forbidden == [] and cuda.events <= 10
    assert job.loop("train")["steps"] == 40 and job.rank["utilization"] is None


def test_a_model_on_two_gpus_is_marked_as_partly_timed(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    with watching(tmp_path) as job:
        train(cuda, 3, cuda.model(0.01, 0.01, ["cuda:0", "cuda:1"]))
    assert cuda.forbidden == [] and job.rank["untimed_devices"] == ["cuda:1"]


def test_a_failing_driver_leaves_host_time(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)

    def fail(*args):
        raise RuntimeError("CUDA error: unspecified launch failure")

    with watching(tmp_path) as job:
        train(cuda, 6, each_step=lambda step: monkeypatch.setattr(torch.cuda.Event, "query", fail))
    assert job.loop("train")["steps"] == 6
    assert job.rank["timing"] == "untimed" and "launch failure" in str(job.rank)


def test_mps_without_an_index_is_the_same_device(tmp_path, monkeypatch):
    mps = Mps(monkeypatch)
    with watching(tmp_path) as job:
        train(mps, 4, mps.model(0.01, 0.01, ["mps", "mps:0"]))
    assert (job.rank["device"], job.rank["timing"]) == ("mps:0", "sampled")
    assert mps.synchronized > 0 and not job.rank["untimed_devices"]


def test_mps_is_not_synchronized_while_another_thread_may_use_it(tmp_path, monkeypatch):
    mps, done = Mps(monkeypatch), threading.Event()
    mps.shared = True
    other = threading.Thread(target=lambda: done.wait())
    other.start()
    with watching(tmp_path) as job:
        train(mps, 5)
    done.set()
    assert (mps.forbidden, job.rank["timing"]) == ([], "untimed")
    assert other.name in job.rank["probes_off"]["device"]
    assert job.loop("train")["steps"] == 5


def test_an_operator_that_falls_back_to_the_cpu(tmp_path, monkeypatch):
    text = (
        "The operator 'aten::_fft_r2c' is not currently supported on the MPS backend and will fall "
        "back to run on the CPU."
    )
    mps = Mps(monkeypatch)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    with watching(tmp_path) as job, pytest.warns(UserWarning, match="_fft_r2c"):
        train(mps, 8, each_step=lambda step: warnings.warn(text, stacklevel=1))
    assert "aten::_fft_r2c" in job.finding("mps-fallback")["message"]


def test_a_read_back_inside_forward_is_not_taken_for_idle_time(tmp_path, monkeypatch):
    cuda = Cuda(monkeypatch)
    inner, value = cuda.model(0.1, 0.001), cuda.tensor(torch.ones(1))

    class Asking(torch.nn.Module):
        def forward(self, x):
            loss = self.inner(x)
            value.item()
            return loss

    model = Asking()
    model.inner = inner
    with watching(tmp_path) as job:
        train(cuda, 25, model)
    assert job.warnings == [] or cuda.idle_s > 0.2 * cuda.busy_s  # then it really was idle


def test_now_waits_only_for_the_gpus_in_use(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    before = time.perf_counter()
    assert before <= steptop.now() <= time.perf_counter() and waited == []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda i: i == 2, raising=False)
    steptop.now()
    assert waited == [2]


@pytest.mark.parametrize("failing", ["synchronize", "read-back"])
def test_an_error_that_mps_reports_once_reaches_the_script(tmp_path, monkeypatch, failing):
    mps, errors = Mps(monkeypatch), [RuntimeError("index 9 is out of bounds")]
    owner, name = (
        (torch.mps, "synchronize") if failing == "synchronize" else (torch.Tensor, "tolist")
    )
    original = getattr(owner, name)

    def fail_once(*args):
        if errors:
            raise errors.pop()
        return original(*args)

    monkeypatch.setattr(owner, name, fail_once)
    with watching(tmp_path) as job:
        with pytest.raises(RuntimeError, match="out of bounds"):
            train(mps, 5)
        train(mps, 5)
    assert job.rank["timing"] == "sampled" and not job.rank["probes_off"]


@pytest.mark.parametrize("make", [Cuda, Mps])
def test_a_flood_of_logged_tensors_keeps_the_extremes_and_nan(tmp_path, monkeypatch, make):
    monkeypatch.setattr(events, "MAX_LOGGED", 4)
    monkeypatch.setattr(sampled, "MAX_LOGGED", 4)
    hardware = make(monkeypatch)
    values = {"spike": [1, 1, 1, 1, 2, -7, 3, 9, 4, 5], "nan": [1, 2, float("nan"), 3, 4]}

    def flood(step):
        for name, series in values.items() if step == 1 else ():
            for value in series:
                steptop.log(**{name: hardware.tensor(torch.tensor(float(value)))})

    with watching(tmp_path) as job:
        train(hardware, 5, each_step=flood)
    logged = job.rank["logged"]
    assert (logged["spike"]["min"], logged["spike"]["max"]) == (-7, 9)
    assert logged["nan"]["not_finite"] == 1 and "left out of the counts" in str(
        job.report["notices"]
    )

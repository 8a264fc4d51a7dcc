"""The device's peak and its parts, and errors for lack of memory, as a job meets them."""

import contextlib
import gc
import json
import os
import sys
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from steptop_tui.sources import open_source
from support.accelerators import Cuda, Mps
from support.jobs import python_path, report_of, run_to_end, write_script
from support.watching import watching

MPS_ERROR = (
    "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed: "
    "9.07 GB). Tried to allocate 256.00 MB on private pool."
)


def device(monkeypatch, kind=Cuda, weights=4000):
    hardware = kind(monkeypatch)
    hardware.total = 24_000
    hardware.allocated = hardware.peak = weights
    return hardware


def train(model, steps=12, each_step=lambda step: None):
    for step, x in enumerate(DataLoader(torch.ones(4 * steps, 3), batch_size=4)):
        model(x).backward()
        each_step(step)


@pytest.mark.parametrize("kind", [Cuda, Mps])
def test_the_peak_is_not_the_trough(tmp_path, monkeypatch, kind):
    hardware = device(monkeypatch, kind)
    with watching(tmp_path) as job:
        train(hardware.model(0, 0, activations=18_000))
    memory = job.rank["device_memory"]
    assert (memory["allocated"], memory["peak_allocated"]) == (4000, 22_000)
    assert (memory["peak_phase"], memory["parts"]["activations"]) == ("forward", 18_000)
    assert hardware.forbidden == [] and hardware.peak == 22_000


def test_a_peak_inside_a_phase_is_found_whoever_resets_the_counter(tmp_path, monkeypatch):
    cuda = device(monkeypatch)

    def workspace():
        cuda.allocate(5000)
        cuda.allocate(-5000)

    for each_step in (lambda step: None, lambda step: torch.cuda.reset_peak_memory_stats()):
        with watching(tmp_path) as job:
            torch.cuda.reset_peak_memory_stats()
            train(cuda.model(0, 0, activations=1000, in_backward=workspace), each_step=each_step)
        memory = job.rank["device_memory"]
        assert (memory["step_peak"], memory["peak_phase"]) == (10_000, "backward")
        assert memory["phase_peaks"]["forward"] == 5000
        assert sum(memory["parts"].values()) == memory["peak_allocated"] == 10_000


def test_a_peak_between_readings_is_the_runs_peak(tmp_path, monkeypatch):
    cuda = device(monkeypatch)
    with watching(tmp_path) as job:
        train(cuda.model(0, 0, activations=1000))
        cuda.allocate(9000)
        cuda.allocate(-9000)
    assert job.rank["device_memory"]["peak_allocated"] == 13_000


def test_quick_steps_are_read_only_now_and_then(tmp_path, monkeypatch):
    cuda, readings = device(monkeypatch), []
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: readings.append(0) or 1)
    with watching(tmp_path):
        train(cuda.model(0, 0), 2000)
    assert 20 < len(readings) < 2000


def test_an_error_that_is_caught_outside_any_probe(tmp_path, monkeypatch):
    cuda, freed = device(monkeypatch), []

    def overflow(step):
        if step in (3, 5):
            held = torch.ones(1)
            freed.append(weakref.ref(held))
            cuda.allocate(10**6)  # too much

    def skipping(step):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            overflow(step)
        assert not any(tensor() for tensor in freed)

    gc.disable()
    try:
        with watching(tmp_path) as job:
            train(cuda.model(0, 0), each_step=skipping)
    finally:
        gc.enable()
    found = job.finding("out-of-memory")
    assert (found["severity"], found["evidence"]["errors"]) == ("warning", 2)
    assert found["evidence"]["phase"] == "other" and found["where"] == job.line("too much")
    assert "__init__" not in vars(torch.cuda.OutOfMemoryError)


def test_an_error_of_mps_in_backward_has_the_models_input(tmp_path, monkeypatch):
    mps, sizes = device(monkeypatch, Mps), []

    def refuse():
        if sizes[-1] > 100:
            raise RuntimeError(MPS_ERROR)

    model = mps.model(0, 0, in_backward=refuse)
    with watching(tmp_path) as job:
        for size in [8] * 6 + [512] + [8] * 6:
            sizes.append(size)
            with contextlib.suppress(RuntimeError):
                model(torch.ones(size, 3)).backward()
    evidence = job.finding("out-of-memory")["evidence"]
    assert (evidence["phase"], evidence["reason"], evidence["errors"]) == (
        "backward",
        "large batch",
        1,
    )
    assert (evidence["shape"], evidence["usual_shape"]) == ([512, 3], [8, 3])


class Pairwise(nn.Linear):
    def forward(self, x):
        rows = 1 << 24 if x.sum() > 100 else 1
        return super().forward(x).sum() + torch.empty(rows, rows).numel()  # asks


def test_the_hosts_refusal_has_its_line_inside_the_model(tmp_path):
    model = nn.Sequential(Pairwise(3, 1))
    with watching(tmp_path) as job:
        for x in DataLoader(torch.cat([torch.ones(8, 3), torch.ones(4, 3) * 99]), batch_size=4):
            with contextlib.suppress(RuntimeError):
                model(x).backward()
        with contextlib.suppress(RuntimeError):
            model(torch.ones(1, 2))  # an error of another kind
    found = job.finding("out-of-memory")
    assert found["where"] == job.line("asks") and found["evidence"]["errors"] == 1
    assert (found["evidence"]["in"], found["evidence"]["reason"]) == ("host", "one tensor")


SIMULATED = """
    import json, simdevice, steptop, torch
    from torch import nn

    simdevice.queue.flops_per_s = simdevice.queue.copy_bytes_per_s = 1e15
    simdevice.memory.total = 12_000_000

    def train(width, batch_size, steps=7, accumulate=1):
        model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.Tanh())))
        optimizer = torch.optim.Adam(model.to("sim").parameters(), foreach=False)
        rows = torch.ones(steps * batch_size, width)
        for step, x in enumerate(torch.utils.data.DataLoader(rows, batch_size), 1):
            model(x.to("sim")).mean().backward()
            if step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()

    for name, (width, *rest) in {
        "wide": (64, 256), "heavy": (256, 8), "accumulated": (128, 64, 8, 2)
    }.items():
        torch.sim.reset_peak_memory_stats()
        with steptop.watch(record=f"{name}.steptop", quiet=True) as run:
            train(width, *rest)
        memory, peak = run.report()["ranks"][0]["device_memory"], simdevice.memory.peak
        train(width, memory["fitting_batch_size"], *rest[1:])
        print(json.dumps([name, width, memory, peak, simdevice.memory.peak]))
    steptop.watch(record="overflow.steptop", quiet=True)
    train(1024, 8)
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the simulator needs a newer torch")
def test_real_tensors_parts_and_a_batch_that_does_fit(tmp_path):
    script = write_script(tmp_path, SIMULATED)
    env = {**os.environ, "PYTHONPATH": python_path()}
    done = run_to_end([sys.executable, script], cwd=tmp_path, env=env)
    runs = {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}
    assert len(runs) == 3, done.stderr
    for width, memory, peak, fitted_peak in runs.values():
        weights = 4 * 4 * width * (width + 1)
        assert memory["peak_allocated"] == peak
        assert memory["step_peak"] == pytest.approx(peak, rel=0.02)
        assert (memory["parts"]["weights"], memory["parts"]["optimizer"]) == (weights, 2 * weights)
        assert memory["fitting_batch_size"] > memory["batch_size"] and fitted_peak >= peak
    wide, heavy = runs["wide"][1], runs["heavy"][1]
    assert wide["parts"]["activations"] == pytest.approx(4 * 256 * 64 * 4, rel=0.3)
    assert runs["wide"][3] > 0.5 * wide["limit"]  # safe, and not timid
    assert (heavy["peak_phase"], heavy["parts"]["activations"]) == ("optimizer", 0)
    assert heavy["parts"]["gradients"] == heavy["parts"]["weights"]

    assert done.returncode == 1 and "/tracer/" not in done.stderr
    found = report_of(tmp_path / "overflow.steptop")["findings"][0]
    assert (found["rule"], found["severity"]) == ("out-of-memory", "critical")
    assert (found["evidence"]["phase"], found["evidence"]["errors"]) == ("setup", 1)


SHM_ERROR = "unable to allocate shared memory(shm) for file </torch_1_2_0>: No space left on device"


def fill_shared_memory(_worker):
    def refuse(*args, **kwargs):
        raise RuntimeError(SHM_ERROR)

    storage = torch.UntypedStorage
    storage._new_using_fd_cpu = storage._share_fd_cpu_ = refuse
    storage._new_using_filename_cpu = storage._share_filename_cpu_ = refuse


@pytest.mark.parametrize(("collate", "worker"), [(None, None), (torch.stack, 0)])
def test_full_shared_memory_is_named_whether_it_raises_or_loses_the_batch(
    tmp_path, collate, worker
):
    options = {"worker_init_fn": fill_shared_memory, "multiprocessing_context": "fork"}
    timeout = 60 if collate is None else 1
    loader = DataLoader(
        torch.ones(8, 3), 4, num_workers=1, collate_fn=collate, timeout=timeout, **options
    )
    with watching(tmp_path) as job, contextlib.suppress(RuntimeError):
        list(loader)
    found = job.finding("shared-memory")
    assert (found["severity"], found["evidence"]["worker"]) == ("critical", worker)
    assert SHM_ERROR in found["evidence"]["error"] and "--shm-size" in found["advice"]


class Caching(torch.utils.data.IterableDataset):
    def __iter__(self):
        cache = {}
        while len(cache) < 400:
            cache[len(cache)] = torch.ones(100_000)  # grows
            time.sleep(0.005)
            yield torch.ones(3)


def test_a_cache_in_a_worker_is_named(tmp_path):
    model = nn.Linear(3, 1)
    with watching(tmp_path) as job:
        for x in DataLoader(Caching(), 4, num_workers=1, multiprocessing_context="fork"):
            model(x).sum().backward()
    source = open_source([str(job.recording)])
    with contextlib.closing(source):
        (host,) = source.latest().hosts
    (holder,) = (held.entry for held in host.ranks[0].holders.values())
    assert (holder.name, holder.worker, host.where(holder.site)) == ("cache", 0, job.line("grows"))

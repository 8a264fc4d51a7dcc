"""What real GPUs and the code around them do to a monitor, on the stand-ins."""

import threading
import time
import types
from unittest.mock import MagicMock

import pytest
import torch
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp import _runtime_utils as fsdp
from torch.utils.data import DataLoader

from steptop.protocol.entries import READBACK
from steptop.replay import load_state
from steptop.tracer import commands, sampler, stacks
from steptop.tracer.core import tracer
from steptop.tracer.sites import Sites
from support.accelerators import Cuda, on_autograd_thread
from support.jobs import cost
from support.watching import shape, watching


def batches(count):
    return DataLoader(range(count), batch_size=None)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda(monkeypatch)
    yield cuda
    assert cuda.forbidden == []


def test_calls_on_a_side_stream_leave_the_costs_whole(tmp_path, cuda):
    model, side, prepare = cuda.model(0.03, 0.04), torch.cuda.Stream(), torch.nn.Identity()
    with watching(tmp_path) as job:
        for x in batches(15):
            loss = model(x)
            with torch.cuda.stream(side):
                prepare(x)
            loss.backward()
            with torch.cuda.stream(side):
                torch.nn.Flatten(0)(torch.ones(1))
            cuda.drain()
    loop = job.loop("train")
    for phase, work_s in (("forward", 0.03), ("backward", 0.04), ("other", 0)):
        assert cost(loop, phase) == pytest.approx(15 * work_s, abs=0.05 + cuda.idle_s), phase


def test_work_on_a_side_stream_costs_only_the_wait_for_it(tmp_path, cuda):
    model, side, wait = cuda.model(0.03, 0.01), torch.cuda.Stream(), torch.nn.Identity()
    wait.register_forward_hook(lambda *_: cuda.stream.wait_stream(side))
    with watching(tmp_path) as job:
        for x in batches(15):
            with torch.cuda.stream(side):
                cuda.launch(0.05)
            wait(model(x)).backward()
            cuda.drain()
    loop = job.loop("train")
    for phase, work_s in (("forward", 0.05), ("backward", 0.01), ("other", 0)):
        assert cost(loop, phase) == pytest.approx(15 * work_s, abs=0.05 + 2 * cuda.idle_s), phase


def test_a_replayed_graph_is_the_step_and_its_copy_only_waits(tmp_path, cuda):
    model, optimizer = cuda.model(0.02, 0.04), torch.optim.SGD([torch.ones(1)], 0.1)
    static, graph, side = cuda.tensor(torch.ones(1)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with watching(tmp_path) as job:
        with torch.cuda.stream(side):
            model(static).backward()
        side.synchronize()
        with torch.cuda.graph(graph):
            model(static).backward()
            optimizer.step()
        cuda.kernels.clear()
        for x in batches(20):
            static.copy_(x)
            graph.replay()
        cuda.drain()
    loop = max(job.rank["loops"], key=lambda loop: loop["steps"])
    assert (loop["kind"], loop["steps"], loop["optimizer_steps"]) == ("train", 20, 20)
    assert cost(loop, "compiled") == pytest.approx(20 * 0.06, abs=0.15 + cuda.idle_s)
    assert cost(loop, "transfer") < 0.15 + cuda.idle_s
    assert cost(loop, "transfer", "host_s") > 0.9 - cuda.idle_s


def test_a_capture_in_another_thread_is_not_broken(tmp_path, cuda):
    model, graph = cuda.model(0.002, 0.002), torch.cuda.CUDAGraph()
    began, done = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph):
            began.set()
            done.wait()

    other = threading.Thread(target=capture)
    with watching(tmp_path) as job:
        for step in batches(9):
            model(step).backward()
            if step == 2:
                other.start(), began.wait()
            elif step == 5:
                done.set(), other.join()
    assert (job.loop("train")["steps"], job.rank["timing"]) == (9, "events")


def test_an_allocator_without_statistics_costs_only_those(tmp_path, cuda, monkeypatch):
    def refuse(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "memory_stats"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    model = cuda.model(0.01, 0.01)
    with watching(tmp_path) as job:
        for x in batches(5):
            model(x).backward()
    assert job.rank["timing"] == "events" and job.loop("train")["host_only_steps"] <= 1


def test_data_parallel_is_marked_as_partly_timed(tmp_path, cuda):
    model = torch.nn.DataParallel(cuda.model(0.001, 0.001))
    model.device_ids, model.forward = [0, 1], lambda x: model.module(x)
    with watching(tmp_path) as job:
        for x in batches(3):
            model(x).backward()
    assert (job.rank["device"], job.rank["untimed_devices"]) == ("cuda:0", ["cuda:1"])


@pytest.mark.parametrize("known_by", ["input", "hook"])
def test_a_model_whose_weights_are_offloaded_runs_on_the_gpu(tmp_path, cuda, known_by):
    model, x = cuda.model(0.001, 0, ["meta"]), cuda.tensor(torch.ones(1))
    if known_by == "hook":
        model._hf_hook, x = types.SimpleNamespace(execution_device=0), torch.ones(1)
    with watching(tmp_path) as job, torch.no_grad():
        for _ in batches(3):
            model(x)
    assert (job.rank["device"], job.rank["timing"]) == ("cuda:0", "events")


def test_a_saturated_gpu_whose_launches_block(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr("support.streams.QUEUE_DEPTH", 20)
    cuda.stream = cuda.new_stream()
    model = cuda.model(0.1, 0.1, kernels=60)
    with watching(tmp_path) as job:
        for x in batches(6):
            model(x).backward()
            cuda.drain()
    used, truth = job.rank["utilization"], cuda.busy_s / (cuda.busy_s + cuda.idle_s)
    assert used["low"] < 0.6
    step_s = job.loop("train")["step_s"]
    was_held_up = truth < 0.97 or max(step_s["first"], step_s["p95"]) > 0.25
    assert was_held_up or used["estimate"] == pytest.approx(truth, abs=0.1)


def test_rocm_gives_its_utilization_through_torch(tmp_path, cuda, monkeypatch):
    def utilization(device):
        now = time.perf_counter()
        return 100 * cuda.busy_between(now - 0.9, now) / 0.9

    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "utilization", utilization)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    model = cuda.model(0.035, 0.04)
    model.register_forward_hook(lambda *_: cuda.drain())  # a hidden wait
    with watching(tmp_path) as job:
        for x in batches(40):
            model(x).backward()
            cuda.drain()
    used, truth = job.rank["utilization"], cuda.busy_s / (cuda.busy_s + cuda.idle_s)
    assert used["source"] == "driver" and "CUDA_LAUNCH_BLOCKING" in str(job.report["notices"])
    assert used["estimate"] == pytest.approx(truth, abs=0.05 + (1 - truth))
    assert truth < 0.8 or job.warnings == []
    assert load_state(job.recording).ranks[0].info.rocm  # so NVML is not asked


def test_a_backward_within_another_does_not_make_autograds_thread_the_owner(tmp_path, cuda):
    model = cuda.model(0.001, 0.001)
    with watching(tmp_path) as job:
        for x in batches(6):  # as when a script calls the engine itself, under checkpointing
            on_autograd_thread(model(x).backward)
            assert tracer.training_thread == threading.get_ident()
    assert [steps for _, steps, _ in shape(job)] == [6]


def test_a_debugger_in_a_backward_hook_is_idle_time(tmp_path, cuda):
    pause = {"time": time}
    exec(compile("def interaction(): time.sleep(1.5)", "/lib/pdb.py", "exec"), pause)

    def hook():
        commands.note_stack()
        pause["interaction"]()

    with watching(tmp_path) as job:
        cuda.model(0, 0, in_backward=hook)(None).backward()
    state = load_state(job.recording)
    seen = [state.sites[site].function for site in state.ranks[0].stacks[-1].sites]
    assert seen.index("_engine_run_backward") < seen.index("hook")
    assert cost(job.rank, "idle", "host_s") > 1.4


def test_the_first_backward_of_compiled_code_is_booked_as_compiling(tmp_path):
    from torch._dynamo.backends.common import aot_autograd

    def slowly(graph, inputs):
        time.sleep(0.5)
        return graph.forward

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph.forward, bw_compiler=slowly)
    torch._dynamo.reset()
    with watching(tmp_path) as job:
        model = torch.compile(torch.nn.Linear(2, 2), backend=backend)
        loss = model(torch.ones(2)).sum()
        began = time.perf_counter()
        loss.backward()
        backward_s = time.perf_counter() - began
    assert backward_s >= 0.5 and cost(job.rank, "backward") <= backward_s - 0.499


class Sampled:
    """Stands for a tensor or an event, and notes what a sample would make of a wait for it."""

    def __init__(self):
        self.sites = []

    def sample(self):
        sites = Sites(self.sites.append)
        _, self.kind = sampler.classify(stacks.read(threading.get_ident())[2:], sites)
        return 1.0

    item = synchronize = sample


def test_the_read_back_of_a_grad_scaler_is_known_by_its_frame():
    overflowed = Sampled()
    GradScaler._maybe_opt_step(None, None, {"found_inf_per_device": {0: overflowed}})
    assert overflowed.kind == READBACK and overflowed.sites[-1].path.endswith("grad_scaler.py")


def test_the_rate_limiter_of_fsdp_is_no_read_back():
    event, state = Sampled(), MagicMock()
    state._free_event_queue.dequeue_if_needed.return_value = event
    fsdp._unshard(state, MagicMock(), MagicMock(), MagicMock())
    assert event.kind != READBACK

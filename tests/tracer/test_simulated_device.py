"""Both clocks on the simulated device, held against its own record."""

import json
import sys

import pytest
import torch

from support.jobs import cost, run_job
from support.load import lateness

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="the simulator needs a newer torch"
)

SCRIPT = """
    import json, time, simdevice, torch
    model, mixing = torch.nn.Linear(512, 512).to("sim"), torch.eye(512).to("sim")
    began = None
    for x in torch.utils.data.DataLoader(torch.randn(30 * 64, 512), batch_size=64):
        began = began or (time.perf_counter(), sum(simdevice.queue.busy_s.values()))
        x = x.to("sim")  # copy
        with simdevice.label("other"):
            x = x @ mixing
        with simdevice.label("forward"):
            loss = model(x).sum()
        with simdevice.label("backward"):
            loss.backward()
        time.sleep(0.03)
    simdevice.queue.drain()
    busy_s = sum(simdevice.queue.busy_s.values()) - began[1]
    print(json.dumps({**simdevice.truth(), "idle_s": time.perf_counter() - began[0] - busy_s}))
"""


@pytest.mark.parametrize("events", ["1", "0"], ids=["events", "sampled"])
def test_costs_are_the_devices_and_hidden_host_time_is_free(tmp_path, events):
    with lateness() as late:
        job = run_job(tmp_path, SCRIPT, env={"SIM_EVENTS": events})
    loop, truth = job.loop("train"), json.loads(job.stdout)
    for phase in ("forward", "backward", "other"):
        busy_s = truth["busy_s"][phase]
        assert abs(cost(loop, phase) - busy_s) < 0.25 * busy_s + truth["idle_s"], phase
    assert cost(loop, "transfer") < 0.5 * cost(loop, "transfer", "host_s") + truth["idle_s"]
    assert truth["synchronize_calls"] <= (0 if events == "1" else 60)
    assert job.finding("hidden-wait")["where"] == job.line("copy")
    assert late.unexplained(job.warnings) == []


ON_THE_DEVICE = """
    import json, time, simdevice, torch
    model, mixing = torch.nn.Linear(512, 512).to("sim"), torch.eye(512).to("sim")
    rows = torch.randn(64, 512).to("sim")

    def augment(index):
        with simdevice.label("data"):
            return rows @ mixing @ mixing

    began = None
    for x in torch.utils.data.DataLoader(range(30), batch_size=None, collate_fn=augment):
        began = began or (time.perf_counter(), sum(simdevice.queue.busy_s.values()))
        model(x).sum().backward()
    simdevice.queue.drain()
    busy_s = sum(simdevice.queue.busy_s.values()) - began[1]
    print(json.dumps({**simdevice.truth(), "idle_s": time.perf_counter() - began[0] - busy_s}))
"""


@pytest.mark.parametrize("events", ["1", "0"], ids=["events", "sampled"])
def test_work_that_a_loader_launches_is_the_loaders(tmp_path, events):
    job = run_job(tmp_path, ON_THE_DEVICE, env={"SIM_EVENTS": events})
    loop, truth = job.loop("train"), json.loads(job.stdout)
    busy_s = truth["busy_s"]["data"]
    assert abs(cost(loop, "data") - busy_s) < 0.25 * busy_s + truth["idle_s"]
    assert cost(loop, "other") < 0.25 * busy_s + truth["idle_s"]


def test_a_dataset_on_the_device_is_not_advised_workers(tmp_path):
    source = """
        import time, simdevice, torch
        model = torch.nn.Linear(64, 64).to("sim")

        class OnDevice:
            def __len__(self):
                return 40

            def __getitem__(self, index):
                time.sleep(0.1)
                return torch.ones(64).to("sim")

        for x in torch.utils.data.DataLoader(OnDevice()):
            model(x).sum().backward()
    """
    found = run_job(tmp_path, source).finding("input-bound")
    assert "on sim:0 already" in found["advice"] and "num_workers=" not in json.dumps(found)


COPIES = """
    import os, simdevice, sys, torch
    from steptop.tracer import closer_look

    # On a busy machine the looks' budget would be spent before the second loop.
    closer_look.ADVANCE_NS, closer_look.GROWTH = 10**12, 1

    def freed(event, finalizing=sys.is_finalizing, write=os.write):
        if finalizing():
            write(2, b"an event was freed")

    class Scattering(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.to("sim")[:64, :512])  # inside

    simdevice.Event.__del__ = freed
    device, options = torch.device("sim"), {"non_blocking": True}
    model, mixing = Scattering(512, 256).to(device), torch.eye(512).to(device)
    batch = torch.ones(1024, 1024)
    for _ in torch.utils.data.DataLoader(range(45), batch_size=None):
        x = batch.to(device, **options)  # queued
        x = x[:64, :512] @ mixing
        model(x).sum().backward()
        simdevice.queue.drain()
    for _ in torch.utils.data.DataLoader(range(60), batch_size=None):
        with torch.no_grad():
            model(batch)
    simdevice.queue.drain()
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the look at copies needs Python 3.11")
def test_copies_that_no_sample_shows_are_transfer_and_no_event_is_freed_at_exit(tmp_path):
    with lateness() as late:
        job = run_job(tmp_path, COPIES)
    copy_s, mixing_s = 4 * 2**20 / 1e8, 2 * 64 * 512 * 512 / 1e9
    train, evaluation = job.loop("train"), job.loop("eval")
    assert job.exit_code == 0 and "freed" not in job.stderr
    # The steps before the first look at each have it in another phase.
    assert 0.5 * 45 * copy_s < cost(train, "transfer") < 1.3 * 45 * copy_s + late.total_s
    assert cost(train, "other") > 0.7 * 45 * mixing_s
    assert cost(evaluation, "transfer") > 0.2 * 60 * copy_s
    assert late.unexplained(set(job.warnings) - {"slow-transfer", "slow-code"}) == []

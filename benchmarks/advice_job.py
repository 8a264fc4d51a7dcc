"""The training jobs of advice.py: ``advice_job.py WORKLOAD [CHANGES]``.

CHANGES is JSON: DataLoader's arguments, or ``{"fix": RULE}`` for a change to the code. The job
knows nothing of steptop. It prints the seconds its epochs took, with start-up and teardown.
"""

import json
import sys
import time
from pathlib import Path

import torch
from advice_workloads import WORKLOADS
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 32
workload = WORKLOADS[sys.argv[1]]
changes = json.loads(sys.argv[2] if sys.argv[2:] else "{}")
faults = set(workload.faults) - {changes.pop("fix", None)}
torch.set_num_threads(workload.threads)
if workload.sharing:
    torch.multiprocessing.set_sharing_strategy(workload.sharing)


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(200))


class Samples(Dataset):
    def __len__(self):
        return workload.batches * BATCH

    def __getitem__(self, index):
        batch, place = divmod(index, BATCH)
        if place == 0:
            slow = "slow-sample" in faults and batch % 7 == 0
            time.sleep(workload.wait_s * (6 if slow else 1))
            compute(workload.cpu_s)
        return torch.full((workload.width,), index / len(self)), index % 4


class Model(nn.Sequential):
    def forward(self, x):
        compute(workload.step_cpu_s)
        return super().forward(x)


def connect(_worker):
    time.sleep(workload.connect_s)


def batches_of(loader):
    if "loader-restarted" not in faults:
        yield from loader
    else:
        for _ in range(len(loader)):
            yield next(iter(loader))


def train(model, device, settings):
    loader = DataLoader(Samples(), BATCH, worker_init_fn=connect, **settings)
    for _epoch in range(workload.epochs):
        for x, y in batches_of(loader):
            x, y = x.to(device), y.to(device)
            loss = nn.functional.cross_entropy(model(x), y)
            model.zero_grad()
            loss.backward()
            if "sync-stall" in faults:
                loss.item()
            if "slow-code" in faults:
                compute(0.02)
    loss.item()


def main():
    settings = {**workload.settings, **changes}
    if not settings.get("num_workers"):
        settings = {}
    if workload.device == "sim":
        sys.path.insert(0, str(Path(__file__).parents[1] / "demos"))
        import simdevice  # noqa: F401

    width, device = workload.width, torch.device(workload.device)
    layers = [nn.Linear(width, width) for _ in range(workload.depth)]
    model = Model(*layers, nn.Linear(width, 4)).to(device)
    model(torch.zeros(BATCH, width).to(device)).sum().backward()
    torch.zeros(1).to(device).item()
    began = time.perf_counter()
    train(model, device, settings)
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()

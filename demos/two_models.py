"""The same copy to the GPU seems slower with a larger model. What would really help?

Two models train on the same batches, one after the other. The copy costs the same in both loops;
what grows is its wait for the model's queued work. Pinned memory cannot shorten that wait, and
only less work in the model can. The fix stands for that: it gives each model half its layers.
"""

import time

import hardware
import torch
from torch.utils.data import DataLoader

STEP_S = 0.08

args = hardware.options(__doc__, seconds=40)
device = hardware.pick_device(args.device)
rows, width = hardware.batch_shape(device, STEP_S)
batches = args.seconds / STEP_S / 3.5
criterion = torch.nn.CrossEntropyLoss()


def train(name, layers):
    loader = DataLoader(hardware.Batches(batches, (rows, width)), batch_size=None)
    model = hardware.network(width, layers // 2 if args.fix else layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    copy_s = 0.0
    for inputs, labels in loader:
        began = time.perf_counter()
        inputs, labels = inputs.to(device), labels.to(device)
        copy_s += time.perf_counter() - began
        criterion(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{name} model: my timer says that a copy takes {copy_s / len(loader) * 1e3:.1f} ms")


train("small", layers=4)
train("large", layers=10)

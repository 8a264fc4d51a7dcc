"""The job that the recording and link benchmarks watch: a small model, at a chosen pace."""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "demos"))

import hardware

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--rate", type=float, default=50, help="steps a second")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)
    device, steps = hardware.pick_device(args.device), int(args.seconds * args.rate)
    data = TensorDataset(torch.randn(32 * steps, 16), torch.randint(10, (32 * steps,)))
    model = torch.nn.Linear(16, 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    criterion = torch.nn.CrossEntropyLoss()
    due = 0.0
    for inputs, labels in DataLoader(data, batch_size=32, num_workers=args.workers):
        due = (due or time.monotonic()) + 1 / args.rate
        inputs, labels = inputs.to(device), labels.to(device)
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()
        time.sleep(max(0, due - time.monotonic()))

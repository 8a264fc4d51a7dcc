"""What the demos share: their options, a device, and a model that keeps that device busy."""

import argparse
import math
import sys
import time

import torch
from torch import nn
from torch.utils import backend_registration

LAYERS = 4
WIDEST = 4096
FEATURES = 16  # of a sample, so that batches stay small however fast the device is


def options(description, seconds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fix", action="store_true", help="apply the fix")
    parser.add_argument("--device", help="cuda, mps, xpu, cpu, or sim for the simulated one")
    parser.add_argument("--seconds", type=float, default=seconds, help="about how long to run")
    return parser.parse_args()


def is_available(kind):
    backend = torch.backends.mps if kind == "mps" else getattr(torch, kind, None)
    return kind == "cpu" or (hasattr(backend, "is_available") and backend.is_available())


def accelerators():
    return [kind for kind in ("cuda", "mps", "xpu") if is_available(kind)]


def can_simulate():
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


def pick_device(wanted=None, otherwise="sim"):
    name = wanted or next(iter(accelerators()), otherwise)
    kind = name.partition(":")[0]
    if kind == "sim":
        if not can_simulate():
            sys.exit(
                f"Without a GPU, this demo needs a newer torch than {torch.__version__}, such as "
                "2.14. The demos starved, teardown and resnet run on any."
            )
        import simdevice  # noqa: F401 (registers the device)

        torch.set_num_threads(1)
        print("Running on a SIMULATED accelerator: it queues work as a GPU does.", flush=True)
    elif not is_available(kind):
        usable = ", ".join([*accelerators(), "cpu", "sim"])
        sys.exit(f"There is no {kind} device here. Choose from: {usable}.")
    return torch.device(name)


def synchronize(device):
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def flops_per_s(device):
    """To the nearest power of two, so that two runs of a demo get the same model."""
    if device.type == "sim":
        return sys.modules["simdevice"].queue.flops_per_s
    size = 128
    while True:
        square, times_s = torch.ones(size, size).to(device), []
        for _ in range(3):
            synchronize(device)
            began = time.perf_counter()
            square @ square
            synchronize(device)
            times_s.append(time.perf_counter() - began)
        if min(times_s) > 0.004 or size == WIDEST:
            return 2 ** round(math.log2(2 * size**3 / min(times_s)))
        size *= 2


def batch_shape(device, step_s):
    """The rows and width at which a training step of ``network`` takes about that long."""
    products = flops_per_s(device) * step_s / (6 * LAYERS)
    width = min(max(round((4 * products) ** (1 / 3) / 32), 1) * 32, WIDEST)
    return max(round(products / width**2), 1), width


def network(width, layers=LAYERS):
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(FEATURES, width), *hidden, nn.Linear(width, 4))


class Batches(torch.utils.data.Dataset):
    """Ready-made batches. Each takes ``read_s`` to fetch, as if from a network drive."""

    def __init__(self, count, rows, read_s=0.0):
        self.count, self.read_s = max(round(count), 4), read_s
        self.inputs = torch.randn(rows, FEATURES)
        self.labels = self.inputs[:, :4].argmax(dim=1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return self.inputs.roll(index, 0), self.labels.roll(index)

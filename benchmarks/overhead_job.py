"""The jobs of overhead.py: ``overhead_job.py JOB TOOL PIPE_IN PIPE_OUT``.

For each number that it reads, it takes that many steps, and answers with the seconds that they took
and its memory.
"""

import itertools
import os
import random
import sys
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

job, tool, asked, answered = sys.argv[1:]
torch.set_num_threads(1)


def supervised(model, inputs, classes, batches=10**9):
    """Yields after each step."""
    optimizer, criterion = torch.optim.SGD(model.parameters(), 1e-4), nn.CrossEntropyLoss()
    batch = (inputs, torch.randint(classes, (len(inputs),)))
    loader = DataLoader(range(batches), batch_size=None, collate_fn=lambda index: list(batch))

    def step(x, y):
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    def traced(x, y):
        with traceml.trace_step(model):
            step(x, y)

    train = traced if tool == "TraceML" else step
    while True:
        for x, y in loader:
            yield train(x, y)


def tiny(**options):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    return supervised(model, torch.randn(32, 64), 4, **options)


def epochs():
    return tiny(batches=4)


def reinforcement():
    """Acts in a toy world, and learns from a replay buffer after every fourth action."""
    online, target = (
        nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
        for _ in range(2)
    )
    optimizer, state, buffer = torch.optim.Adam(online.parameters(), 1e-4), [0.0] * 4, []
    while True:
        for _ in range(4):
            with torch.no_grad():
                action = online(torch.tensor([state])).argmax().item()
            state = [0.9 * value + random.gauss(action - 0.5, 0.1) for value in state]
            buffer.append(state)
        states = torch.tensor(random.choices(buffer, k=32))
        with torch.no_grad():
            goals = target(states)
        optimizer.zero_grad()
        nn.functional.mse_loss(online(states), goals).backward()
        yield optimizer.step()


def modules():
    layers = (nn.Linear(16, 16) for _ in range(300))
    return supervised(nn.Sequential(*layers), torch.randn(8, 16), 16)


def resnet():
    import torchvision

    return supervised(torchvision.models.resnet18(), torch.randn(8, 3, 64, 64), 1000)


class Transformer(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, x):
        return self.encoder(x).mean(1)


def compiled(width=256, layers=4):
    return supervised(torch.compile(Transformer(width, layers)), torch.randn(8, 32, width), width)


def compiled_small():
    return compiled(width=64, layers=2)


def only_read_the_clock():
    """The least that Python can do: the time at each of steptop's boundaries, and nothing else."""
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    times, inside = [], False

    def timed(original):
        def wrapper(*args, **kwargs):
            nonlocal inside
            if inside:
                return original(*args, **kwargs)
            inside = True
            times.append(time.perf_counter_ns())
            try:
                return original(*args, **kwargs)
            finally:
                inside = False
                times.append(time.perf_counter_ns())

        return wrapper

    def hook(*_):
        times.append(time.perf_counter_ns())

    nn.Module.__call__ = timed(nn.Module._call_impl)  # in place of torch's own wrapper
    torch.autograd._engine_run_backward = timed(torch.autograd._engine_run_backward)
    _BaseDataLoaderIter.__next__ = timed(_BaseDataLoaderIter.__next__)
    register_optimizer_step_pre_hook(hook)
    register_optimizer_step_post_hook(hook)


if tool == "TraceML":
    import traceml_ai as traceml

    traceml.init(mode="auto")
elif tool == "torch.profiler":
    torch.profiler.profile().start()
elif tool == "clock only":
    only_read_the_clock()

steps = globals()[job]()
with open(asked) as questions, open(answered, "w") as answers:
    for count in map(int, questions):
        began = time.perf_counter()
        for _ in itertools.islice(steps, count):
            pass
        seconds = time.perf_counter() - began
        print(seconds, psutil.Process().memory_info().rss, file=answers, flush=True)
if tool == "torch.profiler":
    os._exit(0)  # its own summing up takes minutes, and is not counted

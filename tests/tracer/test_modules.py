"""The look at the modules, on real models. A clock that only the layers move makes it exact."""

import copy
import gc
import pickle
import sys
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from steptop.protocol.entries import DENSE, UNUSED, Slices
from steptop.protocol.messages import Dated
from steptop.replay import load_state
from steptop.tracer.modules import line_runs, settings, stopwatch, timer
from steptop.tracer.modules import look as module_look
from support import looks
from support.accelerators import Cuda, Mps
from support.watching import watching

STEPS = 6
now_ms = [0]


class Ticking(torch.autograd.Function):
    @staticmethod
    def forward(context, x, advance, forward_ms, backward_ms):
        advance(forward_ms)
        context.rest = advance, backward_ms
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors
        advance, backward_ms = context.rest
        advance(backward_ms)
        return gradient, None, None, None


def tick(ms):
    now_ms[0] += ms


class Layer(nn.Linear):
    def __init__(self, forward_ms=1, backward_ms=1, advance=tick):
        super().__init__(4, 4)
        self.pace = advance, forward_ms, backward_ms

    def forward(self, x):
        return Ticking.apply(super().forward(x), *self.pace)


class Block(nn.Module):
    def __init__(self, call=lambda inner, x: inner(x)):
        super().__init__()
        self.parts = nn.ModuleList([nn.Sequential(Layer(1, 2), nn.ReLU(inplace=True), Layer(3, 4))])
        self.call = call

    def forward(self, x):
        return Ticking.apply(x + self.call(self.parts[0], x), tick, 10, 20)


@pytest.fixture
def look(tmp_path, monkeypatch):
    """Trains with a look in every step, and gives what the loop's state has of it."""
    looks.switch_off(monkeypatch)
    monkeypatch.setattr(timer, "perf_counter_ns", lambda: now_ms[0] * 10**6)
    monkeypatch.setattr(module_look, "Dated", lambda _, entry: Dated(time.perf_counter_ns(), entry))

    def look(step, *optimizers, kinds=("modules",), before=bool):
        with watching(tmp_path) as look.job:
            looks.in_every_step(*kinds)
            before()
            for x in DataLoader(torch.ones(2 * STEPS, 4), 2):
                step(x).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        look.state = load_state(look.job.recording)
        (loop,) = (loop for loop in look.state.ranks[0].loops.values() if loop.steps)
        return loop.inside

    return look


def times_ms(inside):
    rows = {key: totals.latest for key, totals in inside.modules.items()}
    return {key: (row.forward_us / 1000, row.backward_us / 1000) for key, row in rows.items()}


def test_a_tree_with_residuals_lists_and_operations_in_place(look):
    model = nn.Sequential(Block(), Layer(5, 6))
    assert times_ms(look(lambda x: Ticking.apply(model(x), tick, 0, 100))) == {
        "Sequential": (19, 32),
        "Sequential.0": (14, 26),
        "Sequential.0.parts": (4, 6),
        "Sequential.0.parts.0": (4, 6),
        "Sequential.0.parts.0.0": (1, 2),
        "Sequential.0.parts.0.1": (0, 0),
        "Sequential.0.parts.0.2": (3, 4),
        "Sequential.1": (5, 6),
    }
    loop = look.job.loop("train")
    modules = {module["name"]: module for module in loop["modules"]}
    assert list(modules) == [name for name, _ in model.named_modules()]
    step_s = loop["phase_step_s"]
    assert modules["1"]["forward_s"] == pytest.approx(step_s["forward"] * 5 / 19, abs=1e-6)
    assert modules["1"]["backward_s"] == pytest.approx(step_s["backward"] * 6 / 132, abs=1e-6)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_layer_pays_for_that_in_backward(look, reentrant):
    block = Block(lambda inner, x: checkpoint(inner, x, use_reentrant=reentrant))
    times = times_ms(look(nn.Sequential(Layer(), block)))
    assert times["Sequential.1.parts.0.0"] == (1, 2 + 1)
    assert times["Sequential.1.parts.0.2"] == (3, 4 + 3)
    assert times["Sequential.1"] == (14, 26 + 4)


def test_a_shared_layer_counts_for_each_caller_and_once_for_the_model(look):
    shared = Layer(1, 2)
    times = times_ms(look(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared))))
    assert times["Sequential"] == times["Sequential.0.0"] == (3, 6)
    assert times["Sequential.1"] == (2, 4)


def test_several_models_and_parts_that_a_method_calls(look):
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Layer(1, 2), Layer(3, 4)

        def training_step(self, x):
            early = x + 1
            kept = weakref.ref(early)
            x = self.encoder(x)
            del early
            left.append(kept())
            return self.head(x)

    left = []
    task, first, second = Task(), Layer(5, 5), Layer(6, 6)
    inside = look(lambda x: nn.Tanh()(second(first(task.training_step(x)))))
    assert left == [None] * STEPS
    assert times_ms(inside) == {
        "Task": (4, 6), "Task.encoder": (1, 2), "Task.head": (3, 4),
        "Layer": (5, 5), "Layer 2": (6, 6), "Tanh": (0, 0),
    }  # fmt: skip


def test_compiled_and_scripted_modules_are_leaves(look):
    inner = [nn.Sequential(nn.Linear(4, 4)) for _ in range(3)]
    inner[2].compile(backend="eager")
    model = nn.Sequential(
        torch.jit.script(inner[0]), torch.compile(inner[1], backend="eager"), inner[2]
    )
    model(torch.ones(2, 4))
    rows = [totals.latest for totals in look(model).modules.values()]
    assert [(row.name, row.compiled) for row in rows] == [("", False), *((n, True) for n in "012")]


def test_nothing_shows_on_the_model_and_nothing_is_kept_alive(look):
    model, results = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []
    bare = pickle.dumps([sorted(vars(module)) for module in model.modules()])

    def step(x):
        assert not any(result() for result in results)
        y = model(x)
        results.append(weakref.ref(y))
        assert b"steptop" not in pickle.dumps(copy.deepcopy(model))
        assert pickle.dumps([sorted(vars(module)) for module in model.modules()]) == bare
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        return y

    gc.disable()
    try:
        assert look(step).looks >= STEPS - 2
    finally:
        gc.enable()


def test_an_error_in_a_layer_passes_through_as_it_was(look):
    model, tracebacks = nn.Sequential(Layer(1, 2)), set()

    def step(x):
        with pytest.raises(RuntimeError, match="shapes") as raised:
            model(x.T)
        tracebacks.add(tuple(entry.path for entry in raised.traceback))
        return model(x)

    assert times_ms(look(step))["Sequential.0"] == (1, 2)
    assert len(tracebacks) == 1  # the first step has no look


def test_a_model_with_too_many_calls_loses_its_deepest_levels(look, monkeypatch):
    monkeypatch.setattr(stopwatch.HostStopwatch, "most_laps", 40)
    cell = nn.Sequential(Layer(1, 1))
    inside = look(nn.Sequential(nn.Sequential(*[cell] * 12), Layer(5, 5)))
    assert times_ms(inside)["Sequential"] == (17, 17) and "Sequential.0.0.0" not in inside.modules


@pytest.mark.parametrize("kind", [Cuda, Mps])
def test_times_are_the_devices(look, monkeypatch, kind):
    device = kind(monkeypatch)
    monkeypatch.setattr(timer, "perf_counter_ns", stopwatch.perf_counter_ns)
    layers = [Layer(*ms, lambda ms: device.launch(ms / 1000)) for ms in ((10, 80), (80, 10))]
    model = nn.Sequential(*layers)
    model._parameters["placed"] = device.tensor(torch.ones(1))
    inside = look(lambda x: (device.drain(), model(x))[1])
    first, second = (inside.modules[f"Sequential.{n}"] for n in "01")
    assert second.forward_us > 2 * first.forward_us and first.backward_us > 2 * second.backward_us
    assert device.forbidden == [] and inside.synchronized == (kind is Mps)


def wastes(inside):
    return {
        key: totals.latest.waste for key, totals in inside.modules.items() if totals.latest.waste
    }


def test_gradients_are_unused_only_if_nothing_updates_the_weights(look):
    model = nn.Sequential(Layer(), Layer(), Layer(), Layer().requires_grad_(False))

    def step(x):
        with torch.no_grad():
            for weight in model[2].parameters():
                weight -= 0.01
        return model(x)

    assert wastes(look(step, torch.optim.SGD(model[0].parameters()))) == {"Sequential.1": UNUSED}
    copies = [nn.Parameter(weight.detach().clone()) for weight in model.parameters()]
    assert wastes(look(model, torch.optim.SGD(copies))) == wastes(look(model)) == {}


def test_only_a_large_dense_untied_table_is_wasteful(look):
    model = nn.ModuleList(
        [*(nn.Embedding(n, 4) for n in (999, 9, 999)), nn.Embedding(999, 4, sparse=True)]
    )

    def step(x):
        return sum(table(x.long()) for table in model) @ model[2].weight.T

    assert wastes(look(step, torch.optim.SGD(model.parameters()))) == {"Embedding": DENSE}


@pytest.mark.parametrize("most_laps", [20_000, 100])
def test_the_backward_of_many_slices_is_timed(look, monkeypatch, most_laps):
    class Rows(nn.Module):
        def forward(self, x):
            table = x.repeat(20, 1)
            rows = [table[n] for n in range(40)]
            for row in rows:
                row.grad_fn.register_hook(lambda *_: tick(2))
            harmless = [*table.unbind(), x[0], x[1]]
            return sum(Ticking.apply(row, tick, 0, 1) for row in rows) + sum(harmless)

    monkeypatch.setattr(stopwatch.HostStopwatch, "most_laps", most_laps)
    inside = look(nn.Sequential(Layer(), Rows()))
    assert list(inside.slices.values()) == [Slices("Sequential.1", 40, inside.looks * 80_000)]
    assert times_ms(inside)["Sequential.1"] == (0, 120)


def test_a_recurrent_layer_slices_only_a_packed_sequence(look):
    lstm = nn.LSTM(4, 4)

    def packed(x):
        return lstm(nn.utils.rnn.pack_sequence([x.repeat(20, 1), x]))[0].data

    assert look(packed).slices["LSTM"].count == 40
    assert look(lambda x: lstm(x.repeat(20, 1))[0]).slices == {}


def test_the_type_that_a_module_computes_in(look):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    model = nn.Sequential(Scaled(), nn.Linear(4, 4).double())
    inside = look(lambda x: model[1](model[0](x).double()))
    slow = {key: totals.latest.slow_dtype for key, totals in inside.modules.items()}
    assert slow == {"Scaled": None, "Linear": "float64"}


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda weights: torch.optim.Adam(weights), None),
        (lambda weights: torch.optim.Adam(weights, foreach=False), "setting"),
        (lambda weights: torch.optim.Adam(weights[:3], foreach=False), None),
        (lambda weights: torch.optim.SGD([{"params": w} for w in weights], foreach=True), "groups"),
        (lambda weights: torch.optim.Optimizer(weights, {}), "class"),
    ],
)
def test_why_an_optimizer_cannot_batch(make, why):
    found = settings._unbatched(make([nn.Parameter(torch.ones(2)) for _ in range(40)]))
    assert (found and found.why) == why


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(150):
            x = x + 1
        return x


def test_runs_of_a_line_are_counted_unless_a_debugger_traces(look, monkeypatch):
    model, tracing = nn.Sequential(Layer(), Looping()), sys.gettrace()
    monkeypatch.setattr(line_runs, "TRIES", line_runs.TRIES)  # to be put back
    options = {"kinds": ["line runs"], "before": lambda: looks.count_runs_of(Looping.forward)}
    try:
        sys.settrace(None)
        runs = look(model, **options).runs
        assert sys.gettrace() is None
        assert {look.state.sites[site].text: n for site, n in runs.items()}["x = x + 1"] == 150
        sys.settrace(debugger := lambda *_: None)
        assert look(model, **options).runs == {} and sys.gettrace() is debugger
    finally:
        sys.settrace(tracing)


def test_looks_that_wait_for_the_device_become_ever_rarer():
    turns, taken_s = module_look.ModuleLook(), []
    for now_s in range(1, 200):
        if turns._may_wait(now_s * 10**9):
            turns._steps += 1
            taken_s.append(now_s)
    assert taken_s == [1, 2, 3, 7, 19, 55, 115, 175]

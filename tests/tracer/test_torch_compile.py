"""torch.compile is timed, and compiles exactly what it would have unwatched."""

import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import steptop
from support.jobs import cost
from support.matrix_job import Own
from support.watching import shape, watching


def model_and_optimizer():
    torch.manual_seed(0)
    model = Own()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def module(backend="eager"):
    model, optimizer = model_and_optimizer()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for x in DataLoader(torch.ones(8, 4), 2):
        compiled(x).sum().backward()
        optimizer.step()
    return model


def whole_step(backend="eager"):
    model, optimizer = model_and_optimizer()

    @torch.compile(backend=backend)
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for x in DataLoader(torch.ones(8, 4), 2):
        step(x)
    return model


def with_closure(backend="eager"):
    model, optimizer = model_and_optimizer()

    def closure():
        (loss := model(torch.ones(2, 4)).sum()).backward()
        return loss

    step = torch.compile(lambda: optimizer.step(closure), backend=backend)
    for _ in range(3):
        step()
    return model


def marked_function(backend="eager"):
    model, _ = model_and_optimizer()

    @torch.compile(backend=backend, fullgraph=True)
    def predict(x):
        with steptop.phase("predict"):
            y = model(x)
        steptop.log(mean=y.mean())
        return y

    with torch.no_grad():
        for x in DataLoader(torch.ones(8, 4), 2):
            predict(x)
    return model


def outcome(train):
    torch._dynamo.reset()
    counters.clear()
    weights = [parameter.tolist() for parameter in train().parameters()]
    return weights, dict(counters["stats"]), sum(counters["graph_break"].values())


@pytest.mark.parametrize("train", [module, whole_step, with_closure, marked_function])
def test_the_same_graphs_and_results(tmp_path, train):
    if train is marked_function and torch.__version__ < "2.5":
        pytest.skip("this Dynamo traces no context manager that takes arguments")
    unwatched = outcome(train)
    with watching(tmp_path):
        watched = outcome(train)
    assert watched[:2] == unwatched[:2]
    # From Python 3.12, any hook makes Dynamo skip the wrapper of a step, and one break in it.
    assert unwatched[2] - watched[2] in ((0, 1) if sys.version_info >= (3, 12) else (0,))
    assert unwatched[1]["unique_graphs"] >= 1


@pytest.mark.parametrize(
    ("train", "backend", "phase"),
    [(module, "inductor", "forward"), (whole_step, "aot_eager", "compiled")],
)
def test_the_default_backend(tmp_path, train, backend, phase):
    torch._dynamo.reset()
    with watching(tmp_path) as job:
        train(backend)
    loop = job.loop("train")
    assert shape(job) in ([("train", 4, 4)], [("train", 4, None)] * (phase == "compiled"))
    assert cost(loop, "compile") > cost(loop, phase) > 0
    assert not job.warnings


def test_a_function_compiled_before_the_watch_is_not_compiled_again(tmp_path):
    model, _ = model_and_optimizer()
    model.eval()  # without dropout
    predict = torch.compile(lambda x: model(x), backend="eager")
    loader = DataLoader(torch.ones(12, 4), 2)
    expected = predict(torch.ones(2, 4))
    graphs = dict(counters["stats"])
    with watching(tmp_path) as job:
        results = [predict(x) for x in loader]
    assert all(torch.equal(result, expected) for result in results)
    assert dict(counters["stats"]) == graphs
    (loop,) = job.rank["loops"]
    assert loop["steps"] == 6
    assert cost(loop, "other") > 0 == cost(loop, "compile")

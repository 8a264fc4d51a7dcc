"""Loops that are not the textbook's, run for real. Each is a row of docs/support.md."""

import itertools
import queue
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

import steptop
from support.jobs import cost
from support.watching import shape, watching


class Slow(nn.Linear):
    def __init__(self, seconds=0.0):
        super().__init__(4, 4)
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


class Graphs:
    def __init__(self, nodes):
        self.x = torch.cat(nodes)

    def __len__(self):
        raise AssertionError("only the script may ask")


@pytest.fixture
def model():
    return Slow()


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.001)


@pytest.fixture
def learn(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


def batches(count, size=2, **options):
    return DataLoader(torch.randn(count * size, 4), batch_size=size, **options)


def test_textbook_loop_with_evaluation_and_a_short_last_batch(tmp_path, model, learn):
    train, test = DataLoader(TensorDataset(torch.randn(11, 4)), batch_size=4), batches(2)
    with watching(tmp_path) as job:
        for _ in range(3):
            for (x,) in train:
                learn(x)
            with torch.no_grad():
                for x in test:
                    model(x)
    assert shape(job) == [("train", 9, 9), ("eval", 6, 0)]
    assert job.loop("train")["samples"] == 33
    assert [one["steps"] for one in job.loop("train")["passes"]] == [3, 3, 3]


def test_break_and_hand_driven_iterators(tmp_path, learn):
    first, second = batches(10), batches(4)
    with watching(tmp_path) as job:
        for _ in range(2):
            for step, x in enumerate(first, 1):
                learn(x)
                if step == 3:
                    break
        iterator = iter(second)
        for _ in range(10):
            try:
                x = next(iterator)
            except StopIteration:
                iterator = iter(second)
                x = next(iterator)
            learn(x)
    assert shape(job) == [("train", 6, 6), ("train", 10, 10)]
    assert [one["steps"] for one in job.rank["loops"][1]["passes"]] == [4, 4, 2]


def test_gradient_accumulation(tmp_path, model, optimizer):
    with watching(tmp_path) as job:
        for step, x in enumerate(batches(12), 1):
            model(x).sum().backward()
            if step % 4 == 0:
                optimizer.step()
    assert shape(job) == [("train", 12, 3)]


def test_validation_inside_an_epoch_is_exclusive(tmp_path, learn):
    judge, test, learning_s = Slow(0.05), batches(2), 0.0
    with watching(tmp_path) as job:
        for step, x in enumerate(batches(6), 1):
            began = time.perf_counter()
            learn(x)
            learning_s += time.perf_counter() - began
            if step % 3 == 0:
                with torch.no_grad():
                    for x in test:
                        judge(x)
    assert shape(job) == [("train", 6, 6), ("eval", 4, 0)]
    assert cost(job.loop("eval"), "forward") >= 0.2
    assert cost(job.loop("train"), "forward") <= learning_s


def test_a_look_at_one_batch_is_not_part_of_training(tmp_path, learn):
    loader = batches(5)
    with watching(tmp_path) as job:
        kept = iter(loader)
        next(kept)
        for x in loader:
            learn(x)
    assert shape(job) == [("load", 1, 0), ("train", 5, 5)]


def test_a_dataset_made_anew_for_each_epoch_is_one_loop(tmp_path, learn):
    with watching(tmp_path) as job:
        for _ in range(12):
            for x in batches(2):
                learn(x)
    assert shape(job) == [("train", 24, 24)]


def test_several_models_and_optimizers(tmp_path):
    maker, critic = Slow(), Slow()
    maker_optimizer, critic_optimizer = (torch.optim.Adam(m.parameters()) for m in (maker, critic))
    with watching(tmp_path) as job:
        for real in batches(6):
            critic(real).sum().backward()
            fake = maker(torch.randn(2, 4))
            critic(fake.detach()).sum().backward()
            critic_optimizer.step()
            critic(fake).sum().backward()
            maker_optimizer.step()
    assert shape(job) == [("train", 6, 12)]


@pytest.mark.parametrize("longer", ["first", "second"])
def test_two_loaders_at_once(tmp_path, learn, longer):
    first, second = batches(5 + (longer == "first")), batches(5 + (longer == "second"), size=3)
    with watching(tmp_path) as job:
        for _ in range(2):
            for a, b in zip(first, second, strict=False):
                learn(torch.cat([a, b]))
    assert shape(job) == [("train", 10, 10)]
    assert job.loop("train")["samples"] == 50


def test_a_second_loader_read_in_the_middle_of_a_step(tmp_path, model, optimizer):
    def for_ever(loader):
        while True:
            yield from loader

    extra = for_ever(batches(3))
    with watching(tmp_path) as job:
        for x in batches(8):
            loss = model(x).sum()
            (loss + model(next(extra)).sum()).backward()
            optimizer.step()
    assert shape(job) == [("train", 8, 8)]


def test_endless_sampler_and_endless_dataset(tmp_path, learn):
    class Endless(Sampler):
        def __iter__(self):
            return itertools.cycle(range(4))

        def __len__(self):
            raise AssertionError("only the script may ask")

    class Stream(IterableDataset):
        def __iter__(self):
            return itertools.repeat(torch.ones(4))

    with watching(tmp_path) as job:
        for loader in (batches(2, sampler=Endless()), DataLoader(Stream(), 2)):
            for x in itertools.islice(loader, 7):
                learn(x)
    assert shape(job) == [("train", 7, 7)] * 2


def test_no_dataloader(tmp_path, model, optimizer):
    with watching(tmp_path) as job:
        model(torch.ones(1, 4))
        for step in range(1, 21):
            for _ in range(2):
                model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            if step % 10 == 0:
                with torch.no_grad():
                    for _ in range(5):
                        model(torch.randn(2, 4))
    assert shape(job) == [("train", 40, 20), ("eval", 10, 0)]
    assert job.loop("train")["samples"] is None


def test_each_loop_without_a_dataloader_has_its_own_line(tmp_path, model):
    with watching(tmp_path) as job:
        with torch.no_grad():
            for _ in range(5):
                model(torch.ones(4))  # judges
        for _ in range(5):
            model(torch.ones(4)).sum().backward()  # learns
    assert [loop["where"] for loop in job.rank["loops"]] == [job.line("judges"), job.line("learns")]


def test_batches_kept_in_a_list_for_several_epochs(tmp_path, learn):
    with watching(tmp_path) as job:
        for x in 3 * list(batches(4)):
            learn(x)
    assert shape(job) == [("train", 12, 12)]
    assert job.loop("train")["samples"] == 24


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_are_objects(tmp_path, learn, workers):
    loader = DataLoader([torch.ones(3, 4)] * 9, 4, num_workers=workers, collate_fn=Graphs)
    with watching(tmp_path) as job:
        for _ in range(2):
            for batch in loader:
                learn(batch.x)
    assert job.loop("train")["samples"] == 18


def test_a_gan_without_a_dataloader(tmp_path):
    maker, critic = Slow(), Slow()
    maker_optimizer, critic_optimizer = (torch.optim.Adam(m.parameters()) for m in (maker, critic))
    with watching(tmp_path) as job:
        for _ in range(6):
            real = torch.randn(2, 4, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            (critic(real).sum() + slope.norm()).backward()
            critic(maker(torch.randn(2, 4)).detach()).sum().backward()
            critic_optimizer.step()
            critic(maker(torch.randn(2, 4))).sum().backward()
            maker_optimizer.step()
    assert shape(job) == [("train", 6, 12)]


def test_acting_and_learning(tmp_path, model, learn):
    with watching(tmp_path) as job:
        for action in range(1, 41):
            with torch.no_grad():
                model(torch.ones(1, 4))
            if action % 4 == 0:
                learn(torch.ones(8, 4))
    assert shape(job) == [("eval", 40, 0), ("train", 10, 10)]


def test_training_and_evaluation_on_one_loader(tmp_path, model, learn):
    loader = batches(3)
    with watching(tmp_path) as job:
        for training in (True, False) * 2:
            for x in loader:
                with torch.set_grad_enabled(training):
                    learn(x) if training else model(x)
    assert shape(job) == [("train", 6, 6), ("eval", 6, 0)]


@pytest.mark.parametrize(("made", "used"), [(2, 8), (8, 2)])
def test_a_stream_that_is_batched_anew_after_its_loader(tmp_path, learn, made, used):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(32, 4).split(made))

    with watching(tmp_path) as job:
        samples = (sample for batch in DataLoader(Stream(), None) for sample in batch)
        while batch := list(itertools.islice(samples, used)):
            learn(torch.stack(batch))
    assert shape(job) == [("train", 32 // used, 32 // used)]
    assert (job.loop("train")["samples"], job.loop("train")["steps_inferred"]) == (32, True)


def test_a_stream_that_is_shuffled_through_a_buffer_after_its_loader(tmp_path, learn):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(80, 4).split(4))

    def buffered(loader):
        held = []
        for batch in loader:
            held.append(batch)
            if len(held) > 5:
                yield held.pop(2)
        yield from held

    with watching(tmp_path) as job:
        for x in buffered(DataLoader(Stream(), None)):
            learn(x)
    assert shape(job) == [("train", 20, 20)] and job.loop("train")["samples"] == 80


@pytest.mark.parametrize(("shape_of_one", "ahead"), [((4,), 0), ((4,), 7), ((3, 4), 0)])
def test_a_stream_of_single_samples_that_is_batched_after_its_loader(
    tmp_path, learn, shape_of_one, ahead
):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.ones(shape_of_one), 1) for _ in range(40))

    with watching(tmp_path) as job:
        for _ in range(2):
            items = (x for x, _ in DataLoader(Stream(), None))
            held = list(itertools.islice(items, ahead))
            while held := held + list(itertools.islice(items, 5)):
                batch, held = torch.stack(held[:5]), held[5:]
                learn(batch.reshape(5, -1)[:, :4])
    assert shape(job) == [("train", 16, 16)] and job.loop("train")["samples"] == 80


@pytest.mark.parametrize(("collate", "samples"), [(torch.cat, 10), (Graphs, 12)])
def test_samples_are_marked_where_a_streams_batches_hide_their_size(
    tmp_path, learn, collate, samples
):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(10, 1, 4))

    with watching(tmp_path) as job:
        for batch in DataLoader(Stream(), 4, collate_fn=collate):
            learn(getattr(batch, "x", batch))
    loop = job.loop("train")
    assert (loop["samples"], loop["samples_inferred"]) == (samples, samples != 10)


def test_training_and_evaluation_from_one_endless_iterator(tmp_path, model, learn):
    def endless(loader):
        while True:
            yield from loader

    with watching(tmp_path) as job:
        feed = endless(batches(20))
        for step in range(1, 101):
            learn(next(feed))
            with torch.no_grad():
                for _ in range(10 * (step % 20 == 0)):
                    model(next(feed))
    assert shape(job) == [("train", 100, 100), ("eval", 50, 0)]


def test_closures_without_a_loader(tmp_path, model):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=5)

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(4)).square().sum()).backward()
        return loss

    with watching(tmp_path) as job:
        for _ in range(4):
            optimizer.step(closure)
    assert shape(job) == [("train", 4, 4)]


def test_one_batch_trained_on_again_and_again(tmp_path, learn):
    with watching(tmp_path) as job:
        x = next(iter(batches(3)))
        for _ in range(10):
            learn(x)
    assert sum(steps for _, steps, _ in shape(job)) == 10


def test_a_recurrent_cell_without_a_dataloader(tmp_path, model, optimizer):
    with watching(tmp_path) as job:
        for _ in range(5):
            state = torch.ones(1, 4)
            for _ in range(30):
                state = model(state).tanh()
            state.sum().backward()
            optimizer.step()
    assert shape(job) == [("train", 5, 5)]


def test_inference_that_forgot_no_grad(tmp_path, model):
    with watching(tmp_path) as job:
        for _ in range(12):
            model(torch.ones(1, 4))
    assert shape(job) == [("eval", 12, 0)]


def test_no_optimizer_and_no_module(tmp_path):
    weight = torch.randn(4, requires_grad=True)
    with watching(tmp_path) as job:
        for _ in range(9):
            (weight**2).sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
    assert shape(job) == [("train", 9, 0)]


def test_forward_called_directly(tmp_path, optimizer):
    model = Slow(0.06)
    with watching(tmp_path) as job:
        for x in batches(8):
            model.forward(x).sum().backward()
            optimizer.step()
    assert shape(job) == [("train", 8, 8)]
    assert cost(job.loop("train"), "forward") > 2 / 3 * 8 * 0.06  # it is found by sampling


def test_closures(tmp_path):
    model = Slow(0.01)
    optimizer, calls = torch.optim.LBFGS(model.parameters(), max_iter=3), []
    with watching(tmp_path) as job:
        for x in batches(4):

            def closure(x=x):
                calls.append(optimizer.zero_grad())
                loss = model(x).square().sum()
                loss.backward()
                return loss

            optimizer.step(closure)
    assert shape(job) == [("train", 4, 4)]
    assert cost(job.loop("train"), "forward") >= 0.01 * len(calls)


def test_an_optimizer_that_calls_its_parent_steps_once(tmp_path, model):
    class Wrapped(torch.optim.SGD):
        def step(self):
            return super().step()

    torch.optim.SGD(model.parameters(), 0.1)
    optimizer = Wrapped(model.parameters(), 0.1)
    with watching(tmp_path) as job:
        for x in batches(3):
            model(x).sum().backward()
            optimizer.step()
    assert shape(job) == [("train", 3, 3)]


def test_a_step_that_raises_does_not_swallow_the_next(tmp_path):
    class Failing(torch.optim.SGD):
        def step(self):
            raise OverflowError

    model = Slow(0.05)
    optimizer = Failing(model.parameters(), 0.1)
    with watching(tmp_path) as job:
        for x in batches(4):
            model(x).sum().backward()
            with pytest.raises(OverflowError):
                optimizer.step()
    assert shape(job) == [("train", 4, 4)]
    assert cost(job.loop("train"), "forward") >= 0.2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_stays_in_backward(tmp_path, reentrant):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Slow(0.03)

        def forward(self, x):
            return checkpoint(self.inner, x.requires_grad_(), use_reentrant=reentrant)

    model = Outer()
    with watching(tmp_path) as job:
        for x in batches(4):
            model(x).square().sum().backward()
    assert shape(job) == [("train", 4, 0)]
    assert cost(job.loop("train"), "backward") >= 0.12


def test_autograd_grad(tmp_path, model):
    with watching(tmp_path) as job:
        for x in batches(4):
            torch.autograd.grad(model(x).sum(), list(model.parameters()))
    assert shape(job) == [("train", 4, 0)]


def test_transforms_that_are_modules(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms.v2")
    own, flip = Slow(), transforms.RandomHorizontalFlip()

    class Images(TensorDataset):
        def __getitem__(self, index):
            return own(super().__getitem__(index)[0]).detach()

    with watching(tmp_path) as job:
        for x in DataLoader(Images(torch.randn(8, 1, 4, 4)), 2):
            flip(x)
    assert shape(job) == [("load", 4, 0)]


def test_a_prefetching_thread(tmp_path, model, learn):
    def prefetched(loader):
        ready = queue.Queue(2)

        def fill():
            for x in loader:
                time.sleep(0.06)
                ready.put(x)
            ready.put(None)

        threading.Thread(target=fill).start()
        while (x := ready.get()) is not None:
            yield x

    train, test = batches(6), batches(3)
    with watching(tmp_path) as job:
        for _ in range(2):
            for x in prefetched(train):
                learn(x)
            with torch.no_grad():
                for x in prefetched(test):
                    model(x)
    assert shape(job) == [("train", 12, 12), ("eval", 6, 0)]
    assert cost(job.loop("train"), "data") > 0.25


def test_training_in_another_thread(tmp_path, learn):
    def train():
        for x in batches(6):
            learn(x)

    with watching(tmp_path) as job:
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert shape(job) == [("train", 6, 6)]


def test_generation_with_many_forward_calls(tmp_path, model):
    with watching(tmp_path) as job, torch.no_grad():
        for x in batches(3):
            for _ in range(3000):
                x = model(x).tanh()
    assert shape(job) == [("eval", 3, 0)]


def test_autocast_with_a_scaler_counts_only_the_steps_taken(tmp_path, model, optimizer):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch cannot scale gradients on the CPU")
    scaler = torch.amp.GradScaler("cpu")
    with watching(tmp_path) as job:
        for step, x in enumerate(batches(5)):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = model(x).float().sum()
            scaler.scale(loss * (float("inf") if step == 2 else 1e-3)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert shape(job) == [("train", 5, 4)]


def test_steps_phases_and_values_given_by_the_script(tmp_path, learn):
    @steptop.phase("play")
    def play():
        time.sleep(0.02)

    with watching(tmp_path) as job:
        for step in range(5):
            play()
            with steptop.phase("update"):
                for _ in range(3):
                    learn(torch.ones(2, 4))
            steptop.log(reward=step, loss=torch.tensor(0.5), wrong=torch.ones(2))
            steptop.step(samples=6)
    assert shape(job) == [("train", 5, 15)]
    assert job.loop("train")["samples"] == 30
    assert cost(job.loop("train"), "play") >= 0.1
    assert "wrong" in str(job.report) and "reward" in str(job.rank)


def test_an_explicit_step_may_take_several_batches(tmp_path, model, optimizer):
    with watching(tmp_path) as job:
        for step, x in enumerate(batches(12), 1):
            model(x).sum().backward()
            if step % 3 == 0:
                optimizer.step()
                steptop.step()
        with torch.no_grad():
            for x in batches(5):
                model(x)
    assert shape(job) == [("train", 4, 4), ("eval", 5, 0)]
    assert job.loop("train")["samples"] == 24

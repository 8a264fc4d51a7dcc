"""The look inside the data, with real loaders: the names of parts, and what a batch holds."""

import contextlib
import gzip
import sys
import threading
import time

import numpy
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Sampler

from steptop.protocol.entries import Loader
from steptop.protocol.messages import PassNote
from steptop.system.thread_activity import ThreadActivity
from steptop.tracer import data_parts, stacks
from steptop.tracer.probes import batches, contents, iterators
from steptop.tracer.sites import Sites
from support.waiting import until
from support.watching import watching

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's state")


class Made:
    """A dataset whose samples a function makes."""

    def __init__(self, make, size=2):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def parts_seen(loader):
    """The parts, with the user's code, at every call of a C function in one pass."""
    known, seen = {0: None}, set()
    sites = Sites(lambda site: known.update({site.id: site.text}))

    def profile(frame, event, arg):
        if event == "c_call":
            part = data_parts.part_of(stacks.read(threading.get_ident())[2:], sites)
            seen.add(part and (part.kind, part.name, known[part.site]))

    sys.setprofile(profile)
    try:
        list(loader)
    finally:
        sys.setprofile(None)
    return seen - {None}


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_an_image_folder_is_split_into_reading_decoding_and_each_transform(tmp_path, version):
    transforms = pytest.importorskip(f"torchvision.{version}")
    from PIL import Image
    from torchvision.datasets import ImageFolder

    (tmp_path / "cats").mkdir()
    Image.new("RGB", (16, 16)).save(tmp_path / "cats" / "one.jpg")
    jitter = transforms.RandomApply([transforms.ColorJitter(hue=0.1)], p=1)
    transform = transforms.Compose([transforms.CenterCrop(8), jitter, transforms.PILToTensor()])
    seen = {part[:2] for part in parts_seen(DataLoader(ImageFolder(tmp_path, transform)))}
    named = {("transform", name) for name in ("CenterCrop", "ColorJitter", "PILToTensor")}
    assert seen >= {("reading", ""), ("decoding", "PIL"), ("collation", "default_collate"), *named}


def test_the_users_lines_sampler_transform_and_collator(tmp_path):
    (tmp_path / "scan").write_bytes(gzip.compress(bytes(100)))

    class Backwards(Sampler):
        def __iter__(self):
            yield from sorted([0, 1], reverse=True)

    class Double:
        def __call__(self, x):
            return abs(2 * x)

    def make(index):
        with gzip.open(tmp_path / "scan") as scan:
            scan.seek(50)
        value = max(index, 1)
        return Double()(value)

    def stack(samples):
        return torch.tensor(samples)

    assert parts_seen(DataLoader(Made(make), 2, sampler=Backwards(), collate_fn=stack)) >= {
        ("sampler", "Backwards", "yield from sorted([0, 1], reverse=True)"),
        ("decoding", "gzip", "scan.seek(50)"),
        ("line", "make", "value = max(index, 1)"),
        ("transform", "Double", "return abs(2 * x)"),
        ("collation", "stack", "return torch.tensor(samples)"),
    }


def test_a_wrapped_collator_is_named_and_not_its_wrapper():
    class PaddingCollator:
        def __call__(self, samples):
            return torch.tensor(samples)

    class WrappingCollator:
        def __call__(self, samples):
            return PaddingCollator()(samples)

    seen = parts_seen(DataLoader(Made(abs), 2, collate_fn=WrappingCollator()))
    assert ("collation", "PaddingCollator", "return torch.tensor(samples)") in seen


@linux
def test_computing_is_told_from_waiting_and_from_another_threads_turn():
    @contextlib.contextmanager
    def running(work):
        stop = threading.Event()
        thread = threading.Thread(target=work, args=[stop])
        thread.start()
        with contextlib.closing(ThreadActivity(thread.native_id)) as activity:
            try:
                yield activity
            finally:
                stop.set()
                thread.join()

    def spin(stop):
        while not stop.is_set():
            pass

    with running(threading.Event.wait) as waiting:
        until(lambda: waiting.now().blocked == 1)
        with running(spin) as spinning:
            until(lambda: spinning.now().computing == 1)
            until(lambda: waiting.now().contending > 0.9)


LENGTHS = [3, 12, 5, 8]
ROWS = [torch.arange(1, length + 1) + 20 * n for n, length in enumerate(LENGTHS)]
IDS = pad_sequence(ROWS, batch_first=True)


@pytest.mark.parametrize(
    "batch",
    [
        *(
            {"input_ids": IDS, "attention_mask": (IDS > 0).to(dtype)}
            for dtype in (torch.long, torch.bool, torch.float, torch.bfloat16)
        ),
        {"attention_mask": torch.cat([IDS > 0, IDS > 0], 1)[:, :12]},
        (IDS, torch.zeros(4)),
        (IDS.flip(1),),
        (pad_sequence(ROWS, padding_value=999),),
    ],
)
def test_tokens_are_counted_by_a_mask_or_by_the_id_that_pads(batch):
    seen = contents.describe(batch, 1, 4)
    assert (seen.tokens, seen.positions, seen.needed, seen.certain) == (28, 48, 48, 1)


@pytest.mark.parametrize(
    "batch",
    [
        torch.eye(12).long()[:4],
        torch.arange(48).view(4, 12),
        (torch.ones(4, 3, 8, 8), torch.zeros(4, 8, 8).long()),
        {"attention_mask": torch.ones(4, 12, device="meta")},
        {"attention_mask": torch.eye(4).to_sparse()},
        {"attention_mask": (IDS == 0) * -1e9},
    ],
)
def test_labels_and_what_cannot_be_read_are_no_tokens(batch):
    assert not contents.describe(batch, 1, 4).certain


def test_reading_runs_no_operator_and_none_of_the_scripts_methods():
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    batch = {"x": {"attention_mask": torch.ones(2, 4).as_subclass(Touchy)}}
    with torch.profiler.profile() as profile:
        seen = contents.describe(batch, 1, 2)
        assert batches.first_shape(batch) == (2, 4) and contents.digest(batch)
    assert not [event for event in profile.events() if event.name.startswith("aten::")]
    (only,) = seen.tensors
    assert (only.name, only.shape, only.dtype) == ("x.attention_mask", [2, 4], "float32")


def test_digests_tell_samples_apart_by_value():
    def samples(n):
        return [torch.full([9], n), numpy.full((3, 3), n).T, f"text {n}", (n, 0.5), bytes([n])]

    first, again, other = ([*map(contents.digest, samples(n))] for n in (1, 1, 2))
    assert first == again and not set(first) & set(other)


@pytest.mark.parametrize(
    ("steps_ms", "timed"),
    [
        ([5] * 4, [0, 1, 2, 3]),
        ([5, 0.1, 5, 0.1, 5], [0, 2, 4]),  # two batches to a step
        ([5, *[0.2] * 30, 3, 0.2], [0]),  # a pause among quick steps
        ([5, *[0.2] * 30, 5, 5, 5], [0, 32, 33]),  # the steps become long
    ],
)
def test_a_batch_without_workers_is_timed_only_where_steps_are_long(steps_ms, timed):
    iterator = iter(DataLoader(range(100)))
    note = PassNote(1, 0, 1, 0, "range", Loader(0, 1))
    reading = iterators.IteratorState(note, iterator, None, 0, iterators.LoopData(1))
    now_ns, found = 0, []
    for number, step_ms in enumerate(steps_ms):
        now_ns += (step_ns := int(step_ms * 1e6))
        if step_ns > reading.worth_timing_ns and (
            fetcher := reading.attach_timer(iterator, now_ns)
        ):
            reading.detach_timer(fetcher, made=True)
            found.append(number)
        reading.taken.add(iterator, next(iterator))
    assert found == timed


def test_the_batch_in_hand_allows_for_a_loader_that_reads_ahead(tmp_path):
    model, held = torch.nn.Linear(4, 1), []
    rows = [torch.ones(9 if index == 3 else 2, 4) for index in range(5)]
    with watching(tmp_path):
        iterator = iter(DataLoader(rows))
        ahead = next(iterator)
        while ahead is not None:
            x, ahead = ahead, next(iterator, None)
            model(x)
            held.append((*batches.in_hand(), batches.usual_shape()))
    assert [indices for _, indices, _ in held] == [[0], [1], [2], [3], [4]]
    assert held[3] == ((1, 9, 4), [3], (1, 2, 4))


class Stream(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for n in range(worker.id, 128, 2) if self.split else range(128):
            yield torch.full([4], float(n))


def slowly(index):
    time.sleep(0.03)
    return torch.ones(4)


@pytest.mark.filterwarnings("ignore")
def test_workers_send_their_parts_and_digests_even_if_started_before_the_pass(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    model, fork = torch.nn.Linear(4, 1), {"multiprocessing_context": "fork"}
    with watching(tmp_path) as job:
        loader = stateful.StatefulDataLoader(Made(slowly, 40), 4, num_workers=1, **fork)
        loader.state_dict()
        for x in loader:
            model(x).sum().backward()
        del loader
        for x in DataLoader(Stream(split=True), 16, num_workers=2, **fork):
            model(x).sum().backward()
        for x in DataLoader(Stream(split=False), 16, num_workers=2, **fork):  # repeats
            model(x).sum().backward()
    loop = job.loops("train")[0]
    top = loop["data_parts"][0]
    assert [worker["batches"] for worker in loop["workers"]] == [10]
    assert top["text"] == "time.sleep(0.03)" and top["per_sample_s"] > 0.015
    assert loop["batch"] == [{"name": "", "shape": [4, 4], "dtype": "float32", "device": "cpu"}]
    repeats = [f["where"] for f in job.report["findings"] if f["rule"] == "repeated-data"]
    assert repeats == [job.line("repeats")]

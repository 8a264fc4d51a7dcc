"""Things that real scripts do. Each prints the same, and ends, with and without steptop.

python habits_job.py HABIT...
"""

import ctypes
import gc
import io
import logging
import os
import pickle
import resource
import signal
import socket
import sqlite3
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, _utils

MODEL = nn.Linear(4, 1)


def train(seconds=0.0, work=lambda: time.sleep(0.01)):
    end = time.monotonic() + seconds
    while True:
        MODEL(torch.ones(4)).backward()
        work()
        if time.monotonic() >= end:
            return


def spin(seconds=0.002):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def threads():
    train(0.1)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    return threading.active_count()


def finalizers():
    before, database = gc.get_threshold(), sqlite3.connect(":memory:")
    database.execute("create table log(x)")

    class Log:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            database.execute("insert into log values (1)")

    collecting = set()
    gc.callbacks.append(lambda *_: collecting.add(threading.get_ident()))
    gc.set_threshold(1)
    for _ in range(100):
        train(work=lambda: (Log(), time.sleep(0.015)))
    kept = gc.get_threshold()
    gc.collect()
    gc.set_threshold(*before)
    gc.callbacks.pop()
    return database.execute("select count(*) from log").fetchone()[0], len(collecting), kept


def settings():
    """Pure Python makes the sampler shorten the switch interval."""
    before = sys.getswitchinterval()
    train(0.5, spin)
    sys.setswitchinterval(0.004)
    train(0.5, spin)
    seen = [(time.sleep(0.01), sys.getswitchinterval())[1] for _ in range(50)]
    sys.setswitchinterval(before)
    return max(seen), max(set(seen), key=seen.count)


def shared_iterator():
    class Files:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            time.sleep(0.002)
            return index

    batches = iter(DataLoader(Files(), batch_size=None))
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(next, batches) for _ in range(400)]
        train(0.1)
    return sum(future.result() for future in futures)


def lengths():
    class Counted:
        calls = 0

        def __len__(self):
            self.calls += 1
            return 8

        def __getitem__(self, index):
            return index

    data = Counted()
    for shuffle in (False, True):
        list(DataLoader(data, 2, shuffle=shuffle))
    return data.calls


def own_fetcher():
    class Data(list):
        def read(self, indices):
            time.sleep(0.01)
            return indices

    fetcher = _utils.fetch._MapDatasetFetcher
    before, fetcher.fetch = fetcher.fetch, lambda self, indices: self.dataset.read(indices)
    try:
        return [list(DataLoader(Data(range(4)), 2, num_workers=n)) for n in (0, 1)]
    finally:
        fetcher.fetch = before


def identities():
    import torch.distributed.checkpoint as distributed

    array = numpy.zeros((8, 4))
    list(DataLoader(array, 2))
    array.resize((16, 4))
    public = (torch.save, torch.autograd.grad, torch.autograd.backward, distributed.save)
    public += (DataLoader.__iter__, DataLoader.__len__, torch.compile)
    files = [getattr(function, "__code__", None) for function in public]
    return bool(pickle.dumps(public)), [code.co_filename for code in files], repr(gc.collect)


def built_ins():
    class App:
        quit, threshold = sys.exit, gc.get_threshold

    try:
        App().quit(3)
    except SystemExit as leaving:
        return (
            leaving.code,
            len(App().threshold()),
            pickle.loads(pickle.dumps(sys.exit)) is sys.exit,
        )


def stack_levels():
    def warn(level):
        warnings.warn(str(level), stacklevel=level + 1)
        logging.getLogger("habit").warning("", stacklevel=level + 1)

    class Warns(nn.Module):
        def forward(self, x):
            warn(4)
            return x

    class Data(list):
        def __getitem__(self, index):
            time.sleep(0.005)
            for level in range(1, 7):
                warnings.warn(str(level), stacklevel=level)
            return 0

    handler = logging.Handler()
    logged, handler.emit = [], lambda record: logged.append(record.lineno)
    logging.getLogger("habit").addHandler(handler)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        x = torch.ones(2, requires_grad=True)
        nn.Sequential(Warns())(Warns()(x))
        torch.autograd.grad(x.sum(), x, only_inputs=False)
        list(DataLoader(Data(range(3))))
    return [(os.path.basename(one.filename), one.lineno) for one in seen], logged


def tracebacks():
    class Fails(list):
        def __getitem__(self, index):
            raise KeyError

    texts = []
    for fail in (
        lambda: nn.Sequential(MODEL)(torch.ones(3)),
        lambda: torch.ones(1).backward(),
        lambda: list(DataLoader(Fails([1]))),
        lambda: torch.save(lambda: 0, io.BytesIO()),
    ):
        try:
            fail()
        except Exception as error:
            texts.append(
                [(one.name, one.lineno) for one in traceback.extract_tb(error.__traceback__)]
            )
    return texts if sys.version_info >= (3, 11) else len(texts)  # 3.10 keeps a frame that re-raises


def recursion():
    class Deep(nn.Module):
        depth = 0

        def forward(self, x):
            self.depth += 1
            return self(x)

    model = Deep()
    try:
        model(0)
    except RecursionError:
        return model.depth // 4 if sys.version_info < (3, 12) else model.depth >= 150


def signals():
    class Preempted(Exception):
        pass

    def restores(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise Preempted

    def forgets(number, frame):
        del number, frame
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        raise TimeoutError

    def work():  # apart, since from Python 3.12 the jump of a loop may lie outside its `try`
        while signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
            nn.ReLU()(torch.ones(1))  # a new module each time, so the agent has work to do

    caught = 0
    for number in range(200):
        signal.signal(signal.SIGALRM, (restores, forgets)[number % 2])
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005 + number * 1e-5)
            work()
        except (Preempted, TimeoutError):
            caught += 1
    return caught


def sleeps_in_c():
    """Stalls for long enough that steptop wants the worker's stack."""

    class Data(list):
        def __getitem__(self, index):
            return ctypes.CDLL(None).sleep(12 * (index == 8))  # stalled

    batches = DataLoader(Data(range(9)), batch_size=None, num_workers=1)
    return sum(left for left in batches if not train())


def closes_descriptors():
    train(0.6)
    os.closerange(3, 256)
    pairs = [socket.socketpair() for _ in range(16)]  # they take the numbers that were ours
    train(1.0)
    received = []
    for end in (end for pair in pairs for end in pair):
        with suppress(BlockingIOError):
            received.append(end.recv(100, socket.MSG_DONTWAIT))
    return received


def no_descriptors():
    limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    try:
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        train(0.5)
    for file in files:
        os.close(file)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def no_room_for_a_thread():
    threading.stack_size(1 << 46)
    train(0.1)
    threading.stack_size(0)


if __name__ == "__main__":
    if sys.argv[1] == "watch":
        __import__("steptop").watch(record=sys.argv[2], quiet=True)
        del sys.argv[1:3]
    for habit in sys.argv[1:]:
        print(habit, globals()[habit](), flush=True)

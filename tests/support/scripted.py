"""A job that is written down entry by entry and folded, on a clock that the test moves."""

from msgspec.structs import replace

from steptop.diagnosis.rules import diagnose
from steptop.model.fold import fold
from steptop.model.job import Job
from steptop.model.state import HostState
from steptop.protocol import entries as e

GB = 10**9
MODEL = {"forward": 10, "backward": 20}


def us(milliseconds):
    return round(milliseconds * 1000)


class Host:
    """`system` and `process` are the sensors' next readings; a value may depend on the time."""

    def __init__(self, ranks=(0,), world_size=None, settings=None, platform="linux", **info):
        self.job, self.now_us, self._read_us = HostState(), 0, 0
        self.system = {"cpu": 1.0, "cores": 8.0, "run_queue": 0.0, "memory_available": 8 * GB}
        self.process = {"cpu": 1.0}
        self.worker_process = {"cpu": 0.0}
        self.each_second = lambda seconds: []
        self.send(e.RunInfo("id", "train", [], "node", "/", 0, "0", platform, settings=settings))
        self.ranks = {n: Rank(self, n, world_size or len(ranks), info) for n in ranks}
        self.rank = self.ranks[ranks[0]]

    def send(self, *entries, at_us=0):
        self.now_us = max(self.now_us, at_us)
        if self.now_us - self._read_us >= 1_000_000:
            self._read_us = self.now_us
            entries = [*entries, self._reading(), *self.each_second(self.now_us / 1e6)]
        fold(self.job, e.Tick(self.job.seq + 1, self.now_us, list(entries)))

    def _reading(self):
        def now(values):
            return {k: v(self.now_us / 1e6) if callable(v) else v for k, v in values.items()}

        processes = []
        for rank in self.ranks.values():
            processes.append(e.ProcessReading(rank.pid, rank.number, **now(self.process)))
            for n in range(rank.loader.num_workers):
                reading = now(self.worker_process)
                processes.append(e.ProcessReading(rank.pid + 1 + n, rank.number, n, **reading))
        return e.SystemReading(processes, **now(self.system))

    def line(self, number, text="", users=True):
        self.send(e.Site(number, "train.py" if users else "lib.py", number, "main", text, users))
        return number

    def wait(self, seconds):
        """Time passes, and every rank stays where `enter` left it."""
        for _ in range(round(seconds * 4)):
            at_us = self.now_us + 250_000
            ranks = [rank for rank in self.ranks.values() if rank.pulse]
            self.send(*(replace(rank.pulse, at_us=at_us) for rank in ranks), at_us=at_us)
        return self

    @property
    def findings(self):
        return diagnose(Job([self.job]))

    @property
    def rules(self):
        return [finding.rule for finding in self.findings]

    def only(self, rule):
        assert self.rules == [rule]
        return self.findings[0]


class Rank:
    def __init__(self, host, number, world_size, info):
        self.host, self.number, self.pid = host, number, 1000 * (number + 1)
        self.at_us = self.pass_id = self.steps = self.batch = 0
        self.loop, self.loader, self.pulse, self.basis = 1, e.Loader(), None, e.MEASURED
        host.send(e.RankInfo(number, self.pid, world_size, **info))

    def span(self, phase, cost, ref=0, host=None, call=e.PLAIN, busy=0):
        """Times are in milliseconds."""
        ref = self.pass_id if phase in ("startup", "data", "teardown") else ref
        return e.Span(phase, us(cost if host is None else host), us(cost), ref, call, us(busy))

    def book(self, spans, *entries, **fields):
        stretch = e.Stretch(self.number, self.at_us, spans, basis=self.basis, **fields)
        self.at_us += sum(span.host_us for span in spans)
        self.enter("other")
        self.host.send(*entries, stretch, self.pulse, at_us=self.at_us)

    def begin(self, loop=1, length=None, startup=0, reused=None, **loader):
        self.pass_id, self.batch = self.pass_id + 1, 0
        self.loop, self.loader = loop, e.Loader(**loader)
        reused = self.pass_id > 1 if reused is None else reused
        self.host.send(
            e.LoopInfo(self.number, loop, self.host.line(loop, "for x in loader:"), "Images"),
            e.PassBegan(self.number, self.pass_id, loop, self.at_us, self.loader, length, reused),
        )
        self.workers("idle")
        if startup:
            self.book([self.span("startup", startup)])
        return self

    def workers(self, activity, index=None):
        statuses = [
            e.WorkerStatus(self.pass_id, n, self.pid + 1 + n, activity, self.at_us, index)
            for n in range(self.loader.num_workers)
        ]
        self.host.send(e.Workers(self.number, statuses))

    def step(self, *spans, fetch=None, cpu=0.0, collate=0, index=None, samples=8, gc=0, **costs):
        """`fetch` is the worker's time for this batch, and `cpu` the share spent computing."""
        made = []
        if fetch is not None:
            times = us(fetch), us(fetch * cpu), us(collate)
            listed = [e.Fetch(self.at_us, *times, us(fetch * 0.9), index, samples, us(gc))]
            worker = (
                self.batch % self.loader.num_workers if self.loader.num_workers else e.IN_PROCESS
            )
            made = [e.Fetched(self.number, self.pass_id, worker, 1, *times, listed, us(gc))]
        self.steps, self.batch = self.steps + 1, self.batch + 1
        spans = [*(self.span(phase, cost) for phase, cost in costs.items()), *spans]
        self.book(spans, *made, loop=self.loop, pass_id=self.pass_id, step=True, samples=samples)

    def train(self, count, *spans, **costs):
        for _ in range(count):
            self.step(*spans, **{**MODEL, **costs})
        return self

    def end(self, teardown=0, alive=0, exhausted=True):
        joined = [e.WorkersJoined(self.number, self.pass_id, alive)] if teardown else []
        self.book([self.span("teardown", teardown)], *joined)
        self.host.send(e.PassEnded(self.number, self.pass_id, self.at_us, exhausted))
        return self

    def enter(self, phase, site=0, **fields):
        pass_id = self.pass_id if phase in ("startup", "data", "teardown") else 0
        counts = self.steps + (phase in MODEL), self.steps + (phase == "backward")
        self.pulse = e.Heartbeat(
            self.number, self.at_us, phase, self.at_us, site, pass_id, *counts, **fields
        )
        return self.host

    def stack(self, *sites, worker=None):
        self.host.send(e.Stack(self.number, self.host.now_us, list(sites), worker, self.pass_id))

"""The ends of a pass: workers that are slow to start or stop, or that start far too often."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from steptop.analysis import predict, units
from steptop.analysis.finding import Finding
from steptop.analysis.rules.base import LOOP_SHARE, Threshold, rule
from steptop.analysis.rules.case import Case, seconds
from steptop.analysis.state import LoopState, PassState
from steptop.wire import phases
from steptop.wire.entries import Loader

JOIN_TIMEOUT_US = 4_900_000  # PyTorch gives each worker 5 s
FORKSERVER_EXIT_US = 150_000
LEAST_STARTUP_SHARE = 0.01
FEWEST_RESTARTS = 5

PERSIST = "DataLoader(..., persistent_workers=True)"
PERSIST_CATCH = (
    "Persistent workers are seeded once, which alters the random stream after the first epoch, and "
    "they keep their copy of the dataset: changes that you make between epochs do not reach them."
)
FORKSERVER = 'DataLoader(..., multiprocessing_context="forkserver")'
FORKSERVER_CATCH = (
    "The dataset must be picklable, and the script needs its `if __name__ == '__main__'` guard. "
    "The cure was measured on Linux. Plain fork is as quick, but unsafe with some libraries."
)


@rule("teardown-stall", Threshold(2, "seconds", "at the end of one pass"))
def teardown_stall(case: Case) -> Iterator[Finding]:
    """The end of a loop waits for its DataLoader's workers. PyTorch joins them one after another
    and gives each 5 s, so more workers make it worse. The alert comes while the wait lasts.

    If the workers had already exited, a helper process holds their pipes open. That happens with
    the `spawn` start method and `file_system` sharing, which are the defaults on macOS, and
    `multiprocessing_context="forkserver"` cures it (measured on Linux). If a worker stays alive,
    something in it is still running, usually a thread that is not a daemon.

    `persistent_workers=True` moves the wait to the end of the run, so it helps only a loader that
    is used again. `workers_alive` counts the workers left when the wait ended.
    """
    limit_us, pulse = case.limits["teardown-stall"] * 1e6, case.rank.pulse
    live = case.rank.ended is None and case.job.ended is None
    for loop in case.rank.loops.values():
        passes = predict.passes_of(case.rank, loop)
        waits_us = {one.id: one.teardown_us for one in passes}
        # The span is booked when it ends, and on a device some time after that.
        for stall in case.rank.stalls:
            if stall.phase == phases.TEARDOWN and waits_us.get(stall.pass_id) == 0:
                waits_us[stall.pass_id] = stall.until_us - stall.since_us
        lasting = 0
        if live and pulse and pulse.phase == phases.TEARDOWN and pulse.pass_id in waits_us:
            lasting, waits_us[pulse.pass_id] = pulse.pass_id, case.job.now_us - pulse.since_us
        if slow := [one for one in passes if one.loader and waits_us[one.id] >= limit_us]:
            unbooked_us = sum(waits_us[one.id] - one.teardown_us for one in slow)
            booked = loop.phases.get(phases.TEARDOWN)
            lost_us = (booked.cost_us if booked else 0) + unbooked_us
            last = slow[-1]
            yield _teardown(case, loop, last, waits_us[last.id], lost_us, last.id == lasting)


def _teardown(
    case: Case, loop: LoopState, last: PassState, wait_us: int, lost_us: int, ongoing: bool
) -> Finding:
    loader, alive = last.loader or Loader(), last.workers_alive
    if alive is None and ongoing:
        statuses = [one.activity for one in case.rank.workers if one.pass_id == last.id]
        alive = sum(activity != "exited" for activity in statuses) if statuses else None
    workers = units.counted(loader.num_workers, "worker")
    timed_out = wait_us >= JOIN_TIMEOUT_US
    spawned = loader.start_method == "spawn"
    persist = _persist_advice(case, loop, loader)

    use_forkserver = False
    if alive and (timed_out or not ongoing):
        cause = f"{units.counted(alive, 'worker')} did not exit, and PyTorch waits 5 s for each."
        cure = "what keeps a worker alive, such as a thread that lacks daemon=True."
        advice = f"{persist} Or find {cure}" if persist else f"Find {cure}"
    elif spawned:
        if alive == 0 and (timed_out or ongoing):
            cause = f"The {workers} had exited, but PyTorch waited 5 s for each."
        elif ongoing:
            cause = f"PyTorch waits up to 5 s for each of {workers}, even for one that has exited."
        else:
            cause = f"Each of {workers} shuts down a whole interpreter, as they were spawned."
        cure = 'multiprocessing_context="forkserver"'
        advice = f"{persist} Or pass {cure}." if persist else f"Pass {cure} to the DataLoader."
        use_forkserver = not persist
    else:
        cause = f"PyTorch waits for {workers} to finish the batches in hand and exit."
        advice = persist or (
            "If the loader is used again, pass persistent_workers=True. "
            "Otherwise look for threads or slow clean-up in the dataset."
        )

    gain, settings = None, dict[str, object]()
    if persist:
        gain, settings = _gain_from_persisting(case, loop), {"persistent_workers": True}
    elif use_forkserver:
        saved_us = lost_us - FORKSERVER_EXIT_US * loop.pass_count
        gain = predict.gain_from_saving(case.rank, {phases.TEARDOWN: saved_us})
        settings = {"multiprocessing_context": "forkserver"}
    waited = units.duration_us(wait_us)
    if ongoing:
        message = f"The end of the loop has been waiting {waited} for its workers."
    elif loop.pass_count > 1 and lost_us > 1.5 * wait_us:
        message = f"{waited} lost at the end of each pass, {case.loss(lost_us)} in all."
    else:
        message = f"{case.loss(lost_us)} lost at the end of a pass, waiting for workers."
    return case.finding(
        "teardown-stall",
        message,
        advice,
        site=loop.site,
        subject=case.subject(loop),
        lost_us=lost_us,
        gain=None if ongoing else gain,
        cause=cause,
        change=PERSIST if persist else FORKSERVER if use_forkserver else None,
        catch=PERSIST_CATCH if persist else FORKSERVER_CATCH if use_forkserver else None,
        ongoing=ongoing,
        evidence={
            "workers_alive": alive,
            "num_workers": loader.num_workers,
            "start_method": loader.start_method,
            "sharing_strategy": case.rank.info.sharing_strategy,
            "teardown_s": seconds(wait_us),
            "passes": loop.pass_count,
            "settings": settings,
        },
    )


@rule("startup-stall", Threshold(1, "seconds", "to start the workers, in most passes"))
def startup_stall(case: Case) -> Iterator[Finding]:
    """Every pass starts new workers, and the loop waits for them. The time is that from asking for
    the first batch until a worker begins to make it: starting processes, importing the script and
    unpickling the dataset under `spawn`, and `worker_init_fn`.

    `persistent_workers=True` pays it once. The rule needs two passes, and stays silent while the
    loss is under 1% of the run.
    """
    limit_us = case.limits["startup-stall"] * 1e6
    for loop in case.rank.loops.values():
        loader = predict.loader_of(case.rank, loop)
        if not loader or not loader.num_workers or loader.persistent_workers:
            continue
        launches_us = _launches_us(case, loop)
        slow_us = [one for one in launches_us if one >= limit_us]
        if len(slow_us) < 2 or 2 * len(slow_us) <= len(launches_us):
            continue
        lost_us = fmean(launches_us) * loop.pass_count
        if case.run_share(lost_us) < LEAST_STARTUP_SHARE:
            continue
        workers = units.counted(loader.num_workers, "worker")
        work = "is forked" if loader.start_method == "fork" else "imports the script anew"
        yield case.finding(
            "startup-stall",
            f"Workers take {units.duration_us(fmean(slow_us))} to start in each pass, "
            f"{case.loss(lost_us)} in all.",
            _persist_advice(case, loop, loader),
            site=loop.site,
            subject=case.subject(loop),
            lost_us=lost_us,
            gain=_gain_from_persisting(case, loop),
            cause=f"Each pass starts {workers}; each {work} and runs worker_init_fn.",
            change=PERSIST,
            catch=PERSIST_CATCH,
            evidence={
                "startup_s": seconds(fmean(slow_us)),
                "passes": loop.pass_count,
                "num_workers": loader.num_workers,
                "start_method": loader.start_method,
                "settings": {"persistent_workers": True},
            },
        )


@rule("loader-restarted", explains=("startup-stall", "teardown-stall", "input-bound"))
def loader_restarted(case: Case) -> Iterator[Finding]:
    """Each batch comes from a new iterator, as with `next(iter(loader))` inside a loop. Every one
    starts the workers again and throws away what they had prefetched. Without shuffling it also
    returns the same batch every time.

    Taking one batch now and then, for a preview, is not reported unless it costs a quarter of the
    run.
    """
    for loop in case.rank.loops.values():
        if loop.pass_count < FEWEST_RESTARTS or loop.steps > loop.pass_count:
            continue
        passes = predict.passes_of(case.rank, loop)
        if any(one.loader is None or one.exhausted or one.length == 1 for one in passes):
            continue
        ends = (loop.phases.get(phase) for phase in (phases.STARTUP, phases.TEARDOWN))
        lost_us = sum(times.cost_us for times in ends if times)
        every_step = 2 * loop.pass_count >= case.rank.steps
        if not every_step and not case.matters(lost_us, case.work_us, LOOP_SHARE.default):
            continue
        yield case.finding(
            "loader-restarted",
            f"A new iterator is made for each batch, which has cost {case.loss(lost_us)}.",
            "Make the iterator once, before the loop, and call next() on that.",
            site=loop.site,
            subject=case.subject(loop),
            lost_us=lost_us,
            gain=predict.gain_from_one_iterator(case.rank, loop),
            cause=f"{loop.pass_count:,} iterators gave one batch each. "
            "Unless the loader shuffles, it was the same batch every time.",
            change="batches = (batch for _ in itertools.count() for batch in loader)  # once\n"
            "batch = next(batches)  # in the loop",
            catch="Batches then come epoch by epoch, where each was the first of a new shuffle.",
            evidence={"iterators": loop.pass_count, "each_s": seconds(lost_us / loop.pass_count)},
        )


def _launches_us(case: Case, loop: LoopState) -> list[int]:
    """Start-up without the making of the first batch, which persistent workers would not save."""
    return [
        one.startup_us - one.first_fetch_us
        for one in predict.passes_of(case.rank, loop)
        if one.startup_us and one.first_fetch_us is not None
    ]


def _persist_advice(case: Case, loop: LoopState, loader: Loader) -> str:
    """Empty unless the loop has run again."""
    if loop.pass_count < 2:
        return ""
    if not any(one.reused for one in predict.passes_of(case.rank, loop)):
        return "Create the DataLoader once, outside the epoch loop, with persistent_workers=True."
    return "" if loader.persistent_workers else "Pass persistent_workers=True to the DataLoader."


def _gain_from_persisting(case: Case, loop: LoopState) -> predict.Gain | None:
    exits_us = [one.teardown_us for one in predict.passes_of(case.rank, loop) if one.teardown_us]
    each_us = {phases.STARTUP: _launches_us(case, loop), phases.TEARDOWN: exits_us}
    repeats = loop.pass_count - 1
    saved_us = {phase: fmean(times) * repeats for phase, times in each_us.items() if times}
    return predict.gain_from_saving(case.rank, saved_us)

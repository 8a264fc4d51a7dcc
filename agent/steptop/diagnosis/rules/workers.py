"""Narrow causes of a wait for data.

Each replaces ``input-bound``, whose advice would be wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from steptop import units
from steptop.diagnosis import predict
from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules import data_cures
from steptop.diagnosis.rules.advice import CACHE_CATCH
from steptop.diagnosis.rules.base import LOOP_SHARE, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.cores import lacks_cores
from steptop.diagnosis.rules.data_wait import Wait, waits
from steptop.diagnosis.rules.evidence import seconds
from steptop.diagnosis.rules.hangs import hung_us
from steptop.model.state import WorkerTotals
from steptop.protocol import data_kinds as kinds
from steptop.protocol import phases

SLOW_WORKER = 2  # times the others' usual batch
OUTLIER = 4  # times the worker's usual batch
FEW_BATCHES = 0.25
FEWEST_BATCHES = 3
LONGEST_QUEUE_US = 1_000_000  # a longer delay is not the wait for a core
_SYMPTOMS = ("input-bound", "slow-evaluation")


@rule("slow-worker", LOOP_SHARE, explains=(*_SYMPTOMS, "slow-sample"), overrides=("sync-stall",))
def slow_worker(case: RuleContext) -> Iterator[Finding]:
    """One worker's usual batch takes at least twice as long as the others'. Batches are handed over
    in turn, so the slowest worker sets the pace of all.

    Look for what is special about it: a larger or more distant shard of an iterable dataset, a
    branch on the worker's id, or a sampler that sends it the long samples.
    """
    for wait in waits(case, "slow-worker"):
        usual_us = _usual_batches_us(wait)
        if len(usual_us) < 2 or not wait.loader.in_order:
            continue
        worker = max(usual_us, key=usual_us.__getitem__)
        others_us = [batch_us for number, batch_us in usual_us.items() if number != worker]
        lost_us = wait.lost_us - wait.left_us(max(others_us))
        if usual_us[worker] < SLOW_WORKER * median(others_us) or 2 * lost_us < wait.lost_us:
            continue
        yield case.finding(
            f"Worker {worker} holds up the others: {case.loss(lost_us, wait.loop)}.",
            f"Find what is special about worker {worker}, such as a larger or more distant shard, "
            "and even out the work.",
            site=wait.source.site,
            subject=case.subject(wait.loop),
            lost_us=lost_us,
            cause=f"Its median batch takes {units.duration_us(usual_us[worker])}, and the others' "
            f"{units.duration_us(median(others_us))}.",
            catch="Dividing the data differently changes the order of samples.",
            evidence={
                "worker": worker,
                "batch_s": seconds(usual_us[worker]),
                "others_batch_s": seconds(median(others_us)),
            },
        )


@rule("slow-sample", LOOP_SHARE, explains=_SYMPTOMS, overrides=("sync-stall",))
def slow_sample(case: RuleContext) -> Iterator[Finding]:
    """A few batches take several times as long as the rest, and the queue runs dry behind them.
    More workers barely help, since batches are handed over in order.

    `index` is the sample that cost most, as the loader's dataset numbers it. It is null where
    samples cannot be timed singly, as in an iterable dataset. Look for a huge or damaged file, or a
    retry.

    Where the job waits for cores, any batch can be held up. Slow ones then count only if they
    compute for longer, take a second more, or hold the same sample in most epochs.
    """
    for wait in waits(case, "slow-sample"):
        usual_us = _usual_batches_us(wait)
        if not usual_us:
            continue
        workers = wait.makers
        outliers = [_outliers(workers[number], batch_us) for number, batch_us in usual_us.items()]
        count, excess_us = sum(pair[0] for pair in outliers), sum(pair[1] for pair in outliers)
        excess_us -= hung_us(case, wait.loop.id, phases.DATA)
        lost_us = min(excess_us, wait.lost_us - wait.left_us(max(usual_us.values())))
        batches = sum(worker.durations.count for worker in workers.values())
        slowest_us = max(worker.durations.max_us for worker in workers.values())
        # A busy machine adds many small outliers, which must not hide one that is most of the wait.
        stands_out = slowest_us - max(usual_us.values()) >= max(LONGEST_QUEUE_US, wait.lost_us / 2)
        if (count > FEW_BATCHES * batches and not stands_out) or 2 * lost_us < wait.lost_us:
            continue
        samples = sorted(wait.source.slow_samples.items(), key=lambda item: -item[1].total_us)
        samples = [item for item in samples if item[1].max_us > OUTLIER * min(usual_us.values())]
        index = samples[0][0] if samples else None
        repeats = samples and samples[0][1].count > max(1, wait.source.pass_count / 2)
        is_plain = repeats or excess_us >= count * LONGEST_QUEUE_US or _compute_longer(wait)
        if not (is_plain or stands_out) and lacks_cores(case, wait.loop):
            continue
        usual = f"a whole batch usually takes {units.duration_us(median(usual_us.values()))}"
        if samples:
            cause = f"Sample {index} took {units.duration_us(samples[0][1].max_us)}; {usual}."
            advice = f"Profile loader.dataset[{index}] outside training, and mend what is slow."
        else:
            cause = f"{count:,} of {batches:,} took up to {units.duration_us(slowest_us)}; {usual}."
            advice = "Look for huge samples, retries or the opening of shards in the dataset."
        yield case.finding(
            f"A few {'samples hold up their batches' if samples else 'batches hold up the rest'}: "
            f"{case.loss(lost_us, wait.loop)}.",
            advice
            + (" A larger prefetch_factor hides short delays." if wait.loader.num_workers else ""),
            site=wait.source.site,
            subject=case.subject(wait.loop),
            lost_us=lost_us,
            gain=predict.gain_from_saving(case.rank, {phases.DATA: lost_us}) if samples else None,
            cause=cause,
            condition="if those samples were as quick as the rest",
            catch="Shrinking or leaving out samples changes what the model learns from.",
            evidence={
                "index": index,
                "indices": [number for number, _ in samples[:10]],
                "slow_batches": count,
                "batches": batches,
                "slowest_batch_s": seconds(slowest_us),
            },
        )


@rule("slow-collate", LOOP_SHARE, explains=_SYMPTOMS, overrides=("sync-stall",))
def slow_collate(case: RuleContext) -> Iterator[Finding]:
    """The model waits for data, and most of a batch's time goes into putting samples together,
    not into the dataset.

    In a `collate_fn` of your own, the usual causes are Python loops that pad or copy element by
    element, `torch.tensor` on nested lists, and tokenizing. PyTorch's or a library's collation is
    slow when each sample consists of many small pieces, so there the advice is about the samples.
    """
    for wait in waits(case, "slow-collate"):
        workers = wait.makers.values()
        wall_us, collate_us = sum(w.wall_us for w in workers), sum(w.collate_us for w in workers)
        batches = sum(worker.batches for worker in workers)
        if not batches or 2 * collate_us <= wall_us or wait.workers_keep_up:
            continue
        part = next((part for part in wait.parts if part.kind == kinds.COLLATION), None)
        if part and "Pad" in part.name and not wait.loader.own_collate:
            advice = (
                "This collator turns even tensors into Python lists, and pads those one by one. "
                "Give the loader one that works on tensors: with pad_sequence, or with torch.stack "
                "if the samples have one length."
            )
            catch = "Keep the padding value, its side and the masks as they are."
        elif wait.loader.own_collate:
            advice = (
                "Speed up your collate_fn: stack or pad whole tensors in one call, and do the work "
                "for each sample ahead of time."
            )
            catch = f"Keep its padding values and masks as they are. {CACHE_CATCH}"
        else:
            advice = (
                "Give the loader less to put together: have each sample hold a few tensors, not "
                "lists, numbers or text, converted ahead of time."
            )
            catch = f"Batches may then have another layout or dtype. {CACHE_CATCH}"
        yield case.finding(
            f"The model waits for slow collation: {case.loss(wait.lost_us, wait.loop)}.",
            advice,
            detail=data_cures.shares(case, [part] if part else []),
            site=part.site if part and part.site else wait.source.site,
            subject=case.subject(wait.loop),
            lost_us=wait.lost_us,
            cause=f"Collation takes {units.duration_us(collate_us / batches)} of each batch's "
            f"{units.duration_us(wall_us / batches)}.",
            catch=catch,
            evidence={
                "collate_s": seconds(collate_us / batches),
                "batch_s": seconds(wall_us / batches),
                "num_workers": wait.loader.num_workers,
            },
        )


def _usual_batches_us(wait: Wait) -> dict[int, float]:
    return {
        number: worker.durations.quantile_us(0.5) or 0.0
        for number, worker in wait.makers.items()
        if worker.durations.count >= FEWEST_BATCHES
    }


def _compute_longer(wait: Wait) -> bool:
    """Whether one of the latest batches took far more CPU time, which no wait for a core does."""
    recent = [fetch for maker in wait.makers.values() for fetch in maker.recent]
    usual_us = median(fetch.wall_us for fetch in recent) if recent else 0
    return any(fetch.cpu_us > OUTLIER * usual_us for fetch in recent)


def _outliers(worker: WorkerTotals, usual_us: float) -> tuple[int, float]:
    """How many of its batches were far slower than usual, and by how much together."""
    slow = [(count, us) for us, count in worker.durations.counts() if us > OUTLIER * usual_us]
    return sum(count for count, _ in slow), sum(count * (us - usual_us) for count, us in slow)

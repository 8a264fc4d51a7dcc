"""Keeps track of the times when a rank passed no boundary for long."""

from __future__ import annotations

from steptop.analysis.state import JobState, RankState, Stall

SHORTEST_US = 2_000_000
KEPT = 16


def follow(job: JobState, rank: RankState) -> None:
    pulse = rank.pulse
    stall = rank.stalls[-1] if rank.stalls and not rank.stalls[-1].over else None
    gone = rank.ended is not None or job.ended is not None
    if stall and (gone or pulse is None or pulse.since_us != stall.since_us):
        stall.over, stall = True, None
    if gone or pulse is None or job.now_us - pulse.since_us < SHORTEST_US:
        return
    if stall is None:
        stall = Stall(pulse.phase, pulse.since_us, job.now_us, pulse.pass_id)
        stall.steps, stall.usual_us = pulse.steps, rank.longest_us
        if len(rank.stalls) == KEPT:
            rank.stalls.remove(min(rank.stalls, key=lambda one: one.until_us - one.since_us))
        rank.stalls.append(stall)

    stall.until_us, stall.site, stall.worker = job.now_us, pulse.site, pulse.awaited
    stall.silent = job.now_us - pulse.at_us >= SHORTEST_US
    processes = job.system.processes if job.system else []
    stall.excused |= pulse.debugger or any(p.stopped and p.pid == rank.info.pid for p in processes)
    for worker in rank.workers:
        if (worker.pass_id, worker.worker) == (stall.pass_id, stall.worker):
            stall.index = worker.index
    for stack in rank.stacks:
        if stack.at_us >= stall.since_us:
            if stack.worker is None:
                stall.stack = stack.sites
            elif stack.worker == stall.worker:
                stall.worker_stack = stack.sites

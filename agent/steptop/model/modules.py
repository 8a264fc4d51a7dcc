"""The figures for a model's modules and for the lines inside it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from steptop.model import metrics
from steptop.model.inside import ModuleTotals, module_key
from steptop.model.state import LoopState, RankState
from steptop.protocol import entries as e
from steptop.protocol import phases

AT_THE_LINE = (e.RUNS_CODE, e.SLEEPS, e.READS_BACK, e.COMPUTES, e.CALLS_LAYER, e.IN_HOOK)


@dataclass(frozen=True)
class ModuleCost:
    """A module's cost in the mean step. Backward is None where no look has seen one."""

    key: str
    parent: str | None  # its key
    about: e.ModuleTime  # the latest look, for names and settings
    forward_us: float  # children included
    backward_us: float | None
    own_forward_us: float
    own_backward_us: float
    calls: float
    wasteful_looks: int

    @property
    def total_us(self) -> float:
        return self.forward_us + (self.backward_us or 0)

    @property
    def own_us(self) -> float:
        return self.own_forward_us + self.own_backward_us

    @property
    def title(self) -> str:
        """``layer1.0 (BasicBlock)``"""
        return f"{self.about.name} ({self.about.type})" if self.about.name else self.about.model


def module_costs(rank: RankState, loop: LoopState) -> list[ModuleCost]:
    """Parents come before their children."""
    inside, step_us = loop.inside, metrics.step_costs_us(loop)
    if not inside.forward_us or not metrics.costs_known(rank, loop):
        return []
    direct_us = inside.direct_us / max(loop.steps - 1, 1)
    forward = max(step_us.get(phases.FORWARD, 0) - direct_us, 0) / inside.forward_us
    backward = step_us.get(phases.BACKWARD, 0) / inside.backward_us if inside.backward_us else 0

    def cost(key: str, totals: ModuleTotals) -> ModuleCost:
        about = totals.latest
        return ModuleCost(
            key,
            module_key(about.model, about.name.rpartition(".")[0]) if about.name else None,
            about,
            totals.forward_us * forward,
            totals.backward_us * backward if inside.backward_us else None,
            totals.own_forward_us * forward,
            totals.own_backward_us * backward,
            totals.calls / inside.looks,
            totals.wasteful_looks,
        )

    return [cost(*item) for item in inside.modules.items()]


def line_times_us(
    loop: LoopState, phase: str, doing: Container[int] = AT_THE_LINE, owner: int | None = None
) -> dict[int, float]:
    """Host time by site in a model phase, after the first step, largest first."""
    each_us = metrics.steady(loop, phase).host_us / max(loop.inside.sampled_ms.get(phase, 0), 1)
    times: dict[int, float] = {}
    for line in loop.inside.lines.values():
        if line.phase == phase and line.doing in doing and owner in (None, line.owner):
            times[line.site] = times.get(line.site, 0) + line.ms * each_us
    return dict(sorted(times.items(), key=lambda item: -item[1]))

"""Short forms of figures and places, for narrow columns."""

from __future__ import annotations

import math

from steptop import units
from steptop_tui.figures.charts import ChartUnit


def value(amount: float | None, unit: ChartUnit) -> str:
    if amount is None:
        return units.DASH
    if not math.isfinite(amount):
        return "NaN" if math.isnan(amount) else str(amount)
    match unit:
        case "us":
            return units.duration_us(amount)
        case "bytes":
            return units.size(amount)
        case "bytes/s":
            return f"{units.size(amount)}/s"
        case "share":
            return units.share(amount)
        case "cores":
            return f"{amount:.1f}"
        case "count" if amount >= 100:
            return f"{amount:,.0f}"
    return f"{amount:.4g}"


def loss(amount: float) -> str:
    """Three digits, with trailing zeros, so that its width stays the same."""
    return f"{amount:#.3g}".rstrip(".")


def out_of(used: float | None, limit: float | None) -> str:
    return units.size(used) + (f" / {units.size(limit)}" if limit else "")


def with_unit(amount: float | None, unit: str, digits: int = 0) -> str:
    return units.DASH if amount is None else f"{amount:.{digits}f}{unit}"


def place(where: str | None, most: int = 28) -> str:
    """``train.py:41`` for a whole path and line."""
    name = (where or "").rpartition("/")[2]
    return name if len(name) <= most else "…" + name[1 - most :]


def about_us(time_us: float) -> str:
    return f"~{units.duration_us(time_us)}"

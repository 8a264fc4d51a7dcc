"""The report as one HTML page, which runs no script and fetches nothing."""

from __future__ import annotations

from collections.abc import Iterator

from steptop.model.job import Job
from steptop.model.limits import LOSS
from steptop.model.metrics import main_loop
from steptop.reports.document import as_html, html_text
from steptop.reports.report import build_report
from steptop.reports.text import details, verdict
from steptop_tui.drawing.svg import line_chart, phase_chart
from steptop_tui.drawing.theme import PALETTE
from steptop_tui.figures.charts import Chart, history, logged_charts

SHOWN_CHARTS = 3  # of logged values, beside the loss

_STYLE = """
body { max-width: 50rem; margin: 2rem auto; padding: 0 1rem; background: var(--page);
  color: var(--text); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.45rem }
h2 { font-size: 1.15rem; margin-top: 2rem; border-bottom: 1px solid var(--border) }
h3 { font-size: .85rem; margin: 1.4rem 0 0; color: var(--accent) }
h3 + p { font-size: 1.05rem; font-weight: 600; margin-top: 0 }
h3.warning { color: var(--warning) }
h3.critical { color: var(--critical) }
p { margin: .4rem 0 }
pre { padding: .6rem .8rem; border: 1px solid var(--border); border-radius: 6px; overflow: auto }
table { display: block; margin: .8rem 0; border-collapse: collapse; overflow: auto;
  font-variant-numeric: tabular-nums }
th, td { padding: .1rem 1.4rem .1rem 0; text-align: right; white-space: nowrap }
th { color: var(--dim); font-weight: normal; border-bottom: 1px solid var(--border) }
.words { text-align: left; white-space: normal; overflow-wrap: normal }
figure { margin: 1rem 0; break-inside: avoid }
figcaption { font-weight: 600 }
svg text { fill: var(--dim); font-size: 12px }
@media (max-width: 34rem) { svg { overflow: visible } svg text { font-size: 24px } }
svg .flag { fill: var(--critical) }
.grid { stroke: var(--border); stroke-width: .5 }
.line { fill: none; stroke: var(--accent); stroke-width: 2; stroke-linecap: round;
  stroke-linejoin: round }
.legend { color: var(--dim); font-size: 13px; text-align: center }
.legend span { margin-right: 1em; white-space: nowrap }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em;
  print-color-adjust: exact }
"""


def page(job: Job) -> str:
    """In ASCII, so that no locale or mail program can garble it."""
    run = build_report(job)
    charts = [*_charts(job)]
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>steptop: {html_text(run.name or 'a run')}</title>",
        f"<style>\n{_colours()}{_STYLE}</style>\n</head>\n<body>",
        as_html(verdict(run)),
        *(["<h2>Charts</h2>", *charts] if charts else []),
        as_html(details(run)),
        "</body>\n</html>",
    ]
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _charts(job: Job) -> Iterator[str]:
    """Of the first rank, as the report's figures are."""
    for _, rank in job.ranks[:1]:
        logged = [chart for chart in logged_charts(rank) if len(chart.values) > 1]
        losses = 1 if logged and logged[0].name.startswith(LOSS) else 0
        yield from map(line_chart, logged[:losses])
        if (loop := main_loop(rank)) and loop.history:
            untimed = " (host time)" if loop.host_only_steps == loop.steps else ""
            title = f"Step time by phase{untimed}"
            yield phase_chart(title, history(loop), estimated=bool(loop.estimated_steps))
        others = [chart for chart in logged[losses:] if _varies(chart)]
        yield from map(line_chart, others[:SHOWN_CHARTS])
        if hidden := others[SHOWN_CHARTS:]:
            yield f"<p>And {len(hidden):,} more on the screen of steptop replay.</p>"


def _varies(chart: Chart) -> bool:
    return len({f"{value:.4g}" for value in chart.values if value is not None}) > 1


def _colours() -> str:
    def variables(shade: int, page: str, text: str) -> str:
        colours = {name: shades[shade] for name, shades in PALETTE.items()}
        colours |= {"page": colours[page], "text": colours[text]}
        return "; ".join(f"--{name}: #{value}" for name, value in colours.items())

    return (
        f":root {{ color-scheme: light dark; {variables(1, 'paper', 'ink')} }}\n"
        f"@media (prefers-color-scheme: dark) {{ :root {{ {variables(0, 'ink', 'paper')} }} }}"
    )
